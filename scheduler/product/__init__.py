"""Schedules a matrix product on the CUDA cores, as multiplies and sums.

A block streams tiles of both operands through shared memory, and each thread sums a small tile in registers.
"""

from __future__ import annotations

from tilefuse.fusion.ir.graph import Fusion
from tilefuse.scheduler.analysis.access import evaluate, volume
from tilefuse.scheduler.matmul.params import MatmulParams
from tilefuse.scheduler.passes.pipeline import checked
from tilefuse.scheduler.passes.separate_sums import separate_sums
from tilefuse.scheduler.plan import KernelPlan, Options
from tilefuse.scheduler.product.axes import Axes
from tilefuse.scheduler.product.recipe import schedule
from tilefuse.scheduler.product.tiles import Problem, Tiles, choose
from tilefuse.scheduler.protocol import Scheduler, SegmentKind, Stages
from tilefuse.scheduler.sizes import SizeClass


class ProductScheduler(Scheduler[Tiles]):
    kind = SegmentKind.Product

    def __init__(self, segment: Fusion, options: Options) -> None:
        super().__init__(segment, options)
        self._axes = Axes(segment)

    def choose(self, sizes: SizeClass, params: MatmulParams | None) -> Tiles:
        axes = self._axes
        m, n, k, batch = (evaluate(volume(part), sizes) for part in (*axes.sides, axes.k, axes.batch))
        problem = Problem(m, n, k, batch, axes.mma.dtype, axes.columns, tuple(axes.lies), self.segment.gpu)
        return choose(problem, params or MatmulParams())

    def stages(self, choice: Tiles) -> Stages:
        return Stages(KernelPlan(checked("separate_sums", separate_sums(self.segment)), schedule, choice))
