"""Turns the gather of one element from each row of a product into a masked sum.

That pays where the rows are reduced anyway, as in a loss: the product then needs no memory.
"""

from __future__ import annotations

from collections.abc import Container

from tilefuse.fusion.dtypes import DataType
from tilefuse.fusion.ir.builder import replaced
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import Gather, Pointwise, Reduction, is_grouped, mma_of
from tilefuse.fusion.ir.rewrite import Rewriter, rewrite
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ir.traverse import backward_slice, forward_slice, is_plain_view
from tilefuse.scheduler.analysis.access import volume
from tilefuse.scheduler.analysis.contraction import is_on_tensor_cores
from tilefuse.scheduler.plan import Options


def gather_to_masked_sum(fusion: Fusion, options: Options) -> Fusion:
    chosen: dict[TensorView, set[TensorView]] = {}  # each gather, with the epilogue that it picks from
    if any(type(tv.definition) is Gather for tv in fusion.tensors):
        for mma in fusion.mmas:
            is_ordinary = mma_of(mma).is_plain or is_grouped(mma)
            if is_ordinary and is_on_tensor_cores(mma, allow_tf32=options.allow_tf32):
                full = _epilogue(mma)
                chosen = dict.fromkeys(_gathers(full), full) | chosen
    return rewrite(fusion, lambda new, tv: _Picker(new, tv, chosen[tv]).result(), chosen.__contains__)


def _epilogue(mma: TensorView) -> set[TensorView]:
    """The product, and the tensors that follow from it element by element."""
    size = volume(mma.axes)

    def follows(tv: TensorView) -> bool:
        return (isinstance(tv.definition, Pointwise) or is_plain_view(tv)) and volume(tv.axes) == size

    return {mma, *filter(follows, forward_slice([mma], lambda tv: not follows(tv)))}


def _gathers(full: set[TensorView]) -> list[TensorView]:
    users = {tv for member in full for tv in member.consumers if tv.operands[0] in full}
    if len(full) == 1 or not any(type(tv.definition) is Reduction for tv in users):
        return []
    return [
        tv
        for tv in users
        if type(op := tv.definition) is Gather
        and list(tv.extents) == replaced(op.operands[0].extents, op.dim, 1)
    ]


class _Picker:
    def __init__(self, new: Rewriter, gather: TensorView, full: Container[TensorView]) -> None:
        assert isinstance(gather.definition, Gather)
        self._new, self._source, self._dim, self._full = new, gather.operands[0], gather.definition.dim, full
        self._known: dict[TensorView, TensorView] = {}
        self._index = new.apply("convert", new[gather.operands[1]], to=DataType.Int)

    def result(self) -> TensorView:
        """The gather's value, which is zero where the index is out of range."""
        new, index = self._new, self._index
        above = new.apply("ge", index, new.iota((), lambda: 0, DataType.Int))
        below = new.apply("lt", index, new.iota((), lambda: self._source.extents[self._dim], DataType.Int))
        return new.apply("where", new.apply("bitwise_and", above, below), self._picked(self._source), 0)

    def _picked(self, tv: TensorView) -> TensorView:
        if not tv.axes or tv.axes[self._dim].is_broadcast:
            return self._new[tv]
        if tv not in self._known:
            op = tv.definition
            if isinstance(op, Pointwise) and self._waits(tv):
                self._known[tv] = self._new.apply(op.function, *map(self._picked, op.operands), to=tv.dtype)
            else:
                self._known[tv] = self._summed(self._new[tv])
        return self._known[tv]

    def _waits(self, tv: TensorView) -> bool:
        """Whether it needs a reduction of the rows, as a log-softmax does. Then its operands are picked."""
        before = backward_slice([tv], lambda x: bool(x.reduction_axes))
        return any(isinstance(x.definition, Reduction) and x.operands[0] in self._full for x in before)

    def _summed(self, x: TensorView) -> TensorView:
        new, dim, dtype = self._new, self._dim, x.dtype.compute
        is_picked = new.apply("eq", new.along(x.extents, dim, lambda i: i, DataType.Int), self._index)
        terms = new.apply("where", is_picked, new.apply("convert", x, to=dtype), 0)
        return new.apply("convert", new.reduce_keeping_axes("add", terms, [dim], dtype), to=x.dtype)
