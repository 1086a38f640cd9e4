"""A matmul kernel with every choice made, and the sizes that follow from those choices."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields
from functools import cached_property

from tilefuse.fusion.schedule.parallel import Ranks, Role, Threads
from tilefuse.fusion.schedule.primitives import SWIZZLE_WIDTHS_BYTES
from tilefuse.fusion.target.atoms import (
    MMA_K_BYTES,
    TENSOR_MEMORY_COLUMNS,
    TENSOR_MEMORY_LANES,
    WARP_ROWS,
    MmaAtom,
)
from tilefuse.fusion.target.gpu import (
    MAX_REGISTERS_PER_THREAD,
    REGISTERS_PER_SM,
    TMA_MAX_BOX_SIDE,
    VECTOR_BYTES,
    WARP_THREADS,
    WARPGROUP_THREADS,
)
from tilefuse.fusion.target.layouts import SIMT_LANES, Layout, fragment, simt_fragment
from tilefuse.scheduler.matmul.params import MatmulParams
from tilefuse.scheduler.matmul.problem import EpilogueReduction, Load, Problem
from tilefuse.scheduler.matmul.roles import SIDES, OutputLayout, Side

PRODUCER_THREADS = WARPGROUP_THREADS  # setmaxnreg moves registers between whole warpgroups
LARGEST_TILE = 128 * 256
INPUT_STAGES = 2  # tiles of an epilogue's input: one for each consumer, or one in use and one on its way
STAGING_BYTES_PER_WARP = 4096  # two pieces of 16 rows by 128 bytes
FEW_SUMS = 32  # columns of a wgmma, up to which scaling its sums takes less than scaling its fragments
TIGHT_SMEM_BYTES = 128 << 10  # with less, the stages need half of that room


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

    @cached_property
    def atom(self) -> MmaAtom:
        return self.problem.atom

    @cached_property
    def lane_tile(self) -> tuple[int, int]:
        """The rows and columns of each accumulator that one thread holds, on the CUDA cores."""
        return self.warp_tile[self.rows] // SIMT_LANES[0], self.warp_tile[self.columns] // SIMT_LANES[1]

    @cached_property
    def runs(self) -> tuple[int, int]:
        """A thread's neighbouring rows and columns of the accumulator, which one access can move."""
        if not self.atom.is_simt:
            return 1, 2
        most = VECTOR_BYTES // 4 // self.words
        return math.gcd(self.lane_tile[0], most), math.gcd(self.lane_tile[1], most)

    @property
    def words(self) -> int:
        """The registers that one element of the accumulator takes."""
        return max(1, self.atom.accumulator.bytes // 4)

    @property
    def instruction_rows(self) -> int:
        """The rows of the smallest tile that MMA warps compute. With FMAs, each lane has one run of them."""
        if self.atom.in_tensor_memory:  # warps only load the result
            return WARP_ROWS
        return SIMT_LANES[0] * self.runs[0] if self.atom.is_simt else self.atom.m

    @property
    def warp_rows(self) -> int:
        return self.instruction_rows // self.atom.warps

    @property
    def piece_layout(self) -> Layout:
        """Which lane and which register hold each element of one of the epilogue's pieces."""
        if self.atom.is_simt:
            return simt_fragment(*self.runs, self.piece // self.instruction_columns)
        return fragment(WARP_ROWS, self.piece)

    @property
    def instruction_columns(self) -> int:
        """The columns of the smallest tile. An atom that reads shared memory spans its issuer's tile."""
        if self.atom.is_simt:
            return SIMT_LANES[1] * self.runs[1]
        return self.issued_tile[self.columns] if self.atom.reads_shared else self.atom.n

    @property
    def issued_tile(self) -> tuple[int, int, int]:
        """The tile that one issuer computes. With tensor memory, warp tiles divide only the epilogue."""
        return self.cta_tile if self.atom.in_tensor_memory else self.warp_tile

    @property
    def pair(self) -> int:
        """The blocks that share each MMA."""
        return 2 if self.schedule == "paired" else 1

    def held_length(self, side: Side) -> int:
        """The part of a tile's side that lies in one block's shared memory."""
        return self.cta_tile[side] // (self.pair if side == self.columns else 1)

    @property
    def accumulator_stages(self) -> int:
        """Those in tensor memory. With two, a tile's MMAs need not wait until the last one is loaded."""
        return 2 if self.persistent and self.tensor_memory_columns(2) <= TENSOR_MEMORY_COLUMNS else 1

    def tensor_memory_columns(self, accumulators: int) -> int:
        scales = self.stages * self.microscale_bytes // TENSOR_MEMORY_LANES  # each quarter has a copy
        return accumulators * self.problem.operands.products * self.cta_tile[self.columns] + scales

    @property
    def microscale_bytes(self) -> int:
        """Those of a stage's scales, if the instruction applies them."""
        m, n, k = self.cta_tile
        return (
            0
            if self.atom.scales is None
            else sum(-(-x * k // self.atom.scale_block // 128) * 128 for x in (m, n))
        )

    @cached_property
    def rows(self) -> Side:
        """The side that is the instruction's M. Where M is too short for that, the operands change places."""
        if self.atom.is_simt:  # the columns are the side along which the result is stored
            return 1 if self.problem.epilogue.outputs[0].contiguous == 0 else 0
        if self.problem.operands.prologue is not None and self.atom.reads_shared:
            return self.problem.operands.prologue  # only A may come from registers
        if (
            self.problem.epilogue.resident is not None
        ):  # four lanes hold a row, where a column takes every warp
            return 0 if self.problem.epilogue.resident else 1
        if self.pair > 1:
            return 0 if self.cluster[0] > 1 else 1
        if self.atom.in_tensor_memory:
            return 0 if (self.cta_tile[0], self.warp_tile[0]) == (self.atom.m, WARP_THREADS) else 1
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
        return self.cta_tile[0] * self.problem.operands.copies[0], self.cta_tile[
            1
        ] * self.problem.operands.copies[1]

    @cached_property
    def warp_grid(self) -> tuple[int, ...]:
        """The warp tiles along m, n and k. The atom's issuer, a warp or a warpgroup, computes each."""
        return tuple(whole // part for whole, part in zip(self.cta_tile, self.warp_tile, strict=True))

    @cached_property
    def warp_tile_threads(self) -> int:
        """The threads that share one warp tile."""
        return self.atom.warps * WARP_THREADS

    def mma_warps(self, side: Side) -> Threads:
        """The parallel type of the loop over the warp tiles along one side."""
        fastest = self.columns if self.atom.is_simt else self.rows * self.atom.in_tensor_memory
        return Threads(self.warp_tile_threads * (1 if side == fastest else self.warp_grid[fastest]))

    @property
    def k_slices(self) -> Threads:
        """The same along K."""
        return Threads(self.consumer_threads // self.warp_grid[2])

    def ranks(self, side: Side) -> Ranks:
        return Ranks(self.cluster[0] if side else 1)

    def box_rows(self, load: Load) -> int:
        """The length of a matrix's tile across its contiguous side."""
        return self.held_length(load.side) if load.layout.k_major else self.cta_tile[2] // load.packing

    def multicasts(self, load: Load) -> bool:
        """Whether the blocks that need a matrix's tile each load a part of it for all."""
        across = 1 - load.side
        return self.pair == 1 and (
            self.problem.epilogue.resident != across or self.box_rows(load) % (8 * self.cluster[across]) == 0
        )

    def prefetched_steps(self, load: Load) -> int:
        """Those of the weights, which go to the L2 while the kernel ahead ends. Activations are there.

        More than half of the stages would compete with that kernel's own last loads. Large products, which
        take ping-pong or the largest tile, lose by it, and so does a parallel split.
        """
        if (
            self.consumers > 1
            or self.has_second_kernel
            or self.cta_tile[0] * self.cta_tile[1] >= LARGEST_TILE
        ):
            return 0
        is_possible = self.has_producer and not load.layout.is_unfolded and not self.problem.mainloop.looks_up
        return self.stages // 2 * (is_possible and load.side == 1)

    def reduces_by_warp(self, sides: tuple[Side, ...]) -> bool:
        """Whether each warp leaves a partial result of its own."""
        return sides == (self.rows,)

    def part_elements(self, reduction: EpilogueReduction) -> int:
        """The elements of the accumulator that one partial result covers."""
        if self.reduces_by_warp(reduction.sides):
            return self.warp_tile[self.rows] // self.instruction_rows * WARP_ROWS
        return math.prod(self.cta_tile[side] for side in reduction.sides)

    def _exchanged_bytes(self, reduction: EpilogueReduction) -> int:
        """The shared memory through which warps and blocks combine a reduction."""
        if self.reduces_by_warp(reduction.sides):
            return 0
        if len(reduction.sides) == 2:
            return self.consumers * self.consumer_threads // WARP_THREADS * reduction.bytes + 16
        units, blocks = (
            self.warp_grid[self.columns],
            self.cluster[self.columns] if reduction.is_resident else 1,
        )
        copies = units * (units > 1) + 2 * blocks * units * (blocks > 1)
        rows = self.consumers * self.warp_grid[2] * self.cta_tile[self.rows]
        return copies * rows * max(4, reduction.bytes) + (blocks > 1) * rows * units

    @property
    def consumers(self) -> int:
        """The sets of MMA warps that each work on a tile of their own."""
        return 2 if self.schedule == "pingpong" else 1

    @cached_property
    def consumer_threads(self) -> int:
        return math.prod(self.warp_grid) * self.warp_tile_threads

    @property
    def has_producer(self) -> bool:
        """Whether the kernel is warp-specialized, with a warpgroup that only loads."""
        return self.schedule != "pipelined"

    @property
    def threads(self) -> int:
        return self.consumers * self.consumer_threads + self.has_producer * PRODUCER_THREADS

    @property
    def hands_over_registers(self) -> bool:
        is_short = self.threads * MAX_REGISTERS_PER_THREAD > REGISTERS_PER_SM + self.threads
        return self.has_producer and self.problem.gpu.features.has_setmaxnreg and is_short

    @property
    def loads_by_threads(self) -> bool:
        """Whether any operand, or its microscales, cannot be left to TMA."""
        return self.atom.scales is not None or not all(x.layout.by_tma for x in self.problem.operands.loads)

    @property
    def producer_registers(self) -> int:
        """The registers that the producer keeps, for coordinates, addresses or a tile to transpose."""
        return min(88 if self.atom.is_simt else 104 if self.loads_by_threads else 40, self.launch_registers)

    @property
    def launch_registers(self) -> int:
        return min(MAX_REGISTERS_PER_THREAD, REGISTERS_PER_SM // self.threads // 8 * 8)

    @property
    def producer(self) -> Role | None:
        registers = self.producer_registers if self.hands_over_registers else None
        return Role(self.loader_threads // WARP_THREADS, registers) if self.has_producer else None

    @property
    def loader_threads(self) -> int:
        """Those that fill the operands' stages. A warp that issues MMAs is in the producer's warpgroup."""
        return PRODUCER_THREADS // (1 + self.atom.in_tensor_memory) if self.has_producer else self.threads

    @cached_property
    def register_limit(self) -> int:
        """The registers that a consumer's thread may use."""
        at_launch = self.launch_registers
        if not self.hands_over_registers:
            return at_launch
        spare = (at_launch - self.producer_registers) * PRODUCER_THREADS
        return (at_launch + spare // (self.consumers * self.consumer_threads)) // 8 * 8

    @property
    def has_column_scales(self) -> bool:
        return self.problem.operands.layouts[self.columns].has_several_scales(self.warp_tile[self.columns])

    @property
    def scales_sums(self) -> bool:
        """Whether a prologue leaves its scales to the sums, since a warp tile's step is in one group."""
        terms, depth = self.problem.operands.scaled_terms, self.warp_tile[2]
        is_few = self.atom.is_async and self.warp_tile[self.columns] <= FEW_SUMS
        return is_few and terms >= depth and terms % depth == 0

    @property
    def accumulator_registers(self) -> int:
        elements = self.problem.operands.products * self.warp_tile[0] * self.warp_tile[1]
        return elements * self.words // self.warp_tile_threads

    @cached_property
    def registers(self) -> int:
        """About what a thread needs: accumulators, two sets of any fragments, and addresses."""
        copies = self.problem.operands.copies
        if self.atom.is_simt:
            held = copies[self.rows] * self.lane_tile[0] + copies[self.columns] * self.lane_tile[1]
            return self.accumulator_registers + 2 * held * self.words + 32
        lengths = sum(n * length for n, length in zip(copies, self.warp_tile, strict=False))
        fragments = 0 if self.atom.reads_shared else 2 * lengths * MMA_K_BYTES // 128
        columns = self.warp_tile[self.columns]
        if (side := self.problem.operands.prologue) is not None:
            steps = (
                self.warp_tile[2] * self.problem.operands.bits // 8 if self.atom.is_async else 2 * MMA_K_BYTES
            )
            fragments += (
                8
                + self.problem.operands.copies[side]
                * self.warp_tile[side]
                * steps
                // 4
                // self.warp_tile_threads
            )
        partial = (self.problem.mainloop.promotes or self.scales_sums) * (
            columns // 2 if self.atom.is_async else self.accumulator_registers
        )
        partial += self.has_column_scales * columns // 4
        return self.accumulator_registers + partial + fragments + (24 if self.atom.reads_shared else 40)

    @property
    def blocks_per_sm(self) -> int:
        """The blocks that an SM must have room for. FMAs need other warps to hide a warp's waits."""
        if self.has_producer or not self.atom.is_simt:
            return 1
        return self.resident_blocks

    @property
    def resident_blocks(self) -> int:
        """About how many blocks an SM holds."""
        registers = self.launch_registers if self.hands_over_registers else self.registers
        by_registers = REGISTERS_PER_SM // self.threads // min(registers, MAX_REGISTERS_PER_THREAD)
        if self.atom.in_tensor_memory:  # which is allocated in powers of two
            columns = self.tensor_memory_columns(self.accumulator_stages)
            by_registers = min(by_registers, TENSOR_MEMORY_COLUMNS >> (columns - 1).bit_length())
        return max(1, min(by_registers, self.problem.gpu.smem_bytes_per_block // self.smem_bytes, 4))

    @property
    def direct_bytes(self) -> int:
        """The bytes that the epilogue's warps load from global memory themselves, for each element."""
        return self.problem.epilogue.matrix_bytes - self.problem.epilogue.tiled_bytes * self.prefetches_inputs

    @property
    def may_spill(self) -> bool:
        """Whether a piece of the epilogue's inputs, or of outputs that TMA does not store, is too much."""
        per_thread = self.warp_tile[self.rows] * self.piece // self.warp_tile_threads
        by_threads = not all(map(self.stores_by_tma, self.problem.epilogue.outputs))
        held = per_thread * self.direct_bytes // 4 + 56 * by_threads  # their rows, addresses and guards
        if not all(self.reduces_by_warp(reduction.sides) for reduction in self.problem.epilogue.reductions):
            # No barrier keeps the compiler from loading all the pieces at once
            held += 24 + self.accumulator_registers * self.direct_bytes // 4
        return self.atom.is_async and self.registers + held > self.register_limit

    def swizzle_bytes(self, load: Load) -> int:
        """The widest swizzle that fits a matrix's contiguous side, or 0 if none does."""
        if load.layout.k_major:
            length = self.cta_tile[2] // load.packing
        elif self.atom.reads_shared:  # an MMA starts at the start of a box
            length = min(self.issued_tile[load.side], self.held_length(load.side))
        else:
            length = self.cta_tile[load.side]
        common = math.gcd(length * load.bits // 8, load.layout.widest_bytes)
        return common if common in SWIZZLE_WIDTHS_BYTES else 0

    @cached_property
    def stage_bytes(self) -> int:
        (m, n, k), bits = self.cta_tile, self.problem.operands.staged_bits
        scales = (
            sum(-(-side * 4 // 128) * 128 for side in (m, n)) * self.stages_scales + self.microscale_bytes
        )
        scales += (
            self.problem.operands.prologue_scales
            * self.cta_tile[self.rows]
            * VECTOR_BYTES
            * self.has_producer
        )
        # See `simt_staging` for the pad.
        return (
            sum(self.held_length(side) * bits(side) for side in SIDES) * (k + self.atom.is_simt) // 8 + scales
        )

    @property
    def stages_scales(self) -> bool:
        """Whether the producer brings block scales to shared memory, beside the operands."""
        return self.problem.mainloop.is_scaled and self.has_producer

    def is_staged(self, output: OutputLayout) -> bool:
        return self.smem_epilogue and output.contiguous is not None and not self.has_second_kernel

    def stores_by_tma(self, output: OutputLayout) -> bool:
        long_enough = output.contiguous == self.rows or self.piece * output.bytes >= 16
        return self.problem.features.has_tma and self.is_staged(output) and output.fits_tma and long_enough

    @cached_property
    def piece(self) -> int:
        """The columns that the epilogue finishes at a time."""
        if self.atom.is_simt:  # whole rows, so that neighbouring sectors are stored together
            return self.warp_tile[self.columns]
        per_column = (
            sum(output.bytes for output in self.problem.epilogue.outputs if self.is_staged(output)) or 2
        )
        is_tight = self.problem.features.has_tma and self.problem.gpu.smem_bytes_per_block < TIGHT_SMEM_BYTES
        room = STAGING_BYTES_PER_WARP // (1 + is_tight)
        widths = (w for w in (128, 64, 32, 16) if 2 * WARP_ROWS * w * per_column <= room)
        return next((w for w in widths if self.warp_tile[self.columns] % w == 0), 8)

    @cached_property
    def other_smem_bytes(self) -> int:
        """The shared memory for everything but the operands' stages."""
        staged = (output for output in self.problem.epilogue.outputs if self.is_staged(output))
        per_warp = sum(
            -(-self.warp_rows * self.piece * o.bytes // 256) * 256 * (1 + self.stores_by_tma(o))
            for o in staged
        )
        warps = self.consumers * self.consumer_threads // WARP_THREADS // self.warp_grid[2]
        slices = (
            (self.warp_grid[2] > 1) * self.consumers * self.consumer_threads * self.accumulator_registers * 4
        )
        barriers = 512 * (self.problem.features.has_tma or self.has_producer or self.shares_tiles)
        return (
            per_warp * warps
            + slices
            + self.inbox_bytes
            + barriers
            + sum(map(self._exchanged_bytes, self.problem.epilogue.reductions))
        )

    @property
    def inbox_bytes(self) -> int:
        """The shared memory in which a block receives the other parts of a split in its cluster."""
        owned = -(-self.consumer_threads // WARP_THREADS // self.split_k)
        return (
            self.splits_in_cluster
            * owned
            * (self.split_k - 1)
            * WARP_THREADS
            * self.accumulator_registers
            * 4
        )

    @property
    def smem_bytes(self) -> int:
        return self.stages * self.stage_bytes + self.other_smem_bytes

    @property
    def input_smem_bytes(self) -> int:
        """The shared memory to prefetch the epilogue's matrices, or 0 if that cannot be done."""
        (m, n, _), is_split = self.cta_tile, self.shares_tiles or self.has_second_kernel
        fits_boxes = (
            self.problem.features.has_tma and self.rows == 0 and m <= TMA_MAX_BOX_SIDE and n % 32 == 0
        )
        is_possible = (
            self.has_producer and self.persistent and self.smem_epilogue and fits_boxes and not is_split
        )
        return INPUT_STAGES * m * n * self.problem.epilogue.tiled_bytes * is_possible

    @property
    def prefetches_inputs(self) -> bool:
        """Whether the producer loads the epilogue's matrices. It does if the stages leave room."""
        return 0 < self.input_smem_bytes <= self.problem.gpu.smem_bytes_per_block - self.smem_bytes

    @property
    def shares_tiles(self) -> bool:
        """Whether several blocks sum one tile in this kernel, by split-K or stream-K."""
        return self.split_k_mode == "stream" or (self.split_k > 1 and self.split_k_mode != "parallel")

    @property
    def splits_in_cluster(self) -> bool:
        return self.split_k > 1 and self.split_k_mode == "cluster"

    @property
    def cluster_blocks(self) -> int:
        return self.cluster[0] * self.cluster[1] * (self.split_k if self.splits_in_cluster else 1)

    @property
    def has_second_kernel(self) -> bool:
        return self.split_k > 1 and self.split_k_mode == "parallel"
