"""From a fusion and its sizes to a plan: scheduled kernels, in order, and the memory between them.

The planner first fuses all that can be fused. Where that leaves a matmul with no legal kernel, or one that
the cost model finds slower than the same work cut apart, it gives that feature up there and cuts again.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache, partial, reduce
from typing import TypeAlias

from tilefuse.fusion.errors import ScheduleError
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import ZERO, Expr, Var
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.target.gpu import Gpu
from tilefuse.scheduler.analysis.access import Sizes, innermost_axes, innermost_logical_axis
from tilefuse.scheduler.analysis.specialize import copy_fusion
from tilefuse.scheduler.features import FASTER, NO_ROOM, SLOWER, SWITCHED_OFF, Feature
from tilefuse.scheduler.kernels import CACHE_ENTRIES, Kernels
from tilefuse.scheduler.passes.matmul_patterns import respelled
from tilefuse.scheduler.passes.simplify import LongReduction, is_empty, simplified
from tilefuse.scheduler.plan import Chooser, Input, Options, Output, Plan, Step, Temporary
from tilefuse.scheduler.segment.extract import Segment, extract
from tilefuse.scheduler.segment.groups import Group, is_on_tensor_cores
from tilefuse.scheduler.segment.operands import Probe
from tilefuse.scheduler.segment.segmenter import Segmenter
from tilefuse.scheduler.segment.siblings import equal_widths, rival_widths
from tilefuse.scheduler.twins import Pool

__all__ = ["CACHE_ENTRIES", "Planner"]

Pieces: TypeAlias = tuple[int | None, ...]  # for each reduction, the length of the pieces that it is done in
Apart: TypeAlias = dict[tuple[TensorView, Feature], str]  # why a product goes without a feature


class _Partition:
    """One way to cut the fusion."""

    def __init__(
        self,
        segments: list[Segment],
        pool: Pool,
        temporary_bytes: tuple[Expr, ...] = (),
        probes: Sequence[tuple[Probe, bool]] = (),
        originals: Mapping[TensorView, TensorView] | None = None,
    ) -> None:
        """`originals` are the planner's own tensors, by the copies that were cut."""
        spare = Temporary(len(temporary_bytes))
        self.kernels = [pool.twin(segment, spare) for segment in segments]
        self.originals = originals or {}
        self._probes = probes
        self._temporary_bytes = temporary_bytes
        self._cached_plan = lru_cache(CACHE_ENTRIES)(self._plan)

    def _plan(self, steps: tuple[Step, ...]) -> Plan:
        needs = itertools.zip_longest(*(step.workspace_bytes for step in steps), fillvalue=ZERO)
        return Plan(steps, (*self._temporary_bytes, *(reduce(algebra.maximum, sizes) for sizes in needs)))

    def holds(self, sizes: Sizes) -> bool:
        """Whether the same operands can be loaded as they are."""
        return all((probe.obstacle(sizes) is None) == answer for probe, answer in self._probes)

    def plan(self, sizes: Sizes, chooser: Chooser | None) -> Plan:
        steps = (step for kernels in self.kernels for step in kernels.steps(sizes, chooser))
        return self._cached_plan(tuple(steps))


def _planning(totals: Fusion) -> Callable[[Sizes], Plan]:
    return Planner(totals, totals.gpu, Options()).plan


