"""An image as the matrix that a convolution multiplies: a row for a pixel, a column for a tap's channel.

The matrix is a view, and is never stored. Its columns are arranged so that each tap's channels fill whole
rows of a shared-memory tile. The columns that this adds are zero.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from tilefuse.fusion.dtypes import DataType
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import ONE, TRUE, ZERO, Expr
from tilefuse.fusion.ir.memory import global_view
from tilefuse.fusion.ir.nodes import IndexMap, Pad, SpaceToDepth, Unfold, View
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ops import build
from tilefuse.fusion.ops.sweeps import Sweep, digits, fixed, number
from tilefuse.fusion.schedule.primitives import SWIZZLE_WIDTHS_BYTES
from tilefuse.fusion.target.atoms import is_one_family
from tilefuse.fusion.target.gpu import VECTOR_BYTES

TOLERATED_PADDING = 1.15  # wider rows load faster, but not by enough to multiply more zeros than this

# From a phase and a tap's number, to whether there is such a tap and its offset on each axis.
Taps = Callable[[Expr, Expr], tuple[Expr, Sequence[Expr]]]


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def _has_tensor_cores(x: TensorView) -> bool:
    return is_one_family(x.dtype, x.dtype)


def _needs_transposing(x: TensorView) -> bool:
    """Whether tensor cores need a channels-last copy. An image's copy is much quicker than a matrix's."""
    view = global_view(x)
    is_multiplied = x.dtype.bits == 16 or (x.dtype is DataType.Float and x.fusion.convolves_in_tf32)
    is_batch = x.extents[0] != 1 and x.extents[1] != 1
    return is_multiplied and is_batch and view is not None and view.contiguous_axis not in (None, 1)


def _elements(x: TensorView, nbytes: int) -> int:
    return nbytes * 8 // x.dtype.bits


def _run(x: TensorView, channels: int) -> int:
    """The columns that one tap takes."""
    padded = [_round_up(channels, _elements(x, width)) for width in SWIZZLE_WIDTHS_BYTES]
    return max(run for run in padded if run <= max(padded[0], channels * TOLERATED_PADDING))


def _pad_channels(x: TensorView, groups: int, channels: int, to: int) -> TensorView:
    if to == channels:
        return x
    shape = [x.extents[0], algebra.expr(groups * to), *x.extents[2:]]
    return build.view(
        Pad,
        x,
        shape,
        lambda n, c, *pixel: [n, c // to * channels + c % to, *pixel],
        lambda n, c, *pixel: algebra.less(c % to, channels),
    )


def unfold(
    x: TensorView,
    groups: int,
    sweeps: Sequence[Sweep],
    phases: int,
    most_taps: int,
    taps: Taps,
    reach: Sequence[int],
) -> tuple[TensorView, int]:
    """The view [group, phase, pixel, column] of x[n, c, ...], and the columns of one tap.

    Of each sweep, only the stride, the count and what lies before the input matter here.
    """
    channels = run = stored = fixed(x.extents[1]) // groups
    is_plain = most_taps == phases == 1 and all(sweep.is_pointwise for sweep in sweeps)
    is_plain = is_plain and not _needs_transposing(x)
    if _has_tensor_cores(x) and not is_plain:
        run = _run(x, channels)
        stored = run if groups > 1 else _round_up(channels, _elements(x, VECTOR_BYTES))
    x = _pad_channels(x, groups, channels, stored)
    extents = build.extents(x)
    counts = [extents[0], *(build.sizes().resolve(sweep.count) for sweep in sweeps)]
    shape = [algebra.expr(e) for e in (groups, phases, algebra.multiply(*counts), most_taps * run)]

    def plan(group: Expr, phase: Expr, pixel: Expr, column: Expr) -> list[Expr]:
        exists, offsets = taps(phase, column // run)
        return [group * stored + column % run, exists, *offsets, *counts[1:]]

    def source(*index: Expr) -> list[Expr]:
        (n, *pixel), (channel, _, *offsets) = digits(index[2], counts), plan(*index)
        moved = zip(pixel, sweeps, offsets, strict=False)
        return [n, channel, *(p * sweep.stride - sweep.before + offset for p, sweep, offset in moved)]

    def valid(*index: Expr) -> Expr:
        inside = (
            algebra.within(i, extent) for i, extent in zip(source(*index)[1:], extents[1:], strict=True)
        )
        return algebra.all_of([plan(*index)[1], *inside])

    matrix = build.view(View, x, shape, source, None if is_plain else valid)
    if not is_plain and matrix.operands:
        strides, lower = tuple(s.stride for s in sweeps), tuple(-s.before for s in sweeps)
        window = {
            "plan": IndexMap.build(shape, plan),
            "steps": strides,
            "lower": lower,
            "reach": tuple(reach),
            "overhang": tuple(map(_overhang, sweeps, counts[1:], extents[2:])),
        }
        matrix.definition = Unfold(**vars(matrix.definition), **window, run=run)  # type: ignore[arg-type]
    return matrix, run


def _overhang(sweep: Sweep, count: Expr, size: Expr) -> int:
    """The first of 15, 31, 63, ... that bounds the distance from the last position to the last pixel."""
    distance = sweep.source(count - 1, algebra.expr(0)) - (size - 1)
    bounds = ((1 << bits) - 1 for bits in itertools.count(4))
    return next(
        b for b in bounds if build.sizes().decide(algebra.within(distance + b, algebra.expr(2 * b + 1)))
    )


class Unfolding:
    """The matrix of a forward convolution, and which weight each of its columns meets."""

    def __init__(self, x: TensorView, groups: int, sweeps: Sequence[Sweep]) -> None:
        self.channels, self.taps = fixed(x.extents[1]) // groups, [sweep.taps for sweep in sweeps]
        self.pitch = 0  # of the last axis's taps within one run, if they are folded into it
        few_channels = self.channels <= _elements(x, VECTOR_BYTES) and groups == 1
        if few_channels and sweeps[-1].taps > 1 and sweeps[-1].dilation == 1 and _has_tensor_cores(x):
            x, sweeps = self._fold(x, sweeps)
        self.radices = [sweep.taps for sweep in sweeps]

        def offsets(_: Expr, tap: Expr) -> tuple[Expr, Sequence[Expr]]:
            return TRUE, [
                t * sweep.dilation for t, sweep in zip(digits(tap, self.radices), sweeps, strict=True)
            ]

        reach = [(sweep.taps - 1) * sweep.dilation for sweep in sweeps]
        self.matrix, self.run = unfold(x, groups, sweeps, 1, math.prod(self.radices), offsets, reach)

    def _fold(self, x: TensorView, sweeps: Sequence[Sweep]) -> tuple[TensorView, list[Sweep]]:
        """Space-to-depth for few channels: a filter's row, contiguous in a padded image, is one tap."""
        *others, last = sweeps
        unit, channels = _elements(x, VECTOR_BYTES), self.channels
        self.pitch = pitch = _round_up(channels, unit // math.gcd(unit, last.stride))
        step = unit // math.gcd(unit, pitch)  # the padded rows must be aligned too
        width = build.sizes().extent(algebra.ceildiv((last.count - 1) * last.stride + last.taps, step)) * step
        n, _, *rows, _ = build.extents(x)
        padded = build.view(
            Pad,
            x,
            [n, algebra.expr(pitch), *rows, width],
            lambda *i: [*i[:-1], i[-1] - last.before],
            lambda *i: algebra.all_of(
                [algebra.less(i[1], channels), algebra.within(i[-1] - last.before, last.size)]
            ),
        )
        length = last.taps * pitch
        folded = build.view(
            SpaceToDepth,
            padded,
            [n, algebra.expr(length), *rows, last.count],
            lambda n, c, *i: [n, c % pitch, *i[:-1], i[-1] * last.stride + c // pitch],
        )
        return folded, [*others, Sweep(last.count, last.count, 1)]

    def weight(self, column: Expr) -> tuple[Expr, list[Expr], Expr]:
        """The channel and the taps of a column, and whether it has any."""
        channel, taps = column % self.run, digits(column // self.run, self.radices)
        if self.pitch:
            channel, taps[-1] = channel % self.pitch, channel // self.pitch
        return (
            channel,
            taps,
            algebra.all_of([algebra.less(channel, self.channels), algebra.less(taps[-1], self.taps[-1])]),
        )

    def column(self, channel: Expr, taps: Sequence[Expr]) -> Expr:
        if self.pitch:
            channel, taps = channel + taps[-1] * self.pitch, [*taps[:-1], ZERO]
        return number(taps, self.radices) * self.run + channel


class Phases:
    """The matrix of a convolution's transpose.

    The pixels of the result fall into phases by their position modulo the stride. Each phase meets only some
    of the taps, at a stride of 1, so nothing is multiplied by the zeros between strided pixels.
    """

    def __init__(self, dy: TensorView, groups: int, sweeps: Sequence[Sweep]) -> None:
        self.sweeps, self.channels = sweeps, fixed(dy.extents[1]) // groups
        sizes = [algebra.expr(fixed(sweep.size)) if sweep.stride > 1 else sweep.size for sweep in sweeps]
        self.phases = [min(sweep.stride, size.hi) for sweep, size in zip(sweeps, sizes, strict=True)]
        self.counts = [algebra.ceildiv(size, sweep.stride) for sweep, size in zip(sweeps, sizes, strict=True)]
        # For each axis and phase, the taps that reach it.
        self.taps = [
            [
                [r for r in range(s.taps) if (a + s.before - r * s.dilation) % s.stride == 0]
                for a in range(phases)
            ]
            for s, phases in zip(sweeps, self.phases, strict=True)
        ]
        shifts = [
            [(a + s.before - r * s.dilation) // s.stride for a, taps in enumerate(axis) for r in taps] or [0]
            for s, axis in zip(sweeps, self.taps, strict=True)
        ]
        over_dy = [
            replace(s, size=s.count, count=count, taps=1, stride=1, before=-min(moves))
            for s, count, moves in zip(sweeps, self.counts, shifts, strict=True)
        ]

        def offsets(phase: Expr, tap: Expr) -> tuple[Expr, Sequence[Expr]]:
            exists, _, moves = self._tap(phase, tap)
            return exists, [move + sweep.before for move, sweep in zip(moves, over_dy, strict=True)]

        most = max(1, math.prod(max(map(len, axis)) for axis in self.taps))
        reach = [max(moves) - min(moves) for moves in shifts]
        self.matrix, self.run = unfold(dy, groups, over_dy, math.prod(self.phases), most, offsets, reach)

    def _tap(self, phase: Expr, tap: Expr) -> tuple[Expr, list[Expr], list[Expr]]:
        """Whether a phase has this many taps, the tap's place in the filter, and how far it shifts dy."""
        parts = digits(phase, self.phases)
        counts = [_lookup(a, [len(taps) for taps in axis]) for a, axis in zip(parts, self.taps, strict=True)]
        steps = digits(tap, [algebra.maximum(ONE, count) for count in counts])
        places, moves = [], []
        for s, a, axis, step in zip(self.sweeps, parts, self.taps, steps, strict=True):
            common = math.gcd(s.stride, s.dilation)
            firsts = [taps[0] if taps else 0 for taps in axis]
            starts = [(p + s.before - r * s.dilation) // s.stride for p, r in enumerate(firsts)]
            places.append(_lookup(a, firsts) + step * (s.stride // common))
            moves.append(_lookup(a, starts) - step * (s.dilation // common))
        return algebra.less(tap, algebra.multiply(*counts)), places, moves

    def weight(self, phase: Expr, column: Expr) -> tuple[Expr, list[Expr], Expr]:
        """The channel and the taps of a column, and whether it has any."""
        exists, taps, _ = self._tap(phase, column // self.run)
        return (
            column % self.run,
            taps,
            algebra.all_of([exists, algebra.less(column % self.run, self.channels)]),
        )

    def place(self, n: Expr, pixel: Sequence[Expr]) -> tuple[Expr, Expr]:
        """The phase and the row of a pixel of the result."""
        strides = [sweep.stride for sweep in self.sweeps]
        phase = number([i % stride for i, stride in zip(pixel, strides, strict=True)], self.phases)
        return phase, number(
            [n, *(i // stride for i, stride in zip(pixel, strides, strict=True))], [ONE, *self.counts]
        )


def _lookup(i: Expr, table: Sequence[int]) -> Expr:
    result = algebra.expr(table[-1])
    for position in reversed(range(len(table) - 1)):
        result = algebra.select(algebra.equal(i, position), table[position], result)
    return result
