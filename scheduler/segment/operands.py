"""Layouts in which a matmul kernel can load its operands."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import lru_cache

from tilefuse.fusion.index.expr import ONE, ZERO
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.memory import global_view
from tilefuse.fusion.ir.nodes import IndexMap, View, broadcast_index
from tilefuse.fusion.ir.tensor import Strided, TensorView
from tilefuse.fusion.schedule.grouped import GroupedMmaOp
from tilefuse.scheduler import matmul
from tilefuse.scheduler.analysis.access import Sizes, source_of
from tilefuse.scheduler.analysis.specialize import Alignments, Divisors, refined
from tilefuse.scheduler.matmul.operands import contiguous_axis, operand_layout, required_axis
from tilefuse.scheduler.segment.groups import own_axes


def matrix_axes(mma: TensorView, slot: int) -> list[int]:
    """The places of an operand's M or N axes, and then of its K axes."""
    axes = mma.operands[slot].axes
    depth = [d for d, axis in enumerate(axes) if mma.logical[d].is_reduction and not axis.is_broadcast]
    groups = [0] if isinstance(mma.definition, GroupedMmaOp) else []  # to a load, that axis is a batch
    return [*own_axes(mma, slot), *(d for d in depth if d not in groups)]


def loading_axis(mma: TensorView, slot: int) -> int | None:
    """The axis along which an operand must be contiguous, if only one will do."""
    if isinstance(mma.definition, GroupedMmaOp) and slot == 0:  # a group's first row is not aligned
        return matrix_axes(mma, slot)[-1]
    return required_axis(mma)


def packed_copy(operand: TensorView, matrix: Sequence[int]) -> tuple[TensorView, TensorView]:
    """A copy of the operand without its expanded batch axes, and the view of that which replaces it."""
    fusion, view = operand.fusion, global_view(operand)
    expanded = [] if view is None else [d for d, stride in enumerate(view.strides) if stride == 0]
    shape = tuple(ONE if d in expanded and d not in matrix else n for d, n in enumerate(operand.extents))
    first = View("slice", (operand,), IndexMap.build(shape, lambda *index: index))
    name = f"{source_of(operand).name}_packed"
    packed = fusion.add(first, shape, operand.dtype, name=name, location=operand.location)
    if shape == operand.extents:
        return packed, packed
    expand = View("expand", (packed,), IndexMap.build(operand.extents, lambda *i: broadcast_index(packed, i)))
    return packed, fusion.add(expand, operand.extents, operand.dtype, location=operand.location)


class Probe:
    """Asks whether a matmul kernel could load an operand, if its `source` lay in memory like this."""

    def __init__(
        self,
        mma: TensorView,
        slot: int,
        source: TensorView,
        memory: Strided,
        matrix: TensorView | None = None,
        depth: int | None = None,
    ) -> None:
        """`matrix` is what the kernel would load, if that is not the operand itself. `depth` is the one of
        several K axes that tiles cover."""
        self._walked = {
            d for d, axis in enumerate(mma.logical) if axis.is_reduction and depth not in (None, d)
        }
        self._gpu, self._matrix_axes = mma.fusion.gpu, matrix_axes(mma, slot)
        self._mma, self._required_axis = mma, loading_axis(mma, slot)
        self._fusion = Fusion(sizes=mma.fusion.sizes)
        self._fusion.gpu = self._gpu
        known = {source: self._fusion.add_input(source.name, source.extents, source.dtype, memory)}
        (operand,) = self._fusion.import_tensors([mma.operands[slot] if matrix is None else matrix], known)
        # A layout that asks nothing of the sizes: this output only keeps the operand alive.
        unused = Strided((ZERO,) * len(operand.axes), tuple(range(len(operand.axes))))
        self._fusion.add_output(operand, unused)
        self._alignments = Alignments(self._fusion)
        self._cached_obstacle = lru_cache(maxsize=64)(self._obstacle)

    @property
    def layout(self) -> tuple[int | None, Hashable]:
        """The operand's contiguous axis, and what else a schedule that loads it depends on."""
        (operand,) = self._fusion.outputs[0].operands
        return contiguous_axis(operand), operand_layout(operand, True, self._mma)

    def obstacle(self, sizes: Sizes) -> str | None:
        return self._cached_obstacle(self._alignments.divisors(sizes))

    def _obstacle(self, divisors: Divisors) -> str | None:
        (operand,) = refined(self._fusion, divisors).outputs[0].operands
        if obstacle := matmul.operand_obstacle(operand, self._gpu):
            return obstacle
        if self._required_axis not in (None, contiguous_axis(operand)):
            return "in this type, the tensor cores take it only if it is contiguous along K"
        if contiguous_axis(operand) in self._walked:
            return "it is contiguous along another axis of the sum than the other operand"
        view = global_view(operand)
        if view is not None and view.contiguous_axis not in (None, *self._matrix_axes):
            return "it is contiguous along a batch axis"
        if view is not None and any(view.strides[d] == 0 for d in self._matrix_axes):
            return "its rows or columns are expanded"
        return None
