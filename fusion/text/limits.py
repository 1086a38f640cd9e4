"""What keeps a short text from asking for unbounded time or memory."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

from tilefuse.fusion.index import algebra
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ops import build
from tilefuse.fusion.ops.context import error
from tilefuse.fusion.ops.symbolic import Size

MAX_TENSORS = 50_000  # with those inside composite ops
MAX_AXES = 32
MAX_PIECES = 1024
MAX_SIZE_POWER = 4
MAX_SIZE_TERMS = 256
MAX_INTEGER = 2**64


def check_call(name: str, arguments: Mapping[str, Any]) -> None:
    """Refuses the calls whose work grows with the value of a number."""
    if name == "size_pow" and not 0 <= arguments["exponent"] <= MAX_SIZE_POWER:
        raise error(f"a size takes integer powers from 0 to {MAX_SIZE_POWER}. Write the exponent as a float.")
    if name in ("split", "chunk", "unbind") and _pieces(name, arguments) > MAX_PIECES:
        raise error(f"would give more than {MAX_PIECES} tensors, which is the limit. Use reshape.")


def _pieces(name: str, arguments: Mapping[str, Any]) -> int:
    def known(value: object) -> int:
        number = algebra.constant(value.expr) if isinstance(value, Size) else value
        return number if isinstance(number, int) and number > 0 else 1

    if name == "chunk":
        return known(arguments["chunks"])
    each = arguments.get("split_size", 1)
    if isinstance(each, tuple):
        return len(each)
    shape = build.extents(arguments["x"])
    return known(Size(shape[build.axis(arguments.get("dim", 0), len(shape))])) // known(each)


def check_result(result: object, fusion: Fusion) -> None:
    """Refuses values that would double with each further line."""
    if fusion.count > MAX_TENSORS:
        raise error(f"the fusion has more than {MAX_TENSORS:,} tensors, which is the limit. Split it.")
    if isinstance(result, TensorView) and result.ndim > MAX_AXES:
        raise error(f"the result has {result.ndim} axes, and the limit is {MAX_AXES}. Use flatten.")
    sizes = (result.expr,) if isinstance(result, Size) else getattr(result, "extents", ())
    for size in sizes:
        is_long = any(True for _ in itertools.islice(size.walk(), MAX_SIZE_TERMS, None))
        if is_long or any(abs(factor) >= MAX_INTEGER for factor in algebra.terms_of(size).values()):
            raise error(f"a size has more than 64 bits or {MAX_SIZE_TERMS} parts. Use a simpler one.")
