"""Keeps values equal that are equal in eager mode, such as a maximum and the element that it came from.

Where a value is rounded depends on the cuts, and the backward pass computes some again. The gradient of
`amax` would then find no element that equals the maximum, and divide by a count of zero.
"""

from __future__ import annotations

import torch
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from tilefuse.backend import lowerings
from tilefuse.backend.values import ROUNDED, tensors_of

aten, prims = torch.ops.aten, torch.ops.prims

COMPARISONS = {aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge}
_EXTREMES = {aten.amax, aten.amin, aten.max, aten.min, aten.logsumexp}
_PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.convolution}  # never computed twice
_EXACT = {aten.abs, aten.neg, aten._to_copy, prims.convert_element_type}


def keep_ties(module: GraphModule, *, is_training: bool) -> None:
    """All that leads to a comparison is rounded after each op, as in eager mode. A sign needs no rounding.

    In training so is all that leads to an extreme, because the backward pass reads what was saved rounded.
    """
    pending = []
    for node in module.graph.nodes:
        sides = [side for side in node.all_input_nodes if _is_computed_float(side)]
        is_comparison = _operator(node) in COMPARISONS and not _tests_sign_or_nan(node)
        if is_comparison or (is_training and _operator(node) in _EXTREMES):
            pending += sides
        if _operator(node) is aten.eq and len(sides) == 2:
            for side in sides:  # computed again, even float32 may differ in its last bit
                _origin(side).meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
    while pending:
        if not (node := pending.pop()).meta.get(ROUNDED):
            node.meta[ROUNDED] = True
            if lowerings.find(node) and _operator(node) not in _PRODUCTS:
                pending += node.all_input_nodes


def _operator(node: Node) -> object:
    return getattr(node.target, "overloadpacket", None)


def _tests_sign_or_nan(comparison: Node) -> bool:
    a, b = comparison.args
    return a is b or b == 0


def _is_computed_float(node: Node) -> bool:
    is_float = any(tensor.is_floating_point() for tensor in tensors_of(node))
    return is_float and not lowerings.find(_origin(node), lowerings.FACTORIES)


def _origin(node: Node) -> Node:
    while _operator(node) in _EXACT or lowerings.find(node, lowerings.VIEWS):
        node = node.args[0]
    return node
