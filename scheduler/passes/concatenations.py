"""Turns a `cat` of many tensors into a `Concatenation`, whose pieces are each written to their own place.

As a choice among its pieces a `cat` fuses with its readers, but each element then pays for every piece.
"""

from __future__ import annotations

import itertools

from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import Concatenation, Piece, function_of
from tilefuse.fusion.ir.printer import definition
from tilefuse.fusion.ir.rewrite import Rewriter, rewrite
from tilefuse.fusion.ir.scalars import CONVERSIONS
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ir.traverse import backward_slice, beneath, is_load
from tilefuse.fusion.target.gpu import SECTOR_BYTES
from tilefuse.scheduler.analysis.access import evaluate, innermost_axes, volume
from tilefuse.scheduler.passes.sized import Sized
from tilefuse.scheduler.plan import Options
from tilefuse.scheduler.sizes import SizeClass

FEW_PIECES = 4  # a choice among these keeps up with memory
MANY_PIECES = 16  # a choice among more is slow to compile, and slower than even partial stores
CHOICES_OF_A_LAUNCH = 1 << 22  # elements times pieces that take as long as one more kernel


def form_concatenations(fusion: Fusion, options: Options) -> Fusion | Sized[tuple[TensorView, ...]]:
    earlier = {_unconverted(tv.operands[1]) for tv in fusion.tensors if _joins(tv)}
    found = {tv: _pieces(tv) for tv in fusion.tensors if _joins(tv) and tv not in earlier}
    if not (found := {tv: pieces for tv, pieces in found.items() if _may_pay(tv, pieces)}):
        return fusion
    innermost = innermost_axes(fusion.tensors)
    launches = {tv: len(set(map(_work, pieces))) for tv, pieces in found.items()}

    def is_worth_it(tv: TensorView, sizes: SizeClass) -> bool:
        count, dim = len(found[tv]), _dim(tv)
        is_innermost = innermost[tv] == dim or all(extent == 1 for extent in tv.extents[dim + 1 :])
        has_whole_sectors = (
            not is_innermost or evaluate(tv.extents[dim], sizes) * tv.dtype.bytes >= count * SECTOR_BYTES
        )
        is_large = evaluate(volume(tv.axes), sizes) * count >= CHOICES_OF_A_LAUNCH * launches[tv]
        return (count > MANY_PIECES and launches[tv] <= FEW_PIECES) or (has_whole_sectors and is_large)

    def rule(new: Rewriter, tv: TensorView) -> TensorView:
        values = [new[piece] for piece in found[tv]]
        operands = tuple(x if x.dtype is tv.dtype else new.apply("cast", x, to=tv.dtype) for x in values)
        return new.like(tv).add(Concatenation(operands, _dim(tv)), tv.extents, tv.dtype)

    return Sized(
        lambda sizes: tuple(tv for tv in found if is_worth_it(tv, sizes)),
        lambda chosen: rewrite(fusion, rule, chosen.__contains__),
    )


def _work(piece: TensorView) -> tuple[str, ...]:
    """Equal for pieces that can share a launch, which needs the same offsets and constants."""
    count = itertools.count()
    steps = backward_slice([piece], lambda tv: bool(tv.reduction_axes) or next(count) > MANY_PIECES)
    blank = dict.fromkeys((x for tv in steps for x in tv.operands), "")
    return tuple(definition(tv, blank) for tv in steps)


def _may_pay(tv: TensorView, pieces: list[TensorView]) -> bool:
    """A mere copy has nothing to fuse with, so there even a few pieces gain."""
    is_copy = all(map(is_load, pieces)) and all(reader.memory for reader in tv.consumers)
    return len(pieces) > (2 if is_copy else FEW_PIECES)


def _unconverted(tv: TensorView) -> TensorView:
    return beneath(tv, lambda step: function_of(step) in CONVERSIONS)


def _joins(tv: TensorView) -> bool:
    """Whether it is the choice between a piece and those before it."""
    return function_of(tv) == "where" and isinstance(_unconverted(tv.operands[2]).definition, Piece)


def _pieces(tv: TensorView) -> list[TensorView]:
    """The tensors that are joined. There are none if an earlier pass has rewritten one's placement."""
    whole, placed = tv, []
    while _joins(tv):
        placed.append(_unconverted(tv.operands[2]))
        tv = _unconverted(tv.operands[1])
    placed.append(tv)
    is_intact = all(isinstance(x.definition, Piece) and x.extents == whole.extents for x in placed)
    return [x.operands[0] for x in reversed(placed)] if is_intact and not whole.dtype.is_packed else []


def _dim(tv: TensorView) -> int:
    """The one axis along which the choice varies."""
    return next(d for d, extent in enumerate(tv.operands[0].extents) if extent != 1)
