"""Device-side assertions: conditions on data that stop a kernel, as they do in PyTorch."""

from __future__ import annotations

from tilefuse.fusion.dtypes import DataType, Kind
from tilefuse.fusion.errors import replayed_operator
from tilefuse.fusion.index.expr import Expr
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ops import build, pointwise
from tilefuse.fusion.ops.context import current_call, error, op
from tilefuse.fusion.ops.symbolic import Size


def is_within(index: TensorView, size: Expr) -> TensorView:
    wide = build.convert(index, DataType.Int)
    return pointwise.bitwise_and(pointwise.ge(wide, 0), pointwise.lt(wide, Size(size)))


def require_indices(index: TensorView) -> None:
    if build.tensor(index).dtype.kind is not Kind.Integer:
        raise error(f"indices must be integers, but they are {index.dtype.name}. Use ops.cast first.")


def in_range(index: TensorView, size: Expr, *, wraps: bool = False) -> TensorView:
    """The indices, checked to be positions on an axis. If it `wraps`, negative ones count from the end."""
    require_indices(index)
    if size == 0 and not build.is_empty(index.extents):
        raise error("the indexed axis is empty, so every index is out of range.")
    if wraps:
        index = build.convert(index, DataType.Int)
        index = pointwise.where(pointwise.lt(index, 0), pointwise.add(index, Size(size)), index)
    name = replayed_operator() or current_call().name.replace("getitem", "x[indices]")
    lowest = "minus that size" if wraps else "0"
    problem = f"an index is out of range. It must be below the size of its axis, and at least {lowest}"
    return build.checked(index, is_within(index, size), f"{name}: {problem}")


@op
def checked_index(index: TensorView, size: Size | int, wraps: bool) -> TensorView:
    """Checks indices by `in_range`, for an operator of PyTorch that is written with other ops."""
    return in_range(index, build.new_extent(size), wraps=wraps)


@op
def device_assert(condition: TensorView, message: str) -> TensorView:
    """The condition, which fails with this message where it is false."""
    holds = pointwise.ne(condition, 0)
    return build.checked(holds, holds, message)
