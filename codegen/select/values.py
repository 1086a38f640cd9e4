"""Computes one element of a tensor, and with it the elements of every tensor that has no loops of its own."""

from __future__ import annotations

import re
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from tilefuse.codegen import ptx
from tilefuse.codegen.analysis.context import Context
from tilefuse.codegen.analysis.storage import box_position
from tilefuse.codegen.kernel_ir import (
    Apply,
    Body,
    Buffer,
    Call,
    FromIndex,
    Let,
    Literal,
    Load,
    Predicated,
    Stmt,
    Temp,
    Value,
)
from tilefuse.codegen.rewrite import predicated, when
from tilefuse.fusion.dtypes import DataType, Kind
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import FALSE, TRUE, UNBOUNDED, And, Expr, Less, Or, Var
from tilefuse.fusion.ir.encodings import MICROSCALING_BLOCKS
from tilefuse.fusion.ir.nodes import (
    Assertion,
    Constant,
    CopyOp,
    Element,
    Gather,
    Iota,
    Number,
    Pointwise,
    Scatter,
    SoFar,
    View,
    broadcast_index,
    function_of,
    number_of,
    operand_index,
)
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ir.traverse import backward_slice, is_view, resolve
from tilefuse.fusion.schedule.domain import Position
from tilefuse.fusion.schedule.parallel import Loop, MemoryType, Tile

# Asks for operands by yielding them, so that a long chain of ops needs no deep recursion.
Recipe: TypeAlias = "Generator[tuple[TensorView, Element, Expr], Value, Value]"


def converted(value: Value, dtype: DataType) -> Value:
    """The value in another type. Narrow floats convert by way of float32."""
    if value.dtype is dtype:
        return value
    if isinstance(value, Literal) and value.value == 0 and str(value.value)[0] != "-":
        return Literal(0, dtype)
    if isinstance(value, Apply) and value.function.startswith("scaled_nibble") and value.dtype.bits == 16:
        return converted(Apply(f"{value.function}_as_f32", value.args, DataType.Float), dtype)
    for narrow in (value.dtype, dtype):
        if narrow is not narrow.compute and DataType.Float not in (value.dtype, dtype):
            value = Apply("cast", (value,), DataType.Float)
    return Apply("cast", (value,), dtype)


def widened(value: Value) -> Value:
    return converted(value, value.dtype.compute)


def literal(number: Number, dtype: DataType) -> Value:
    return converted(Literal(number, dtype.compute), dtype)


def provided(condition: Value, name: str, body: Body) -> Body:
    """A branch on data."""
    holds = Var(name, 2)
    return Let(holds, converted(condition, DataType.Int32)), *when(algebra.less(0, holds), body)


@dataclass(frozen=True)
class HeldElement:
    """An element that is simply read from somewhere, or is zero where `valid` is false."""

    tv: TensorView
    index: Element
    valid: Expr


def is_held_or_filled(tv: TensorView) -> bool:
    """Whether a chain of views ends here: at an inlined tensor, or at padding that is not zero."""
    op = tv.definition
    return tv.window is not None or (isinstance(op, View) and op.valid is not None and op.fill != 0)


def source(tv: TensorView, index: Sequence[Expr]) -> HeldElement | None:
    """Look through unscheduled views and copies for the input or inlined tensor that holds an element."""
    found = resolve(tv, index, is_held_or_filled)
    is_held = found.base.window is not None or found.base.memory is not None
    return HeldElement(found.base, found.index, found.valid) if is_held else None


def locate(
    found: HeldElement, reader: TensorView, at: Position, context: Context
) -> tuple[Buffer, Expr, Expr]:
    """The buffer and offset of an element, and whether that offset lies in an inlined tensor's box."""
    tv = found.tv
    if tv.memory is not None:
        return context.globals[tv], algebra.dot(found.index, tv.memory.strides), TRUE
    storage = context.on_chip[tv]
    inside = box_position(tv, found.index, reader, at)
    in_box = algebra.all_of(algebra.within(inside[axis], axis.extent) for axis in storage.window.box)
    return storage.buffer, storage.read_offset(inside, reader), in_box


