"""Gives PyTorch's nodes their sizes from the graph's inputs: to ask a region's result would end it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from torch import SymInt
from torch.fx import Graph, GraphModule, Node
from torch.utils._sympy.functions import FloorDiv, Mod, PythonMod

from tilefuse.backend import lowerings, support
from tilefuse.backend.values import value_of

_DIVISIONS = {FloorDiv: operator.floordiv, Mod: operator.mod, PythonMod: operator.mod}


def detach_sizes(module: GraphModule, device_type: str) -> None:
    def is_left(size: Node, user: Node) -> bool:
        return user.op == "call_function" and support.obstacle(user, device_type) is not None

    respell_sizes(module.graph, is_left)


def respell_sizes(graph: Graph, is_wanted: Callable[[Node, Node], bool]) -> None:
    """Computes a size from the graph's inputs, for each pair of a size and its user that `is_wanted`."""
    inputs = [node for node in graph.find_nodes(op="placeholder") if isinstance(value_of(node), SymInt)]
    known = {value_of(node).node.expr: node for node in inputs}

    def call(function: Any, *args: Any) -> Node:
        node = graph.call_function(function, args)
        node.meta["val"] = function(*(value_of(arg) if isinstance(arg, Node) else arg for arg in args))
        return node

    def spell(size: Any) -> Any:
        if size.is_Integer or size in known:
            return int(size) if size.is_Integer else known[size]
        function, terms = _parts(size)
        return functools.reduce(functools.partial(call, function), map(spell, terms))

    def can_spell(size: Any) -> bool:
        return (
            size.is_Integer
            or size in known
            or (bool(terms := _parts(size)[1]) and all(map(can_spell, terms)))
        )

    for node in list(graph.nodes):
        if lowerings.find(node, lowerings.SIZES) and isinstance(value_of(node), SymInt):
            size = value_of(node).node.expr
            users = [user for user in node.users if is_wanted(node, user)]
            if users and not size.is_Integer and can_spell(size):
                with graph.inserting_before(node):
                    spelled = spell(size)
                for user in users:
                    user.replace_input_with(node, spelled)


def _parts(size: Any) -> tuple[Any, list[Any]]:
    """The operator that joins the terms of a SymPy expression, and the terms. Other kinds have none."""
    if size.is_Add or size.is_Mul:
        return operator.add if size.is_Add else operator.mul, list(size.args)
    if size.is_Pow and size.exp.is_Integer and size.exp > 0:
        return operator.mul, [size.base] * int(size.exp)
    return _DIVISIONS.get(size.func), list(size.args) if size.func in _DIVISIONS else []
