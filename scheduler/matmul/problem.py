"""What a segment asks of a matmul kernel, as the numbers that candidates are listed and scored by."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from tilefuse.fusion.dtypes import DataType
from tilefuse.fusion.target.atoms import MmaAtom
from tilefuse.fusion.target.generations import Features, TileTable
from tilefuse.fusion.target.gpu import Gpu
from tilefuse.scheduler.matmul.operands import OperandLayout
from tilefuse.scheduler.matmul.roles import OutputLayout, Side


@dataclass(frozen=True)
class Load:
    """A matrix that passes through shared memory."""

    side: Side
    layout: OperandLayout
    bits: int
    packing: int = 1  # the elements along K that a prologue takes from each of its own


@dataclass(frozen=True)
class Operands:
    dtypes: tuple[DataType, DataType]
    layouts: tuple[OperandLayout, ...]  # of each side's first matrix
    loads: tuple[Load, ...]  # in the order of the sides
    copies: tuple[int, int] = (1, 1)  # the matrices on each side: sibling products share the other side's
    prologue: Side | None = None  # the side whose fragments are computed in registers
    prologue_ops: int = 0  # for each element of that side's tile
    prologue_scales: int = 0  # its inputs that hold a value for each group of terms
    scaled_terms: int = 0  # if its last step is such a scale, the length of the whole runs that share it

    @property
    def bits(self) -> int:
        return self.dtypes[0].bits

    @property
    def products(self) -> int:
        return max(self.copies)

    def staged_bits(self, side: Side) -> int:
        """The bits that a stage holds for each element of this side's tile."""
        return sum(load.bits // load.packing for load in self.loads if load.side == side)


@dataclass(frozen=True)
class Mainloop:
    atom: MmaAtom  # the widest of its kind
    is_grouped: bool = False  # whether the rows fall into groups, each with a matrix of its own
    is_scaled: bool = False  # whether ordinary instructions scale the sum of each block along K
    fast_accumulate: bool = False  # whether the sums may lose bits
    is_ranged: bool = False  # whether each matrix of the batch sums a range of K that is data

    @property
    def looks_up(self) -> bool:
        """Whether data decides what a tile loads."""
        return self.is_grouped or self.is_ranged

    @property
    def promotes(self) -> bool:
        """Whether each step's sum is formed apart, and then added to the accumulator."""
        return self.is_scaled or (self.atom.loses_bits and not self.fast_accumulate)


@dataclass(frozen=True)
class EpilogueReduction:
    sides: tuple[Side, ...]  # that it reduces
    bytes: int
    is_resident: bool  # True if the kernel holds all of its terms, and False if it leaves partial results


@dataclass(frozen=True)
class Epilogue:
    outputs: tuple[OutputLayout, ...]
    ops: int = 0  # for each element
    matrix_bytes: int = 0  # that it reads for each element
    tiled_bytes: int = 0  # the part of those which TMA can load
    reductions: tuple[EpilogueReduction, ...] = ()
    resident: Side | None = None  # the side that a cluster holds from end to end
    resident_length: int = 0
    rereads: bool = False  # whether several passes over those rows load one matrix, each element by itself

    @property
    def has_partials(self) -> bool:
        return not all(reduction.is_resident for reduction in self.reductions)


@dataclass(frozen=True)
class Problem:
    """All that decides which kernels are possible. Sizes decide only which is best."""

    gpu: Gpu
    operands: Operands
    mainloop: Mainloop
    epilogue: Epilogue

    @cached_property
    def atom(self) -> MmaAtom:
        return self.mainloop.atom

    @property
    def tiles(self) -> TileTable:
        return self.gpu.generation.tiles[self.atom.kind]

    @cached_property
    def features(self) -> Features:
        """Those that its kernels use. Without TMA, an atom that reads fragments is fed as on Ampere."""
        by_tma = not self.atom.is_simt and any(load.layout.by_tma for load in self.operands.loads)
        return self.gpu.features if self.atom.reads_shared or by_tma else Features()

    def skips_overhang(self, side: Side) -> bool:
        """Whether TMA leaves out this side's rows past the edge. They only reach results that are dropped.

        That lengthens the producer's loop, which beside a prologue's busy warps would set the pace.
        """
        layouts = [load.layout for load in self.operands.loads if load.side == side]
        is_simple = all(each.by_tma and each.k_major and not each.is_unfolded for each in layouts)
        return is_simple and not self.mainloop.is_grouped and self.operands.prologue is None

    @property
    def is_plain(self) -> bool:
        """Whether it is one product with a pointwise epilogue, which a second kernel could take over."""
        has_more = self.epilogue.reductions or self.mainloop.looks_up or self.operands.prologue is not None
        return self.operands.products == 1 and not has_more and self.atom.scales is None
