"""Maps the tensors of a matrix product's epilogue onto its accumulator."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import ZERO, Expr, FloorDiv, Mod
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import Element, MmaOp, Reduction
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ir.traverse import is_padded, own_element
from tilefuse.fusion.schedule.domain import IterDomain
from tilefuse.fusion.schedule.inlining import elements_read
from tilefuse.scheduler.analysis.access import long_axes, volume
from tilefuse.scheduler.steps import merge_all

# For each axis of the accumulator that a tensor spans, the position on it, in the tensor's own variables.
Place: TypeAlias = dict[IterDomain, Expr]


@dataclass(frozen=True)
class Reshaping:
    """How a tensor's axes become the accumulator's: some are split in two, then runs are merged."""

    splits: dict[IterDomain, tuple[IterDomain, IterDomain]]
    merges: dict[IterDomain, list[IterDomain]]  # for each axis of the accumulator that it spans

    @property
    def is_exact(self) -> bool:
        """True if every split divides its axis. False if the accumulator is padded, as in a strided dgrad."""
        return all(outer.extent * inner.extent == axis.extent for axis, (outer, inner) in self.splits.items())

    def undo(self, tv: TensorView) -> dict[IterDomain, IterDomain]:
        """Transform the tensor's loops into one for each axis of the accumulator that it spans."""
        own: dict[IterDomain, IterDomain] = {}
        for axis, (outer, inner) in self.splits.items():
            own[outer], own[inner] = tv.split(axis, inner.extent)
        ones, whole = [axis for axis in tv.loop if axis.is_broadcast], {}
        for axis, parts in self.merges.items():
            whole[axis], ones = merge_all(tv, [*ones, *(own.get(part, part) for part in parts)]), []
        return whole


def _reshaping(place: Mapping[IterDomain, Expr], long: list[IterDomain]) -> Reshaping | None:
    """How the axes `long` become the place's. None unless they visit each of its positions once."""
    own: dict[Expr, IterDomain] = {axis.var: axis for axis in long}
    direct = {axis: [own[i]] for axis, i in place.items() if i in own and own[i].extent == axis.extent}
    if len(direct) == len(place) == len(set(place.values())) == len(long):  # as for most tensors
        return Reshaping({}, direct)
    periods = {
        node.a: node.b for i in place.values() for node in i.walk() if isinstance(node, Mod | FloorDiv)
    }
    splits = {
        axis: (IterDomain(algebra.ceildiv(axis.extent, periods[axis.var])), IterDomain(periods[axis.var]))
        for axis in long
        if axis.var in periods
    }
    values = {axis.var: outer.index * inner.extent + inner.index for axis, (outer, inner) in splits.items()}
    long = [part for axis in long for part in splits.get(axis, [axis]) if not part.is_broadcast]
    merges = {}
    for axis, i in place.items():
        parts: list[IterDomain] = []
        affine = algebra.linear(algebra.substitute(i, values), [part.var for part in long])
        if affine is None or affine[0] != 0:
            return None
        moving, reach = [part for part in long if affine[1][part.var] != 0], algebra.expr(1)
        while inner := [part for part in moving if part not in parts and affine[1][part.var] == reach]:
            parts, reach = [inner[0], *parts], reach * inner[0].extent
        if len(parts) != len(moving) or reach != axis.extent:
            return None
        merges[axis] = parts
    used = [part for parts in merges.values() for part in parts]
    return Reshaping(splits, merges) if len(used) == len(set(used)) == len(long) else None


