"""Kinds of MmaOp for 4-bit integers and for scaled 8-bit floats."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tilefuse.fusion.dtypes import DataType
from tilefuse.fusion.ir.nodes import MmaOp

if TYPE_CHECKING:
    from tilefuse.fusion.ir.tensor import TensorView

HALVES = {DataType.Int8: DataType.Int4, DataType.UInt8: DataType.UInt4}
SCALE_BLOCK = 128  # elements along an axis that share a scale


@dataclass(frozen=True, eq=False)
class PackedMmaOp(MmaOp):
    """Each element of an operand is a byte that holds two 4-bit integers, so K counts pairs.

    A term is the product of the low halves plus that of the high halves. Only tensor cores compute it.
    """


@dataclass(frozen=True, eq=False)
class FastMmaOp(MmaOp):
    """An ordinary MmaOp of 8-bit floats, whose whole sum may stay in the tensor cores' short accumulator."""


@dataclass(frozen=True, eq=False)
class DequantizedMmaOp(MmaOp):
    """An ordinary MmaOp, each of whose float32 operands is `convert(x) * scale` for an 8-bit float x.

    The scales are constant within blocks along K. It need only be as precise as a product of the x.
    """


@dataclass(frozen=True, eq=False)
class ScaledMmaOp(MmaOp):
    """The sum of a * b * scale_a * scale_b, whose scales are constant within blocks along K.

    Tensor cores sum a * b within a block, and the scales multiply that partial sum.
    """

    operands: tuple[TensorView, TensorView, TensorView, TensorView]  # type: ignore[assignment]

    def __post_init__(self) -> None:
        assert len(self.operands) == 4, "a rewrite dropped the scales"
