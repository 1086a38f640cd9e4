"""Arithmetic on index expressions. Each function returns its result in normal form."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from tilefuse.fusion.index.expr import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    And,
    Binary,
    Const,
    Equal,
    Expr,
    FloorDiv,
    Index,
    Less,
    Max,
    Min,
    Mod,
    Monomial,
    Or,
    Select,
    ShiftLeft,
    Sum,
    Var,
    Xor,
)

Terms: TypeAlias = "dict[Monomial, int]"  # the empty monomial holds the constant


def expr(value: Index) -> Expr:
    return value if isinstance(value, Expr) else Const(operator.index(value))


class _Rule(Protocol):
    def __call__(self, a: Index, b: Index) -> Expr: ...


def _remembered(rule: Callable[[Expr, Expr], Expr]) -> _Rule:
    """Lets a rule take plain integers, and keeps its latest results: lowering asks for them many times."""
    cached = functools.lru_cache(maxsize=4096)(rule)
    return functools.wraps(rule)(lambda a, b: cached(expr(a), expr(b)))


def constant(value: Index) -> int | None:
    """The value if it is known, else None."""
    value = expr(value)
    return value.value if isinstance(value, Const) else None


def terms_of(e: Expr) -> Terms:
    if isinstance(e, Const):
        return {(): e.value} if e.value else {}
    if isinstance(e, Sum):
        return dict((*e.terms, ((), e.constant)) if e.constant else e.terms)
    return {(e,): 1}


def from_terms(terms: Terms) -> Expr:
    ordered = [(atoms, c) for atoms, c in terms.items() if c and atoms]
    offset = terms.get((), 0)
    if not ordered:
        return Const(offset)
    if len(ordered) > 1:
        ordered.sort(key=lambda term: [atom.key for atom in term[0]])
    elif not offset and ordered[0][1] == 1 and len(ordered[0][0]) == 1:
        return ordered[0][0][0]
    return Sum(tuple(ordered), offset)


def _accumulate(into: Terms, terms: Terms, sign: int = 1) -> Terms:
    for atoms, c in terms.items():
        if total := into.get(atoms, 0) + sign * c:
            into[atoms] = total
        else:
            into.pop(atoms, None)
    return into


def _times(a: Terms, b: Terms) -> Terms:
    product: Terms = {}
    for left, c in a.items():
        for right, d in b.items():
            atoms = tuple(sorted(left + right, key=lambda atom: atom.key)) if left and right else left + right
            product[atoms] = product.get(atoms, 0) + c * d
    return {atoms: c for atoms, c in product.items() if c}


def _rejoin_digits(terms: Terms) -> bool:
    """Rewrite one `x // n * n + x % n` as `x`, or `x // n % m * n + x % n` as `x % (n * m)`."""
    remainders = [(atoms, i, x) for atoms in terms for i, x in enumerate(atoms) if isinstance(x, Mod)]
    for atoms, i, low in remainders:
        if low.quotient is None:
            low.quotient = floordiv(low.a, low.b)
        scale = {atoms[:i] + atoms[i + 1 :]: terms[atoms]}
        above = _times(scale, terms_of(low.b))
        highs: list[Expr] = [low.quotient, *(x for _, _, x in remainders if x.a == low.quotient)]
        for high in highs:
            partner = _times(above, terms_of(high))
            if partner and all(terms.get(m) == c for m, c in partner.items() if m):
                whole = low.a if high is low.quotient else mod(low.a, low.b * high.args[1])
                _accumulate(terms, {**partner, atoms: terms[atoms]}, -1)
                _accumulate(terms, _times(scale, terms_of(whole)))
                return True
    return False


def _round_down(terms: Terms) -> bool:
    """Rewrite one `x - x % n` as `x // n * n`, which is visibly a multiple of n."""
    for atoms, c in terms.items():
        if c < 0 and len(atoms) == 1 and isinstance(low := atoms[0], Mod) and isinstance(low.b, Const):
            whole = terms_of(low.a * -c)
            if all(terms.get(m) == d for m, d in whole.items() if m):
                _accumulate(terms, {**whole, atoms: c}, -1)
                _accumulate(terms, terms_of(low.a // low.b * low.b * -c))
                return True
    return False


def _joined(terms: Terms) -> Expr:
    while len(terms) > 1 and (_rejoin_digits(terms) or _round_down(terms)):
        pass
    return from_terms(terms)


def add(*operands: Index) -> Expr:
    terms: Terms = {}
    for operand in operands:
        _accumulate(terms, terms_of(expr(operand)))
    return _joined(terms)


@_remembered
def subtract(a: Expr, b: Expr) -> Expr:
    return _joined(_accumulate(terms_of(a), terms_of(b), -1))


def multiply(*operands: Index) -> Expr:
    terms: Terms = {(): 1}
    for operand in operands:
        terms = _times(terms, terms_of(expr(operand)))
    return from_terms(terms)


def _without(atoms: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(atoms)
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


def _divide_terms(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Returns (q, r) with a == q * b + r, where q takes the terms that are visibly multiples of b."""
    dividend, divisor = terms_of(a), terms_of(b)
    lead = max(divisor, key=len)
    quotient: Terms = {}
    for atoms, c in dividend.items():
        rest = _without(atoms, lead)
        if rest is not None and (c % divisor[lead] == 0 or not atoms):
            quotient[rest] = c // divisor[lead]
    remainder = _accumulate(dict(dividend), _times(quotient, divisor), -1)
    if len(divisor) > 1 and len(remainder) >= len(dividend):
        return ZERO, a
    return from_terms(quotient), from_terms(remainder)


