"""Ops that fold axes away."""

from __future__ import annotations

import builtins
import math
from collections.abc import Sequence

from tilefuse.fusion.dtypes import DataType, Kind
from tilefuse.fusion.index import algebra
from tilefuse.fusion.ir.nodes import Reduction
from tilefuse.fusion.ir.scalars import identity
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ops import build, pointwise, views
from tilefuse.fusion.ops.build import Dims
from tilefuse.fusion.ops.context import error, op
from tilefuse.fusion.ops.promotion import Operand
from tilefuse.fusion.ops.symbolic import Size


def reduced_axes(x: TensorView, dim: Dims) -> tuple[int, ...]:
    """The axes that a `dim` argument names.

    None or an empty list means every axis. A 0-d tensor accepts dim 0, and has nothing to reduce.
    """
    rank = build.tensor(x).ndim
    named = () if dim is None else build.axes(dim, max(1, rank))
    return named if named and rank else tuple(range(rank))


def fold(function: str, x: TensorView, dims: Sequence[int], keepdim: bool, dtype: DataType) -> TensorView:
    """Reduces in the compute type of `dtype`, and declares the result as `dtype`."""
    shape = build.extents(x)
    if build.is_empty(shape):
        kept = [extent for d, extent in enumerate(shape) if d not in dims]
        total = build.constant(identity(function, dtype), dtype.compute, kept)
    elif builtins.all(shape[d] == 1 for d in dims):
        total = views.squeeze(x, dims)
    else:
        total = build.define(Reduction(function, (build.computed_as(x, dtype),)), shape, dtype.compute, dims)
    return _restore(build.convert(total, dtype), len(shape), dims, keepdim)


def _restore(result: TensorView, rank: int, dims: Sequence[int], keepdim: object) -> TensorView:
    if not isinstance(keepdim, bool):
        raise error(f"keepdim must be True or False, but it is {keepdim!r}. Give several dims as a list.")
    return views.broadcast(result, [d in dims for d in range(rank)]) if keepdim else result


def count_along(x: TensorView, dims: Sequence[int]) -> Size:
    return Size(algebra.multiply(*(x.extents[d] for d in dims)))


def floats(x: TensorView, dtype: DataType | None = None) -> tuple[TensorView, DataType]:
    """Widens the operand of an op that takes floats alone. Casts to `dtype` first, if it is given."""
    x = _as_requested(x, dtype)
    build.require_kind(x.dtype, {Kind.Float})
    return build.convert(x, x.dtype.compute), x.dtype


def _as_requested(x: TensorView, dtype: DataType | None) -> TensorView:
    return x if build.tensor(x).dtype is dtype or dtype is None else pointwise.cast(x, dtype)


def _accumulate(function: str, x: TensorView, dim: Dims, keepdim: bool, dtype: DataType | None) -> TensorView:
    x = _as_requested(x, dtype)
    dtype = dtype or (DataType.Int if x.dtype.kind in pointwise.BITS else x.dtype)
    if dtype is DataType.Bool:
        function = {"add": "maximum", "mul": "minimum"}[function]
    return fold(function, x, reduced_axes(x, dim), keepdim, dtype)


@op
def sum(
    x: TensorView, dim: Dims = None, keepdim: bool = False, *, dtype: DataType | None = None
) -> TensorView:
    return _accumulate("add", x, dim, keepdim, dtype)


@op
def prod(
    x: TensorView, dim: Dims = None, keepdim: bool = False, *, dtype: DataType | None = None
) -> TensorView:
    return _accumulate("mul", x, dim, keepdim, dtype)


@op
def mean(
    x: TensorView, dim: Dims = None, keepdim: bool = False, *, dtype: DataType | None = None
) -> TensorView:
    x = _as_requested(x, dtype)
    build.require_kind(x.dtype, {Kind.Float, Kind.Complex})
    dims = reduced_axes(x, dim)
    average = fold("add", x, dims, False, x.dtype.compute) / count_along(x, dims)
    return _restore(build.convert(average, x.dtype), x.ndim, dims, keepdim)


def freedom(x: TensorView, dims: Sequence[int], correction: Operand) -> Operand:
    if isinstance(correction, int):
        return Size(algebra.maximum(0, count_along(x, dims).expr - correction))
    return pointwise.maximum(pointwise.sub(count_along(x, dims), correction), 0)


