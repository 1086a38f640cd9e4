"""Builds the sweeps of chains. A sweep is one kernel's pass over the scores.

Reductions and products that fold the same axes of the scores share a sweep over them, unless one needs
another's final result. A sum may need the row's maximum all the same: see `online.py`. Each sweep gets its
own copy of the scores and of the work on them, in this canonical form:

    entries, which are views of outside tensors        [*batch, row, column], or of size 1 along any axis
    scores, and pointwise work on them                 [*batch, row, column]
    reductions over the streamed axes                  [*batch, row, 1]
    weighted sums over the streamed axes               [*batch, row, feature]
    pointwise work on those, and exits, which are views of its results

The columns are streamed, with any batch axes that a product also sums. Where scores meet scores and the
result is stored or summed over a batch, as for the gradient of a bias, the columns are not.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

from tilefuse.fusion.dtypes import Kind
from tilefuse.fusion.index.expr import ZERO, Expr
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import (
    Constant,
    Element,
    Exit,
    Iota,
    Pointwise,
    Reduction,
    Scores,
    View,
    WeightedSum,
)
from tilefuse.fusion.ir.rewrite import Rewriter
from tilefuse.fusion.ir.scalars import EXPONENTIALS
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ir.traverse import backward_slice, is_view
from tilefuse.fusion.schedule.domain import IterDomain
from tilefuse.scheduler.analysis.access import is_transparent
from tilefuse.scheduler.analysis.online_reductions import exponential_form, waiting
from tilefuse.scheduler.analysis.score_space import (
    ScoreSpace,
    depth_of,
    factor_element,
    variables,
)
from tilefuse.scheduler.passes.frame import Frame

MAX_SCORES = 2  # products that one sweep recomputes
MAX_TOTALS = 8
MAX_REBUILT = 200  # outside tensors that a sweep takes apart in search of masks
_STEPPED = ("floor", "ceil", "trunc", "round", "floor_divide", "trunc_divide", "remainder", "fmod")


@dataclass(frozen=True)
class Decision:
    chained: tuple[TensorView, ...]  # the products that start a chain
    short: frozenset[Expr]  # the sizes that fit a row of features
    narrow: frozenset[Expr]  # those of which a thread can accumulate two rows
    largest_size: int  # a bound on every size


def streamed_axes(space: ScoreSpace, sink: TensorView) -> tuple[IterDomain, ...]:
    """The axes that a sweep streams for this sink, the columns last, or none if no sweep can take it."""
    reduced = space.reduced(sink) or []
    sides = [axis for axis in space.sides if axis is not None and axis in reduced]
    if space.feature_of(sink) is not None:
        return (*(axis for axis in reduced if axis not in sides), *sides) if len(sides) == 1 else ()
    if not sides:
        return tuple(reduced)
    # A reduction over more than the columns joins a product's sweep if it can, and is finished afterwards.
    of_products = (streamed_axes(space, tv) for tv in space.sinks if space.feature_of(tv) is not None)
    return next((axes for axes in of_products if axes and set(axes) <= set(reduced)), (sides[-1],))


class Sweeps:
    """All sweeps of a fusion, and the tensors that they replace."""

    def __init__(self, decision: Decision) -> None:
        self.decision = decision
        self.of: dict[TensorView, _Sweep] = {}

    def sources(self, tv: TensorView) -> Sequence[TensorView]:
        return self.of[tv].leaves if tv in self.of else tv.operands

    def form(self, space: ScoreSpace) -> None:
        own: list[_Sweep] = []
        for sink in space.sinks:
            streamed, feature = streamed_axes(space, sink), space.feature_of(sink)
            if (
                sink in self.of
                or not streamed
                or (feature is not None and feature.extent not in self.decision.short)
            ):
                continue
            alike = (sweep for sweep in reversed(own) if sweep.streamed == streamed)
            if not any(sweep.take(sink) for sweep in alike) and (sweep := _Sweep(self, space, streamed)).take(
                sink
            ):
                own.append(sweep)
        for tv in space.escapes():
            if tv not in self.of and space.covers(tv):
                _Sweep(self, space, ()).take(tv)
        for sweep in own:
            for tv in filter(sweep.follows, space.places):
                sweep.take(tv)

    def would_wait(self, leaves: Iterable[TensorView], sweep: _Sweep) -> bool:
        """Whether any of these needs a result of the sweep."""
        earliest = sweep.space.scores.serial
        for tv, other in reversed(self.of.items()):
            if max(leaf.serial for leaf in other.leaves) >= earliest:
                earliest = min(earliest, tv.serial)
        return not sweep.exits.keys().isdisjoint(
            backward_slice(leaves, lambda tv: tv.serial < earliest, self.sources)
        )


class _Sweep(Frame):
    """One kernel's work, built in a fusion of its own whose inputs stand for the `leaves`."""

    def __init__(self, sweeps: Sweeps, space: ScoreSpace, streamed: tuple[IterDomain, ...]) -> None:
        column = next(
            axis
            for axis in (*streamed[-1:], *reversed(space.sides))
            if axis is not None and axis in space.sides
        )
        row = _row(space, column, streamed)
        batch = sorted(
            (axis for axis in space.digits if axis not in (row, column)), key=streamed.__contains__
        )
        old = space.scores.fusion
        super().__init__(Fusion(old.name, old.sizes), [*batch, row, column], streamed)
        self.fusion.gpu, self.features = old.gpu, space.features
        self._sweeps, self.space, self.largest_size = sweeps, space, sweeps.decision.largest_size
        self._inputs: dict[TensorView, TensorView] = {}
        self._sinks: set[TensorView] = set()  # that later work can read
        self._values: list[TensorView] = []
        self._rebuilt = 0
        is_real = all(tv.dtype.kind is Kind.Float for tv in space.places if space.is_tile(tv))
        self.is_smooth = is_real and space.applies(EXPONENTIALS) and not space.applies(_STEPPED)
        self.leaves: list[TensorView] = []
        self.exits: dict[TensorView, TensorView] = {}

    def outer(self, tv: TensorView) -> TensorView:
        if tv not in self._inputs:
            self._inputs[tv] = self.fusion.add_input(tv.name, tv.extents, tv.dtype, None)
        return self._inputs[tv]

    def rebuilds(self, tv: TensorView, index: Element) -> bool:
        (row, column), used, place = self.axes[-2:], variables(index), self.space.places.get(tv)
        if place is not None and place.sinks:
            return not tv.reduction_axes and not self._sinks.isdisjoint(place.sinks)
        if tv.reduction_axes:
            depth = depth_of(tv)
            return (
                depth is not None
                and depth.extent in self._sweeps.decision.short
                and tv not in self._sweeps.of
            )
        if place is not None:
            return True
        self._rebuilt += 1
        is_tile = column.var in used and (row.is_broadcast or row.var in used)
        return self._rebuilt <= MAX_REBUILT and (is_tile or _is_of_positions(tv))

    def pointwise(self, tv: TensorView, function: str, operands: Sequence[TensorView]) -> TensorView:
        """Weights are never stored, so only a product need round them, though others read them too."""
        is_recast = function == "cast" and tv.operands[0].dtype is tv.dtype
        if is_recast and operands[0] in self.weights and self.is_smooth:
            return operands[0]
        return super().pointwise(tv, function, operands)

    def follows(self, tv: TensorView) -> bool:
        """Whether the tensor is pointwise work on this sweep's results that should precede their store."""
        sinks, is_wider = self.space.places[tv].sinks, is_transparent(tv)
        if not isinstance(tv.definition, Pointwise) or not sinks or not sinks <= self._sinks or is_wider:
            return False
        large = [x for x in tv.operands if x in self.space.places and self._is_large(x)]
        steps = backward_slice(large, lambda x: not is_view(x) and not is_transparent(x))
        is_only_reader = all(len(x.consumers) == 1 and (x in self.exits or is_transparent(x)) for x in steps)
        return is_only_reader and self.space.covers(tv)

    def _is_large(self, tv: TensorView) -> bool:
        return self.space.feature_of(tv) is not None or self.axes[-1].var in variables(self.space.element(tv))

    def take(self, tv: TensorView) -> bool:
        """Has the sweep compute a sink, a tile tensor or work on sinks, if its kernel can."""
        space, place = self.space, self.space.places[tv]
        is_product = tv in space.sinks and space.feature_of(tv) is not None
        if is_product and self.axes[-2].var in variables(factor_element(tv, 1 - place.slot, place.index)):
            return False
        value = self._sink(tv) if tv in space.sinks else self.at(tv, space.element(tv))
        members = backward_slice([value, *self._values])
        olds = {new: old for old, new in self._inputs.items()}
        leaves = [olds[x] for x in members if x in olds]
        if not self._fits(members) or self._sweeps.would_wait(leaves, self):
            return False
        rest = (
            [axis for axis in space.reduced(tv) or () if axis not in self.streamed]
            if tv in space.sinks
            else []
        )
        if tv in space.sinks and not rest:
            self.built[tv, space.element(tv)] = value
            self._sinks.add(tv)
        self._values.append(value)
        self.exits[tv], self.leaves, self._sweeps.of[tv] = self._exit(tv, value, rest), leaves, self
        return True

    def _sink(self, tv: TensorView) -> TensorView:
        place = self.space.places[tv]
        total = self.sink(tv, place.index, place.slot)
        for index in self.space.extra_columns(tv):
            assert isinstance(tv.definition, Reduction)
            total = self.fold(tv.definition.function, [total, self.at(tv.operands[0], index)], tv.dtype)
        return total

    def _fits(self, members: Sequence[TensorView]) -> bool:
        scores = sum(isinstance(tv.definition, Scores) for tv in members)
        totals = [tv for tv in members if tv.reduction_axes and not isinstance(tv.definition, Scores)]
        sums = [tv for tv in totals if isinstance(tv.definition, WeightedSum)]
        least = 1 if self.axes[-1] in self.streamed else 2  # a matmul's kernel stores the work on one product
        if least > 1 and self.axes[-2].is_broadcast:  # one row of scores is small
            return False
        if not least <= scores <= MAX_SCORES or len(totals) > MAX_TOTALS or len(sums) > MAX_SCORES:
            return False
        if len(sums) > 1 and not all(tv.extents[-1] in self._sweeps.decision.narrow for tv in sums):
            return False
        is_online = len(self.streamed) == 1 and self.axes[-1] in self.streamed
        waits = (tv for tv in totals if tv.operands[0] in waiting(tv))
        return all(is_online and exponential_form(tv) is not None for tv in waits)

    def _exit(self, tv: TensorView, value: TensorView, rest: Sequence[IterDomain]) -> TensorView:
        """The value on the old tensor's axes, once it is reduced over the `rest` too."""
        if (key := ("exit", value, tv.dtype)) not in self.known:
            self.known[key] = self.like(tv).apply("convert", value, to=tv.dtype)
        value = self.known[key]
        if rest:
            assert isinstance(tv.definition, Reduction)
            value = self.view(value, value.extents, lambda *index: index, node=Exit)
            reduced = [d for d, axis in enumerate(self.axes) if axis in rest]
            value = self.reduce_keeping_axes(tv.definition.function, value, reduced, tv.dtype)
        axes = (*self.axes[:-1], self.space.feature_of(tv) or self.axes[-1])

        def index(*element: Expr) -> list[Expr]:
            position = self.space.position(tv, element)
            return [position.get(axis.var, ZERO) for axis in axes]

        return self.like(tv).view(value, tv.extents, index, node=View if rest else Exit)

    def copy_into(self, new: Rewriter, live: Container[TensorView]) -> None:
        copies = Rewriter(self.fusion, into=new.fusion)
        copies.known = {self._inputs[leaf]: new[leaf] for leaf in self.leaves}
        new.known.update({tv: copies[value] for tv, value in self.exits.items() if tv in live})


def _row(space: ScoreSpace, column: IterDomain, streamed: Sequence[IterDomain]) -> IterDomain:
    """The other side of the scores. If they have one row, it is the last axis that shares the columns."""
    slot = space.sides.index(column)
    used = variables(factor_element(space.scores, slot, space.places[space.scores].index))
    shared = [axis for axis in space.digits if axis.var not in used and axis not in (column, *streamed)]
    return space.sides[1 - slot] or next(reversed(shared), None) or IterDomain(1)


def _is_of_positions(tv: TensorView) -> bool:
    """Whether the tensor is made of integers that depend on no data."""
    if tv.dtype.kind not in (Kind.Bool, Kind.Integer):
        return False

    def is_data(x: TensorView) -> bool:
        return not isinstance(x.definition, Pointwise | View | Iota | Constant)

    return not any(map(is_data, backward_slice([tv], is_data)))
