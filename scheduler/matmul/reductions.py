"""Reductions in the epilogue. Each thread reduces what it holds of the accumulator, where it lies."""

from __future__ import annotations

from tilefuse.fusion.ir.nodes import Pointwise, Tiled
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.schedule.domain import IterDomain
from tilefuse.fusion.schedule.parallel import ParallelType as P
from tilefuse.fusion.target.atoms import WARP_ROWS
from tilefuse.fusion.target.layouts import Layout, fragment
from tilefuse.scheduler.analysis.access import long_axes, source_of
from tilefuse.scheduler.matmul.config import Config
from tilefuse.scheduler.matmul.roles import Roles, Side, placed_readers
from tilefuse.scheduler.matmul.tiling import PART_AXES, Tiles


def join_pieces(roles: Roles, warp: IterDomain, piece: IterDomain, tiles: Tiles, config: Config) -> None:
    """Gives the warps' partial results the first output's loops, down to its pieces."""
    out = roles.outputs[0].tv
    for output in roles.reduced_outputs:
        unit, own_warp = (axis for axis in output.tv.own_loops if axis.name in PART_AXES)
        output.tv.transform_like(out, {unit: tiles.mma_warps[config.rows], own_warp: warp})
        output.tv.inline_at(out, piece)


def schedule_reductions(roles: Roles, piece: IterDomain | None, tiles: Tiles, config: Config) -> None:
    """Places the reductions, once every tensor of the accumulator's size has its place.

    With a `piece`, they run in that loop of the first output.
    """
    loops = {}
    for sides in dict.fromkeys(output.sides for output in roles.reduced_outputs):
        first, *others = (output.tv for output in roles.reduced_outputs if output.sides == sides)
        loops[sides] = place = _spread_results(first, sides, piece, tiles, config)
        for other in others:
            other.transform_like(first)
            other.inline_at(first, place)
    for tv in reversed(roles.mma.fusion.tensors):
        if tv in roles.reductions:
            sides = roles.sides_of(tv)
            readers = placed_readers(tv)
            reader = next((out for out in readers if out.operands[0] is tv and out.memory), readers[0])
            tv.inline_at(reader, tiles.innermost if roles.is_resident(tv) else loops[sides])
            _spread_terms(tv, sides, roles.is_resident(tv), config)
        elif _is_reused_along_rows(tv, roles):
            tv.inline_at(placed_readers(tv)[0], tiles.innermost)
        elif _is_local_shift(tv, roles):
            (total,) = placed_readers(tv)
            tv.inline_at(total, total.loop[total.depth - 1])


def _is_reused_along_rows(tv: TensorView, roles: Roles) -> bool:
    """Whether it is the last step, such as a norm's rsqrt, that a row needs only once."""
    if not isinstance(tv.definition, Pointwise) or tv not in roles.row_values:
        return False
    return any(reader in roles.full and source_of(reader) is reader for reader in tv.consumers)


def _is_local_shift(tv: TensorView, roles: Roles) -> bool:
    """Whether it is the local maximum or mean that an online reduction subtracts from each term."""
    is_spread = any(isinstance(r.definition, Tiled) for r in tv.consumers)
    return (
        is_spread
        and isinstance(tv.definition, Pointwise)
        and len(tv.axes) == len(roles.mma.axes)
        and tv not in roles.full
    )


def _digits(tv: TensorView, axis: IterDomain, which: int, config: Config) -> list[IterDomain]:
    """Divide 16 rows (0), or a piece's columns (1), between lanes and registers as an accumulator is."""
    return tv.distribute([axis], Layout((fragment(WARP_ROWS, config.piece).axes[which],)))


def _spread_results(
    out: TensorView, sides: tuple[Side, ...], piece: IterDomain | None, tiles: Tiles, config: Config
) -> IterDomain:
    """Has the threads that hold a row or a column store its result. Returns the loop to compute it in."""
    place = tiles.innermost
    if config.rows not in sides:
        warp, rows = out.split(tiles.rows, WARP_ROWS, name="warp")
        out.parallelize({warp: P.Warp, tiles.blocks_of_rows: P.Unroll})
        _digits(out, rows, 0, config)
    elif config.columns not in sides:
        if piece is None:
            place, columns = out.split(tiles.columns, config.piece, name="piece")
            out.parallelize({place: P.Unroll})
            out.reorder([*(axis for axis in out.own_loops if axis not in (place, columns)), place, columns])
        else:
            place, (columns,) = piece, long_axes(out.own_loops)
        pair = _digits(out, columns, 1, config)[-1]
        if config.columns == 1:
            out.parallelize({pair: P.Vectorize})
    return place


def _spread_terms(tv: TensorView, sides: tuple[Side, ...], is_resident: bool, config: Config) -> None:
    for side, axis in zip(sides, tv.reduction_axes, strict=True):
        if is_resident:
            rank, axis = tv.split(axis, config.cta_tile[side], name="rank")
            tv.parallelize({rank: config.ranks(side)})
        if not config.reduces_by_warp(sides):
            unit, axis = tv.split(axis, config.warp_tile[side], name="unit")
            tv.parallelize({unit: config.mma_warps(side)})
        if side == config.columns:
            piece, axis = tv.split(axis, config.piece, name="piece")
            tv.parallelize({piece: P.Unroll})
        elif config.reduces_by_warp(sides):
            i, axis = tv.split(axis, WARP_ROWS, name="i")
            tv.parallelize({i: P.Unroll})
        else:
            i, axis = tv.split(axis, config.instruction_rows, name="i")
            warp, axis = tv.split(axis, WARP_ROWS, name="warp")
            tv.parallelize({i: P.Unroll, warp: P.Warp})
        _digits(tv, axis, int(side == config.columns), config)
