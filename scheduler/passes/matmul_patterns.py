"""Rewrites that give work around a matrix product the form in which its kernel can take it on."""

from __future__ import annotations

from collections.abc import Callable

import networkx as nx

from tilefuse.fusion.dtypes import DataType
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import ONE, ZERO, Expr
from tilefuse.fusion.ir.builder import logical_shape, reduced_places, replaced
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import (
    Constant,
    Gather,
    IndexMap,
    Iota,
    MmaOp,
    Op,
    Pointwise,
    Reduction,
    View,
    has_role,
    rebuild,
)
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.schedule.group_primitives import has_groups
from tilefuse.fusion.schedule.grouped import GroupedMmaOp
from tilefuse.fusion.schedule.inlining import elements_read
from tilefuse.scheduler.analysis.access import Element, cone, own_element, volume
from tilefuse.scheduler.analysis.specialize import copy_fusion
from tilefuse.scheduler.matmul.operands import unfolded
from tilefuse.scheduler.passes.flatten_epilogue import folded
from tilefuse.scheduler.passes.simplify import replace_uses
from tilefuse.scheduler.passes.sink_views import Puller, applied
from tilefuse.scheduler.plan import Options
from tilefuse.scheduler.segment.groups import is_on_tensor_cores
from tilefuse.scheduler.segment.siblings import MAX_SIBLINGS


def respelled(fusion: Fusion, options: Options) -> Fusion:
    """The fusion is modified, and a copy without the tensors that were replaced is returned."""
    count = len(fusion.graph)
    for mma in fusion.mmas:
        if type(mma.definition) is MmaOp and is_on_tensor_cores(mma, options):
            is_grouped = has_groups(mma) and 1 not in mma.extents[1:]
            for product in _slice_operands(mma.join_groups() if is_grouped else mma):
                _compare_instead_of_gathering(product)
    return fusion if len(fusion.graph) == count else copy_fusion(fusion)


def _slices(mma: TensorView) -> list[TensorView] | None:
    """The slices in which every path from the product ends, if all are pointwise."""
    found, stack, seen = [], mma.consumers, set()
    while stack:
        if (tv := stack.pop()) in seen:
            continue
        seen.add(tv)
        if has_role(tv, "slice"):
            found.append(tv)
        elif isinstance(op := tv.definition, Pointwise) or (isinstance(op, View) and op.valid is None):
            stack += tv.consumers
        else:
            return None
    return found


class _Slicer(Puller):
    """Pulls a slice down to the product, and there takes it of an operand."""

    def __init__(self, piece: TensorView, mma: TensorView, read: Element, place: int) -> None:
        """The slice reads the product at `read`, and only a part of its axis `place`."""
        super().__init__(piece.axes)
        self._mma, self._after = mma, nx.descendants(mma.fusion.graph, mma)
        walkers = [axis for axis in piece.axes if axis.var in read[place].vars]
        steps = algebra.row_major_strides(axis.extent for axis in walkers)

        def position(i: Expr) -> Expr:
            digits = {
                a.var: i // s if a is walkers[0] else i // s % a.extent
                for a, s in zip(walkers, steps, strict=True)
            }
            return algebra.substitute(read[place], digits)

        self.product = _sliced(mma, mma.logical.index(mma.axes[place]), volume(walkers), position)
        index = replaced(read, place, algebra.dot(own_element(walkers), steps))
        self.given[mma] = self.leaf(self.product, tuple(index))

    def pull(self, tv: TensorView, index: Element) -> TensorView:
        return super().pull(tv, index) if tv is self._mma or tv in self._after else self.leaf(tv, index)


def _sliced(mma: TensorView, d: int, extent: Expr, position: Callable[[Expr], Expr]) -> TensorView:
    """The product at some positions of its logical axis d."""
    fusion, location = mma.fusion, mma.location

    def part(operand: TensorView) -> TensorView:
        if operand.axes[d].is_broadcast:
            return operand
        shape = replaced(operand.extents, d, extent)
        index = IndexMap.build(shape, lambda *i: replaced(i, d, position(i[d])))
        return fusion.add(View("slice", (operand,), index), shape, operand.dtype, location=location)

    assert mma.definition is not None
    op, shape = (
        rebuild(mma.definition, list(map(part, mma.operands))),
        replaced(logical_shape(mma), d, extent),
    )
    return fusion.add(op, shape, mma.dtype, reduced=reduced_places(mma), name=mma.name, location=location)


def _slice_operands(mma: TensorView) -> list[TensorView]:
    """A product that is only used in equal slices, as a gate's and its value's, becomes one for each."""
    pieces, hint = _slices(mma) or [], mma.fusion.sizes.hint
    sizes, whole = {hint(volume(piece.axes)) or 0 for piece in pieces}, hint(volume(mma.axes)) or 0
    is_convolution = any(unfolded(operand) is not None for operand in mma.operands)
    if (
        len(sizes) != 1
        or len(pieces) > MAX_SIBLINGS
        or not 0 < sizes.pop() * len(pieces) <= whole
        or is_convolution
    ):
        return [mma]
    slicers = []
    for piece in pieces:
        read, *others = elements_read(mma, piece, own_element(piece.axes))
        place = None if others or read is None else _sliced_axis(mma, piece, read)
        if read is None or place is None or any(piece in nx.ancestors(mma.fusion.graph, p) for p in pieces):
            return [mma]
        slicers.append(_Slicer(piece, mma, read, place))
    for piece, slicer in zip(pieces, slicers, strict=True):
        value = slicer.pull(piece, own_element(piece.axes))
        if value.extents == piece.extents:
            replace_uses(piece, value)
    return [slicer.product for slicer in slicers]


