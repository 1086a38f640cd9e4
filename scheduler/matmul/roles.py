"""What each axis and each tensor around an MmaOp is to a matmul kernel."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Literal, TypeAlias

from tilefuse.fusion.dtypes import DataType
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.memory import global_view
from tilefuse.fusion.ir.nodes import Partial, Pointwise, Reduction, Staged, Tiled, is_grouped, mma_of
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ir.traverse import backward_slice, beneath, forward_slice, is_load, is_view, own_element
from tilefuse.fusion.schedule.domain import IterDomain
from tilefuse.fusion.schedule.inlining import elements_read
from tilefuse.fusion.target.atoms import MmaAtom
from tilefuse.fusion.target.gpu import VECTOR_BYTES
from tilefuse.scheduler.analysis.access import long_axes
from tilefuse.scheduler.analysis.accumulator_map import AccumulatorMap, Reshaping
from tilefuse.scheduler.analysis.contraction import k_axes, own_axes, tiled_axis, tiled_sides
from tilefuse.scheduler.analysis.online_reductions import normalizes
from tilefuse.scheduler.matmul.operands import contiguous_axis, operand_layout
from tilefuse.scheduler.matmul.simt_operands import SimtOperand

Side: TypeAlias = Literal[0, 1]  # M and the first operand, or N and the second
SIDES: tuple[Side, Side] = (0, 1)
SHORT_ROW = 256  # for each reduction: up to this, partial results would be too large a share of the product


@dataclass(frozen=True)
class OutputLayout:
    dtype: DataType
    contiguous: Side | None
    vector: int  # the elements in the widest aligned store along that side
    fits_tma: bool

    @property
    def bytes(self) -> int:
        return self.dtype.bytes


@dataclass(frozen=True)
class Output:
    tv: TensorView
    reshaping: Reshaping
    layout: OutputLayout


@dataclass(frozen=True)
class ReducedOutput:
    """A partial result, or a value for each whole row."""

    tv: TensorView
    sides: tuple[Side, ...]  # that it does not span


def _is_partial(tv: TensorView) -> bool:
    return isinstance(tv.definition, Partial)


def staged(operand: TensorView) -> list[TensorView]:
    """The matrices that pass through shared memory: the operand, or those that its prologue reads."""

    def is_marked(tv: TensorView) -> bool:
        return isinstance(tv.definition, Staged)

    return (
        list(filter(is_marked, backward_slice([operand], is_marked))) if has_prologue(operand) else [operand]
    )


def has_prologue(operand: TensorView) -> bool:
    return isinstance(operand.definition, Pointwise)


def placed_readers(tv: TensorView) -> list[TensorView]:
    """The tensors with loops of their own that read `tv`, directly or through tensors that have none."""
    found = set(forward_slice([tv], _has_loops))
    return [reader for reader in tv.fusion.tensors if reader in found and _has_loops(reader)]


def _has_loops(tv: TensorView) -> bool:
    return tv.window is not None or tv.memory is not None or bool(tv.reduction_axes)


class Roles:
    """Sorts a segment's axes into M, N, K and batch, and its tensors into operands and epilogue.

    Tiles cover the `side_axes` and the `k_axes`, and any other axis is a plain loop. Tensor cores take boxes
    of memory, so each of those lists has one axis, preferably a contiguous one. FMAs merge all axes of a
    kind.
    """

    def __init__(self, fusion: Fusion, atom: MmaAtom) -> None:
        self.atom, self.mmas = atom, fusion.mmas  # they share one operand, and have one shape
        self.mma = mma = self.mmas[0]
        self.axis_map = AccumulatorMap.of(fusion)
        self.offsets = mma_of(mma).offsets
        self.simt: dict[TensorView, SimtOperand] = {}  # by the operand
        if atom.is_simt:
            self._merge_axes(fusion.outputs[0])
        else:
            self._choose_axes()
        self.sides, self.k = (self.side_axes[0][-1], self.side_axes[1][-1]), self.k_axes[-1]
        tiled = {*self.side_axes[0], *self.side_axes[1]}
        self.batch = [axis for axis in long_axes(mma.axes) if axis not in tiled]
        self.outer_k = [axis for axis in mma.reduction_axes if axis not in self.k_axes]
        self.reductions = [tv for tv in fusion.tensors if isinstance(tv.definition, Reduction)]
        self.resident = self._resident_side()
        self.full, self.row_values = self._classify()
        self.outputs = [self._output(tv) for tv in fusion.outputs if tv in self.full]
        reduced = (tv for tv in fusion.outputs if tv in self.row_values or _is_partial(tv.operands[0]))
        self.reduced_outputs = [ReducedOutput(tv, self._missing_sides(tv)) for tv in reduced]
        self.held = self._held()

    def _choose_axes(self) -> None:
        mma = self.mma
        self.loaded = [staged(operand)[0] for operand in mma.operands[:2]]
        contiguous = list(map(contiguous_axis, self.loaded))
        self.side_axes = [[axis] for axis in tiled_sides(mma, contiguous)]
        self.k_axes = [tiled_axis(mma, k_axes(mma), contiguous)]
        pairs, k = zip(self.loaded, contiguous, strict=True), mma.logical.index(self.k_axes[0])
        self.operands = tuple(operand_layout(tv, d == k, mma) for tv, d in pairs)

    def _merge_axes(self, out: TensorView) -> None:
        """Merges each side's axes in the order in which the first output has them in memory."""
        mma, found = self.mma, self.axis_map.reshaping(out)
        assert found is not None
        in_memory = [part for axis in out.allocation for part in found.splits.get(axis, [axis])]
        order = sorted(found.merges, key=lambda axis: in_memory.index(found.merges[axis][-1]))
        self.side_axes = [
            [axis for axis in order if mma.logical.index(axis) in own_axes(mma, s)] for s in SIDES
        ]
        self.k_axes = long_axes(mma.reduction_axes[is_grouped(mma) :])
        for product, side in itertools.product(self.mmas, SIDES):
            own = (
                [product.logical[mma.logical.index(a)] for a in axes]
                for axes in (self.side_axes[side], self.k_axes)
            )
            self.simt[product.operands[side]] = SimtOperand(product, side, *own)
        self.loaded = [self.simt[operand].staged for operand in mma.operands[:2]]
        self.operands = tuple(self.simt[operand].layout for operand in mma.operands[:2])

    def sides_of(self, reduction: TensorView) -> tuple[Side, ...]:
        """The sides of a tile that a reduction of a flat epilogue reduces."""
        if isinstance(reduction.definition, Partial):
            return reduction.definition.sides
        places = (self.mma.axes.index(axis) for axis in self.sides)
        return tuple(side for side, d in zip(SIDES, places, strict=True) if reduction.logical[d].is_reduction)

    def _reduces_one_side(self, reduction: TensorView) -> bool:
        return len(reduction.reduction_axes) == len(self.sides_of(reduction)) == 1

    def is_resident(self, reduction: TensorView) -> bool:
        """Whether it is finished in this kernel."""
        is_plain = self._reduces_one_side(reduction) and not _is_partial(reduction)
        return is_plain and self.sides_of(reduction) == (self.resident,)

    def _resident_side(self) -> Side | None:
        """The side that one block, or one cluster, must hold from end to end."""
        rows = [tv for tv in self.reductions if self._reduces_one_side(tv) and not _is_partial(tv)]
        for tv in filter(normalizes, rows):
            return self.sides_of(tv)[0]
        return 1 if self.sides[1].extent.hi <= self.short_row else None

    @property
    def short_row(self) -> int:
        """Up to which N the rows are held whole, because reducing them is all that the kernel is for."""
        is_plain = all(self._reduces_one_side(tv) and not _is_partial(tv) for tv in self.reductions)
        along_n = is_plain and set(map(self.sides_of, self.reductions)) == {(1,)}
        is_all = along_n and not any(map(self.axis_map.is_full, self.mma.fusion.outputs))
        return SHORT_ROW * min(4, len(self.reductions)) * is_all

    def _classify(self) -> tuple[set[TensorView], set[TensorView]]:
        """The tensors that this kernel computes for each element, and those that it does for each row."""
        if not self.reductions:
            return {*self.mmas, *self.epilogue}, set()
        full = set(self.mmas)
        rows: set[TensorView] = set()
        beyond: set[TensorView] = set()
        for tv in self.mma.fusion.tensors:
            is_tiled = isinstance(tv.definition, Tiled)
            if (
                is_tiled
                or not beyond.isdisjoint(tv.operands)
                or (tv in self.reductions and not self.is_resident(tv))
            ):
                beyond.add(tv)
            elif tv in self.reductions:
                rows.add(tv)
            elif not full.isdisjoint(tv.operands):
                full.add(tv)
            elif not rows.isdisjoint(tv.operands):
                (full if self.axis_map.is_full(tv) else rows).add(tv)
        return full, rows

    def _missing_sides(self, output: TensorView) -> tuple[Side, ...]:
        return (
            (self.resident,)
            if self.resident is not None and output in self.row_values
            else self.sides_of(output.operands[0])
        )

    def _held(self) -> list[TensorView]:
        """The tensors that reductions read, and that take the place of all before them in the registers."""
        found = set()
        stack, seen = [operand for tv in self.reductions for operand in tv.operands], set()
        while stack:
            tv = stack.pop()
            if tv in seen or tv in self.reductions:
                continue
            seen.add(tv)
            before = set(backward_slice(tv.operands))
            readers = {reader for source in before & self.full for reader in source.consumers}
            is_last_use = all(reader is tv or reader in before for reader in readers)
            if tv in self.mmas or (tv in self.full and is_last_use and not self.full.isdisjoint(before)):
                found.add(tv)
            elif tv not in self.mmas:
                stack += tv.operands
        for tv in self.reductions:
            terms = beneath(tv.operands[0], is_view)
            if self.sides_of(tv) == (0,) and not self.is_resident(tv) and self._reads_a_matrix(terms, found):
                found.add(terms)  # it lives for one piece, and gives the matrix a pass to be loaded in
        return [tv for tv in self.mma.fusion.tensors if tv in found]

    def _reads_a_matrix(self, tv: TensorView, held: set[TensorView]) -> bool:
        own = (
            backward_slice([tv], lambda x: x in held or x in self.reductions or is_load(x))
            if tv in self.full
            else []
        )
        return any(is_load(x) and x.extents == self.mma.extents for x in own)

    @property
    def epilogue(self) -> set[TensorView]:
        """Everything that is computed from the products."""
        return set(forward_slice(self.mmas))

    def reader_of(self, tv: TensorView) -> TensorView | None:
        """The first output, or else held tensor, that reads `tv` element by element."""
        for reader in (*(output.tv for output in self.outputs), *self.held):
            if reader is not tv and elements_read(tv, reader, own_element(reader.logical)):
                return reader
        return None

    def inline_in_tile(self, tv: TensorView, tile: IterDomain) -> tuple[IterDomain, ...]:
        reader = self.reader_of(tv)
        assert reader is not None
        return tv.inline_at(reader, tile)

    def matrices(self, side: Side) -> list[TensorView]:
        """The operands on one side, of which the products may share one."""
        return list(dict.fromkeys(mma.operands[side] for mma in self.mmas))

    def _output(self, tv: TensorView) -> Output:
        found, view = self.axis_map.reshaping(tv), global_view(tv)
        assert found is not None and view is not None
        d, innermost = view.contiguous_axis, [found.merges[side][-1] for side in self.sides]
        run = None if d is None else found.splits.get(tv.axes[d], [tv.axes[d]])[-1]
        if d is None or run is None or run not in innermost:
            return Output(tv, found, OutputLayout(tv.dtype, None, 1, False))
        side: Side = 0 if run is innermost[0] else 1
        vector = max(1, view.alignment // tv.dtype.bytes)
        if self.offsets is not None and side == 0:  # a group starts at any row
            vector = 1
        if sum(len(found.merges[axis]) for axis in self.side_axes[side]) > 1 or run is not tv.axes[d]:
            vector = math.gcd(vector, run.extent.divisor)
        # A TMA store is a box in the merged axes, and clips a row only to 16 bytes.
        is_strided = not found.splits and all(
            self._is_one_stride(tv, found.merges[axis]) for axis in self.sides
        )
        whole_rows = run.extent.divisor * tv.dtype.bytes % VECTOR_BYTES == 0
        # It could not stop at the end of a group either.
        fits_tma = self.offsets is None and is_strided and whole_rows and view.tma_obstacle() is None
        return Output(tv, found, OutputLayout(tv.dtype, side, vector, fits_tma and tv.fusion.gpu.tma_reaches))

    @staticmethod
    def _is_one_stride(tv: TensorView, parts: list[IterDomain]) -> bool:
        assert tv.memory is not None
        strides = dict(zip(tv.axes, tv.memory.strides, strict=True))
        return all(strides[a] == strides[b] * b.extent for a, b in itertools.pairwise(parts))
