"""Splits a long reduction with few results in two stages, since blocks do not reduce together."""

from __future__ import annotations

from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import MmaOp
from tilefuse.fusion.ir.rewrite import Rewriter
from tilefuse.fusion.ir.tensor import Strided, TensorView
from tilefuse.fusion.schedule.primitives import recompute
from tilefuse.fusion.target.gpu import Gpu
from tilefuse.scheduler.analysis.access import (
    evaluate,
    innermost_axes,
    innermost_logical_axis,
    long_axes,
    volume,
)
from tilefuse.scheduler.analysis.chains import all_chain_members
from tilefuse.scheduler.analysis.contraction import MAX_SIBLINGS, is_matrix_product, is_on_tensor_cores
from tilefuse.scheduler.analysis.online_reductions import online_form, private_chain
from tilefuse.scheduler.plan import Options
from tilefuse.scheduler.rejections import Feature
from tilefuse.scheduler.sizes import SizeClass
from tilefuse.scheduler.steps import merge_all

Pieces: TypeAlias = Mapping[TensorView, int]  # the reductions that are too long, with the length of a piece


@dataclass(frozen=True)
class _Limits:
    rows_per_block: int
    blocks_per_sm: int  # with fewer, the reduction leaves bandwidth unused
    min_length: int  # below it, a second launch costs more than it saves
    piece: int  # the shortest: long enough that the partial results are 2% of the traffic or less
    max_pieces: int  # what one block finishes in a few microseconds


_ALONG_MEMORY = _Limits(rows_per_block=1, blocks_per_sm=1, min_length=65536, piece=8192, max_pieces=32768)
_ACROSS_MEMORY = _Limits(rows_per_block=256, blocks_per_sm=4, min_length=1024, piece=256, max_pieces=512)


@dataclass(frozen=True)
class SplitFusion:
    fusion: Fusion
    copies: Mapping[TensorView, TensorView]  # of the old fusion's products and long reductions
    partials: Mapping[TensorView, Strided]  # the first stages, with their layout in memory


class LongReductions:
    """The reductions of a fusion that may be too long for one block."""

    def __init__(self, fusion: Fusion, options: Options) -> None:
        self._fusion, innermost = fusion, innermost_axes(fusion.tensors)
        self._all: dict[TensorView, _LongReduction] = {}
        self._products: dict[TensorView, frozenset[TensorView]] = {}  # whose epilogue could hold a tensor
        chained = all_chain_members(fusion)  # whose scheduler splits them
        for tv in (tv for tv in fusion.tensors if tv not in chained):
            if is_matrix_product(tv):  # its scheduler splits K. Only tensor cores reduce in their epilogue.
                self._products[tv] = frozenset([tv] * is_on_tensor_cores(tv, allow_tf32=options.allow_tf32))
                continue
            before = () if isinstance(tv.definition, MmaOp) else map(self._products.get, tv.operands)
            self._products[tv] = frozenset().union(*filter(None, before))
            if tv.reduction_axes:
                axis = innermost_logical_axis(tv, innermost)
                self._all[tv] = _LongReduction(tv, None if axis is None else tv.logical.index(axis))
            if len(self._products[tv]) > MAX_SIBLINGS:  # a residual stream: only the last ones can matter
                self._products[tv] = frozenset(
                    sorted(self._products[tv], key=lambda x: x.serial)[-MAX_SIBLINGS:]
                )

    def pieces(self, sizes: SizeClass) -> Pieces:
        found = ((tv, long.piece(sizes, self._fusion.gpu)) for tv, long in self._all.items())
        return {tv: piece for tv, piece in found if piece is not None}

    def outside_epilogues(
        self, pieces: Pieces, refused: Container[tuple[TensorView, Feature]]
    ) -> frozenset[TensorView]:
        """The long reductions that no matmul's epilogue can take, where they would need no split."""
        return frozenset(
            tv for tv in pieces if all((mma, Feature.Reductions) in refused for mma in self._products[tv])
        )

    def split(self, pieces: Pieces, chosen: Collection[TensorView]) -> SplitFusion:
        """Splits the chosen ones of `pieces`. Each online reduction among `pieces` gets terms of its own."""
        if not pieces:
            return SplitFusion(self._fusion, {tv: tv for tv in self._fusion.mmas}, {})
        new, partials = Rewriter(self._fusion), dict[TensorView, Strided]()

        def rule(new: Rewriter, tv: TensorView) -> TensorView | None:
            if tv not in pieces:
                return None
            total = new.copy(tv)
            if (online := online_form(tv)) is not None and not private_chain(tv):
                recompute([new[step] for step in online.chain], [total])
            if tv in chosen:
                partial, partials[partial] = self._all[tv].split(total, pieces[tv])
            return total

        unordered, ordered = new.run(self._fusion, rule), Rewriter(self._fusion)
        ordered.run(unordered)  # the primitives have added operands after their readers
        copies = {tv: ordered.known[new.known[tv]] for tv in (*self._fusion.mmas, *pieces)}
        return SplitFusion(
            ordered.fusion, copies, {ordered.known[tv]: memory for tv, memory in partials.items()}
        )


class _LongReduction:
    def __init__(self, tv: TensorView, innermost: int | None) -> None:
        """`innermost` is the place, in the logical domain, of the axis along which the operand lies."""
        self.rows, self.length = volume(tv.axes), volume(tv.reduction_axes)
        self.innermost = innermost
        is_across = innermost is not None and not tv.logical[innermost].is_reduction
        self.limits = _ACROSS_MEMORY if is_across else _ALONG_MEMORY

    def piece(self, sizes: SizeClass, gpu: Gpu) -> int | None:
        """The length of a piece, or None to leave the reduction whole."""
        limits = self.limits
        blocks, length = evaluate(self.rows, sizes) // limits.rows_per_block, evaluate(self.length, sizes)
        if blocks >= limits.blocks_per_sm * gpu.sm_count or length < limits.min_length:
            return None
        piece = limits.piece
        while length > piece * limits.max_pieces and piece * piece < length * limits.piece:
            piece *= 4
        return piece

    def split(self, tv: TensorView, piece: int) -> tuple[TensorView, Strided]:
        """Makes `tv` the sum of partial results. Returns those, and their layout in memory."""
        inner = None if self.innermost is None else tv.logical[self.innermost]
        axes = sorted(long_axes(tv.reduction_axes), key=lambda axis: axis is inner)
        units = [axis for axis in tv.reduction_axes if axis not in axes]
        _, within = tv.split(merge_all(tv, [*units, *axes]), piece)
        order = list(range(len(tv.axes) + 1))
        if self.limits is not _ALONG_MEMORY:
            order.sort(key=lambda d: (d < len(tv.axes), d < len(tv.axes) and tv.axes[d] is inner))
        partial = tv.rfactor([within])
        partial.dtype = partial.dtype.compute
        return partial, Strided.dense(partial.extents, tuple(order))
