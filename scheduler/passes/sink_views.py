"""Moves views down through pointwise ops, so that a whole computation runs over one set of axes."""

from __future__ import annotations

from collections.abc import Sequence

from tilefuse.fusion.dtypes import DataType
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import ONE, Expr
from tilefuse.fusion.ir.nodes import CopyOp, IndexMap, Pointwise, View, broadcast_index
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.schedule.domain import IterDomain
from tilefuse.scheduler.analysis.access import Element, own_element


def viewed(tv: TensorView, axes: Sequence[IterDomain], index: Element, shape: Sequence[Expr]) -> TensorView:
    """A view with `shape` that holds `tv[index]`, where `index` is in the variables of `axes`."""

    def source(*position: Expr) -> list[Expr]:
        values = {axis.var: i for axis, i in zip(axes, position, strict=True)}
        return [algebra.substitute(i, values) for i in index]

    view = View("regroup", (tv,), IndexMap.build(shape, source))
    return tv.fusion.add(view, shape, tv.dtype, name=tv.name, location=tv.location)


def applied(
    function: str, operands: Sequence[TensorView], like: TensorView, dtype: DataType | None = None
) -> TensorView:
    """A Pointwise with the name and the source line of `like`, and by default its type."""
    sizes = zip(*(x.extents for x in operands if x.axes), strict=True)
    shape = [next((size for size in column if size != 1), ONE) for column in sizes]
    op = Pointwise(function, tuple(operands))
    return like.fusion.add(op, shape, dtype or like.dtype, name=like.name, location=like.location)


class Puller:
    """Adds tensors over `axes` to a fusion. Each has size 1 on the axes that it does not depend on."""

    def __init__(self, axes: Sequence[IterDomain]) -> None:
        self.axes = axes
        self.given: dict[TensorView, TensorView] = {}  # what stands for these tensors wherever they are read
        self._known: dict[tuple[int, Element], TensorView] = {}

    def pull(self, tv: TensorView, index: Element) -> TensorView:
        """A tensor that holds `tv[index]`, and whose only views are of loads and other leaves."""
        if tv in self.given:
            return self.given[tv]
        if (id(tv), index) not in self._known:
            self._known[id(tv), index] = self._define(tv, index)
        return self._known[id(tv), index]

    def leaf(self, tv: TensorView, index: Element) -> TensorView:
        if not tv.axes:
            return tv
        used = {var for i in index for var in i.vars}
        shape = tuple(axis.extent if axis.var in used else ONE for axis in self.axes)
        is_in_place = tv.extents == shape and index == broadcast_index(tv, own_element(self.axes))
        return tv if is_in_place else viewed(tv, self.axes, index, shape)

    def _define(self, tv: TensorView, index: Element) -> TensorView:
        match tv.definition:
            case View(_, (operand,), valid=None) as view:
                return self.pull(operand, view.index(index))
            case CopyOp(_, (operand,)):
                return self.pull(operand, index)
            case Pointwise(function, operands):
                return applied(function, [self.pull(x, broadcast_index(x, index)) for x in operands], tv)
        return self.leaf(tv, index)
