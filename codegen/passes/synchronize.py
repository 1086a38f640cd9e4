"""Passes that place each ring's operations around the statements that fill and read it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from tilefuse.codegen import ptx
from tilefuse.codegen.analysis.context import Context
from tilefuse.codegen.analysis.placement import refuse, uses_wgmma
from tilefuse.codegen.kernel_ir import Body, Call, For, Pending, Ref, Stmt
from tilefuse.codegen.passes.loops import Compute, Fill, Initialize
from tilefuse.codegen.passes.rings import Ring
from tilefuse.codegen.rewrite import attributed, map_bodies, walk, when
from tilefuse.codegen.select.mma import overwrites_first
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import ZERO, Var
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.schedule.parallel import MemoryType

ROOMY_ACCUMULATOR = 64  # registers, of which a thread can spare as many again. Zeroing costs up to 3%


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


def _pins(tensors: Iterable[TensorView], context: Context) -> Body:
    buffers = (context.on_chip[tv].buffer for tv in tensors)
    return tuple(Call(ptx.Pin(b.dtype, b.size * b.dtype.bytes // 4), (Ref(b),)) for b in buffers)


def _is_wgmma_batch(stmt: Stmt) -> bool:
    if isinstance(stmt, For):
        return (stmt.unroll or stmt.stop == 1) and all(map(_is_wgmma_batch, stmt.body))
    return isinstance(stmt, Compute) and uses_wgmma(stmt.tv)


def fence_wgmmas(body: Body, context: Context) -> Body:
    """Wrap each run of wgmmas in a fence, a commit and a wait.

    The wait leaves as many groups running as their operands' ring allows; those are awaited after the loop.
    """

    def visit(body: Body, loop: Var | None) -> tuple[Body, list[TensorView]]:
        result: list[Stmt] = []
        running: list[TensorView] = []
        batches = [stmt for stmt in body if _is_wgmma_batch(stmt)]
        for stmt in body:
            if isinstance(stmt, Initialize) and uses_wgmma(stmt.tv):
                is_needless = overwrites_first(stmt.tv, context) and not _needs_free_registers(
                    stmt.tv, context
                )
                result += () if is_needless else (stmt, *_pins([stmt.tv], context))
            elif _is_wgmma_batch(stmt):
                accumulators = _computed([stmt])
                operands = [source for tv in accumulators for source in context.placement.sources[tv]]
                in_registers = [tv for tv in dict.fromkeys(operands) if tv.memory_type is MemoryType.Local]
                accumulates = all(loop in {a.var for a in tv.reduced_loops} for tv in accumulators)
                allowed = min((_in_flight(tv, loop) for tv in operands), default=0)
                pending = allowed if accumulates and len(batches) == 1 else 0
                before = (*_pins(in_registers, context), Call(ptx.WgmmaFence()))
                after = (Call(ptx.WgmmaCommit()), Call(ptx.WgmmaWait(pending)))
                settled = _pins(() if pending else accumulators, context)
                result += attributed((*before, stmt, *after, *settled), *accumulators)
                running += accumulators if pending else []
            elif isinstance(stmt, For):
                inner, left_running = visit(stmt.body, stmt.var)
                result.append(replace(stmt, body=inner))
                if left_running:
                    awaited = (Call(ptx.WgmmaWait(0)), *_pins(left_running, context))
                    result += attributed(awaited, *left_running)
            else:
                result.append(map_bodies(stmt, lambda inner: visit(inner, None)[0]))
        return tuple(result), running

    return visit(body, None)[0]


def _needs_free_registers(acc: TensorView, context: Context) -> bool:
    """Whether to zero a large accumulator, so that ptxas can reuse its registers between tiles.

    ptxas cannot tell that a tile's first wgmma ignores the accumulator, and so keeps the last tile's alive
    through the epilogue. Zeroing it lets tensors that are held there take its registers.
    """
    readers = context.placement.readers[acc]
    is_held = any(r.memory_type is MemoryType.Local and not r.reduction_axes for r in readers)
    return is_held and context.on_chip[acc].buffer.size > ROOMY_ACCUMULATOR


def _in_flight(tv: TensorView, loop: Var | None) -> int:
    at_this_loop = tv.depth > 0 and loop is not None and tv.loop[tv.depth - 1].var == loop
    return (
        tv.pipeline.in_flight if tv.pipeline and at_this_loop and tv.memory_type is MemoryType.Shared else 0
    )


def _is_wgmma_epilogue(stmt: Stmt) -> bool:
    return isinstance(stmt, Call) and isinstance(stmt.instruction, ptx.WgmmaCommit | ptx.WgmmaWait | ptx.Pin)


def _after_wgmmas(body: Body, position: int) -> int:
    """The first position from here on at which the wgmmas just before have been awaited."""
    while position < len(body) and _is_wgmma_epilogue(body[position]):
        position += 1
    return position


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
                done = _after_wgmmas(result, 0)
                result = (
                    replace(stmt, body=_place(stmt.body, ring, stmt)),
                    *result[:done],
                    *tail,
                    *result[done:],
                )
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
    first, last = reading[0], _after_wgmmas(rest, reading[-1] + 1)
    while first and isinstance(rest[first - 1], Call):  # the wait goes before a wgmma's fence
        first -= 1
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