class ValueWriter:
    """Writes the statements for one position of `target`.

    A value has its tensor's compute type, or the tensor's own dtype if it is exact in that. Where `predicate`
    is false nothing is read from global memory, and the value means nothing.
    """

    def __init__(self, target: TensorView, at: Position, context: Context, uses_caches: bool = True) -> None:
        """Without `uses_caches`, it computes inlined tensors anew, from global memory."""
        self.target, self.at, self.context, self._uses_caches = target, at, context, uses_caches
        self.statements: list[Stmt] = []
        self._known: dict[tuple[int, Element, Expr], Value] = {}
        self._bound: dict[Value, Value] = {}

    def definition(self, predicate: Expr) -> Value:
        """The target's own element."""
        return self._run(
            self._define(self.target, tuple(self.at[axis] for axis in self.target.logical), predicate)
        )

    def operand(self, tv: TensorView, predicate: Expr) -> Value:
        """The element of an operand of a reduction."""
        index = broadcast_index(tv, [self.at[axis] for axis in self.target.logical])
        return self.element(tv, index, predicate)

    def element(self, tv: TensorView, index: Element, predicate: Expr) -> Value:
        return self._run(self._read(tv, index, predicate))

    def held(self, tv: TensorView, index: Sequence[Expr]) -> HeldElement | None:
        """Like `source`, but it also follows gathers, and adds the statements that look their rows up."""
        found = resolve(tv, index, is_held_or_filled)
        op = found.base.definition
        if not isinstance(op, Gather) or found.base.window is not None:
            return source(tv, index)
        element, exists = self.gathered(found.base, found.index, found.valid)
        inner = self.held(op.operands[0], element)
        return inner and replace(inner, valid=algebra.all_of([found.valid, exists, inner.valid]))

    def gathered(self, tv: TensorView, index: Element, predicate: Expr) -> tuple[Element, Expr]:
        """The element of its source that a gather reads, and whether there is one."""
        op = tv.definition
        assert isinstance(op, Gather)
        wanted = self.element(op.operands[1], broadcast_index(op.operands[1], index), predicate)
        return self._row(tv, op, index, wanted)

    def scaled_nibble(self, value: Value, dtype: DataType, valid: Expr = TRUE) -> Value | None:
        """The value rounded to a 16-bit float, if it is a 4-bit number times such a float.

        That product is exact in float32, so 16-bit arithmetic gives the same bits, for a whole byte at once.
        It is zero where it is not `valid`.
        """
        match self._bound.get(value) if isinstance(value, Temp) and dtype.bits == 16 else None:
            case Apply("mul", (Apply("nibble_to_f32", parts), Apply("cast", (scale,)))) | Apply(
                "mul", (Apply("cast", (scale,)), Apply("nibble_to_f32", parts))
            ) if scale.dtype is dtype and dtype.kind is Kind.Float and _picks_a_nibble(parts[1]):
                return Apply(
                    f"scaled_nibble_{dtype.short}",
                    (*parts, predicated(valid, scale, Literal(0, dtype))),
                    dtype,
                )
            case Apply("mul", (Apply("e2m1_to_f32", parts), Apply("cast", (scale,)))) if (
                dtype is DataType.BFloat16
                and scale.dtype in MICROSCALING_BLOCKS
                and _picks_a_nibble(parts[1])
            ):
                scale = predicated(valid, converted(scale, dtype), Literal(0, dtype))
                return Apply("scaled_nibble_e2m1_bf16", (*parts, scale), dtype)
        return None

    def plain_nibble(self, value: Value, dtype: DataType) -> Value | None:
        """The same for a 4-bit integer without a scale. It is finite even where it is not valid."""
        match self._bound.get(value, value) if dtype.bits == 16 and dtype.kind is Kind.Float else None:
            case Apply("nibble_to_f32", (word, lift)) if _picks_a_nibble(lift):
                return Apply(f"nibble_{dtype.short}", (word, lift), dtype)
        return None

    def _run(self, recipe: Recipe) -> Value:
        stack: list[tuple[Recipe, tuple[int, Element, Expr] | None]] = [(recipe, None)]
        answer: Value | None = None
        while stack:
            recipe, key = stack[-1]
            try:
                tv, index, predicate = next(recipe) if answer is None else recipe.send(answer)
            except StopIteration as done:
                answer = done.value
                if stack.pop() and key is not None:
                    self._known[key] = done.value
            else:
                answer = self._known.get((id(tv), index, predicate))
                if answer is None:
                    stack.append((self._read(tv, index, predicate), (id(tv), index, predicate)))
        assert answer is not None
        return answer

    def _bind(self, tv: TensorView, value: Value, suffix: str = "") -> Temp:
        is_unnamed = isinstance(value, Apply) and re.fullmatch(r"t\d+", tv.name)
        temp = Temp(tv.name + (f"_{value.function}" if is_unnamed else suffix), value.dtype)  # type: ignore[union-attr]
        self.statements.append(Let(temp, value, origin=(tv,)))
        self._bound[temp] = value
        return temp

    def _read(self, tv: TensorView, index: Element, predicate: Expr) -> Recipe:
        if tv in self.context.scalars:
            return self.context.scalars[tv]
        if tv in self.context.settled:
            return Literal(self.context.settled[tv], tv.dtype.compute)
        if predicate == FALSE:
            return Literal(0, tv.dtype.compute)
        if tv.memory is None and (tv.window is None or not (self._uses_caches or tv.reduction_axes)):
            return (yield from self._define(tv, index, predicate))
        buffer, offset, in_box = locate(HeldElement(tv, index, TRUE), self.target, self.at, self.context)
        is_global = buffer.memory is MemoryType.Global
        value = predicated(predicate if is_global else in_box, Load(buffer, offset), Literal(0, buffer.dtype))
        return self._bind(tv, value, "_value") if is_global or isinstance(value, Predicated) else value

    def _define(self, tv: TensorView, index: Element, predicate: Expr) -> Recipe:
        compute = tv.dtype.compute
        match tv.definition:
            case Constant(number):
                return Literal(number, compute)
            case Iota(position) if tv in self.context.masks:
                return FromIndex(self._against_limits(position(index)[0]), compute)
            case Iota(position):
                return FromIndex(position(index)[0], compute)
            case CopyOp(_, (operand,)):
                return (yield operand, index, predicate)
            case Scatter((operand, *_)):
                return (yield operand, broadcast_index(operand, index), predicate)
            case SoFar((total,)) as op:
                return (yield total, operand_index(op, 0, index) or (), predicate)
            case Pointwise("where", (mask, *choices)) if mask in self.context.settled:
                chosen = choices[not self.context.settled[mask]]
                return (yield chosen, broadcast_index(chosen, index), predicate)
            case View((operand,)) as view:
                valid = view.valid_at(index)
                inner = yield operand, view.index(index), algebra.all_of([predicate, valid])
                if valid == TRUE or (view.fill == 0 and _is_load(operand)):
                    return inner
                return self._bind(tv, predicated(valid, widened(inner), Literal(view.fill, compute)))
            case Gather():
                return (yield from self._gather(tv, tv.definition, index, predicate))
            case Pointwise("cast" | "convert", (operand,)) if _is_exact_in(operand, tv.dtype):
                if (parts := _nibble_of(operand)) is None:
                    return converted((yield operand, broadcast_index(operand, index), predicate), compute)
                return (yield from self._nibble("nibble_to_f32", parts, index, predicate))
            case Pointwise("from_e2m1", (code,)):
                if (parts := _nibble_of(code)) is None:
                    byte = yield code, broadcast_index(code, index), predicate
                    return Apply("e2m1_to_f32", (byte, Literal(4, code.dtype)), compute)
                return (yield from self._nibble("e2m1_to_f32", parts, index, predicate))
            case Pointwise(function, operands):
                args = []
                for operand in operands:
                    guard = TRUE if predicate != FALSE and _is_one_number(operand) else predicate
                    args.append((yield operand, broadcast_index(operand, index), guard))
                if isinstance(function, Assertion):
                    self.statements += when(predicate, [Call(ptx.Assert(function), (args[1],), origin=(tv,))])
                    return args[0]
                if function == "cast":
                    return converted(args[0], tv.dtype)
                if function == "bitcast":
                    return Apply(function, (converted(args[0], operands[0].dtype),), tv.dtype)
                if function == "convert":
                    return args[0] if args[0].dtype is tv.dtype else converted(args[0], compute)
                args = [widened(arg) for arg in args]
                if compute.kind is Kind.Float and _may_cancel_a_product(function, operands):
                    right = args[1] if function == "sub" else Apply("neg", (args[1],), compute)
                    return self._bind(tv, Apply("unfused_sub", (args[0], right), compute))
                return self._bind(tv, Apply(function, tuple(args), compute))
        raise AssertionError(f"{tv.name} has no elementwise definition")

    def _nibble(self, function: str, parts: Sequence[TensorView], index: Element, predicate: Expr) -> Recipe:
        """Unpacks four bits of a word and widens them, in one function."""
        word = yield parts[0], broadcast_index(parts[0], index), predicate
        lift = yield parts[1], broadcast_index(parts[1], index), predicate
        return Apply(function, (word, lift), DataType.Float)

    def _against_limits(self, mask: Expr) -> Expr:
        """The mask, with a name for the part of each comparison that is the same for all registers.

        Each register then compares a constant with it, in one instruction.
        """
        if isinstance(mask, And | Or):
            return algebra.rebuild(mask, *[self._against_limits(part) for part in mask.args])
        target = self.target
        unrolled = [
            axis.var for axis in target.loop if target.parallel_type(axis) in (Loop.Unroll, Tile.Vectorize)
        ]
        affine = algebra.linear(mask.b - mask.a, unrolled) if isinstance(mask, Less) else None
        if affine is None or not affine[0].args:
            return mask
        limit = Var("limit", lo=-UNBOUNDED)
        self.statements.append(Let(limit, affine[0]))
        return algebra.less(affine[0] - (mask.args[1] - mask.args[0]), limit)

    def _gather(self, tv: TensorView, op: Gather, index: Element, predicate: Expr) -> Recipe:
        table, indices = op.operands
        where, valid = self._row(tv, op, index, (yield indices, broadcast_index(indices, index), predicate))
        inner = yield table, where, algebra.all_of([predicate, valid])
        return inner if _is_load(table) else self._bind(tv, predicated(valid, inner, Literal(0, inner.dtype)))

    def _row(self, tv: TensorView, op: Gather, index: Element, wanted: Value) -> tuple[Element, Expr]:
        table, size = op.operands[0], op.operands[0].extents[op.dim]
        row = self.position(f"{tv.name}_index", wanted, size)
        return broadcast_index(table, [*index[: op.dim], row, *index[op.dim + 1 :]]), algebra.at_most(0, row)

    def position(self, name: str, wanted: Value, size: Expr) -> Var:
        """An integer as a position on an axis of this size, or -1 if it is none."""
        assert wanted.dtype.kind is Kind.Integer
        wanted = converted(wanted, DataType.Int)
        # The range is tested in 64 bits, before the index is narrowed to the kernel's width.
        fits = Apply("lt", (wanted, FromIndex(size, DataType.Int)), DataType.Bool)
        lowest = Literal(-1, DataType.Int)
        row = Var(name, size, lo=-1)
        safe = Apply("where", (fits, Apply("maximum", (wanted, lowest), DataType.Int), lowest), DataType.Int)
        self.statements.append(Let(row, safe))
        return row


