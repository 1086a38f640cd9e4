"""Estimates how long each candidate takes, from the card's properties and a few fitted constants.

A kernel is held up by whichever is slowest: the busiest SM's path through its tiles, the card's power limit,
the L2, or memory. `benchmarks/fit_cost_model.py` fits the constants.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from tilefuse.fusion.schedule.tile_scheduler import FEWEST_STEPS, MOST_PARTS
from tilefuse.fusion.target.gpu import VECTOR_BYTES
from tilefuse.scheduler.matmul.config import WARP_ROWS, Config, Load
from tilefuse.scheduler.matmul.roles import SIDES

Array: TypeAlias = Any  # one number for each candidate
LINE_BYTES = 128
# For each row of a TMA box that lies past the tensor's edge. Such rows cost anything from nothing to twice
# this, for no cause that the shape shows. A fit would average that away, and choose the kernels that risk it.
OVERHANG_MICROSECONDS = 0.0022
FITTED_L2_BYTES = 60 << 20  # the constants come from an H200
DIRECT_LOAD_SLOWDOWN = 3.5  # of an epilogue's own loads against its stores, for each byte, on an H200
SPILL_SLOWDOWN = 1.2  # seen on an H200, with an epilogue beside 192 accumulators
REREAD_SLOWDOWN = 1.5  # three gradients of a layer norm took 1.4 to 1.7 times their estimates, on an H100
MMA_SYNC_SLOWDOWN = 1.7  # against wgmma, on one SM of an H200
FOLD_SLOWDOWNS = {1: 1.7, 2: 1.12}  # on an H200, by the warpgroups that take turns to multiply and to fold
COLUMN_SCALES_SLOWDOWN = 1.4  # of a fold that loads a scale for each column
SHORT_ROWS_SLOWDOWN = 1.05  # of 8-bit operands in steps of half a line
BARRIER_DEPTH = 3.4  # of float64 along K that would take as long as a step's barrier, on an H200
PROLOGUE_MICROSECONDS = 1 / (128 * 1700)  # for one operation on one element, on one SM
DRAIN_MICROSECONDS = 0.1  # from a step's last MMA to the first of the next, where they cannot overlap
SHUFFLE_OPS = 4  # for each element of a warp's 16 rows, to reduce them across lanes
WAIT_MICROSECONDS = 0.6  # for the other blocks of a cluster to send their parts of a row
MOST_PARTIALS = 0.045  # of a product's 16-bit size, where nothing else is written: it is fused to save memory
IM2COL_MICROSECONDS = 0.0014  # more for each row of an im2col box, however short; measured on an H200


@dataclass(frozen=True)
class Extents:
    batch: int
    m: int
    n: int
    k: int
    outer_k: int = 1  # the product of the K axes that are walked, not tiled
    operands_aligned: bool = True  # whether their rows start on cache lines
    outputs_aligned: bool = True
    repeats: tuple[float, ...] = (1.0, 1.0)  # of each element in an unfolded operand
    groups: int = 1  # of rows, each of which starts a new tile


@dataclass(frozen=True)
class Constants:
    """In microseconds, for one unit of what the comment names. 16-bit operands are the unit of MMA work."""

    start: float = 2.29  # kernel
    cluster_start: float = 0.0949  # kernel with clusters
    stream_start: float = 0.0895  # kernel with a stream
    mma: float = 0.355  # 2^20 multiply-adds on one SM, at full clock
    smem: float = 0.00623  # KiB that the tensor cores read from shared memory
    feed: float = 0.00416  # KiB that one SM receives
    step: float = 0.13  # iteration of the main loop with two boxes, at least
    latency: float = 1.59  # trip to memory, which a ring's stages share
    stall: float = 0.00039  # row of a box past the edge, where memory sets the pace
    tile: float = 0.291  # tile of a block, beside its main loop
    store: float = 0.0153  # KiB that an epilogue stores or loads
    arithmetic: float = 0.00999  # 1024 operations of an epilogue
    share: float = 1.75  # exchange of partial sums
    second_kernel: float = 3.27  # kernel that adds up partial sums
    gather: float = 0.0132  # KiB of partial sums that one SM moves
    l2: float = 0.0714  # MiB from the L2
    power_mma: float = 0.0161  # 2^20 multiply-adds on each SM, at the power limit
    power_smem: float = 0.00351  # KiB read from shared memory on each SM
    power_l2: float = 0.0154  # MiB from the L2
    # Pure numbers.
    memory: float = 0.795  # the time that memory takes, relative to its rated bandwidth
    power_memory: float = 0.964  # the same at the power limit
    idle: float = 0.442  # more of that time if no SM loaded; fewer SMs keep fewer bytes in flight
    split_lines: float = 2.35  # L2 traffic of rows that straddle cache lines, relative to aligned ones
    split_stores: float = 1.31
    short_stores: float = 1.5  # the same for each halving of a store's rows
    coupling: float = (
        0.214  # extra time for memory traffic that one block of a cluster waits for, and so all do
    )
    l2_share: float = 0.424  # of the L2 that holds operands from one wave to the next
    sharpness: float = 13.5  # the p of the p-norm that stands in for the slowest of several limits

    def slowest(self, *limits: Array) -> Array:
        return sum(limit**self.sharpness for limit in limits) ** (1 / self.sharpness)


FITTED = Constants()


@dataclass(frozen=True)
class _Work:
    """How each candidate divides a problem. Tiles and workers count whole clusters."""

    tiles: Array
    steps: Array  # of a tile
    workers: Array
    visits: Array  # of the busiest worker
    path: Array  # its steps
    parts: Array  # of a shared tile
    skewed: Array  # tiles that are out of step with the others along K, and so share no operands
    edges: list[
        tuple[Array, Array]
    ]  # along M and N: its steps in a ragged tile, and a box's rows past the edge
    stored_bytes: float  # for each element
    straddling: float


def _boxes(c: Config, load: Load) -> int:
    """The TMA copies of a matrix that is contiguous along M or N. One thread issues them in turn."""
    is_cut = load.layout.by_tma and not load.layout.k_major
    return c.cta_tile[load.side] * load.bits // 8 // c.swizzle_bytes(load) if is_cut else 1


def _im2col_rows(c: Config, load: Load) -> float:
    """The rows that one block has TMA unfold for a matrix in each step."""
    shared_bytes = c.cta_tile[load.side] * c.cta_tile[2] * load.bits / 8 / c.cluster[1 - load.side]
    return shared_bytes / c.swizzle_bytes(load) * (load.layout.is_unfolded and load.layout.by_tma)


def _prologue_ops(c: Config) -> int:
    """Of one step of one block. Warps that share rows each compute them."""
    side = c.problem.prologue
    return (
        0 if side is None else c.problem.prologue_ops * c.cta_tile[side] * c.cta_tile[2] * c.counts[1 - side]
    )


def _folding(c: Config) -> tuple[float, float, float]:
    """Partial bytes and operations for each element, and a tile's waits for other warps or blocks."""
    written = operations = waits = 0.0
    for fold in c.problem.reductions:
        written += 0 if fold.is_whole else fold.bytes / c.part_elements(fold)
        by_warp = c.reduces_by_warp(fold.sides)
        operations += 1 + by_warp * SHUFFLE_OPS * WARP_ROWS / c.part_elements(fold)
        waits += 0.0 if by_warp else 0.2 + 0.3 * (c.counts[c.columns] > 1 or len(fold.sides) > 1)
        waits += fold.is_whole and c.cluster[c.columns] > 1
    return written, operations, waits


