"""Estimates how long each candidate takes, from the card's properties and a few fitted constants.

A kernel is held up by whichever is slowest: the busiest SM's path through its tiles, the card's power limit,
the L2, or memory. `benchmarks/fit_cost_model.py` fits the constants on Hopper. Another card scales them by
its clock, and no SM is taken to pass the peak of its tensor cores.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from tilefuse.fusion.schedule.tile_scheduler import FEWEST_STEPS, MOST_PARTS
from tilefuse.fusion.target.atoms import WARP_ROWS
from tilefuse.fusion.target.costs import SERVING_ROWS, FittedMmaCosts
from tilefuse.fusion.target.gpu import VECTOR_BYTES
from tilefuse.scheduler.matmul.config import Config
from tilefuse.scheduler.matmul.problem import Load
from tilefuse.scheduler.matmul.roles import SIDES

Array: TypeAlias = Any  # one number for each candidate
LINE_BYTES = 128
MOST_PARTIALS = 0.045  # of a product's 16-bit size, where nothing else is written: it is fused to save memory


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

    def row_tiles(self, height: Array) -> Array:
        """The tiles along M, at a guess where the rows fall into groups."""
        rows = np.ceil(self.m / height)
        return np.minimum(rows + (self.groups - 1) * np.maximum(0.5, 1 - rows / self.groups), self.m)


_scaled = cache(FittedMmaCosts.scaled)


def _slowest(c: FittedMmaCosts, *limits: Array) -> Array:
    """A smooth maximum."""
    return sum(limit**c.sharpness for limit in limits) ** (1 / c.sharpness)


@dataclass(frozen=True)
class _Work:
    """How each candidate divides a problem. Tiles and workers count whole clusters."""

    tiles: Array
    steps: Array  # of a tile
    workers: Array
    crowd: Array  # the workers that share an SM
    visits: Array  # of the busiest worker
    path: Array  # its steps
    parts: Array  # of a shared tile
    rivals: Array  # the tiles that each load the same columns of B
    skewed: Array  # tiles that are out of step with the others along K, and so share no operands
    edges: list[tuple[Array, Array]]  # along M and N: its steps in a ragged tile, and rows past the edge
    stored_bytes: float  # for each element
    straddling: float


def _boxes(c: Config, load: Load) -> int:
    """The TMA copies of a matrix that is contiguous along M or N. One thread issues them in turn."""
    is_cut = load.layout.by_tma and not load.layout.k_major
    return c.held_length(load.side) * load.bits // 8 // c.swizzle_bytes(load) if is_cut else 1


def _sharers(c: Config, load: Load) -> int:
    """The blocks that load one tile of a matrix between them."""
    return c.cluster[1 - load.side] if c.multicasts(load) or c.pair > 1 else 1


def _im2col_rows(c: Config, load: Load) -> float:
    """The rows that one block has TMA unfold for a matrix in each step."""
    shared_bytes = c.cta_tile[load.side] * c.cta_tile[2] * load.bits / 8 / c.cluster[1 - load.side]
    return shared_bytes / c.swizzle_bytes(load) * (load.layout.is_unfolded and load.layout.by_tma)


def _prologue_ops(c: Config) -> int:
    """The prologue's operations in one step of one block. Warps that share rows each compute them."""
    side = c.problem.operands.prologue
    ops = c.problem.operands.prologue_ops - c.scales_sums
    return 0 if side is None else ops * c.cta_tile[side] * c.cta_tile[2] * c.warp_grid[1 - side]


def _reducing(c: Config) -> tuple[float, float, float]:
    """Partial bytes and operations for each element, and a tile's waits for other warps or blocks."""
    written = operations = waits = 0.0
    measured = c.problem.gpu.costs.measured
    for reduction in c.problem.epilogue.reductions:
        written += 0 if reduction.is_resident else reduction.bytes / c.part_elements(reduction)
        by_warp = c.reduces_by_warp(reduction.sides)
        operations += 1 + by_warp * measured.shuffle_ops * WARP_ROWS / c.part_elements(reduction)
        is_exchanged = c.warp_grid[c.columns] > 1 or len(reduction.sides) > 1
        waits += 0.0 if by_warp else measured.reduction_waits + measured.exchange_waits * is_exchanged
        waits += reduction.is_resident and c.cluster[c.columns] > 1
    return written, operations, waits


