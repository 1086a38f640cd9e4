"""Follows a product over a short K through pointwise work and views, to the reductions that consume it.

That product gives the scores. A tensor of their size is a tile tensor, since a kernel can compute it tile by
tile. A reduction or a product that consumes one is a sink.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

from tilefuse.fusion.dtypes import DataType, Kind
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import TRUE, ZERO, Expr, Var
from tilefuse.fusion.ir.builder import replaced
from tilefuse.fusion.ir.nodes import (
    Element,
    MmaOp,
    Pad,
    Pointwise,
    Reduction,
    Reshape,
    View,
    broadcast_index,
    function_of,
    is_assertion,
    operand_index,
)
from tilefuse.fusion.ir.scalars import COMPARISONS
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ir.traverse import forward_slice, own_element, resolve
from tilefuse.fusion.schedule.domain import IterDomain
from tilefuse.scheduler.analysis.access import as_digits, is_transparent, long_axes, volume
from tilefuse.scheduler.analysis.contraction import k_axes, own_axes

MAX_FEATURES = 256  # of a row of an operand or a result: the K of the scores, and the N of a second product
MAX_TENSORS = 256  # that are followed from one product
MAX_EXTRA_COLUMNS = 8  # that a concatenation may add to the scores, as an attention sink's logit does
CHAINED_TYPES = (DataType.Half, DataType.BFloat16, DataType.Float)


def depth_of(tv: TensorView) -> IterDomain | None:
    """The K axis of a product whose form and types suit a chain."""
    op, summed = tv.definition, long_axes(tv.reduction_axes)
    if not isinstance(op, MmaOp) or not op.is_plain or len(summed) != 1 or len(k_axes(tv)) != 1:
        return None
    is_typed = all(factor.dtype in CHAINED_TYPES for factor in op.factors)
    return summed[0] if is_typed and (own_axes(tv, 0) or own_axes(tv, 1)) else None


def variables(index: Iterable[Expr]) -> frozenset[Var]:
    return frozenset().union(*(i.vars for i in index))


def factor_element(product: TensorView, slot: int, index: Sequence[Expr]) -> Element:
    """The element, beneath its views, that a factor gives at a position in the product's logical domain."""
    factor = product.operands[slot]
    return resolve(factor, broadcast_index(factor, index)).index


@dataclass(frozen=True)
class Place:
    """Where a tensor is, at a position of the scores."""

    index: Element  # in its logical domain
    slot: int  # of the operand that it was reached from
    sinks: frozenset[TensorView] = frozenset()  # that it follows from, if it is no tile tensor


