"""Operands on their way in: from global to shared memory, and from there to a thread's registers."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from tilefuse.fusion.ir.nodes import Copy, Pointwise, Unstaged
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ir.traverse import backward_slice
from tilefuse.fusion.schedule.domain import IterDomain
from tilefuse.fusion.schedule.parallel import MemoryType
from tilefuse.fusion.schedule.parallel import ParallelType as P
from tilefuse.fusion.target.gpu import TMA_MAX_BOX_SIDE, VECTOR_BYTES
from tilefuse.scheduler.matmul.config import PRODUCER_THREADS, Config
from tilefuse.scheduler.matmul.operands import fragment_copy, group_of_scales
from tilefuse.scheduler.matmul.problem import Load
from tilefuse.scheduler.matmul.roles import Side
from tilefuse.scheduler.matmul.tiling import Tiles
from tilefuse.scheduler.steps import merge_all, whole_or
from tilefuse.scheduler.tile_steps import in_pairs, lay_out_in_boxes, load_by_threads


@dataclass(frozen=True)
class Loops:
    """The tensor that the instructions compute, and its axes."""

    mma: TensorView
    k_tile: IterDomain
    k_in_tile: IterDomain  # as it was before it was split further
    k_step: IterDomain
    blocks_of_columns: IterDomain
    tile: tuple[IterDomain, IterDomain, IterDomain]  # the instruction's, or with FMAs one lane's


def stage(tv: TensorView, acc: TensorView, load: Load, loops: Loops, tiles: Tiles, config: Config) -> None:
    """Loads one K step's tile of a matrix to shared memory, as boxes as wide as the swizzle, side by side."""
    operand, side, width = load.layout, load.side, config.swizzle_bytes(load)
    tv.set_memory_type(MemoryType.Shared)
    length, *depths = sorted(tv.inline_at(acc, loops.k_tile), key=lambda axis: axis.is_reduction)
    depth = merge_all(tv, depths)
    halves = []
    if config.held_length(side) < config.cta_tile[side]:
        half, length = tv.split(length, config.pair, inner=False, name="half")
        tv.parallelize({half: P.Paired(tiles.ranks[config.rows])})
        halves.append(half)
    slow, fast = (length, depth) if operand.k_major else (depth, length)
    is_plain = (
        not config.atom.reads_shared and tv.dtype.bits > 16 and fragment_copy(tv.dtype, operand) is Copy.Plain
    )
    box, rows, fast = lay_out_in_boxes(
        tv,
        slow,
        fast,
        width,
        outer=halves,
        spreads_rows=is_plain and not operand.by_tma and slow.extent.lo % 8 == 0,
    )
    if operand.by_tma:
        rank, is_shared = tiles.ranks[1 - side], config.multicasts(load)  # the blocks along it need one tile
        share, slow = tv.split(slow, rank.extent if is_shared else 1, inner=False, name="share")
        tallest = operand.box_rows or (0 if slow.extent.lo <= TMA_MAX_BOX_SIDE else 64)
        band, slow = tv.split(slow, whole_or(slow, math.gcd(slow.extent.lo, tallest)), name="band")
        sharing = P.Multicast(rank) if is_shared else P.Unroll
        tv.parallelize({box: P.Unroll, share: sharing, band: P.Unroll, slow: P.Bulk, fast: P.Bulk})
        if config.problem.skips_overhang(load.side):
            tv.skip_overhang()
        if steps := config.prefetched_steps(load):
            tv.prefetch(steps)
    else:
        load_by_threads(tv, [box, *rows], fast, config.loader_threads)


def _as_fragments(
    tv: TensorView, acc: TensorView, side: Side, loops: Loops, config: Config
) -> list[IterDomain]:
    """Holds an operand's fragments in registers, and returns the register axes of one instruction.

    They are those of one step along K or, for asynchronous MMAs, of a whole stage, whose steps run together.
    """
    tv.inline_at(acc, loops.k_tile if config.atom.is_async else loops.k_step)
    rows, columns, k = loops.tile
    instruction = replace(config.atom, n=config.instruction_columns)
    if side == config.rows:
        return tv.distribute([rows, k], instruction.a_layout)
    return tv.distribute([columns, k], instruction.b_layout)


