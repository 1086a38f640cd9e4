"""How temporaries lie in memory."""

from __future__ import annotations

from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import Expr
from tilefuse.fusion.ir.tensor import Strided, TensorView

PITCH_BYTES = 128  # a row of a tile then lies in one cache line


def dense_layout(tv: TensorView, innermost: int | None) -> Strided:
    """Row-major, but for the `innermost` axis."""
    return Strided.dense(tv.extents, tuple(sorted(range(len(tv.axes)), key=lambda d: d == innermost)))


def padded_layout(tv: TensorView, innermost: int, pitch_bytes: int = PITCH_BYTES) -> Strided:
    """The same, with rows that start at multiples of `pitch_bytes`."""
    unit = pitch_bytes * 8 // tv.dtype.bits
    shape = list(tv.extents)
    shape[innermost] = algebra.ceildiv(shape[innermost], unit) * unit
    return Strided.dense(tuple(shape), dense_layout(tv, innermost).order)


def allocated_bytes(tv: TensorView, memory: Strided | None = None) -> Expr:
    """What a tensor takes in this layout, or else in its own."""
    memory = memory or tv.memory
    assert memory is not None
    outermost = next((d for d in memory.order if memory.strides[d] != 0), None)
    elements = 1 if outermost is None else tv.extents[outermost] * memory.strides[outermost]
    return algebra.ceildiv(elements * tv.dtype.bits, 128) * 16
