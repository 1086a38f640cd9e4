"""Moves block scales into the MmaOp, so that tensor cores multiply the 8-bit floats as they lie."""

from __future__ import annotations

from tilefuse.fusion.ir.builder import logical_shape, reduced_places
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import MmaOp, mma_of
from tilefuse.fusion.ir.rewrite import Rewriter, rewrite
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.scheduler.analysis.contraction import is_matrix_product
from tilefuse.scheduler.plan import Options


def fold_block_scales(fusion: Fusion, options: Options) -> Fusion:
    def rule(new: Rewriter, tv: TensorView) -> TensorView:
        (a, scale_a), (b, scale_b) = (factor.operands for factor in tv.operands)
        op = MmaOp(tuple(new[x] for x in (a.operands[0], b.operands[0], scale_a, scale_b)), has_scales=True)
        return new.add(op, logical_shape(tv), tv.dtype, reduced_places(tv))

    return rewrite(fusion, rule, lambda tv: is_matrix_product(tv) and mma_of(tv).is_dequantized)
