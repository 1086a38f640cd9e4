"""The sizes that a plan is chosen for: exact ones, or a class of dynamic ones that share one plan."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass

from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import ONE, Expr, Var
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import View

# Up to this size a class spans an octave. Above it there are two to the octave, since a poor fit of the
# tiles then costs more time than a compile.
ONE_CLASS_PER_OCTAVE = 1024
STRIDE_CLASS_BITS = 4  # a stride decides only the width of an index, so its classes are wide
# To read a tensor that is this much smaller than the largest in vectors is not worth twice the classes.
SMALL_TENSOR_RATIO = 16


@dataclass(frozen=True)
class Row:
    """The innermost run of a tensor whose size is dynamic."""

    variables: frozenset[Var]  # that decide whether it is made of whole vectors
    tensor_bits: Expr


def dynamic_rows(fusion: Fusion, unit: int) -> set[Row]:
    """The rows of all that the fusion reads or computes, each with as many axes as whole vectors take."""
    rows = set()
    for tv in fusion.tensors:
        memory = tv.memory
        extents = [tv.extents[d] for d in memory.order if memory.strides[d] != 0] if memory else tv.extents
        if (memory or not isinstance(tv.definition, View)) and any(extent.vars for extent in extents):
            run: Expr = ONE
            for extent in reversed(extents):
                run = run * extent if run.divisor % unit else run
            rows.add(Row(run.vars, algebra.multiply(tv.dtype.bits, *extents)))
    return rows


class SizeClass(dict[Var, int]):
    """The largest value of each variable. A plan for it is right for every member of the class.

    A variable without an entry in `divisors` has exactly its value. One with an entry is any positive
    multiple of that divisor, up to its value. `leaders` gives, for such variables, the first that is known to
    be equal.
    """

    def __init__(
        self,
        largest: Mapping[Var, int],
        divisors: Mapping[Var, int] | None = None,
        leaders: Mapping[Var, Var] | None = None,
    ) -> None:
        super().__init__(largest)
        self._divisors, self._leaders = divisors or {}, leaders or {}

    @staticmethod
    def around(values: Mapping[Var, int], fusion: Fusion, rows: Collection[Row], unit: int) -> SizeClass:
        """The class of these values of a fusion's sizes and strides. `rows` are from `dynamic_rows`.

        Members agree on which sizes are equal, and on which values are multiples of `unit`, where that aligns
        the rows of a large tensor. A derived size has only the divisor that follows from its definition, so
        that it adds no classes of its own.
        """
        known, extents = fusion.sizes, fusion.sizes.hints
        largest = {var: (_size_bound if var in extents else _stride_bound)(n) for var, n in values.items()}
        bits = [algebra.evaluate(row.tensor_bits, largest) for row in rows]
        large = (row for row, n in zip(rows, bits, strict=True) if n * SMALL_TENSOR_RATIO >= max(bits))
        aligning = {var for row in large for var in row.variables}
        for var, definition in reversed(known.derived.items()):
            if not aligning.isdisjoint(known.resolve(var).vars):
                aligning |= known.resolve(definition).vars
        counted = {var for var in values if var not in extents or aligning & known.resolve(var).vars}
        divisors = {var: unit if var in counted and n % unit == 0 else 1 for var, n in values.items()}
        for var, definition in known.derived.items():
            refined = {other: other.refined(divisor=divisors[other]) for other in definition.vars}
            divisors[var] = math.gcd(unit, algebra.substitute(definition, refined).divisor)
        firsts: dict[int, Var] = {}
        leaders = {var: firsts.setdefault(n, var) for var, n in values.items() if var in extents}
        return SizeClass(largest, divisors, leaders)

    def divisor(self, var: Var) -> int:
        """A number that divides the variable in every member."""
        return math.lcm(var.divisor, self._divisors.get(var.origin, self[var.origin]))

    def is_exact(self, e: Expr) -> bool:
        return not any(var.origin in self._divisors for var in e.vars)

    def are_equal(self, a: Var, b: Var) -> bool:
        if self.is_exact(a) and self.is_exact(b):
            return self[a] == self[b]
        return self._leaders.get(a, a) == self._leaders.get(b, b)

    def divisor_of(self, e: Expr) -> int:
        """A number that divides the expression in every member."""
        if self.is_exact(e):
            return abs(int(algebra.evaluate(e, self)))
        return algebra.substitute(e, {var: var.refined(divisor=self.divisor(var)) for var in e.vars}).divisor

    def renamed(self, sources: Mapping[Var, Expr]) -> SizeClass:
        """The class of other variables, each of which stands for a product of these."""
        named = {var: source.origin for var, source in sources.items() if isinstance(source, Var)}
        divisors = {var: self._divisors[source] for var, source in named.items() if source in self._divisors}
        divisors |= {
            var: self.divisor_of(e) for var, e in sources.items() if var not in named and not self.is_exact(e)
        }
        return SizeClass(
            {
                var: self[named[var]] if var in named else algebra.evaluate(e, self)
                for var, e in sources.items()
            },
            divisors,
            {var: self._leaders[source] for var, source in named.items() if source in self._leaders},
        )

    @property
    def key(self) -> Hashable:
        """A key that is equal, in any process, for equal classes whose variables come in the same order."""
        firsts: dict[Var, int] = {}
        leaders = [firsts.setdefault(leader, len(firsts)) for leader in self._leaders.values()]
        return tuple(self.values()), tuple(map(self._divisors.get, self)), tuple(leaders)


def _size_bound(size: int) -> int:
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if ONE_CLASS_PER_OCTAVE < size <= power * 3 // 4 else power


def _stride_bound(stride: int) -> int:
    return 1 << -(-(stride - 1).bit_length() // STRIDE_CLASS_BITS) * STRIDE_CLASS_BITS
