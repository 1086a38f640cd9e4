"""Rewrites an epilogue that reduces so that all of it has the accumulator's axes.

Views then remain only on its inputs and its outputs, and each reduction folds whole axes of the accumulator.
"""

from __future__ import annotations

from collections.abc import Hashable

from tilefuse.fusion.index.expr import ZERO
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import Reduction, broadcast_index
from tilefuse.fusion.ir.rewrite import Rewriter
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ir.traverse import own_element
from tilefuse.scheduler.analysis.accumulator_map import AccumulatorMap
from tilefuse.scheduler.passes.sink_views import ViewSinker


def flatten_epilogue(segment: Fusion) -> Fusion:
    if not any(isinstance(tv.definition, Reduction) for tv in segment.tensors):
        return segment
    frame, axes, new = AccumulatorMap.of(segment), segment.mmas[0].axes, Rewriter(segment)
    for tv in segment.inputs:
        new.add_input(tv)
    sinker = ViewSinker(new, axes)
    sinker.given = {mma: new[mma] for mma in segment.mmas}
    known: dict[Hashable, TensorView] = {}
    for tv in segment.tensors:
        if isinstance(op := tv.definition, Reduction):
            (operand,) = op.operands
            flat = sinker.element(operand, broadcast_index(operand, frame.element(tv)))
            reduced = [d for d, axis in enumerate(axes) if axis in frame.reduced(tv)]
            key = op.function, id(flat), *reduced  # a mean and a variance each hold the same sum
            if key not in known:
                known[key] = new.like(tv).reduce_keeping_axes(op.function, flat, reduced, tv.dtype)
            sinker.given[tv] = known[key]
    values = [sinker.element(out.operands[0], frame.element(out)) for out in segment.outputs]
    for out, value in zip(segment.outputs, values, strict=True):
        place = frame.place(out)
        assert place is not None and out.memory is not None
        index = broadcast_index(value, [place.get(axis, ZERO) for axis in axes])
        if value.extents != out.extents or index != own_element(out.axes):
            value = new.view_over(value, out.axes, index, out.extents)
        new.fusion.add_output(value, out.memory, out.name)
    new.fusion.prune()
    return new.fusion