class ScoreSpace:
    """The tensors that follow from the scores in place. `digits` holds the scores' axes, split as needed.

    An axis is split where a factor takes it apart, as keys that a group of heads shares do with the heads.
    """

    def __init__(self, scores: TensorView) -> None:
        self.scores = scores
        self.sides = [scores.logical[own[-1]] if (own := own_axes(scores, slot)) else None for slot in (0, 1)]
        self.features: dict[Expr, IterDomain] = {}
        self._digits = as_digits(scores.axes, self._follow, [*filter(None, self.sides)])
        self.digits = long_axes(axis for own in self._digits for axis in own)

    def feature(self, extent: Expr) -> IterDomain:
        return self.features.setdefault(extent, IterDomain(extent, "feature"))

    def _follow(self, element: Element) -> list[Expr]:
        """Finds the places of all tensors, and returns the indices of the products' factors."""
        kept = iter(element)
        index = tuple(axis.index if axis.is_reduction else next(kept) for axis in self.scores.logical)
        self.places = {self.scores: Place(index, 0)}
        self.sinks: list[TensorView] = []
        waiting, seen = [(tv.serial, tv) for tv in self.scores.consumers], set(self.scores.consumers)
        heapq.heapify(waiting)
        while waiting and len(self.places) < MAX_TENSORS:
            tv = heapq.heappop(waiting)[1]
            if (place := self._place(tv)) is not None:
                self.places[tv] = place
                self.sinks += [tv] * bool(tv.reduction_axes)
                for consumer in set(tv.consumers) - seen:
                    seen.add(consumer)
                    heapq.heappush(waiting, (consumer.serial, consumer))
        others = ((tv, 1 - self.places[tv].slot) for tv in self.sinks if isinstance(tv.definition, MmaOp))
        factors = [(self.scores, 0), (self.scores, 1), *others]
        return [i for tv, slot in factors for i in factor_element(tv, slot, self.places[tv].index)]

    def element(self, tv: TensorView) -> Element:
        pairs = zip(self.places[tv].index, tv.logical, strict=True)
        return tuple(i for i, axis in pairs if not axis.is_reduction)

    def is_tile(self, tv: TensorView) -> bool:
        return tv in self.places and not self.places[tv].sinks

    def _place(self, tv: TensorView) -> Place | None:
        op, known = tv.definition, [n for n, x in enumerate(tv.operands) if x in self.places]
        known.sort(key=lambda n: not self.is_tile(tv.operands[n]))
        operand = tv.operands[known[0]]
        if isinstance(op, View):
            index = _inverse(tv, op, self.element(operand))
            return None if index is None else Place(index, 0, self.places[operand].sinks)
        if isinstance(op, Pointwise) and not is_assertion(tv):
            slot = next((n for n in known if tv.operands[n].extents == tv.extents), None)
            if slot is None or (self.is_tile(operand) and not self.is_tile(tv.operands[slot])):
                return None
            sinks = frozenset().union(*(self.places[tv.operands[n]].sinks for n in known))
            return Place(
                self.element(tv.operands[slot]), slot, frozenset() if self.is_tile(operand) else sinks
            )
        is_sink = type(op) is Reduction or (type(op) is MmaOp and op.is_plain)
        if not is_sink or not self.is_tile(operand) or tv.dtype.kind is Kind.Complex:
            return None
        pairs = list(zip(self.element(operand), operand.axes, tv.logical, strict=True))
        added = [axis for _, own, axis in pairs if own.is_broadcast and not axis.is_broadcast]
        if len(added) > 1 or any(axis.is_reduction for axis in added):
            return None
        if added and (not isinstance(op, MmaOp) or any(x.dtype not in CHAINED_TYPES for x in tv.operands)):
            return None
        index = tuple(self.feature(axis.extent).var if axis in added else i for i, _, axis in pairs)
        return Place(index, known[0], frozenset([tv]))

    def feature_of(self, tv: TensorView) -> IterDomain | None:
        """The axis that a second product adds, if the tensor has it."""
        used = variables(self.places[tv].index)
        return next((axis for axis in self.features.values() if axis.var in used), None)

    def covers(self, tv: TensorView) -> bool:
        """Whether each of the tensor's elements has a place, unlike those of padding."""
        used = variables(self.element(tv))
        return volume(tv.axes) == volume(
            axis for axis in (*self.digits, *self.features.values()) if axis.var in used
        )

    def reduced(self, sink: TensorView) -> list[IterDomain] | None:
        """The digits that a sink folds. None if it folds only a part of one."""
        index = self.places[sink].index
        folded = variables(i for i, axis in zip(index, sink.logical, strict=True) if axis.is_reduction)
        digits = [axis for axis in self.digits if axis.var in folded]
        is_whole = volume(digits) == volume(sink.reduction_axes) or self.extra_columns(sink)
        return (
            digits
            if is_whole and self.covers(sink) and folded.isdisjoint(variables(self.element(sink)))
            else None
        )

    def extra_columns(self, sink: TensorView) -> list[Element]:
        """The positions of the terms that a concatenation has put before or after a row of scores."""
        index, summed = self.places[sink].index, long_axes(sink.reduction_axes)
        if len(summed) != 1 or not isinstance(sink.definition, Reduction):
            return []
        d, sizes = sink.logical.index(summed[0]), sink.fusion.sizes
        column = next((axis for axis in self.digits if index[d].vars == {axis.var}), None)
        if column is None or (before := algebra.constant(index[d] - column.var)) is None:
            return []
        extra = algebra.constant(sizes.expand(summed[0].extent - column.extent))
        if extra is None or not before <= extra <= MAX_EXTRA_COLUMNS:
            return []
        columns = [*range(before), *(column.extent + n for n in range(before, extra))]
        return [tuple(replaced(index, d, n)) for n in columns]

    def position(self, tv: TensorView, element: Sequence[Expr]) -> dict[Var, Expr]:
        """The inverse of `element`: the value of each digit, and of the feature axis, at an element."""
        found: dict[Var, Expr] = {}
        while True:
            kept, place = iter(element), self.places[tv]
            index = [ZERO if axis.is_reduction else next(kept) for axis in tv.logical]
            if tv is self.scores:
                break
            if tv.reduction_axes and (feature := self.feature_of(tv)) is not None:
                found[feature.var] = index[place.index.index(feature.var)]
            assert tv.definition is not None
            element, tv = operand_index(tv.definition, place.slot, index) or (), tv.operands[place.slot]
        for own, i in zip(self._digits, element, strict=True):
            strides = algebra.row_major_strides(axis.extent for axis in own)
            found |= {axis.var: i // stride % axis.extent for axis, stride in zip(own, strides, strict=True)}
        return found

    def escapes(self) -> list[TensorView]:
        """The tile tensors that something reads whole: an output, or an op that is not in place."""
        tiles = filter(self.is_tile, self.places)
        return [tv for tv in tiles if any(reader not in self.places for reader in tv.consumers)]

    def shows_ties(self) -> bool:
        """Whether another kernel may test its own scores against their extreme, to the last bit."""
        escapes = set(self.escapes())
        for tv in self.sinks if escapes else ():
            if isinstance(tv.definition, Reduction) and tv.definition.function in ("maximum", "minimum"):
                later = forward_slice([tv], lambda x: x not in self.places or bool(x.reduction_axes))
                tests = [x for x in later if function_of(x) in COMPARISONS and self.is_tile(x)]
                is_tested = not escapes.isdisjoint([*tests, *forward_slice(tests)])
                is_read = not self.places.keys() >= set(forward_slice([tv], lambda x: not is_transparent(x)))
                if is_tested or (is_read and escapes.difference(later)):
                    return True
        return False

    def applies(self, functions: Container[str]) -> bool:
        """Whether a tile tensor is one of these functions."""
        tiles = (tv.definition for tv in self.places if self.is_tile(tv))
        return any(isinstance(op, Pointwise) and op.function in functions for op in tiles)


def _inverse(tv: TensorView, view: View, element: Element) -> Element | None:
    """The one position at which a permutation, a reshaping, a slice or a padding holds an element."""
    source = tv.operands[0]
    if isinstance(view, Reshape):
        index = _regrouped(element, source.extents, tv.extents)
    else:
        moved = list(zip(view.index(own_element(tv.axes)), element, strict=True))
        index = []
        for axis in tv.axes:
            found = [
                held - (read - axis.var)
                for read, held in moved
                if axis.var in read.vars - (read - axis.var).vars
            ]
            if not axis.is_broadcast and len(found) != 1:
                return None
            index.append(found[0] if found else ZERO)
    is_inside = isinstance(view, Reshape) or algebra.all_of(map(algebra.within, index, tv.extents)) == TRUE
    is_inside = is_inside or (isinstance(view, Pad) and _crops_nothing(tv, index, element))
    is_read = algebra.are_same(view.index(index), element) and view.valid_at(index) == TRUE
    return tuple(index) if is_inside and is_read else None


def _crops_nothing(padded: TensorView, index: Sequence[Expr], element: Element) -> bool:
    axes = zip(index, element, padded.extents, padded.operands[0].extents, strict=True)
    margins = (margin for new, old, whole, part in axes for margin in (new - old, whole - part - (new - old)))
    return all(padded.fusion.sizes.expand(margin).lo >= 0 for margin in margins)


def _regrouped(element: Element, old: Sequence[Expr], new: Sequence[Expr]) -> list[Expr]:
    """An element's position after a reshaping. Runs of axes with one volume are taken by themselves."""
    for a, b in itertools.product(range(1, len(old)), range(1, len(new))):
        if algebra.multiply(*old[:a]) == algebra.multiply(*new[:b]):
            return _regrouped(element[:a], old[:a], new[:b]) + _regrouped(element[a:], old[a:], new[b:])
    flat = algebra.dot(element, algebra.row_major_strides(old))
    return [
        flat // stride % extent for stride, extent in zip(algebra.row_major_strides(new), new, strict=True)
    ]
