"""Forms chains: kernels that consume a product tile by tile, so that it never reaches memory.

This pass decides which products start a chain. `sweeps.py` builds their canonical form.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping
from functools import cache

from tilefuse.fusion.errors import ScheduleError
from tilefuse.fusion.index.expr import UNBOUNDED, Expr, Var
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import (
    MmaOp,
    Scores,
    function_of,
)
from tilefuse.fusion.ir.rewrite import Rewriter
from tilefuse.fusion.ir.scalars import CONVERSIONS, EXPONENTIALS
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ir.traverse import backward_slice, beneath, forward_slice, is_view
from tilefuse.scheduler.analysis.access import evaluate, volume
from tilefuse.scheduler.analysis.chains import chain_members
from tilefuse.scheduler.analysis.layouts import layout_beneath
from tilefuse.scheduler.analysis.score_space import (
    MAX_FEATURES,
    MAX_TENSORS,
    ScoreSpace,
    depth_of,
)
from tilefuse.scheduler.chain.cost import chaining_pays, is_worth_a_chain
from tilefuse.scheduler.passes.sized import Sized
from tilefuse.scheduler.passes.sweeps import Decision, Sweeps, streamed_axes
from tilefuse.scheduler.plan import Options

SIZE_BOUNDS = (2**20, 2**28)  # few, since a size that passes one needs new kernels


def form_chains(fusion: Fusion, options: Options) -> Fusion | Sized[Decision]:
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

    def decide(self, sizes: Mapping[Var, int]) -> Decision:
        """Chains the scores that are exponentiated, and any others where the cost model finds that faster."""
        short = {e for e in self.products.values() if evaluate(e, sizes) <= MAX_FEATURES}
        softmaxes, others, claimed = [], [], set[TensorView]()
        for tv in (tv for tv, depth in self.products.items() if depth in short):
            if tv in claimed or not self._may_pay(tv, sizes):
                continue
            if (space := self.space(tv)).shows_ties():
                continue
            features = {
                sink: axis.extent for sink in space.sinks if (axis := space.feature_of(sink)) is not None
            }
            sums = {
                sink: e
                for sink, e in features.items()
                if evaluate(e, sizes) <= MAX_FEATURES and streamed_axes(space, sink)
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
        longest = max(
            (n for var, n in sizes.items() if softmaxes and var in self._fusion.sizes.hints), default=0
        )
        bound = next(bound for bound in (*SIZE_BOUNDS, UNBOUNDED) if longest <= bound)
        return Decision(tuple(softmaxes), frozenset(short), narrow, bound)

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

    def apply(self, decision: Decision) -> Fusion:
        fusion, sweeps = self._fusion, Sweeps(decision)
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
