"""How temporaries lie in memory."""

from __future__ import annotations

from collections.abc import Sequence

from tilefuse.fusion.dtypes import DataType
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import Expr
from tilefuse.fusion.ir.builder import replaced
from tilefuse.fusion.ir.tensor import Strided, TensorView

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
    memory = tv.memory
    assert memory is not None
    outermost = next((d for d in memory.order if memory.strides[d] != 0), None)
    elements = 1 if outermost is None else tv.extents[outermost] * memory.strides[outermost]
    return algebra.ceildiv(elements * tv.dtype.bits, 128) * 16
