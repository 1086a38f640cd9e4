"""Rebuilds the work around a chain's scores on one set of axes, the frame, with all views at its entries."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import partial, reduce
from typing import TypeAlias

from tilefuse.fusion.dtypes import DataType, Kind
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import ONE, TRUE, ZERO, Expr, Var
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import (
    Broadcast,
    Constant,
    Element,
    Entry,
    IndexMap,
    Iota,
    MmaOp,
    Number,
    Op,
    Pointwise,
    Reduction,
    Scores,
    View,
    WeightedSum,
    broadcast_index,
    function_of,
    is_assertion,
    number_of,
    spans,
)
from tilefuse.fusion.ir.scalars import COMPARISONS, CONVERSIONS, EXPONENTIALS, identity
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ir.traverse import backward_slice, beneath, is_view, own_element, resolve
from tilefuse.fusion.schedule.domain import IterDomain
from tilefuse.scheduler.analysis.online_reductions import scale_of
from tilefuse.scheduler.analysis.score_space import CHAINED_TYPES, depth_of, variables
from tilefuse.scheduler.passes.folding import Folder

_TOTALS = {"add": "sum", "maximum": "max", "minimum": "min", "mul": "product"}
_KEEP_FINITE = {"", "add", "sub", "mul", "neg", "where", "tanh", "sigmoid", *CONVERSIONS, *COMPARISONS}
SMALL_FACTOR = 1024
Finish: TypeAlias = Callable[[TensorView], TensorView]


class Frame(Folder):
    """Builds tensors [*batch, row, column], or [*batch, row, feature], for elements of an old graph.

    Subclasses say which old tensors are rebuilt, and where the others come from. Where `inside` is false, a
    position is padding: entries are zero there, and terms count for nothing.
    """

    def __init__(
        self,
        fusion: Fusion,
        axes: Sequence[IterDomain],
        streamed: Collection[IterDomain],
        inside: Expr = TRUE,
    ) -> None:
        super().__init__(fusion, axes)
        self.streamed, self._inside = streamed, inside
        self.scores: list[TensorView] = []
        self.built: dict[tuple[TensorView, Element], TensorView] = {}
        self.features: dict[Expr, IterDomain] = {}
        self._matrices: dict[Hashable, TensorView] = {}

    @abstractmethod
    def outer(self, tv: TensorView) -> TensorView:
        """What stands for an old tensor that is not rebuilt."""

    @abstractmethod
    def rebuilds(self, tv: TensorView, index: Element) -> bool: ...

    def feature(self, extent: Expr) -> IterDomain:
        return self.features.setdefault(extent, IterDomain(extent, "feature"))

    def at(self, tv: TensorView, index: Element) -> TensorView:
        """The frame's tensor that holds `tv[index]`."""
        if (tv, index) not in self.built:
            self.built[tv, index] = self._build(tv, index)
        return self.built[tv, index]

    def _build(self, tv: TensorView, index: Element) -> TensorView:
        op = tv.definition
        if isinstance(op, Constant):
            return self.like(tv).number(op.value, tv.dtype.compute)
        is_rebuilt = self.rebuilds(tv, index)
        if isinstance(op, Iota) and self._axes_of(index) == self.axes:
            return self.like(tv).position(op.value(index)[0], tv.dtype.compute)
        if isinstance(op, View) and op.valid_at(index) == 0:
            return self.like(tv).number(op.fill, tv.dtype.compute)
        if is_rebuilt and isinstance(op, MmaOp) and (scores := self._scores(tv, index)) is not None:
            return scores
        if is_rebuilt and isinstance(op, View) and op.valid_at(index) == TRUE:
            return self.at(op.operands[0], op.index(index))
        if is_rebuilt and isinstance(op, Pointwise) and not is_assertion(tv):
            return self.pointwise(
                tv, op.function, [self.at(x, broadcast_index(x, index)) for x in op.operands]
            )
        return self._entry(tv, index)

    def pointwise(self, tv: TensorView, function: str, operands: Sequence[TensorView]) -> TensorView:
        if function in EXPONENTIALS and self.is_tile(operands[0]):
            exponent, dtype = self._lowered_outside(operands[0]), tv.dtype.compute
            if dtype is DataType.Float and function == "exp":
                exponent = self.fold("mul", [exponent, self.number(math.log2(math.e), dtype)], dtype)
            function, operands = "exp2_term" if dtype is DataType.Float else function, [exponent]
        return self.like(tv).fold(function, operands, tv.dtype)

    # What comes from outside

    def _axes_of(self, index: Element) -> tuple[IterDomain, ...]:
        used = variables(index)
        return (*self.axes[:-1], next((a for a in self.features.values() if a.var in used), self.axes[-1]))

    def _entry(
        self,
        tv: TensorView,
        index: Element,
        axes: Sequence[IterDomain] = (),
        used: frozenset[Var] = frozenset(),
    ) -> TensorView:
        """A view that spans the axes on which the element depends, and those that are `used` in any case."""
        axes, found = axes or self._axes_of(index), resolve(tv, index)
        used |= variables([*found.index, found.valid])
        own = {axis.var for axis in axes}
        parts = algebra.conjuncts(self._inside)
        inside = algebra.all_of(part for part in parts if part.vars & own and part.vars & own <= used)
        # An earlier frame's entry is replaced. Beneath padding it stays, since TMA needs a strided view.
        for lower, element in found.path if found.valid == TRUE else ():
            if isinstance(op := lower.definition, Entry):
                tv, index = (op.operands[0], op.index(element)) if inside == TRUE else (lower, element)
        read = IndexMap(tuple(axis.var for axis in axes), (*index, inside))
        shape, source = [axis.extent if axis.var in used else ONE for axis in axes], self.outer(tv)
        self.like(tv, found.base.name)
        return self.view(source, shape, lambda *i: read(i)[:-1], lambda *i: read(i)[-1], node=Entry)

    def _matrix(
        self, factor: TensorView, index: Element, side: IterDomain, feature: IterDomain
    ) -> TensorView:
        """A factor as [*batch, side, feature]. Two products that read the same matrix share it."""
        found = resolve(factor, index)
        if (key := (found.base, found.index, found.valid, side)) not in self._matrices:
            axes, other = (*self.axes[:-2], side, feature), self.axes[-1 if side is self.axes[-2] else -2]
            index = tuple(algebra.substitute(i, {other.var: ZERO}) for i in index)
            self._matrices[key] = self._entry(factor, index, axes, frozenset([side.var, feature.var]))
        return self._matrices[key]

    def _placed(self, tv: TensorView, places: tuple[int, int]) -> TensorView:
        """The tensor with an axis more. `places` are those of its last two axes among the last three."""
        shape = [*tv.extents[:-2], ONE, ONE, ONE]
        shape[places[0] - 3], shape[places[1] - 3] = tv.extents[-2:]
        return self.like(tv).view(
            tv, shape, lambda *i: (*i[:-3], i[places[0] - 3], i[places[1] - 3]), node=Broadcast
        )

    def _scores(self, tv: TensorView, element: Element) -> TensorView | None:
        """The product as scores, if one factor belongs to the rows and the other to the columns."""
        depth, kept, (row, column) = depth_of(tv), iter(element), self.axes[-2:]
        assert depth is not None
        feature = self.feature(depth.extent)
        index = [feature.var if a is depth else ZERO if a.is_reduction else next(kept) for a in tv.logical]
        factors = _narrowest([(x, broadcast_index(x, index)) for x in tv.operands])
        used = [variables(resolve(*factor).index) for factor in factors]
        if column.var in used[0]:
            factors, used = factors[::-1], used[::-1]
        steps = {axis.var for axis in self.streamed} if column in self.streamed else {column.var}
        if used[0] & steps or row.var in used[1] or column.var not in used[1]:
            return None
        a, b = (
            self._matrix(*factor, side, feature) for factor, side in zip(factors, (row, column), strict=True)
        )
        op, shape = Scores((self._placed(a, (0, 2)), self._placed(b, (1, 2)))), [*self.shape, depth.extent]
        self.scores.append(self.like(tv, "scores").add(op, shape, tv.dtype, [len(self.axes)]))
        self.tiles.add(self.scores[-1])
        return self.scores[-1]

    # Padding

    def _masked(self, term: TensorView, fill: Number) -> TensorView:
        columns = [part for part in algebra.conjuncts(self._inside) if self.axes[-1].var in part.vars]
        inside = self.like(term, "inside").position(algebra.all_of(columns), DataType.Bool)
        return self.like(term).fold(
            "where", [inside, term, self.number(fill, term.dtype.compute)], term.dtype
        )

    def _lowered_outside(self, exponent: TensorView) -> TensorView:
        """The exponent, with minus infinity in the padding. A maximum of the same value shares that mask."""
        core, finish = self._monotone(exponent)
        return finish(self._masked(core, -math.inf))

    def _is_zero_outside(self, term: TensorView) -> bool:
        tiles = [x for x in term.operands if self.is_tile(x)]
        match term.definition:
            case Pointwise("mul" | "cast") if len(tiles) == 1:
                others = (x for x in term.operands if x is not tiles[0])
                return self._is_zero_outside(tiles[0]) and all(map(_is_finite_outside, others))
            case Pointwise(function):
                return function in EXPONENTIALS
        return False

    # Sinks

    def sink(self, tv: TensorView, index: Element, slot: int = 0) -> TensorView:
        """A reduction or a product, at a position in its logical domain, over the streamed axes.

        They stay, with size 1. `slot` is that of a product's factor that follows from the scores.
        """
        elements = [broadcast_index(x, index) for x in tv.operands]
        term, feature = self.at(tv.operands[slot], elements[slot]), self._axes_of(index)[-1]
        if isinstance(tv.definition, Reduction):
            return self.like(tv).reduce(tv.definition.function, term, tv.dtype)
        if feature is self.axes[-1]:
            pairs = zip(tv.operands, elements, strict=True)
            factors = [self.fold("cast", [self.at(x, element)], x.dtype) for x, element in pairs]
            return self.like(tv).reduce("add", self.fold("mul", factors, tv.dtype), tv.dtype)
        dtype = tv.operands[slot].dtype
        core, finish = self._linear(
            beneath(term, lambda x: function_of(x) == "cast" and x.dtype is dtype), dtype
        )
        core = core if self._is_zero_outside(core) else self._masked(core, 0)
        weights = self.like(core, "weights").apply("convert", core, to=dtype)
        values = self._matrix(tv.operands[1 - slot], elements[1 - slot], self.axes[-1], feature)
        op = WeightedSum((self._placed(weights, (0, 2)), self._placed(values, (2, 1))))
        axes = (*self.axes[:-1], feature, self.axes[-1])
        return finish(self.like(tv, "weighted_sum")._total(op, axes, tv.dtype))

    def reduce(self, function: str, term: TensorView, dtype: DataType) -> TensorView:
        """Folds a tile tensor over the streamed axes. What all terms share is applied afterwards."""
        location = self._location
        factor = {"add": self._linear, "maximum": self._monotone}.get(function)
        core, finish = factor(term) if factor and dtype.kind is Kind.Float else (term, _as_it_is)
        if function != "add" or not self._is_zero_outside(core):
            core = self._masked(core, identity(function, dtype))
        if (key := (f"reduce_{function}", (core,), dtype)) not in self.known:
            self._name, self._location = f"row_{_TOTALS.get(function, function)}", location
            self.known[key] = self._total(Reduction(function, (core,)), self.axes, dtype)
        return finish(self.known[key])

    def _total(self, op: Op, axes: Sequence[IterDomain], dtype: DataType) -> TensorView:
        reduced = [d for d, axis in enumerate(axes) if axis in self.streamed]
        total = self.add(op, [axis.extent for axis in axes], dtype, reduced)
        kept = total.logical[: len(self.axes)]
        shape = [ONE if axis.is_reduction else axis.extent for axis in kept]
        result = self.view_over(total, kept, own_element(total.axes), shape)
        self.waits.add(result)
        return result

    def _is_same_for_all(self, tv: TensorView) -> bool:
        return not any(spans(tv, d) for d, axis in enumerate(self.axes) if axis in self.streamed)

    def _linear(self, term: TensorView, held_as: DataType = DataType.Float) -> tuple[TensorView, Finish]:
        """The term without the factors that must, or may safely, multiply its sum instead.

        Those are the ones that wait for a reduction, as a softmax's divisor does, and the scales of weights.
        Without them a term could leave a float16's range, unless an online reduction keeps it there.
        """
        function, operands = function_of(term), term.operands
        is_selected = function == "where" and 0 in map(number_of, operands[1:])
        is_rounded = (
            function == "cast" and term.dtype.bits == 16 and operands[0].dtype.compute is DataType.Float
        )
        if not self.is_tile(term) or not (function in ("mul", "neg") or is_selected or is_rounded):
            return term, _as_it_is
        held_as = term.dtype if term.dtype is DataType.Half else held_as
        slot = max(n for n, x in enumerate(operands) if self.is_tile(x))
        others = operands[: 1 if is_selected else 0] or [x for n, x in enumerate(operands) if n != slot]
        waits = any(self._is_same_for_all(x) and x in self.waits for x in others)
        is_in_range = (
            held_as is not DataType.Half or is_selected or operands[slot] in self.waits & self.weights
        )
        if (waits and is_in_range) or (scale_of(term) is not None and term in self.weights):
            core, finish = self._linear(operands[slot], held_as)
            return core, partial(self._outside, term, slot, finish)
        if held_as is DataType.Half and function == "mul" and not all(map(_is_small, others)):
            return term, _as_it_is  # a weight that its row's sum has not divided would overflow sooner
        parts = [
            (x, _as_it_is) if is_selected and not n else self._linear(x, held_as)
            for n, x in enumerate(operands)
        ]
        core = self.like(term).fold(function, [core for core, _ in parts], term.dtype, hoists=False)
        return core, lambda total: reduce(lambda value, part: part[1](value), parts, total)

    def _monotone(self, term: TensorView) -> tuple[TensorView, Finish]:
        """The term without the scales and shifts that keep the order of a row."""
        function = function_of(term)
        if scale_of(term) is None and not (
            function in ("add", "sub") and self._is_same_for_all(term.operands[1])
        ):
            return term, _as_it_is
        core, finish = self._monotone(term.operands[0])
        return core, partial(self._outside, term, 0, finish)

    def _outside(self, step: TensorView, slot: int, before: Finish, value: TensorView) -> TensorView:
        operands = [before(value) if n == slot else x for n, x in enumerate(step.operands)]
        return self.like(step).fold(function_of(step), operands, step.dtype)


