"""Convolutions with one input channel in each group, which reuse too little to gain from tensor cores."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import ONE, ZERO, Expr, Index
from tilefuse.fusion.ir.nodes import Number, SlidingWindow, View
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ops import build, reductions
from tilefuse.fusion.ops.products import accumulate
from tilefuse.fusion.ops.sweeps import Sweep


def window(
    x: TensorView,
    channels: Index,
    sweeps: Sequence[Sweep],
    fill: Number = 0,
    channel: Callable[[Expr], Expr] = lambda c: c,
) -> TensorView:
    """The view [n, channel, *positions, *taps] of x[n, c, ...]."""
    rank = len(sweeps)
    shape = [build.extents(x)[0], channels, *(s.count for s in sweeps), *(s.taps for s in sweeps)]

    def pixel(index: Sequence[Expr]) -> list[Expr]:
        return [s.source(p, tap) for s, p, tap in zip(sweeps, index[2:], index[2 + rank :], strict=False)]

    return build.view(
        SlidingWindow,
        x,
        [build.sizes().resolve(extent) for extent in shape],
        lambda *i: [i[0], channel(i[1]), *pixel(i)],
        lambda *i: algebra.all_of(algebra.within(p, s.size) for p, s in zip(pixel(i), sweeps, strict=True)),
        fill,
    )


def forward(x: TensorView, w: TensorView, sweeps: Sequence[Sweep], multiplier: int) -> TensorView:
    rank = len(sweeps)
    patches = window(x, build.extents(w)[0], sweeps, channel=lambda c: c // multiplier)
    taps = range(2 + rank, 2 + 2 * rank)
    return accumulate([(patches, range(patches.ndim)), (w, [1, 0, *taps])], patches.extents, taps)


def weight_gradient(x: TensorView, dy: TensorView, sweeps: Sequence[Sweep], multiplier: int) -> TensorView:
    rank = len(sweeps)
    patches = window(x, build.extents(dy)[1], sweeps, channel=lambda c: c // multiplier)
    operands = [(patches, range(patches.ndim)), (dy, range(2 + rank))]
    # Each row is summed on its own first, so that a thread can walk along it and keep every tap's sum.
    rows = accumulate(operands, patches.extents, [1 + rank])
    total = reductions.fold("add", rows, [0, *range(2, 1 + rank)], False, rows.dtype)
    return build.arrange(View, total, [total.extents[0], ONE, *total.extents[1:]], [0, *range(2, 2 + rank)])


def input_gradient(
    dy: TensorView, w: TensorView, sweeps: Sequence[Sweep], groups: int, multiplier: int
) -> TensorView:
    """The gradient by the input, as a sum over [n, channel, *positions, *taps, group's output channel]."""
    rank = len(sweeps)
    inner = [*(s.taps for s in sweeps), multiplier]
    outer: list[Index] = [dy.extents[0], groups, *(s.size for s in sweeps)]
    shape = [build.sizes().resolve(e) for e in (*outer, *inner)]

    def unstrided(index: Sequence[Expr]) -> list[tuple[Expr, Sweep]]:
        return [
            (h - s.source(ZERO, tap), s)
            for s, h, tap in zip(sweeps, index[2:], index[2 + rank :], strict=False)
        ]

    def reaches(*index: Expr) -> Expr:
        tests = (
            [algebra.equal(i % s.stride, 0), algebra.within(i, s.count * s.stride)]
            for i, s in unstrided(index)
        )
        return algebra.all_of(test for pair in tests for test in pair)

    patches = build.view(
        SlidingWindow,
        dy,
        shape,
        lambda *i: [i[0], i[1] * multiplier + i[-1], *(p // s.stride for p, s in unstrided(i))],
        reaches,
    )
    filters = build.view(
        View, w, [shape[1], *shape[2 + rank :]], lambda c, *i: [c * multiplier + i[-1], 0, *i[:-1]]
    )
    reduced = range(2 + rank, len(shape))
    return accumulate([(patches, range(len(shape))), (filters, [1, *reduced])], shape, reduced)
