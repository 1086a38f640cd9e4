"""The schedule of a product on the CUDA cores, for given tiles."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tilefuse.fusion.index import algebra
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import Copy
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.schedule.domain import IterDomain
from tilefuse.fusion.schedule.parallel import MemoryType, Role
from tilefuse.fusion.schedule.parallel import ParallelType as P
from tilefuse.fusion.schedule.primitives import circular_buffer
from tilefuse.fusion.schedule.tile_scheduler import Sharing
from tilefuse.fusion.target.gpu import VECTOR_BYTES, WARP_THREADS, resident_clusters
from tilefuse.scheduler.analysis.access import volume
from tilefuse.scheduler.product.axes import Axes, Operand
from tilefuse.scheduler.product.tiles import COLUMN_LANES, PRODUCER_REGISTERS, PRODUCER_THREADS, Lie, Tiles
from tilefuse.scheduler.steps import follow, kernel_name, merge_all, order_loops, vectorize

DEEP_LANES = 8  # that copy neighbours along K: of float32, one 32-byte sector
SMALLEST_ASYNC_BYTES = 4


@dataclass(frozen=True)
class _Loops:
    """Axes of the first output. Pairs are in the order (M, N)."""

    whole: dict[IterDomain, IterDomain]  # for each axis of the accumulator
    tile: IterDomain  # the innermost of the loops outside one tile
    sides: list[IterDomain]  # of a tile, as they were before they were divided
    threads: list[IterDomain]
    registers: list[IterDomain]
    runs: list[IterDomain]
    sharing: Sharing | None


def schedule(fusion: Fusion, tiles: Tiles) -> None:
    axes = Axes(fusion)
    acc, (out, *others) = axes.mma, fusion.outputs
    fusion.name = kernel_name(fusion, "product", str(tiles))
    fusion.min_blocks_per_sm = tiles.blocks_per_sm(fusion.gpu)
    loops = _tile_output(out, axes, tiles)
    for other in others:
        own = axes.reshapings[other].undo(other)
        follow(other, out, {own[axis]: shared for axis, shared in loops.whole.items()})
        other.inline_at(out, loops.tile)

    acc.name = "acc"
    k_tile, k = acc.split(merge_all(acc, axes.k).named("k"), tiles.depth, name="k_tile")
    acc.inline_at(out, loops.tile)
    if loops.sharing is not None:
        k_tile = acc.take_share(k_tile, loops.sharing)
    order_loops(acc, [k_tile, *loops.threads, k, *loops.registers], last=None)
    acc.parallelize({k: P.Unroll})

    shared, fragments = [], []
    for side, (operand, lie) in enumerate(zip(axes.operands, axes.lies, strict=True)):
        tile = _stage(operand, lie, (acc, k_tile), (k, loops.sides[side]), tiles, f"{'ab'[side]}_smem")
        fragment = tile.cache_after(name=f"{'ab'[side]}_regs")
        fragment.inline_at(acc, k)
        if loops.runs[side] in fragment.own_loops:
            fragment.parallelize({loops.runs[side]: P.Vectorize})
        shared.append(tile)
        fragments.append(fragment)
    producer = Role(PRODUCER_THREADS // WARP_THREADS, PRODUCER_REGISTERS) if tiles.has_producer else None
    circular_buffer(shared, tiles.stages, producer=producer)
    circular_buffer(fragments, 2)
    for tv in fusion.outputs:
        vectorize(tv, loops.runs[tiles.columns])


def _tile_output(out: TensorView, axes: Axes, tiles: Tiles) -> _Loops:
    whole = axes.reshapings[out].undo(out)
    m, n = (merge_all(out, [whole[axis] for axis in side]) for side in axes.sides)
    m_tile, m = out.split(m.named("m"), tiles.block[0], name="m_tile")
    n_tile, n = out.split(n.named("n"), tiles.block[1], name="n_tile")
    tile = out.merge(m_tile, n_tile, group=tiles.raster, name="tile")
    block = tile = merge_all(out, [*(whole[axis] for axis in axes.batch), tile])

    sharing: Sharing | None = None
    steps = algebra.ceildiv(volume(axes.k), tiles.depth)
    if tiles.streams:
        sharing = out.stream(tile, steps, resident_clusters())
        block, tile = sharing.worker, sharing.visit
    elif tiles.split_k > 1:
        sharing = out.share(tile, steps, tiles.split_k)
        block = tile = sharing.visit
    out.parallelize({block.named("block"): P.Block})

    rows, columns = 1 - tiles.columns, tiles.columns
    row_warp, row_part, row_lane, row_run = _divide(out, (m, n)[rows], tiles, rows)
    column_warp, column_part, column_lane, column_run = _divide(out, (m, n)[columns], tiles, columns)
    # Shared memory serves two lanes at once if they read one address, and are 1 or 2 apart.
    row_lane, row_twin = out.split(row_lane, 2)
    strides = {
        row_warp: WARP_THREADS * tiles.warps[columns],
        column_warp: WARP_THREADS,
        row_lane: 2 * COLUMN_LANES,
        column_lane: 2,
        row_twin: 1,
    }
    registers = [row_part, row_run, column_part, column_run]
    order_loops(out, [*dict.fromkeys([block, tile]), *strides, *registers], last=column_run)
    out.parallelize({axis: P.Threads(stride) for axis, stride in strides.items()})
    out.parallelize(dict.fromkeys(registers, P.Unroll))
    runs = [row_run, column_run] if columns else [column_run, row_run]
    return _Loops(whole, tile, [m, n], list(strides), registers, runs, sharing)


def _divide(
    tv: TensorView, axis: IterDomain, tiles: Tiles, side: int
) -> tuple[IterDomain, IterDomain, IterDomain, IterDomain]:
    """Return (warp, part, lane, run). A warp's lanes read each part in one contiguous access."""
    name = "mn"[side]
    warp, inside = tv.split(axis, tiles.warp[side], name=f"{name}_warp")
    part, inside = tv.split(inside, tiles.lanes[side] * tiles.run(side), name=f"{name}_part")
    lane, run = tv.split(inside, tiles.run(side), name=f"{name}_lane")
    return warp, part, lane, run


