"""Schedules a kernel without reductions: a flat walk over its outputs, in vectors."""

from __future__ import annotations

from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ir.traverse import forward_slice, is_load, own_element
from tilefuse.fusion.schedule.domain import IterDomain
from tilefuse.fusion.schedule.parallel import ParallelType
from tilefuse.scheduler.analysis.access import Access, Reads, long_axes
from tilefuse.scheduler.matmul.params import MatmulParams
from tilefuse.scheduler.plan import KernelPlan
from tilefuse.scheduler.protocol import Scheduler, SegmentKind, Stages
from tilefuse.scheduler.sizes import SizeClass
from tilefuse.scheduler.steps import (
    MAX_CACHED_LOADS,
    cache_load,
    contiguous_run,
    flatten,
    follow,
    kernel_name,
    order_loops,
    run_width,
    vectorize,
)

THREADS = 128
# A thread issues about this many loads before it uses one. At 16 bytes each, half of an SM's threads then
# keep 64 KiB in flight, which covers the latency of HBM.
LOADS_IN_FLIGHT = 4
MOST_VECTORS = 2  # of one tensor. With more, the blocks are so long that the last ones leave the card idle


class PointwiseAnalysis:
    """A fusion whose outputs have one shape, seen along the first output's axes."""

    def __init__(self, fusion: Fusion) -> None:
        self.fusion = fusion
        self.out = fusion.outputs[0]
        element = own_element(self.out.axes)
        self.axes = long_axes(self.out.allocation)  # outermost first
        self.reads = Reads.of(dict.fromkeys(fusion.outputs, element))
        self.stores = [Access(out, element) for out in fusion.outputs]
        loads = sorted(self.reads.loads().items(), key=lambda load: -len(load[1].moves_with(self.axes)))
        self.loads = dict(loads[:MAX_CACHED_LOADS])

    def is_streamed(self, access: Access) -> bool:
        """Whether the access touches a new element at every position."""
        return access.moves_with(self.axes) == self.axes

    def loads_everything_first(self) -> bool:
        """Whether a thread has all its operands in registers before its first store."""
        return bool(self.axes) and all(tv in self.loads for tv in self.reads.elements if is_load(tv))

    def share_loops(self, axis: IterDomain) -> None:
        """Compute the other outputs inside the first one's loops, through `axis`."""
        for other in self.fusion.outputs[1:]:
            follow(other, self.out, dict(zip(long_axes(other.axes), long_axes(self.out.axes), strict=True)))
            other.inline_at(self.out, axis)

    def reader_of(self, load: TensorView) -> TensorView:
        """The first output that is computed from the load."""
        after = set(forward_slice([load]))
        return next(out for out in self.fusion.outputs if out in after)


class PointwiseScheduler(Scheduler[None]):
    kind = SegmentKind.Pointwise

    def choose(self, sizes: SizeClass, params: MatmulParams | None) -> None:
        return None

    def stages(self, choice: None) -> Stages:
        return Stages(KernelPlan(self.segment, schedule, None))


def schedule(fusion: Fusion, choice: None = None) -> None:
    work = PointwiseAnalysis(fusion)
    out, axes = work.out, work.axes
    if not axes:
        fusion.name = kernel_name(fusion, "pointwise", "v1")
        return

    accesses = [*work.stores, *work.loads.values()]
    streamed = [access for access in accesses if work.is_streamed(access)]
    run = contiguous_run(axes, accesses)
    # The output decides: a narrow load hits the line that its neighbour fetched, but a narrow store writes
    # part of a sector.
    width = min([run_width(work.stores[0], axes, axes[-run:]), *(a.full_width for a in streamed)])
    unroll = max(1, LOADS_IN_FLIGHT * (2 if width == 1 else 1) // max(1, len(streamed) - len(work.stores)))

    unroll = min(unroll, MOST_VECTORS) if width == work.stores[0].full_width else unroll

    vectors, element = flatten(out, axes, run, width)
    block, vectors = out.split(vectors, unroll * THREADS, name="block")
    step, thread = out.split(vectors, THREADS, name="step")
    order_loops(out, [block, thread.named("thread"), step], last=element)  # [block, thread, step, v]
    out.parallelize(
        {
            block: ParallelType.Block,
            thread: ParallelType.Thread,
            step: ParallelType.Unroll,
            element: ParallelType.Unroll,
        }
    )
    work.share_loops(step)

    caches = []
    for load in work.loads:
        caches.append(cache_load(load, work.reads))
        caches[-1].inline_at(work.reader_of(caches[-1]), thread)
    for tv in (*caches, *fusion.outputs):
        vectorize(tv, element)
    fusion.name = kernel_name(fusion, "pointwise", f"v{width}")
