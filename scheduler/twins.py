"""Segments that differ only in the tensors they are given, as a model's layers do, share their kernels."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from functools import lru_cache

from tilefuse.fusion.index.expr import Expr, Var
from tilefuse.fusion.ir.nodes import IndexMap
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.scheduler.analysis.access import Sizes
from tilefuse.scheduler.kernels import CACHE_ENTRIES, Kernels
from tilefuse.scheduler.plan import Chooser, Slot, Step, Temporary
from tilefuse.scheduler.segment.extract import Segment


class Twin:
    """The kernels of the `first` segment of its kind, with this one's slots, names and reasons."""

    def __init__(self, segment: Segment, workspace: Temporary, first: Kernels) -> None:
        self.segment, self.first, self._workspace = segment, first, workspace
        self._cached_moved = lru_cache(CACHE_ENTRIES)(self._moved)

    def steps(self, sizes: Sizes, chooser: Chooser | None) -> tuple[Step, ...]:
        return self._cached_moved(self.first.steps(sizes, chooser))

    def _moved(self, steps: tuple[Step, ...]) -> tuple[Step, ...]:
        old, new = self.first.segment, self.segment
        slots = dict(zip((*old.inputs, *old.outputs), (*new.inputs, *new.outputs), strict=True))
        own = (tv.name for tv in (*new.fusion.inputs, *new.fusion.outputs))
        names = dict(zip((*old.inputs, *old.outputs), own, strict=True))
        shift = self._workspace.position - self.first.workspace.position

        def moved(used: Sequence[Slot]) -> tuple[Slot, ...]:
            return tuple(slots.get(slot) or Temporary(slot.position + shift) for slot in used)

        def reason(step: Step) -> str:
            notes = new.notes if step is steps[0] else ()
            cuts = (why for slot, why in new.cuts if slot in moved(step.outputs))
            return "\n".join([*notes, *cuts, *step.reason.splitlines()])

        return tuple(
            dataclasses.replace(
                step,
                inputs=moved(step.inputs),
                outputs=moved(step.outputs),
                names=tuple(names.get(slot, name) for _, slot, name in step.operands),
                reason=reason(step),
            )
            for step in steps
        )


class Pool:
    """Serves every way of cutting one fusion, since those have most of their segments in common."""

    def __init__(self, make: Callable[[Segment, Temporary], Kernels]) -> None:
        self._make = make
        self._firsts: dict[object, Kernels] = {}

    def twin(self, segment: Segment, workspace: Temporary) -> Twin:
        if (first := self._firsts.get(key := _signature(segment))) is None:
            first = self._firsts[key] = self._make(segment, workspace)
        return Twin(segment, workspace, first)


def _signature(segment: Segment) -> object:
    """All but names and slots. The user's lines count, so that a kernel's code still leads back to them."""
    fusion, slots = segment.fusion, (*segment.inputs, *segment.outputs)
    places = {tv: n for n, tv in enumerate(fusion.tensors)}

    def plain(value: object) -> object:
        if isinstance(value, TensorView):
            return places[value]
        if isinstance(value, IndexMap):
            return _by_position(value)
        if isinstance(value, tuple):
            return tuple(map(plain, value))
        if dataclasses.is_dataclass(value):
            return type(value), *(plain(getattr(value, field.name)) for field in dataclasses.fields(value))
        return repr(value) if isinstance(value, int | float | complex) else value  # -0.0 is not 0.0

    def described(tv: TensorView) -> object:
        axes = tuple((axis.extent, axis.is_reduction) for axis in tv.logical)
        return plain(tv.definition), axes, tv.dtype, tv.memory, tv.definition and tv.location

    ends = plain((*fusion.inputs, *fusion.outputs)), tuple(map(slots.index, slots))
    return segment.kind, segment.features, ends, tuple(map(described, places))


@lru_cache(maxsize=16384)
def _by_position(index: IndexMap) -> tuple[Expr, ...]:
    """Each map has variables of its own. These are the same for all."""
    return index([_position(d, axis.limit) for d, axis in enumerate(index.axes)])


@lru_cache(maxsize=4096)
def _position(axis: int, limit: Expr | None) -> Var:
    return Var(f"i{axis}", limit)
