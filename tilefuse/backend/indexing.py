"""The lowerings that read or replace parts of a tensor. Each has the arguments of its operator's schema.

Nothing is written through an index, so an assignment is taken only if each element can tell its own value.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tilefuse.backend.windows import pad_axis
from tilefuse.fusion import ops
from tilefuse.fusion.dtypes import DataType
from tilefuse.fusion.errors import DefinitionError
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ops.checks import checked_index
from tilefuse.fusion.ops.gathering import index_select_or_zero
from tilefuse.fusion.ops.scattering import index_add_in_range

_TO_THE_END = 2**62  # an open slice ends at the largest int64, or near it


def part(x: TensorView, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> TensorView:
    end = None if isinstance(end, int) and end >= _TO_THE_END else end
    return x[(*[slice(None)] * (dim % x.ndim), slice(start, end, step))]


def _along(x: TensorView, dim: int) -> TensorView:
    """The position on one axis, as a tensor that broadcasts against `x`."""
    return ops.broadcast(ops.arange(x.shape[dim]), [d != dim for d in range(x.ndim)])


def slice_scatter(
    x: TensorView, new: TensorView, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> TensorView:
    dim, size = dim % x.ndim, x.shape[dim]
    start = 0 if start is None else max(start + size, 0) if start < 0 else min(start, size)
    length, offset = new.shape[dim] * step, _along(x, dim) - start
    new, is_new = ops.cast(new, x.dtype), (offset >= 0) & (offset < length)
    if step != 1:
        repeats = [*new.shape[: dim + 1], step, *new.shape[dim + 1 :]]
        new = ops.flatten(ops.expand(ops.unsqueeze(new, dim + 1), repeats), dim, dim + 1)
        is_new = is_new & ops.eq(offset % step, 0)
    return ops.where(is_new, pad_axis(new, dim, start, size - start - length), x)


def select_scatter(x: TensorView, new: TensorView, dim: int, index: Any) -> TensorView:
    dim, index = dim % x.ndim, index + x.shape[dim] if index < 0 else index
    return ops.where(ops.eq(_along(x, dim), index), ops.unsqueeze(ops.cast(new, x.dtype), dim), x)


def scatter(x: TensorView, dim: int, index: TensorView, new: Any) -> TensorView:
    """With one index in each row, as in the gradient of `max`."""
    if not x.ndim or index.ndim != x.ndim or index.shape[dim] != 1:
        raise DefinitionError("it assigns through indices")
    dim, has_rows = dim % x.ndim, isinstance(new, TensorView) and new.ndim
    index = checked_index(index, x.shape[dim], False)
    if has_rows:
        new = new[tuple(map(slice, index.shape))]
    for d, (size, given) in enumerate(zip(x.shape, index.shape, strict=True)):
        if d != dim and size != given:  # the other rows stay as they are
            index = pad_axis(index + 1, d, 0, size - given) - 1
            new = pad_axis(new, d, 0, size - given) if has_rows else new
    new = ops.cast(new, x.dtype) if isinstance(new, TensorView) else ops.full((), new, dtype=x.dtype)
    return ops.where(ops.eq(_along(x, dim), index), new, x)


def _is_mask(index: TensorView) -> bool:
    return index.dtype in (DataType.Bool, DataType.UInt8)


class _Indexed:
    """A tensor whose indexed axes have become one axis, `dim`, where PyTorch puts those of the indices."""

    def __init__(self, x: TensorView, indices: Sequence[TensorView | None]) -> None:
        given = {d: index for d, index in enumerate(indices) if index is not None}
        if any(map(_is_mask, given.values())):
            raise DefinitionError("its indices are masks")
        self.dim = min(given) if max(given) - min(given) < len(given) else 0
        others = [d for d in range(x.ndim) if d not in given]
        self.order = [*others[: self.dim], *given, *others[self.dim :]]
        self.rows = ops.flatten(ops.permute(x, self.order), self.dim, self.dim + len(given) - 1)
        flat: Any = 0
        for d, index in given.items():
            flat = flat * x.shape[d] + checked_index(index, x.shape[d], True)
        self.index = ops.flatten(flat)
        self.shape = [*self.rows.shape[: self.dim], *flat.shape, *self.rows.shape[self.dim + 1 :]]


def index(x: TensorView, indices: Sequence[TensorView | None]) -> TensorView:
    at = _Indexed(x, indices)
    return ops.reshape(index_select_or_zero(at.rows, at.dim, at.index), at.shape)


def index_put(
    x: TensorView, indices: Sequence[TensorView | None], new: TensorView, accumulate: bool = False
) -> TensorView:
    """The gradient of `index`, or `x[mask] = number`."""
    *before, mask = indices
    if mask is not None and _is_mask(mask) and all(each is None for each in before) and not new.ndim:
        mask = ops.reshape(ops.ne(mask, 0), [*mask.shape, *[1] * (x.ndim - len(before) - mask.ndim)])
        return ops.where(mask, x + new if accumulate else new, x)
    if not accumulate:
        raise DefinitionError("it assigns through indices")
    at = _Indexed(x, indices)
    shape = [at.index.shape[0] if d == at.dim else size for d, size in enumerate(at.rows.shape)]
    total = index_add_in_range(at.rows, at.dim, at.index, ops.reshape(ops.expand(new, at.shape), shape))
    total = ops.reshape(total, [x.shape[d] for d in at.order])
    return ops.permute(total, [at.order.index(d) for d in range(x.ndim)])


def embedding_backward(
    grad: TensorView, indices: TensorView, count: Any, padding_idx: int, scale_grad_by_freq: bool
) -> TensorView:
    if scale_grad_by_freq:
        raise DefinitionError("it scales by frequency")
    flat, width = ops.flatten(indices), grad.shape[-1]
    if padding_idx >= 0:
        flat = ops.where(ops.eq(flat, padding_idx), -1, flat)
    rows = ops.reshape(grad, [flat.shape[0], width])
    return index_add_in_range(ops.zeros([count, width], dtype=grad.dtype), 0, flat, rows)


def repeat(x: TensorView, counts: Sequence[Any]) -> TensorView:
    pairs: list[Any] = list(zip(counts, [*[1] * (len(counts) - x.ndim), *x.shape], strict=True))
    copies = ops.reshape(x, [n for _, size in pairs for n in (1, size)])
    return ops.reshape(ops.expand(copies, [n for pair in pairs for n in pair]), [*map(math.prod, pairs)])