def _variance(x: TensorView, dim: Dims, correction: Operand, keepdim: bool) -> TensorView:
    """The variance in two passes: the mean of squares less the squared mean would cancel its digits."""
    dims = reduced_axes(x, dim)
    deviation = x - mean(x, dims, keepdim=True)
    return _restore(sum(deviation * deviation, dims) / freedom(x, dims, correction), x.ndim, dims, keepdim)


@op
def var(x: TensorView, dim: Dims = None, *, correction: Operand = 1, keepdim: bool = False) -> TensorView:
    x, dtype = floats(x)
    return build.convert(_variance(x, dim, correction, keepdim), dtype)


@op
def std(x: TensorView, dim: Dims = None, *, correction: Operand = 1, keepdim: bool = False) -> TensorView:
    x, dtype = floats(x)
    return build.convert(pointwise.sqrt(_variance(x, dim, correction, keepdim)), dtype)


def _extreme(function: str, x: TensorView, dim: Dims, keepdim: bool) -> TensorView:
    dims = reduced_axes(x, dim)
    build.require_kind(x.dtype, pointwise.ORDERED)
    for d in dims:
        if x.extents[d] == 0:
            raise error(f"dim {d} of {build.show(x.extents)} is empty, so it has no {function}.")
    return fold(function, x, dims, keepdim, x.dtype)


@op
def amax(x: TensorView, dim: Dims = None, keepdim: bool = False) -> TensorView:
    return _extreme("maximum", x, dim, keepdim)


@op
def amin(x: TensorView, dim: Dims = None, keepdim: bool = False) -> TensorView:
    return _extreme("minimum", x, dim, keepdim)


def _first_extreme(function: str, x: TensorView, dim: int | None, keepdim: bool) -> TensorView:
    if dim is None or not build.tensor(x).axes:
        position = _first_extreme(function, views.flatten(x), dim or 0, False)
        return _restore(position, x.ndim, range(x.ndim), keepdim)
    dim = build.axis(dim, x.ndim)
    # Rounded now, so that the two passes see equal values even if a cut between kernels rounds for one.
    x = pointwise.cast(x, x.dtype)
    is_extreme = pointwise.eq(x, _extreme(function, x, dim, True))
    if x.dtype.kind is Kind.Float:
        is_extreme = is_extreme | pointwise.isnan(x)
    extent = x.extents[dim]
    dtype = DataType.Int32 if build.sizes().expect(algebra.less(extent, 2**31)) else DataType.Int
    positions = pointwise.choose(
        is_extreme, build.along(x.extents, dim, lambda i: i, dtype), Size(extent - 1), dtype
    )
    return _restore(build.convert(amin(positions, dim), DataType.Int), x.ndim, [dim], keepdim)


@op
def argmax(x: TensorView, dim: int | None = None, keepdim: bool = False) -> TensorView:
    """The first position of the largest value. NaN counts as the largest."""
    return _first_extreme("maximum", x, dim, keepdim)


@op
def argmin(x: TensorView, dim: int | None = None, keepdim: bool = False) -> TensorView:
    """The first position of the smallest value. NaN counts as the smallest."""
    return _first_extreme("minimum", x, dim, keepdim)


def _fold_truth(function: str, x: TensorView, dim: Dims, keepdim: bool) -> TensorView:
    dims = () if dim is not None and not build.as_tuple(dim) else reduced_axes(x, dim)
    result = fold(function, build.tensor(pointwise.truth(x)), dims, keepdim, DataType.Bool)
    return build.convert(result, DataType.UInt8) if x.dtype is DataType.UInt8 else result


@op
def any(x: TensorView, dim: Dims = None, keepdim: bool = False) -> TensorView:
    return _fold_truth("maximum", x, dim, keepdim)


@op
def all(x: TensorView, dim: Dims = None, keepdim: bool = False) -> TensorView:
    return _fold_truth("minimum", x, dim, keepdim)


@op
def logsumexp(x: TensorView, dim: Dims = None, keepdim: bool = False) -> TensorView:
    dims = reduced_axes(x, dim)
    x, dtype = pointwise.widened(x)
    build.require_kind(dtype, {Kind.Float})
    largest = fold("maximum", x, dims, False, x.dtype)
    shift = pointwise.where(abs(largest) < math.inf, largest, 0)  # inf - inf would be NaN
    total = sum(pointwise.exp(x - _restore(shift, x.ndim, dims, True)), dims)
    return _restore(build.convert(pointwise.log(total) + shift, dtype), x.ndim, dims, keepdim)
