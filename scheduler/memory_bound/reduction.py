"""Schedules reductions and normalizations: a block takes whole rows, and its threads share their columns.

A row that fits in registers is held there, and read once. That is also called a persistent reduction. A
longer row waits in the L2 between its passes. Scans and sorts need a held row, and the graph passes have cut
longer ones into periods, each of which then counts as a row.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import ZERO, Expr, Var
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import Element, Gather, Sort, broadcast_index, is_collective, scatter_of
from tilefuse.fusion.ir.rewrite import copy_fusion
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ir.traverse import backward_slice, is_load
from tilefuse.fusion.schedule.domain import IterDomain
from tilefuse.fusion.schedule.parallel import Parallel, ParallelType
from tilefuse.fusion.schedule.primitives import recompute
from tilefuse.fusion.schedule.transcript import following
from tilefuse.fusion.target.gpu import MAX_BLOCK_THREADS, SECTOR_BYTES, WARP_THREADS
from tilefuse.scheduler import steps
from tilefuse.scheduler.analysis.access import Access, Reads, evaluate, is_transparent, source_of, volume
from tilefuse.scheduler.analysis.row_space import row_space
from tilefuse.scheduler.matmul.params import MatmulParams
from tilefuse.scheduler.plan import KernelPlan, Options
from tilefuse.scheduler.protocol import Scheduler, SegmentKind, Stages
from tilefuse.scheduler.sizes import SizeClass
from tilefuse.scheduler.steps import next_power_of_two

MIN_THREADS = 128  # short rows share a block up to this size
MAX_THREADS = 512  # which leaves each thread 128 registers
COLUMN_SUM_THREADS = 256  # 8 warps, each of which reads 512 contiguous bytes
MIN_LANES = 8  # the threads that read one 128-byte line
LOADS_IN_FLIGHT = 4  # vectors that a thread loads before it uses one
# The registers that a thread spends on a held row: by preference, which leaves room for 1,024 threads on an
# SM, and at most.
HELD_REGISTERS = 32
MAX_HELD_REGISTERS = 64
MAX_HELD_STEPS = 16  # each is unrolled in every pass
SORTED_RUN = 16  # the neighbouring keys that a thread sorts in its registers
MERGED_RUN = 4  # the same in a merge, whose loads would otherwise be far apart
SCAN_STEPS = 4  # the vectors that a thread holds of a scan
ALIGNED_ROW = 16384  # elements, from which the ragged ends of a row cost less than narrow loads
LONE_BLOCK_ELEMENTS = 32  # that each thread has in flight, where one block must keep its SM busy


@dataclass(frozen=True)
class ReductionTiling:
    row_threads: int
    column_threads: int
    steps: int  # the vectors that a thread loads at once
    # If a block keeps its rows, an upper bound for each of the row's variables.
    bounds: tuple[int, ...] | None = None
    aligns_rows: bool = False  # whether each row's walk starts at the vector that holds its first element


class ReductionAnalysis:
    """A fusion with reductions over one row space, seen along the first reduction's axes."""

    def __init__(self, fusion: Fusion, aligns_rows: bool = False) -> None:
        self.fusion = fusion
        tensors = fusion.tensors
        self.space = space = row_space(tensors)
        self.reductions = [tv for tv in tensors if tv.reduction_axes]
        self.wide_outputs = [out for out in fusion.outputs if space.columns_of(out)]
        self.passes = [*self.reductions, *self.wide_outputs]  # the statements that walk a row

        axes = [*space.rows, *space.columns]
        reads = self.reads(self.passes)
        stores = [Access(out, self.element(out)) for out in self.wide_outputs]
        accesses = [*reads.loads().values(), *stores]
        main = max(accesses, key=lambda access: len(access.moves_with(axes)), default=None)
        order = axes if main is None else main.memory_order(axes)
        gathered = _gathered_run(reads, axes, [each for each in accesses if scatter_of(each.base) is None])
        self.has_collective = any(map(is_collective, self.reductions))
        sorts = [op for tv in self.reductions if isinstance(op := tv.definition, Sort)]
        if sorts:
            order, gathered = [*(axis for axis in order if axis in space.rows), *space.columns], None
        if gathered:
            order = sorted(order, key=lambda axis: axis is gathered[0])
        self.rows = [axis for axis in order if axis in space.rows]
        self.columns = [axis for axis in order if axis in space.columns]
        self.vectors_cross_rows = order[-1] in space.rows  # as in a column sum
        inner = self.rows if self.vectors_cross_rows else self.columns
        self.run = steps.contiguous_run(inner, accesses)
        self.width = 1
        streamed = [access for access in accesses if len(access.moves_with(axes)) == len(axes)]
        if gathered:
            self.run, self.width = 1, gathered[1]
        elif main is not None:
            aligned = steps.run_width(main, axes, inner[-self.run :])
            self.width = min([aligned, *(access.full_width for access in streamed)])
        if sorts:
            self.width = MERGED_RUN if all(op.is_bitonic for op in sorts) else SORTED_RUN
            self.width = min(self.width, next_power_of_two(self.columns[0].extent.hi))
        self.is_sorted = bool(sorts)
        widest = min((access.full_width for access in streamed), default=1)
        is_plain = bool(self.rows) and not (gathered or self.has_collective or self.vectors_cross_rows)
        is_narrow = is_plain and self.run == len(self.columns) and self.width < widest
        is_dense = is_narrow and steps.contiguous_run(order, streamed) == len(order)
        self.can_align = is_dense and all(steps.run_width(each, order, order) >= widest for each in streamed)
        self.width = widest if aligns_rows else self.width
        self.run_vectors = algebra.ceildiv(
            volume(inner[-self.run :]) + aligns_rows * (widest - 1), self.width
        )
        self.vectors = volume(inner[: -self.run]) * self.run_vectors
        self.streams = max(1, len(streamed) - len(stores))
        self.steps = max(1, LOADS_IN_FLIGHT * (2 if self.width == 1 else 1) // self.streams)
        self.bytes_per_element = sum(tv.dtype.bytes for tv in self._own_loads(reads))
        self.registers_per_element = self._registers_per_element(reads)

    def element(self, root: TensorView) -> Element:
        same = self.space.axes_of(root)
        return tuple(same.get(axis, axis).index for axis in root.logical)

    def reads(self, roots: Sequence[TensorView]) -> Reads:
        return Reads.of({root: self.element(root) for root in roots})

    def varies_along(self, tv: TensorView, reads: Reads, axes: Sequence[IterDomain]) -> bool:
        """Whether the element of `tv` that is read may change along one of these axes."""
        element = reads.only_element(tv)
        return element is None or any(axis.var in i.vars for axis in axes for i in element)

    def passes_of(self, roots: Sequence[TensorView]) -> dict[TensorView, list[TensorView]]:
        """The roots that evaluate each tensor."""
        found: dict[TensorView, list[TensorView]] = {}
        for root in roots:
            for tv in self.reads([root]).elements:
                found.setdefault(tv, []).append(root)
        return found

    def _own_loads(self, reads: Reads) -> list[TensorView]:
        """The loads that walk a row and, unlike a weight, differ from row to row."""
        rows = self.rows or self.columns
        return [
            tv
            for tv in reads.loads()
            if self.varies_along(tv, reads, self.columns) and self.varies_along(tv, reads, rows)
        ]

    def shared_values(self, reads: Reads) -> list[TensorView]:
        """The last values that several passes would each compute, such as the exponentials of a softmax."""
        passes = self.passes_of(self.passes)
        last = [
            source_of(tv)
            for tv, roots in passes.items()
            if len(roots) > 1
            and any(reader in roots or passes[reader] != roots for reader in reads.readers[tv])
        ]
        return [
            tv
            for tv in dict.fromkeys(last)
            if tv.operands
            and not tv.reduction_axes
            and reads.only_element(tv) is not None
            and self.varies_along(tv, reads, self.columns)
        ]

    def _registers_per_element(self, reads: Reads) -> int:
        """Estimates the registers of a held row. A shared value mostly replaces what it is computed from."""
        loaded_bytes = sum(max(tv.dtype.bytes, 4 // self.width) for tv in self._own_loads(reads))
        computed_bytes = sum(max(tv.dtype.bytes, 4) for tv in self.shared_values(reads))
        return max(1, -(-max(loaded_bytes, computed_bytes) // 4))


class ReductionScheduler(Scheduler[ReductionTiling]):
    kind = SegmentKind.Rows

    def __init__(self, segment: Fusion, options: Options) -> None:
        super().__init__(segment, options)
        self._work = ReductionAnalysis(segment)

    def choose(self, sizes: SizeClass, params: MatmulParams | None) -> ReductionTiling:
        work = self._work
        if work.has_collective:
            return self._for_collectives(sizes)
        if work.vectors_cross_rows:
            return self._across_rows(sizes, work.steps)
        if len(work.passes) > 1 and (held := self._held(sizes)):
            return held
        if work.can_align and evaluate(volume(work.columns), sizes) >= ALIGNED_ROW:
            return replace(self._streamed(self._aligned_work, sizes), aligns_rows=True)
        return self._streamed(work, sizes)

    @cached_property
    def _aligned_work(self) -> ReductionAnalysis:
        return ReductionAnalysis(self.segment, aligns_rows=True)

    def _streamed(self, work: ReductionAnalysis, sizes: SizeClass) -> ReductionTiling:
        """A tiling in which each pass loads its row anew."""
        if len(work.passes) > 1 and (kept := self._in_l2(work, sizes)):
            return kept
        vectors, steps = evaluate(work.vectors, sizes), work.steps
        # With few rows, only large blocks keep enough loads in flight.
        is_crowded = evaluate(volume(work.rows), sizes) >= 8 * self.segment.gpu.sm_count
        # Between passes a row should stay in L2, so few of them may be open at once.
        most = MIN_THREADS if is_crowded and len(work.passes) == 1 else MAX_THREADS
        threads = min(most, self._threads_for(vectors, steps, sizes))
        steps = min(steps, next_power_of_two(-(-vectors // threads)))
        return ReductionTiling(_rows_of_a_block(threads), threads, steps)

    def _threads_for(self, vectors: int, steps: int, sizes: SizeClass) -> int:
        """The threads that share a row. Short rows get few, if there are enough rows to fill the card.

        The L1 then gathers a line's loads. A store has no such help, so neighbours must fill a sector.
        """
        work, gpu, fewest = self._work, self.segment.gpu, MIN_LANES
        if evaluate(volume(work.rows), sizes) >= gpu.sm_count * gpu.threads_per_sm // 2:
            stored = min((out.dtype.bytes for out in work.wide_outputs), default=SECTOR_BYTES)
            fewest = min(MIN_LANES, max(1 + (work.width > 1), SECTOR_BYTES // (work.width * stored)))
        return max(next_power_of_two(-(-vectors // steps)), min(fewest, next_power_of_two(vectors)))

    def _across_rows(self, sizes: SizeClass, steps: int) -> ReductionTiling:
        work, gpu = self._work, self.segment.gpu
        fills_gpu = evaluate(work.vectors, sizes) >= gpu.sm_count * gpu.threads_per_sm
        if fills_gpu or evaluate(volume(work.columns), sizes) <= 4 * steps:
            return ReductionTiling(MIN_THREADS, 1, steps)
        lanes = min(WARP_THREADS, next_power_of_two(evaluate(work.run_vectors, sizes)))
        # With few results, narrower blocks bring in more SMs, and shorten each thread's chain of loads.
        vectors, length = evaluate(work.vectors, sizes), evaluate(volume(work.columns), sizes)
        fewest = max(2, SECTOR_BYTES // (work.width * 4))
        while (
            lanes > fewest
            and vectors < 2 * gpu.sm_count * lanes
            and length * lanes > steps * COLUMN_SUM_THREADS
        ):
            lanes //= 2
        return ReductionTiling(lanes, COLUMN_SUM_THREADS // lanes, steps)

    def _held(self, sizes: SizeClass) -> ReductionTiling | None:
        """A persistent tiling, which reads each row once, if a block's registers hold one."""
        work = self._work
        bounds = tuple(_round_up(sizes[var.origin]) for var in self._row_variables)
        bounded = self._bounded(bounds)
        if any(algebra.substitute(axis.extent, bounded) == 1 for axis in (*work.rows, *work.columns)):
            return None  # a count of tiles, which the bounds would leave without a loop
        vectors = algebra.substitute(work.vectors, bounded)
        registers_per_step = work.width * work.registers_per_element
        preferred = min(MAX_HELD_STEPS, max(1, HELD_REGISTERS // registers_per_step))
        threads = min(MAX_THREADS, self._threads_for(vectors.hi, preferred, sizes))
        steps = -(-vectors.hi // threads)
        if vectors.lo < 1 or steps > MAX_HELD_STEPS or steps * registers_per_step > MAX_HELD_REGISTERS:
            return None
        return ReductionTiling(_rows_of_a_block(threads), threads, steps, bounds)

    def _for_collectives(self, sizes: SizeClass) -> ReductionTiling:
        work, period = self._work, self._work.space.period
        bounds = () if period else tuple(_round_up(sizes[var.origin]) for var in self._row_variables)
        length = period or algebra.substitute(work.columns[0].extent, self._bounded(bounds)).hi
        if work.vectors_cross_rows:
            threads = min(MAX_THREADS, next_power_of_two(-(-length // (2 * SCAN_STEPS))))
            lanes = min(
                WARP_THREADS, MAX_THREADS // threads, next_power_of_two(evaluate(work.run_vectors, sizes))
            )
            return ReductionTiling(max(lanes, MIN_THREADS // threads), threads, -(-length // threads), bounds)
        vectors = -(-length // work.width)
        # A thread's stores to places that are data wait for each other.
        is_scattered = any(scatter_of(out) is not None for out in work.wide_outputs)
        steps = 1 if work.is_sorted or is_scattered else SCAN_STEPS * (2 if work.width == 1 else 1)
        threads = max(next_power_of_two(-(-vectors // steps)), min(MIN_LANES, next_power_of_two(vectors)))
        threads = min(MAX_BLOCK_THREADS, threads)
        return ReductionTiling(_rows_of_a_block(threads), threads, -(-vectors // threads), bounds)

    def _in_l2(self, work: ReductionAnalysis, sizes: SizeClass) -> ReductionTiling | None:
        """The largest blocks, if each SM gets one at most, or the rows of smaller ones overflow the L2."""
        gpu = self.segment.gpu
        open_rows = min(evaluate(volume(work.rows), sizes), gpu.sm_count * gpu.threads_per_sm // MAX_THREADS)
        row_bytes = evaluate(volume(work.columns), sizes) * work.bytes_per_element
        is_issue_bound = work.width * work.bytes_per_element < 4
        # With so few bytes for each element, a second block gains more by overlap than it loses in the L2.
        room = gpu.l2_bytes * (1.5 if work.bytes_per_element <= 2 else 0.5)
        overflows = open_rows * row_bytes >= room and not is_issue_bound
        if not (overflows or open_rows <= gpu.sm_count) or work.streams > 2:
            return None
        steps = max(2, LONE_BLOCK_ELEMENTS // (work.width * work.streams))
        return ReductionTiling(1, MAX_BLOCK_THREADS, steps)

    @property
    def _row_variables(self) -> list[Var]:
        return sorted(volume(self._work.columns).vars, key=lambda var: var.key)

    def _bounded(self, bounds: Sequence[int]) -> dict[Var, Expr]:
        """The row's variables with upper bounds, which give the loops over a held row constant sizes."""
        return {
            var: var.refined(at_most=bound) for var, bound in zip(self._row_variables, bounds, strict=True)
        }

    def stages(self, choice: ReductionTiling) -> Stages:
        fusion = copy_fusion(self.segment, self._bounded(choice.bounds)) if choice.bounds else self.segment
        return Stages(KernelPlan(fusion, schedule, choice))


def schedule(fusion: Fusion, choice: ReductionTiling) -> None:
    _ReductionSchedule(ReductionAnalysis(fusion, choice.aligns_rows), choice).apply()


def _gathered_run(
    reads: Reads, axes: Sequence[IterDomain], accesses: Sequence[Access]
) -> tuple[IterDomain, int] | None:
    """The axis along which gathered slices lie and the elements in a vector, if the kernel mainly gathers.

    A thread that takes a vector works out its index once.
    """
    for tv in reads.elements:
        if isinstance(op := tv.definition, Gather) and (element := reads.only_element(tv)):
            source = tv.operands[0]
            if source_of(source).memory is not None:
                first = [ZERO if d == op.dim else i for d, i in enumerate(element)]
                access = Access.of(source, broadcast_index(source, first))
                axis = access.contiguous_axis(axes)
                if axis is not None and not any(other.moves_with([axis]) for other in accesses):
                    return axis, access.full_width
    return None


def _rows_of_a_block(threads: int) -> int:
    """Blocks of very short rows are larger, since the card starts only so many blocks in a microsecond."""
    return max(1, MIN_THREADS * (2 if threads < MIN_LANES else 1) // threads)


def _round_up(size: int) -> int:
    """The next of 2, 3, 4, 6, 8, 12, ...: few kernels serve all sizes, and each wastes under a third."""
    power = next_power_of_two(size)
    return power * 3 // 4 if size <= power * 3 // 4 else power


class _ReductionSchedule:
    """Gives every pass the loops [block, row, chunk, step, thread, v]. A held row is one chunk."""

    def __init__(self, work: ReductionAnalysis, choice: ReductionTiling) -> None:
        self.work, self.choice = work, choice
        self.is_held = choice.bounds is not None
        self.row: IterDomain | None = None  # none if there is just one row

    def apply(self) -> None:
        work, fusion = self.work, self.work.fusion
        narrow_outputs = [out for out in fusion.outputs if out not in work.wide_outputs]
        groups = [work.passes] if self.is_held else [[root] for root in work.passes]
        _unshare([*groups, *([out] for out in narrow_outputs)])

        host = (work.wide_outputs or narrow_outputs)[0]
        pattern = host if work.wide_outputs else work.space.first
        own = {first: axis for axis, first in work.space.axes_of(pattern).items()}
        self._tile(pattern, [own[axis] for axis in work.rows], [own[axis] for axis in work.columns])
        roots = [*work.reductions, *fusion.outputs]
        for root in roots:
            if root is not pattern:
                steps.follow(root, pattern, {a: own[b] for a, b in work.space.axes_of(root).items()})
        for root in roots:
            if root is not host and (self.row is not None or root.reduction_axes):
                root.inline_at(host, self.row)

        caches = [cache for group in groups for cache in self._cache(group)]
        for tv in (*caches, *fusion.outputs):
            steps.vectorize(tv, self.element)
        held = self.choice.steps * work.width * work.registers_per_element
        is_lean = held <= HELD_REGISTERS and not work.has_collective
        if self.is_held and is_lean and len(fusion.inputs) == len(fusion.outputs) == 1:
            # With nothing but the row to hold, ptxas would otherwise spend the room of more warps on slack.
            fusion.min_blocks_per_sm = 1024 // max(256, self.choice.row_threads * self.choice.column_threads)
        kind = "normalization" if self.is_held else "reduction"
        if work.has_collective:
            kind = "sort" if work.is_sorted else "scan"
        shape = f"{self.choice.row_threads}x{self.choice.column_threads}"
        fusion.name = steps.kernel_name(fusion, kind, shape, f"v{work.width}")

    def _tile(self, tv: TensorView, rows: list[IterDomain], columns: list[IterDomain]) -> None:
        work, choice = self.work, self.choice
        if work.space.period:
            period, column = tv.split(columns[0], work.space.period, name="period")
            place = len(rows) - work.run * work.vectors_cross_rows
            rows, columns = [*rows[:place], period, *rows[place:]], [column]
        if work.vectors_cross_rows:
            all_rows, self.element = steps.flatten(tv, rows, work.run, work.width)
            rows, column = [all_rows], steps.merge_all(tv, columns)
            row_stride, column_stride = 1, choice.row_threads
        else:
            if choice.aligns_rows:
                rows = [steps.merge_all(tv, rows)]
                tv.reorder([*rows, column := steps.merge_all(tv, columns)])
                columns = [tv.align(column, rows[0], work.width)]
            column, self.element = steps.flatten(tv, columns, work.run, work.width)
            row_stride, column_stride = choice.column_threads, 1

        loops: dict[IterDomain, Parallel] = {}
        if rows:
            block, self.row = tv.split(steps.merge_all(tv, rows), choice.row_threads, name="block")
            loops = {block: ParallelType.Block, self.row.named("row"): _threads(self.row, row_stride)}
        self.chunk, column = tv.split(column, choice.steps * choice.column_threads, name="chunk")
        if work.has_collective and work.vectors_cross_rows:  # a thread scans a run, and exchanges one total
            self.thread, step = tv.split(column, choice.steps)
            step.named("step")
        else:
            step, self.thread = tv.split(column, choice.column_threads, name="step")
        loops[self.chunk] = ParallelType.Unroll if self.is_held else ParallelType.Serial
        loops[step] = ParallelType.Unroll
        loops[self.thread.named("thread")] = _threads(self.thread, column_stride)
        if self.row is not None and row_stride * column_stride > 1:
            slow, fast = (self.row, self.thread) if row_stride > 1 else (self.thread, self.row)
            loops[slow] = _threads(slow, following(fast, "{}", row_stride * column_stride))
        loops[self.element] = ParallelType.Unroll
        steps.order_loops(tv, list(loops), last=self.element)
        tv.parallelize(loops)

    def _cache(self, group: Sequence[TensorView]) -> list[TensorView]:
        """Keep in registers what these passes load or would compute again. Returns the loads' caches."""
        work = self.work
        reads, passes = work.reads(group), work.passes_of(group)

        def walks_row(tv: TensorView) -> bool:
            return tv in group or work.varies_along(tv, reads, work.columns)

        per_row = [
            tv for tv in reads.elements if not walks_row(tv) and any(map(walks_row, reads.readers[tv]))
        ]
        computed = [tv for tv in per_row if _is_computed(tv)]
        for tv in (*computed, *(work.shared_values(reads) if self.is_held else ())):
            tv.inline_at(passes[tv][0], self.row)

        caches = []
        loads = [tv for tv in reads.loads() if tv in per_row or walks_row(tv)]
        for load in loads[: steps.MAX_CACHED_LOADS]:
            place = self.row
            if walks_row(load) and not self.is_held:
                place = self.chunk
            elif walks_row(load) and self._is_used_in_passing(load, reads, passes[load]):
                place = self.thread
            caches.append(steps.cache_load(load, reads))
            caches[-1].inline_at(passes[load][0], place)
        return caches

    def _is_used_in_passing(self, load: TensorView, reads: Reads, passes: Sequence[TensorView]) -> bool:
        """Whether a load serves one pass and, like a weight, is the same in every row and so in cache."""
        is_same = bool(self.work.rows) and not self.work.varies_along(load, reads, self.work.rows)
        return is_same and len(passes) == 1


def _is_computed(tv: TensorView) -> bool:
    """Whether reading the tensor costs more than reading a register or a load."""
    source = source_of(tv)
    if source.memory is not None:
        return is_transparent(tv) and not is_load(tv)
    return (
        source.definition is not None
        and bool(source.extents or source.operands)
        and not source.reduction_axes
    )


def _threads(axis: IterDomain, stride: int) -> Parallel:
    return ParallelType.Unroll if axis.is_broadcast else ParallelType.Threads(stride)


def _unshare(groups: Sequence[Sequence[TensorView]]) -> None:
    """Give each group of statements a copy of what an earlier one computes, to have caches of its own."""

    def is_kept(tv: TensorView) -> bool:
        return tv.definition is None or bool(tv.reduction_axes) or is_load(tv)

    taken: set[TensorView] = set()
    for group in groups:
        below = backward_slice([operand for root in group for operand in root.operands], is_kept)
        values = [tv for tv in below if not is_kept(tv)]
        own = [tv for tv in values if tv not in taken]
        taken.update(recompute([tv for tv in values if tv in taken], [*own, *group]), own)
