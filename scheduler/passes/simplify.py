"""Rewrites that come before segmenting. They work on a private copy, and change no result's meaning."""

from __future__ import annotations

from dataclasses import dataclass

from tilefuse.fusion.dtypes import Kind
from tilefuse.fusion.index.expr import Expr
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import Constant, IndexMap, MmaOp, Pointwise, Reduction, View, rebuild
from tilefuse.fusion.ir.scalars import CONVERSIONS, identity
from tilefuse.fusion.ir.tensor import Strided, TensorView
from tilefuse.fusion.target.gpu import Gpu
from tilefuse.scheduler.analysis.access import Sizes, evaluate, long_axes, volume
from tilefuse.scheduler.analysis.specialize import copy_fusion
from tilefuse.scheduler.matmul.params import MatmulParams
from tilefuse.scheduler.segment.groups import is_matrix_product
from tilefuse.scheduler.steps import merge_all


def is_empty(tv: TensorView) -> bool:
    return any(extent == 0 for extent in tv.extents)


def _is_float8(tv: TensorView) -> bool:
    return tv.dtype.kind is Kind.Float and tv.dtype.bits == 8


def is_declared_8_bits(tv: TensorView) -> bool:
    """Whether it is an 8-bit float that nothing has rounded yet. Storing it as one could saturate it."""
    return isinstance(op := tv.definition, Pointwise) and op.function == "convert" and _is_float8(tv)


def simplified(fusion: Fusion) -> Fusion:
    """A copy in which nothing is computed from an empty tensor, and no reduction is trivial."""
    fusion = copy_fusion(fusion)
    for tv in fusion.tensors:
        if tv.definition is None or tv.memory is not None:
            continue
        length = volume(tv.reduction_axes)
        if is_empty(tv) or length == 0:
            function = tv.definition.function if isinstance(tv.definition, Reduction) else "add"
            empty = Constant(identity(function, tv.dtype))
            replace_uses(tv, fusion.add(empty, tv.extents, tv.dtype, name=tv.name, location=tv.location))
        elif tv.reduction_axes and length == 1:
            replace_uses(tv, _only_term(tv))
        elif _is_float8(tv) and isinstance(op := tv.definition, Pointwise) and op.function not in CONVERSIONS:
            wide = fusion.add(op, tv.extents, tv.dtype.compute, name=tv.name, location=tv.location)
            fusion.define(tv, Pointwise("convert", (wide,)))  # so that a cut can fall before it
    return copy_fusion(fusion)


def replace_uses(old: TensorView, new: TensorView) -> None:
    for consumer in old.consumers:
        assert consumer.definition is not None
        operands = [new if operand is old else operand for operand in consumer.operands]
        old.fusion.define(consumer, rebuild(consumer.definition, operands))


def _only_term(tv: TensorView) -> TensorView:
    """The value of a reduction whose axes all have size 1."""
    shape = [axis.extent for axis in tv.logical]

    def apply(function: str, *operands: TensorView, like: TensorView = tv) -> TensorView:
        return tv.fusion.add(Pointwise(function, operands), shape, like.dtype, location=tv.location)

    if isinstance(tv.definition, MmaOp):
        term = apply("mul", *(apply("convert", apply("cast", factor, like=factor)) for factor in tv.operands))
    else:
        term = apply("convert", *tv.operands)

    def unsqueezed(*index: Expr) -> list[Expr | int]:
        kept = dict(zip(tv.axes, index, strict=True))
        return [kept.get(axis, 0) for axis in tv.logical]

    view = View("squeeze", (term,), IndexMap.build(tv.extents, unsqueezed))
    return tv.fusion.add(view, tv.extents, tv.dtype, name=tv.name, location=tv.location)


@dataclass(frozen=True)
class _Limits:
    rows_per_block: int
    blocks_per_sm: int  # with fewer, the reduction leaves bandwidth unused
    min_length: int  # below it, a second launch costs more than it saves
    piece: int  # the shortest: long enough that the partial results are 2% of the traffic or less
    max_pieces: int  # what one block finishes in a few microseconds


_ALONG_MEMORY = _Limits(rows_per_block=1, blocks_per_sm=1, min_length=65536, piece=8192, max_pieces=32768)
_ACROSS_MEMORY = _Limits(rows_per_block=256, blocks_per_sm=4, min_length=1024, piece=256, max_pieces=512)
_MATRIX_PRODUCT = _Limits(
    rows_per_block=64 * 64, blocks_per_sm=1, min_length=4096, piece=1024, max_pieces=256
)


_PIECE_UNIT = 16  # of a product whose number of parts is given, so that its loads stay aligned


class LongReduction:
    """Blocks do not reduce together, so a long reduction with few results takes two kernels."""

    def __init__(self, tv: TensorView, innermost: int | None, params: MatmulParams | None = None) -> None:
        """`innermost` is the place, in the logical domain, of the axis along which the operand lies."""
        self.rows, self.length = volume(tv.axes), volume(tv.reduction_axes)
        self.innermost = innermost
        self.params: MatmulParams | None = None
        is_across = innermost is not None and not tv.logical[innermost].is_reduction
        self.limits = _ACROSS_MEMORY if is_across else _ALONG_MEMORY
        if is_matrix_product(tv):
            self.limits, self.innermost, self.params = _MATRIX_PRODUCT, None, params

    def piece(self, sizes: Sizes, gpu: Gpu) -> int | None:
        """The length of a piece, or None to leave the reduction whole."""
        limits = self.limits
        blocks, length = evaluate(self.rows, sizes) // limits.rows_per_block, evaluate(self.length, sizes)
        if (params := self.params) is not None and (params.split_k or params.split_k_mode):
            if params.split_k_mode != "parallel" or params.split_k == 1:
                return None
            if params.split_k:
                part = -(-length // (params.split_k * _PIECE_UNIT)) * _PIECE_UNIT
                return part if part < length else None
        if blocks >= limits.blocks_per_sm * gpu.sm_count or length < limits.min_length:
            return None
        piece = limits.piece
        while length > piece * limits.max_pieces and piece * piece < length * limits.piece:
            piece *= 4
        return piece

    def split(self, tv: TensorView, piece: int) -> tuple[TensorView, Strided]:
        """Make `tv` the sum of partial results. Returns those, and their layout in memory."""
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
