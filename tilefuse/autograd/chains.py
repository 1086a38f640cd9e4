"""What a gradient needs to know of attention, so that no pass stores or saves its scores."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from typing import TypeAlias

from tilefuse.fusion.dtypes import Kind
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import ONE, ZERO, Expr, Var
from tilefuse.fusion.ir.builder import Builder, logical_shape
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import (
    Element,
    IndexMap,
    MmaOp,
    Reduction,
    broadcast_index,
    function_of,
    number_of,
)
from tilefuse.fusion.ir.rewrite import Rewriter
from tilefuse.fusion.ir.scalars import CONVERSIONS, EXPONENTIALS
from tilefuse.fusion.ir.tensor import Strided, TensorView
from tilefuse.fusion.ir.traverse import forward_slice, is_padded, is_plain_view, is_view, resolve
from tilefuse.scheduler.analysis.score_space import MAX_FEATURES, ScoreSpace, depth_of, variables
from tilefuse.scheduler.passes.chains import ChainFinder
from tilefuse.scheduler.plan import Options

Factor: TypeAlias = "tuple[TensorView, Element, int]"  # an element, to the power of 1 or -1
# How a tensor changes as a row's shift grows by s: it gains a * s, or is multiplied by exp(k * s).
Change: TypeAlias = tuple[float, float]  # (a, k)
_UNCHANGED = 0.0, 0.0


class Softmaxes:
    """The scores of a trace that kernels will exponentiate and multiply, tile by tile.

    It reads a copy of the graph in which equal sizes have one name, and guards the trace on what it finds.
    """

    def __init__(self, fusion: Fusion, roots: Collection[TensorView], options: Options) -> None:
        sizes = fusion.sizes
        names = {var: sizes.resolve(var) for var in sizes.hints}
        for var in sizes.derived:
            if isinstance(own := names[var], Var) and isinstance(whole := sizes.expand(var), Var):
                names = {old: algebra.substitute(name, {own: whole}) for old, name in names.items()}
        self._fusion, self._names = fusion, names
        self.spaces: list[ScoreSpace] = []
        if (
            not options.forms_chains
            or not any(function_of(tv) in EXPONENTIALS for tv in fusion.tensors)
            or not fusion.mmas
        ):
            return
        copy = Rewriter(fusion, names)
        for tv in fusion.inputs:
            copy.add_input(tv)
        for tv in roots:
            copy.fusion.add_output(copy[tv], Strided.dense(copy[tv].extents))
        self._original = {new: old for old, new in copy.known.items()}
        finder = ChainFinder(copy.fusion, options)
        for scores in (tv for tv in finder.products if all(finder.is_followed(tv))):
            space = finder.space(scores)
            for extent in (finder.products[scores], *space.features):
                sizes.decide(algebra.at_most(extent, MAX_FEATURES))
        spaces = map(finder.space, finder.decide(sizes.hints).chained)
        self.spaces = [space for space in spaces if space.applies(EXPONENTIALS)]

    @property
    def tiles(self) -> set[TensorView]:
        """The scores, and all of their size that follows from them."""
        return {self._original[tv] for space in self.spaces for tv in space.places if space.is_tile(tv)}

    @property
    def idle_shifts(self) -> set[TensorView]:
        """The statistics that only keep the scores in range, and so have no gradient."""
        found = set()
        for space in self.spaces:
            subtracted = (
                tv.operands[1] for tv in space.places if space.is_tile(tv) and function_of(tv) == "sub"
            )
            shifts = (tv for tv in subtracted if tv in space.places and not space.is_tile(tv))
            found |= {self._original[shift] for shift in shifts if _cancels(shift, space)}
        return found

    def reassociate(self) -> None:
        """Turns each `sum(P * (dO @ V.mT))` along the keys into `sum(dO * (P @ V))` along the features.

        Both are the same double sum. The second reads the forward pass's result, and needs no scores.
        """
        for space in self.spaces:
            products = [tv for tv in space.sinks if space.feature_of(tv) is not None]
            for total, product in itertools.product(filter(_is_sum, space.sinks), products):
                old = self._original[total]
                is_alike = space.reduced(total) == space.reduced(product) and not space.extra_columns(total)
                if (
                    is_alike
                    and old.consumers
                    and (new := self._by_features(space, total, product)) is not None
                ):
                    self._fusion.redirect(old, new, old.consumers)

    def merge_sums(self) -> None:
        """Joins a sum of tiles over the batch with a later sum of its result, as in the gradient of a slope.

        The first alone would be as large as the scores of one batch entry.
        """
        for space in self.spaces:
            for first in filter(_is_sum, space.sinks):
                reduced = space.reduced(first)
                if reduced is not None and set(reduced).isdisjoint(space.sides):
                    self._merge(space, first)

    def _merge(self, space: ScoreSpace, first: TensorView) -> None:
        tv, weights = first, []
        while len(tv.consumers) == 1 and not _is_sum(reader := tv.consumers[0]):
            if reader not in space.places or not (
                is_view(reader) or function_of(reader) in ("mul", *CONVERSIONS)
            ):
                return
            weights += [
                (x, broadcast_index(x, space.element(reader))) for x in reader.operands if x is not tv
            ]
            if function_of(reader) == "mul" and set(reader.operands) == {tv}:
                return
            tv = reader
        if len(tv.consumers) != 1:
            return
        (last,) = tv.consumers
        index, element = space.places[first].index, broadcast_index(tv, space.element(tv))
        kept = variables(i for i, axis in zip(element, last.logical, strict=True) if not axis.is_reduction)
        if tv.extents != tuple(logical_shape(last)) or any(i.args for i in (*index, *element)):
            return
        new, shape = Builder(self._fusion).like(self._original[last]), logical_shape(first)
        term = self._original[first.operands[0]]
        for weight, at in weights:
            read = IndexMap(tuple(i if isinstance(i, Var) else Var("unit") for i in index), at)
            term = new.apply(
                "mul", term, new.view(self._original[weight], shape, lambda *i, read=read: read(i))
            )
        summed = [d for d, i in enumerate(index) if i not in kept]
        total, own = (
            new.reduce_keeping_axes("add", term, summed, last.dtype),
            [i for i in element if i in kept],
        )

        def position(*at: Expr) -> list[Expr]:
            known = dict(
                zip(
                    own,
                    (i for i, axis in zip(at, last.axes, strict=True) if not axis.is_broadcast),
                    strict=True,
                )
            )
            return [known.get(i, ZERO) for i in index]

        old = self._original[last]
        self._fusion.redirect(old, new.view(total, last.extents, position), old.consumers)

    def _by_features(self, space: ScoreSpace, total: TensorView, product: TensorView) -> TensorView | None:
        place, feature = space.places[product], space.feature_of(product)
        weights, values = (_beneath(product, slot, place.index) for slot in (place.slot, 1 - place.slot))
        streamed = {axis.var for axis in space.reduced(total) or ()}
        sign, factors = _factors(*_beneath(total, 0, space.places[total].index), weights[0])
        varying = [
            factor for factor in factors if streamed & variables(factor[1]) and factor != (*weights, 1)
        ]
        if feature is None or factors.count((*weights, 1)) != 1 or len(varying) != 1 or not streamed:
            return None
        ((gradient, element, power),) = varying
        if power != 1 or (depth := depth_of(gradient)) is None or depth.extent != feature.extent:
            return None
        kept = iter(element)
        index = [
            feature.var if a is depth else ZERO if a.is_reduction else next(kept) for a in gradient.logical
        ]
        slot = next((n for n in (0, 1) if _beneath(gradient, 1 - n, index) == values), None)
        if slot is None or streamed & variables(_beneath(gradient, slot, index)[1]):
            return None
        result = product
        while len(readers := result.consumers) == 1 and readers[0] in space.places:
            if not is_view(readers[0]) and function_of(readers[0]) not in CONVERSIONS:
                break
            (result,) = readers  # in the form that is stored anyway

        new, shape = Builder(self._fusion), [*total.extents, feature.extent]

        def read(tv: TensorView, at: Element) -> TensorView:
            def index(*position: Expr) -> list[Expr]:
                digits = space.position(total, position[:-1]) | {feature.var: position[-1]}
                return [algebra.substitute(i, digits) for i in at]

            own = shape if feature.var in variables(at) else [*total.extents, ONE]
            return new.apply("convert", new.view(self._original[tv], own, index), to=total.dtype)

        new.like(self._original[total], "delta")
        cotangent = gradient.operands[slot]
        terms = new.apply(
            "mul", read(cotangent, broadcast_index(cotangent, index)), read(result, space.element(result))
        )
        value = new.reduce_keeping_axes("add", terms, [len(total.axes)], total.dtype)
        for tv, at, power in (factor for factor in factors if not streamed & variables(factor[1])):
            value = new.apply("mul" if power > 0 else "div", value, read(tv, at))
        value = new.apply("neg", value) if sign < 0 else value
        return new.view(value, total.extents, lambda *position: (*position, ZERO))


def _is_sum(tv: TensorView) -> bool:
    return isinstance(tv.definition, Reduction) and tv.definition.function == "add"


def _beneath(tv: TensorView, slot: int, index: Sequence[Expr]) -> tuple[TensorView, Element]:
    """The element that an operand holds, beneath any views and conversions between floats."""
    tv, element = tv.operands[slot], broadcast_index(tv.operands[slot], index)
    found = resolve(tv, element, is_padded)
    is_converted = function_of(found.base) in CONVERSIONS and found.base.operands[0].dtype.kind is Kind.Float
    return _beneath(found.base, 0, found.index) if is_converted else (found.base, found.index)


def _factors(tv: TensorView, element: Element, whole: TensorView) -> tuple[int, list[Factor]]:
    """An element as a sign and a product, in which `whole` is not taken apart."""
    function = function_of(tv)
    if tv is whole or function not in ("mul", "div", "neg"):
        return 1, [(tv, element, 1)]
    sign, factors = -1 if function == "neg" else 1, list[Factor]()
    for slot in range(len(tv.operands)):
        own, found = _factors(*_beneath(tv, slot, element), whole)
        sign *= own
        factors += [(x, at, -power if function == "div" and slot else power) for x, at, power in found]
    return sign, factors


def _cancels(shift: TensorView, space: ScoreSpace) -> bool:
    """Whether no result changes if a number is added to the shift, as with a softmax's maximum."""
    changes = {shift: (1.0, 0.0)}
    for tv in sorted(forward_slice([shift], lambda tv: tv not in space.places), key=lambda tv: tv.serial):
        operands = [changes.get(x, _UNCHANGED) for x in tv.operands]
        if any(change != _UNCHANGED for change in operands):
            is_in_row = tv in space.places and (not tv.reduction_axes or _is_along_row(tv, shift, space))
            if not is_in_row or (change := _change(tv, operands)) is None:
                return False
            changes[tv] = change
    return True