def _slowdown(c: Config) -> float:
    """Of the tensor cores' work on one byte of K, against the 16-bit floats that the constants come from."""
    problem, k = c.problem, c.cta_tile[2]
    slowdown = problem.instructions[-1].slowdown
    if problem.bits == 64:
        return slowdown * (1 + BARRIER_DEPTH / k)
    if c.is_hopper and problem.folds:
        slowdown *= FOLD_SLOWDOWNS.get(math.prod(c.counts), 1) * COLUMN_SCALES_SLOWDOWN**c.has_column_scales
    return slowdown * (SHORT_ROWS_SLOWDOWN if problem.bits == 8 and k < LINE_BYTES else 1)


def _lockstep(c: Config) -> float:
    """Blocks that hold a row together also wait for each other's loads. Fitted to 66 kernels on an H200."""
    blocks = 1 if c.problem.whole is None else c.cluster[c.problem.whole]
    exposed = 1.1 ** (c.teams == 1) * 1.08 ** (c.direct_bytes > 0)
    return 1.0 if blocks == 1 else (1.04 + 0.0125 * blocks) * exposed


class Model:
    """Scores the candidates of one problem, all at once."""

    def __init__(self, configs: Sequence[Config]) -> None:
        self.configs, self.problem = configs, configs[0].problem

        def each(values: Any) -> Array:
            return np.array(list(values), float).T

        self.bm, self.bn, self.bk = each(c.cta_tile for c in configs)
        self.cm, self.cn = each(c.cluster for c in configs)
        self.stages, self.teams, self.raster = each((c.stages, c.teams, c.raster) for c in configs)
        self.split, self.streams = each((c.split_k, c.split_k_mode == "stream") for c in configs)
        self.warps, self.staged = each((c.team_threads // 32, c.smem_epilogue) for c in configs)
        # A store of less than a line costs more: along a narrow piece, or across accumulator rows.
        self.halvings = 0
        for output in self.problem.outputs[:1]:
            runs = each(c.piece if output.contiguous == c.columns else WARP_ROWS for c in configs)
            self.halvings = np.log2(np.maximum(1, LINE_BYTES / (runs * output.bytes)))
        self.partial_bytes, self.fold_ops, self.exchanges = each(map(_folding, configs))
        loads = self.problem.loads
        ends = loads[0], loads[-1]
        self.sharers = [each(c.cluster[1 - e.side] if c.multicasts(e) else 1 for c in configs) for e in ends]
        self.pixels = each(sum(_im2col_rows(c, load) for load in loads) for c in configs)
        self.loaded_bytes, self.spills = each((c.direct_bytes, c.may_spill) for c in configs)
        self.boxes = each(sum(_boxes(c, load) for load in loads) for c in configs)
        self.lockstep = each(map(_lockstep, configs))
        self.prologue_ops = each(map(_prologue_ops, configs))
        self.in_parallel = each(c.has_second_kernel for c in configs)
        # A wgmma reads both operands for every 64 rows; an Ampere warp reads its fragments once.
        rows = each(c.instruction_rows if c.is_hopper else c.warp_tile[c.rows] for c in configs)
        reads_per_product = 1 / rows + 1 / each(c.warp_tile[c.columns] for c in configs)
        if not self.problem.is_hopper:  # siblings share the fragments of their common operand
            copies = self.problem.copies
            reads_per_product = each(sum(1 / c.warp_tile[s] / copies[s] for s in (0, 1)) for c in configs)
        self.weights = [self.problem.staged_bits(side) / self.problem.bits for side in SIDES]
        # Of one step of one block.
        self.cluster, self.row_bytes = self.cm * self.cn, self.bk * self.problem.bits / 8
        # A cluster lies in one group of SMs, which has 16 or 18.
        sms = self.problem.gpu.sm_count
        self.workers = np.where(self.cluster > 2, sms // 16 * (16 // self.cluster), sms // self.cluster)
        work = self.problem.products * self.bm * self.bn * self.row_bytes
        self.products = work / 2 / 2**20 * each(map(_slowdown, configs))
        self.smem_kib = work * reads_per_product / 1024

    def microseconds(self, e: Extents, c: Constants = FITTED) -> Array:
        work = self._work(e, c)
        a_mib, b_mib = self._operand_mib(e, work.workers, work.skewed, c)
        waits = c.coupling * c.l2 * (a_mib * (self.cm > 1) + b_mib * (self.cn > 1)) / np.sqrt(work.visits)
        limit = c.slowest(self._busiest_block(e, work, c) + waits, *self._card(e, work, a_mib + b_mib, c))
        start = c.start + c.cluster_start * (self.cluster > 1) + c.stream_start * self.streams
        limit = limit * REREAD_SLOWDOWN**self.problem.rereads
        return (
            start
            + limit * self.lockstep * SPILL_SLOWDOWN ** (self.spills * (1 + bool(self.problem.reductions)))
            + self._exchange(work, c)
            + self._totals(e, c)
        )

    def _totals(self, e: Extents, c: Constants) -> Array:
        """Writing partial results, and the kernel that reduces them."""
        traffic = 2 * e.batch * e.m * e.n * self.partial_bytes
        return (
            self.problem.has_partials * c.second_kernel
            + traffic * 1e6 / self.problem.gpu.memory_bytes_per_second
        )

    def is_wasteful(self, e: Extents) -> Array:
        """Whether partial results would take the memory that leaving the product unwritten was to save."""
        spread = self.partial_bytes * np.ceil(e.n / self.bn) * self.bn / e.n
        return (spread > 2 * MOST_PARTIALS) & (not self.problem.outputs)

    def _work(self, e: Extents, c: Constants) -> _Work:
        rows, columns = np.ceil(e.m / (self.bm * self.cm)), np.ceil(e.n / (self.bn * self.cn))
        rows = np.minimum(rows + (e.groups - 1) * np.maximum(0.5, 1 - rows / e.groups), e.m)
        tiles, steps = e.batch * rows * columns, np.ceil(e.k / self.bk) * e.outer_k
        workers = self.workers
        visits, path, parts, skewed = self._deal(tiles, steps, workers)
        edges = []
        if self.problem.is_hopper:
            sides = [
                (rows, rows * self.bm * self.cm - e.m, self.bm / self.cn),
                (columns, columns * self.bn * self.cn - e.n, self.bn / self.cm),
            ]
            for count, overhang, box in sides:
                share_of_visits = np.minimum(1, np.maximum(1 / visits, 1.5 / count))
                edges.append(
                    (path * share_of_visits, np.minimum(overhang, box) * self.row_bytes / LINE_BYTES)
                )
        stored = sum(output.bytes for output in self.problem.outputs)
        stored_bytes = stored if e.outputs_aligned else stored * c.split_stores
        straddling = 1 if e.operands_aligned else c.split_lines
        return _Work(tiles, steps, workers, visits, path, parts, skewed, edges, stored_bytes, straddling)

    def _busiest_block(self, e: Extents, work: _Work, c: Constants) -> Array:
        problem, elements = self.problem, self.bm * self.bn
        few_warps = np.maximum(1, 4 / self.warps)  # an SM's tensor cores belong to four warp schedulers
        mma = c.mma * self.products * few_warps * (1 if problem.is_hopper else MMA_SYNC_SLOWDOWN)
        if problem.prologue is not None:  # a warp's arithmetic waits for its MMAs; other warps fill the gaps
            turns = np.maximum(1, self.warps / 4)
            arithmetic = PROLOGUE_MICROSECONDS * self.prologue_ops * (1 + 1 / turns)
            mma = c.slowest(mma, arithmetic) + (np.minimum(mma, arithmetic) + DRAIN_MICROSECONDS) / turns
        received_kib = (self.bm * self.weights[0] + self.bn * self.weights[1]) * self.row_bytes / 1024
        loads = c.feed * received_kib * work.straddling + IM2COL_MICROSECONDS * self.pixels
        step = c.slowest(mma, c.smem * self.smem_kib, loads, c.step * self.boxes / 2, c.latency / self.stages)
        mainloops = work.path * step
        for steps, rows_past_edge in work.edges:
            filling = OVERHANG_MICROSECONDS * (rows_past_edge + (self.bm + self.bn) / 4)
            mainloops += steps * (c.slowest(step, filling) - step)

        narrow = math.sqrt(
            VECTOR_BYTES / min((o.vector * o.bytes for o in problem.outputs), default=VECTOR_BYTES)
        )
        awkward = (2 - self.staged) * narrow * c.short_stores**self.halvings
        moved_kib = elements * (work.stored_bytes * awkward + DIRECT_LOAD_SLOWDOWN * self.loaded_bytes) / 1024
        finishing = (
            c.store * moved_kib + c.arithmetic * (problem.epilogue_ops + self.fold_ops) * elements / 1024
        )
        epilogue = (
            c.tile + WAIT_MICROSECONDS * self.exchanges + finishing * np.maximum(1, np.sqrt(8 / self.warps))
        )
        # With two teams, an epilogue runs beside the other team's main loop.
        each_team = (mainloops + (work.visits - 1) * epilogue) / 2 * (work.visits > 1)
        overlapped = c.slowest(mainloops, each_team) + epilogue
        return np.where(self.teams > 1, overlapped, mainloops + work.visits * epilogue)

    def _card(self, e: Extents, work: _Work, operand_mib: Array, c: Constants) -> tuple[Array, Array, Array]:
        """The times that power, the L2 and memory allow."""
        problem, gpu = self.problem, self.problem.gpu
        all_steps = work.tiles * self.cluster * work.steps
        outputs_mib = e.batch * e.m * e.n * (work.stored_bytes + problem.matrix_bytes) / 2**20
        rows_fetched = (
            np.minimum(self.bm, e.m) * self.weights[0] / self.sharers[0]
            + np.minimum(self.bn, e.n) * self.weights[1] / self.sharers[1]
        )
        l2_mib = all_steps * rows_fetched * self.row_bytes * work.straddling / 2**20 + outputs_mib
        l2_mib = l2_mib * np.clip(FITTED_L2_BYTES / gpu.l2_bytes, 1, 2)  # a smaller L2 has fewer slices
        idle = 1 - np.minimum(1, work.tiles * np.maximum(1, work.parts) / work.workers)
        memory = (operand_mib + outputs_mib) * 2**20 * 1e6 / gpu.memory_bytes_per_second * (1 + c.idle * idle)
        memory = memory + c.stall * sum(steps * rows_past_edge for steps, rows_past_edge in work.edges)
        on_chip = all_steps * (c.power_mma * self.products + c.power_smem * self.smem_kib) / gpu.sm_count
        return on_chip + c.power_l2 * l2_mib + c.power_memory * memory, c.l2 * l2_mib, c.memory * memory

    def _exchange(self, work: _Work, c: Constants) -> Array:
        partial_kib = self.problem.products * self.bm * self.bn * self.problem.accumulator.bytes / 1024
        by_last_block = c.share + c.gather * (work.parts + 1) * partial_kib
        by_kernel = c.second_kernel + 2 * c.l2 * work.tiles * self.cluster * work.parts * partial_kib / 1024
        return (work.parts > 1) * np.where(self.in_parallel, by_kernel, by_last_block)

    def finely_split(self, e: Extents) -> list[Config]:
        """Parallel splits that fill the card, where the tiles are too few even for a stream."""
        tiles = e.batch * np.ceil(e.m / (self.bm * self.cm)) * np.ceil(e.n / (self.bn * self.cn))
        parts = np.minimum(self.workers // tiles, np.ceil(e.k / self.bk) // FEWEST_STEPS)
        wanted = np.flatnonzero((parts > MOST_PARTS) & (self.streams == 0) & (self.teams == 1)).tolist()
        wanted = wanted if self.problem.is_plain else []
        return [replace(self.configs[n], split_k=int(parts[n]), split_k_mode="parallel") for n in wanted]

    def _deal(self, tiles: Array, steps: Array, workers: Array) -> tuple[Array, Array, Array, Array]:
        """The busiest worker's visits and steps, a tile's parts, and the tiles that are out of step."""
        length = np.ceil(steps / self.split)
        parts = np.ceil(steps / length)
        visits = np.ceil(tiles * parts / workers)
        waves, streamed = np.divmod(tiles, workers)
        crowded = 2 * streamed > workers
        most = np.minimum(
            np.minimum(MOST_PARTS, np.ceil(steps / FEWEST_STEPS)), workers // np.maximum(1, streamed)
        )
        stretch = np.ceil(np.where(crowded, streamed * steps / workers, steps / most)) * (streamed > 0)
        stream = (
            waves + (streamed > 0) + crowded,
            waves * steps + stretch,
            np.where(crowded, 3, most) * (streamed > 0),
            streamed * crowded,
        )
        even = (visits, visits * length, parts, 0)
        visits, path, parts, skewed = (
            np.where(self.streams, a, b) for a, b in zip(stream, even, strict=True)
        )
        return visits, path, parts, skewed

    def _operand_mib(self, e: Extents, workers: Array, skewed: Array, c: Constants) -> tuple[Array, Array]:
        """Each wave reads the rows and columns that it covers, unless the L2 still has them."""
        row_mib = e.k * e.outer_k * self.problem.bits / 8 / 2**20
        room = c.l2_share * self.problem.gpu.l2_bytes / 2**20

        def misses(mib: Array) -> Array:
            return np.clip(mib / room - 1, 0, 1)

        height, width = self.bm * self.cm, self.bn * self.cn
        band = np.minimum(self.raster * self.bm, e.m)  # the rows that share columns
        columns = np.minimum(e.n, np.maximum(1, workers * height / band) * width)  # of one wave
        bands, waves_in_band = np.ceil(e.m / band), e.n / columns
        a_mib, b_mib = (weight * row_mib for weight in self.weights)
        a = e.m * (1 + (waves_in_band - 1) * misses(band * a_mib + columns * b_mib))
        b = e.n * (1 + (bands - 1) * misses(band * a_mib + e.n * b_mib))
        b = b + e.n * (min(e.groups, e.m) - 1)
        alone = skewed * misses((band * a_mib + columns * b_mib) * math.sqrt(2))
        a, b = e.batch * a / e.repeats[0] + alone * height, e.batch * b / e.repeats[1] + alone * width
        return a * a_mib, b * b_mib
