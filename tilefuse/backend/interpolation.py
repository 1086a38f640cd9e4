"""Keeps `interpolate` from being traced as gathers, and lowers its linear modes.

The gathers' gradients are large scatters, and for some sizes they choose other pixels than eager mode.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch._dispatch.python import no_python_dispatcher
from torch._prims_common import suggest_memory_format
from torch.fx import GraphModule
from torch.nn import functional
from torch.utils import _pytree as pytree

from tilefuse.backend.values import hint
from tilefuse.fusion import ops
from tilefuse.fusion.errors import DefinitionError
from tilefuse.fusion.ops.resampling import interpolate_gradient

_ATEN_NAME = re.compile(r"(_?upsample_[a-z_]+[123]d(?:_aa)?)(?:\.default|\.vec)?")
_LINEAR = {
    f"upsample_{mode}{rank}d": mode for rank, mode in enumerate(("linear", "bilinear", "trilinear"), 1)
}
_CHECKED_LENGTH = 2**16  # a dynamic axis may grow to this before the graph is traced again


def keep_whole(module: GraphModule) -> None:
    """In Dynamo's graph, since AOTAutograd takes the op apart before it consults a backend."""
    for part in module.modules():
        if isinstance(part, GraphModule):
            for node in part.graph.nodes:
                if node.op == "call_function" and (replacement := _replacement(node.target)):
                    node.target = replacement
                    part.recompile()


def _replacement(function: Any) -> Any:
    if function in (functional.interpolate, functional.upsample, functional.upsample_nearest):
        return _interpolate
    if function is functional.upsample_bilinear:
        return _bilinear
    if (found := _ATEN_NAME.fullmatch(getattr(function, "__name__", ""))) is None:
        return None

    def upsample(x: Any, output_size: Any, *args: Any, **kwargs: Any) -> Any:
        traced = function(x, output_size, *args, **kwargs)
        more = pytree.tree_leaves((args, kwargs))
        corners = next((value for value in more if isinstance(value, bool)), None)
        scales = [float(value) for value in more if not isinstance(value, bool | None)]
        return _upsample(x.to(traced.dtype), traced.shape, found[1], corners, scales or None)

    return upsample


def _interpolate(
    input: Any, size: Any = None, scale_factor: Any = None, mode: str = "nearest", align_corners: Any = None,
    recompute_scale_factor: Any = None, antialias: bool = False,
) -> Any:  # fmt: skip
    arguments = input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
    traced = functional.interpolate(*arguments)  # dropped from the graph, unless it is returned
    lengths = (*input.shape, *traced.shape)
    if 0 in map(hint, lengths):
        return traced
    order = suggest_memory_format(input)  # eager mode's. On a card, tracing has another for few channels
    if mode.startswith("nearest") and (factors := _whole_factors(input, traced, scale_factor)):
        pairs = list(zip(input.shape, factors, strict=True))
        copies = input.view([n for length, _ in pairs for n in (length, 1)])
        copies = copies.expand([n for pair in pairs for n in pair])
        repeated = copies.reshape([length * factor for length, factor in pairs])
        return repeated.to(traced.dtype, memory_format=order, copy=True)
    if all(isinstance(length, int) for length in lengths):
        with no_python_dispatcher():
            whole = functional.interpolate(*arguments)
        return whole.contiguous(memory_format=order)
    is_deterministic = input.is_cuda and torch.are_deterministic_algorithms_enabled()
    if mode == "area" or (is_deterministic and mode in ("bilinear", "trilinear") and not antialias):
        return traced  # eager mode runs the same parts
    rank, scales = input.ndim - 2, None
    if scale_factor is not None and not recompute_scale_factor:
        scales = [*map(float, scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * rank)]
    name = f"upsample_{mode.replace('-', '_')}{rank}d" + "_aa" * antialias
    name = f"_{name}" if antialias or mode == "nearest-exact" else name
    corners = None if mode.startswith("nearest") else bool(align_corners)
    return _upsample(input.to(traced.dtype), traced.shape, name, corners, scales)


def _bilinear(input: Any, size: Any = None, scale_factor: Any = None) -> Any:
    return _interpolate(input, size, scale_factor, "bilinear", align_corners=True)


