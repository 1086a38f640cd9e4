"""Factors one reduction into two."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import TRUE, ZERO, Expr
from tilefuse.fusion.ir.nodes import Factored, IndexMap, MmaOp, Pointwise, Reduction, broadcast_index, rebuild
from tilefuse.fusion.ir.scalars import identity
from tilefuse.fusion.ir.traverse import resolve
from tilefuse.fusion.schedule.domain import IterDomain, Split, Transform, walk_back

if TYPE_CHECKING:
    from tilefuse.fusion.ir.tensor import TensorView


def rfactor(tv: TensorView, first: Sequence[IterDomain]) -> TensorView:
    """Defines `partial[*tv.axes, *kept, *first]`, which reduces `first`. `tv` then reduces `kept`.

    The block scales of a product multiply the partial sums, if `first` stays within one block.
    """
    op, fusion = tv.definition, tv.fusion
    assert isinstance(op, Reduction | MmaOp)
    function = op.function if isinstance(op, Reduction) else "add"
    reduced = tv.reduced_loops
    kept = [axis for axis in reduced if axis not in first]
    axes = [*tv.axes, *kept, *first]
    steps = [step for step in tv.transforms if step.inputs[0] in tv.reducing]

    def padded(operand: TensorView, axes: Sequence[IterDomain]) -> TensorView:
        """The operand over these axes, at 0 on the others, with the identity where a split overshoots."""
        read = dict(
            zip(tv.logical, broadcast_index(operand, [axis.index for axis in tv.logical]), strict=False)
        )
        shape = [
            axis.extent if axis in reduced or read.get(axis, 0) != 0 else algebra.expr(1) for axis in axes
        ]

        def source(*index: Expr) -> list[Expr]:
            at = walk_back(steps, dict.fromkeys(first, ZERO) | dict(zip(axes, index, strict=True)))
            valid = algebra.all_of(step.valid(at) for step in steps if _may_overshoot(step, axes, first))
            return [*broadcast_index(operand, [at[axis] for axis in tv.logical]), valid]

        both = IndexMap.build(shape, source)
        valid = None if both.results[-1] == TRUE else IndexMap(both.axes, both.results[-1:])
        index = IndexMap(both.axes, both.results[:-1])
        view = Factored((operand,), index, valid, identity(function, operand.dtype))
        return fusion.add(view, shape, operand.dtype, name=f"{operand.name}_terms", location=tv.location)

    def is_constant_in_a_part(scale: TensorView) -> bool:
        at = walk_back(steps, {axis: axis.index for axis in axes})
        element = resolve(scale, broadcast_index(scale, [at[axis] for axis in tv.logical])).index
        return all(i.vars.isdisjoint(axis.var for axis in first) for i in element)

    scales = op.scales if isinstance(op, MmaOp) and all(map(is_constant_in_a_part, op.scales)) else ()
    terms = tuple(padded(operand, axes) for operand in op.operands[: 2 if scales else None])
    partial = fusion.add(
        MmaOp(terms) if scales else rebuild(op, terms),
        [axis.extent for axis in axes],
        tv.dtype,
        reduced=range(len(axes) - len(first), len(axes)),
        name=f"{tv.name}_partial",
        location=tv.location,
    )
    term = partial
    if scales:
        of_parts = tuple(padded(scale, [*tv.axes, *kept]) for scale in scales)
        both = fusion.add(Pointwise("mul", of_parts), partial.extents, tv.dtype, name="scale")
        term = fusion.add(Pointwise("mul", (partial, both)), partial.extents, tv.dtype, name="scaled")
    for new, old in zip(partial.logical, axes, strict=True):
        new.named(old.name)
    tv.transforms = [step for step in tv.transforms if step not in steps]
    tv.own_loops = [axis for axis in tv.own_loops if axis not in first]
    tv.logical, tv.reduction_axes = (*tv.axes, *kept), tuple(kept)
    fusion.define(tv, Reduction(function, (term,)))
    return partial


def _may_overshoot(step: Transform, axes: Sequence[IterDomain], first: Sequence[IterDomain]) -> bool:
    """False for a split whose inner axis stays at its start, and whose every part starts inside the whole."""
    if not isinstance(step, Split) or step.inner in axes or step.inner not in first:
        return True
    return step.outer.extent != algebra.ceildiv(step.whole.extent, step.inner.extent)
