"""Sinks views through pointwise ops, so that a whole computation runs over one set of axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilefuse.fusion.index.expr import ONE
from tilefuse.fusion.ir.nodes import CopyOp, Element, Pointwise, View, broadcast_index
from tilefuse.fusion.ir.rewrite import Rewriter
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ir.traverse import own_element
from tilefuse.fusion.schedule.domain import IterDomain


class ViewSinker:
    """Rewrites elements of old tensors as new tensors over `axes`, of size 1 on those they do not depend on.

    Views sink through the tensors that `passes`, and stop at the others.
    """

    def __init__(
        self,
        new: Rewriter,
        axes: Sequence[IterDomain],
        passes: Callable[[TensorView], bool] = lambda tv: True,
    ) -> None:
        self._new, self._axes, self._passes = new, axes, passes
        self.given: dict[TensorView, TensorView] = {}  # what stands for these tensors wherever they are read
        self._known: dict[tuple[int, Element], TensorView] = {}

    def element(self, tv: TensorView, index: Element) -> TensorView:
        """A tensor that holds `tv[index]`, and whose only views are of loads and other leaves."""
        if tv in self.given:
            return self.given[tv]
        if (id(tv), index) not in self._known:
            self._known[id(tv), index] = self._define(tv, index)
        return self._known[id(tv), index]

    def leaf(self, x: TensorView, index: Element) -> TensorView:
        """One view, or none, of a tensor of the new fusion."""
        if not x.axes:
            return x
        used = {var for i in index for var in i.vars}
        shape = tuple(axis.extent if axis.var in used else ONE for axis in self._axes)
        is_in_place = x.extents == shape and index == broadcast_index(x, own_element(self._axes))
        return x if is_in_place else self._new.view_over(x, self._axes, index, shape)

    def _define(self, tv: TensorView, index: Element) -> TensorView:
        match tv.definition if self._passes(tv) else None:
            case View((operand,), valid=None) as view:
                return self.element(operand, view.index(index))
            case CopyOp(_, (operand,)):
                return self.element(operand, index)
            case Pointwise(function, operands):
                values = [self.element(x, broadcast_index(x, index)) for x in operands]
                return self._new.like(tv).apply(function, *values, to=tv.dtype)
        return self.leaf(self._new[tv], index)
