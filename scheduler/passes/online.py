"""Rewrites a sum that needs a statistic of its whole row as an online reduction, which takes one pass.

The row is taken in steps. Each step's terms use the statistic as it stands, and what was summed under an
older one is corrected. For `sum(exp(x - max) * w)` the correction is a factor, the sum's decay: that is
online softmax and, where the sum is a product, flash attention. For `sum((x - mean) ** 2)` it is one more
term, as in Welford's algorithm. A last correction leads from the running statistic to the one that was
written.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from tilefuse.fusion.dtypes import DataType
from tilefuse.fusion.errors import ScheduleError
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import ONE, ZERO, Expr
from tilefuse.fusion.ir.builder import Builder, logical_shape, reduced_places, replaced
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import Factored, MmaOp, Pivot, Reduction, SoFar, broadcast_index
from tilefuse.fusion.ir.rewrite import Rewriter
from tilefuse.fusion.ir.scalars import identity
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ir.traverse import backward_slice, own_element, resolve
from tilefuse.fusion.schedule.domain import IterDomain
from tilefuse.fusion.schedule.primitives import is_count
from tilefuse.scheduler.analysis.online_reductions import (
    Exponential,
    OnlineReduction,
    exponential_form,
    online_form,
)
from tilefuse.scheduler.analysis.score_space import variables

# The pivot stays put until a weight would pass 2^3, so that most steps rescale nothing. More would gain
# little, and cost precision: a 16-bit weight is exact only where the pivot is the row's maximum.
SLACK_BITS = 3


def make_online(fusion: Fusion, step: int) -> Fusion:
    """Returns the fusion with online reductions, whose steps take `step` terms each."""
    if not is_count(step):
        raise ScheduleError(f"make_online takes the terms in a step, an integer from 1, not {step!r}.")
    sums = {tv: form for tv in fusion.tensors if (form := exponential_form(tv)) is not None}
    variances = {tv: found for tv in fusion.tensors if (found := online_form(tv)) and found.kind == "square"}
    values = {(form.value, form.dim) for form in sums.values()}
    online = _Online(fusion, step)

    def rule(new: Rewriter, tv: TensorView) -> TensorView | None:
        places = reduced_places(tv)
        if tv in sums:
            return online.weighted_sum(tv, sums[tv])
        if tv in variances and len(places) == 1:
            return online.squares(tv, variances[tv], places[0])
        is_maximum = isinstance(tv.definition, Reduction) and tv.definition.function == "maximum"
        if is_maximum and (tv.operands[0], *places) in values:
            return online.over_steps(online.of_each_step("maximum", new[tv.operands[0]], places[0]), tv)
        return None

    return online.run(fusion, rule) if sums or variances else fusion


class _Online(Rewriter):
    def __init__(self, fusion: Fusion, step: int) -> None:
        super().__init__(fusion)
        self._step = step
        self.of_each_step, self._pivot = cache(self._of_each_step), cache(self._new_pivot)
        self._swapped: dict[TensorView, TensorView] = {}  # what follows from a weight, under the pivot
        self._corrections: dict[TensorView, TensorView] = {}

    def _of_each_step(self, function: str, x: TensorView, dim: int) -> TensorView:
        """A reduction of each step's own terms. Its axis `dim` counts the steps."""
        length, dtype = x.extents[dim], x.dtype.compute
        shape = [*replaced(x.extents, dim, algebra.ceildiv(length, self._step)), algebra.expr(self._step)]
        terms = self.like(x).view(
            x,
            shape,
            lambda *i: replaced(i[:-1], dim, i[dim] * self._step + i[-1]),
            lambda *i: algebra.less(i[dim] * self._step + i[-1], length),
            identity(function, dtype),
            Factored,
        )
        name = f"step_{'max' if function == 'maximum' else 'sum'}"
        return self.like(x, name).add(Reduction(function, (terms,)), shape, dtype, [len(x.axes)])

    def over_steps(self, parts: TensorView, like: TensorView, name: str | None = None) -> TensorView:
        assert isinstance(like.definition, Reduction)
        op = Reduction(like.definition.function, (parts,))
        return self.like(like, name).add(op, parts.extents, like.dtype, reduced_places(like))

    def _states(self, total: TensorView) -> list[TensorView]:
        """A reduction before each step, and after it."""
        names = {False: f"old_{total.name}", True: f"new_{total.name}"}
        shape = logical_shape(total)
        return [
            self.like(total, name).add(SoFar((total,), after), shape, total.dtype)
            for after, name in names.items()
        ]

    def _for_each_term(self, x: TensorView, dim: int, length: Expr) -> TensorView:
        return self.view(
            x, replaced(x.extents, dim, length), lambda *i: replaced(i, dim, i[dim] // self._step)
        )

    def _keeping_axes(self, total: TensorView) -> TensorView:
        shape = [ONE if axis.is_reduction else axis.extent for axis in total.logical]
        return self.view_over(total, total.logical, own_element(total.axes), shape)

    # Sums of exponentials

    def _new_pivot(self, old: TensorView, dim: int, rate: float) -> tuple[TensorView, TensorView, TensorView]:
        """The final pivot of a value, each term's weight under the running one, and each term's decay."""
        value = self[old]
        largest, length = self.of_each_step("maximum", value, dim), value.extents[dim]
        op = Pivot("maximum", (largest,), SLACK_BITS / rate)
        pivot = self.like(old, "pivot").add(op, largest.extents, largest.dtype, [dim])
        before, after = self._states(pivot)

        def exponential(x: TensorView, shift: TensorView, name: str) -> TensorView:
            exponent = self.like(old, "exponent").apply(
                "mul", self.like(old, "below").apply("sub", x, shift), rate
            )
            return self.like(old, name).apply(
                "exp2_term" if shift.dtype is DataType.Float else "exp2", exponent
            )

        weights = exponential(value, self.like(after)._for_each_term(after, dim, length), "exponentials")
        return (
            self._keeping_axes(pivot),
            weights,
            self._for_each_term(exponential(before, after, "decay"), dim, length),
        )

    def weighted_sum(self, total: TensorView, form: Exponential) -> TensorView:
        pivot, self._swapped[form.weight], decay = self._pivot(form.value, form.dim, form.rate)
        term, *others = total.operands
        for tv in backward_slice([term], lambda tv: tv is form.weight or bool(tv.reduction_axes)):
            if tv not in self._swapped and any(x in self._swapped for x in tv.operands):
                self._swapped[tv] = self.copy(
                    tv, [self._swapped[x] if x in self._swapped else self[x] for x in tv.operands]
                )

        def like_term(x: TensorView, index: Sequence[Expr], axes: Sequence[IterDomain]) -> TensorView:
            """A tensor with the weight's axes, as the sum reads the term at `index`."""
            element = broadcast_index(x, resolve(term, broadcast_index(term, index)).index)
            return self.view_over(
                x, axes, element, [a.extent if a.var in variables(element) else ONE for a in axes]
            )

        operands = [
            self._swapped[term],
            *(self[x] for x in others),
            like_term(decay, own_element(total.logical), total.logical),
        ]
        result = self.copy(total, operands)
        if isinstance(result.definition, MmaOp):
            self.fusion.define(result, replace(result.definition, has_decay=True))
        first = [ZERO if axis.is_reduction else axis.index for axis in total.logical]
        if form.weight not in self._corrections:
            self._corrections[form.weight] = form.weight_at(self, pivot)
            self._corrections[form.weight].name = "correction"
        correction = like_term(self._corrections[form.weight], first, total.axes)
        return self.like(total).apply("mul", result, correction)

    # Sums of squared deviations

    def squares(self, total: TensorView, form: OnlineReduction, dim: int) -> TensorView:
        """Chan's formula: moving the centre of n terms by d adds n * d * d, if it was their mean."""
        value, apply = self[form.value], self.like(total).apply
        length, sums = value.extents[dim], self.of_each_step("add", value, dim)
        counts = self.along(
            sums.extents, dim, lambda i: algebra.minimum(self._step, length - i * self._step), total.dtype
        )
        running, count = (
            self.over_steps(sums, total, "running_sum"),
            self.like(total, "count").add(Reduction("add", (counts,)), sums.extents, total.dtype, [dim]),
        )
        (old_sum, new_sum), (old_count, new_count) = self._states(running), self._states(count)

        def mean(of: TensorView, n: TensorView) -> TensorView:
            average = self.like(total, "mean").apply("div", of, apply("maximum", n, 1))
            return apply("where", apply("lt", apply("abs", average), math.inf), average, 0)  # not inf - inf

        centre = mean(new_sum, new_count)
        deviation = apply("sub", value, self._for_each_term(centre, dim, length))
        own = self.like(total).copy(total, [apply("mul", deviation, deviation)])
        moves = self.over_steps(
            moved_squares(self, old_count, mean(old_sum, old_count), centre), total, "moves"
        )
        kept = [self._keeping_axes(tv) for tv in (own, moves, running, count)]
        last = moved_squares(self, kept[3], mean(kept[2], kept[3]), self[form.shift])
        first = [ZERO if axis.is_reduction else axis.index for axis in total.logical]
        return self.view_over(
            apply("add", apply("add", kept[0], kept[1]), last), total.axes, first, total.extents
        )


def moved_squares(new: Builder, count: TensorView, mean: TensorView, centre: TensorView) -> TensorView:
    """What the squared deviations of `count` terms gain when they are taken from `centre`, and not their mean."""
    offset = new.apply("sub", mean, centre)
    return new.apply(
        "where", new.apply("gt", count, 0), new.apply("mul", count, new.apply("mul", offset, offset)), 0
    )
