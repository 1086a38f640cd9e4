"""How temporaries lie in memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilefuse.fusion.dtypes import DataType
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import TRUE, ZERO, Expr
from tilefuse.fusion.ir.builder import replaced
from tilefuse.fusion.ir.nodes import Broadcast, Element, Exit, Reshape, Squeeze, View
from tilefuse.fusion.ir.tensor import Strided, TensorView
from tilefuse.fusion.ir.traverse import resolve
from tilefuse.scheduler.analysis.access import as_digits, from_digits, long_axes, volume

PITCH_BYTES = 128  # a row of a tile then lies in one cache line


def dense_layout(shape: Sequence[Expr], innermost: int | None) -> Strided:
    """A row-major layout, but for the `innermost` axis."""
    return Strided.dense(tuple(shape), tuple(sorted(range(len(shape)), key=lambda d: d == innermost)))


def padded_layout(
    shape: Sequence[Expr], dtype: DataType, innermost: int, pitch_bytes: int = PITCH_BYTES
) -> Strided:
    """A dense layout whose rows start at multiples of `pitch_bytes`."""
    unit = pitch_bytes * 8 // dtype.bits
    return dense_layout(replaced(shape, innermost, algebra.ceildiv(shape[innermost], unit) * unit), innermost)


def allocated_bytes(tv: TensorView) -> Expr:
    """The bytes that a temporary takes."""
    assert tv.memory is not None
    return bytes_in(tv.memory, tv.extents, tv.dtype)


def bytes_in(memory: Strided, shape: Sequence[Expr], dtype: DataType) -> Expr:
    outermost = next((d for d in memory.order if memory.strides[d] != 0), None)
    elements = 1 if outermost is None else shape[outermost] * memory.strides[outermost]
    return algebra.ceildiv(elements * dtype.bits, 128) * 16


def layout_beneath(view: TensorView, memory: Strided, source: TensorView) -> Strided | None:
    """The strides, if any, that `source` needs for a reshaping or permutation of it to lie in `memory`."""

    def element(position: Element) -> Element:
        return resolve(view, position, lambda tv: tv is source).index

    found = resolve(view, stop=lambda tv: tv is source)
    is_whole = all(
        isinstance(op, Reshape | Broadcast | Squeeze | Exit) or type(op) is View for op, _ in found.views
    )
    if (
        found.base is not source
        or found.valid != TRUE
        or volume(view.axes) != volume(source.axes)
        or not is_whole
    ):
        return None
    digits = as_digits(view.axes, element)
    position = from_digits(digits)
    ordered = long_axes(axis for d in memory.order for axis in digits[d])
    index, address = element(position), algebra.dot(position, memory.strides)
    steps = algebra.linear(address, [axis.var for axis in ordered])
    assert steps is not None
    # The digit that counts single elements of an axis gives it its stride, and its place in the order.
    lowest = [next((a for a in ordered if algebra.terms_of(i).get((a.var,)) == 1), None) for i in index]
    strides = tuple(ZERO if axis is None else steps[1][axis.var] for axis in lowest)
    if algebra.dot(index, strides) != address:
        return None
    order = sorted(range(len(index)), key=lambda d: ordered.index(axis) if (axis := lowest[d]) else -1)
    return replace(memory, strides=strides, order=tuple(order))