class AccumulatorMap:
    """Maps the axes of an epilogue's tensors, and of sibling products, to those of the first accumulator."""

    def __init__(self, mma: TensorView) -> None:
        self.axes = long_axes(mma.axes)
        self._mma = mma
        self._roots: dict[TensorView, Place] = {}  # products and reductions: reads do not pass through them
        self._places: dict[tuple[TensorView, int, int], Place | None] = {}
        self._reshapings: dict[Hashable, Reshaping | None] = {}
        self.add_product(mma)

    @staticmethod
    def of(segment: Fusion) -> AccumulatorMap:
        first, *siblings = segment.mmas
        frame = AccumulatorMap(first)
        for mma in siblings:
            frame.add_product(mma)
        for tv in segment.tensors:
            if isinstance(tv.definition, Reduction) and frame.reduced(tv):
                frame.add_reduction(tv)
        return frame

    def add_reduction(self, tv: TensorView) -> None:
        place, reduced = self.place(tv), self.reduced(tv)
        assert place is not None
        self._roots[tv] = {axis: i for axis, i in place.items() if axis not in reduced}

    def add_product(self, mma: TensorView) -> None:
        pairs = zip(self._mma.axes, mma.axes, strict=True)
        self._roots[mma] = {axis: own.index for axis, own in pairs if not axis.is_broadcast}

    def place(self, tv: TensorView) -> Place | None:
        """The accumulator's element that the tensor reads. None if there are two, or if data decides."""
        if (key := (tv, tv.fusion.revision, len(self._roots))) not in self._places:
            self._places[key] = self._place(tv)
        return self._places[key]

    def _place(self, tv: TensorView) -> Place | None:
        if isinstance(tv.definition, MmaOp) and tv in self._roots:
            return self._roots[tv]
        found: Place = {}
        for root, kept in self._roots.items():
            reads = set() if root is tv else elements_read(root, tv, own_element(tv.logical))
            for read in reads:
                if read is None or len(reads) > 1:
                    return None
                values = {axis.var: i for axis, i in zip(root.axes, read, strict=True)}
                for axis, position in kept.items():
                    position = algebra.substitute(position, values)
                    if found.setdefault(axis, position) != position:
                        return None
        # A row's value that is spread out again lies along the reduced axis, if it has that length.
        used = {var for i in found.values() for var in i.vars}
        free = [axis for axis in long_axes(tv.logical) if axis.var not in used]
        missing = [axis for axis in self.axes if axis not in found]
        if free and len(missing) == 1 and volume(free) == missing[0].extent:
            steps = algebra.row_major_strides(axis.extent for axis in free)
            found[missing[0]] = algebra.dot(own_element(free), steps)
        return {axis: found[axis] for axis in self.axes if axis in found}

    def element(self, tv: TensorView) -> Element:
        """The position in a tensor's logical domain that lies at a position on the accumulator."""
        found = self.reshaping(tv)
        assert found is not None
        at: dict[IterDomain, Expr] = {}
        for axis, parts in found.merges.items():
            for part, step in zip(parts, algebra.row_major_strides(p.extent for p in parts), strict=True):
                at[part] = axis.index // step if part is parts[0] else axis.index // step % part.extent
        for axis, (outer, inner) in found.splits.items():
            at[axis] = at.get(outer, ZERO) * inner.extent + at[inner]
        return tuple(at.get(axis, ZERO) for axis in tv.logical)

    def is_full(self, tv: TensorView) -> bool:
        """Whether the tensor has a value for each element of the accumulator."""
        return len(self.place(tv) or ()) == len(self.axes)

    def reduced(self, tv: TensorView) -> frozenset[IterDomain]:
        """The axes of the accumulator that a reduction folds. None, unless it folds just whole ones."""
        place, found = self.place(tv), self.reshaping(tv)
        if place is None or len(place) < len(self.axes) or found is None or not found.is_exact:
            return frozenset()
        folded, kept = ({axis.var for axis in axes} for axes in (tv.reduction_axes, tv.axes))
        reduced = frozenset(axis for axis, i in place.items() if not folded.isdisjoint(i.vars))
        return reduced if all(kept.isdisjoint(place[axis].vars) for axis in reduced) else frozenset()

    def reshaping(self, tv: TensorView) -> Reshaping | None:
        """How the tensor's axes become the accumulator's. None unless their elements pair up one to one."""
        if (place := self.place(tv)) is None:
            return None
        if (key := (tv, *place.items())) not in self._reshapings:
            self._reshapings[key] = _reshaping(place, long_axes(tv.logical))
        return self._reshapings[key]

    def is_in_place(self, tv: TensorView) -> bool:
        """Whether the tensor reads each element of the product once, so that an epilogue can compute it."""
        return not is_padded(tv) and self.reshaping(tv) is not None

    def columns_axis(self, tv: TensorView) -> int | None:
        """The axis of a tensor that runs along the last of the accumulator's axes that it spans."""
        found = self.reshaping(tv)
        if found is None or not found.merges:
            return None
        last = next(reversed(found.merges.values()))[-1]
        return next((d for d, axis in enumerate(tv.axes) if last in found.splits.get(axis, [axis])), None)
