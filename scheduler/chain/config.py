"""The choices that make one chain's kernel differ from another, with what each needs of the card."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from tilefuse.fusion.schedule.parallel import Role
from tilefuse.fusion.target.atoms import WARP_ROWS, MmaAtom
from tilefuse.fusion.target.gpu import (
    MAX_REGISTERS_PER_THREAD,
    REGISTERS_PER_SM,
    WARP_THREADS,
    WARPGROUP_THREADS,
    Gpu,
)
from tilefuse.fusion.target.layouts import Digit, Layout, fragment
from tilefuse.scheduler.matmul.params import MatmulParams

PRODUCER = Role(warps=4, registers=40)
SPARE_REGISTERS = 24  # for addresses, loop counters and the statistics of a thread's rows
SIMT_ROWS, SIMT_LANES = 4, 16  # on the CUDA cores a thread holds 4 rows, and 16 threads share them
STORED_COLUMNS = 64  # that a warp stages at once
BARRIER_BYTES = 1024  # and the rounding of small buffers


def padded_features(features: int) -> int:
    """The width of a row in shared memory. Rows of 32 bytes slow TMA down, so only the shortest has them."""
    return 16 if features <= 16 else -(-features // 32) * 32


@dataclass(frozen=True)
class Problem:
    """What the choice of a kernel depends on, apart from the sizes. Widths are padded features."""

    atom: MmaAtom
    scores: int
    resident: tuple[int, ...]  # the bytes in a row of each matrix that stays for a whole tile
    streaming: tuple[int, ...]  # and of each that a step loads
    sums: tuple[int, ...]  # the width of each weighted sum
    side_bytes: int  # of an element of all other inputs that have the scores' size
    vectors: int  # inputs with a value for each column
    streams_columns: bool
    can_defer: bool  # whether the weighted sums read no matrix that the scores read

    @property
    def has_producer(self) -> bool:
        return self.atom.is_async


@dataclass(frozen=True)
class Config:
    problem: Problem
    rows: int
    columns: int
    stages: int  # of the streaming matrices
    resident_stages: int = 1
    store_stages: int = 1
    defers: bool = False  # whether a step's weighted sums run behind the next step's scores
    is_split: bool = False  # whether blocks share the columns
    packs_rows: bool = False
    has_table: bool = False

    @property
    def atom(self) -> MmaAtom:
        return self.problem.atom

    @property
    def threads(self) -> int:
        """Those that compute."""
        return (
            self.rows // SIMT_ROWS * SIMT_LANES
            if self.atom.is_simt
            else self.rows // WARP_ROWS * WARP_THREADS
        )

    @property
    def producer(self) -> Role | None:
        if not self.problem.has_producer:
            return None
        return PRODUCER if self.threads > WARPGROUP_THREADS else Role(warps=PRODUCER.warps)

    @property
    def loaders(self) -> int:
        return PRODUCER.warps * WARP_THREADS if self.problem.has_producer else self.threads

    def layout(self, columns: int) -> Layout:
        """Which thread holds which element of the tile's rows, if they have this many columns."""
        if not self.atom.is_simt:
            return fragment(self.rows, columns, warps=self.rows // WARP_ROWS)
        each = columns // SIMT_LANES
        row = Digit(self.rows // SIMT_ROWS, SIMT_LANES, is_thread=True), Digit(SIMT_ROWS, each)
        return Layout((row, (Digit(each, 1), Digit(SIMT_LANES, 1, is_thread=True))))

    @property
    def registers(self) -> int:
        """An estimate of what a computing thread needs."""
        problem, per_column = self.problem, self.rows / self.threads
        tiles = problem.scores + problem.side_bytes / 4 + (not problem.streams_columns)
        tiles += len(problem.sums) / 2 if self.defers else len(problem.sums[1:]) / 2
        return int(per_column * (sum(problem.sums) + tiles * self.columns)) + SPARE_REGISTERS

    @property
    def most_registers(self) -> int:
        reserved = self.producer.warps * WARP_THREADS * (self.producer.registers or 0) if self.producer else 0
        return min(MAX_REGISTERS_PER_THREAD, (REGISTERS_PER_SM - reserved) // self.threads // 8 * 8)

    @property
    def smem_bytes(self) -> int:
        problem = self.problem
        resident = (
            self.rows
            * sum(problem.resident)
            * (self.resident_stages if problem.streams_columns else self.stages)
        )
        streaming = self.stages * self.columns * (sum(problem.streaming) + 8 * problem.vectors)
        if self.atom.is_simt:  # the weights pass through shared memory
            return resident + streaming + len(problem.sums) * self.rows * self.columns * 4 + BARRIER_BYTES
        staged = len(problem.sums) * self.store_stages * self.rows * STORED_COLUMNS * 2 * problem.has_producer
        return resident + streaming + staged + BARRIER_BYTES

    def fits(self, gpu: Gpu) -> bool:
        return self.registers <= self.most_registers and self.smem_bytes <= gpu.smem_bytes_per_block

    @property
    def params(self) -> MatmulParams:
        depth = self.problem.resident[0] // self.atom.a.bytes
        return MatmulParams(cta_tile=(self.rows, self.columns, depth), stages=self.stages)


def candidates(problem: Problem, gpu: Gpu, *, has_few_rows: bool) -> list[Config]:
    """The kernels that fit the card, best first. For each tile, that is the one with the most buffers."""
    heights: Sequence[int]
    widths: Sequence[int]
    depths: Sequence[int]
    if problem.atom.is_simt:
        heights, widths, depths = (64, 32, 16), (64, 32, 16), (2, 1)
    elif problem.has_producer:
        heights, widths, depths = (128, 64), (128, 64, 160, 96, 32), (3, 2, 1)
    else:
        heights, widths, depths = (128, 64, 32, 16), (64, 128, 32, 16), (2, 1)
    buffers = [(2, 2), (2, 1), (1, 2), (1, 1)] if problem.has_producer else [(1, 1)]
    found = []
    for rows, columns in itertools.product(heights[::-1] if has_few_rows else heights, widths):
        each = (
            Config(problem, rows, columns, stages, *counts, defers)
            for defers in (True, False)[not problem.can_defer :]
            for stages, counts in sorted(itertools.product(depths, buffers), key=_plenty, reverse=True)
        )
        found += list(itertools.islice((config for config in each if config.fits(gpu)), 1))
    return sorted(found, key=lambda config: config.stages == 1)


def _plenty(buffers: tuple[int, tuple[int, int]]) -> tuple[int, ...]:
    """Two stages of the streaming matrices come first, then the next tile's matrices, then more stages."""
    stages, (resident, store) = buffers
    return min(stages, 2), resident, store, stages
