"""The matmul scheduler, as the planner sees it."""

from __future__ import annotations

from collections.abc import Mapping

from tilefuse.fusion.index.expr import Expr
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.target.atoms import fma_atom
from tilefuse.scheduler.analysis.contraction import is_on_tensor_cores
from tilefuse.scheduler.matmul.choice import Ranking
from tilefuse.scheduler.matmul.config import Config
from tilefuse.scheduler.matmul.describe import row_length
from tilefuse.scheduler.matmul.epilogue import schedule_epilogue
from tilefuse.scheduler.matmul.mainloop import schedule_mainloop, split_depth
from tilefuse.scheduler.matmul.naming import kernel_name
from tilefuse.scheduler.matmul.operands import fastest_atom
from tilefuse.scheduler.matmul.params import MatmulParams
from tilefuse.scheduler.matmul.roles import Roles
from tilefuse.scheduler.matmul.sum_of_parts import MOST_PARTS_FOR_A_THREAD, SumOfParts, schedule_sum
from tilefuse.scheduler.matmul.tiling import tile_output
from tilefuse.scheduler.passes.flatten_epilogue import flatten_epilogue
from tilefuse.scheduler.passes.group_scales import scale_sums
from tilefuse.scheduler.passes.parallel_split_k import split_k_in_parallel
from tilefuse.scheduler.passes.partial_reductions import split_partial_reductions
from tilefuse.scheduler.passes.pipeline import checked
from tilefuse.scheduler.passes.separate_sums import separate_sums
from tilefuse.scheduler.plan import KernelPlan, Options
from tilefuse.scheduler.protocol import Scheduler, SecondStage, SegmentKind, Stages
from tilefuse.scheduler.rejections import Reason, Rejection
from tilefuse.scheduler.sizes import SizeClass


class MatmulScheduler(Scheduler[Config]):
    kind = SegmentKind.Matmul

    def __init__(self, segment: Fusion, options: Options) -> None:
        super().__init__(checked("flatten_epilogue", flatten_epilogue(segment)), options)
        mma = self.segment.mmas[0]
        has_instruction = is_on_tensor_cores(mma, allow_tf32=options.allow_tf32)
        self._ranking = Ranking(self.segment, fastest_atom(mma) if has_instruction else fma_atom(mma.dtype))

    @classmethod
    def held_row(cls, segment: Fusion) -> tuple[Expr, int] | None:
        return row_length(segment)

    def choose(self, sizes: SizeClass, params: MatmulParams | None) -> Config:
        return self._ranking.scored(sizes, params)[0][0]

    def candidates(self, sizes: SizeClass) -> Mapping[str, MatmulParams]:
        return {
            kernel_name(config): config.params for config in self._ranking.varied(sizes, self.options.params)
        }

    def microseconds(self, sizes: SizeClass) -> float:
        return float(self._ranking.scored(sizes, self.options.params)[0][1])

    def partial_copies(self, choice: Config) -> int:
        return choice.split_k

    def stages(self, choice: Config) -> Stages:
        first, second = self.segment, None
        if choice.problem.epilogue.has_partials:
            first, rest, late = split_partial_reductions(self.segment, choice)
            checked("split_partial_reductions", first)
            second = SecondStage(rest, late, Rejection(Reason.PartialResults))
        elif choice.has_second_kernel:
            first, rest = (
                checked("split_k_in_parallel", each) for each in split_k_in_parallel(first, choice)
            )
            kernel = KernelPlan(
                rest, schedule_sum, SumOfParts(choice.split_k, choice.problem.features.has_dependent_launch)
            )
            reason = Rejection(Reason.ParallelSplitK, limit=choice.split_k)
            has_many = choice.atom.is_simt and choice.split_k > MOST_PARTS_FOR_A_THREAD
            second = SecondStage(rest if has_many else kernel, tuple(range(len(rest.outputs))), reason)
        if choice.scales_sums:
            first = checked("scale_sums", scale_sums(first))
        if choice.atom.is_simt:
            first = checked("separate_sums", separate_sums(first))
        return Stages(KernelPlan(first, schedule, choice, choice.params), second)


def schedule(segment: Fusion, config: Config) -> None:
    roles = Roles(segment, config.atom)
    segment.name, segment.min_blocks_per_sm = kernel_name(config), config.blocks_per_sm
    segment.dependent_launch = config.problem.features.has_dependent_launch
    depth = split_depth(roles, config)
    tiles = tile_output(roles, depth[0].extent, config)
    schedule_mainloop(roles, depth, tiles, config)
    schedule_epilogue(roles, tiles, config)
