"""Keeps `interpolate` from being traced as gathers, whose gradients are large scatters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch._dispatch.python import no_python_dispatcher
from torch._prims_common import suggest_memory_format
from torch.fx import GraphModule
from torch.nn import functional

from tilefuse.backend.values import hint


def keep_whole(module: GraphModule) -> None:
    """In Dynamo's graph, since AOTAutograd takes the op apart before it consults a backend."""
    for part in module.modules():
        if isinstance(part, GraphModule):
            for node in part.graph.find_nodes(op="call_function", target=functional.interpolate):
                node.target = _interpolate
                part.recompile()


def _interpolate(
    input: Any, size: Any = None, scale_factor: Any = None, mode: str = "nearest", *more: Any, **named: Any
) -> Any:
    arguments = input, size, scale_factor, mode, *more
    traced = functional.interpolate(*arguments, **named)  # dropped from the graph, unless it is returned
    if mode.startswith("nearest") and (factors := _whole_factors(input, traced, scale_factor)):
        pairs = list(zip(input.shape, factors, strict=True))
        copies = input.view([n for length, _ in pairs for n in (length, 1)])
        copies = copies.expand([n for pair in pairs for n in pair])
        repeated = copies.reshape([length * factor for length, factor in pairs])
        # The order is eager mode's. On a card, tracing has another for fewer than four channels.
        return repeated.to(traced.dtype, memory_format=suggest_memory_format(input), copy=True)
    if not all(isinstance(length, int) and length for length in (*input.shape, *traced.shape)):
        return traced  # PyTorch's own kernels cannot be traced with sizes that are symbolic or zero
    with no_python_dispatcher():
        return functional.interpolate(*arguments, **named)


def _whole_factors(x: Any, y: Any, given: Any) -> list[int] | None:
    scales = given if isinstance(given, Sequence) else [given or 1]
    if not all(map(hint, (*x.shape, *y.shape))) or any(scale != int(scale) for scale in scales):
        return None
    factors = [hint(new) // hint(old) for old, new in zip(x.shape, y.shape, strict=True)]
    is_whole = all(new == old * factor for old, new, factor in zip(x.shape, y.shape, factors, strict=True))
    return factors if is_whole else None
