"""Schedules the second kernel of parallel split-K: a thread adds up one element's parts."""

from __future__ import annotations

from dataclasses import dataclass

from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.traverse import backward_slice
from tilefuse.fusion.schedule.parallel import ParallelType as P
from tilefuse.scheduler.steps import merge_all

THREADS = 128
MOST_PARTS_FOR_A_THREAD = 64  # FMAs leave more to the reduction scheduler, which shares them out
LOADS_IN_FLIGHT = 16  # there are few results and many parts, so each thread must hide the latency itself


@dataclass(frozen=True)
class SumOfParts:
    parts: int
    dependent_launch: bool


def schedule_sum(fusion: Fusion, choice: SumOfParts) -> None:
    fusion.name, fusion.dependent_launch = f"sum_of_{choice.parts}_parts", choice.dependent_launch
    for out in fusion.outputs:
        block, thread = out.split(merge_all(out, out.allocation), THREADS, name="block")
        out.parallelize({block: P.Block, thread: P.Thread})
        (total,) = (tv for tv in backward_slice([out]) if tv.reduction_axes)
        total.inline_at(out, thread)
        _, load = total.split(total.reduction_axes[0], min(LOADS_IN_FLIGHT, choice.parts))
        total.parallelize({load: P.Unroll})
