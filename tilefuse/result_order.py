"""The memory order of results. It is row-major, except that a convolution or a pool keeps its input's."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import TypeAlias

from tilefuse.fusion.ir import nodes
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ir.traverse import backward_slice
from tilefuse.runtime.views import View
from tilefuse.scheduler.analysis.access import long_axes

Order: TypeAlias = tuple[int, ...]  # the axes, outermost first


class ResultOrders:
    def __init__(self, results: Sequence[TensorView]) -> None:
        self._results = results
        self._tensors = backward_slice(results)
        self._followers: set[TensorView] = set()
        for tv in self._tensors:
            passes_on = isinstance(tv.definition, nodes.Pointwise | nodes.Squeeze)
            if tv.laid_out_like is not None or (passes_on and self._followers.intersection(tv.operands)):
                self._followers.add(tv)

    def __call__(self, inputs: Mapping[TensorView, View]) -> list[Order | None]:
        """Each result's order, where None is row-major."""
        if self._followers.isdisjoint(self._results):
            return [None] * len(self._results)
        orders = {tv: _order_of(view) for tv, view in inputs.items()}
        for tv in self._tensors:
            if tv not in orders:
                orders[tv] = self._derive(tv, orders)
        return [orders[tv] if tv in self._followers else None for tv in self._results]

    def _derive(self, tv: TensorView, orders: Mapping[TensorView, Order]) -> Order:
        model, row_major = tv.laid_out_like, tuple(range(tv.ndim))
        if model is not None:
            order = orders.get(model, row_major)  # an empty operand is not among the tensors
            return _named(
                [d for d in order if model.extents[d] != 1], tv.ndim, order == _channels_last(tv.ndim)
            )
        if isinstance(tv.definition, nodes.View):
            index = tv.definition.index
            walkers = [[d for d, axis in enumerate(index.axes) if axis in i.vars] for i in index.results]
            return _with_others(dict.fromkeys(d for a in orders[tv.operands[0]] for d in walkers[a]), tv.ndim)
        alike = [operand for operand in tv.operands if operand.ndim == tv.ndim]
        if not alike:
            return row_major
        return orders[max(alike, key=lambda x: (x in self._followers, len(long_axes(x.axes))))]


def _channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1) if rank > 2 else tuple(range(rank))


def _with_others(placed: Iterable[int], rank: int) -> Order:
    """An order with these axes in this sequence, and the others where they are."""
    axes = list(placed)
    ranked = iter(axes)
    return tuple(next(ranked) if d in axes else d for d in range(rank))


def _named(moving: Sequence[int], rank: int, prefers_channels_last: bool) -> Order:
    """Channels-first or channels-last, if the axes that move are in such an order."""
    names = [tuple(range(rank)), _channels_last(rank)]
    for order in reversed(names) if prefers_channels_last else names:
        if [d for d in order if d in moving] == list(moving):
            return order
    return _with_others(moving, rank)


def _order_of(view: View) -> Order:
    rank, strides = len(view.shape), [abs(stride) for stride in view.strides]
    moving = sorted((d for d in range(rank) if view.shape[d] > 1 and strides[d]), key=lambda d: -strides[d])
    # Where both names fit, as with one channel, the strides of the axes of size 1 decide, as in PyTorch.
    inward = _channels_last(rank)[1:]
    nested = all(strides[a] >= strides[b] * view.shape[b] for a, b in pairwise(inward))
    is_one_pixel = rank > 2 and max(view.shape[1:]) == 1
    return _named(moving, rank, rank > 2 and nested and strides[1] > 0 and not is_one_pixel)