def _stage(
    operand: Operand,
    lie: Lie,
    inside: tuple[TensorView, IterDomain],
    box: tuple[IterDomain, IterDomain],
    tiles: Tiles,
    name: str,
) -> TensorView:
    """One K step's tile of an operand in shared memory, where neighbours along M or N lie side by side."""
    source, threads = operand.staged, PRODUCER_THREADS if tiles.has_producer else tiles.threads
    # A producer can afford to wait for whole vectors in registers. Warps that also multiply cannot.
    by_registers = lie.is_deep and tiles.has_producer
    is_async = operand.is_copied and source.dtype.bytes >= SMALLEST_ASYNC_BYTES and not by_registers
    tile = source.cache_after(Copy.Async if is_async else Copy.Plain, consumers=[operand.reader], name=name)
    tile.set_memory_type(MemoryType.Shared)
    tile.inline_at(*inside)
    if not lie.is_deep:
        _copy_straight(tile, *box, threads, math.gcd(lie.vector, box[1].extent.lo))
        return tile
    element = _copy_transposed(tile, *box, threads, lie.vector if by_registers else 1)
    tile.parallelize({element: P.Unroll if by_registers else P.Vectorize})
    if by_registers:
        loaded = source.cache_after(consumers=[tile], name=f"{name}_loaded")
        if element in loaded.inline_at(tile, tile.own_loops[0]):
            loaded.parallelize({element: P.Vectorize})
    return tile


def _copy_straight(tile: TensorView, k: IterDomain, side: IterDomain, threads: int, vector: int) -> None:
    tile.set_allocation_domain([k, side])
    pieces, element = tile.split(side, vector)
    step, thread = tile.split(tile.merge(k, pieces), threads, name="i")
    order_loops(tile, [step, thread], last=element)
    tile.parallelize({step: P.Unroll, thread: P.Thread, element: P.Vectorize})


def _copy_transposed(
    tile: TensorView, k: IterDomain, side: IterDomain, threads: int, vector: int
) -> IterDomain:
    """Lay runs of the side one after another along K, with a spare place that staggers their banks.

    Returns the `vector` neighbours along K that one thread copies.
    """
    runs, run = tile.split(side, VECTOR_BYTES // max(4, tile.dtype.bytes))
    whole, padded = tile.split(k, k.extent.lo + 1)
    tile.set_allocation_domain([whole, runs, padded, run])
    lanes = math.gcd(k.extent.lo, DEEP_LANES) // vector
    k_step, k_lane = tile.split(padded, lanes * vector, name="j")
    k_lane, element = tile.split(k_lane, vector)
    step, runs = tile.split(runs, threads // lanes // run.extent.lo, name="i")
    order_loops(tile, [whole, step, k_step, runs, run, k_lane], last=element)
    tile.parallelize({step: P.Unroll, k_step: P.Unroll})
    tile.parallelize({runs: P.Threads(lanes * run.extent.lo), run: P.Threads(lanes), k_lane: P.Thread})
    return element
