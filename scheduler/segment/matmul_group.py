"""The segmenter's part for products on tensor cores: which share a kernel, and how operands reach it."""

from __future__ import annotations

from collections.abc import Container, Hashable

from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.memory import global_view
from tilefuse.fusion.ir.nodes import Gather, MmaOp, has_role, rebuild
from tilefuse.fusion.ir.tensor import Strided, TensorView
from tilefuse.fusion.schedule.grouped import GroupedMmaOp
from tilefuse.scheduler import matmul
from tilefuse.scheduler.analysis.access import Sizes, cone, is_transparent, is_view, long_axes, source_of
from tilefuse.scheduler.analysis.layouts import dense_layout, padded_layout
from tilefuse.scheduler.features import Feature
from tilefuse.scheduler.matmul.operands import contiguous_axis
from tilefuse.scheduler.matmul.roles import staged, tiled_sides
from tilefuse.scheduler.passes.prologues import Prologue
from tilefuse.scheduler.segment.cuts import Cutter, describe
from tilefuse.scheduler.segment.groups import Group, MatmulGroup, Refusals, RowGroup, own_axes
from tilefuse.scheduler.segment.operands import Probe, loading_axis, matrix_axes, packed_copy
from tilefuse.scheduler.segment.siblings import MAX_SIBLINGS, common_operand, same_shape


