"""Forms chains: kernels that consume a product tile by tile, so that it never reaches memory.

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

import itertools
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from tilefuse.fusion.dtypes import Kind
from tilefuse.fusion.errors import ScheduleError
from tilefuse.fusion.index.expr import ZERO, Expr, Var
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import (
    Constant,
    Element,
    Exit,
    Iota,
    MmaOp,
    Pointwise,
    Reduction,
    Scores,
    View,
    WeightedSum,
    function_of,
)
from tilefuse.fusion.ir.rewrite import Rewriter
from tilefuse.fusion.ir.scalars import COMPARISONS, CONVERSIONS, EXPONENTIALS
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ir.traverse import backward_slice, beneath, forward_slice, is_view
from tilefuse.fusion.schedule.domain import IterDomain
from tilefuse.scheduler.analysis.access import evaluate, is_transparent, volume
from tilefuse.scheduler.analysis.chains import chain_members
from tilefuse.scheduler.analysis.layouts import layout_beneath
from tilefuse.scheduler.analysis.online_reductions import exponential_form, waiting
from tilefuse.scheduler.analysis.score_space import (
    MAX_FEATURES,
    MAX_TENSORS,
    ScoreSpace,
    depth_of,
    factor_element,
    variables,
)
from tilefuse.scheduler.chain.cost import chaining_pays, is_worth_a_chain
from tilefuse.scheduler.passes.frame import Frame
from tilefuse.scheduler.passes.sized import Sized
from tilefuse.scheduler.plan import Options

MAX_SCORES = 2  # products that one sweep recomputes
MAX_TOTALS = 8
MAX_REBUILT = 200  # outside tensors that a sweep takes apart in search of masks


@dataclass(frozen=True)
class _Decision:
    chained: tuple[TensorView, ...]  # the products that start a chain
    short: frozenset[Expr]  # the sizes that fit a row of features
    narrow: frozenset[Expr]  # those of which a thread can accumulate two rows


def form_chains(fusion: Fusion, options: Options) -> Fusion | Sized[_Decision]:
    finder = ChainFinder(fusion, options)
    return Sized(finder.decide, finder.apply) if finder.products and options.forms_chains else fusion


def as_chain(fusion: Fusion) -> Fusion:
    """Returns a fusion that is one chain in its canonical form, for a schedule by hand."""
    finder = ChainFinder(fusion, Options(fuse="always"))
    formed = finder.apply(finder.decide(fusion.sizes.hints))
    scores, new = [tv for tv in formed.mmas if isinstance(tv.definition, Scores)], Rewriter(formed)
    members = set(chain_members(scores[0]) if scores else ())
    for tv in formed.inputs:
        new.add_input(tv)
    for out in formed.outputs:
        assert out.memory is not None
        value = beneath(out.operands[0], lambda tv: is_view(tv) and tv not in members)
        is_inside = value in members and all(tv in members for tv in formed.tensors if tv.reduction_axes)
        if not is_inside or (memory := layout_beneath(out.operands[0], out.memory, value)) is None:
            raise ScheduleError(
                f"{out.name} is not a result of one chain: a product over at most {MAX_FEATURES} terms, "
                "pointwise work, and reductions or products along one of its axes. Schedule it automatically."
            )
        new.fusion.add_output(new[value], memory, out.name)
    return new.fusion


class ChainFinder:
    def __init__(self, fusion: Fusion, options: Options) -> None:
        self._fusion, self._options = fusion, options
        self.products = {tv: depth.extent for tv in fusion.mmas if (depth := depth_of(tv)) is not None}
        self.space = cache(ScoreSpace)
        self.is_followed = cache(_is_followed)

    def decide(self, sizes: Mapping[Var, int]) -> _Decision:
        """Chains the scores that are exponentiated, and any others where the cost model finds that faster."""
        short = {e for e in self.products.values() if evaluate(e, sizes) <= MAX_FEATURES}
        softmaxes, others, claimed = [], [], set[TensorView]()
        for tv in (tv for tv, depth in self.products.items() if depth in short):
            if tv in claimed or not self._may_pay(tv, sizes):
                continue
            space = self.space(tv)
            features = {
                sink: axis.extent for sink in space.sinks if (axis := space.feature_of(sink)) is not None
            }
            sums = {
                sink: e
                for sink, e in features.items()
                if evaluate(e, sizes) <= MAX_FEATURES and _streamed(space, sink)
            }
            short.update(sums.values())
            if space.applies(EXPONENTIALS) and (sums or _meets_scores(tv, space.places)):
                softmaxes.append(tv)
                claimed.update(space.sinks)
            elif (
                sums
                and len(sums) == len(space.sinks)
                and not space.escapes()
                and self._pays(space, sums, sizes)
            ):
                others.append(tv)
        for tv in others:
            if tv not in claimed and {*claimed, *softmaxes}.isdisjoint(self.space(tv).sinks):
                claimed.update(self.space(tv).sinks)
                softmaxes.append(tv)
        short = short if softmaxes else set()
        narrow = frozenset(e for e in short if 2 * evaluate(e, sizes) <= MAX_FEATURES)
        return _Decision(tuple(softmaxes), frozenset(short), narrow)

    def _may_pay(self, scores: TensorView, sizes: Mapping[Var, int]) -> bool:
        """A quick test that spares most products the search for their places."""
        has_product, has_exponential = self.is_followed(scores)
        is_large = is_worth_a_chain(self._fusion.gpu, evaluate(volume(scores.axes), sizes))
        return has_product and (has_exponential or is_large or self._options.fuse == "always")

    def _pays(self, space: ScoreSpace, sums: Mapping[TensorView, Expr], sizes: Mapping[Var, int]) -> bool:
        features = [evaluate(e, sizes) for e in (self.products[space.scores], *sums.values())]
        length = evaluate(volume(next(iter(sums)).reduction_axes), sizes)
        rows = evaluate(volume(space.scores.axes), sizes) // length
        is_narrow = all(x.dtype.bits == 16 for mma in (space.scores, *sums) for x in mma.operands)
        return self._options.fuse == "always" or (
            is_narrow and chaining_pays(self._fusion.gpu, rows, length, features)
        )

    def apply(self, decision: _Decision) -> Fusion:
        fusion, sweeps = self._fusion, _Sweeps(decision)
        for scores in decision.chained:
            sweeps.form(self.space(scores))
        if not sweeps.of:
            return fusion
        new, live = Rewriter(fusion), set(backward_slice(fusion.outputs, sources=sweeps.sources))
        for tv in fusion.inputs:
            new.add_input(tv)
        for tv in backward_slice(filter(live.__contains__, fusion.tensors), sources=sweeps.sources):
            if tv in sweeps.of and tv not in new.known:
                sweeps.of[tv].copy_into(new, live)
            elif tv.memory is None and tv not in new.known:
                new.known[tv] = new.copy(tv)
        new.add_outputs(fusion.outputs)
        new.fusion.prune()
        return new.fusion


def _is_followed(scores: TensorView) -> tuple[bool, bool]:
    """Whether a product, and whether an exponential, comes soon after these scores."""
    count = itertools.count()
    found = forward_slice([scores], lambda tv: bool(tv.reduction_axes) or next(count) > MAX_TENSORS)
    has_product = any(isinstance(tv.definition, MmaOp) for tv in found) or _meets_scores(scores, found)
    return has_product, any(function_of(tv) in EXPONENTIALS for tv in found)


def _meets_scores(scores: TensorView, followers: Collection[TensorView]) -> bool:
    """Whether exponentials of the scores multiply a second product, as in the gradient of a bias alone."""
    exponentials = [tv for tv in followers if function_of(tv) in EXPONENTIALS]
    weighted = (
        tv
        for tv in forward_slice(exponentials, lambda tv: bool(tv.reduction_axes))
        if function_of(tv) == "mul"
    )
    others = (beneath(x, _shifts_or_moves) for tv in weighted for x in tv.operands)
    return any(other is not scores and depth_of(other) is not None for other in others)


def _shifts_or_moves(tv: TensorView) -> bool:
    return is_view(tv) or function_of(tv) in ("sub", *CONVERSIONS)


def _streamed(space: ScoreSpace, sink: TensorView) -> tuple[IterDomain, ...]:
    """The axes that a sweep streams for this sink, the columns last. There are none if no sweep can take it."""
    reduced = space.reduced(sink) or []
    sides = [axis for axis in space.sides if axis is not None and axis in reduced]
    if space.feature_of(sink) is not None:
        return (*(axis for axis in reduced if axis not in sides), *sides) if len(sides) == 1 else ()
    if not sides:
        return tuple(reduced)
    # A reduction over more than the columns joins a product's sweep if it can, and is finished afterwards.
    of_products = (_streamed(space, tv) for tv in space.sinks if space.feature_of(tv) is not None)
    return next((axes for axes in of_products if axes and set(axes) <= set(reduced)), (sides[-1],))


class _Sweeps:
    """All sweeps of a fusion, and the tensors that they replace."""

    def __init__(self, decision: _Decision) -> None:
        self.decision = decision
        self.of: dict[TensorView, _Sweep] = {}

    def sources(self, tv: TensorView) -> Sequence[TensorView]:
        return self.of[tv].leaves if tv in self.of else tv.operands

    def form(self, space: ScoreSpace) -> None:
        own: list[_Sweep] = []
        for sink in space.sinks:
            streamed, feature = _streamed(space, sink), space.feature_of(sink)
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

    def __init__(self, sweeps: _Sweeps, space: ScoreSpace, streamed: tuple[IterDomain, ...]) -> None:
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
        self._sweeps, self.space = sweeps, space
        self._inputs: dict[TensorView, TensorView] = {}
        self._sinks: set[TensorView] = set()  # that later work can read
        self._values: list[TensorView] = []
        self._rebuilt = 0
        self._keeps_casts = space.applies(COMPARISONS)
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
        if is_recast and operands[0] in self.weights and not self._keeps_casts:
            return operands[0]
        return super().pointwise(tv, function, operands)

    def follows(self, tv: TensorView) -> bool:
        """Whether the tensor is pointwise work on this sweep's results that is best done before they are stored."""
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
    """The other side of the scores or, if they have one row, the last axis on which the columns' factor does not depend."""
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
