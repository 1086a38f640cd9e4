"""Rewrites a computed operand so that a matmul's kernel can compute it on its way to the tensor cores.

Views move down through the pointwise ops, to the tensors in memory. Those that are as large as the operand
get a `Staged` view, for the kernel to bring through shared memory. Smaller ones are read through one
`Unstaged`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Mapping, Sequence

from tilefuse.fusion.dtypes import DataType
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import ONE, Expr, FloorDiv, Var
from tilefuse.fusion.ir.builder import Builder, replaced
from tilefuse.fusion.ir.nodes import (
    Constant,
    Element,
    IndexMap,
    Iota,
    Op,
    Pointwise,
    Staged,
    Unstaged,
    View,
    broadcast_index,
    rebuild,
)
from tilefuse.fusion.ir.rewrite import Rewriter
from tilefuse.fusion.ir.tensor import Strided, TensorView
from tilefuse.fusion.ir.traverse import backward_slice, own_element, resolve

MAX_OPS = 48  # more could not be repeated for every tile at a profit
PACKINGS = (2, 4, 8)  # how many elements along K may come from one stored word
SHUFFLED_RUN = 32  # elements along K that may lie in their words in any order
SMALLEST_GROUP = 16  # elements along K that share a value, from which the threads load it themselves


def prologue_sources(factor: TensorView, is_given: Callable[[TensorView], bool]) -> list[TensorView] | None:
    """The given tensors behind the factor, unless it takes more than a few views and pointwise ops."""
    tensors = backward_slice([factor], lambda tv: is_given(tv) or bool(tv.reduction_axes))
    steps = [tv.definition for tv in tensors if not is_given(tv)]
    is_simple = all(isinstance(op, View | Pointwise | Constant | Iota) for op in steps)
    count = sum(isinstance(op, Pointwise) for op in steps)
    return list(filter(is_given, tensors)) if is_simple and 0 < count <= MAX_OPS else None


def sink_into_prologue(
    factor: TensorView,
    layouts: Mapping[TensorView, Strided],
    side: list[int],
    k: int,
    rounded: Container[TensorView],
) -> TensorView | None:
    """The factor as a prologue, in a fusion of its own whose inputs are the tensors with these layouts.

    `side` and `k` are places of the factor's axes. The result is None if no kernel could compute it.
    """
    new = Rewriter(factor.fusion)
    for tv, memory in layouts.items():
        new.add_input(tv, memory if tv.operands else None)
    for tv in backward_slice([factor], layouts.__contains__):
        if tv in rounded and tv not in layouts:
            new.known[tv] = new.apply("cast", new.copy(tv))
    prologue = _Prologue(new, side, k)
    result = prologue.marked(prologue.pushed(new[factor]))
    is_possible = prologue.has_staged and not prologue.has_padded_words and result.extents == factor.extents
    return result if is_possible else None


def _is_computed(tv: TensorView) -> bool:
    return isinstance(tv.definition, Pointwise) and bool(tv.axes)


class _Prologue:
    def __init__(self, new: Builder, side: list[int], k: int) -> None:
        self._new, self._side, self._k = new, side, k
        self._known: dict[tuple[int, int], TensorView] = {}
        self._leaves: dict[TensorView, TensorView] = {}
        self.has_staged = self.has_padded_words = False

    def _apply(self, like: TensorView, function: str, operands: Sequence[TensorView]) -> TensorView:
        return self._new.like(like).apply(function, *operands, to=like.dtype)

    def _add(self, op: Op, shape: Sequence[Expr], like: TensorView) -> TensorView:
        return self._new.like(like).add(op, shape, like.dtype)

    def pushed(self, tv: TensorView) -> TensorView:
        if (id(tv), 0) not in self._known:
            op, result = tv.definition, tv
            if isinstance(op, Pointwise) and _is_computed(tv):
                result = self._apply(tv, op.function, list(map(self.pushed, op.operands)))
            elif isinstance(op, View):
                source = self.pushed(op.operands[0])
                result = self._masked(tv, op, self._through(tv, op, source)) if _is_computed(source) else tv
            self._known[id(tv), 0] = result
        return self._known[id(tv), 0]

    def _through(self, tv: TensorView, view: View, x: TensorView) -> TensorView:
        """The view of `x`, which broadcasts to the view's operand. It is anything where it is not valid."""
        if not x.axes:
            return x
        if (id(tv), id(x)) not in self._known:
            if isinstance(op := x.definition, Pointwise) and _is_computed(x):
                result = self._apply(x, op.function, [self._through(tv, view, y) for y in op.operands])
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
        return self._add(View((x,), IndexMap.build(shape, index), valid), shape, x)

    def _masked(self, tv: TensorView, view: View, x: TensorView) -> TensorView:
        """Padding stays what it was, whatever the ops would have made of it."""
        if view.valid is None:
            return x
        inside = self._new.like(tv, "inside").add(Iota(view.valid), tv.extents, DataType.Bool)
        return self._apply(tv, "where", [inside, x, self._add(Constant(view.fill), (), tv)])

    def marked(self, tv: TensorView) -> TensorView:
        if tv not in self._leaves:
            if isinstance(op := tv.definition, Pointwise) and _is_computed(tv):
                self._leaves[tv] = self._apply(tv, op.function, list(map(self.marked, op.operands)))
            else:
                self._leaves[tv] = self._leaf(tv)
        return self._leaves[tv]

    def _leaf(self, tv: TensorView) -> TensorView:
        found = resolve(tv)
        source, own, k = found.base, list(own_element(tv.axes)), self._k
        if not tv.axes or source.definition is not None:
            return tv

        def index(position: list[Expr]) -> Element:
            return resolve(tv, position).index

        used = {var for i in found.index for var in i.vars}
        is_padded = any(view.valid for view, _ in found.views)

        def repeats(count: int) -> bool:
            word, part = Var("word", algebra.ceildiv(tv.extents[k], count)), Var("part", count)
            return not any(part in i.vars for i in index(replaced(own, k, word * count + part)))

        is_matrix = tv.axes[k].var in used and any(tv.axes[d].var in used for d in self._side)
        if not is_matrix or repeats(SMALLEST_GROUP) or _divides_by_a_size(index(own), tv.axes[k].var):
            view = Unstaged((source,), IndexMap.build(tv.extents, lambda *i: index(list(i))))
            return tv if is_padded else self._add(view, list(tv.extents), tv)
        packing = max([1, *filter(repeats, PACKINGS)])
        word = Var("word", algebra.ceildiv(tv.extents[k], packing))
        is_in_order = all(algebra.linear(i, [word]) for i in index(replaced(own, k, word * packing)))
        if (
            not is_in_order
            and not is_padded
            and (shuffled := self._shuffled_words(tv, source, index)) is not None
        ):
            return shuffled
        self.has_staged = True
        if packing == 1:
            return self._add(Staged((tv,), _identity(tv)), tv.extents, tv)
        self.has_padded_words |= is_padded
        shape = replaced(tv.extents, k, algebra.ceildiv(tv.extents[k], packing))
        words = IndexMap.build(shape, lambda *i: index(replaced(i, k, i[k] * packing)))
        staged = self._add(Staged((source,), words), shape, tv)
        spread = IndexMap.build(tv.extents, lambda *i: replaced(i, k, i[k] // packing))
        return self._add(View((staged,), spread), list(tv.extents), tv)

    def _shuffled_words(
        self, tv: TensorView, source: TensorView, index: Callable[[list[Expr]], Element]
    ) -> TensorView | None:
        """The leaf as a view of staged words, if each run along K has its own few words, in any order."""
        k, own = self._k, list(own_element(tv.axes))
        run, part = Var("run", algebra.ceildiv(tv.extents[k], SHUFFLED_RUN)), Var("part", SHUFFLED_RUN)
        first, at = index(replaced(own, k, 0)), index(replaced(own, k, run * SHUFFLED_RUN + part))
        moving = [d for d, pair in enumerate(zip(first, at, strict=True)) if pair[0] != pair[1]]
        for d, packing in itertools.product(moving if len(moving) == 1 else (), PACKINGS):
            word = at[d] - first[d] - run * (SHUFFLED_RUN // packing)
            is_inside = word.vars == {part} and word.lo >= 0 and word.hi < SHUFFLED_RUN // packing
            if is_inside and tv.extents[k].divisor % SHUFFLED_RUN == 0:
                break
        else:
            return None

        def start(position: Sequence[Expr]) -> Element:
            return index(replaced(position, k, 0))

        self.has_staged, shape = True, replaced(tv.extents, k, tv.extents[k] // packing)
        words = IndexMap.build(shape, lambda *i: replaced(start(i), d, start(i)[d] + i[k]))
        spread = IndexMap.build(tv.extents, lambda *i: replaced(i, k, index(list(i))[d] - start(i)[d]))
        return self._add(
            View((self._add(Staged((source,), words), shape, tv),), spread), list(tv.extents), tv
        )


def _identity(tv: TensorView) -> IndexMap:
    return IndexMap.build(tv.extents, lambda *index: index)


def _divides_by_a_size(index: Element, k: Var) -> bool:
    """Whether K is only used in whole groups, whose length is not known until run time."""
    groups = {node for i in index for node in i.walk() if isinstance(node, FloorDiv) and node.b.vars}
    return bool(groups) and sum(node == k for i in index for node in i.walk()) == sum(
        node in groups and node.args[0] == k for i in index for node in i.walk()
    )