def exact_quotient(a: Index, b: Index) -> Expr | None:
    """Returns a / b if b visibly divides a."""
    quotient, remainder = _divide_terms(expr(a), expr(b))
    return quotient if remainder == 0 else None


def split_low(a: Expr, step: int) -> tuple[Expr, Expr]:
    """Returns (high, low) with a == high + low and 0 <= low < g, for a g that divides high and `step`."""
    terms = terms_of(a)
    steps = {atoms: abs(c) * math.prod(atom.divisor for atom in atoms) for atoms, c in terms.items()}
    for g in sorted({math.gcd(step, s) for s in steps.values()} - {1}, reverse=True):
        small = {atoms: c if atoms else c % g for atoms, c in terms.items() if steps[atoms] % g}
        low = from_terms(small)
        if low.lo >= 0 and low.hi < g:
            return from_terms(_accumulate(terms, small, -1)), low
    return a, ZERO


def _cancel(a: Expr, b: Expr) -> tuple[Expr, Expr, int]:
    """Returns (a / g, b / g, g) for the largest g that divides every coefficient."""
    top, bottom = terms_of(a), terms_of(b)
    g = math.gcd(*top.values(), *bottom.values())
    if g == 1:
        return a, b, 1
    a, b = (from_terms({atoms: c // g for atoms, c in side.items()}) for side in (top, bottom))
    return a, b, g


@_remembered
def floordiv(a: Expr, b: Expr) -> Expr:
    if b == 0:
        raise ZeroDivisionError(f"{a} // 0")
    quotient, a = _divide_terms(a, b)
    if isinstance(b, Const) and a.lo // b.value == a.hi // b.value:
        return quotient + a.lo // b.value
    if a.lo >= 0 and _is_negative(a - b):
        return quotient
    a, b, g = _cancel(split_low(a, b.divisor)[0], b)
    if g > 1:
        return quotient + floordiv(a, b)
    offset = a.constant if isinstance(a, Sum) else 0
    if isinstance(inner := a - offset, FloorDiv):
        return quotient + floordiv(inner.a + inner.b * offset, inner.b * b)
    if isinstance(a, Mod) and (digits := exact_quotient(a.b, b)) is not None:
        return quotient + mod(floordiv(a.a, b), digits)
    return quotient + FloorDiv(a, b)


@_remembered
def mod(a: Expr, b: Expr) -> Expr:
    if b == 0:
        raise ZeroDivisionError(f"{a} % 0")
    a = _divide_terms(a, b)[1]
    if isinstance(b, Const):
        if a.divisor % b.value == 0:
            return ZERO
        if a.lo // b.value == a.hi // b.value:
            return a - a.lo // b.value * b.value
    if a.lo >= 0 and _is_negative(a - b):
        return a
    a, low = split_low(a, b.divisor)
    a, b, g = _cancel(a, b)
    if g > 1:
        return mod(a, b) * g + low
    if isinstance(a, Mod) and exact_quotient(a.b, b) is not None:
        return mod(a.a, b) + low
    return Mod(a, b) + low


_OPERATORS: dict[str, Callable[..., Expr]] = {
    **dict.fromkeys(("__add__", "__radd__"), _remembered(add)),
    "__sub__": subtract,
    "__rsub__": lambda a, b: subtract(b, a),
    **dict.fromkeys(("__mul__", "__rmul__"), _remembered(multiply)),
    "__floordiv__": floordiv,
    "__rfloordiv__": lambda a, b: floordiv(b, a),
    "__mod__": mod,
    "__rmod__": lambda a, b: mod(b, a),
    "__neg__": lambda a: multiply(a, -1),
}
for _name, _function in _OPERATORS.items():
    setattr(Expr, _name, _function)


def ceildiv(a: Index, b: Index) -> Expr:
    whole = exact_quotient(a, b)
    return floordiv(add(a, b, -1), b) if whole is None else whole


def _ceiling(atom: Expr) -> Expr:
    """A symbolic bound that the atom does not exceed."""
    match atom:
        case Var() if atom.limit is not None:
            return atom.limit - 1
        case Mod(_, b):
            return b - atom.divisor
        case FloorDiv(Var() as a, b) if a.limit is not None:
            if (limit := exact_quotient(a.limit, b)) is not None:
                return limit - 1
    return atom


def _is_negative(e: Expr) -> bool:
    """Whether e < 0 follows from the ranges, or from symbolic limits such as i < N."""
    if e.hi < 0 or e.lo >= 0 or not isinstance(e, Sum):
        return e.hi < 0
    if all(c > 0 for _, c in e.terms):
        return False
    bound: Terms = {}
    for atoms, c in terms_of(e).items():
        grows = c > 0 and all(atom.lo >= 0 for atom in atoms)
        _accumulate(bound, terms_of(multiply(c, *map(_ceiling, atoms))) if grows else {atoms: c})
    return from_terms(bound).hi < 0


def _sides(difference: Expr) -> tuple[Expr, Expr]:
    """Returns (a, b) with a - b == difference and no negative coefficient."""
    terms = terms_of(difference)
    return (
        from_terms({atoms: c for atoms, c in terms.items() if c > 0}),
        from_terms({atoms: -c for atoms, c in terms.items() if c < 0}),
    )


@_remembered
def less(a: Expr, b: Expr) -> Expr:
    difference = a - b
    if _is_negative(difference):
        return TRUE
    if _is_negative(-difference - 1):
        return FALSE
    left, right = _sides(difference)
    if isinstance(left, FloorDiv):
        return less(left.a, left.b * right)
    # 8 * i + v < N is 8 * i < N when v < 8 and 8 divides N: so one test covers a whole vector.
    if right != 0:
        left, right = _sides(split_low(left, right.divisor)[0] - right)
    return Less(left, right)


def at_most(a: Index, b: Index) -> Expr:
    return less(a, expr(b) + 1)


def equal(a: Index, b: Index) -> Expr:
    difference = expr(a) - b
    if difference == 0:
        return TRUE
    return FALSE if difference.lo > 0 or difference.hi < 0 else Equal(*_sides(difference))


def within(index: Index, extent: Index) -> Expr:
    """The predicate 0 <= index < extent."""
    return all_of([at_most(0, index), less(index, extent)])


def conjuncts(condition: Expr) -> list[Expr]:
    if isinstance(condition, And):
        return conjuncts(condition.a) + conjuncts(condition.b)
    return [] if condition == TRUE else [condition]


def all_of(conditions: Iterable[Expr]) -> Expr:
    result: Expr = TRUE
    for part in dict.fromkeys(part for condition in conditions for part in conjuncts(condition)):
        if part == FALSE:
            return FALSE
        result = part if result == TRUE else And(result, part)
    return result


def any_of(conditions: Iterable[Expr]) -> Expr:
    result: Expr = FALSE
    for part in dict.fromkeys(conditions):
        if part == TRUE:
            return TRUE
        if part != FALSE:
            result = part if result == FALSE else Or(result, part)
    return result


def negate(condition: Expr) -> Expr:
    return at_most(condition.b, condition.a) if isinstance(condition, Less) else equal(condition, 0)


def minimum(a: Index, b: Index) -> Expr:
    a, b = expr(a), expr(b)
    return a if _is_negative(a - b - 1) else b if _is_negative(b - a - 1) else Min(a, b)


def maximum(a: Index, b: Index) -> Expr:
    a, b = expr(a), expr(b)
    return b if _is_negative(a - b - 1) else a if _is_negative(b - a - 1) else Max(a, b)


def xor(a: Index, b: Index) -> Expr:
    a, b = expr(a), expr(b)
    if isinstance(a, Const) and isinstance(b, Const):
        return Const(a.value ^ b.value)
    return a if b == 0 else b if a == 0 else Xor(a, b)


def shift_left(a: Index, b: Index) -> Expr:
    a, b = expr(a), expr(b)
    return a * (1 << b.value) if isinstance(b, Const) else ShiftLeft(a, b)


def select(condition: Expr, a: Index, b: Index) -> Expr:
    a, b = expr(a), expr(b)
    return a if condition == TRUE or a == b else b if condition == FALSE else Select(condition, a, b)


_BUILD: dict[type, Callable[..., Expr]] = {
    FloorDiv: floordiv,
    Mod: mod,
    Min: minimum,
    Max: maximum,
    Xor: xor,
    ShiftLeft: shift_left,
    Less: less,
    Equal: equal,
    And: lambda a, b: all_of([a, b]),
    Or: lambda a, b: any_of([a, b]),
    Select: select,
}


@functools.lru_cache(maxsize=4096)
def rebuild(e: Expr, *args: Expr) -> Expr:
    """The same operation on other operands, simplified."""
    if isinstance(e, Sum):
        atoms = iter(args)
        total: Terms = {(): e.constant} if e.constant else {}
        for old, c in e.terms:
            _accumulate(total, functools.reduce(_times, (terms_of(next(atoms)) for _ in old)), c)
        return _joined(total)
    return _BUILD[type(e)](*args)


def _unwrapped(a: Expr, period: Expr) -> Expr:
    """`a` without the remainders in its terms that make no difference modulo `period`."""
    for atoms, c in terms_of(a).items():
        match atoms:
            case (Mod(whole, wrap) as rest,) if exact_quotient(wrap * c, period) is not None:
                a += (whole - rest) * c
    return a


def _without_inner_remainders(e: Expr) -> Expr:
    if not e.args:
        return e
    e = rebuild(e, *[_without_inner_remainders(arg) for arg in e.args])
    match e:
        case Mod(FloorDiv(a, step), b):
            return mod(floordiv(_unwrapped(a, step * b), step), b)
        case Mod(a, b):
            return mod(_unwrapped(a, b), b)
    return e


def are_same(these: Sequence[Expr], those: Sequence[Expr]) -> bool:
    """Whether the expressions are equal. Unlike ==, it sees that (i + j % (A * B)) % B is (i + j) % B.

    `mod` keeps such a remainder, whose narrow range lets other rules apply.
    """
    pairs = zip(these, those, strict=True)
    return all(a == b or _without_inner_remainders(a) == _without_inner_remainders(b) for a, b in pairs)


def substitute(e: Expr, values: Mapping[Var, Expr]) -> Expr:
    """Replace variables, all at once, and simplify."""
    if not e.args:
        return values.get(e, e) if isinstance(e, Var) else e
    # Two sets are compared without hashing anything again.
    replaced = frozenset(values if len(values) <= 8 else (var for var in e.vars if var in values))
    done: dict[Expr, Expr] = {}

    def visit(node: Expr) -> Expr:
        if replaced.isdisjoint(node.vars):
            return node
        if isinstance(node, Var):
            return values[node]
        if (result := done.get(node)) is None:
            result = done[node] = rebuild(node, *[visit(arg) for arg in node.args])
        return result

    return visit(e)


def linear(e: Expr, variables: Iterable[Var]) -> tuple[Expr, dict[Var, Expr]] | None:
    """Returns (origin, strides) with e == origin + sum(strides[v] * v), or None if e has no such form."""
    strides: dict[Var, Terms] = {var: {} for var in variables}
    origin: Terms = {}
    for atoms, c in terms_of(e).items():
        moving = [atom for atom in atoms if not atom.vars.isdisjoint(strides)]
        if not moving:
            origin[atoms] = c
        elif len(moving) == 1 and isinstance(moving[0], Var):
            strides[moving[0]][tuple(atom for atom in atoms if atom is not moving[0])] = c
        else:
            return None
    return from_terms(origin), {var: from_terms(terms) for var, terms in strides.items()}


def dot(index: Iterable[Index], strides: Iterable[Index]) -> Expr:
    return add(*(multiply(i, stride) for i, stride in zip(index, strides, strict=True)))


def row_major_strides(extents: Iterable[Index]) -> tuple[Expr, ...]:
    strides: list[Expr] = [ONE]
    for extent in reversed(list(extents)):
        strides.append(strides[-1] * extent)
    return tuple(reversed(strides[:-1]))


def _pick(condition: Any, a: Any, b: Any) -> Any:
    return np.where(condition, a, b) if isinstance(condition, np.ndarray) else a if condition else b


_APPLY: dict[type, Callable[[Any, Any], Any]] = {
    FloorDiv: operator.floordiv,
    Mod: operator.mod,
    Min: lambda a, b: _pick(a < b, a, b),
    Max: lambda a, b: _pick(a < b, b, a),
    Xor: operator.xor,
    ShiftLeft: operator.lshift,
    Less: lambda a, b: (a < b) * 1,
    Equal: lambda a, b: (a == b) * 1,
    And: operator.and_,
    Or: operator.or_,
}


def evaluate(e: Expr, values: Mapping[Var, Any]) -> Any:
    """The value of e, for variables that are integers or NumPy arrays of them."""
    match e:  # without positional patterns, which take longer than all the arithmetic
        case Const():
            return e.value
        case Var():
            return values[e.origin] if e.definition is None else evaluate(e.definition, values)
        case Sum():
            total = e.constant
            for atoms, product in e.terms:
                for atom in atoms:
                    product = product * evaluate(atom, values)
                total = total + product
            return total
        case Binary():
            return _APPLY[type(e)](evaluate(e.a, values), evaluate(e.b, values))
    return _pick(*(evaluate(arg, values) for arg in e.args))
