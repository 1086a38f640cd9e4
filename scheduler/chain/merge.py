"""The kernel that merges the parts of a chain whose columns were split. It is short, so latency is all."""

from __future__ import annotations

from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.traverse import forward_slice
from tilefuse.fusion.schedule.parallel import ParallelType as P
from tilefuse.scheduler.steps import merge_all

THREADS = 128
PARTS_IN_FLIGHT = 16  # whose loads a thread starts together


def schedule_merge(fusion: Fusion, choice: None) -> None:
    """Gives each thread one element of the outputs, which have one shape."""
    first, *others = fusion.outputs
    fusion.name, fusion.dependent_launch = (
        f"merge_{first.dtype.short}",
        fusion.gpu.features.has_dependent_launch,
    )
    block, thread = first.split(merge_all(first, first.axes), THREADS, name="block")
    first.parallelize({block: P.Block, thread: P.Thread})
    for out in others:
        out.transform_like(first, dict(zip(out.axes, first.axes, strict=True)))
        out.inline_at(first, thread)
    for total in reversed([tv for tv in fusion.tensors if tv.reduction_axes]):
        readers = forward_slice([total], lambda tv: bool(tv.reduction_axes))
        _, part = total.split(total.reduction_axes[0].named("part"), PARTS_IN_FLIGHT, name="parts")
        total.parallelize({part: P.Unroll})
        total.inline_at(next(tv for tv in readers if tv.reduction_axes or tv.memory), thread)
