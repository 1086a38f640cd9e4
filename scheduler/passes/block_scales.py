"""Takes scales off the operands of a product, so that tensor cores multiply the 8-bit floats as they lie."""

from __future__ import annotations

from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.products import DequantizedMmaOp, ScaledMmaOp
from tilefuse.scheduler.analysis.specialize import copy_fusion
from tilefuse.scheduler.segment.groups import is_matrix_product


def with_scaled_sums(fusion: Fusion) -> Fusion:
    """A copy in which partial sums are scaled, or the fusion itself if it has no scales along K."""
    if not any(isinstance(tv.definition, DequantizedMmaOp) for tv in fusion.mmas):
        return fusion
    fusion = copy_fusion(fusion)
    for tv in fusion.mmas:
        if isinstance(tv.definition, DequantizedMmaOp) and is_matrix_product(tv):
            (a, scale_a), (b, scale_b) = (operand.operands for operand in tv.operands)
            fusion.define(tv, ScaledMmaOp((a.operands[0], b.operands[0], scale_a, scale_b)))
    return copy_fusion(fusion)