def load_fragments(
    shared: TensorView, acc: TensorView, load: Load, loops: Loops, config: Config
) -> TensorView:
    """Loads a staged matrix to registers, four 8x8 matrices at a time where possible."""
    name = shared.name.replace("smem", "fragments")
    if config.atom.is_simt:
        tv, run = shared.cache_after(name=name), loops.tile[load.side != config.rows]
        if run in tv.inline_at(acc, loops.k_step):
            tv.parallelize({run: P.Vectorize})
        return tv
    is_alike = shared.dtype.bits == config.problem.operands.bits
    how = fragment_copy(shared.dtype, load.layout) if is_alike else Copy.Plain
    tv = shared.cache_after(how, name=name)
    matrices = _as_fragments(tv, acc, load.side, loops, config)
    if load.side != config.rows:
        matrices = in_pairs(tv, loops.blocks_of_columns, matrices)
    tv.parallelize(dict.fromkeys(matrices, P.Matrix if how is Copy.LdMatrix else P.Unroll))
    if not is_alike and load.layout.k_major and config.problem.operands.bits < 32:
        tv.parallelize({matrices[-1]: P.Vectorize})
    return tv


def compute_fragments(
    operand: TensorView, acc: TensorView, side: Side, loops: Loops, config: Config
) -> list[TensorView]:
    """Schedules the prologue. Returns those of its unstaged inputs, such as scales, that the producer copies.

    Each thread loads the others for itself.
    """
    registers, shared = _as_fragments(operand, acc, side, loops, config), []
    if config.problem.operands.bits < 32:
        operand.parallelize({registers[-1]: P.Vectorize})  # they are rounded in pairs
    for tv in backward_slice([operand], lambda tv: not isinstance(tv.definition, Pointwise)):
        if isinstance(tv.definition, Unstaged):
            cache, copies = cache_unstaged(tv, acc, loops.k_tile, config)
            cache.inline_at(operand, operand.loop[operand.depth - 1])
            shared += copies
    return shared


def cache_unstaged(
    tv: TensorView, acc: TensorView, k_tile: IterDomain, config: Config
) -> tuple[TensorView, list[TensorView]]:
    """Returns a copy in registers, to be inlined, and the producer's copy before it if there is one."""
    (source,), shared = tv.operands, []
    name = source.name
    if config.has_producer and _is_one_copy(tv, config.cta_tile[2]):
        shared.append(source := source.cache_after(Copy.Async, consumers=[tv], name=f"{name}_smem"))
        stage_scales(source, acc, k_tile, in_runs=True)
    return source.cache_after(consumers=[tv], name=f"{name}_step"), shared


def _is_one_copy(scales: TensorView, depth: int) -> bool:
    """Whether one cp.async brings a row's scales for a step of this depth."""
    if (group := group_of_scales(scales)) is None or depth % group:
        return False
    (source,), count = scales.operands, depth // group
    assert source.memory is not None
    starts = (source.extents[-1], *source.memory.strides[:-1])
    is_aligned = all(start.divisor % count == 0 for start in starts)
    return is_aligned and count * source.dtype.bytes in (4, 8, 16) and source.memory.alignment == VECTOR_BYTES


def stage_scales(scales: TensorView, acc: TensorView, k_tile: IterDomain, *, in_runs: bool = False) -> None:
    """Has the producer's threads copy one step's scales. A consumer's own load would stall every step."""
    scales.set_memory_type(MemoryType.Shared)
    box = scales.inline_at(acc, k_tile)
    run = [axis for axis in box if in_runs and axis.is_reduction]
    if rows := [axis for axis in box if axis not in run]:
        turn, thread = scales.split(merge_all(scales, rows), PRODUCER_THREADS, name="i")
        scales.parallelize({turn: P.Unroll, thread: P.Thread, **dict.fromkeys(run, P.Vectorize)})
