"""The pass that moves deferred MMAs into the next iteration of their loop."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from tilefuse.codegen.analysis.context import Context
from tilefuse.codegen.analysis.placement import refuse, uses_wgmma
from tilefuse.codegen.kernel_ir import Allocate, Body, For, Stmt
from tilefuse.codegen.passes.asynchronous import is_wgmma_batch
from tilefuse.codegen.passes.loops import Deferred
from tilefuse.codegen.passes.rings import Ring
from tilefuse.codegen.passes.synchronize import Produce, ring_steps
from tilefuse.codegen.rewrite import expand, uses, walk, when
from tilefuse.codegen.select.lookups import in_iteration
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import ONE, ZERO
from tilefuse.fusion.ir.tensor import TensorView


def skew_loops(body: Body, context: Context) -> Body:
    """Peels the first iteration without its deferred MMAs, and leaves the last one's for after the loop.

    Every other iteration issues those of the one before it, right behind its own first MMAs. The filling and
    the release of their operands move with them.
    """

    def visit(loop: Stmt) -> Iterable[Stmt]:
        deferred = [s for s in loop.body if isinstance(s, Deferred)] if isinstance(loop, For) else []
        if not isinstance(loop, For) or not deferred:
            return [loop]
        rings = {ring for stmt in deferred for ring in _rings(stmt.tv, loop, context)}
        readers = {stmt.tv for stmt in deferred}
        factors = (tv for tv in context.on_chip if not readers.isdisjoint(context.placement.multipliers(tv)))
        operands = {context.on_chip[tv].buffer for tv in factors}

        def moves(stmt: Stmt) -> bool:
            steps = [stmt] if isinstance(stmt, Produce) else ring_steps(stmt)
            return isinstance(stmt, Deferred) or any(step.ring in rings for step in steps)

        kept = [stmt for stmt in loop.body if isinstance(stmt, Allocate) and stmt.buffer in operands]
        late = expand(tuple(filter(moves, loop.body)), lambda s: s.body if isinstance(s, Deferred) else [s])
        early = tuple(stmt for stmt in loop.body if not moves(stmt) and stmt not in kept)
        issued = next((n + 1 for n in reversed(range(len(early))) if is_wgmma_batch(early[n])), 0)
        if any(name in operands for stmt in walk(early[:issued]) for name in uses(stmt)):
            raise refuse(
                deferred[0].tv,
                "it cannot be deferred, since its operand is written before the step's last MMA.",
            )
        steady = (*early[:issued], *in_iteration(late, loop, loop.var - 1), *early[issued:])
        first, last = in_iteration(early, loop, ZERO), in_iteration(late, loop, loop.stop - 1)
        return when(algebra.less(0, loop.stop), [*kept, *first, replace(loop, start=ONE, body=steady), *last])

    return expand(body, visit)


def _rings(mma: TensorView, loop: For, context: Context) -> list[Ring]:
    """The rings that are filled in the loop for this tensor."""
    rings = [s.ring for s in loop.body if isinstance(s, Produce) and mma in s.ring.readers]
    is_own = all(
        r.has_producer and not r.in_flight and all(tv.deferred_at for tv in r.readers) for r in rings
    )
    if not uses_wgmma(mma) or not is_own:
        raise refuse(
            mma,
            "only wgmmas can be deferred, and their operands in shared memory need a circular buffer of "
            "their own, with a producer Role and nothing in flight.",
        )
    return rings
