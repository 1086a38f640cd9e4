"""Describes a segment as a `Problem`."""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import Expr
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import MmaOp, Pointwise, Reduction, Unstaged, is_ranged, mma_of
from tilefuse.fusion.ir.scalars import CONVERSIONS, FLOAT_ONLY
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ir.traverse import backward_slice, is_load
from tilefuse.scheduler.analysis.online_reductions import online_form
from tilefuse.scheduler.matmul.operands import (
    SLOW_FUNCTION_OPS,
    UNCACHED_LOAD_OPS,
    contiguous_axis,
    fastest_atom,
    group_of_scales,
    operand_layout,
    scaled_groups,
)
from tilefuse.scheduler.matmul.problem import Epilogue, EpilogueReduction, Load, Mainloop, Operands, Problem
from tilefuse.scheduler.matmul.roles import SIDES, Roles, Side, has_prologue, staged
from tilefuse.scheduler.matmul.side_inputs import side_inputs
from tilefuse.scheduler.passes.flatten_epilogue import flatten_epilogue
from tilefuse.scheduler.passes.prologues import PACKINGS

LONGEST_ROW = 4096  # 8 blocks of 64x512


def problem_of(roles: Roles) -> Problem:
    applies_scales = roles.atom.is_simt or roles.atom.scales is not None
    is_scaled = mma_of(roles.mma).has_scales and not applies_scales
    is_fast = all(mma_of(tv).fast_accumulate for tv in roles.mmas)
    mainloop = Mainloop(roles.atom, roles.offsets is not None, is_scaled, is_fast, is_ranged(roles.mma))
    return Problem(roles.mma.fusion.gpu, _operands(roles), mainloop, _epilogue(roles))


def _operands(roles: Roles) -> Operands:
    a, b = factors = mma_of(roles.mma).factors
    prologue = next((side for side in SIDES if has_prologue(factors[side]) and not roles.atom.is_simt), None)
    copies, loads = (len(roles.matrices(0)), len(roles.matrices(1))), []
    for side in SIDES:
        if roles.atom.is_simt:
            loads += [Load(side, roles.simt[tv].layout, 8 * tv.dtype.bytes) for tv in roles.matrices(side)]
        elif side == prologue:
            loads += _prologue_loads(side, roles)
        else:
            loads += [Load(side, roles.operands[side], a.dtype.bits)] * copies[side]
    ops = 0 if prologue is None else _prologue_ops(prologue, roles)
    unstaged = (tv for tv in roles.mma.fusion.tensors if isinstance(tv.definition, Unstaged))
    scales = sum(group_of_scales(tv) is not None for tv in unstaged) * (prologue is not None)
    terms = 0 if prologue is None else _scaled_terms(factors[prologue], roles)
    return Operands((a.dtype, b.dtype), roles.operands, tuple(loads), copies, prologue, ops, scales, terms)


def _scaled_terms(operand: TensorView, roles: Roles) -> int:
    found, op = scaled_groups(operand), roles.mma.definition
    is_alone = type(op) is MmaOp and op.is_plain and len(roles.mmas) == 1 and not roles.outer_k
    return math.gcd(found.group, roles.k.extent.divisor) if found and is_alone else 0


def _epilogue(roles: Roles) -> Epilogue:
    volume, before = algebra.multiply(*roles.mma.extents), set(backward_slice(roles.mmas))
    after = (tv for tv in roles.mma.fusion.tensors if tv not in before)
    ops = (tv.definition for tv in after if algebra.multiply(*tv.extents) == volume)
    count = sum(isinstance(op, Pointwise) and op.function not in CONVERSIONS for op in ops)
    passes = _passes(roles) if roles.reductions else []
    matrices = [side for side in side_inputs(roles) if algebra.multiply(*side.tv.extents) == volume]
    return Epilogue(
        tuple(output.layout for output in roles.outputs),
        _pass_ops(passes, roles) if passes else count,
        matrix_bytes=sum(side.tv.dtype.bytes for side in matrices),
        tiled_bytes=sum(side.tv.dtype.bytes for side in matrices if side.merges is not None),
        reductions=_reductions(roles),
        resident=roles.resident,
        resident_length=0 if roles.resident is None else roles.sides[roles.resident].extent.hi,
        rereads=roles.resident is not None and _rereads_a_matrix(passes, roles),
    )