class Loader(Cutter):
    def __init__(self, fusion: Fusion, sizes: Sizes, refused: Refusals, long: Container[TensorView]) -> None:
        super().__init__(fusion)
        self.probes: list[tuple[Probe, bool]] = []
        self._sizes, self._refused, self._long = sizes, refused, long
        self._repacked: dict[Hashable, TensorView] = {}
        self._prologues: dict[TensorView, int] = {}  # the operand that each product computes itself

    def _group_for_product(self, mma: TensorView) -> MatmulGroup:
        written, loadable, notes = mma.operands, set(), []
        for group in self.groups:
            if not isinstance(group, MatmulGroup) or len(group.products) == MAX_SIBLINGS:
                continue
            first, common = group.products[0], common_operand(group.written, written)
            if common is None or group.common not in (None, common) or not same_shape(first, mma):
                continue
            if why := self._refused.get((mma, Feature.Siblings)):
                notes = [f"{mma.name} shares an operand with {first.name} but not its kernel, because {why}"]
                continue
            if 1 - common not in loadable:
                if not (group.prologue == 1 - common and self._computes(mma, 1 - common)):
                    self._make_loadable(mma, 1 - common)
                loadable.add(1 - common)
            if self._adopts(group, mma, common):
                return group
        for slot in sorted({0, 1} - loadable, key=lambda slot: _narrowest(mma.operands[slot])):
            if mma in self._prologues or not self._computes(mma, slot):
                self._make_loadable(mma, slot, self._tiled_depth(mma, 1 - slot) if loadable else None)
            loadable.add(slot)
        sides = tiled_sides(mma, [self._layout(mma, slot)[0] for slot in (0, 1)])
        self.groups.append(
            group := MatmulGroup(len(self.groups), mma, sides, written, self._refused, self._long)
        )
        group.notes, group.prologue = notes, self._prologues.get(mma)
        return group

    def _adopts(self, group: MatmulGroup, mma: TensorView, common: int) -> bool:
        """Make the product a sibling in the group, if its other operand is like theirs and ready in time."""
        first, other = group.products[0], 1 - common
        sources = filter(self.stored.__contains__, cone([mma.operands[other]], self.stored.__contains__))
        is_ready = all(self.stored[source].group.number < group.number for source in sources)
        if (group.prologue == other) != (mma in self._prologues):
            return False
        if (group.stores and not is_ready) or self._layout(first, other) != self._layout(mma, other):
            return False
        if not is_ready:  # nothing reads the group's results yet, so it can wait
            self.groups[group.number], group.number = Group(group.number), len(self.groups)
            self.groups.append(group)
        for slot in (common, *range(2, len(first.operands))):  # a grouped product's offsets too
            self._replace_operand(mma, slot, first.operands[slot])
        group.add_sibling(mma, common)
        return True

    def _loaded_source(self, matrix: TensorView) -> TensorView:
        return source_of(matrix, lambda tv: is_view(tv) and tv not in self.stored)

    def _layout(self, mma: TensorView, slot: int) -> tuple[int | None, Hashable]:
        operand = mma.operands[slot]
        matrix = staged(operand)[0] if self._prologues.get(mma) == slot else operand
        source = self._loaded_source(matrix)
        memory = self._fixed_layout(source)
        assert memory is not None
        return Probe(mma, slot, source, memory, matrix).layout

    def _tiled_depth(self, mma: TensorView, slot: int) -> int | None:
        """Of several K axes, tiles cover the one along which this operand is contiguous, if there is one."""
        has_several = len(long_axes(mma.reduction_axes)) > 1 + isinstance(mma.definition, GroupedMmaOp)
        axis = self._layout(mma, slot)[0] if has_several else None
        return axis if axis is not None and mma.logical[axis].is_reduction else None

    def _computes(self, mma: TensorView, slot: int) -> bool:
        """Give the product a prologue for this operand, unless another kernel has the operand at hand."""
        operand = mma.operands[slot]
        value = source_of(operand, is_view)
        home, rank = self._home.get(value), len(long_axes(value.axes))

        def is_given(tv: TensorView) -> bool:
            is_statistic = tv in self._home and len(long_axes(tv.axes)) < rank and not is_transparent(tv)
            return tv.definition is None or tv in self.stored or is_statistic

        is_free = type(mma.definition) is MmaOp and (mma, Feature.Prologue) not in self._refused
        is_written = value in self._readable or (home is not None and not isinstance(home, RowGroup))
        sources = Prologue.sources(operand, is_given) if is_free and not is_written else None
        if sources is None or len(depth := set(matrix_axes(mma, slot)) - set(own_axes(mma, slot))) != 1:
            return False
        prologue = Prologue(operand, own_axes(mma, slot), depth.pop(), is_given)
        layouts = {tv: self._fixed_layout(tv) or self._natural_layout(tv) for tv in sources}
        for matrix in prologue.staged if prologue.is_possible else ():
            source = source_of(matrix, lambda tv: not is_given(tv))
            if self._obstacle(Probe(mma, slot, source, layouts[source], matrix)) is not None:
                return False
        if not prologue.is_possible:
            return False
        for tv in filter(lambda tv: tv.operands, sources):
            self._store(tv, f"the prologue of {describe(mma)} reads it", layouts[tv]).memory = layouts[tv]
        self._replace_operand(mma, slot, prologue.operand)
        self._prologues[mma] = slot
        return True

    def _make_loadable(self, mma: TensorView, slot: int, depth: int | None = None) -> None:
        """It must not be contiguous along another K axis than `depth`."""
        source = source_of(mma.operands[slot], is_view)
        fixed = self._fixed_layout(source)
        reason = f"{describe(mma)} loads its operands from global memory"
        if source.operands and (why := self._refused.get((mma, Feature.Prologue))):
            reason = f"{describe(mma)} does not compute it on its way to the tensor cores: {why}"
        layouts = [] if fixed is None else [fixed]
        if fixed is None and source.operands and (axis := self._preferred_axis(source)) is not None:
            last = max(d for d, axis in enumerate(source.axes) if not axis.is_broadcast)
            layouts = [padded_layout(source, axis), dense_layout(source, axis), padded_layout(source, last)]
        for memory in dict.fromkeys(layouts):
            obstacle = self._obstacle(Probe(mma, slot, source, memory, depth=depth))
            if obstacle is None:
                if source.definition is not None:
                    store = self._store(source, reason, memory)
                    store.memory = memory
                    store.reason = store.reason and reason  # which says more than that a view was cut off
                return
            reason = f"{describe(mma)} cannot load {source.name} as it is: {obstacle}"
        matrix = matmul.unfolded(mma.operands[slot])
        if matrix is not None and loading_axis(mma, slot) in (None, contiguous_axis(mma.operands[slot])):
            self._repack_image(matrix, reason)
        else:
            self._repack(mma, slot, reason, depth)

    def _repack_image(self, view: TensorView, reason: str) -> None:
        """Have a convolution unfold a channels-last copy of its image: the matrix itself is never stored."""
        (image,) = view.operands
        if has_role(image, "fold"):
            view, (image,) = image, image.operands
        packed = image.cache_after(consumers=[view], name=f"{source_of(image).name}_packed")
        self._store_copy(packed, image, dense_layout(packed, 1), reason)

    def _obstacle(self, probe: Probe) -> str | None:
        obstacle = probe.obstacle(self._sizes)
        self.probes.append((probe, obstacle is None))
        return obstacle

    def _repack(self, mma: TensorView, slot: int, reason: str, depth: int | None) -> None:
        """Have the matmul read a padded copy of the operand. Matmuls that read one matrix share its copy."""
        operand, matrix = mma.operands[slot], matrix_axes(mma, slot)
        along = loading_axis(mma, slot) if depth is None else depth
        key = (global_view(operand) or operand, along, *matrix)
        if key not in self._repacked:
            packed, self._repacked[key] = packed_copy(operand, matrix)
            innermost = self._innermost.get(operand) if along is None else along
            axis = innermost if innermost is not None and innermost in matrix else matrix[-1]
            self._store_copy(packed, operand, padded_layout(packed, axis), reason)
        self._replace_operand(mma, slot, self._repacked[key])

    def _replace_operand(self, mma: TensorView, slot: int, operand: TensorView) -> None:
        assert mma.definition is not None
        operands = [operand if n == slot else other for n, other in enumerate(mma.operands)]
        self.fusion.define(mma, rebuild(mma.definition, operands))

    def _store_copy(self, packed: TensorView, original: TensorView, memory: Strided, reason: str) -> None:
        self._after[packed] = self._after[original]
        cut: set[TensorView] = set()
        if original in self._home:
            self._cut(original, packed, "copies it for a matrix product", cut)
        self._evaluations[packed] = self._evaluations_of(packed, cut)
        self._store(packed, reason, memory)


def _narrowest(operand: TensorView) -> int:
    """The bits of the narrowest tensor behind an operand. Quantized weights gain the most from a prologue."""
    tensors = cone([operand], lambda tv: bool(tv.reduction_axes) or isinstance(tv.definition, Gather))
    return min((tv.dtype.bits for tv in tensors if len(long_axes(tv.axes)) > 1), default=0)
