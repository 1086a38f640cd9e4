"""Parallel split-K: one kernel writes partial products to a workspace, and a second adds them up."""

from __future__ import annotations

from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.rewrite import Rewriter, copy_fusion
from tilefuse.fusion.ir.tensor import Strided
from tilefuse.scheduler.matmul.config import Config
from tilefuse.scheduler.matmul.roles import Roles
from tilefuse.scheduler.steps import merge_all


def split_k_in_parallel(segment: Fusion, config: Config) -> tuple[Fusion, Fusion]:
    """A fusion whose output is the workspace, and one whose last input it is."""
    segment = copy_fusion(segment)
    roles = Roles(segment, config.atom)
    total = roles.mma
    k_tile, k = total.split(merge_all(total, roles.k_axes), config.cta_tile[2])
    _, k_tile = total.split(k_tile, config.split_k, inner=False)
    partial = total.rfactor([*roles.outer_k, total.merge(k_tile, k)])
    innermost = total.axes.index(roles.sides[0 if roles.outputs[0].layout.contiguous == 0 else 1])
    order = sorted(range(len(partial.axes)), key=lambda d: (d < len(total.axes), d == innermost))
    workspace = Strided.dense(partial.extents, tuple(order))

    first, second = Rewriter(segment), Rewriter(segment)
    for tv in segment.inputs:
        first.add_input(tv)
        second.add_input(tv)
    first.fusion.add_output(first[partial], workspace, "parts")
    second.add_input(partial, workspace).name = "parts"
    given = dict(second.known)
    for out in segment.outputs:
        second.known = dict(given)  # each output adds the parts up in its own loops
        second.add_outputs([out])
    return first.fusion, second.fusion
