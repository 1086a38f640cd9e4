"""The symbolic sizes of a fusion, and what was assumed about them.

A fusion is traced for one set of inputs, whose sizes are the hints. Each choice that a hint decides leaves
a guard, and the trace serves all later inputs that pass the guards. A trace without hints only checks a
definition: it records nothing, and it never runs.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping

from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import Const, Expr, Index, Var

# Stands in for a size without a hint. It is large, and every number up to 16 divides it.
_GENERIC_SIZE = math.lcm(*range(1, 17)) * 1024


def is_product(e: Expr) -> bool:
    """Whether e is a positive constant times any number of sizes."""
    terms = algebra.terms_of(e)
    return len(terms) == 1 and all(
        coefficient > 0 and all(isinstance(atom, Var) and atom.lo >= 2 for atom in atoms)
        for atoms, coefficient in terms.items()
    )


def cancel(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Two products without their common factors. Other expressions come back as they are."""
    if not (is_product(a) and is_product(b)):
        return a, b
    ((a_atoms, a_factor),), ((b_atoms, b_factor),) = algebra.terms_of(a).items(), algebra.terms_of(b).items()
    shared = Counter(a_atoms) & Counter(b_atoms)
    common = algebra.multiply(math.gcd(a_factor, b_factor), *shared.elements())
    return a // common, b // common


class Sizes:
    """Size variables, the sizes derived from them, and the guards on both."""

    def __init__(self) -> None:
        self.hints: dict[Var, int] = {}
        self.derived: dict[Var, Expr] = {}  # each in terms of the input symbols and of those before it
        self.substitution: dict[Var, Expr] = {}  # no replacement holds a variable that is itself replaced
        self.guards: dict[Expr, None] = {}
        self._stands_in: dict[Var, set[Var]] = {}  # for each variable, those whose replacement holds it
        self._named: dict[Expr, Var] | None = {}  # the derived sizes by resolved definition, unless outdated

    def symbol(self, name: str, hint: int | None, *, lo: int = 2) -> Var:
        var = Var(name, lo=lo)
        if hint is not None:
            self.hints[var] = hint
        return var

    def resolve(self, e: Index) -> Expr:
        """The expression in the variables that `unify` has left."""
        return algebra.substitute(algebra.expr(e), self.substitution)

    def expand(self, e: Expr) -> Expr:
        """The expression in the inputs' own sizes, with each derived one replaced by its definition."""
        e = self.resolve(e)
        for var, definition in reversed(self.derived.items()):
            if isinstance(name := self.resolve(var), Var) and name in e.vars:
                e = algebra.substitute(e, {name: self.resolve(definition)})
        return e

    def hint(self, e: Index) -> int | None:
        """The value for the traced inputs, if there are any. Leaves no guard."""
        e = algebra.expr(e)
        return int(algebra.evaluate(e, self.hints)) if all(var in self.hints for var in e.vars) else None

    def show(self, e: Index) -> str:
        """A size for an error message."""
        hint = self.hint(e)
        return str(e if hint is None else hint)

    def decide(self, condition: Expr) -> bool:
        """Whether the condition holds, under a guard. Without hints, whether it holds for large sizes."""
        condition = self.resolve(condition)
        hint = self.hint(condition)
        if hint is None:
            return bool(algebra.evaluate(condition, dict.fromkeys(condition.vars, _GENERIC_SIZE)))
        self._guard(condition if hint else algebra.negate(condition))
        return bool(hint)

    def expect(self, condition: Expr) -> bool:
        """Whether a condition that a valid definition needs holds. It is true where only hints could tell."""
        return self.hint(self.resolve(condition)) is None or self.decide(condition)

    def unify(self, a: Index, b: Index) -> bool:
        """Make two sizes equal from here on. False if they are known to differ.

        They become one expression unless both are products, as in `A * B == C * D`.
        """
        a, b = self.resolve(a), self.resolve(b)
        if a == b or self.hint(a) is None or self.hint(b) is None:
            return True
        if self.hint(a) != self.hint(b):
            return False
        a, b = cancel(a, b)
        self._guard(algebra.equal(a, b))
        choices = [(x, y) for x, y in ((a, b), (b, a)) if isinstance(x, Var) and x not in y.vars]
        if choices:
            # The older of two variables stays, so that sizes keep the names of the first input.
            var, value = max(choices, key=lambda choice: choice[0].key)
            replaced = {var, *self._stands_in.pop(var, ())}
            for other in replaced:
                self.substitution[other] = algebra.substitute(self.substitution.get(other, var), {var: value})
            for part in value.vars:
                self._stands_in.setdefault(part, set()).update(replaced)
            self._named = None
        return True

    def extent(self, e: Index) -> Expr:
        """The same size as a constant or a product, so that it is either visibly below 2 or never."""
        e = self.resolve(e)
        if isinstance(e, Const) or is_product(e):
            return e
        hint = self.hint(e)
        if hint is not None and hint < 2:
            self._guard(algebra.equal(e, hint))
            return Const(hint)
        if self._named is None:
            self._named = {
                self.resolve(definition): var for var, definition in reversed(self.derived.items())
            }
        if e not in self._named:
            self._named[e] = var = self.symbol(f"size{len(self.derived)}", hint)
            self.derived[var] = e
        return self.resolve(self._named[e])

    def complete(self, values: Mapping[Var, int]) -> dict[Var, int] | None:
        """The values of the input symbols, with the derived sizes added. None if a guard fails."""
        known = dict(values)
        if any(value < var.lo for var, value in known.items() if var.lo > 0):
            return None
        for var, definition in self.derived.items():
            known[var] = algebra.evaluate(definition, known)
            if known[var] < var.lo:  # checked at once, because the next one may divide by it
                return None
        return known if all(algebra.evaluate(guard, known) for guard in self.guards) else None

    def _guard(self, condition: Expr) -> None:
        if condition != 1:
            self.guards[condition] = None
