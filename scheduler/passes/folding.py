"""Algebraic simplification of pointwise work on a chain's frame, as it is built."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence

from tilefuse.fusion.dtypes import DataType, Kind
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import ONE, UNBOUNDED, And, Expr, Max, Min, Or
from tilefuse.fusion.ir.builder import Builder
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import Constant, IndexMap, Iota, Number, function_of, number_of, spans
from tilefuse.fusion.ir.scalars import CONVERSIONS, EXPONENTIALS
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ir.traverse import beneath, own_element
from tilefuse.fusion.reference import fold_constants
from tilefuse.fusion.schedule.domain import IterDomain
from tilefuse.scheduler.analysis.online_reductions import scale_of

LARGEST_POSITION = 2**30  # a larger constant could overflow an index, and stays a number
_INDEX_TYPES = (DataType.Bool, DataType.Int32, DataType.Int)


class Folder(Builder):
    """Adds each distinct value once, in its compute type, and in the form that later steps look for.

    Integer work on positions becomes one index expression, a mask becomes a `where` on the scores, and a
    positive scale moves outside its mask.
    """

    def __init__(self, fusion: Fusion, axes: Sequence[IterDomain]) -> None:
        super().__init__(fusion)
        self.axes, self.shape = tuple(axes), [axis.extent for axis in axes]
        self.known: dict[Hashable, TensorView] = {}
        self.tiles: set[TensorView] = set()  # what follows from the scores, before any reduction
        self.weights: set[TensorView] = set()  # what follows from an exponential of those less a statistic
        self.waits: set[TensorView] = set()  # what follows from a reduction
        # Whether the scores only go into a softmax, where their last bit decides nothing.
        self.is_smooth = False
        self.largest_size = UNBOUNDED  # without a bound, any sum of positions might wrap

    def is_tile(self, tv: TensorView) -> bool:
        return tv in self.tiles

    def number(self, value: Number, dtype: DataType) -> TensorView:
        value = float(value) if dtype.kind is Kind.Float and not isinstance(value, complex) else value
        if (key := (repr(value), dtype)) not in self.known:
            self.known[key] = self.fusion.add(Constant(value), (), dtype)
        return self.known[key]

    def position(self, value: Expr, dtype: DataType) -> TensorView:
        if dtype is DataType.Bool and (value.lo < 0 or value.hi > 1):
            value = _negated(algebra.equal(value, 0))
        if (known := algebra.constant(value)) is not None:
            return self.number(fold_constants("cast", [known], dtype), dtype)
        if (value, dtype) not in self.known:
            shape = [axis.extent if axis.var in value.vars else ONE for axis in self.axes]
            function = IndexMap(tuple(axis.var for axis in self.axes), (value,))
            self.known[value, dtype] = self.iota(shape, lambda *index: function(index)[0], dtype)
        return self.known[value, dtype]

    def as_index(self, tv: TensorView) -> Expr | None:
        """The tensor's value, if it is an integer that follows from the position alone."""
        match tv.definition:
            case Iota(value) if tv.dtype in _INDEX_TYPES:
                index = value(own_element(self.axes))[0]
                bounds = {var: var.refined(at_most=min(self.largest_size, 2**31 - 1)) for var in index.vars}
                known = algebra.substitute(index, bounds)
                return index if max(-known.lo, known.hi) < 2**31 else None  # or else it may have wrapped
            case Constant(int(value)) if tv.dtype in _INDEX_TYPES and abs(value) <= LARGEST_POSITION:
                return algebra.expr(int(value))
        return None

    def fold(
        self, function: str, operands: Sequence[TensorView], dtype: DataType, *, hoists: bool = True
    ) -> TensorView:
        """The function of these operands. Only a cast keeps a narrow type."""
        dtype = dtype if function == "cast" else dtype.compute
        if function in ("add", "mul") and self.is_tile(operands[1]) and not self.is_tile(operands[0]):
            operands = operands[::-1]
        if (key := (function, tuple(operands), dtype)) not in self.known:
            rules = [
                self._of_numbers,
                self._of_positions,
                *[self._of_masks, self._of_scales] * hoists,
                self._added,
            ]
            results = (rule(function, operands, dtype) for rule in rules)
            self.known[key] = next(result for result in results if result is not None)
        return self.known[key]

    def _added(self, function: str, operands: Sequence[TensorView], dtype: DataType) -> TensorView:
        tv = self.apply(function, *operands, to=dtype)
        if function == "where" and any(map(self.is_tile, operands[1:])):
            tv.name = "masked"
        for found in (self.tiles, self.weights, self.waits):
            if not found.isdisjoint(operands):
                found.add(tv)
        if function in EXPONENTIALS and self.is_tile(tv) and self._is_shifted(operands[0]):
            self.weights.add(tv)
        return tv

    def _is_shifted(self, exponent: TensorView) -> bool:
        """Whether a statistic is subtracted from the scores in it, beneath any scales and masks."""
        difference = beneath(exponent, lambda tv: scale_of(tv) is not None)
        if function_of(difference) == "where":
            return any(self._is_shifted(x) for x in difference.operands[1:] if self.is_tile(x))
        return function_of(difference) == "sub" and bool(difference.operands[1].axes)

    def _of_numbers(
        self, function: str, operands: Sequence[TensorView], dtype: DataType
    ) -> TensorView | None:
        """Folds constants, also as the two sides of a choice."""
        numbers = list(map(number_of, operands))
        unknown = [x for x, number in zip(operands, numbers, strict=True) if number is None]
        if function == "where":
            if numbers[0] is not None or operands[1] is operands[2]:
                chosen = operands[1 if numbers[0] else 2]  # but a chain must keep its scores
                return chosen if self.is_tile(chosen) or not any(map(self.is_tile, operands)) else None
            if dtype is DataType.Bool and unknown == [operands[0]]:
                return operands[0] if numbers[1] else self.fold("bitwise_not", operands[:1], dtype)
            return None
        if function in CONVERSIONS and operands[0].dtype.compute is dtype:
            return operands[0]
        choice = _choice(unknown[0]) if len(unknown) == 1 else None
        if len(unknown) == 1 and function in CONVERSIONS and unknown[0].dtype is DataType.Bool:
            choice = unknown[0], True, False
        if unknown and choice is None:
            return None

        def value(side: Number) -> TensorView:
            given = [side if number is None else number for number in numbers]
            return self.number(fold_constants(function, given, dtype), dtype.compute)

        return value(0) if choice is None else self.fold("where", [choice[0], *map(value, choice[1:])], dtype)

    def _of_positions(
        self, function: str, operands: Sequence[TensorView], dtype: DataType
    ) -> TensorView | None:
        values = [value for x in operands if (value := self.as_index(x)) is not None]
        is_choice = function == "where" and None not in map(number_of, operands[1:])
        if len(values) < len(operands) or is_choice:
            return None
        if function in CONVERSIONS and dtype is not dtype.compute:
            return self.fold(function, [self.position(values[0], dtype.compute)], dtype)
        if function in CONVERSIONS:
            return self.position(values[0], dtype) if dtype in (*_INDEX_TYPES, DataType.Float) else None
        rules = _LOGIC if operands[-1].dtype is DataType.Bool else _ARITHMETIC
        is_safe = function != "mul" or not all(value.vars for value in values)
        is_safe &= function not in ("floor_divide", "remainder") or values[1].lo > 0
        return self.position(rules[function](*values), dtype) if function in rules and is_safe else None

    def _of_masks(self, function: str, operands: Sequence[TensorView], dtype: DataType) -> TensorView | None:
        if function == "where" and function_of(operands[0]) == "bitwise_not":
            return self.fold("where", [operands[0].operands[0], operands[2], operands[1]], dtype)
        choice = _choice(operands[1]) if function == "add" and self.is_tile(operands[0]) else None
        if choice is None or set(choice[1:]) != {0, -math.inf}:
            return None
        sides = [operands[0] if side == 0 else self.number(side, dtype) for side in choice[1:]]
        return self.fold("where", [choice[0], *sides], dtype)

    def _of_scales(self, function: str, operands: Sequence[TensorView], dtype: DataType) -> TensorView | None:
        first, last = operands[0], operands[-1]
        if dtype.kind is not Kind.Float or not any(map(self.is_tile, operands)):
            return None
        is_by_vector = (
            function == "div" and not self.is_tile(last) and not (spans(last, -2) and spans(last, -1))
        )
        if is_by_vector and self.is_smooth:
            return self.fold("mul", [first, self.fold("div", [self.number(1, dtype), last], dtype)], dtype)
        if function == "mul" and number_of(last) == 1:
            return first
        if function == "where":
            for slot in (1, 2):
                scaled, fill = operands[slot], number_of(operands[3 - slot])
                if scale_of(scaled) is not None and fill in (0, -math.inf):
                    inner = [scaled.operands[0] if n == slot else x for n, x in enumerate(operands)]
                    return self.fold("mul", [self.fold("where", inner, dtype), scaled.operands[1]], dtype)
        return None


