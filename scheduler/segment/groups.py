"""Groups: the tensors of one kernel, and what each kind of kernel is able to take on."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from tilefuse.fusion.ir.nodes import Gather, MmaOp, Reduction, is_assertion
from tilefuse.fusion.ir.tensor import Strided, TensorView
from tilefuse.fusion.schedule.domain import IterDomain
from tilefuse.fusion.schedule.grouped import GroupedMmaOp
from tilefuse.fusion.target.gpu import TMA_MAX_RANK
from tilefuse.scheduler import matmul
from tilefuse.scheduler.analysis.access import is_view, long_axes
from tilefuse.scheduler.analysis.accumulator_map import Frame
from tilefuse.scheduler.analysis.online_reductions import feeds_back, pivot_of, private_chain
from tilefuse.scheduler.analysis.row_space import RowSpace
from tilefuse.scheduler.features import Feature
from tilefuse.scheduler.matmul.operands import unfolded
from tilefuse.scheduler.plan import Options

# Each is a pass over the row that evaluates its operand again, so their cost grows with the square of this.
MAX_REDUCTIONS = 6
MAX_GUESTS = 8  # the outputs of a kernel, beyond which it takes no more that it need not

Refusals: TypeAlias = Mapping[tuple[TensorView, Feature], str]  # why a product goes without a feature


@dataclass(eq=False)
class Store:
    """A value that a kernel writes to global memory."""

    value: TensorView
    group: Group
    output: int | None = None  # its position among the fusion's outputs, or None for a temporary
    memory: Strided | None = None  # None while any layout will do
    reason: str = ""  # why a later kernel reads it


@dataclass(eq=False)
class Group:
    """A kernel without reductions. Groups run in the order of their numbers."""

    number: int
    stores: list[Store] = field(default_factory=list)
    touched: set[TensorView] = field(default_factory=set)  # what it loads or computes
    notes: list[str] = field(default_factory=list)  # why it does not take on more

    def admit(self, tv: TensorView) -> str | None:
        """Take on a reduction, or a consumer of a member, or else say why not."""
        return "reduces"

    def admit_guest(self, value: TensorView, memory: Strided) -> bool:
        """Whether the kernel can also write a value that does not depend on its reductions."""
        first = self.stores[0]
        alike = first.memory is not None and _walk(first.value, first.memory) == _walk(value, memory)
        return alike and first.value.extents == value.extents and len(self.stores) < MAX_GUESTS


def _walk(value: TensorView, memory: Strided) -> list[int]:
    return [d for d in memory.order if not value.axes[d].is_broadcast]


class RowGroup(Group):
    """Reductions over the same rows, with the work before, between and after them."""

    def __init__(self, number: int, first: TensorView) -> None:
        super().__init__(number)
        self.space = RowSpace(first)
        self.reductions = 1

    def admit(self, tv: TensorView) -> str | None:
        if is_matrix_product(tv):
            return "is a matrix product"
        if tv.reduction_axes and self.reductions == MAX_REDUCTIONS:
            return f"would be one reduction too many, after {MAX_REDUCTIONS}"
        obstacle = self.space.admit(tv)
        self.reductions += obstacle is None and bool(tv.reduction_axes)
        return obstacle

    def admit_guest(self, value: TensorView, memory: Strided) -> bool:
        shape = tuple(axis.extent for axis in self.space.first.logical)
        return value.extents == shape and len(self.stores) < MAX_GUESTS


class ProductGroup(Group):
    """A matrix product for which there is no instruction, with its epilogue."""

    def __init__(self, number: int, mma: TensorView) -> None:
        super().__init__(number)
        self.frame = Frame(mma)

    def admit(self, tv: TensorView) -> str | None:
        if tv.reduction_axes:
            return "reduces the result of a matrix product"
        obstacle = self.frame.obstacle(tv)
        return obstacle and f"cannot be part of the epilogue: {obstacle}"

    def admit_guest(self, value: TensorView, memory: Strided) -> bool:
        return False


class MatmulGroup(Group):
    """Matrix products on tensor cores that share an operand, with their epilogue."""

    def __init__(
        self,
        number: int,
        mma: TensorView,
        sides: Sequence[IterDomain],
        written: Sequence[TensorView],
        refused: Refusals,
        long: Container[TensorView],
    ) -> None:
        """`written` are the operands as they were before any was replaced by a packed copy. The `long`
        reductions would take two kernels of their own."""
        super().__init__(number)
        self._refused, self._long = refused, long
        self.reductions: list[TensorView] = []
        self._waits_for: dict[TensorView, frozenset[IterDomain]] = {}  # the axes of a member's reductions
        self._whole: frozenset[IterDomain] = frozenset()  # the axis that a cluster holds from end to end
        self._has_merged_batch = False
        self._is_regular = True  # whether every member could be rewritten over the accumulator's axes
        self.products, self.written, self.frame = [mma], written, Frame(mma)
        self._sides = set(sides)
        self.prologue: int | None = None  # the place of the operands that are computed
        self.common: int | None = None  # the place of the operand that the products share

    def add_sibling(self, mma: TensorView, common: int) -> None:
        self.products.append(mma)
        self.frame.add_product(mma)
        self.common = common

    @property
    def features(self) -> tuple[Feature, ...]:
        has = {
            Feature.WholeRows: bool(self._whole),
            Feature.Prologue: self.prologue is not None,
            Feature.Reductions: bool(self.reductions),
            Feature.Siblings: len(self.products) > 1,
        }
        return tuple(feature for feature in Feature if has.get(feature))

    def admit(self, tv: TensorView) -> str | None:
        if obstacle := self.obstacle(tv):
            return obstacle
        self._has_merged_batch |= self._merges_batch(tv)
        self._is_regular &= self._can_flatten(tv)
        if tv.reduction_axes:
            self._whole = self.frame.reduced(tv) if self._closes(tv) else self._whole
            self._waits_for[tv] = self.frame.reduced(tv)
            self.reductions.append(tv)
            self.frame.add_reduction(tv)
        elif waits := self._waits(tv):
            (self._waits_for[tv],) = waits
        return None

    def obstacle(self, tv: TensorView) -> str | None:
        waits = self._waits(tv)
        if is_assertion(tv):
            return "is an assertion, which would slow the tensor cores down"
        if tv.reduction_axes:
            return self._reduction_obstacle(tv)
        if len(waits) > 1:
            return "needs reductions along different axes of a matrix product"
        if self.reductions and not self._can_flatten(tv):
            return "does not take every element of a matrix product that is also reduced"
        if obstacle := self.frame.obstacle(tv):
            return f"cannot be part of the epilogue: {obstacle}"
        if self._whole and self._merges_batch(tv):
            return "merges a batch with the rows of a product that are held whole"
        if waits and waits != {self._whole} and self.frame.is_full(tv) and not self._is_pivoted(tv):
            return "needs a reduction that is only complete after this kernel"
        return None

    def _can_flatten(self, tv: TensorView) -> bool:
        found = self.frame.reshaping(tv)
        return found is not None and found.is_exact and not isinstance(tv.definition, Gather)

    def _merges_batch(self, tv: TensorView) -> bool:
        """Whether one of its axes spans several of the accumulator's. A row's results cannot follow that."""
        found = self.frame.reshaping(tv)
        return found is not None and bool(found.splits)

    def _waits(self, tv: TensorView) -> set[frozenset[IterDomain]]:
        waits = {self._waits_for[operand] for operand in tv.operands if operand in self._waits_for}
        return waits - {self._whole} if self.frame.is_full(tv) and len(waits) > 1 else waits

    def _is_pivoted(self, tv: TensorView) -> bool:
        """Whether the tensor serves only a sum that the kernel can form in parts."""
        total = tv
        while not total.reduction_axes and len(total.consumers) == 1:
            (total,) = total.consumers
        pivot = pivot_of(total)
        if pivot is None or not private_chain(total) or self._reduction_obstacle(total):
            return False
        is_shift = tv is pivot.shift and is_view(tv)
        is_early = self._waits_for.get(pivot.value, self._whole) == self._whole
        is_in_step = self._waits(tv) == {self.frame.reduced(total)}
        return is_early and is_in_step and (is_shift or any(tv is step for step in pivot.chain))

    def _refusal(self, feature: Feature) -> str | None:
        return next(filter(None, (self._refused.get((mma, feature)) for mma in self.products)), None)

    def _closes(self, reduction: TensorView) -> bool:
        """Whether the kernel is to hold whole rows for this reduction's sake."""
        reduced = self.frame.reduced(reduction)
        is_possible = len(reduced) == 1 and reduced <= self._sides and self._whole in (reduced, frozenset())
        is_possible &= not self._has_merged_batch
        return is_possible and not self._refusal(Feature.WholeRows) and feeds_back(reduction)

    def _reduction_obstacle(self, tv: TensorView) -> str | None:
        if why := self._refusal(Feature.Reductions):
            return f"reduces a matrix product, and {why}"
        reduced = self.frame.reduced(tv) if isinstance(tv.definition, Reduction) else frozenset()
        if reduced.isdisjoint(self._sides) or not self._is_regular:
            return "does not reduce whole rows or columns of a matrix product"
        if isinstance(self.products[0].definition, GroupedMmaOp) and self.frame.axes[0] in reduced:
            return "reduces across the groups of a grouped product"
        if len(self.reductions) == MAX_REDUCTIONS:
            return f"would be one reduction too many, after {MAX_REDUCTIONS}"
        if tv not in self._long and feeds_back(tv) and not self._closes(tv):
            why = self._refusal(Feature.WholeRows) or "they are not the rows that a tile can hold"
            return f"needs whole rows of a matrix product, and {why}"
        return None

    def admit_guest(self, value: TensorView, memory: Strided) -> bool:
        return False