def _is_along_row(sink: TensorView, shift: TensorView, space: ScoreSpace) -> bool:
    reduced = space.reduced(sink)
    return reduced is not None and variables(space.element(shift)).isdisjoint(axis.var for axis in reduced)


def _change(tv: TensorView, operands: Sequence[Change]) -> Change | None:
    function, (gains, rates) = function_of(tv), zip(*operands, strict=True)
    if is_plain_view(tv) or function in CONVERSIONS:
        return operands[0]
    if isinstance(op := tv.definition, Reduction):
        return operands[0] if op.function == "maximum" or (op.function == "add" and not gains[0]) else None
    sign = -1 if function in ("sub", "div") else 1
    if function in ("add", "sub") and not any(rates):
        return gains[0] + sign * gains[1], 0
    if function in ("add", "sub") and not any(gains):
        return operands[0] if rates[0] == rates[1] else None
    if (function in ("mul", "div") or isinstance(op, MmaOp)) and not any(gains):
        return 0, rates[0] + sign * rates[1]
    if function == "mul" and isinstance(number := number_of(tv.operands[1]), float):
        return gains[0] * number, 0
    if function in ("exp", "exp2") and not rates[0]:
        return 0, gains[0] * (1 if function == "exp" else math.log(2))
    return (rates[0], 0) if function == "log" and not gains[0] else None
