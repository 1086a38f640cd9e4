"""Has the backward pass read the very values that a forward pass compared, and not compute them again.

The gradient of `amax` would otherwise find no element that equals the maximum, and divide by a count of zero.
A saved value is an output of its region, so the rounding pass gives it one value in both passes.
"""

from __future__ import annotations

import torch
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from tilefuse.backend import lowerings
from tilefuse.backend.values import tensors_of

aten, prims = torch.ops.aten, torch.ops.prims

COMPARISONS = {aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge}
_EXTREMES = {aten.amax, aten.amin, aten.max, aten.min, aten.logsumexp}
_EXACT = {aten.abs, aten.neg, aten._to_copy, prims.convert_element_type}


def keep_ties(module: GraphModule) -> None:
    """Marks both sides of an equality as values to save. Even float32 may differ in its last bit."""
    for node in module.graph.nodes:
        if _operator(node) is aten.eq and len(sides := _computed_sides(node)) == 2:
            _save(sides)


def keep_contenders(module: GraphModule) -> None:
    """Marks the elements of a 16-bit extreme as values to save, but for scores that are to be recomputed."""
    for node in module.graph.nodes:
        if _operator(node) in _EXTREMES and any(tensor.element_size() == 2 for tensor in tensors_of(node)):
            _save(_computed_sides(node))


def _computed_sides(node: Node) -> list[Node]:
    return [side for side in node.all_input_nodes if _is_computed_float(side)]


def _save(nodes: list[Node]) -> None:
    for node in nodes:
        _origin(node).meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def _operator(node: Node) -> object:
    return getattr(node.target, "overloadpacket", None)


def _is_computed_float(node: Node) -> bool:
    is_float = any(tensor.is_floating_point() for tensor in tensors_of(node))
    is_constant = _operator(_origin(node)) is aten.lift_fresh_copy
    return is_float and not is_constant and not lowerings.find(_origin(node), lowerings.FACTORIES)


def _origin(node: Node) -> Node:
    while _operator(node) in _EXACT or lowerings.find(node, lowerings.VIEWS):
        node = node.args[0]
    return node
