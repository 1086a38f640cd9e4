"""The pass that places each ring's operations around the statements that fill and read it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from tilefuse.codegen.analysis.context import Context
from tilefuse.codegen.analysis.placement import refuse
from tilefuse.codegen.kernel_ir import Body, For, If, Pending, Stmt
from tilefuse.codegen.passes.loops import Compute, Fill
from tilefuse.codegen.passes.rings import Ring
from tilefuse.codegen.rewrite import map_bodies, walk, when
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import ZERO
from tilefuse.fusion.ir.tensor import TensorView


@dataclass(frozen=True, eq=False)
class Produce(Pending):
    """Acquires a slot, fills it with `body`, and commits it."""

    ring: Ring
    body: Body


@dataclass(frozen=True, eq=False)
class Consume(Pending):
    ring: Ring
    step: Literal["wait", "release", "advance"]
    lag: int = 0


def _computed(body: Iterable[Stmt]) -> list[TensorView]:
    return list(dict.fromkeys(stmt.tv for stmt in walk(body) if isinstance(stmt, Compute)))


def place_pipeline_operations(body: Body, context: Context) -> Body:
    for ring in context.rings:
        body = _place(body, ring, None)
    return body


def _fills(stmt: Stmt, ring: Ring) -> bool:
    return isinstance(stmt, Fill) and any(stmt.tv is tv for tv in ring.pipeline.tensors)


def _place(body: Body, ring: Ring, loop: For | None) -> Body:
    fills = [n for n, stmt in enumerate(body) if _fills(stmt, ring)]
    if not fills:
        result: Body = ()
        for stmt in reversed(body):
            holds_ring = isinstance(stmt, For) and any(_fills(inner, ring) for inner in stmt.body)
            if isinstance(stmt, For) and holds_ring:
                # The last iterations' slots are released once their wgmmas are done.
                lags = range(ring.in_flight, 0, -1)
                tail = [
                    s
                    for lag in lags
                    for s in when(algebra.at_most(lag, stmt.stop), [Consume(ring, "release", lag)])
                ]
                result = (replace(stmt, body=_place(stmt.body, ring, stmt)), *tail, *result)
            else:
                result = (map_bodies(stmt, lambda inner: _place(inner, ring, None)), *result)
        return result

    readers = set(ring.readers)
    filling = tuple(inner for n in fills for inner in getattr(body[n], "body"))  # noqa: B009
    rest = tuple(stmt for stmt in body[fills[-1] :] if not _fills(stmt, ring))
    before = tuple(stmt for stmt in body[: fills[-1]] if not _fills(stmt, ring))
    if len(fills) != len(ring.pipeline.tensors) or not readers.isdisjoint(_computed(before + filling)):
        raise refuse(
            ring.pipeline.tensors[0], "the tensors of one circular buffer cannot depend on each other."
        )
    reading = [n for n, stmt in enumerate(rest) if not readers.isdisjoint(_computed([stmt]))]
    first, last = reading[0], reading[-1] + 1
    lag = ring.in_flight if loop is not None else 0
    old_enough = algebra.at_most(lag, loop.var if loop is not None and loop.stop != 1 else ZERO)
    return (
        *before,
        Produce(ring, filling),
        *rest[:first],
        Consume(ring, "wait"),
        *rest[first:last],
        *when(old_enough, [Consume(ring, "release", lag)]),
        Consume(ring, "advance"),
        *rest[last:],
    )


def ring_steps(stmt: Stmt) -> list[Consume]:
    """The ring operations that a statement is, under whatever condition."""
    inner = stmt.body if isinstance(stmt, If) else (stmt,)
    return [step for step in inner if isinstance(step, Consume)] if len(inner) == 1 else []
