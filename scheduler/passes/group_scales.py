"""Moves the scale of a group of quantized weights from each weight to the group's float32 sum.

With few rows the sums are fewer than the weights, which then need not be rounded either.
"""

from __future__ import annotations

from tilefuse.fusion.ir.builder import logical_shape, reduced_places
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import Constant, MmaOp
from tilefuse.fusion.ir.rewrite import Rewriter, rewrite
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.scheduler.matmul.operands import scaled_groups


def scale_sums(segment: Fusion) -> Fusion:
    def rule(new: Rewriter, mma: TensorView) -> TensorView:
        found, one = [scaled_groups(x) for x in mma.operands], Constant(1.0)
        factors = [new[own.values if own else x] for own, x in zip(found, mma.operands, strict=True)]
        scales = [new[own.scales] if own else new.add(one, (), mma.operands[0].dtype) for own in found]
        op = MmaOp((*factors, *scales), has_scales=True)
        return new.add(op, logical_shape(mma), mma.dtype, reduced_places(mma))

    return rewrite(segment, rule, lambda tv: isinstance(tv.definition, MmaOp))
