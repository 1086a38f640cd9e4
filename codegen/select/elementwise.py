"""Ordinary loads, arithmetic and stores: one element at a time, or one vector."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce

import numpy as np

from tilefuse.codegen import ptx
from tilefuse.codegen.analysis.context import Context
from tilefuse.codegen.analysis.placement import copy_kind, refuse, tile_axes
from tilefuse.codegen.kernel_ir import Allocate, Apply, Body, Buffer, Call, Literal, Load, Ref, Store, Value
from tilefuse.codegen.rewrite import predicated, substitute, unrolled, when
from tilefuse.codegen.select.values import ValueWriter, converted, locate, source, widened
from tilefuse.fusion.dtypes import DataType, Kind
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import TRUE, ZERO, Expr, Less, Var
from tilefuse.fusion.ir.nodes import (
    Copy,
    MmaOp,
    Patch,
    Pivot,
    Pointwise,
    Reduction,
    scatter_of,
    term_operands,
)
from tilefuse.fusion.ir.scalars import identity
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ir.traverse import beneath
from tilefuse.fusion.schedule.domain import IterDomain, Merge, Position
from tilefuse.fusion.schedule.parallel import MemoryType
from tilefuse.fusion.target.gpu import VECTOR_BYTES


def reduction_function(tv: TensorView) -> str:
    return tv.definition.function if isinstance(tv.definition, Reduction) else "add"


def tile_size(tv: TensorView) -> int:
    return math.prod(axis.extent.lo for axis in tile_axes(tv))


def tile_position(tv: TensorView, element: Expr) -> Position:
    """The position of the n-th element of an instruction's tile."""
    axes = tile_axes(tv)
    strides = algebra.row_major_strides(axis.extent for axis in axes)
    return {axis: element // stride % axis.extent for axis, stride in zip(axes, strides, strict=True)}


def destination(tv: TensorView, at: Position, context: Context) -> tuple[Buffer, Expr, Expr]:
    """The buffer and offset that a position is stored at, and whether this thread stores it."""
    if tv.memory is not None:
        offset = algebra.dot((at[axis] for axis in tv.axes), tv.memory.strides)
        shift, is_stored = context.shifts.get(tv, (ZERO, TRUE))
        conditions = [context.geometry.is_writer(tv), context.is_valid(tv, at), is_stored]
        return context.globals[tv], offset + shift, algebra.all_of(conditions)
    storage = context.on_chip[tv]
    stores: Expr = TRUE
    if tv.memory_type is MemoryType.Shared:
        # The whole box is written, with zeros past the tensor's edge. Only a split of the box can overhang.
        in_box = set(storage.window.box)
        for step in tv.transforms:
            if step.inputs[0] in in_box:
                in_box.update(step.outputs)
        stores = algebra.all_of([context.geometry.is_writer(tv), context.is_valid(tv, at, in_box)])
    return storage.buffer, storage.offset(at, writing=True), stores


def _feeds_tensor_cores(tv: TensorView, context: Context) -> bool:
    copies = filter(copy_kind, context.placement.readers[tv])
    return bool(context.placement.multipliers(tv)) or any(
        _feeds_tensor_cores(copy, context) for copy in copies
    )


def _is_summed(tv: TensorView, at: Position, valid: Expr) -> Expr:
    """The predicate that an operand's element lies within K.

    An MMA sums over the overhang too, so an operand must be zero past K. Other overhang is never read.
    """
    mmas = tv.consumers
    if tv.memory_type is not MemoryType.Local or not all(isinstance(mma.definition, MmaOp) for mma in mmas):
        return valid
    summed = (own for own, axis in zip(tv.axes, mmas[0].logical, strict=True) if axis.is_reduction)
    return algebra.all_of(algebra.within(at[axis], axis.extent) for axis in summed if not axis.is_broadcast)


def _element(tv: TensorView, at: Position, context: Context, known: Expr = TRUE) -> tuple[Body, Value]:
    """The statements that compute an element, and its value, given that `known` holds."""
    writer = ValueWriter(tv, at, context)
    parts = algebra.conjuncts(context.is_valid(tv, at))
    valid = algebra.all_of(part for part in parts if part not in algebra.conjuncts(known))
    value = writer.definition(valid)
    if (scatter := scatter_of(tv)) is not None and isinstance(op := scatter.definition, Patch) and op.adds:
        buffer, offset, _ = destination(tv, at, context)
        old = widened(predicated(valid, Load(buffer, offset), Literal(0, buffer.dtype)))
        value = Apply("add", (old, converted(value, old.dtype)), old.dtype)
    is_copy = copy_kind(tv) is not None and source(tv.operands[0], [at[axis] for axis in tv.axes]) is not None
    if not is_copy and _feeds_tensor_cores(tv, context):
        dtype = context.on_chip[tv].buffer.dtype
        if isinstance(value, Apply) and value.function == "cast" and value.args[0].dtype is DataType.Float:
            value = value.args[0] if value.dtype is dtype else value
        is_summed = _is_summed(tv, at, valid)
        in_pairs = writer.scaled_nibble(value, dtype, is_summed)
        if context.placement.is_prologue(tv):  # past K, it meets the zeros of an operand in shared memory
            in_pairs = in_pairs or writer.plain_nibble(value, dtype)
        value = in_pairs or predicated(is_summed, value, Literal(0, value.dtype))
    return tuple(writer.statements), value


def compute_element(tv: TensorView, at: Position, context: Context) -> Body:
    buffer, offset, stores = destination(tv, at, context)
    statements, value = _element(tv, at, context, stores)
    return when(stores, [*statements, Store(buffer, offset, converted(value, buffer.dtype))])


def accumulate(tv: TensorView, at: Position, context: Context) -> Body:
    """One step of a reduction. An MmaOp with no tensor-core tile is a multiply and a sum."""
    buffer, offset, _ = destination(tv, at, context)
    writer, function, dtype = ValueWriter(tv, at, context), reduction_function(tv), buffer.dtype
    values = [writer.operand(operand, context.is_valid(tv, at)) for operand in term_operands(tv)]
    if isinstance(tv.definition, MmaOp) and tv.definition.is_packed:
        raise refuse(tv, "only tensor cores multiply packed 4-bit integers. Cast the operands to Int8.")
    total, counts = Load(buffer, offset), context.is_valid(tv, at, tv.reducing)
    if isinstance(tv.definition, MmaOp):
        factors = tuple(
            converted(writer.scaled_nibble(value, operand.dtype) or converted(value, operand.dtype), dtype)
            for value, operand in zip(values, term_operands(tv), strict=True)
        )
        step = Apply(function, (total, reduce(lambda a, b: Apply("mul", (a, b), dtype), factors)), dtype)
        if dtype.kind is Kind.Complex:  # four operations, which the compiler would leave at six
            step = Apply("multiply_add", (*factors, total), dtype)
        if all(_is_zero_past_k(tv, operand) for operand in term_operands(tv)):
            counts = context.is_valid(tv, at, set(tv.reducing) - _whole_axes(tv))
    elif isinstance(tv.definition, Pivot):
        term = Apply("minimum", (converted(values[0], dtype), Literal(_largest(dtype), dtype)), dtype)
        is_far = Apply(
            "gt", (Apply("sub", (term, total), dtype), Literal(tv.definition.slack, dtype)), DataType.Bool
        )
        step = Apply("where", (is_far, term, total), dtype)
    else:
        step = Apply(function, (total, converted(values[0], dtype)), dtype)
    return (*writer.statements, Store(buffer, offset, predicated(counts, step, total)))


def _whole_axes(tv: TensorView) -> set[IterDomain]:
    """The axes whose overhang lies outside the tensor, and not in a neighbouring tile."""
    whole = set(tv.logical)
    for step in tv.transforms:
        if isinstance(step, Merge) and step.group == 1 and whole.issuperset(step.inputs):
            whole.add(step.whole)
    return whole


def _is_zero_past_k(mma: TensorView, operand: TensorView) -> bool:
    """Whether the operand is read from a shared copy of an input, which has zeros beyond its edges."""
    pairs = zip(mma.logical, operand.axes or mma.logical, strict=True)
    if not operand.axes or any(axis.is_reduction and own.extent != axis.extent for axis, own in pairs):
        return False
    if isinstance(operand.definition, Pointwise) and operand.definition.function == "conj":
        operand = operand.operands[0]
    operand = beneath(operand, lambda tv: copy_kind(tv) is not None and tv.memory_type is MemoryType.Local)
    if copy_kind(operand) is None or operand.memory_type is not MemoryType.Shared:
        return False
    operand = beneath(operand, lambda tv: copy_kind(tv.operands[0]) is not None)
    found = source(operand.operands[0], [axis.index for axis in operand.axes])
    return found is not None and found.tv.memory is not None


def _largest(dtype: DataType) -> float:
    return float(np.finfo(dtype.numpy).max)


def initialize(tv: TensorView, context: Context) -> Body:
    buffer = context.on_chip[tv].buffer
    is_pivot = isinstance(tv.definition, Pivot)
    start = -_largest(buffer.dtype) if is_pivot else identity(reduction_function(tv), buffer.dtype)
    return unrolled("i", buffer.size, lambda i: [Store(buffer, i, Literal(start, buffer.dtype))])


def gather_tile(tv: TensorView, dtype: DataType, context: Context, known: Expr = TRUE) -> tuple[Body, Buffer]:
    """Compute an instruction's tile into consecutive registers."""
    count = tile_size(tv)
    element = Var("e", count)
    statements, value = _element(tv, context.position(tv, tile_position(tv, element)), context, known)
    value = converted(value, dtype)
    packed = Buffer(f"{tv.name}_bits", dtype, MemoryType.Local, count)

    def fill(buffer: Buffer, with_value: Value) -> Body:
        body = (*statements, Store(buffer, element, with_value))
        return (Allocate(buffer), *unrolled("e", count, lambda e: substitute(body, {element: e})))

    rounds_here = (
        isinstance(value, Apply) and value.function == "cast" and value.args[0].dtype is DataType.Float
    )
    if dtype in ptx.Narrow.TYPES and count % 2 == 0 and rounds_here and isinstance(value, Apply):
        wide = Buffer(f"{tv.name}_values", DataType.Float, MemoryType.Local, count)
        narrow = Call(ptx.Narrow(dtype, count), (Ref(packed), Ref(wide)))
        return (*fill(wide, value.args[0]), Allocate(packed), narrow), packed
    return fill(packed, value), packed


def _for_all(condition: Expr, lane: Var, width: int) -> Expr:
    """Whether a condition holds for a whole vector."""
    parts = []
    for part in algebra.conjuncts(condition):
        affine = algebra.linear(part.a - part.b, [lane]) if isinstance(part, Less) else None
        slope = None if affine is None else algebra.constant(affine[1][lane])
        points = range(width) if slope is None else [width - 1 if slope > 0 else 0]
        parts += [algebra.substitute(part, {lane: algebra.expr(i)}) for i in points]
    return algebra.all_of(parts)


def _vector_start(buffer: Buffer, offset: Expr, lane: Var, width: int) -> Ref | None:
    """The first element, if the others follow it and it is aligned."""
    start, size = algebra.substitute(offset, {lane: ZERO}), width * buffer.dtype.bytes
    is_aligned = start.divisor % width == 0 and buffer.alignment % size == 0
    return Ref(buffer, start) if offset - start == lane and is_aligned else None


def _unfit(tv: TensorView, buffer: Buffer, offset: Expr, width: int) -> Exception:
    return refuse(
        tv,
        f"a vector of {width} elements must be contiguous and aligned to {width * buffer.dtype.bytes} bytes, "
        f"but it is at {buffer.name}[{offset}], whose base is aligned to {buffer.alignment}. "
        "Use a narrower vector.",
    )


def compute_vector(tv: TensorView, context: Context) -> Body:
    """Move a Vectorize tile in accesses of up to 16 bytes."""
    count = tile_size(tv)
    dtype = destination(tv, context.position(tv), context)[0].dtype
    width = math.gcd(count, VECTOR_BYTES // dtype.bytes)
    piece, lane = Var("piece", count // width), Var("e", width)
    element = (piece if count > width else ZERO) * width + (lane if width > 1 else ZERO)
    at = context.position(tv, tile_position(tv, element))

    def each_piece(body: Body) -> Body:
        return unrolled("piece", count // width, lambda p: substitute(body, {piece: p}))

    def each_lane(body: Body) -> Body:
        return unrolled("e", width, lambda e: substitute(body, {lane: e}))

    step = accumulate if tv.reduction_axes else compute_element
    if (width == 1 and copy_kind(tv) is not Copy.Async) or tv.reduction_axes:
        return each_piece(each_lane(step(tv, at, context)))
    buffer, offset, stores = destination(tv, at, context)
    to = _vector_start(buffer, offset + (lane if width == 1 else 0), lane, width)
    if to is None:
        raise _unfit(tv, buffer, offset, width)
    if copied := _copy_vector(tv, at, to, lane, each_lane, context):
        return each_piece(copied)
    if tv.memory_type is MemoryType.Local and not (dtype.bytes < 4 and _feeds_tensor_cores(tv, context)):
        return each_piece(each_lane(step(tv, at, context)))

    tile_vars = {piece, lane}
    common = algebra.all_of(part for part in algebra.conjuncts(stores) if tile_vars.isdisjoint(part.vars))
    statements, packed = gather_tile(tv, dtype, context, common)
    vector = Call(ptx.CopyVector(width * dtype.bytes), (to, Ref(packed, element - lane)))
    ragged = (
        each_lane(when(stores, [Store(buffer, offset, Load(packed, element))])) if lane in stores.vars else ()
    )
    return when(common, [*statements, *each_piece(when(_for_all(stores, lane, width), [vector], ragged))])


def _copy_vector(
    tv: TensorView, at: Position, to: Ref, lane: Var, each_lane: Callable[[Body], Body], context: Context
) -> Body | None:
    """A vector that goes from memory to its destination unchanged, if this is one."""
    how, width = copy_kind(tv), lane.hi + 1
    size = width * to.buffer.dtype.bytes
    writer = ValueWriter(tv, at, context)
    look_through = writer.held if how is Copy.Async else source
    found = look_through(tv.operands[0], [at[axis] for axis in tv.axes]) if how else None
    if how is Copy.Async and (
        not found or not found.tv.memory or tv.memory_type is not MemoryType.Shared or size < 4
    ):
        raise refuse(
            tv,
            "cp.async copies vectors of 4, 8 or 16 bytes from an input to shared memory. "
            "Vectorize such a copy, or use Copy.Plain.",
        )
    if found is None or found.tv.memory_type is MemoryType.Local:
        return None
    buffer, offset, in_box = locate(found, tv, at, context)
    start = _vector_start(buffer, offset + (lane if width == 1 else 0), lane, width)
    if start is None and (how is Copy.Async or tv.memory_type is MemoryType.Local):
        raise _unfit(tv, buffer, offset, width)
    if start is None or buffer.dtype is not to.buffer.dtype:
        return None
    stores = destination(tv, at, context)[2]
    in_tensor = context.is_valid(tv, at) if buffer.memory is MemoryType.Global else TRUE
    reads = algebra.all_of([in_tensor, found.valid, in_box])
    both = algebra.all_of([stores, reads])
    move = (
        Call(ptx.CpAsync(size), (to, start, TRUE))
        if how is Copy.Async
        else Call(ptx.CopyVector(size), (to, start))
    )
    rows = substitute(tuple(writer.statements), {lane: ZERO})
    if lane in both.vars:
        return rows + when(_for_all(both, lane, width), [move], each_lane(compute_element(tv, at, context)))
    if how is Copy.Async:
        return rows + when(stores, [Call(move.instruction, (to, start, reads))])
    is_padded = found.valid != TRUE and buffer.memory is MemoryType.Global
    if is_padded and tv.memory_type is MemoryType.Local and size >= 4:
        return when(stores, [Call(ptx.LoadOrZero(size), (to, start, reads))])
    zeros = each_lane((Store(to.buffer, to.index + lane, Literal(0, buffer.dtype)),))
    needed = algebra.all_of(
        part for part in algebra.conjuncts(reads) if part not in algebra.conjuncts(stores)
    )
    return when(stores, when(needed, [move], zeros))
