"""Ops that make a tensor from numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilefuse.fusion.dtypes import DataType, Kind
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import ZERO, Expr
from tilefuse.fusion.ir.nodes import Expand
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ops import build, pointwise
from tilefuse.fusion.ops.build import Shape
from tilefuse.fusion.ops.context import error, op
from tilefuse.fusion.ops.fitting import require_fit
from tilefuse.fusion.ops.promotion import Operand, is_weak, type_of_scalars
from tilefuse.fusion.ops.symbolic import Size, as_expr, size_value


def _filled(shape: Sequence[Expr], value: Operand, dtype: DataType | None) -> TensorView:
    if dtype is None:
        dtype = type_of_scalars([value]) if is_weak(value) else build.tensor(value).dtype
    require_fit(value, build.data_type(dtype))
    if not isinstance(value, TensorView | Size):
        return build.constant(value, dtype, shape)
    if isinstance(value, TensorView) and value.axes:
        raise error(f"the value must be a scalar, but its shape is {build.show(value.extents)}.")
    scalar = pointwise.cast(value, dtype)
    return build.arrange(Expand, scalar, shape, []) if shape else scalar


@op
def full(shape: Shape, value: Operand, *, dtype: DataType | None = None) -> TensorView:
    return _filled([build.new_extent(size) for size in build.as_tuple(shape)], value, dtype)


@op
def zeros(shape: Shape, *, dtype: DataType | None = None) -> TensorView:
    return full(shape, 0.0, dtype=dtype)


@op
def ones(shape: Shape, *, dtype: DataType | None = None) -> TensorView:
    return full(shape, 1.0, dtype=dtype)


@op
def full_like(x: TensorView, value: Operand, *, dtype: DataType | None = None) -> TensorView:
    return _filled(build.extents(x), value, dtype or x.dtype)


@op
def zeros_like(x: TensorView, *, dtype: DataType | None = None) -> TensorView:
    return full_like(x, 0, dtype=dtype)


@op
def ones_like(x: TensorView, *, dtype: DataType | None = None) -> TensorView:
    return full_like(x, 1, dtype=dtype)


@op
def arange(
    start: Size | float,
    end: Size | float | None = None,
    step: Size | float = 1,
    *,
    dtype: DataType | None = None,
) -> TensorView:
    """Evenly spaced numbers from 0 or `start`, up to but not including `end`."""
    if end is None:
        start, end = 0, start
    if not all(isinstance(number, int | float | Size) for number in (start, end, step)):
        raise error(
            "start, end and step decide a size, so they must be plain numbers or entries of a shape. "
            "To use a run-time scalar, write ops.arange(n) * step + start."
        )
    if isinstance(start, float) or isinstance(end, float) or isinstance(step, float):
        first, last, stride = (n if isinstance(n, float) else size_value(n) for n in (start, end, step))
        return _float_range(first, last, stride, build.data_type(dtype or DataType.Float))
    return _integer_range(as_expr(start), as_expr(end), as_expr(step), build.data_type(dtype or DataType.Int))


def _never_arrives(start: object, end: object, step: object) -> Exception:
    return error(f"steps of {step} never lead from {start} to {end}.")


def _integer_range(start: Expr, end: Expr, step: Expr, dtype: DataType) -> TensorView:
    sizes = build.sizes()
    direction = 1 if sizes.expect(algebra.at_most(0, step)) else -1
    distance, stride = (end - start) * direction, sizes.extent(step * direction)
    if stride == 0 or not sizes.expect(algebra.at_most(ZERO, distance)):
        raise _never_arrives(*map(sizes.show, (start, end, step)))
    count = sizes.extent(algebra.ceildiv(distance, stride))
    if count != 0:
        for value in (start, start + (count - 1) * step):
            require_fit(Size(value), dtype)
    return pointwise.cast(build.iota([count], lambda i: start + i * step, dtype.compute), dtype)


def _float_range(start: float, end: float, step: float, dtype: DataType) -> TensorView:
    if step == 0 or not 0 <= (end - start) / step < math.inf:
        raise _never_arrives(start, end, step)
    if dtype.kind is Kind.Integer and (start % 1 or step % 1):
        raise error(
            f"{dtype.name} holds no fractions, but the range starts at {start} and has steps of {step}. "
            f"Use whole numbers, or truncate each element with ops.cast(ops.arange(...), {dtype!r})."
        )
    count = math.ceil((end - start) / step)
    if count:
        for value in (start, start + (count - 1) * step):
            require_fit(value, dtype)
    exact = dtype.compute if dtype.kind is Kind.Float else DataType.Double
    return pointwise.cast(build.iota([algebra.expr(count)], lambda i: i, exact) * step + start, dtype)
