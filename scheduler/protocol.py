"""What the planner asks of a scheduler."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar, Generic, Self, TypeVar

from tilefuse.fusion.index.expr import Expr
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.scheduler.analysis.access import evaluate, volume
from tilefuse.scheduler.analysis.specialize import Specializer
from tilefuse.scheduler.matmul.params import MatmulParams
from tilefuse.scheduler.plan import KernelPlan, Options
from tilefuse.scheduler.rejections import Rejection
from tilefuse.scheduler.sizes import SizeClass

Choice = TypeVar("Choice", bound=Hashable)


class SegmentKind(Enum):
    """The work that a segment is built around."""

    Pointwise = auto()
    Rows = auto()  # reductions
    Matmul = auto()  # matrix products
    Chain = auto()  # a product, with the reductions and products that consume it tile by tile
    Whole = auto()  # a fusion that its user schedules


@dataclass(frozen=True, eq=False)
class SecondStage:
    """Finishes a reduction. It reads the segment's inputs, and then the first kernel's partial results."""

    work: Fusion | KernelPlan  # a fusion is planned like any other
    outputs: tuple[int, ...]  # the segment's that it writes
    reason: Rejection


@dataclass(frozen=True, eq=False)
class Stages:
    """A segment's kernel. It writes the outputs that `second` does not, and then any partial results."""

    first: KernelPlan
    second: SecondStage | None = None
    tables: Fusion | None = None  # runs first, on the segment's inputs, and writes the kernel's last inputs


class Scheduler(ABC, Generic[Choice]):
    """Schedules one segment, whose sizes have known divisors.

    `choose` is all that depends on the sizes. `stages` runs the graph passes that a choice needs, and names
    the function that then schedules the result with public primitives.
    """

    kind: ClassVar[SegmentKind]

    def __init__(self, segment: Fusion, options: Options) -> None:
        self.segment, self.options = segment, options

    @classmethod
    def accept(cls, segment: Fusion, options: Options) -> Self | None:
        """The scheduler of a segment of its `kind`, or None to leave it to the next in the list."""
        return cls(segment, options)

    @classmethod
    def held_row(cls, segment: Fusion) -> tuple[Expr, int] | None:
        """A size that the kernel wants as a constant, if it is at most the number beside it."""
        return None

    @classmethod
    def specializer(cls, segment: Fusion) -> Specializer:
        """Finds what the kernel may assume of the sizes."""
        may_use_tma = cls.kind is SegmentKind.Matmul and segment.gpu.can_use_tma
        return Specializer(segment, cls.held_row(segment), may_use_tma)

    @abstractmethod
    def choose(self, sizes: SizeClass, params: MatmulParams | None) -> Choice:
        """The candidate that looks fastest, among those that agree with `params`."""

    def candidates(self, sizes: SizeClass) -> Mapping[str, MatmulParams]:
        """What the tuner may choose from, by kernel name and best first."""
        return {}

    def microseconds(self, sizes: SizeClass) -> float:
        """The estimated time of the choice. Raises `ScheduleError` if no kernel can run the segment."""
        tensors = (*self.segment.inputs, *self.segment.outputs)
        moved = sum(evaluate(volume(tv.axes), sizes) * tv.dtype.bytes for tv in tensors if tv.memory)
        return self.segment.gpu.memory_bound_microseconds(moved)

    def partial_copies(self, choice: Choice) -> int:
        """How many partial results the kernel keeps for each element, which widens its indices."""
        return 1

    @abstractmethod
    def stages(self, choice: Choice) -> Stages: ...
