"""The walk from the results' cotangents back to the inputs' gradients."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Collection, Sequence

from tilefuse.fusion import ops
from tilefuse.fusion.autodiff import primitives
from tilefuse.fusion.autodiff.composites import DETACHED, RULES
from tilefuse.fusion.autodiff.cotangents import Vjps, conjugate, fitted
from tilefuse.fusion.dtypes import Kind
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.operators import OPS
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ir.traverse import backward_slice, forward_slice
from tilefuse.fusion.ops import build
from tilefuse.fusion.ops.context import OpCall, Origin, Tape, running


def is_inexact(tv: TensorView) -> bool:
    return tv.dtype.kind in (Kind.Float, Kind.Complex)


def reached(result: TensorView, tape: Tape) -> set[TensorView]:
    """The tensors that PyTorch would give a gradient, even a zero, as through `floor` or an empty batch."""

    def operands(tv: TensorView) -> Sequence[TensorView]:
        origin = tape[tv][-1] if tv in tape else None
        if origin is not None and origin.name in DETACHED:
            return ()
        return [*filter(is_inexact, tv.operands if origin is None else origin.tensors)]

    return set(backward_slice(filter(is_inexact, [result]), sources=operands))


def _ruled(tv: TensorView, tape: Tape) -> Origin | None:
    return next((origin for origin in reversed(tape.get(tv, ())) if origin.name in RULES), None)


def _vjps(tv: TensorView, g: TensorView, tape: Tape) -> Vjps:
    if (origin := _ruled(tv, tape)) is None:
        return primitives.vjps(tv, g)
    call = inspect.signature(OPS[origin.name]).bind(*origin.args, **origin.kwargs)
    call.apply_defaults()
    return RULES[origin.name](g, tv, *call.args, **call.kwargs)


def gradients(
    fusion: Fusion,
    tape: Tape,
    seeds: Sequence[tuple[TensorView, TensorView]],
    wanted: Collection[TensorView],
    constant: Collection[TensorView] = (),
) -> dict[TensorView, TensorView]:
    """The gradients of the `wanted` inputs. `seeds` pairs results with their cotangents.

    None flows through the `constant` tensors, whose own is known to be zero.
    """
    forward = fusion.tensors
    active = {*wanted, *forward_slice(wanted)}.difference(constant)
    names = _op_names(forward, tape)
    pending: dict[TensorView, list[TensorView]] = {}
    for result, cotangent in seeds:
        with running(OpCall("the gradient of a result", fusion, result.location)):
            pending.setdefault(result, []).append(conjugate(cotangent))
    found = {}
    for tv in reversed(forward):
        terms = pending.pop(tv, [])
        location = terms[-1].location if terms and tv.definition is None else tv.location
        with running(OpCall(f"the gradient of {names[tv]}", fusion, location)):
            if tv.definition is None and tv in active:
                total = functools.reduce(ops.add, terms) if terms else build.constant(0, tv.dtype, tv.extents)
                found[tv] = build.convert(conjugate(total), tv.dtype)
            elif terms and tv in active and not build.is_empty(tv.extents):
                for x, vjp in _vjps(tv, functools.reduce(ops.add, terms), tape):
                    if isinstance(x, TensorView) and x in active and is_inexact(x):
                        pending.setdefault(x, []).append(fitted(vjp(), x))
    return found


def _op_names(tensors: Sequence[TensorView], tape: Tape) -> dict[TensorView, str]:
    """The op that made each tensor, for messages. An op's insides are defined just before its result."""
    names, name = {}, "an input"
    for tv in reversed(tensors):
        name = names[tv] = tape[tv][-1].name if tv in tape else name
    return names