def _choice(tv: TensorView) -> tuple[TensorView, Number, Number] | None:
    """The condition and the two numbers between which the tensor chooses, if it does."""
    if function_of(tv) != "where":
        return None
    a, b = map(number_of, tv.operands[1:])
    return None if a is None or b is None else (tv.operands[0], a, b)


def _negated(condition: Expr) -> Expr:
    """The opposite condition, by De Morgan's laws, so that it is still made of comparisons."""
    if isinstance(condition, And | Or):
        return (algebra.any_of if isinstance(condition, And) else algebra.all_of)(
            map(_negated, condition.args)
        )
    return algebra.negate(condition)


def _less(a: Expr, b: Expr, margin: int = 0) -> Expr:
    """Whether a < b + margin, with a comparison for each side of a minimum or a maximum."""
    if isinstance(a, Max | Min):
        return (algebra.all_of if isinstance(a, Max) else algebra.any_of)(_less(x, b, margin) for x in a.args)
    if isinstance(b, Max | Min):
        return (algebra.all_of if isinstance(b, Min) else algebra.any_of)(_less(a, x, margin) for x in b.args)
    return algebra.less(a, b + margin)


_LOGIC: dict[str, Callable[..., Expr]] = {
    "bitwise_not": _negated,
    "bitwise_and": lambda a, b: algebra.all_of([a, b]),
    "bitwise_or": lambda a, b: algebra.any_of([a, b]),
    "where": lambda c, a, b: algebra.any_of([algebra.all_of([c, a]), algebra.all_of([_negated(c), b])]),
}
_ARITHMETIC: dict[str, Callable[..., Expr]] = {
    "add": algebra.add,
    "sub": algebra.subtract,
    "mul": algebra.multiply,
    "neg": lambda a: -a,
    "abs": lambda a: algebra.maximum(a, -a),
    "floor_divide": algebra.floordiv,
    "remainder": algebra.mod,
    "minimum": algebra.minimum,
    "maximum": algebra.maximum,
    "where": algebra.select,
    "lt": _less,
    "le": lambda a, b: _less(a, b, 1),
    "gt": lambda a, b: _less(b, a),
    "ge": lambda a, b: _less(b, a, 1),
    "eq": algebra.equal,
    "ne": lambda a, b: algebra.any_of([_less(a, b), _less(b, a)]),
}
