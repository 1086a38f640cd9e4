"""Finds the values that must be rounded together with their maximum or minimum.

Programs rely on `x - amax(x)` never being positive. That holds if both are rounded to 16 bits, or neither.
A `logsumexp` counts as a maximum: it is one, to within rounding, wherever one element stands out.
"""

from __future__ import annotations

from collections.abc import Iterable

from tilefuse.fusion.ir.nodes import Pointwise, Reduction, View
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ir.traverse import beneath, is_view

_EXTREMES = ("maximum", "minimum")


def is_extreme(tv: TensorView) -> bool:
    return isinstance(tv.definition, Reduction) and tv.definition.function in _EXTREMES


def is_narrow(tv: TensorView) -> bool:
    return tv.dtype is not tv.dtype.compute


def _applies(tv: TensorView, function: str) -> bool:
    op = beneath(tv, is_view).definition
    return isinstance(op, Pointwise) and op.function == function


def _shifts_of_log_sum(tv: TensorView) -> list[TensorView]:
    """If the tensor is `log(total) + shift`: the values that the shift may be."""
    while _applies(tv, "convert"):
        tv = beneath(tv, is_view).operands[0]
    terms = beneath(tv, is_view).operands if _applies(tv, "add") else ()
    shifts = [term for term in terms if not _applies(term, "log")]
    if len(shifts) != 1:
        return []
    return list(beneath(shifts[0], is_view).operands[1:]) if _applies(shifts[0], "where") else shifts


def _commutes_with_rounding(tv: TensorView) -> bool:
    if not isinstance(op := tv.definition, Pointwise):
        return isinstance(op, View) or is_extreme(tv)
    if op.function != "convert":
        return op.function in ("neg", "abs", *_EXTREMES)
    source = beneath(tv.operands[0], is_view)
    return is_narrow(source) or is_extreme(source)


def _is_unrounded(tv: TensorView) -> bool:
    is_computed = isinstance(op := tv.definition, Pointwise) and op.function != "cast"
    return is_computed and is_narrow(tv) and tv.dtype.bits == 16


def contenders(kept: Iterable[TensorView]) -> list[TensorView]:
    """The unrounded 16-bit values of which these are extremes."""
    found: dict[TensorView, None] = {}
    pending = [(tv, False) for tv in kept]
    seen = set(pending)
    while pending:
        tv, is_reduced = pending.pop()
        if _commutes_with_rounding(tv):
            below = [(operand, is_reduced or is_extreme(tv)) for operand in tv.operands]
        elif is_reduced and _is_unrounded(tv):
            found[tv], below = None, []
        else:
            below = [(shift, is_reduced) for shift in _shifts_of_log_sum(tv)]
        pending += [each for each in below if each not in seen]
        seen.update(below)
    return list(found)
