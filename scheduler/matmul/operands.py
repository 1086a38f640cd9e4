"""How each operand of a matmul gets from global memory to shared memory."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilefuse.fusion.dtypes import DataType, Kind
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import ONE, ZERO, FloorDiv, Var
from tilefuse.fusion.ir.builder import replaced
from tilefuse.fusion.ir.memory import GlobalView, global_view, im2col_obstacle
from tilefuse.fusion.ir.nodes import (
    SCALE_BLOCK,
    TAP_COLUMNS,
    Copy,
    Factored,
    Interleaved,
    MmaOp,
    Pointwise,
    Purpose,
    SparseMma,
    Taps,
    Unfold,
    Unstaged,
    atom_types,
    function_of,
    mma_of,
    number_of,
)
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ir.traverse import own_element, resolve
from tilefuse.fusion.schedule.primitives import SWIZZLE_WIDTHS_BYTES
from tilefuse.fusion.target.atoms import MmaAtom
from tilefuse.fusion.target.gpu import VECTOR_BYTES
from tilefuse.scheduler.analysis.contraction import find_view, unfolded
from tilefuse.scheduler.rejections import Reason, Rejection

SLOW_FUNCTION_OPS = 8  # such as exp, against one for an addition
LARGEST_ZERO_POINT = 256  # of 8-bit weights
UNCACHED_LOAD_OPS = 5  # of an element that its reader loads and widens alone


@dataclass(frozen=True)
class OperandLayout:
    k_major: bool = True
    by_tma: bool = True  # or else by cp.async
    is_unfolded: bool = False
    widest_bytes: int = SWIZZLE_WIDTHS_BYTES[-1]  # of a box's rows
    box_rows: int = 0  # if not 0, a box's height must divide this
    is_packed: bool = False  # whether each of its bytes is two 4-bit integers
    scale_rows: int = 0  # the rows that share a scale along K, or 0 if all do
    # On the CUDA cores, threads move the elements.
    vector: int = 1  # the elements in the widest aligned load, along the contiguous side
    is_scattered: bool = False  # whether it is K-major, but even its neighbours along K lie apart
    is_copied: bool = True  # whether its bytes go to shared memory unchanged, with zeros for padding
    ops: int = 0  # that the threads compute for each element on its way there
    source_bytes: tuple[int, ...] = ()  # of an element of each matrix that they load for it

    def has_several_scales(self, rows: int) -> bool:
        """Whether the rows of a tile may differ in their scales."""
        return self.scale_rows % rows != 0


def _from_channels(operand: TensorView) -> TensorView | None:
    """The view that makes the operand out of an image or of filters, whose axis 1 must be contiguous."""
    matrix = unfolded(operand)
    return find_view(operand, Taps) if matrix is None else matrix


def loaded_view(operand: TensorView) -> GlobalView | None:
    """The strided memory behind an operand: the matrix itself, or the image or filters that it arranges."""
    if (matrix := _from_channels(operand)) is not None:
        return global_view(matrix.operands[0])
    is_a_part = isinstance(operand.definition, Factored)
    return global_view(operand.operands[0] if is_a_part else operand)


def _has_tma(operand: TensorView) -> bool:
    """float64 is loaded as on Ampere, and so is a product whose fragments need transposing loads."""
    return (
        operand.fusion.gpu.can_use_tma
        and operand.dtype is not DataType.Double
        and not _needs_fragments(operand)
    )


def _needs_fragments(tv: TensorView) -> bool:
    """Whether it is a filter gradient in tf32, for which wgmma would need a copy of the unfolded image."""
    op = tv.definition
    return (
        isinstance(op, MmaOp)
        and op.purpose is Purpose.FilterGradient
        and op.operands[0].dtype is DataType.Float
    )


def _is_gathered(operand: TensorView) -> bool:
    """Whether it is interleaved in blocks that cp.async can copy 16 bytes at a time.

    No TMA box is like that, and on most layers a copy for TMA's sake is twice as fast as a gather.
    """
    if _has_tma(operand) or find_view(operand, Interleaved) is None or loaded_view(operand) is not None:
        return False
    if (d := contiguous_axis(operand)) is None:
        return False
    width = VECTOR_BYTES // operand.dtype.bytes
    lane, vector = Var("lane", width), Var("vector", algebra.ceildiv(operand.extents[d], width))
    found = resolve(operand, replaced(own_element(operand.axes), d, vector * width + lane))
    if (base := found.base).memory is None:
        return False
    address = algebra.dot(found.index, base.memory.strides)
    start = algebra.substitute(address, {lane: ZERO})
    return address - start == lane and start.divisor % width == 0 and base.memory.alignment >= VECTOR_BYTES


def operand_obstacle(operand: TensorView) -> Rejection | None:
    """Why a kernel cannot load an operand from where it lies. cp.async and TMA ask the same."""
    if _is_gathered(operand):
        return None
    view = loaded_view(operand)
    if view is None:
        return Rejection(Reason.NotStrided)
    if _from_channels(operand) is not None and view.contiguous_axis != 1:
        return Rejection(Reason.ChannelsApart)
    error = view.tma_obstacle()
    return None if error is None else Rejection(Reason.BeyondCopyEngine, error=error)


def contiguous_axis(operand: TensorView) -> int | None:
    """The axis along which the operand's first step is one element in memory."""
    matrix = unfolded(operand)
    found = resolve(operand, stop=lambda tv: tv is matrix)
    memory = found.base.memory
    address = found.index[3] if memory is None else algebra.dot(found.index, memory.strides)
    zeros = {axis.var: ZERO for axis in operand.axes}
    origin = algebra.substitute(address, zeros)
    steps = (algebra.substitute(address, zeros | {axis.var: ONE}) - origin for axis in operand.axes)
    return next((d for d, step in enumerate(steps) if step == 1), None)


