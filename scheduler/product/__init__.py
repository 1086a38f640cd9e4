"""Schedules a matrix product on the CUDA cores, as multiplies and sums.

A block streams tiles of both operands through shared memory, and each thread sums a small tile in registers.
"""

from __future__ import annotations

from tilefuse.fusion.dtypes import DataType
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import Constant, Pointwise
from tilefuse.scheduler.analysis.access import evaluate, volume
from tilefuse.scheduler.matmul.params import MatmulParams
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
        return Stages(KernelPlan(self.segment, _schedule, choice))


def _schedule(fusion: Fusion, choice: Tiles) -> None:
    _set_sums_apart(fusion)
    schedule(fusion, choice)


def _set_sums_apart(fusion: Fusion) -> None:
    """Have the epilogue read the sums plus zero, which the compiler cannot drop.

    Sums that are stored as a vector must lie in neighbouring registers, whose banks are then those of the
    operands that they meet. On an H200 that costs a float32 product up to 7%.
    """
    (mma,) = fusion.mmas
    if mma.dtype is DataType.Float:
        copy, zero = mma.cache_after(name="sums"), fusion.add(Constant(0.0), (), mma.dtype)
        fusion.define(copy, Pointwise("add", (mma, zero)))
