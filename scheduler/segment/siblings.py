"""Finds the matrix products that have an operand in common, however each of them spells it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import Equal, Expr, Var
from tilefuse.fusion.index.sizes import is_product
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import Constant, CopyOp, Pointwise, View, broadcast_index
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.scheduler.analysis.access import Element, Sizes, own_element, source_of

MAX_SIBLINGS = 4  # more accumulators would each be too narrow for the tensor cores
DEEPEST = 4  # pointwise ops, such as a cast, that two products may each have repeated


def _through_views(tv: TensorView, index: Element) -> tuple[TensorView, Element, list[object]]:
    padding: list[object] = []
    while isinstance(op := tv.definition, View | CopyOp):
        if isinstance(op, View):
            padding += [] if op.valid is None else [(op.valid_at(index), op.fill)]
            index = op.index(index)
        tv = tv.operands[0]
    return tv, index, padding


def _are_one_value(a: TensorView, i: Element, b: TensorView, j: Element, depth: int) -> bool:
    (a, i, a_padding), (b, j, b_padding) = _through_views(a, i), _through_views(b, j)
    if a_padding != b_padding or a.dtype is not b.dtype:
        return False
    if a is b:
        return i == j
    match a.definition, b.definition:
        case Constant(first), Constant(second):
            return repr(first) == repr(second)
        case Pointwise(f, xs), Pointwise(g, ys) if f == g and depth:
            return all(
                _are_one_value(x, broadcast_index(x, i), y, broadcast_index(y, j), depth - 1)
                for x, y in zip(xs, ys, strict=True)
            )
    return False


def common_operand(first: Sequence[TensorView], second: Sequence[TensorView]) -> int | None:
    """The place at which two products' operands are the same matrix, if there is just one."""
    if len(first) != len(second) or len(first) > 3:  # scales leave no registers for a second product
        return None
    slots = [
        slot
        for slot, (a, b) in enumerate(zip(first, second, strict=True))
        if a.extents == b.extents and _are_one_value(a, own_element(a.axes), b, own_element(a.axes), DEEPEST)
    ]
    has_other_groups = len(first) == 3 and 2 not in slots
    slots = [slot for slot in slots if slot < 2]
    return slots[0] if len(slots) == 1 and not has_other_groups else None


def same_shape(first: TensorView, second: TensorView) -> bool:
    def shape(mma: TensorView) -> list[object]:
        axes = [(axis.extent, axis.is_reduction) for axis in mma.logical]
        return [mma.dtype, axes, *((operand.dtype, operand.extents) for operand in mma.operands)]

    return shape(first) == shape(second)


def rival_widths(fusion: Fusion) -> list[tuple[Var, Var]]:
    """Pairs of sizes that keep work out of one kernel unless they are equal, as Q's and K's N do."""
    resolve = fusion.sizes.resolve
    families: dict[TensorView, list[TensorView]] = {}
    for mma in fusion.mmas:
        for operand in mma.operands:
            source = source_of(operand, lambda tv: len(tv.operands) == 1 and not tv.reduction_axes)
            families.setdefault(source, []).append(mma)
    pairs: dict[tuple[Var, Var], None] = {}
    for first, second in (pair for family in families.values() for pair in itertools.combinations(family, 2)):
        if (
            len(first.axes) == len(second.axes)
            and common_operand(first.operands, second.operands) is not None
        ):
            for a, b in zip(first.extents, second.extents, strict=True):
                for own, other in itertools.product(a.vars - b.vars, b.vars - a.vars):
                    if algebra.substitute(b, {other: own}) == a:
                        pairs[own, other] = None
    # Of `A * B == C * D`, as after two tensors are flattened, tracing keeps both spellings.
    for guard in fusion.sizes.guards if families else ():
        if (
            isinstance(guard, Equal)
            and is_product(a := resolve(guard.a))
            and is_product(b := resolve(guard.b))
        ):
            these, those = (
                sorted(own, key=lambda var: var.key) for own in (a.vars - b.vars, b.vars - a.vars)
            )
            pairs |= dict.fromkeys(itertools.product(these, those))
    return list(pairs)


def equal_widths(rivals: Sequence[tuple[Var, Var]], sizes: Sizes) -> dict[Var, Expr]:
    """For each size that equals a rival, the one that stands for them all."""
    leaders: dict[Var, Var] = {}
    for a, b in rivals:
        a, b = leaders.get(a, a), leaders.get(b, b)
        if a != b and algebra.evaluate(a, sizes) == algebra.evaluate(b, sizes):
            leaders = {var: a if leader == b else leader for var, leader in leaders.items()} | {b: a}
    return dict(leaders)