def _prologue_loads(side: Side, roles: Roles) -> list[Load]:
    k, loads = roles.mma.logical.index(roles.k), []
    for matrix in (matrix for operand in roles.matrices(side) for matrix in staged(operand)):
        packing = next(n for n in (1, *PACKINGS) if algebra.ceildiv(roles.k.extent, n) == matrix.extents[k])
        layout = operand_layout(matrix, contiguous_axis(matrix) == k, roles.mma)
        loads.append(Load(side, layout, matrix.dtype.bits, packing))
    return loads


def _prologue_ops(side: Side, roles: Roles) -> int:
    """The operations that a prologue takes for each element."""
    steps = backward_slice(roles.matrices(side), lambda tv: not isinstance(tv.definition, Pointwise))
    shape = roles.mma.operands[side].extents
    functions = [
        op.function for tv in steps if isinstance(op := tv.definition, Pointwise) and tv.extents == shape
    ]
    # A matrix is loaded and widened, and the result is narrowed.
    count = sum(SLOW_FUNCTION_OPS if f in FLOAT_ONLY else f not in CONVERSIONS for f in functions)
    beside = (tv.operands[0] for tv in steps if isinstance(tv.definition, Unstaged))
    along_k = sum(roles.k.extent in tv.extents for tv in beside)  # each thread loads these one by one
    return count + sum(len(staged(operand)) + 1 for operand in roles.matrices(side)) + 3 * along_k


def _reductions(roles: Roles) -> tuple[EpilogueReduction, ...]:
    """The distinct reductions that the kernel computes.

    An online reduction also needs each part's maximum or sum, which another reduction may provide.
    """
    found = {}
    for tv in roles.reductions:
        assert isinstance(tv.definition, Reduction)
        reduction = EpilogueReduction(roles.sides_of(tv), tv.dtype.bytes, roles.is_resident(tv))
        found[tv.definition.function, id(tv.operands[0]), reduction, reduction.is_resident * id(tv)] = (
            reduction
        )
        if not reduction.is_resident and (online := online_form(tv)):
            found["maximum" if online.kind == "exp" else "add", id(online.value), reduction, 0] = reduction
    return tuple(found.values())


def row_length(segment: Fusion) -> tuple[Expr, int] | None:
    """The size of the side that a kernel would hold whole, if it is at most the number beside it."""
    if not any(isinstance(tv.definition, Reduction) for tv in segment.tensors):
        return None
    roles = Roles(flatten_epilogue(segment), fastest_atom(segment.mmas[0]))
    if roles.resident is None:
        return roles.sides[1].extent, roles.short_row
    return roles.sides[roles.resident].extent, LONGEST_ROW


class _Pass(NamedTuple):
    """One walk over the accumulator, in an epilogue with reductions."""

    reduces: bool
    ops: list[TensorView]  # for each element


def _passes(roles: Roles) -> list[_Pass]:
    held = {*roles.held, *roles.mmas, *roles.reductions}

    def of(roots: list[TensorView]) -> _Pass:
        given = held.difference(roots)
        steps = (tv for tv in backward_slice(roots, lambda tv: is_load(tv) or tv in given) if tv not in given)
        ops = [tv for tv in steps if isinstance(tv.definition, Pointwise) and tv.extents == roles.mma.extents]
        return _Pass(any(root.reduction_axes for root in roots), ops)

    return [*(of([tv]) for tv in held if tv not in roles.mmas), of([output.tv for output in roles.outputs])]


def _pass_ops(passes: list[_Pass], roles: Roles) -> int:
    """The epilogue's operations for each element. Each pass computes again what is not held."""
    count, seen, columns = 0, set(), roles.mma.axes.index(roles.sides[1])
    for reduces, ops in passes:
        for tv in ops:
            op = tv.definition
            assert isinstance(op, Pointwise)
            count += SLOW_FUNCTION_OPS // 2 if op.function in FLOAT_ONLY else op.function not in CONVERSIONS
            loads = sum(is_load(x) and bool(x.axes) and x.extents[columns] != 1 for x in tv.operands)
            count += loads * (UNCACHED_LOAD_OPS if reduces or tv in seen else 1)
            seen.add(tv)
    return count


def _rereads_a_matrix(passes: list[_Pass], roles: Roles) -> bool:
    reads = Counter(x for each in passes for x in {x for tv in each.ops for x in tv.operands})
    return any(count > 1 and is_load(x) and x.extents == roles.mma.extents for x, count in reads.items())
