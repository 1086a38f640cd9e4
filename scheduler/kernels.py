"""From one segment and its sizes to scheduled kernels. Each is built once, and serves many sizes."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, Protocol, TypeAlias

from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import Const
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.scheduler import matmul
from tilefuse.scheduler.analysis.access import Sizes, evaluate, volume
from tilefuse.scheduler.analysis.layouts import allocated_bytes
from tilefuse.scheduler.analysis.specialize import (
    Alignments,
    Divisors,
    IndexWidth,
    TmaReach,
    copy_fusion,
    refined,
)
from tilefuse.scheduler.features import FASTER, FORCED, UNWRITTEN, Feature
from tilefuse.scheduler.matmul.naming import kernel_name
from tilefuse.scheduler.matmul.params import MatmulParams
from tilefuse.scheduler.memory_bound import pointwise, transpose
from tilefuse.scheduler.memory_bound.packed_rows import PackedRows
from tilefuse.scheduler.memory_bound.reduction import Reductions
from tilefuse.scheduler.memory_bound.stencil import Windowed
from tilefuse.scheduler.passes.partial_reductions import Halves
from tilefuse.scheduler.plan import (
    Chooser,
    Input,
    MatmulSegment,
    Options,
    Output,
    Plan,
    Slot,
    Step,
    Temporary,
)
from tilefuse.scheduler.product import Product
from tilefuse.scheduler.segment.extract import Segment
from tilefuse.scheduler.segment.groups import MatmulGroup, ProductGroup, RowGroup

# Of each kind of thing that a planner remembers. A sweep over every size stays far below it.
CACHE_ENTRIES = 256
LAUNCH_MICROSECONDS = 2.5  # until a kernel's first loads have arrived, and after its last stores
SHARE_OF_BANDWIDTH = 0.85  # that a memory-bound kernel reaches

Planning: TypeAlias = Callable[[Fusion], Callable[[Sizes], Plan]]


class _Scheduler(Hashable, Protocol):
    """Schedules one segment, whose sizes have known divisors."""

    def choose(self, sizes: Sizes) -> Hashable:
        """All that the sizes decide about the kernel."""

    def build(self, choice: Any) -> Fusion:
        """A scheduled copy of the segment."""


class _Elementwise:
    def __init__(self, fusion: Fusion) -> None:
        self._work = transpose.Transposition(fusion)

    def choose(self, sizes: Sizes) -> Callable[[Fusion], None]:
        return transpose.schedule if self._work.pays(sizes) else pointwise.schedule

    def build(self, choice: Callable[[Fusion], None]) -> Fusion:
        fusion = copy_fusion(self._work.fusion)
        choice(fusion)
        return fusion


class _Matmul:
    def __init__(self, fusion: Fusion, options: Options) -> None:
        self._fusion, self._options = matmul.flattened(fusion), options

    def choose(self, sizes: Sizes) -> Hashable:
        return matmul.choose(self._fusion, sizes, self._options)

    def microseconds(self, sizes: Sizes) -> float:
        return matmul.microseconds(self._fusion, sizes, self._options)

    def candidates(self, sizes: Sizes) -> dict[str, MatmulParams]:
        return {kernel_name(c): c.params for c in matmul.ranked(self._fusion, sizes, self._options)}

    def choose_within(self, sizes: Sizes, params: MatmulParams | None) -> matmul.Config:
        return matmul.choose(self._fusion, sizes, replace(self._options, params=params))

    def build(self, choice: Any) -> Fusion:
        fusion = copy_fusion(self._fusion)
        matmul.schedule(fusion, choice)
        return fusion

    def build_in_two(self, choice: matmul.Config) -> tuple[Fusion, Fusion]:
        first, second = matmul.split_in_two(copy_fusion(self._fusion), choice)
        matmul.schedule(first, choice)
        return first, second

    def build_with_partials(self, choice: matmul.Config) -> Halves:
        halves = matmul.split_off_totals(copy_fusion(self._fusion), choice)
        matmul.schedule(halves.first, choice)
        return halves


class _ByHand:
    def __init__(self, fusion: Fusion, schedule: Callable[[Fusion], object]) -> None:
        self._fusion, self._schedule = fusion, schedule

    def choose(self, sizes: Sizes) -> None:
        return None

    def build(self, choice: None) -> Fusion:
        fusion = copy_fusion(self._fusion)
        fusion.name = re.sub(r"^(?=\d|$)|[^A-Za-z0-9_]", "_", fusion.name)
        self._schedule(fusion)
        return fusion


class Kernels:
    """The kernels that one segment has needed so far."""

    def __init__(self, segment: Segment, options: Options, workspace: Temporary, planning: Planning) -> None:
        """Temporaries from `workspace` on are free for the segment's own use. `planning` plans the fusion
        that finishes its reductions."""
        self._planning = planning
        self._row = matmul.row_length(segment.fusion) if segment.kind is MatmulGroup else None
        self._cached_halves = lru_cache(CACHE_ENTRIES)(self._halves)
        self._cached_joined = lru_cache(CACHE_ENTRIES)(self._joined)
        self.segment, self._options, self.workspace = segment, options, workspace
        self._alignments, self._index_width = Alignments(segment.fusion), IndexWidth(segment.fusion)
        may_use_tma = segment.kind is MatmulGroup and segment.fusion.gpu.has_tma
        self._tma_reach = TmaReach(segment.fusion) if may_use_tma else None
        self._cached_scheduler = lru_cache(CACHE_ENTRIES)(self._scheduler)
        self._cached_steps = lru_cache(CACHE_ENTRIES)(self._steps)

    def steps(self, sizes: Sizes, chooser: Chooser | None) -> tuple[Step, ...]:
        scheduler = self._scheduler_at(sizes)
        if not isinstance(scheduler, _Matmul):
            return self._cached_steps(scheduler, scheduler.choose(sizes))

        def steps(params: MatmulParams | None) -> tuple[Step, ...]:
            choice = scheduler.choose_within(sizes, params)
            if not choice.problem.has_partials:
                return self._cached_steps(self._scheduler_at(sizes, choice.split_k), choice)
            halves, plan = self._cached_halves(self._scheduler_at(sizes, choice.split_k), choice)
            return self._cached_joined(halves, choice, plan(sizes))

        if chooser is None:
            return steps(self._options.params)
        segment, candidates = self.segment, scheduler.candidates(sizes)
        offer = MatmulSegment(segment.fusion, sizes, segment.inputs, segment.outputs, candidates, steps)
        return steps(chooser(offer))

    def microseconds(self, sizes: Sizes) -> float:
        """An estimate. Raises `ScheduleError` if no kernel can run the segment."""
        fusion = self.segment.fusion
        if self.segment.kind is MatmulGroup and isinstance(scheduler := self._scheduler_at(sizes), _Matmul):
            return scheduler.microseconds(sizes)
        moved = sum(evaluate(volume(tv.axes), sizes) * tv.dtype.bytes for tv in fusion.graph if tv.memory)
        return LAUNCH_MICROSECONDS + moved * 1e6 / (SHARE_OF_BANDWIDTH * fusion.gpu.memory_bytes_per_second)

    def _scheduler_at(self, sizes: Sizes, copies: int = 1) -> _Scheduler:
        fixed: Divisors = ()
        if self._row is not None and evaluate(self._row[0], sizes) <= self._row[1]:
            fixed = tuple((var, sizes[var]) for var in sorted(self._row[0].vars, key=lambda var: var.key))
        divisors, bits = self._alignments.divisors(sizes), self._index_width.bits(sizes, copies)
        is_beyond_tma = self._tma_reach is not None and not self._tma_reach.holds(sizes)
        return self._cached_scheduler(divisors, bits, fixed, is_beyond_tma)

    def _scheduler(
        self, divisors: Divisors, index_bits: int, fixed: Divisors, is_beyond_tma: bool
    ) -> _Scheduler:
        """`fixed` are sizes that the kernel is compiled for: those of a row that it holds whole."""
        fusion, kind = refined(self.segment.fusion, divisors), self.segment.kind
        if fixed:
            fusion = copy_fusion(fusion, {var: Const(size) for var, size in fixed})
        fusion.index_bits = index_bits
        if is_beyond_tma:
            fusion.gpu = replace(fusion.gpu, tma_reaches=False)
        if self._options.schedule is not None:
            return _ByHand(fusion, self._options.schedule)
        if kind is MatmulGroup:
            return _Matmul(fusion, self._options)
        if kind is ProductGroup:
            return Product(fusion, self._options.params)
        if kind is RowGroup:
            return PackedRows.of(fusion) or Windowed.of(fusion) or Reductions(fusion)
        return _Elementwise(fusion)

    def _steps(self, scheduler: _Scheduler, choice: Any) -> tuple[Step, ...]:
        segment = self.segment
        params = choice.params if segment.kind is MatmulGroup else None
        if isinstance(scheduler, _Matmul) and choice.has_second_kernel:
            first, second = scheduler.build_in_two(choice)
            (parts,) = first.outputs
            reason = f"K is split in {choice.split_k} parallel parts, which the next kernel adds up"
            size = volume(parts.axes) * parts.dtype.bytes
            return (
                Step(first, segment.inputs, (self.workspace,), params, reason, (size,)),
                Step(second, (*segment.inputs, self.workspace), segment.outputs),
            )
        fusion = scheduler.build(choice)
        return (Step(fusion, segment.inputs, segment.outputs, params, fused=self._fused),)

    def _halves(self, scheduler: _Matmul, choice: matmul.Config) -> tuple[Halves, Callable[[Sizes], Plan]]:
        halves = scheduler.build_with_partials(choice)
        return halves, self._planning(halves.second)

    def _joined(self, halves: Halves, choice: matmul.Config, plan: Plan) -> tuple[Step, ...]:
        """The matmul's step, then those of the plan that finishes its reductions, in the segment's slots."""
        segment, partials = self.segment, halves.first.outputs[len(halves.early) :]
        sizes = (*map(allocated_bytes, partials), *plan.temporary_bytes)
        spare = [Temporary(self.workspace.position + n) for n in range(len(sizes))]
        places: dict[type, Sequence[Slot]] = {
            Input: [*segment.inputs, *spare],
            Output: [segment.outputs[n] for n in halves.late],
            Temporary: spare[len(partials) :],
        }

        def moved(slots: Sequence[Slot]) -> tuple[Slot, ...]:
            return tuple(places[type(slot)][slot.position] for slot in slots)

        written = (*(segment.outputs[n] for n in halves.early), *spare[: len(partials)])
        reason = "each tile leaves partial results to be reduced"
        first = Step(halves.first, segment.inputs, written, choice.params, reason, sizes, self._fused)
        rest = (replace(step, inputs=moved(step.inputs), outputs=moved(step.outputs)) for step in plan.steps)
        return first, *rest

    def reason_for(self, feature: Feature) -> str:
        """Why the segment has one of its features. Only the cost model's reason can be overruled."""
        if self._options.fuse == "always":
            return FORCED
        fusion = self.segment.fusion
        size = volume(fusion.mmas[0].axes)
        is_unwritten = all(algebra.exact_quotient(volume(out.axes), size) is None for out in fusion.outputs)
        return UNWRITTEN if feature is Feature.Reductions and is_unwritten else FASTER

    @property
    def _fused(self) -> str:
        return "\n".join(f"{each.value}, because {self.reason_for(each)}" for each in self.segment.features)