def own_axes(mma: TensorView, slot: int) -> list[int]:
    """The places of the result's axes that only this operand has: M for the first, and N for the second."""
    own, other = mma.operands[slot], mma.operands[1 - slot]
    return [
        d
        for d, axis in enumerate(own.axes)
        if not (axis.is_broadcast or mma.logical[d].is_reduction)
        and (not other.axes or other.axes[d].is_broadcast)
    ]


def is_matrix_product(tv: TensorView) -> bool:
    """Whether each operand's elements are used many times. Otherwise an MmaOp is an ordinary reduction."""
    if not isinstance(tv.definition, MmaOp) or not (own_axes(tv, 0) and own_axes(tv, 1)):
        return False
    summed = [d for d, axis in enumerate(tv.logical) if axis.is_reduction]
    return all(long_axes(operand.axes[d] for d in summed) for operand in tv.operands)


def is_on_tensor_cores(tv: TensorView, options: Options) -> bool:
    gpu = tv.fusion.gpu
    if not isinstance(tv.definition, MmaOp) or not matmul.uses_tensor_cores(tv, gpu, options):
        return False
    if not gpu.is_hopper or any(unfolded(operand) is not None for operand in tv.operands):
        return True
    # Repacking keeps an operand's axes, so it cannot bring their number within TMA's limit.
    return all(len(long_axes(operand.axes)) <= TMA_MAX_RANK for operand in tv.operands)
