"""Integer expressions for sizes, indices and conditions.

Every expression knows its range and a number that divides it. Build them with Python's operators and
with the functions of `algebra`, which keep them in a normal form: a sum of products of atoms. Division
rounds down, as in Python, and divisors are positive. A condition is an expression in [0, 1].
"""

from __future__ import annotations

import copy
import itertools
import math
import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

UNBOUNDED = 2**63

Index: TypeAlias = "Expr | int"
Monomial: TypeAlias = "tuple[Expr, ...]"


class Expr:
    """An immutable integer expression. `==` compares structure; `algebra.equal` builds a condition."""

    lo: int
    hi: int  # inclusive
    divisor: int  # 0 for the constant 0, which everything divides
    vars: frozenset[Var]
    args: tuple[Expr, ...] = ()
    key: tuple[Any, ...]  # equal for equal expressions, and orders the atoms of a product
    _hash: int

    def _seal(self, key: tuple[Any, ...], lo: int, hi: int, divisor: int = 1) -> None:
        """Sets the key, the range and the hash of an expression with operands."""
        self.key, self.divisor = key, divisor
        self.lo, self.hi = lo, hi
        self._hash = hash((key[0], *[arg._hash for arg in self.args]))
        self.vars = frozenset().union(*[arg.vars for arg in self.args])

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Expr):
            return self is other or (self._hash == other._hash and self.key == other.key)
        return isinstance(self, Const) and self.value == other

    def __bool__(self) -> bool:
        raise TypeError(f"{self} is symbolic and has no truth value")

    if TYPE_CHECKING:  # `algebra`, which is built on these classes, defines the operators

        def __add__(self, other: Index) -> Expr: ...
        def __radd__(self, other: Index) -> Expr: ...
        def __sub__(self, other: Index) -> Expr: ...
        def __rsub__(self, other: Index) -> Expr: ...
        def __mul__(self, other: Index) -> Expr: ...
        def __rmul__(self, other: Index) -> Expr: ...
        def __floordiv__(self, other: Index) -> Expr: ...
        def __rfloordiv__(self, other: Index) -> Expr: ...
        def __mod__(self, other: Index) -> Expr: ...
        def __rmod__(self, other: Index) -> Expr: ...
        def __neg__(self) -> Expr: ...

    def walk(self) -> Iterator[Expr]:
        """This expression and all below it, operands first."""
        for arg in self.args:
            yield from arg.walk()
        yield self


class Const(Expr):
    __match_args__ = ("value",)

    def __init__(self, value: int) -> None:
        self.value = self.lo = self.hi = value
        self.divisor, self.key, self.vars, self._hash = abs(value), (0, value), frozenset(), hash(value)