class Planner:
    """Plans one fusion for any sizes. Sizes that lead to the same decisions get the same `Plan` object."""

    def __init__(self, fusion: Fusion, gpu: Gpu, options: Options, without: Sequence[Feature] = ()) -> None:
        self._gpu, self._options = gpu, options
        self._pool = Pool(lambda segment, spare: Kernels(segment, options, spare, _planning))
        self._without = tuple(Feature if options.fuse == "never" else without)
        self._partitions: deque[tuple[Hashable, _Partition]] = deque(maxlen=CACHE_ENTRIES)
        self._fusion = simplified(fusion) if options.schedule is None else copy_fusion(fusion)
        self._fusion.gpu = gpu
        self._long: dict[TensorView, LongReduction] = {}
        self._rivals: list[tuple[Var, Var]] = []
        self._cut_form = lru_cache(CACHE_ENTRIES)(self._planner_without)
        if options.schedule is None:
            self._fusion = respelled(self._fusion, options)
            self._find_long_reductions()
            self._rivals = rival_widths(self._fusion)

    def plan(self, sizes: Sizes, chooser: Chooser | None = None) -> Plan:
        return self._best(sizes).plan(sizes, chooser)

    def microseconds(self, sizes: Sizes) -> float:
        return sum(kernels.first.microseconds(sizes) for kernels in self._best(sizes).kernels)

    def _best(self, sizes: Sizes) -> _Partition:
        apart: Apart = {(tv, feature): SWITCHED_OFF for feature in self._without for tv in self._fusion.mmas}
        while True:
            partition = self._partition(sizes, apart)
            regrets = {
                (partition.originals[product], regret[0]): regret[1]
                for kernels in partition.kernels
                if (regret := self._regret(kernels.first, sizes))
                for product in kernels.segment.products
            }
            if not regrets:
                return partition
            assert not regrets.keys() <= apart.keys()
            apart |= regrets

    def _regret(self, kernels: Kernels, sizes: Sizes) -> tuple[Feature, str] | None:
        """A feature that the segment is better off without, and why."""
        features = kernels.segment.features
        try:
            fused = kernels.microseconds(sizes) if features else 0.0
        except ScheduleError:
            return features[0], NO_ROOM
        for feature in (feature for feature in features if kernels.reason_for(feature) == FASTER):
            with contextlib.suppress(ScheduleError):  # the user's parameters may suit only the fused kernel
                if self._cut_form(kernels.segment, feature).microseconds(sizes) < fused:
                    return feature, SLOWER
        return None

    def _planner_without(self, segment: Segment, feature: Feature) -> Planner:
        return Planner(segment.fusion, self._gpu, self._options, (*self._without, feature))

    def _partition(self, sizes: Sizes, apart: Apart) -> _Partition:
        pieces = tuple(long.piece(sizes, self._gpu) for long in self._long.values())
        equal = equal_widths(self._rivals, sizes)
        key = pieces, frozenset(equal.items()), frozenset(apart.items())
        for known, partition in tuple(self._partitions):
            if known == key and partition.holds(sizes):
                return partition
        is_by_hand = self._options.schedule is not None
        partition = self._whole() if is_by_hand else self._cut(pieces, equal, apart, sizes)
        self._partitions.append((key, partition))
        return partition

    def _find_long_reductions(self) -> None:
        tensors = self._fusion.tensors
        innermost = innermost_axes(tensors)
        for tv in tensors:
            if tv.reduction_axes and not is_on_tensor_cores(tv, self._options):
                axis = innermost_logical_axis(tv, innermost)
                place = None if axis is None else tv.logical.index(axis)
                self._long[tv] = LongReduction(tv, place, self._options.params)

    def _cut(self, pieces: Pieces, equal: Mapping[Var, Expr], apart: Apart, sizes: Sizes) -> _Partition:
        twins: dict[TensorView, TensorView] = {}
        fusion = copy_fusion(self._fusion, equal, twins)
        splits = {
            twins[tv]: partial(long.split, piece=piece)
            for (tv, long), piece in zip(self._long.items(), pieces, strict=True)
            if piece is not None
        }
        refused = {(twins[tv], feature): why for (tv, feature), why in apart.items()}
        cuts = Segmenter(fusion, self._options, sizes, splits, refused)
        segments, temporary_bytes = extract(fusion, cuts.groups, cuts.stored)
        originals = {twin: tv for tv, twin in twins.items()}
        return _Partition(segments, self._pool, temporary_bytes, cuts.probes, originals)

    def _whole(self) -> _Partition:
        fusion = self._fusion
        inputs = tuple(Input(n) for n in range(len(fusion.inputs)))
        outputs = tuple(Output(n) for n in range(len(fusion.outputs)))
        segments = [] if all(map(is_empty, fusion.outputs)) else [Segment(fusion, Group, inputs, outputs)]
        return _Partition(segments, self._pool)