def fastest_atom(mma: TensorView) -> MmaAtom:
    a, b, *_ = mma.operands
    plain, *_, fastest = 2 * mma.fusion.gpu.mma_atoms(*atom_types(mma))
    # A prologue's result, partial sums for block scales, and sums that may need repair lie in registers.
    is_computed = isinstance(mma.definition, SparseMma) or any(
        isinstance(x.definition, Pointwise) for x in (a, b)
    )
    needs_registers = fastest.scales is None and (mma_of(mma).has_scales or is_computed)
    return plain if _needs_fragments(mma) or (needs_registers and fastest.in_tensor_memory) else fastest


def required_axis(mma: TensorView) -> int | None:
    """The K axis along which both operands must be contiguous, if their instruction cannot transpose them."""
    atoms, (a, b) = [fastest_atom(mma)], mma_of(mma).factors
    every = mma.fusion.gpu.mma_atoms(*atom_types(mma))
    if every[-1].in_tensor_memory and not _needs_fragments(mma) and None in map(loaded_view, (a, b)):
        atoms += [every[0], every[-1]]  # which of them it gets depends on whether a prologue is fused
    if all(atom.can_transpose for atom in atoms):
        return None
    return max(d for d, axis in enumerate(mma.logical) if axis.is_reduction and not axis.is_broadcast)


def fragment_copy(dtype: DataType, layout: OperandLayout) -> Copy:
    """How an mma.sync's operand gets from shared memory to registers."""
    return Copy.LdMatrix if dtype.bits == 16 or (dtype.bits <= 32 and layout.k_major) else Copy.Plain


def _scale_rows(operand: TensorView) -> int:
    mma = next(
        (tv for tv in operand.consumers if isinstance(tv.definition, MmaOp) and tv.definition.has_scales),
        None,
    )
    if mma is None:
        return 0
    scale = mma.operands[2 + mma.operands.index(operand)]
    rows = [axis.var for axis in scale.axes[:2]]  # M and N
    index = resolve(scale).index
    starts = {row: row // SCALE_BLOCK * SCALE_BLOCK for row in rows}
    if all(i.vars.isdisjoint(rows) for i in index):
        return 0
    return SCALE_BLOCK if all(algebra.substitute(i, starts) == i for i in index) else 1


def _group_along_k(tv: TensorView) -> int | None:
    """The terms that share an element, if a prologue's input depends on K through `k // group` alone."""
    k = tv.axes[-1].var
    match [i for i in resolve(tv).index if k in i.vars]:
        case [FloorDiv(a, group)] if a == k:
            return algebra.constant(group)
    return None


def group_of_scales(tv: TensorView) -> int | None:
    """The same, if the input is [row, k // group] with dense rows."""
    (source,), (*rows, column) = tv.operands, resolve(tv).index or (ZERO,)
    is_dense = source.memory is not None and isinstance(column, FloorDiv) and source.memory.strides[-1] == 1
    is_by_row = len(rows) == 1 and rows[0] in [axis.var for axis in tv.axes[-3:-1]]
    return _group_along_k(tv) if is_dense and is_by_row else None


class ScaledGroups(NamedTuple):
    values: TensorView
    scales: TensorView
    group: int


def _is_quantized(tv: TensorView) -> bool:
    """Whether it is integers that are cast to 16 bits, less any zero point. More work could overflow."""
    terms = tv.operands if function_of(tv) in ("add", "sub") else (tv,)
    casts = (x for x in terms if function_of(x) == "cast" and x.dtype.bits == 16 and x.extents == tv.extents)
    is_bounded = all(_is_in_range(x, tv.dtype) for x in terms)
    return is_bounded and any(x.operands[0].dtype.kind is Kind.Integer for x in casts)


def _is_in_range(tv: TensorView, dtype: DataType) -> bool:
    """Whether it is a small number, or has been rounded to this type already."""
    if (number := number_of(tv)) is not None:
        return abs(number) <= LARGEST_ZERO_POINT
    return tv.dtype is dtype and (function_of(tv) == "cast" or not isinstance(tv.definition, Pointwise))


def scaled_groups(operand: TensorView) -> ScaledGroups | None:
    """The parts of a prologue whose last step multiplies quantized values by a scale for each group."""
    if function_of(operand) == "mul" and all(x.dtype is operand.dtype for x in operand.operands):
        for values, scales in (operand.operands, operand.operands[::-1]):
            group = isinstance(scales.definition, Unstaged) and _group_along_k(scales)
            if group and _is_quantized(values) and values.extents == operand.extents:
                return ScaledGroups(values, scales, group)
    return None


def operand_layout(operand: TensorView, k_major: bool, mma: TensorView) -> OperandLayout:
    """Behind a prologue, the operand may have another type than the product."""
    matrix, may_use_tma = unfolded(operand), _has_tma(operand) and _has_tma(mma)
    box_rows = 0 if find_view(operand, Taps) is None else TAP_COLUMNS
    if matrix is None or not may_use_tma or im2col_obstacle(matrix):
        is_packed = any(isinstance(op := tv.definition, MmaOp) and op.is_packed for tv in operand.consumers)
        by_tma, is_unfolded = may_use_tma and matrix is None, matrix is not None
        layout = OperandLayout(k_major, by_tma, is_unfolded, box_rows=box_rows)
        return replace(layout, is_packed=is_packed, scale_rows=_scale_rows(operand))
    assert isinstance(matrix.definition, Unfold)
    return OperandLayout(k_major, True, True, math.gcd(matrix.definition.run * matrix.dtype.bytes, 128))
