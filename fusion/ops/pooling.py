"""Pools: reductions over the taps of the window that a depthwise convolution multiplies."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from tilefuse.fusion.dtypes import Kind
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import ONE, Expr
from tilefuse.fusion.ir.nodes import View
from tilefuse.fusion.ir.scalars import identity
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ops import build, pointwise, reductions
from tilefuse.fusion.ops.context import error, op
from tilefuse.fusion.ops.depthwise import window
from tilefuse.fusion.ops.sweeps import Padding, PerAxis, Sweep, batched, fixed, margins, per_axis, sweeps
from tilefuse.fusion.ops.symbolic import Size


def pool_sweeps(
    x: TensorView,
    kernel_size: PerAxis,
    stride: PerAxis | None,
    padding: Padding,
    dilation: PerAxis,
    ceil_mode: bool,
) -> list[Sweep]:
    if not 3 <= build.tensor(x).ndim <= 5:
        raise error(f"the input {build.show(x.extents)} must be [N, C, ...], with 1, 2 or 3 spatial axes.")
    sizes, rank = build.extents(x)[2:], x.ndim - 2
    taps = per_axis(kernel_size, rank, "kernel_size")
    strides = taps if stride is None or not build.as_tuple(stride) else per_axis(stride, rank, "stride")
    reaches = [
        (count - 1) * step for count, step in zip(taps, per_axis(dilation, rank, "dilation"), strict=True)
    ]
    pads = margins(padding, reaches, strides)
    for d, (pair, reach) in enumerate(zip(pads, reaches, strict=True)):
        if min(pair) < 0 or 2 * max(pair) > reach + 1:
            raise error(
                f"on spatial axis {d}, the padding {list(pair)} must be from 0 to half of the window's "
                f"{reach + 1} elements."
            )
    if not ceil_mode:
        return sweeps(sizes, taps, strides, pads, dilation)
    # The last window may overhang the padding, but it must start inside the input.
    longer = [
        (before, min(after + step - 1, reach))
        for (before, after), step, reach in zip(pads, strides, reaches, strict=True)
    ]
    moves = sweeps(sizes, taps, strides, longer, dilation)
    return [replace(move, after=after) for move, (_, after) in zip(moves, pads, strict=True)]


def _fold(function: str, x: TensorView, moves: Sequence[Sweep]) -> TensorView:
    patches = window(x, build.extents(x)[1], moves, identity(function, x.dtype))
    return reductions.fold(function, patches, range(x.ndim, patches.ndim), False, x.dtype)


def _like(x: TensorView, result: TensorView) -> TensorView:
    result.laid_out_like = x
    return result


def _mean(x: TensorView, moves: Sequence[Sweep], divisor: Callable[..., Expr | int]) -> TensorView:
    """The mean of each window. `divisor` takes the position on each spatial axis."""
    build.require_kind(x.dtype, {Kind.Float})
    total = build.convert(_fold("add", x, moves), x.dtype.compute)
    counts = build.iota([ONE, ONE, *build.extents(total)[2:]], lambda n, c, *at: divisor(*at), total.dtype)
    return _like(x, build.convert(pointwise.div(total, counts), x.dtype))


@op
def max_pool(
    x: TensorView,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> TensorView:
    """The largest element of each window, over 1, 2 or 3 spatial axes. NaN counts as the largest."""
    moves = pool_sweeps(x, kernel_size, stride, padding, dilation, ceil_mode)
    build.require_kind(x.dtype, pointwise.ORDERED)
    return _like(x, _fold("maximum", x, moves))


@op
def avg_pool(
    x: TensorView,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> TensorView:
    """The mean of each window, over 1, 2 or 3 spatial axes."""
    moves = pool_sweeps(x, kernel_size, stride, padding, 1, ceil_mode)
    if divisor_override is not None and (not isinstance(divisor_override, int) or divisor_override == 0):
        raise error(f"divisor_override must be an integer other than 0, but it is {divisor_override!r}.")

    def counted(position: Expr, move: Sweep) -> Expr:
        if not ceil_mode and (count_include_pad or move.before == move.after == 0):
            return algebra.expr(move.taps)
        first, end = (-move.before, move.size + move.after) if count_include_pad else (0, move.size)
        start = position * move.stride - move.before
        return algebra.minimum(start + move.taps, end) - algebra.maximum(start, first)

    return _mean(x, moves, lambda *at: divisor_override or algebra.multiply(*map(counted, at, moves)))


@op
def adaptive_avg_pool2d(x: TensorView, output_size: int | Sequence[int | None]) -> TensorView:
    """Averages equal windows down to the output size.

    Each output size must divide the input's, which becomes part of the specialization unless it is 1.
    """

    def pool(x: TensorView) -> TensorView:
        sizes, known = build.extents(x)[2:], build.sizes()
        given = build.as_tuple(output_size)
        counts = per_axis([1 if count is None else count for count in given], 2, "output_size")
        if None not in given and counts == (1, 1):
            return _like(x, reductions.mean(x, (2, 3), keepdim=True))
        moves = []
        for d, (size, count) in enumerate(zip(sizes, counts, strict=True)):
            if given[d % len(given)] is None:
                moves.append(Sweep(size, size, 1))
            elif known.expect(algebra.all_of([algebra.less(0, size), algebra.equal(size % count, 0)])):
                taps = max(1, fixed(size) // count)
                moves.append(Sweep(known.resolve(size), algebra.expr(count), taps, taps))
            else:
                raise error(
                    f"on spatial axis {d}, the output size {count} must divide the input's "
                    f"{known.show(size)}. Use avg_pool2d with a window of your choice."
                )
        return _mean(x, moves, lambda *at: math.prod(move.taps for move in moves))

    return batched(x, 2, pool)


@op
def bin_sums(x: TensorView, counts: Sequence[Size | int]) -> TensorView:
    """Sums an adaptive pool's windows along the last axes. With the sizes swapped, it sums gradients."""
    first, numbers = x.ndim - len(counts), [build.new_extent(count) for count in counts]
    pairs = list(zip(build.extents(x)[first:], numbers, strict=True))

    def longest(size: Expr, count: Expr) -> Expr:
        spare = count - math.gcd(size.divisor, count.divisor)
        return build.sizes().extent(algebra.ceildiv(size + spare, count))

    def sources(index: Sequence[Expr]) -> list[Expr]:
        bins, taps = index[first : x.ndim], index[x.ndim :]
        return [i * size // count + tap for i, tap, (size, count) in zip(bins, taps, pairs, strict=True)]

    def is_inside(*index: Expr) -> Expr:
        ends = (
            algebra.ceildiv((i + 1) * size, count)
            for i, (size, count) in zip(index[first:], pairs, strict=False)
        )
        return algebra.all_of(map(algebra.less, sources(index), ends))

    shape = [*build.extents(x)[:first], *numbers, *itertools.starmap(longest, pairs)]
    terms = build.view(View, x, shape, lambda *index: [*index[:first], *sources(index)], is_inside)
    return reductions.fold("add", terms, range(x.ndim, terms.ndim), False, x.dtype)


def _of_rank(rank: int) -> tuple[Callable[..., TensorView], Callable[..., TensorView]]:
    def largest(
        x: TensorView,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        ceil_mode: bool = False,
    ) -> TensorView:
        return batched(x, rank, lambda x: max_pool(x, kernel_size, stride, padding, dilation, ceil_mode))

    def average(
        x: TensorView,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> TensorView:
        arguments = (kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)
        return batched(x, rank, lambda x: avg_pool(x, *arguments))

    largest.__name__ = largest.__qualname__ = f"max_pool{rank}d"
    average.__name__ = average.__qualname__ = f"avg_pool{rank}d"
    return op(largest), op(average)


max_pool1d, avg_pool1d = _of_rank(1)
max_pool2d, avg_pool2d = _of_rank(2)
max_pool3d, avg_pool3d = _of_rank(3)
