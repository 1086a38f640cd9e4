"""Forms a grouped GEMM out of the product with every group's matrix, and the choice of a row's own."""

from __future__ import annotations

from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.rewrite import copy_fusion
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.schedule.group_primitives import picks_a_group
from tilefuse.scheduler.analysis.contraction import is_matrix_product
from tilefuse.scheduler.plan import Options


def form_grouped_mma(fusion: Fusion, options: Options) -> Fusion:
    def is_chosen(mma: TensorView) -> bool:
        is_matrix = picks_a_group(mma) and 1 not in mma.extents[1:]
        return is_matrix and is_matrix_product(mma)

    if not any(map(is_chosen, fusion.mmas)):
        return fusion
    fusion = copy_fusion(fusion)
    for mma in filter(is_chosen, fusion.mmas):
        mma.join_groups()
    return copy_fusion(fusion)