class Var(Expr):
    """A size, a loop variable or another named integer. Two variables with one name are different.

    `limit` is an exclusive upper bound, which may be symbolic.
    """

    __match_args__ = ("name",)
    definition: Expr | None = None  # see `standing_for`
    _serials = itertools.count()  # only tells variables apart: no printed text depends on it

    def __init__(self, name: str, limit: Index | None = None, *, lo: int = 0, divisor: int = 1) -> None:
        self.name = name
        self.limit = limit if limit is None or isinstance(limit, Expr) else Const(operator.index(limit))
        hi = UNBOUNDED if self.limit is None else self.limit.hi - 1
        self.key, self.divisor, self.lo, self.hi = (1, next(Var._serials)), divisor, lo, max(lo, hi)
        self._hash = hash(self.key)
        self.vars = frozenset([self])
        self.origin = self  # see `refined`

    @staticmethod
    def standing_for(value: Expr, name: str) -> Expr:
        """A name for an expression in sizes alone. The host computes it; the algebra cannot see in."""
        if not value.args:
            return value
        var = Var(name, value.hi + 1, lo=value.lo, divisor=value.divisor)
        var.definition = value
        return var

    def refined(self, *, divisor: int = 1, at_most: int = UNBOUNDED) -> Var:
        """The same size, known to be a multiple of `divisor` and to be no more than `at_most`.

        It is another expression, since the algebra simplifies it in other ways. It has its origin's value.
        """
        var = copy.copy(self)
        var.origin, var.divisor, var.hi = self.origin, math.lcm(self.divisor, divisor), min(self.hi, at_most)
        var.lo = -(-self.lo // var.divisor) * var.divisor
        var.key = (*self.key[:2], var.divisor, var.hi)
        var._hash = hash(var.key)
        var.vars = frozenset([var])
        return var


class Sum(Expr):
    """`constant + sum(coefficient * product(atoms))`."""

    __match_args__ = ("terms", "constant")

    def __init__(self, terms: tuple[tuple[Monomial, int], ...], constant: int) -> None:
        self.terms, self.constant = terms, constant
        self.args = tuple([atom for atoms, _ in terms for atom in atoms])
        lo = hi = divisor = constant
        for atoms, coefficient in terms:
            low = high = step = coefficient
            for atom in atoms:
                corners = (low * atom.lo, low * atom.hi, high * atom.lo, high * atom.hi)
                low, high, step = min(corners), max(corners), step * atom.divisor
            lo, hi, divisor = lo + low, hi + high, math.gcd(divisor, step)
        key = (2, tuple([(tuple([atom.key for atom in atoms]), c) for atoms, c in terms]), constant)
        self._seal(key, lo, hi, divisor)
        self._hash = hash((self._hash, constant, *[c for _, c in terms]))


class Binary(Expr):
    """An atom with two operands."""

    __match_args__ = ("a", "b")
    rank: int

    def __init__(self, a: Expr, b: Expr) -> None:
        self.a, self.b, self.args = a, b, (a, b)
        self._seal((self.rank, a.key, b.key), *self._facts(a, b))

    @staticmethod
    def _facts(a: Expr, b: Expr) -> tuple[int, int, int]:
        """The lowest value, the highest and a divisor."""
        return 0, 1, 1


class FloorDiv(Binary):
    rank = 3

    @staticmethod
    def _facts(a: Expr, b: Expr) -> tuple[int, int, int]:
        corners = [x // max(1, y) for x in (a.lo, a.hi) for y in (b.lo, b.hi)]
        exact = isinstance(b, Const) and a.divisor % b.value == 0
        return min(corners), max(corners), a.divisor // b.lo if exact else 1


class Mod(Binary):
    rank = 4
    quotient: Expr | None = None  # a // b, kept by the algebra

    @staticmethod
    def _facts(a: Expr, b: Expr) -> tuple[int, int, int]:
        divisor = math.gcd(a.divisor, b.divisor)
        return 0, min(b.hi - divisor, a.hi) if a.lo >= 0 else b.hi - divisor, divisor


class Min(Binary):
    rank = 5

    @staticmethod
    def _facts(a: Expr, b: Expr) -> tuple[int, int, int]:
        return min(a.lo, b.lo), min(a.hi, b.hi), math.gcd(a.divisor, b.divisor)


class Max(Binary):
    rank = 6

    @staticmethod
    def _facts(a: Expr, b: Expr) -> tuple[int, int, int]:
        return max(a.lo, b.lo), max(a.hi, b.hi), math.gcd(a.divisor, b.divisor)


class Xor(Binary):
    """The exclusive or of two operands that are not negative."""

    rank = 7

    @staticmethod
    def _facts(a: Expr, b: Expr) -> tuple[int, int, int]:
        common = math.gcd(a.divisor, b.divisor)
        return 0, (1 << max(a.hi, b.hi).bit_length()) - 1, common & -common


class ShiftLeft(Binary):
    """`a * 2**b`, for operands that are not negative and a small `b`."""

    rank = 8

    @staticmethod
    def _facts(a: Expr, b: Expr) -> tuple[int, int, int]:
        return a.lo << b.lo, a.hi << min(b.hi, 63), a.divisor


class Less(Binary):
    rank = 9


class Equal(Binary):
    rank = 10


class And(Binary):
    rank = 11


class Or(Binary):
    rank = 12


class Select(Expr):
    __match_args__ = ("condition", "a", "b")

    def __init__(self, condition: Expr, a: Expr, b: Expr) -> None:
        self.condition, self.a, self.b, self.args = condition, a, b, (condition, a, b)
        key = (13, condition.key, a.key, b.key)
        self._seal(key, min(a.lo, b.lo), max(a.hi, b.hi), math.gcd(a.divisor, b.divisor))


ZERO = FALSE = Const(0)
ONE = TRUE = Const(1)
