"""The pass that fences asynchronous MMAs, and awaits each where its registers are next used."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial

from tilefuse.codegen import ptx
from tilefuse.codegen.analysis.context import Context
from tilefuse.codegen.kernel_ir import Body, Buffer, Call, For, Stmt, Store
from tilefuse.codegen.passes.rings import BarrierRing, Ring
from tilefuse.codegen.passes.synchronize import Consume, Produce, ring_steps
from tilefuse.codegen.rewrite import attributed, map_bodies, uses, walk
from tilefuse.codegen.select.mma import pins
from tilefuse.fusion.dtypes import DataType
from tilefuse.fusion.index.expr import Var
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.schedule.parallel import MemoryType


@dataclass
class _Batch:
    """Wgmmas that were committed together, and may still be running."""

    accumulators: list[TensorView]
    registers: set[Buffer]  # that they write or read
    rings: set[Ring]  # whose slots they read
    releases: list[Stmt] = field(default_factory=list)  # that wait for them to finish
    is_overlapped: bool = False  # whether threads have gone on to work on an earlier batch's result


def is_wgmma_batch(stmt: Stmt) -> bool:
    if isinstance(stmt, For):
        return (stmt.unroll or stmt.stop == 1) and bool(stmt.body) and all(map(is_wgmma_batch, stmt.body))
    return isinstance(stmt, Call) and isinstance(stmt.instruction, ptx.Wgmma)


def await_mmas(body: Body, context: Context) -> Body:
    """Wraps each run of wgmmas in a fence and a commit, and puts its wait as late as can be.

    That is before the first statement that touches its registers, or else at the end of its scope. A loop's
    only batch runs on into later iterations as far as its operands' ring allows.
    """
    return _Scope(context).visit(body)


class _Scope:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._tensors = {storage.buffer: tv for tv, storage in context.on_chip.items()}
        self._running: list[_Batch] = []
        self._result: list[Stmt] = []

    def visit(self, body: Body, loop: Var | None = None) -> Body:
        for stmt in body:
            if is_wgmma_batch(stmt):
                self._issue(stmt)
            elif (batch := self._holding(stmt)) is not None:
                batch.releases.append(stmt)
            else:
                self._wait_through(next(filter(partial(_conflicts, stmt), reversed(self._running)), None))
                self._descend(stmt)
        if self._running and (pending := self._in_flight(body, loop)):
            (batch,) = self._running
            self._result += attributed((Call(ptx.WgmmaWait(pending)),), *batch.accumulators)
            self._result += batch.releases
            batch.releases = []
        elif self._running:
            self._wait_through(self._running[-1])
        return tuple(self._result)

    def _descend(self, stmt: Stmt) -> None:
        if not isinstance(stmt, For):
            self._result.append(map_bodies(stmt, lambda inner: _Scope(self._context).visit(inner)))
            return
        inner = _Scope(self._context)
        self._result.append(replace(stmt, body=inner.visit(stmt.body, stmt.var)))
        if inner._running:
            self._running = inner._running
            self._wait_through(self._running[-1])

    def _issue(self, stmt: Stmt) -> None:
        calls = [call for call in walk([stmt]) if isinstance(call, Call)]
        written = dict.fromkeys(
            name for call in calls for name in uses(call.args[0]) if isinstance(name, Buffer)
        )
        read = dict.fromkeys(
            name for call in calls for name in uses(call.args[1:]) if isinstance(name, Buffer)
        )
        in_registers = [buffer for buffer in read if buffer.memory is MemoryType.Local]
        accumulators, operands = ([self._tensors[buffer] for buffer in each] for each in (written, read))
        rings = {ring for ring in self._context.rings if not set(operands).isdisjoint(ring.pipeline.tensors)}
        before = (*pins(in_registers), Call(ptx.WgmmaFence()))
        self._result += attributed((*before, stmt, Call(ptx.WgmmaCommit())), *accumulators)
        self._running.append(_Batch(accumulators, {*written, *in_registers}, rings))

    def _holding(self, stmt: Stmt) -> _Batch | None:
        """The last batch that may still read the slot that this statement releases."""
        rings = {step.ring for step in ring_steps(stmt) if step.step != "wait"}
        return next((batch for batch in reversed(self._running) if rings & batch.rings), None)

    def _wait_through(self, last: _Batch | None) -> None:
        if last is None:
            return
        count = next(n for n, batch in enumerate(self._running, start=1) if batch is last)
        done, self._running = self._running[:count], self._running[count:]
        # ptxas lifts a wait to the top of its basic block, above the work that the batch was to hide. A
        # second look at a slot's barrier passes at once, and ends that block.
        watched = [
            ring for ring in self._context.rings if ring in last.rings and isinstance(ring, BarrierRing)
        ]
        if last.is_overlapped:
            stores = [
                s.buffer
                for s in walk(self._result[-1:])
                if isinstance(s, Store) and s.buffer in self._tensors
            ]
            self._result += pins(
                b for b in stores[-1:] if b.memory is MemoryType.Local and b.dtype is DataType.Float
            )
            self._result += [Consume(ring, "wait") for ring in watched[-1:]]
        accumulators = [tv for batch in done for tv in batch.accumulators]
        settled = pins(self._context.on_chip[tv].buffer for tv in accumulators)
        self._result += attributed((Call(ptx.WgmmaWait(len(self._running))), *settled), *accumulators)
        self._result += [stmt for batch in done for stmt in batch.releases]
        for batch in self._running:
            batch.is_overlapped = True

    def _in_flight(self, body: Body, loop: Var | None) -> int:
        """How many batches may run on at the end of a loop's body."""
        batch = self._running[-1]
        accumulates = all(loop in {axis.var for axis in tv.reduced_loops} for tv in batch.accumulators)
        if not accumulates or sum(map(is_wgmma_batch, body)) > 1:
            return 0
        operands = (source for tv in batch.accumulators for source in self._context.placement.sources[tv])
        return min(_allowed_in_flight(tv, loop) for tv in operands)


def _conflicts(stmt: Stmt, batch: _Batch) -> bool:
    """Whether the batch must have finished before the statement runs."""
    for inner in walk([stmt]):
        refills = isinstance(inner, Produce) and not inner.ring.has_producer
        if (refills or isinstance(inner, Consume)) and inner.ring in batch.rings:  # type: ignore[union-attr]
            return not isinstance(inner, Consume) or inner.step != "wait" or bool(batch.releases)
        if is_wgmma_batch(inner) or not batch.registers.isdisjoint(uses(inner)):
            return True
    return False


def _allowed_in_flight(tv: TensorView, loop: Var | None) -> int:
    at_this_loop = tv.depth > 0 and loop is not None and tv.loop[tv.depth - 1].var == loop
    return (
        tv.pipeline.in_flight if tv.pipeline and at_this_loop and tv.memory_type is MemoryType.Shared else 0
    )
