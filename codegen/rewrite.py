"""Walks and rebuilds kernel IR."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from tilefuse.codegen import kernel_ir as ir
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import FALSE, TRUE, Expr, Index, Var
from tilefuse.fusion.ir.tensor import TensorView

Node = TypeVar("Node")

_BODIES = ("body", "otherwise")
# The fields of each node that hold expressions, values or arguments.
_OPERANDS: dict[type, tuple[str, ...]] = {
    ir.FromIndex: ("index",),
    ir.Load: ("buffer", "index"),
    ir.Apply: ("args",),
    ir.Predicated: ("condition", "value", "otherwise"),
    ir.Ref: ("buffer", "index"),
    ir.Descriptor: ("start", "advance_bytes"),
    ir.Let: ("value",),
    ir.Assign: ("value",),
    ir.Store: ("buffer", "index", "value"),
    ir.Call: ("args",),
    ir.For: ("start", "stop", "step"),
    ir.If: ("condition",),
}


def bodies(stmt: ir.Stmt) -> dict[str, ir.Body]:
    return {name: getattr(stmt, name) for name in _BODIES if hasattr(stmt, name)}


def map_bodies(stmt: ir.Stmt, change: Callable[[ir.Body], Iterable[ir.Stmt]]) -> ir.Stmt:
    changed: dict[str, Any] = {name: tuple(change(body)) for name, body in bodies(stmt).items()}
    return dataclasses.replace(stmt, **changed) if changed else stmt  # type: ignore[type-var]


def walk(body: Iterable[ir.Stmt]) -> Iterator[ir.Stmt]:
    for stmt in body:
        yield stmt
        for inner in bodies(stmt).values():
            yield from walk(inner)


def expand(body: ir.Body, replace: Callable[[ir.Stmt], Iterable[ir.Stmt]]) -> ir.Body:
    """Replace every statement by any number of others, innermost first."""
    return tuple(
        new for stmt in body for new in replace(map_bodies(stmt, lambda inner: expand(inner, replace)))
    )


def attributed(body: ir.Body, *tensors: TensorView) -> ir.Body:
    """The body, with `tensors` as the origin of each statement that has none yet."""

    def mark(stmt: ir.Stmt) -> list[ir.Stmt]:
        if isinstance(stmt, ir.Attributed) and not stmt.origin:
            return [dataclasses.replace(stmt, origin=tensors)]
        return [stmt]

    return expand(body, mark)


def leaves(node: object) -> Iterator[object]:
    """The index expressions, temporaries, buffers and tensor maps that a node uses, its bodies aside."""
    if isinstance(node, tuple):
        for item in node:
            yield from leaves(item)
    elif type(node) in _OPERANDS:
        for name in _OPERANDS[type(node)]:
            yield from leaves(getattr(node, name))
    else:
        yield node


def uses(node: object) -> Iterator[object]:
    """Like `leaves`, with each index expression replaced by its variables."""
    for leaf in leaves(node):
        yield from leaf.vars if isinstance(leaf, Expr) else (leaf,)


def map_indices(node: Node, change: Callable[[Expr], Expr]) -> Node:
    """Change each index expression of a node, its bodies aside."""
    result: Any = node
    if isinstance(node, Expr):
        result = change(node)
    elif isinstance(node, tuple):
        result = tuple(map_indices(item, change) for item in node)
    elif type(node) in _OPERANDS:
        fields = {name: map_indices(getattr(node, name), change) for name in _OPERANDS[type(node)]}
        result = dataclasses.replace(result, **fields)
    return result  # type: ignore[no-any-return]


def substitute(body: ir.Body, values: Mapping[Var, Expr]) -> ir.Body:
    return expand(body, lambda stmt: [map_indices(stmt, lambda e: algebra.substitute(e, values))])


def when(condition: Expr, body: Iterable[ir.Stmt], otherwise: Iterable[ir.Stmt] = ()) -> ir.Body:
    """An `If`, unless the outcome is known."""
    body, otherwise = tuple(body), tuple(otherwise)
    if condition in (TRUE, FALSE):
        return body if condition == TRUE else otherwise
    return (ir.If(condition, body, otherwise),) if body or otherwise else ()


def unrolled(name: str, count: Index, make: Callable[[Expr], Iterable[ir.Stmt]]) -> ir.Body:
    if count == 1:
        return tuple(make(algebra.expr(0)))
    var = Var(name, count)
    return (ir.For(var, algebra.expr(count), tuple(make(var)), unroll=True),)


def predicated(condition: Expr, value: ir.Value, otherwise: ir.Value) -> ir.Value:
    return (
        value
        if condition == TRUE
        else otherwise
        if condition == FALSE
        else ir.Predicated(condition, value, otherwise)
    )


def declared(stmt: ir.Stmt) -> object:
    match stmt:
        case ir.Let(target) | ir.For(target) | ir.Call(result=target) | ir.Allocate(target):
            return target
    return None


def bound_variables(body: ir.Body) -> set[object]:
    return set(map(declared, walk(body)))


def with_new_variables(body: ir.Body) -> ir.Body:
    """A copy that binds other index variables, so that it can stand in one scope with the original."""
    targets = (stmt.target for stmt in walk(body) if isinstance(stmt, ir.Let) and not stmt.mutable)
    new = {v: Var(v.name, v.limit, lo=v.lo, divisor=v.divisor) for v in targets if isinstance(v, Var)}

    def renamed(stmt: ir.Stmt) -> list[ir.Stmt]:
        match stmt:
            case ir.Let(Var() as target) if target in new:
                return [dataclasses.replace(stmt, target=new[target])]
        return [stmt]

    return substitute(expand(body, renamed), new) if new else body
