"""Pushes slices of a product into its operands.

A product that is only used in equal slices, as a gate's and its value's are, becomes one product for each.
Those are siblings, so the op that combines them fits their kernel's epilogue.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import filterfalse

from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import Expr
from tilefuse.fusion.ir.builder import logical_shape, reduced_places, replaced
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import Element, Pointwise, Slice, is_grouped, mma_of, rebuild
from tilefuse.fusion.ir.rewrite import Rewriter, rewrite
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ir.traverse import backward_slice, forward_slice, is_plain_view, own_element
from tilefuse.fusion.schedule.domain import IterDomain
from tilefuse.fusion.schedule.inlining import elements_read
from tilefuse.scheduler.analysis.access import evaluate, volume
from tilefuse.scheduler.analysis.contraction import MAX_SIBLINGS, is_on_tensor_cores, unfolded
from tilefuse.scheduler.passes.sink_views import ViewSinker
from tilefuse.scheduler.passes.sized import Sized
from tilefuse.scheduler.plan import Options
from tilefuse.scheduler.sizes import SizeClass


@dataclass(frozen=True, eq=False)
class _Piece:
    """A slice that reads the product at `read`."""

    tv: TensorView
    mma: TensorView
    read: Element

    def walkers(self, place: int) -> list[IterDomain]:
        """The slice's axes that walk one axis of the product."""
        return [axis for axis in self.tv.axes if axis.var in self.read[place].vars]

    def sliced_axis(self, sizes: SizeClass) -> int | None:
        """The place of the product's axis that is walked in part, by axes of the slice that walk no other."""
        mma = self.mma
        for d, (axis, position) in enumerate(zip(mma.axes, self.read, strict=True)):
            walkers = self.walkers(d)
            is_alone = all(sum(own.var in i.vars for i in self.read) == 1 for own in walkers)
            if not walkers or not is_alone or evaluate(volume(walkers) - axis.extent, sizes) == 0:
                continue
            # Rows with gaps between them are copied first, which must cost less than storing the product.
            is_cheap = evaluate(volume(mma.reduction_axes) * axis.extent - volume(mma.axes), sizes) < 0
            is_strided = len(walkers) == 1 and algebra.linear(position, [walkers[0].var]) is not None
            moves_groups = is_grouped(mma) and d == 0
            return d if (is_strided or is_cheap) and not moves_groups else None
        return None


def push_slices_into_mma(fusion: Fusion, options: Options) -> Fusion | Sized[tuple[tuple[_Piece, int], ...]]:
    products = (mma for mma in fusion.mmas if mma_of(mma).is_plain or is_grouped(mma))
    families = [
        pieces
        for mma in products
        if (pieces := _pieces(mma)) and is_on_tensor_cores(mma, allow_tf32=options.allow_tf32)
    ]

    def decide(sizes: SizeClass) -> tuple[tuple[_Piece, int], ...]:
        return tuple(pair for pieces in families for pair in _sliced_axes(pieces, sizes))

    def apply(decision: tuple[tuple[_Piece, int], ...]) -> Fusion:
        chosen = {piece.tv: (piece, place) for piece, place in decision}
        return rewrite(fusion, lambda new, tv: _pushed(new, *chosen[tv]), chosen.__contains__)

    return Sized(decide, apply) if families else fusion


def _pieces(mma: TensorView) -> list[_Piece]:
    """The slices in which every path from the product ends, if all paths are pointwise."""

    def passes(tv: TensorView) -> bool:
        return not isinstance(op := tv.definition, Slice) and (isinstance(op, Pointwise) or is_plain_view(tv))

    ends = sorted(
        filterfalse(passes, forward_slice([mma], lambda tv: not passes(tv))), key=lambda tv: tv.serial
    )
    if len(ends) > MAX_SIBLINGS or not all(isinstance(tv.definition, Slice) for tv in ends):
        return []
    between = backward_slice([tv.operands[0] for tv in ends], lambda tv: tv.serial <= mma.serial)
    if any(unfolded(operand) is not None for operand in mma.operands) or not set(ends).isdisjoint(between):
        return []
    pieces = []
    for tv in ends:
        read, *others = elements_read(mma, tv, own_element(tv.axes))
        if others or read is None:
            return []
        pieces.append(_Piece(tv, mma, read))
    return pieces


def _sliced_axes(pieces: Sequence[_Piece], sizes: SizeClass) -> list[tuple[_Piece, int]]:
    """Each piece with the axis to slice, or nothing unless they are equal and do no work twice."""
    size, *others = {evaluate(volume(piece.tv.axes), sizes) for piece in pieces}
    if others or not 0 < size * len(pieces) <= evaluate(volume(pieces[0].mma.axes), sizes):
        return []
    found = [(piece, place) for piece in pieces if (place := piece.sliced_axis(sizes)) is not None]
    return found if len(found) == len(pieces) else []


def _pushed(new: Rewriter, piece: _Piece, place: int) -> TensorView | None:
    mma, walkers = piece.mma, piece.walkers(place)
    steps, extent = algebra.row_major_strides(axis.extent for axis in walkers), volume(walkers)
    d = mma.logical.index(mma.axes[place])

    def position(i: Expr) -> Expr:
        pairs = zip(walkers, steps, strict=True)
        digits = {
            axis.var: i // step if axis is walkers[0] else i // step % axis.extent for axis, step in pairs
        }
        return algebra.substitute(piece.read[place], digits)

    def part(operand: TensorView) -> TensorView:
        if operand.axes[d].is_broadcast:
            return operand
        shape = replaced(operand.extents, d, extent)
        return new.like(operand).view(operand, shape, lambda *i: replaced(i, d, position(i[d])), node=Slice)

    op = rebuild(mma_of(mma), [part(new[operand]) for operand in mma.operands])
    product = new.like(mma).add(op, replaced(logical_shape(mma), d, extent), mma.dtype, reduced_places(mma))
    epilogue = set(forward_slice([mma], lambda tv: tv.serial >= piece.tv.serial))
    sinker = ViewSinker(new, piece.tv.axes, epilogue.__contains__)
    index = replaced(piece.read, place, algebra.dot(own_element(walkers), steps))
    sinker.given[mma] = sinker.leaf(product, tuple(index))
    value = sinker.element(piece.tv, own_element(piece.tv.axes))
    return value if value.extents == piece.tv.extents else None