def _slowdown(c: Config) -> float:
    """The time of the MMAs for one byte of K, against the 16-bit floats that the constants come from."""
    problem, k, measured = c.problem, c.cta_tile[2], c.problem.gpu.costs.measured
    slowdown = problem.atom.slowdown
    if problem.operands.bits == 64:
        return slowdown * (1 + measured.barrier_depth / k)
    if c.atom.is_async and problem.mainloop.promotes:
        by_warpgroups = dict(enumerate(measured.promotion, start=1))
        slowdown *= by_warpgroups.get(math.prod(c.warp_grid), 1) * measured.column_scales**c.has_column_scales
    return slowdown * (measured.short_rows if problem.operands.bits == 8 and k < LINE_BYTES else 1)


def _lockstep(c: Config) -> float:
    """The slowdown of blocks that hold a row together, and so wait for each other's loads."""
    blocks = 1 if c.problem.epilogue.resident is None else c.cluster[c.problem.epilogue.resident]
    m = c.problem.gpu.costs.measured
    exposed = m.lockstep_one_consumer ** (c.consumers == 1) * m.lockstep_direct_loads ** (c.direct_bytes > 0)
    return 1.0 if blocks == 1 else (m.lockstep + m.lockstep_per_block * blocks) * exposed


class Model:
    """Scores the candidates of one problem, all at once."""

    def __init__(self, configs: Sequence[Config]) -> None:
        self.configs, self.problem = configs, configs[0].problem
        self.measured = self.problem.gpu.costs.measured

        def each(values: Any) -> Array:
            return np.array(list(values), float).T

        self.bm, self.bn, self.bk = each(c.cta_tile for c in configs)
        self.cm, self.cn = each(c.cluster for c in configs)
        self.stages, self.consumers, self.raster = each((c.stages, c.consumers, c.raster) for c in configs)
        self.split, self.streams = each((c.split_k, c.split_k_mode == "stream") for c in configs)
        # In a pair, the threads that load a stage wait for it before they tell the leader.
        self.is_serial = each(c.pair > 1 and c.loads_by_threads for c in configs)
        self.warps, self.staged = each((c.consumer_threads // 32, c.smem_epilogue) for c in configs)
        # A store of less than a line costs more: along a narrow piece, or across accumulator rows.
        self.halvings = 0
        for output in self.problem.epilogue.outputs[:1]:
            runs = each(c.piece if output.contiguous == c.columns else WARP_ROWS for c in configs)
            self.halvings = np.log2(np.maximum(1, LINE_BYTES / (runs * output.bytes)))
        self.partial_bytes, self.reduction_ops, self.exchanges = each(map(_reducing, configs))
        loads = self.problem.operands.loads
        ends = loads[0], loads[-1]
        self.sharers = [each(_sharers(c, load) for c in configs) for load in ends]
        self.held = [each(c.held_length(side) for c in configs) for side in SIDES]
        self.pixels = each(sum(_im2col_rows(c, load) for load in loads) for c in configs)
        self.loaded_bytes, self.spills = each((c.direct_bytes, c.may_spill) for c in configs)
        self.boxes = each(sum(_boxes(c, load) for load in loads) for c in configs)
        self.has_odd_columns = each(c.atom.reads_shared and c.instruction_columns % 16 > 0 for c in configs)
        self.lockstep = each(map(_lockstep, configs))
        self.prologue_ops = each(map(_prologue_ops, configs))
        self.in_parallel = each(c.has_second_kernel for c in configs)
        # An MMA that reads shared memory reads both operands anew; an Ampere warp reads its fragments once.
        rows = each(c.atom.m * c.pair if c.atom.reads_shared else c.warp_tile[c.rows] for c in configs)
        reads_per_product = 1 / rows + 1 / each(c.issued_tile[c.columns] for c in configs)
        if not self.problem.atom.reads_shared:  # siblings share the fragments of their common operand
            copies = self.problem.operands.copies
            reads_per_product = each(sum(1 / c.warp_tile[s] / copies[s] for s in (0, 1)) for c in configs)
        self.weights = [
            self.problem.operands.staged_bits(side) / self.problem.operands.bits for side in SIDES
        ]
        # Of one step of one block.
        self.cluster, self.row_bytes = self.cm * self.cn, self.bk * self.problem.operands.bits / 8
        self.in_cluster, self.blocks = each((c.splits_in_cluster, c.cluster_blocks) for c in configs)
        # One cluster too many doubles the time of a single wave. Whole rows take many waves, and risk little.
        gpu, holds_rows = self.problem.gpu, self.problem.epilogue.resident is not None
        count = gpu.usual_clusters_at_once if holds_rows else gpu.clusters_at_once
        self.has_room = self.blocks <= gpu.sm_count
        at_once = each(count(c.cluster_blocks) for c in configs)
        self.workers = at_once * self.blocks / self.cluster
        self.resident = each(
            c.resident_blocks if c.has_producer and not c.shares_tiles else 1 for c in configs
        )
        work = self.problem.operands.products * self.bm * self.bn * self.row_bytes
        self.products = work / 2 / 2**20 * each(map(_slowdown, configs))
        self.least_mma = 2e6 * work * 8 / self.problem.operands.bits / gpu.peak_flops(self.problem.atom)
        self.smem_kib = work * reads_per_product / 1024

    def microseconds(self, e: Extents, fitted: FittedMmaCosts | None = None) -> Array:
        c = fitted or self._constants(e)
        work = self._work(e, c)
        a_mib, b_mib = self._operand_mib(e, work.workers, work.skewed, c)
        waits = c.coupling * c.l2 * (a_mib * (self.cm > 1) + b_mib * (self.cn > 1)) / np.sqrt(work.visits)
        limit = _slowest(c, self._busiest_block(e, work, c) + waits, *self._card(e, work, a_mib + b_mib, c))
        start = c.start + c.cluster_start * np.log2(self.blocks) + c.stream_start * self.streams
        start = start + c.idle_consumer * ((self.consumers > 1) & (work.visits == 1) & (self.cluster > 1))
        limit = limit * c.odd_columns**self.has_odd_columns * c.multicast ** (self.cluster > 1)
        limit = limit * (1 + c.rival_clusters * np.log2(work.rivals) * (self.blocks > 1) / work.visits)
        limit = limit * self.measured.reread**self.problem.epilogue.rereads
        total = (
            start
            + limit
            * self.lockstep
            * self.measured.spill ** (self.spills * (1 + bool(self.problem.epilogue.reductions)))
            + self._exchange(work, c)
            + self._totals(e, c)
        )
        return np.where(self.has_room, total, np.inf)

    def _constants(self, e: Extents) -> FittedMmaCosts:
        """A server's product has few rows of activations, which lie along K."""
        gpu, first = self.problem.gpu, self.problem.operands.layouts[0]
        is_serving = e.batch * e.m <= SERVING_ROWS and first.k_major and not first.is_unfolded
        c = gpu.costs.serving if is_serving else gpu.costs.fitted
        return c if gpu.is_calibrated else _scaled(c, gpu.cycle_ratio, gpu.speedup(self.problem.atom))

    def _totals(self, e: Extents, c: FittedMmaCosts) -> Array:
        """The time to write partial results, and to reduce them in a second kernel."""
        traffic = 2 * e.batch * e.m * e.n * self.partial_bytes
        return (
            self.problem.epilogue.has_partials * c.second_kernel
            + traffic * 1e6 / self.problem.gpu.memory_bytes_per_second
        )

    def is_wasteful(self, e: Extents) -> Array:
        """Whether partial results would take the memory that leaving the product unwritten was to save."""
        spread = self.partial_bytes * np.ceil(e.n / self.bn) * self.bn / e.n
        return (spread > 2 * MOST_PARTIALS) & (not self.problem.epilogue.outputs)

    def _work(self, e: Extents, c: FittedMmaCosts) -> _Work:
        rows, columns = e.row_tiles(self.bm * self.cm), np.ceil(e.n / (self.bn * self.cn))
        tiles, steps = e.batch * rows * columns, np.ceil(e.k / self.bk) * e.outer_k
        crowd = np.minimum(self.resident, np.ceil(tiles / self.workers))
        workers = self.workers * crowd
        visits, path, parts, skewed = self._deal(tiles, steps, workers)
        edges = []
        if self.problem.features.has_tma:
            sides = [
                (rows, rows * self.bm * self.cm - e.m, self.bm / self.cn),
                (columns, columns * self.bn * self.cn - e.n, self.bn / self.cm),
            ]
            for side, (count, overhang, box) in zip(SIDES, sides, strict=True):
                box = box * c.skipped_rows ** self.problem.skips_overhang(side)
                share_of_visits = np.minimum(1, np.maximum(1 / visits, 1.5 / count))
                edges.append(
                    (path * share_of_visits, np.minimum(overhang, box) * self.row_bytes / LINE_BYTES)
                )
        stored = sum(output.bytes for output in self.problem.epilogue.outputs)
        stored_bytes = stored if e.outputs_aligned else stored * c.split_stores
        straddling = 1 if e.operands_aligned else c.split_lines
        return _Work(
            tiles, steps, workers, crowd, visits, path, parts, rows, skewed, edges, stored_bytes, straddling
        )

    def _busiest_block(self, e: Extents, work: _Work, c: FittedMmaCosts) -> Array:
        problem, elements = self.problem, self.bm * self.bn
        few_warps = np.maximum(1, 4 / self.warps)  # an SM's tensor cores belong to four warp schedulers
        mma = c.mma * self.products * (1 if problem.atom.is_async else self.measured.mma_sync)
        mma = np.maximum(mma, self.least_mma) * few_warps
        # A warp's arithmetic waits for its MMAs, and other warps fill the gaps.
        if problem.operands.prologue is not None:
            turns = np.maximum(1, self.warps / 4)
            arithmetic = (
                self.measured.prologue_op * self.prologue_ops * (1 + 1 / turns) * problem.gpu.cycle_ratio
            )
            mma = _slowest(c, mma, arithmetic) + (np.minimum(mma, arithmetic) + self.measured.drain) / turns
        received_kib = (
            (self.held[0] * self.weights[0] + self.held[1] * self.weights[1]) * self.row_bytes / 1024
        )
        loads = c.feed * received_kib * work.straddling + self.measured.im2col_row * self.pixels
        busy = (work.crowd * time for time in (mma, c.smem * self.smem_kib, loads))
        in_flight = np.where(self.is_serial, 1, np.maximum(0.5, self.stages - c.held_stages))
        issuing = c.step * self.boxes / 2 + c.depth * self.row_bytes / LINE_BYTES
        step = _slowest(c, *busy, issuing, c.latency / in_flight)
        mainloops = work.path * step
        for steps, rows_past_edge in work.edges:
            filling = work.crowd * c.overhang * (rows_past_edge + c.inside_rows * (self.bm + self.bn))
            mainloops += steps * (_slowest(c, step, filling) - step)

        narrow = math.sqrt(
            VECTOR_BYTES / min((o.vector * o.bytes for o in problem.epilogue.outputs), default=VECTOR_BYTES)
        )
        awkward = (2 - self.staged) * narrow * c.short_stores**self.halvings
        moved_kib = (
            elements * (work.stored_bytes * awkward + self.measured.direct_load * self.loaded_bytes) / 1024
        )
        finishing = (
            c.store * moved_kib + c.arithmetic * (problem.epilogue.ops + self.reduction_ops) * elements / 1024
        )
        epilogue = (
            c.tile
            + self.measured.cluster_wait * self.exchanges
            + finishing * work.crowd * np.maximum(1, np.sqrt(8 / self.warps / work.crowd))
        )
        if problem.atom.in_tensor_memory:  # an epilogue runs beside the next tile's main loop
            return _slowest(c, mainloops, (work.visits - 1) * epilogue) + epilogue
        # With two consumers, an epilogue runs beside the other consumer's main loop.
        each_consumer = (mainloops + (work.visits - 1) * epilogue) / 2 * (work.visits > 1)
        overlapped = _slowest(c, mainloops, each_consumer) + epilogue
        return np.where(self.consumers > 1, overlapped, mainloops + work.visits * epilogue)

    def _card(
        self, e: Extents, work: _Work, operand_mib: Array, c: FittedMmaCosts
    ) -> tuple[Array, Array, Array]:
        """The times that power, the L2 and memory allow."""
        problem, gpu = self.problem, self.problem.gpu
        all_steps = work.tiles * self.cluster * work.steps
        outputs_mib = e.batch * e.m * e.n * (work.stored_bytes + problem.epilogue.matrix_bytes) / 2**20
        rows_fetched = (
            np.minimum(self.bm, e.m) * self.weights[0] / self.sharers[0]
            + np.minimum(self.bn, e.n) * self.weights[1] / self.sharers[1]
        )
        l2_mib = all_steps * rows_fetched * self.row_bytes * work.straddling / 2**20 + outputs_mib
        l2_mib = l2_mib * np.clip(
            self.measured.l2_bytes / gpu.l2_bytes, 1, 2
        )  # a smaller L2 has fewer slices
        idle = 1 - np.minimum(1, work.tiles * np.maximum(1, work.parts) / self.workers)
        last_wave = (work.visits > 1) * (1 - self.streams) * (1 - work.tiles / work.workers % 1) % 1
        idle = c.idle * idle + c.idle_tail * last_wave**2 / work.visits + c.rivals * (work.rivals > 1)
        memory = (operand_mib + outputs_mib) * 2**20 * 1e6 / gpu.memory_bytes_per_second * (1 + idle)
        memory = memory + c.stall * sum(steps * rows_past_edge for steps, rows_past_edge in work.edges)
        on_chip = all_steps * (c.power_mma * self.products + c.power_smem * self.smem_kib) / gpu.sm_count
        return on_chip + c.power_l2 * l2_mib + c.power_memory * memory, c.l2 * l2_mib, c.memory * memory

    def _exchange(self, work: _Work, c: FittedMmaCosts) -> Array:
        partial_kib = (
            self.problem.operands.products * self.bm * self.bn * self.problem.atom.accumulator.bytes / 1024
        )
        by_last_block = c.share + c.gather * (work.parts + 1) * partial_kib
        by_kernel = c.second_kernel + c.parts * work.tiles * self.cluster * work.parts * partial_kib / 1024
        by_peers = c.cluster_share + c.gather * partial_kib * (1 - 1 / self.split)
        by_blocks = np.where(self.in_cluster, by_peers, by_last_block)
        return (work.parts > 1) * np.where(self.in_parallel, by_kernel, by_blocks)

    def finely_split(self, e: Extents) -> list[Config]:
        """Parallel splits that fill the card, where the tiles are too few even for stream-K."""
        tiles = e.batch * np.ceil(e.m / (self.bm * self.cm)) * np.ceil(e.n / (self.bn * self.cn))
        parts = np.minimum(self.workers // tiles, np.ceil(e.k / self.bk) // FEWEST_STEPS)
        wanted = np.flatnonzero((parts > MOST_PARTS) & (self.streams == 0) & (self.consumers == 1)).tolist()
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

    def _operand_mib(
        self, e: Extents, workers: Array, skewed: Array, c: FittedMmaCosts
    ) -> tuple[Array, Array]:
        """The MiB of A and of B that come from memory. A wave reads what the L2 does not have."""
        row_mib = e.k * e.outer_k * self.problem.operands.bits / 8 / 2**20
        room = c.l2_share * self.problem.gpu.l2_bytes / 2**20

        def misses(mib: Array) -> Array:
            return np.clip(mib / room - 1, 0, 1)

        height, width = self.bm * self.cm, self.bn * self.cn
        # The rows that share columns: those of a group of the raster, or all that one wave spans.
        band = np.minimum(np.maximum(self.raster * self.bm, workers // np.ceil(e.n / width) * height), e.m)
        columns = np.minimum(e.n, np.maximum(1, workers * height / band) * width)  # of one wave
        bands, waves_in_band = np.ceil(e.m / band), e.n / columns
        a_mib, b_mib = (weight * row_mib for weight in self.weights)
        a = e.m * (1 + (waves_in_band - 1) * misses(band * a_mib + columns * b_mib))
        b = e.n * (1 + (bands - 1) * misses(band * a_mib + e.n * b_mib))
        b = b + e.n * (np.minimum(e.groups, e.m) - 1)
        alone = skewed * misses((band * a_mib + columns * b_mib) * math.sqrt(2))
        a, b = e.batch * a / e.repeats[0] + alone * height, e.batch * b / e.repeats[1] + alone * width
        return a * a_mib, b * b_mib
