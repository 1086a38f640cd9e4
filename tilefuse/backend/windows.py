"""The lowerings of convolutions, pools and padding. Each has the arguments of its operator's schema."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilefuse.fusion import ops
from tilefuse.fusion.autodiff import pools
from tilefuse.fusion.errors import DefinitionError
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ops.pooling import bin_sums


def _each(values: Any, rank: int) -> list[int]:
    """One number for each spatial axis. Kernels are specialized on these, even if PyTorch's graph is not."""
    numbers = [int(value) for value in (values if isinstance(values, Sequence) else [values])]
    return numbers * (rank if len(numbers) == 1 else 1)


def convolution(
    x: TensorView, w: TensorView, bias: TensorView | None, stride: Any, padding: Any, dilation: Any,
    transposed: bool, output_padding: Any, groups: Any,
) -> TensorView:  # fmt: skip
    rank = x.ndim - 2
    stride, padding, dilation, extra = (_each(v, rank) for v in (stride, padding, dilation, output_padding))
    if not transposed:
        return ops.conv(x, w, bias, stride, padding, dilation, int(groups))
    spread = getattr(ops, f"conv_transpose{rank}d")
    result: TensorView = spread(x, w, bias, stride, padding, extra, int(groups), dilation)
    return result


def convolution_backward(
    dy: TensorView, x: TensorView, w: TensorView, bias_sizes: Any, stride: Any, padding: Any, dilation: Any,
    transposed: bool, output_padding: Any, groups: Any, output_mask: Sequence[bool],
) -> Any:  # fmt: skip
    rank = x.ndim - 2
    stride, padding, dilation, extra = (_each(v, rank) for v in (stride, padding, dilation, output_padding))
    if transposed:  # no window starts in the output padding
        padding = [(margin, margin - more) for margin, more in zip(padding, extra, strict=True)]
    geometry = (stride, padding, dilation, int(groups))
    dx = dw = None
    if output_mask[0]:
        dx = ops.conv(dy, w, None, *geometry) if transposed else ops.conv_dgrad(dy, w, x.shape, *geometry)
    if output_mask[1]:
        image, result = (dy, x) if transposed else (x, dy)
        dw = ops.conv_wgrad(image, result, w.shape, *geometry)
    return dx, dw, ops.sum(dy, [0, *range(2, dy.ndim)]) if output_mask[2] else None


def _batch(x: TensorView, rank: int) -> TensorView:
    return x if x.ndim == rank + 2 else ops.unsqueeze(x, 0)


def _as_given(y: TensorView, x: TensorView) -> TensorView:
    return y if y.ndim == x.ndim else ops.squeeze(y, 0)


def _geometry(rank: int, size: Any, stride: Any, *more: Any) -> list[list[int]]:
    return [_each(values, rank) for values in (size, stride or size, *more)]


def max_pool(
    rank: int, x: TensorView, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1,
    ceil_mode: bool = False,
) -> Any:  # fmt: skip
    how: list[Any] = [*_geometry(rank, size, stride, padding, dilation), ceil_mode]
    return tuple(_as_given(pool(_batch(x, rank), *how), x) for pool in (ops.max_pool, pools.max_pool_indices))


def max_pool_backward(
    rank: int, dy: TensorView, x: TensorView, size: Any, stride: Any, padding: Any, dilation: Any,
    ceil_mode: bool, indices: TensorView,
) -> TensorView:  # fmt: skip
    how = *_geometry(rank, size, stride, padding, dilation), ceil_mode
    dx = pools.max_pool_dgrad(_batch(dy, rank), _batch(indices, rank), _batch(x, rank).shape, *how)
    return _as_given(dx, x)


def avg_pool(rank: int, x: TensorView, size: Any, stride: Any = (), padding: Any = 0, *more: Any) -> Any:
    how: list[Any] = [*_geometry(rank, size, stride, padding), *more]
    return _as_given(ops.avg_pool(_batch(x, rank), *how), x)


def avg_pool_backward(
    rank: int, dy: TensorView, x: TensorView, size: Any, stride: Any, padding: Any, *more: Any
) -> TensorView:
    how = *_geometry(rank, size, stride, padding), *more
    return _as_given(pools.avg_pool_dgrad(_batch(dy, rank), _batch(x, rank).shape, *how), x)


def _per_element(x: TensorView, dim: int, size: Any) -> TensorView:
    """Divides each window's value by its length."""
    count = x.shape[dim]
    start = ops.arange(count) * size
    lengths = (start + (size + count - 1)) // count - start // count
    return x / ops.broadcast(lengths, [d != dim for d in range(x.ndim)])


def adaptive_avg_pool(x: TensorView, counts: Sequence[Any]) -> TensorView:
    first = x.ndim - len(counts)
    if any(count == 0 for count in counts):
        raise DefinitionError("its result is empty")
    if len(counts) == 2 and all(x.shape[dim] % count == 0 for dim, count in enumerate(counts, first)):
        return ops.adaptive_avg_pool2d(x, _each(counts, 2))
    y = bin_sums(ops.cast(x, x.dtype.compute), counts)
    for dim in range(first, x.ndim):
        y = _per_element(y, dim, x.shape[dim])
    return y


def adaptive_avg_pool_backward(rank: int, dy: TensorView, x: TensorView) -> TensorView:
    g, first = ops.cast(dy, dy.dtype.compute), x.ndim - rank
    for dim in range(first, x.ndim):
        g = _per_element(g, dim, x.shape[dim])
    return bin_sums(g, x.shape[first:])


def pad_axis(x: TensorView, dim: int, before: Any, after: Any) -> TensorView:
    return ops.pad(x, [*[0, 0] * (x.ndim - 1 - dim), before, after])


def pad_backward(mode: str, g: TensorView, x: TensorView, amounts: Sequence[Any]) -> TensorView:
    """Each margin is folded back onto the elements that it repeats."""
    for n, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        dim = x.ndim - 1 - n
        size, g = x.shape[dim], pad_axis(g, dim, max(0, -before), max(0, -after))
        before, after = max(0, before), max(0, after)
        low, g, high = ops.split(g, [before, size, after], dim)
        low, high = (ops.flip(m, dim) if mode == "reflect" else ops.sum(m, dim, True) for m in (low, high))
        edge = int(mode == "reflect")  # which is not mirrored
        g = g + pad_axis(low, dim, edge, size - edge - low.shape[dim])
        g = g + pad_axis(high, dim, size - edge - high.shape[dim], edge)
    return g