def _as_it_is(tv: TensorView) -> TensorView:
    return tv


def _is_finite_outside(tv: TensorView) -> bool:
    """Whether a factor is finite in the padding, where entries are zero."""
    steps = backward_slice([tv], lambda x: not function_of(x) or not spans(x, -1))
    functions = {function_of(x) for x in steps if spans(x, -1)}
    return functions <= _KEEP_FINITE and all(math.isfinite(abs(number_of(x) or 0)) for x in steps)


def _is_small(tv: TensorView) -> bool:
    """Whether a factor is a small number or a choice of such, as a mask of dropout is."""
    sides = tv.operands[1:] if function_of(tv) == "where" else [tv]
    return all((number := number_of(x)) is not None and abs(number) <= SMALL_FACTOR for x in sides)


def _narrowest(factors: list[tuple[TensorView, Element]]) -> list[tuple[TensorView, Element]]:
    """The 16-bit floats behind two factors, if both only widen such. Their product is exactly the same."""
    found = [resolve(*factor) for factor in factors]
    narrow = [
        each.base.operands[0]
        for each in found
        if function_of(each.base) in CONVERSIONS and each.valid == TRUE
    ]
    if len(narrow) < 2 or narrow[0].dtype is not narrow[1].dtype or narrow[0].dtype not in CHAINED_TYPES[:2]:
        return factors
    is_exact = all(
        beneath(x, is_view).definition is None or function_of(beneath(x, is_view)) == "cast" for x in narrow
    )
    is_wide = all(each.base.dtype is DataType.Float for each in found)
    return (
        [(x, each.index) for x, each in zip(narrow, found, strict=True)] if is_exact and is_wide else factors
    )
