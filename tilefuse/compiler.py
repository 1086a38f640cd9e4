"""The compile driver: a fusion and its sizes become a plan, and the plan's steps become code."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache

from tilefuse.codegen.kernel_ir import Buffer, Temp
from tilefuse.codegen.lower import lower
from tilefuse.codegen.select.tma import check_tensor_maps
from tilefuse.fusion.errors import Error, ScheduleError
from tilefuse.fusion.index.expr import Var
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.options import Options, Target
from tilefuse.runtime import cache
from tilefuse.runtime.job import Code, Stage
from tilefuse.scheduler.matmul.params import MatmulParams
from tilefuse.scheduler.passes import planar_complex
from tilefuse.scheduler.plan import Chooser, Input, MatmulSegment, Output, Plan, Slot, Step
from tilefuse.scheduler.planner import CACHE_ENTRIES, Planner
from tilefuse.scheduler.storage import storable
from tilefuse.tuning.tuner import Tuner


class InternalError(Error):
    """A fault of tilefuse itself. Whoever knows the definition adds a reproducer to the message."""

    arch: str


@dataclass(frozen=True)
class Compiled:
    plan: Plan
    stages: tuple[Stage, ...]  # one for each step
    awaits_tuning: bool = False  # a graph capture kept the tuner from running
    sizes: Mapping[Var, int] = field(default_factory=dict)  # that the plan was chosen for


class Compiler:
    """Compiles one fusion for one target, at any sizes."""

    def __init__(self, fusion: Fusion, target: Target, options: Options) -> None:
        self._fusion, self._target, self._options = fusion, target, options
        with self._own_faults():
            self._storable = storable(fusion, target.gpu)
            self._complex = planar_complex.candidates(self._storable, target.gpu, options.for_planner)
        self._cached_planner = lru_cache(CACHE_ENTRIES)(self._planner)
        # The planner gives the same objects for the same decisions.
        self._cached_build = lru_cache(CACHE_ENTRIES)(self._build)
        self._cached_lower = lru_cache(CACHE_ENTRIES)(self._lower)

    def compile(self, sizes: Mapping[Var, int], *, is_capturing: bool = False) -> Compiled:
        with self._own_faults():
            compiled = self._compile(sizes, is_capturing)
            for stage in compiled.stages:
                check_tensor_maps(stage.code.kernel, sizes)
        return replace(compiled, sizes=sizes)

    @contextmanager
    def _own_faults(self) -> Iterator[None]:
        try:
            yield
        except Exception as fault:
            if not self._is_own(fault):
                raise
            cause = fault.message if isinstance(fault, ScheduleError) else f"{fault!r}."
            error = InternalError(f"The compiler failed, which is a bug in tilefuse: {cause}")
            error.arch = self._target.gpu.arch
            raise error from fault

    def _is_own(self, fault: Exception) -> bool:
        if self._options.schedule is not None:  # it may well be the user's function that failed
            return False
        if isinstance(fault, ScheduleError):  # every valid fusion runs, unless parameters rule that out
            return self._options.params is None
        return not isinstance(fault, Error | MemoryError | OSError | Warning)

    def _planner(self, in_planes: tuple[TensorView, ...]) -> Planner:
        fusion = planar_complex.in_planes(self._storable, in_planes)
        return Planner(fusion, self._target.gpu, self._options.for_planner)

    def _plan(self, sizes: Mapping[Var, int], chooser: Chooser | None = None) -> Plan:
        large = tuple(mma for mma in self._complex if planar_complex.pays(mma, sizes))
        return self._cached_planner(large).plan(sizes, chooser)

    def _compile(self, sizes: Mapping[Var, int], is_capturing: bool) -> Compiled:
        if not self._options.tune:
            return self._cached_build(self._plan(sizes))
        tuner = Tuner(self._target.card, self._options.params, self._stage, is_capturing=is_capturing)
        compiled = self._cached_build(self._plan(sizes, tuner))
        return replace(compiled, awaits_tuning=tuner.has_put_off)

    def matmuls(self, sizes: Mapping[Var, int]) -> list[MatmulSegment]:
        segments = []

        def note(segment: MatmulSegment) -> MatmulParams:
            segments.append(segment)
            return next(iter(segment.candidates.values()))

        self._plan(sizes, note)
        return segments

    def _build(self, plan: Plan) -> Compiled:
        stages = tuple(self._stage(step, self._number) for step in plan.steps)
        if self._target.card is not None:  # the simulator needs no cubin
            cache.in_parallel((stage.code.source, stage.code.build_arch) for stage in stages)
        return Compiled(plan, stages)

    def _lower(self, fusion: Fusion) -> tuple[Code, tuple[Buffer | Temp, ...]]:
        lowered = lower(fusion)
        return Code(lowered.kernel, self._target.build_arch), (*lowered.inputs, *lowered.outputs)

    def _stage(self, step: Step, number: Callable[[Slot], int]) -> Stage:
        code, operands = self._cached_lower(step.fusion)
        slots = map(number, (*step.inputs, *step.outputs))
        return Stage(code, tuple(zip(operands, slots, strict=True)))

    def _number(self, slot: Slot) -> int:
        if isinstance(slot, Input):
            return slot.position
        earlier = 0 if isinstance(slot, Output) else len(self._fusion.outputs)
        return len(self._fusion.inputs) + earlier + slot.position
