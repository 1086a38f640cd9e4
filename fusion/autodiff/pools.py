"""The gradients of pools. The ops are for a graph that is differentiated elsewhere, as PyTorch's is."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tilefuse.fusion import ops
from tilefuse.fusion.autodiff import primitives
from tilefuse.fusion.autodiff.cotangents import fitted, summed, with_axes
from tilefuse.fusion.autodiff.transposing import readers
from tilefuse.fusion.casts import integer_range
from tilefuse.fusion.dtypes import DataType
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import ONE, Expr
from tilefuse.fusion.ir.nodes import View
from tilefuse.fusion.ir.scalars import identity
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ops import build, sweeps
from tilefuse.fusion.ops.build import Shape
from tilefuse.fusion.ops.context import op
from tilefuse.fusion.ops.depthwise import window
from tilefuse.fusion.ops.pooling import pool_sweeps


def _windows(x: TensorView, how: Sequence[Any]) -> TensorView:
    """The windows as [n, channel, *positions, *taps]: a constant, and no View, if none meets an element."""
    return window(
        ops.cast(x, x.dtype), build.extents(x)[1], pool_sweeps(x, *how), identity("maximum", x.dtype)
    )


def _taps(patches: TensorView) -> range:
    return range(patches.ndim // 2 + 1, patches.ndim)


def _at_maximum(patches: TensorView, view: View, labels: TensorView, largest: int) -> TensorView:
    """The label of each window's last NaN, or else of its first maximum, which is never padding."""
    is_inside = build.iota(
        [ONE, ONE, *build.extents(patches)[2:]], lambda *i: view.valid_at(i), DataType.Bool
    )
    is_largest = ops.eq(patches, ops.amax(patches, _taps(patches), True)) & is_inside
    # Complemented, the labels of NaNs are negative and fall, so that one minimum serves both cases.
    keys = ops.where(ops.isnan(patches), ops.bitwise_not(labels), ops.where(is_largest, labels, largest))
    least = ops.amin(keys, _taps(patches), True)
    return ops.maximum(least, ops.bitwise_not(least))


def _collected(patches: TensorView, g: TensorView, chosen: TensorView, own: TensorView) -> TensorView:
    """Sums, for each element, the cotangents of the windows that cover it and chose it."""
    rank = _taps(patches).start
    offers = readers(patches, with_axes(g, patches.ndim, _taps(patches)))
    terms = ops.where(ops.eq(readers(patches, chosen), own), offers, 0)
    return summed(terms, range(rank, terms.ndim))


def max_pool_vjp(g: TensorView, x: TensorView, how: Sequence[Any]) -> TensorView:
    """The VJP of `max_pool`. A window's whole cotangent goes to one element, as in PyTorch."""
    patches = _windows(x, how)
    if not isinstance(view := patches.definition, View):
        return ops.zeros_like(x)
    radices = build.extents(patches)[x.ndim :]
    count = math.prod(map(sweeps.fixed, radices))
    dtype = DataType.Int8 if count < 128 else DataType.Int32
    tap = build.iota([*[ONE] * x.ndim, *radices], lambda *i: sweeps.number(i[x.ndim :], radices), dtype)
    return _collected(patches, g, _at_maximum(patches, view, tap, count), readers(patches, tap))


def _place_type(sizes: Sequence[Expr]) -> DataType:
    is_short = build.sizes().decide(algebra.less(algebra.multiply(*sizes), 2**31))
    return DataType.Int32 if is_short else DataType.Int


@op
def max_pool_indices(x: TensorView, *how: Any) -> TensorView:
    """Where `max_pool(x, *how)` finds each maximum, counted through all spatial axes."""
    patches = _windows(x, how)
    if not isinstance(view := patches.definition, View):
        return ops.zeros(patches.shape[: x.ndim], dtype=DataType.Int)
    sizes = build.extents(x)[2:]

    def place(*index: Expr) -> Expr:
        return sweeps.number(view.index(index)[2:], sizes)

    dtype = _place_type(sizes)
    places = build.iota([ONE, ONE, *build.extents(patches)[2:]], place, dtype)
    chosen = _at_maximum(patches, view, places, integer_range(dtype).stop - 1)
    return ops.cast(ops.squeeze(chosen, _taps(patches)), DataType.Int)


@op
def max_pool_dgrad(dy: TensorView, indices: TensorView, shape: Shape, *how: Any) -> TensorView:
    """The gradient by the input, which had this shape and gave these `max_pool_indices`."""
    x = ops.zeros(shape, dtype=dy.dtype)
    patches = _windows(x, how)
    if not isinstance(patches.definition, View):
        return x
    sizes = build.extents(x)[2:]
    chosen = with_axes(ops.cast(indices, _place_type(sizes)), patches.ndim, _taps(patches))
    further = [ONE] * (readers(patches, chosen).ndim - x.ndim)
    own = build.iota(
        [ONE, ONE, *sizes, *further], lambda *i: sweeps.number(i[2 : x.ndim], sizes), chosen.dtype
    )
    return fitted(_collected(patches, dy, chosen, own), x)


@op
def avg_pool_dgrad(dy: TensorView, shape: Shape, *how: Any) -> TensorView:
    """The gradient by the input of `avg_pool(x, *how)`, for an `x` of this shape."""
    x = ops.zeros(shape, dtype=dy.dtype)
    y = ops.avg_pool(x, *how)
    if build.is_empty(y.extents):
        return x
    while y is not x:  # a chain, whose other operands are the divisors
        operand, vjp = next(iter(primitives.vjps(y, dy)))
        y = build.tensor(operand)
        dy = fitted(vjp(), y)
    return dy
