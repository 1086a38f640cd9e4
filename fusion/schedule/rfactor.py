"""Turns one reduction into two."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import TRUE, Expr
from tilefuse.fusion.ir.nodes import Factored, IndexMap, MmaOp, Reduction, broadcast_index, rebuild
from tilefuse.fusion.ir.scalars import identity
from tilefuse.fusion.schedule.domain import IterDomain, walk_back

if TYPE_CHECKING:
    from tilefuse.fusion.ir.tensor import TensorView


def rfactor(tv: TensorView, first: Sequence[IterDomain]) -> TensorView:
    """Define `partial[*tv.axes, *kept, *first]`, which reduces `first`. `tv` then reduces `kept`."""
    op, fusion = tv.definition, tv.fusion
    assert isinstance(op, Reduction | MmaOp)
    function = op.function if isinstance(op, Reduction) else "add"
    reduced = tv.reduced_loops
    kept = [axis for axis in reduced if axis not in first]
    axes = [*tv.axes, *kept, *first]
    steps = [step for step in tv.transforms if step.inputs[0] in tv.reducing]

    def padded(operand: TensorView) -> TensorView:
        """The operand over the new axes, with the identity where a split overshoots."""
        read = dict(
            zip(tv.logical, broadcast_index(operand, [axis.index for axis in tv.logical]), strict=False)
        )
        shape = [
            axis.extent if axis in reduced or read.get(axis, 0) != 0 else algebra.expr(1) for axis in axes
        ]

        def source(*index: Expr) -> list[Expr]:
            at = walk_back(steps, dict(zip(axes, index, strict=True)))
            valid = algebra.all_of(step.valid(at) for step in steps)
            return [*broadcast_index(operand, [at[axis] for axis in tv.logical]), valid]

        both = IndexMap.build(shape, source)
        valid = None if both.results[-1] == TRUE else IndexMap(both.axes, both.results[-1:])
        index = IndexMap(both.axes, both.results[:-1])
        view = Factored((operand,), index, valid, identity(function, operand.dtype))
        return fusion.add(view, shape, operand.dtype, name=f"{operand.name}_terms", location=tv.location)

    partial = fusion.add(
        rebuild(op, [padded(operand) for operand in op.operands]),
        [axis.extent for axis in axes],
        tv.dtype,
        reduced=range(len(axes) - len(first), len(axes)),
        name=f"{tv.name}_partial",
        location=tv.location,
    )
    for new, old in zip(partial.logical, axes, strict=True):
        new.named(old.name)
    tv.transforms = [step for step in tv.transforms if step not in steps]
    tv.own_loops = [axis for axis in tv.own_loops if axis not in first]
    tv.logical, tv.reduction_axes = (*tv.axes, *kept), tuple(kept)
    fusion.define(tv, Reduction(function, (partial,)))
    return partial
