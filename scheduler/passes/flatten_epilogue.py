"""Rewrites an epilogue that reduces so that all of it has the accumulator's axes.

Views then remain only on its inputs and its outputs, and each reduction folds whole axes of the accumulator.
"""

from __future__ import annotations

from collections.abc import Hashable

from tilefuse.fusion.index.expr import ONE, ZERO
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import Copy, CopyOp, Reduction, broadcast_index
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.scheduler.analysis.access import own_element
from tilefuse.scheduler.analysis.accumulator_map import Frame
from tilefuse.scheduler.analysis.specialize import copy_fusion
from tilefuse.scheduler.passes.sink_views import Puller, viewed


def flattened(segment: Fusion) -> Fusion:
    if not any(isinstance(tv.definition, Reduction) for tv in segment.graph):
        return segment
    fusion = copy_fusion(segment)
    frame, axes = Frame.of(fusion), fusion.mmas[0].axes
    puller = Puller(axes)
    puller.given = {mma: mma for mma in fusion.mmas}
    known: dict[Hashable, TensorView] = {}
    for tv in fusion.tensors:
        if isinstance(op := tv.definition, Reduction):
            (operand,) = op.operands
            flat = puller.pull(operand, broadcast_index(operand, frame.element(tv)))
            key = op.function, id(flat), frame.reduced(tv)  # a mean and a variance each spell the same sum
            if key not in known:
                known[key] = folded(op.function, flat, [axis in frame.reduced(tv) for axis in axes], tv)
            puller.given[tv] = known[key]
    values = [puller.pull(out.operands[0], frame.element(out)) for out in fusion.outputs]
    places = [frame.place(out) for out in fusion.outputs]
    for out, value, place in zip(fusion.outputs, values, places, strict=True):
        assert place is not None
        index = broadcast_index(value, [place.get(axis, ZERO) for axis in axes])
        if value.extents != out.extents or index != own_element(out.axes):
            value = viewed(value, out.axes, index, out.extents)
        fusion.define(out, CopyOp(Copy.Plain, (value,)))
    return copy_fusion(fusion)


def folded(function: str, x: TensorView, reduces: list[bool], like: TensorView) -> TensorView:
    """A reduction of `x` that keeps the reduced axes, with size 1."""
    places = [d for d, is_reduced in enumerate(reduces) if is_reduced]
    total = x.fusion.add(
        Reduction(function, (x,)),
        x.extents,
        like.dtype,
        reduced=places,
        name=like.name,
        location=like.location,
    )
    shape = [ONE if axis.is_reduction else axis.extent for axis in total.logical]
    return viewed(total, total.logical, own_element(total.axes), shape)