def _is_exact_in(source: TensorView, target: DataType) -> bool:
    """Whether bytes, or nibbles of a word, become floats that need no rounding."""
    is_small = source.dtype in (DataType.Int8, DataType.UInt8) or _nibble_of(source) is not None
    return is_small and target.compute is DataType.Float and target.bits >= 16


def _may_cancel_a_product(function: str, terms: Sequence[TensorView]) -> bool:
    """Whether a product may cancel itself, as in `x * s - amax(x * s)`.

    A fused multiply-add would leave the rounding error of the product.
    """
    if function not in ("add", "sub") or any(isinstance(tv.definition, Constant) for tv in terms):
        return False
    passed = backward_slice(terms, lambda tv: not _passes_through(tv))
    sources = [op for tv in passed if isinstance(op := tv.definition, Pointwise)]
    subtracts = function == "sub" or any(map(_negates, sources))
    return subtracts and any(op.function == "mul" for op in sources)


def _negates(op: Pointwise) -> bool:
    numbers = (tv.definition.value for tv in op.operands if isinstance(tv.definition, Constant))
    return op.function == "neg" or (op.function == "mul" and -1 in numbers)


def _passes_through(tv: TensorView) -> bool:
    match tv.definition:
        case Pointwise(function):
            return function in ("cast", "convert", "neg", "abs", "where") or isinstance(function, Assertion)
    return is_view(tv)


