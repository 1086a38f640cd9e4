"""Ops that scale each row by a statistic of that row."""

from __future__ import annotations

import math

import numpy as np

from tilefuse.fusion.dtypes import DataType
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ops import build, pointwise, reductions
from tilefuse.fusion.ops.build import Shape
from tilefuse.fusion.ops.context import error, op
from tilefuse.fusion.ops.promotion import Operand


def _maximum(x: TensorView, dim: int) -> TensorView:
    build.axis(dim, max(1, x.ndim))  # one dim, and not a list
    return reductions.fold("maximum", x, reductions.reduced_axes(x, dim), True, x.dtype)


@op
def softmax_parts(x: TensorView, dim: int, is_safe: bool) -> tuple[TensorView, TensorView, TensorView]:
    """The weights `exp(x - shift) * reciprocal`, and each row's shift and reciprocal of its sum.

    A row of -inf has no maximum to subtract and no sum to divide by. If `is_safe`, both are zero there.
    """
    shift = _maximum(x, dim)
    if is_safe:
        shift = pointwise.where(pointwise.eq(shift, -math.inf), 0, shift)
    weights = pointwise.exp(x - shift)
    total = reductions.sum(weights, dim, keepdim=True)
    # One division for a row: a correctly rounded one for each element would cost more than its load.
    reciprocal = pointwise.reciprocal(total)
    if is_safe:
        reciprocal = pointwise.where(pointwise.eq(total, 0), 0, reciprocal)
    return weights * reciprocal, shift, reciprocal


@op
def softmax(x: TensorView, dim: int, *, dtype: DataType | None = None) -> TensorView:
    x, dtype = reductions.floats(x, dtype)
    return build.convert(softmax_parts(x, dim, False)[0], dtype)


@op
def safe_softmax(x: TensorView, dim: int, *, dtype: DataType | None = None) -> TensorView:
    """The softmax of attention, in which a row of -inf gives zeros and not NaN."""
    x, dtype = reductions.floats(x, dtype)
    return build.convert(softmax_parts(x, dim, True)[0], dtype)


@op
def log_softmax(x: TensorView, dim: int, *, dtype: DataType | None = None) -> TensorView:
    x, dtype = reductions.floats(x, dtype)
    shifted = x - _maximum(x, dim)
    return build.convert(
        shifted - pointwise.log(reductions.sum(pointwise.exp(shifted), dim, keepdim=True)), dtype
    )


def _row_axes(x: TensorView, normalized_shape: Shape, **parameters: TensorView | None) -> tuple[int, ...]:
    """The last axes of `x`, once it is checked that they and the parameters have `normalized_shape`."""
    row = [build.new_extent(size) for size in build.as_tuple(normalized_shape)]
    if not row:
        raise error("normalized_shape needs at least one size.")
    given = {name: build.extents(value) for name, value in parameters.items() if value is not None}
    for name, shape in {"end of the input's shape": x.extents[-len(row) :], **given}.items():
        if len(shape) != len(row) or not all(map(build.sizes().unify, shape, row)):
            raise error(f"normalized_shape is {build.show(row)}, but the {name} is {build.show(shape)}.")
    return tuple(range(x.ndim - len(row), x.ndim))


def _unit_rms(x: TensorView, dims: tuple[int, ...], eps: Operand, weight: TensorView | None) -> TensorView:
    result = x * pointwise.rsqrt(reductions.mean(x * x, dims, keepdim=True) + eps)
    return result if weight is None else result * build.computed_as(weight, x.dtype)


@op
def layer_norm(
    x: TensorView,
    normalized_shape: Shape,
    weight: TensorView | None = None,
    bias: TensorView | None = None,
    eps: Operand = 1e-5,
) -> TensorView:
    x, dtype = reductions.floats(x)
    dims = _row_axes(x, normalized_shape, weight=weight, bias=bias)
    result = _unit_rms(x - reductions.mean(x, dims, keepdim=True), dims, eps, weight)
    return build.convert(result if bias is None else result + build.computed_as(bias, x.dtype), dtype)


@op
def rms_norm(
    x: TensorView, normalized_shape: Shape, weight: TensorView | None = None, eps: Operand | None = None
) -> TensorView:
    """Divides each row by its root mean square.

    `eps` defaults to the machine epsilon of the type that `x` is computed in.
    """
    x, dtype = reductions.floats(x)
    dims = _row_axes(x, normalized_shape, weight=weight)
    eps = float(np.finfo(x.dtype.numpy).eps) if eps is None else eps
    return build.convert(_unit_rms(x, dims, eps, weight), dtype)