def _sliced_axis(mma: TensorView, piece: TensorView, read: Element) -> int | None:
    """The place of the product's axis that is walked in part, by axes of the slice that walk no other."""
    hint = mma.fusion.sizes.hint
    for d, (axis, position) in enumerate(zip(mma.axes, read, strict=True)):
        walkers = [own for own in piece.axes if own.var in position.vars]
        is_alone = all(sum(own.var in i.vars for i in read) == 1 for own in walkers)
        if not walkers or not is_alone or hint(volume(walkers)) == hint(axis.extent):
            continue
        # Rows with gaps between them are copied first, which must cost less than storing the product.
        is_cheap = (hint(volume(mma.reduction_axes) * axis.extent - volume(mma.axes)) or 0) < 0
        is_strided = len(walkers) == 1 and algebra.linear(position, [walkers[0].var]) is not None
        moves_groups = isinstance(mma.definition, GroupedMmaOp) and d == 0
        return d if (is_strided or is_cheap) and not moves_groups else None
    return None


def _compare_instead_of_gathering(mma: TensorView) -> None:
    """Pick one element of each row by a masked sum, where the rows are reduced anyway, as in a loss."""
    full, stack = {mma}, [mma]
    while stack:
        for tv in stack.pop().consumers:
            is_plain = isinstance(op := tv.definition, Pointwise) or (
                isinstance(op, View) and op.valid is None
            )
            if is_plain and tv not in full and volume(tv.axes) == volume(mma.axes):
                full.add(tv)
                stack.append(tv)
    users = {tv for member in full for tv in member.consumers if tv.operands[0] in full}
    if len(full) > 1 and {Reduction, Gather} <= {type(tv.definition) for tv in users}:
        for tv in filter(users.__contains__, mma.fusion.tensors):
            op = tv.definition
            if type(op) is Gather and tv.extents == tuple(replaced(op.operands[0].extents, op.dim, 1)):
                replace_uses(tv, _Picker(tv, op, full).result())


class _Picker:
    def __init__(self, gather: TensorView, op: Gather, full: set[TensorView]) -> None:
        self._gather, self._dim, self._full = gather, op.dim, full
        self._source, self._known = op.operands[0], dict[TensorView, TensorView]()
        self._index = self._apply("convert", [op.operands[1]], DataType.Int)

    def _add(self, op: Op, shape: list[Expr], dtype: DataType) -> TensorView:
        return self._gather.fusion.add(
            op, shape, dtype, name=self._gather.name, location=self._gather.location
        )

    def _apply(self, function: str, operands: list[TensorView], dtype: DataType) -> TensorView:
        return applied(function, operands, self._gather, dtype)

    def _number(self, value: Expr) -> TensorView:
        return self._add(Iota(IndexMap.build((), lambda: [value])), [], DataType.Int)

    def result(self) -> TensorView:
        """It is zero where the index is out of range, as a gather is."""
        index, dtype = self._index, self._gather.dtype
        above = self._apply("ge", [index, self._number(ZERO)], DataType.Bool)
        below = self._apply("lt", [index, self._number(self._source.extents[self._dim])], DataType.Bool)
        inside = self._apply("bitwise_and", [above, below], DataType.Bool)
        return self._apply(
            "where", [inside, self._picked(self._source), self._add(Constant(0), [], dtype)], dtype
        )

    def _picked(self, tv: TensorView) -> TensorView:
        if not tv.axes or tv.axes[self._dim].is_broadcast:
            return tv
        if tv not in self._known:
            op = tv.definition
            if isinstance(op, Pointwise) and self._waits(tv):
                self._known[tv] = self._apply(op.function, list(map(self._picked, op.operands)), tv.dtype)
            else:
                self._known[tv] = self._summed(tv)
        return self._known[tv]

    def _waits(self, tv: TensorView) -> bool:
        """Whether it needs a reduction of the rows, as a log-softmax does. Then its operands are picked."""
        before = cone([tv], lambda x: bool(x.reduction_axes))
        return any(isinstance(x.definition, Reduction) and x.operands[0] in self._full for x in before)

    def _summed(self, tv: TensorView) -> TensorView:
        dim, dtype = self._dim, tv.dtype.compute
        line = replaced([ONE] * len(tv.axes), dim, tv.extents[dim])
        positions = self._add(Iota(IndexMap.build(line, lambda *i: [i[dim]])), line, DataType.Int)
        is_picked = self._apply("eq", [positions, self._index], DataType.Bool)
        terms = self._apply(
            "where",
            [is_picked, self._apply("convert", [tv], dtype), self._add(Constant(0), [], dtype)],
            dtype,
        )
        total = folded("add", terms, [d == dim for d in range(len(tv.axes))], terms)
        return self._apply("convert", [total], tv.dtype)