def _picks_a_nibble(lift: Value) -> bool:
    match lift:
        case FromIndex(number, dtype):
            return number.lo >= 0 and number.hi < dtype.bits and number.divisor % 4 == 0
    return False


def _nibble_of(tv: TensorView) -> tuple[TensorView, ...] | None:
    """The word and the lift, if the tensor is `word << lift >> 4` for a byte, or `>> 28` for an int32."""
    match tv.definition:
        case Pointwise("shift_right", (lifted, count)) if tv.window is None and lifted.window is None:
            is_word = tv.dtype in (DataType.Int8, DataType.UInt8, DataType.Int32)
            if is_word and number_of(count) == tv.dtype.bits - 4 and function_of(lifted) == "shift_left":
                return lifted.operands if all(x.dtype is tv.dtype for x in lifted.operands) else None
    return None


def _is_one_number(tv: TensorView) -> bool:
    """Whether it repeats an input of one element. Unguarded, its load is shared by all elements."""
    found = source(tv, [axis.index for axis in tv.axes])
    return found is not None and found.valid == TRUE and all(extent == 1 for extent in found.tv.extents)


def _is_load(tv: TensorView) -> bool:
    """Whether the tensor's value is a load from an input, and so zero wherever its predicate is false."""
    found = source(tv, [axis.index for axis in tv.axes])
    return found is not None and found.tv.memory is not None
