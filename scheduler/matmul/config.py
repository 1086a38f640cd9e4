"""A matmul kernel with every choice made, and the sizes that follow from those choices."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields
from functools import cached_property

from tilefuse.fusion.dtypes import DataType
from tilefuse.fusion.schedule.parallel import Ranks, Role, Threads
from tilefuse.fusion.schedule.primitives import SWIZZLE_WIDTHS_BYTES
from tilefuse.fusion.target.atoms import MMA_K_BYTES, WGMMA_M, MmaInstruction, mma_instructions
from tilefuse.fusion.target.gpu import (
    MAX_REGISTERS_PER_THREAD,
    REGISTERS_PER_SM,
    TMA_MAX_BOX_SIDE,
    WARP_THREADS,
    Gpu,
)
from tilefuse.scheduler.matmul.operands import OperandLayout
from tilefuse.scheduler.matmul.params import MatmulParams
from tilefuse.scheduler.matmul.roles import SIDES, OutputLayout, Side

WARP_ROWS = 16  # of an accumulator tile, on either architecture
INPUT_STAGES = 2  # tiles of an epilogue's input: one for each team, or one in use and one on its way
STAGING_BYTES_PER_WARP = 4096  # two pieces of 16 rows by 128 bytes


@dataclass(frozen=True)
class Fold:
    """A reduction in the epilogue."""

    sides: tuple[Side, ...]
    bytes: int
    is_whole: bool  # or else it leaves partial results


@dataclass(frozen=True)
class Load:
    """A matrix that passes through shared memory."""

    side: Side
    layout: OperandLayout
    bits: int
    packing: int = 1  # the elements along K that a prologue takes from each of its own


@dataclass(frozen=True)
class Problem:
    """All that decides which kernels are possible. Sizes decide only which is best."""

    gpu: Gpu
    dtypes: tuple[DataType, DataType]
    accumulator: DataType
    operands: tuple[OperandLayout, ...]
    outputs: tuple[OutputLayout, ...]
    epilogue_ops: int
    matrix_bytes: int  # what the epilogue reads for each element
    tiled_bytes: int = 0  # the part of that which TMA can load
    copies: tuple[int, int] = (1, 1)  # the matrices on each side: sibling products share the other side's
    is_grouped: bool = False  # whether its rows fall into groups, each with a matrix of its own
    reductions: tuple[Fold, ...] = ()
    whole: Side | None = None  # the side that a cluster holds from end to end
    length: int = 0  # of that side
    rereads: bool = False  # whether several passes over those rows load one matrix, each element by itself
    prologue: Side | None = None  # whose operands are computed in registers
    prologue_ops: int = 0  # for each element of that side's tile
    prologue_loads: tuple[Load, ...] = ()
    is_scaled: bool = False  # whether each block along K has scales of its own
    is_fast: bool = False  # whether its sums may lose bits

    @cached_property
    def loads(self) -> tuple[Load, ...]:
        plain = ([Load(side, self.operands[side], self.bits)] * self.copies[side] for side in SIDES)
        sides = (self.prologue_loads if side == self.prologue else own for side, own in enumerate(plain))
        return tuple(load for loads in sides for load in loads)

    @property
    def products(self) -> int:
        return max(self.copies)

    @property
    def is_plain(self) -> bool:
        """Whether it is one product with a pointwise epilogue, which a second kernel could take over."""
        return self.products == 1 and not (self.reductions or self.is_grouped) and self.prologue is None

    @property
    def has_partials(self) -> bool:
        return not all(fold.is_whole for fold in self.reductions)

    def staged_bits(self, side: Side) -> int:
        """What a stage holds for each element of this side's tile."""
        return sum(load.bits // load.packing for load in self.loads if load.side == side)

    @cached_property
    def instructions(self) -> tuple[MmaInstruction, ...]:
        return mma_instructions(self.gpu, *self.dtypes)

    @property
    def is_hopper(self) -> bool:
        """Whether it runs on wgmma. A type that has none takes Ampere's recipe on every card."""
        return self.instructions[-1].is_wgmma

    @property
    def folds(self) -> bool:
        """Whether each step's sum is formed apart, and then added to the accumulator."""
        return self.is_scaled or (self.instructions[-1].loses_bits and not self.is_fast)

    @property
    def bits(self) -> int:
        return self.dtypes[0].bits

    @property
    def instruction_k(self) -> int:
        return self.instructions[-1].k


@dataclass(frozen=True)
class Config:
    """`MatmulParams` with nothing left out, for one problem."""

    problem: Problem
    cta_tile: tuple[int, int, int]
    warp_tile: tuple[int, int, int]
    stages: int
    cluster: tuple[int, int]
    schedule: str
    persistent: bool
    raster: int
    split_k: int
    split_k_mode: str
    smem_epilogue: bool

    @property
    def params(self) -> MatmulParams:
        return MatmulParams(**{field.name: getattr(self, field.name) for field in fields(MatmulParams)})

    @property
    def is_hopper(self) -> bool:
        return self.problem.is_hopper

    @property
    def instruction_rows(self) -> int:
        return WGMMA_M if self.is_hopper else WARP_ROWS

    @property
    def rows(self) -> Side:
        """The side that is the instruction's M. Where M is too short for that, the operands change places."""
        if self.problem.prologue is not None and self.is_hopper:  # a wgmma takes only A from registers
            return self.problem.prologue
        if self.problem.whole is not None:  # four lanes hold a row, where a column takes every warp
            return 0 if self.problem.whole else 1
        return (
            1
            if self.warp_tile[0] % self.instruction_rows and not self.warp_tile[1] % self.instruction_rows
            else 0
        )

    @property
    def columns(self) -> Side:
        return 0 if self.rows else 1

    @property
    def joint_tile(self) -> tuple[int, int]:
        """The tiles of all the products, side by side."""
        return self.cta_tile[0] * self.problem.copies[0], self.cta_tile[1] * self.problem.copies[1]

    @cached_property
    def counts(self) -> tuple[int, ...]:
        """Warpgroups (Hopper) or warps (Ampere) along m, n and k."""
        return tuple(whole // part for whole, part in zip(self.cta_tile, self.warp_tile, strict=True))

    @property
    def unit_threads(self) -> int:
        """The threads that share one warp tile."""
        return self.instruction_rows // WARP_ROWS * WARP_THREADS

    def units(self, side: Side) -> Threads:
        return Threads(self.unit_threads * (self.counts[0] if side else 1))

    def ranks(self, side: Side) -> Ranks:
        return Ranks(self.cluster[0] if side else 1)

    def box_rows(self, load: Load) -> int:
        """The length of a matrix's tile across its contiguous side."""
        return self.cta_tile[load.side] if load.layout.k_major else self.cta_tile[2] // load.packing

    def multicasts(self, load: Load) -> bool:
        """Whether the blocks that need a matrix's tile each load a part of it for all."""
        across = 1 - load.side
        return self.problem.whole != across or self.box_rows(load) % (8 * self.cluster[across]) == 0

    def reduces_by_warp(self, sides: tuple[Side, ...]) -> bool:
        """Whether each warp leaves a partial result of its own."""
        return sides == (self.rows,)

    def part_elements(self, fold: Fold) -> int:
        """Of the accumulator, in one partial result."""
        if self.reduces_by_warp(fold.sides):
            return self.warp_tile[self.rows] // self.instruction_rows * WARP_ROWS
        return math.prod(self.cta_tile[side] for side in fold.sides)

    def _exchanged_bytes(self, fold: Fold) -> int:
        """The shared memory through which warps and blocks combine a reduction."""
        if self.reduces_by_warp(fold.sides):
            return 0
        if len(fold.sides) == 2:
            return self.teams * self.team_threads // WARP_THREADS * fold.bytes + 16
        units, blocks = self.counts[self.columns], self.cluster[self.columns] if fold.is_whole else 1
        copies = units * (units > 1) + 2 * blocks * units * (blocks > 1)
        rows = self.teams * self.counts[2] * self.cta_tile[self.rows]
        return copies * rows * max(4, fold.bytes) + (blocks > 1) * rows * units

    @property
    def teams(self) -> int:
        return 2 if self.schedule == "pingpong" else 1

    @property
    def team_threads(self) -> int:
        return math.prod(self.counts) * self.unit_threads

    @property
    def has_producer(self) -> bool:
        return self.schedule != "pipelined"

    @property
    def threads(self) -> int:
        return self.teams * self.team_threads + self.has_producer * self.unit_threads

    @property
    def hands_over_registers(self) -> bool:
        return self.has_producer and self.threads * MAX_REGISTERS_PER_THREAD > REGISTERS_PER_SM + self.threads

    @property
    def producer_registers(self) -> int:
        """Enough to work out tile coordinates without spilling, or the addresses of a gather."""
        wanted = 40 if all(load.layout.by_tma for load in self.problem.loads) else 104
        return min(wanted, self.launch_registers)

    @property
    def launch_registers(self) -> int:
        return min(MAX_REGISTERS_PER_THREAD, REGISTERS_PER_SM // self.threads // 8 * 8)

    @property
    def producer(self) -> Role | None:
        registers = self.producer_registers if self.hands_over_registers else None
        return Role(warps=4, registers=registers) if self.has_producer else None

    @property
    def register_limit(self) -> int:
        """Of a thread that holds accumulators."""
        at_launch = self.launch_registers
        if not self.hands_over_registers:
            return at_launch
        spare = (at_launch - self.producer_registers) * self.unit_threads
        return (at_launch + spare // (self.teams * self.team_threads)) // 8 * 8

    @property
    def has_column_scales(self) -> bool:
        return self.problem.operands[self.columns].has_several_scales(self.warp_tile[self.columns])

    @property
    def accumulator_registers(self) -> int:
        elements = self.problem.products * self.warp_tile[0] * self.warp_tile[1]
        return elements * self.problem.accumulator.bytes // 4 // self.unit_threads

    @property
    def registers(self) -> int:
        """About what a thread needs: accumulators, two sets of fragments on Ampere, and addresses."""
        lengths = sum(n * length for n, length in zip(self.problem.copies, self.warp_tile, strict=False))
        fragments = 0 if self.is_hopper else 2 * lengths * MMA_K_BYTES // 128
        columns = self.warp_tile[self.columns]
        if (side := self.problem.prologue) is not None:
            steps = self.warp_tile[2] * self.problem.bits // 8 if self.is_hopper else 2 * MMA_K_BYTES
            fragments += (
                8 + self.problem.copies[side] * self.warp_tile[side] * steps // 4 // self.unit_threads
            )
        partial = self.problem.folds * (columns // 2 if self.is_hopper else self.accumulator_registers)
        partial += self.has_column_scales * columns // 4
        return self.accumulator_registers + partial + fragments + (24 if self.is_hopper else 40)

    @property
    def direct_bytes(self) -> int:
        """What the epilogue's warps load from global memory themselves, for each element."""
        return self.problem.matrix_bytes - self.problem.tiled_bytes * self.prefetches_inputs

    @property
    def may_spill(self) -> bool:
        """Whether a piece of the epilogue's inputs, or of outputs that TMA does not store, is too much."""
        per_thread = self.warp_tile[self.rows] * self.piece // self.unit_threads
        by_threads = not all(map(self.stores_by_tma, self.problem.outputs))
        held = per_thread * self.direct_bytes // 4 + 56 * by_threads  # their rows, addresses and guards
        if not all(self.reduces_by_warp(fold.sides) for fold in self.problem.reductions):
            # No barrier keeps the compiler from loading all the pieces at once
            held += 24 + self.accumulator_registers * self.direct_bytes // 4
        return self.is_hopper and self.registers + held > self.register_limit

    def swizzle_bytes(self, load: Load) -> int:
        """The widest swizzle that fits a matrix's contiguous side, or 0 if none does."""
        if load.layout.k_major:
            length = self.cta_tile[2] // load.packing
        else:  # a wgmma starts at the start of a box
            length = (self.warp_tile if self.is_hopper else self.cta_tile)[load.side]
        common = math.gcd(length * load.bits // 8, load.layout.widest_bytes)
        return common if common in SWIZZLE_WIDTHS_BYTES else 0

    @property
    def stage_bytes(self) -> int:
        (m, n, k), bits = self.cta_tile, self.problem.staged_bits
        return (m * bits(0) + n * bits(1)) * k // 8

    def is_staged(self, output: OutputLayout) -> bool:
        return self.smem_epilogue and output.contiguous is not None and not self.has_second_kernel

    def stores_by_tma(self, output: OutputLayout) -> bool:
        long_enough = output.contiguous == self.rows or self.piece * output.bytes >= 16
        return self.is_hopper and self.is_staged(output) and output.fits_tma and long_enough

    @property
    def piece(self) -> int:
        """The columns that the epilogue finishes at a time."""
        per_column = sum(output.bytes for output in self.problem.outputs if self.is_staged(output)) or 2
        widths = (w for w in (128, 64, 32, 16) if 2 * WARP_ROWS * w * per_column <= STAGING_BYTES_PER_WARP)
        return next((w for w in widths if self.warp_tile[self.columns] % w == 0), 8)

    @property
    def other_smem_bytes(self) -> int:
        """Everything but the operands' stages."""
        staged = (output for output in self.problem.outputs if self.is_staged(output))
        per_warp = sum(
            -(-WARP_ROWS * self.piece * o.bytes // 256) * 256 * (1 + self.stores_by_tma(o)) for o in staged
        )
        warps = self.teams * self.team_threads // WARP_THREADS // self.counts[2]
        slices = (self.counts[2] > 1) * self.teams * self.team_threads * self.accumulator_registers * 4
        barriers = 512 * (self.is_hopper or self.shares_tiles)
        return per_warp * warps + slices + barriers + sum(map(self._exchanged_bytes, self.problem.reductions))

    @property
    def smem_bytes(self) -> int:
        return self.stages * self.stage_bytes + self.other_smem_bytes

    @property
    def input_smem_bytes(self) -> int:
        """What prefetching the epilogue's matrices would take, or 0 if that cannot be done."""
        (m, n, _), is_split = self.cta_tile, self.shares_tiles or self.has_second_kernel
        fits_boxes = self.rows == 0 and m <= TMA_MAX_BOX_SIDE and n % 32 == 0
        is_possible = (
            self.has_producer and self.persistent and self.smem_epilogue and fits_boxes and not is_split
        )
        return INPUT_STAGES * m * n * self.problem.tiled_bytes * is_possible

    @property
    def prefetches_inputs(self) -> bool:
        """It is done wherever the operands' stages leave room for it."""
        return 0 < self.input_smem_bytes <= self.problem.gpu.smem_bytes_per_block - self.smem_bytes

    @property
    def shares_tiles(self) -> bool:
        return self.split_k_mode == "stream" or (self.split_k > 1 and self.split_k_mode == "serial")

    @property
    def has_second_kernel(self) -> bool:
        return self.split_k > 1 and self.split_k_mode == "parallel"
