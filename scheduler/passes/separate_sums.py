"""Has an epilogue read float32 sums of FMAs plus zero, which keeps ptxas from tying their registers to it.

Sums that are stored as a vector must lie in neighbouring registers, whose banks are then those of the
operands that they meet. On an H200 that costs a product up to 7%. The compiler cannot drop the addition.
"""

from __future__ import annotations

from tilefuse.fusion.dtypes import DataType
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import MmaOp
from tilefuse.fusion.ir.rewrite import Rewriter, rewrite
from tilefuse.fusion.ir.tensor import TensorView


def separate_sums(segment: Fusion) -> Fusion:
    def plus_zero(new: Rewriter, mma: TensorView) -> TensorView:
        sums = new.copy(mma)
        return new.like(mma, "sums").apply("add", sums, 0.0)

    return rewrite(
        segment, plus_zero, lambda tv: isinstance(tv.definition, MmaOp) and tv.dtype is DataType.Float
    )
