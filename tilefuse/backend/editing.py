"""Changes the nodes of a traced graph, and keeps their notes of values up to date."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx import Node, Proxy
from torch.fx.node import map_arg
from torch.fx.proxy import GraphAppendingTracer

from tilefuse.backend.values import value_of

aten = torch.ops.aten


def evaluate(node: Node) -> None:
    args, kwargs = map_arg((node.args, node.kwargs), value_of)
    with detect_fake_mode(args), enable_python_dispatcher():
        node.meta["val"] = node.target(*args, **kwargs)
    node.meta.pop("tensor_meta", None)


def insert(place: Node, function: Callable[..., Any], *args: Any) -> Any:
    """Traces a function of nodes into the graph, before `place` and with its source line."""
    tracer, node = GraphAppendingTracer(place.graph), place.prev
    with place.graph.inserting_before(place):
        results = function(*map_arg(args, lambda operand: Proxy(operand, tracer)))
    while (node := node.next) is not place:
        node.meta = dict(place.meta)
        evaluate(node)
    return [result.node for result in results] if isinstance(results, list) else results.node


def cast(node: Node, dtype: torch.dtype, place: Node) -> Any:
    if value_of(node).dtype is dtype:
        return node
    return insert(place, partial(aten._to_copy.default, dtype=dtype), node)


def erase(node: Node) -> None:
    """With the nodes that only it has read."""
    operands = node.all_input_nodes
    node.graph.erase_node(node)
    for operand in operands:
        if not operand.users and operand.op == "call_function" and not operand._erased:
            erase(operand)
