"""The tiles of a product on the CUDA cores: which are legal, what they cost, and the choice."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tilefuse.fusion.dtypes import DataType, Kind
from tilefuse.fusion.errors import ScheduleError
from tilefuse.fusion.target.gpu import (
    MAX_REGISTERS_PER_THREAD,
    REGISTERS_PER_SM,
    VECTOR_BYTES,
    WARP_THREADS,
    Gpu,
)
from tilefuse.scheduler.matmul.params import MatmulParams

ROW_LANES, COLUMN_LANES = 4, 8  # of a warp
MAX_THREADS = 1024
MAX_SUMS = 128  # 32-bit registers of a thread that hold results
OTHER_REGISTERS = 32  # for addresses and counters
DEPTH_BYTES = 64
STAGES = 3
RASTER = 8
MOST_SPLIT_WAVES = 4  # with more parts, splitting K gains little and takes much scratch memory
SCHEDULERS = 4  # of an SM; each issues one instruction in a cycle

# With a producer, one warpgroup copies and two multiply.
PRODUCER_THREADS, CONSUMER_THREADS = 128, 256
PRODUCER_REGISTERS = 88

# In a scheduler's issue slots, fitted to 94 float32 kernels at nine sizes on an H200.
LOAD_SLOTS = 1.4  # a load from shared memory
COPY_SLOTS = 3.3  # a copy to it, with its address
TRANSPOSING_SLOTS = 8  # the same along K, whose lanes touch several cache lines
PRODUCER_SLOTS = 3  # an element that the producer transposes
STEP_SLOTS = 100  # the ring's counters and barrier
STORE_SLOTS = 11  # a register of results
START_SLOTS = 2400  # waiting for a block's first operands
PART_SLOTS = 800  # publishing a part of a split K, and waiting for the count
PART_BYTES_PER_SLOT = 13  # that one SM moves while all do
ADD_SLOTS = 6.5  # reading one register of a part back
STALLS = 0.3  # the time that a lone warp waits, for each slot that it issues. More warps divide it
CONSUMER_STALLS = 0.15  # they neither copy nor meet at a barrier


@dataclass(frozen=True)
class Lie:
    """How an operand lies in memory."""

    is_deep: bool  # whether neighbours along K are closer than those along M or N
    vector: int  # the elements in the widest aligned load, in that direction


@dataclass(frozen=True)
class Problem:
    m: int
    n: int
    k: int
    batch: int
    dtype: DataType  # of the sums
    columns: int  # 0 if the result is contiguous along M, and 1 along N
    lies: tuple[Lie, ...]
    gpu: Gpu

    def count(self, block: tuple[int, int]) -> int:
        return self.batch * -(-self.m // block[0]) * -(-self.n // block[1])


@dataclass(frozen=True)
class Tiles:
    """Pairs are in the order (M, N)."""

    block: tuple[int, int]
    warp: tuple[int, int]
    depth: int
    stages: int
    raster: int
    split_k: int
    streams: bool
    has_producer: bool
    dtype: DataType
    columns: int

    @property
    def lanes(self) -> tuple[int, int]:
        return (ROW_LANES, COLUMN_LANES) if self.columns else (COLUMN_LANES, ROW_LANES)

    @property
    def thread(self) -> tuple[int, int]:
        return self.warp[0] // self.lanes[0], self.warp[1] // self.lanes[1]

    @property
    def warps(self) -> tuple[int, int]:
        return self.block[0] // self.warp[0], self.block[1] // self.warp[1]

    @property
    def threads(self) -> int:
        return math.prod(self.warps) * WARP_THREADS

    def run(self, side: int) -> int:
        """A thread's neighbouring elements, which one access moves."""
        return math.gcd(self.thread[side], VECTOR_BYTES // max(4, self.dtype.bytes))

    @property
    def words(self) -> int:
        """The registers that one element takes."""
        return max(1, self.dtype.bytes // 4)

    @property
    def sums(self) -> int:
        return math.prod(self.thread) * self.words

    @property
    def smem_bytes(self) -> int:
        return (
            self.stages * (self.depth + 1) * sum(self.block) * self.dtype.bytes + VECTOR_BYTES * self.stages
        )

    def blocks_per_sm(self, gpu: Gpu) -> int:
        if self.has_producer:
            return 1
        needed = self.sums + 2 * sum(self.thread) * self.words + OTHER_REGISTERS
        by_registers = REGISTERS_PER_SM // self.threads // min(needed, MAX_REGISTERS_PER_THREAD)
        return max(1, min(by_registers, gpu.smem_bytes_per_block // self.smem_bytes, 4))

    def __str__(self) -> str:
        split = "_stream" if self.streams else f"_serial{self.split_k}" * (self.split_k > 1)
        sizes = "{}x{}x{}_warps{}x{}_s{}".format(*self.block, self.depth, *self.warps, self.stages)
        return sizes + "_cooperative" * self.has_producer + split


def obstacle(tiles: Tiles, gpu: Gpu) -> str | None:
    if any(warp % lanes for warp, lanes in zip(tiles.warp, tiles.lanes, strict=True)):
        return f"a warp's tile must be a multiple of {tiles.lanes}. Change warp_tile or cta_tile"
    if any(block % warp for block, warp in zip(tiles.block, tiles.warp, strict=True)):
        return f"the warp's tile {tiles.warp} must divide the block's, {tiles.block}. Change one of them"
    if tiles.threads > MAX_THREADS:
        return f"it takes {tiles.threads} threads, and a block has {MAX_THREADS}. Use a larger warp_tile"
    if tiles.sums > min(MAX_SUMS, REGISTERS_PER_SM // 2 // tiles.threads):
        return f"{tiles.threads} threads would each hold {tiles.sums} registers of sums. Use a smaller tile"
    if tiles.smem_bytes > gpu.smem_bytes_per_block:
        return (
            f"{tiles.stages} stages need {tiles.smem_bytes // 1024} KiB of shared memory, and {gpu.arch} has "
            f"{gpu.smem_bytes_per_block // 1024}. Use fewer stages or a smaller cta_tile"
        )
    return None


def suits_producer(tiles: Tiles, problem: Problem) -> bool:
    """A producer has too few threads for narrow loads, and too few registers for a deeper tile."""
    is_wide = all(lie.vector * problem.dtype.bytes == VECTOR_BYTES for lie in problem.lies)
    is_usual = tiles.depth * problem.dtype.bytes == DEPTH_BYTES and max(tiles.block) <= CONSUMER_THREADS
    return (
        problem.gpu.features.has_warp_specialization
        and is_wide
        and is_usual
        and tiles.threads == CONSUMER_THREADS
        and tiles.stages > 1
    )


def _producer_pays(tiles: Tiles, problem: Problem) -> bool:
    """It has one step's loads in flight, so a step must be long. It transposes only words fast enough."""
    return tiles.sums == MAX_SUMS and (tiles.words == 1 or not any(lie.is_deep for lie in problem.lies))


def _copy_slots(lie: Lie, has_producer: bool) -> float:
    """For one element."""
    if lie.is_deep:
        return PRODUCER_SLOTS if has_producer else TRANSPOSING_SLOTS
    return COPY_SLOTS / lie.vector


def cycles(tiles: Tiles, problem: Problem) -> float:
    """Of the busiest SM, which is limited by the instructions that it can issue."""
    count = problem.count(tiles.block)
    blocks, warps = -(-count * tiles.split_k // problem.gpu.sm_count), math.prod(tiles.warps)
    resident = min(blocks, tiles.blocks_per_sm(problem.gpu))
    multiplies = math.prod(tiles.thread) * (4 if tiles.dtype.kind is Kind.Complex else 1)
    loads = sum(tiles.thread[side] // tiles.run(side) for side in (0, 1))
    copies = sum(
        side * _copy_slots(lie, tiles.has_producer)
        for side, lie in zip(tiles.block, problem.lies, strict=True)
    )
    step = tiles.depth * (multiplies + LOAD_SLOTS * loads + copies / tiles.threads) + STEP_SLOTS
    slots = -(-problem.k // (tiles.depth * tiles.split_k)) * step + STORE_SLOTS * tiles.sums
    stalls = (CONSUMER_STALLS if tiles.has_producer else STALLS) / max(1, resident * warps // SCHEDULERS)
    parts = blocks * 2 * math.prod(tiles.block) * tiles.dtype.bytes / PART_BYTES_PER_SLOT  # out, and back in
    sharing = (parts + PART_SLOTS + ADD_SLOTS * tiles.sums * tiles.split_k) * (tiles.split_k > 1)
    return -(-blocks * warps // SCHEDULERS) * slots * (1 + stalls) + START_SLOTS * blocks / resident + sharing


def _shapes(problem: Problem, params: MatmulParams) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
    """Pairs of a block's tile and a warp's."""
    sides = (16, 32, 64, 128)
    most = MAX_SUMS * WARP_THREADS * 4 // max(4, problem.dtype.bytes)
    squarest_first = sorted(((m, n) for m in sides for n in sides if m * n <= most), key=sum)
    for warp in [params.warp_tile[:2]] if params.warp_tile else squarest_first:
        if params.cta_tile:
            yield params.cta_tile[:2], warp
        else:
            counts = ((2, 2), (4, 1), (1, 4), (4, 2), (2, 4))
            yield from (((warp[0] * m, warp[1] * n), warp) for m, n in counts)


def candidates(problem: Problem, params: MatmulParams) -> Iterator[Tiles]:
    given = params.cta_tile or params.warp_tile
    depths = [given[2] if given else max(8, DEPTH_BYTES // max(4, problem.dtype.bytes))]
    if not given and not any(lie.is_deep for lie in problem.lies):
        depths.append(2 * depths[0])
    streams = params.split_k_mode == "stream"
    splits = [params.split_k] if params.split_k else [1, 2, 3, 4, 6, 8, 12, 16]
    if streams or params.split_k_mode == "parallel":  # whose parts are a batch axis by now
        splits = [1]
    stages, raster = params.stages or STAGES, params.raster or RASTER
    for (block, warp), depth, split in itertools.product(_shapes(problem, params), depths, splits):
        if split > splits[0] and split * problem.count(block) > MOST_SPLIT_WAVES * problem.gpu.sm_count:
            continue
        tiles = Tiles(
            block, warp, depth, stages, raster, split, streams, False, problem.dtype, problem.columns
        )
        may_produce = params.schedule != "pipelined" and suits_producer(tiles, problem)
        if may_produce and (params.schedule or _producer_pays(tiles, problem)):
            yield replace(tiles, has_producer=True)
        if not (may_produce and params.schedule):
            yield tiles


def choose(problem: Problem, params: MatmulParams) -> Tiles:
    def refuse(reason: str | None) -> ScheduleError:
        product = f"a {problem.dtype.name} product on the CUDA cores"
        return ScheduleError(f"{params} does not suit {product}: {reason}.")

    if params.cta_tile and params.warp_tile and params.cta_tile[2] != params.warp_tile[2]:
        raise refuse("it has no slice-K. Give warp_tile the k of cta_tile")
    obstacles = {tiles: obstacle(tiles, problem.gpu) for tiles in candidates(problem, params)}
    legal = [tiles for tiles, reason in obstacles.items() if reason is None]
    if not legal:
        raise refuse(next(iter(obstacles.values())))
    return min(legal, key=lambda tiles: cycles(tiles, problem))
