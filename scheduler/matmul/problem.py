"""What a segment asks of a matmul kernel, as the numbers that candidates are listed and scored by."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import Expr
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import Pointwise, Reduction, Unstaged, mma_of
from tilefuse.fusion.ir.scalars import CONVERSIONS, FLOAT_ONLY
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ir.traverse import backward_slice, is_load
from tilefuse.scheduler.analysis.online_reductions import online_form
from tilefuse.scheduler.matmul.config import Fold, Load, Problem
from tilefuse.scheduler.matmul.operands import contiguous_axis, operand_layout
from tilefuse.scheduler.matmul.roles import SIDES, Roles, Side, has_prologue, staged
from tilefuse.scheduler.matmul.side_inputs import side_inputs
from tilefuse.scheduler.passes.flatten_epilogue import flatten_epilogue
from tilefuse.scheduler.passes.prologues import PACKINGS

SLOW_FUNCTION_OPS = 8  # such as exp, against one for an addition
LONGEST_ROW = 4096  # 8 blocks of 64x512
UNCACHED_LOAD_OPS = 5  # of an element that its reader loads and widens alone


def problem_of(roles: Roles) -> Problem:
    mma = roles.mma
    a, b = mma_of(mma).factors
    volume, before = algebra.multiply(*mma.extents), set(backward_slice(roles.mmas))
    ops = (
        tv.definition
        for tv in mma.fusion.tensors
        if tv not in before and algebra.multiply(*tv.extents) == volume
    )
    count = sum(isinstance(op, Pointwise) and op.function not in CONVERSIONS for op in ops)
    passes = _passes(roles) if roles.reductions else []
    count = _pass_ops(passes, roles) if passes else count
    matrices = [side for side in side_inputs(roles) if algebra.multiply(*side.tv.extents) == volume]
    read = sum(side.tv.dtype.bytes for side in matrices)
    tiled = sum(side.tv.dtype.bytes for side in matrices if side.merges is not None)
    layouts = tuple(output.layout for output in roles.outputs)
    copies = len(roles.matrices(0)), len(roles.matrices(1))
    dtypes = a.dtype, b.dtype
    problem = Problem(mma.fusion.gpu, dtypes, mma.dtype, roles.operands, layouts, count, read, tiled, copies)
    for side in SIDES:
        if has_prologue(mma.operands[side]):
            problem = _with_prologue(problem, side, roles)
    length = 0 if roles.whole is None else roles.sides[roles.whole].extent.hi
    return replace(
        problem,
        is_scaled=mma_of(mma).has_scales,
        is_fast=all(mma_of(tv).fast_accumulate for tv in roles.mmas),
        is_grouped=roles.offsets is not None,
        reductions=_folds(roles),
        whole=roles.whole,
        length=length,
        rereads=roles.whole is not None and _rereads_a_matrix(passes, roles),
    )


def _with_prologue(problem: Problem, side: Side, roles: Roles) -> Problem:
    k, loads = roles.mma.logical.index(roles.k), []
    for matrix in (matrix for operand in roles.matrices(side) for matrix in staged(operand)):
        packing = next(n for n in (1, *PACKINGS) if algebra.ceildiv(roles.k.extent, n) == matrix.extents[k])
        layout = operand_layout(matrix, contiguous_axis(matrix) == k, roles.mma)
        loads.append(Load(side, layout, matrix.dtype.bits, packing))
    steps = backward_slice(roles.matrices(side), lambda tv: not isinstance(tv.definition, Pointwise))
    shape = roles.mma.operands[side].extents
    functions = [
        op.function for tv in steps if isinstance(op := tv.definition, Pointwise) and tv.extents == shape
    ]
    # A matrix is loaded and widened, and the result is narrowed.
    count = sum(SLOW_FUNCTION_OPS if f in FLOAT_ONLY else f not in CONVERSIONS for f in functions)
    beside = (tv.operands[0] for tv in steps if isinstance(tv.definition, Unstaged))
    along_k = sum(roles.k.extent in tv.extents for tv in beside)  # each thread loads these one by one
    ops = count + len(loads) + len(roles.matrices(side)) + 3 * along_k
    return replace(problem, prologue=side, prologue_ops=ops, prologue_loads=tuple(loads))


def _folds(roles: Roles) -> tuple[Fold, ...]:
    """An online reduction also needs each part's maximum or sum, which another reduction may provide."""
    found = {}
    for tv in roles.reductions:
        assert isinstance(tv.definition, Reduction)
        fold = Fold(roles.sides_of(tv), tv.dtype.bytes, roles.is_whole(tv))
        found[tv.definition.function, id(tv.operands[0]), fold, fold.is_whole * id(tv)] = fold
        if not fold.is_whole and (online := online_form(tv)):
            found["maximum" if online.kind == "exp" else "add", id(online.value), fold, 0] = fold
    return tuple(found.values())


def row_length(segment: Fusion) -> tuple[Expr, int] | None:
    """The size of the side that a kernel would hold whole, if it is at most the number beside it."""
    if not any(isinstance(tv.definition, Reduction) for tv in segment.tensors):
        return None
    roles = Roles(flatten_epilogue(segment))
    if roles.whole is None:
        return roles.sides[1].extent, roles.short_row
    return roles.sides[roles.whole].extent, LONGEST_ROW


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
    """For each element. What is not held, each pass computes."""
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
