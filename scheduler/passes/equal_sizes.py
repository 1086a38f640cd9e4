"""Specializes a fusion on equal sizes, where that lets more work share a kernel."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import Equal, Var
from tilefuse.fusion.index.sizes import is_product
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import function_of
from tilefuse.fusion.ir.rewrite import copy_fusion
from tilefuse.fusion.ir.scalars import EXPONENTIALS
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ir.traverse import beneath
from tilefuse.scheduler.analysis.siblings import common_factor
from tilefuse.scheduler.passes.sized import Sized
from tilefuse.scheduler.plan import Options
from tilefuse.scheduler.sizes import SizeClass


def unify_equal_sizes(fusion: Fusion, options: Options) -> Fusion | Sized[tuple[tuple[Var, Var], ...]]:
    rivals = list(dict.fromkeys(_rivals(fusion)))

    def decide(sizes: SizeClass) -> tuple[tuple[Var, Var], ...]:
        """Each size that equals a rival, with the one that stands for them all."""
        leaders: dict[Var, Var] = {}

        def leader(var: Var) -> Var:
            return leader(leaders[var]) if var in leaders else var

        for a, b in rivals:
            if a in sizes and b in sizes and (a := leader(a)) != (b := leader(b)) and sizes.are_equal(a, b):
                leaders[b] = a
        return tuple((var, leader(var)) for var in leaders)

    return (
        Sized(decide, lambda equal: copy_fusion(fusion, dict(equal)) if equal else fusion)
        if rivals
        else fusion
    )


def _rivals(fusion: Fusion) -> Iterator[tuple[Var, Var]]:
    """Pairs of sizes that keep work out of one kernel unless they are equal, as Q's and K's N do."""
    families: dict[TensorView, list[TensorView]] = {}
    for mma in fusion.mmas:
        for operand in mma.operands:
            source = beneath(operand, lambda tv: len(tv.operands) == 1 and not tv.reduction_axes)
            families.setdefault(source, []).append(mma)
    for first, second in (pair for family in families.values() for pair in itertools.combinations(family, 2)):
        if len(first.axes) != len(second.axes) or first.extents == second.extents:
            continue
        if common_factor(first, second) is not None:
            for a, b in zip(first.extents, second.extents, strict=True):
                for own, other in itertools.product(_in_order(a.vars - b.vars), _in_order(b.vars - a.vars)):
                    if algebra.substitute(b, {other: own}) == a:
                        yield own, other
    # A slice may undo a concatenation, as when a softmax over scores and a sink drops the sink again.
    for var in fusion.sizes.derived if families else ():
        name, whole = fusion.sizes.resolve(var), fusion.sizes.expand(var)
        if isinstance(name, Var) and isinstance(whole, Var):
            yield whole, name
    # Of `A * B == C * D`, as after two tensors are flattened, tracing keeps both sides.
    resolve = fusion.sizes.resolve
    for guard in fusion.sizes.guards if families else ():
        if (
            isinstance(guard, Equal)
            and is_product(a := resolve(guard.a))
            and is_product(b := resolve(guard.b))
        ):
            yield from itertools.product(_in_order(a.vars - b.vars), _in_order(b.vars - a.vars))


def _in_order(variables: frozenset[Var]) -> list[Var]:
    return sorted(variables, key=lambda var: var.key)


def fix_factors(fusion: Fusion, options: Options) -> Fusion | Sized[tuple[tuple[Var, int], ...]]:
    """Compiles in the sizes whose product a definition has equated with a number, if it may hold attention.

    A chain follows each axis through views, which it cannot where one is `B * H` and the next is 24.
    """
    may_chain = len(fusion.mmas) > 1 and any(function_of(tv) in EXPONENTIALS for tv in fusion.tensors)
    guards = (guard for guard in fusion.sizes.guards if isinstance(guard, Equal) and may_chain)
    sides = ([fusion.sizes.resolve(side) for side in guard.args] for guard in guards)
    products = (a * b for a, b in sides if not (a.vars and b.vars) and is_product(a * b))
    factors = [var for product in products if len(product.args) > 1 for var in _in_order(product.vars)]

    def decide(sizes: SizeClass) -> tuple[tuple[Var, int], ...]:
        return tuple((var, sizes[var]) for var in factors if var in sizes and sizes.is_exact(var))

    def apply(values: tuple[tuple[Var, int], ...]) -> Fusion:
        return copy_fusion(fusion, {var: algebra.expr(value) for var, value in values})

    return Sized(decide, apply) if factors and options.forms_chains else fusion