def _whole_factors(x: Any, y: Any, given: Any) -> list[int] | None:
    """How often eager mode repeats the elements of each axis, if it repeats all equally often."""
    scales = given if isinstance(given, Sequence) else [given or 1]
    if None in map(hint, (*x.shape, *y.shape)) or any(scale != int(scale) for scale in scales):
        return None
    factors = [hint(new) // hint(old) for old, new in zip(x.shape, y.shape, strict=True)]
    axes = zip(x.shape, y.shape, factors, strict=True)
    return factors if all(new == old * n and _is_even(n, new) for old, new, n in axes) else None


def _is_even(factor: int, length: Any) -> bool:
    """Whether eager mode's rounded reciprocal leaves every border in place. For 41 it does not."""
    if factor == 1:
        return True
    limit = length if isinstance(length, int) else max(_CHECKED_LENGTH, 2 * hint(length))
    places = np.arange(limit)
    sources = (
        np.multiply(places + centre, 1 / factor, dtype=dtype).astype(np.float32)
        for dtype in (np.float32, np.float64)
        for centre in (0, 0.5)
    )
    return all(np.array_equal(np.floor(s), places // factor) for s in sources) and bool(length <= limit)


@torch.library.custom_op("tilefuse_backend::upsample", mutates_args=())  # type: ignore[untyped-decorator]
def _upsample(
    x: torch.Tensor,
    shape: Sequence[int],
    name: str,
    align_corners: bool | None,
    scales: Sequence[float] | None,
) -> torch.Tensor:
    """Runs ATen's operator of this name, which cannot itself be traced with symbolic sizes."""
    how = [*([] if align_corners is None else [align_corners]), *(scales or ())]
    sizes = (x.shape[2:], shape) if name.endswith("_backward") else (shape[2:],)
    y: torch.Tensor = getattr(torch.ops.aten, name).default(x, *sizes, *how)
    return y.contiguous(memory_format=suggest_memory_format(x))


@_upsample.register_fake  # type: ignore[untyped-decorator]
def _traced_result(x: torch.Tensor, shape: Sequence[int], *how: Any) -> torch.Tensor:
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=suggest_memory_format(x))


def _remember(ctx: Any, inputs: Sequence[Any], output: torch.Tensor) -> None:
    x, _, ctx.name, *ctx.how = inputs
    ctx.shape = x.shape


def _gradient(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return _upsample(grad, ctx.shape, f"{ctx.name}_backward", *ctx.how), None, None, None, None


_upsample.register_autograd(_gradient, setup_context=_remember)


def _lower(x: Any, shape: Any, name: str, align_corners: Any, scales: Any, *, is_fixed: bool = False) -> Any:
    if (mode := _LINEAR.get(name.removesuffix("_backward"))) is None:
        raise DefinitionError("tilefuse has only the linear modes")
    scales = [scale or None for scale in (*(scales or ()), *[None] * x.ndim)][: x.ndim - 2]
    axes = zip(scales, x.shape[2:], shape[2:], strict=True)
    if any(scale and 1 < scale < 2 and (not is_fixed or old == new) for scale, old, new in axes):
        raise DefinitionError(
            "a factor may leave a length as it is, which PyTorch's kernels treat differently"
        )
    if name in _LINEAR:
        return ops.interpolate(x, shape[2:], scales, mode, align_corners)
    return interpolate_gradient(x, shape, scales, mode, align_corners)


def _lower_forward(name: str, x: Any, size: Any, align_corners: bool, *scales: Any) -> Any:
    return _lower(x, [*x.shape[:2], *size], name, align_corners, scales, is_fixed=True)


def _lower_backward(name: str, grad: Any, size: Any, shape: Any, align_corners: bool, *scales: Any) -> Any:
    return _lower(grad, shape, name, align_corners, scales, is_fixed=True)


LOWERINGS: dict[Any, Any] = {
    torch.ops.tilefuse_backend.upsample.default: _lower,
    **{
        getattr(torch.ops.aten, name + way).default: partial(lower, name + way)
        for name in _LINEAR
        for way, lower in (("", _lower_forward), ("_backward", _lower_backward))
    },
}
