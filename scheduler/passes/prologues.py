"""Rewrites a computed operand so that a matmul's kernel can compute it on its way to the tensor cores.

Views move down through the pointwise ops, to the tensors in memory. Those that are as large as the operand
are marked, by a view of the kind "staged", for the kernel to bring through shared memory. Smaller ones are
read through one view of the kind "beside".
"""

from __future__ import annotations

from collections.abc import Callable

from tilefuse.fusion.dtypes import DataType
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import ONE, Expr, FloorDiv, Var
from tilefuse.fusion.ir.builder import replaced
from tilefuse.fusion.ir.nodes import Constant, IndexMap, Iota, Op, Pointwise, View, broadcast_index, rebuild
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.scheduler.analysis.access import Element, cone, own_element, source_of
from tilefuse.scheduler.passes.sink_views import applied

MAX_OPS = 48  # more could not be repeated for every tile at a profit
PACKINGS = (2, 4, 8)  # how many elements along K may come from one stored word
SMALLEST_GROUP = 16  # elements along K that share a value, from which the threads load it themselves


class Prologue:
    """`operand` equals the one that was given. `staged` are the views that the kernel is to load."""

    def __init__(
        self, operand: TensorView, side: list[int], k: int, is_given: Callable[[TensorView], bool]
    ) -> None:
        """`side` and `k` are places of the operand's axes. Tensors that are given will lie in memory."""
        self._fusion, self._side, self._k, self._is_given = operand.fusion, side, k, is_given
        self._known: dict[tuple[int, int], TensorView] = {}
        self._leaves: dict[TensorView, TensorView] = {}
        self.staged: list[TensorView] = []
        self.is_possible = True
        self.operand = self._marked(self._pushed(operand))
        self.is_possible &= bool(self.staged) and self.operand.extents == operand.extents

    @staticmethod
    def sources(operand: TensorView, is_given: Callable[[TensorView], bool]) -> list[TensorView] | None:
        """The given tensors behind the operand, unless it takes more than a few views and pointwise ops."""
        tensors = cone([operand], is_given)
        steps = [tv.definition for tv in tensors if not is_given(tv)]
        is_simple = all(isinstance(op, View | Pointwise | Constant | Iota) for op in steps)
        count = sum(isinstance(op, Pointwise) for op in steps)
        return list(filter(is_given, tensors)) if is_simple and 0 < count <= MAX_OPS else None

    def _is_computed(self, tv: TensorView) -> bool:
        return isinstance(tv.definition, Pointwise) and bool(tv.axes) and not self._is_given(tv)

    def _add(self, op: Op, shape: list[Expr], like: TensorView) -> TensorView:
        return self._fusion.add(op, shape, like.dtype, name=like.name, location=like.location)

    def _pushed(self, tv: TensorView) -> TensorView:
        if (id(tv), 0) not in self._known:
            op, result = tv.definition, tv
            if isinstance(op, Pointwise) and self._is_computed(tv):
                result = applied(op.function, list(map(self._pushed, op.operands)), tv)
            elif isinstance(op, View) and not self._is_given(tv):
                source = self._pushed(op.operands[0])
                result = (
                    self._masked(tv, op, self._through(tv, op, source)) if self._is_computed(source) else tv
                )
            self._known[id(tv), 0] = result
        return self._known[id(tv), 0]

    def _through(self, tv: TensorView, view: View, x: TensorView) -> TensorView:
        """The view of `x`, which broadcasts to the view's operand. It is anything where it is not valid."""
        if not x.axes:
            return x
        if (id(tv), id(x)) not in self._known:
            if isinstance(op := x.definition, Pointwise) and self._is_computed(x):
                result = applied(op.function, [self._through(tv, view, y) for y in op.operands], x)
            elif x.extents == view.operands[0].extents:
                result = self._add(rebuild(view, [x]), list(tv.extents), x)
            else:
                result = self._narrow_view(tv, view, x)
            self._known[id(tv), id(x)] = result
        return self._known[id(tv), id(x)]

    def _narrow_view(self, tv: TensorView, view: View, x: TensorView) -> TensorView:
        def index(*position: Expr) -> Element:
            return broadcast_index(x, view.index(position))

        def inside(*position: Expr) -> list[Expr]:
            return [algebra.all_of(map(algebra.within, index(*position), x.extents))]

        used = {var for i in index(*own_element(tv.axes)) for var in i.vars}
        shape = [axis.extent if axis.var in used else ONE for axis in tv.axes]
        valid = view.valid and IndexMap.build(shape, inside)
        return self._add(View("regroup", (x,), IndexMap.build(shape, index), valid), shape, x)

    def _masked(self, tv: TensorView, view: View, x: TensorView) -> TensorView:
        """Padding stays what it was, whatever the ops would have made of it."""
        if view.valid is None:
            return x
        inside = self._fusion.add(Iota(view.valid), tv.extents, DataType.Bool, name="inside")
        return applied("where", [inside, x, self._fusion.add(Constant(view.fill), (), tv.dtype)], tv)

    def _marked(self, tv: TensorView) -> TensorView:
        if tv not in self._leaves:
            if isinstance(op := tv.definition, Pointwise) and self._is_computed(tv):
                self._leaves[tv] = applied(op.function, list(map(self._marked, op.operands)), tv)
            else:
                self._leaves[tv] = self._leaf(tv)
        return self._leaves[tv]

    def _leaf(self, tv: TensorView) -> TensorView:
        views = [
            x for x in cone([tv], self._is_given) if isinstance(x.definition, View) and not self._is_given(x)
        ]
        source = source_of(tv, lambda x: any(x is view for view in views))
        if not tv.axes or not self._is_given(source):
            return tv

        def index(position: list[Expr]) -> Element:
            element = tuple(position)
            for view in reversed(views):
                assert isinstance(view.definition, View)
                element = view.definition.index(element)
            return element

        own, k = list(own_element(tv.axes)), self._k
        used = {var for i in index(own) for var in i.vars}
        is_padded = any(isinstance(x.definition, View) and x.definition.valid for x in views)

        def repeats(count: int) -> bool:
            word, part = Var("word", algebra.ceildiv(tv.extents[k], count)), Var("part", count)
            return not any(part in i.vars for i in index(replaced(own, k, word * count + part)))

        is_matrix = tv.axes[k].var in used and any(tv.axes[d].var in used for d in self._side)
        if not is_matrix or repeats(SMALLEST_GROUP) or _divides_by_a_size(index(own), tv.axes[k].var):
            view = View("beside", (source,), IndexMap.build(tv.extents, lambda *i: index(list(i))))
            return tv if is_padded else self._add(view, list(tv.extents), tv)
        packing = max([1, *filter(repeats, PACKINGS)])
        if packing == 1:
            self.staged.append(self._add(View("staged", (tv,), _identity(tv)), list(tv.extents), tv))
            return self.staged[-1]
        self.is_possible &= not is_padded
        shape = replaced(tv.extents, k, algebra.ceildiv(tv.extents[k], packing))
        words = IndexMap.build(shape, lambda *i: index(replaced(i, k, i[k] * packing)))
        self.staged.append(self._add(View("staged", (source,), words), shape, tv))
        spread = IndexMap.build(tv.extents, lambda *i: replaced(i, k, i[k] // packing))
        return self._add(View("packed", (self.staged[-1],), spread), list(tv.extents), tv)


def _identity(tv: TensorView) -> IndexMap:
    return IndexMap.build(tv.extents, lambda *index: index)


def _divides_by_a_size(index: Element, k: Var) -> bool:
    """Whether K is only used in whole groups, whose length is not known until run time."""
    groups = {node for i in index for node in i.walk() if isinstance(node, FloorDiv) and node.b.vars}
    return bool(groups) and sum(node == k for i in index for node in i.walk()) == sum(
        node in groups and node.args[0] == k for i in index for node in i.walk()
    )
