"""Sorting and searching of distinct integers, written with gathers and sums. Lengths are powers of two."""

from __future__ import annotations

from tilefuse.fusion.dtypes import DataType
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import ONE
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ops import build, gathering, pointwise, reductions, views

# A merge of k runs is two kernels, in which each key searches all k. Single keys need no search.
FIRST_MERGE = 256
LATER_MERGES = 32


def length_of(x: TensorView) -> int:
    return build.extents(x)[-1].lo


def in_runs(keys: TensorView, *lengths: int) -> TensorView:
    """Reshapes [batch, length] to [batch, the rest, *lengths]."""
    inner = [algebra.expr(length) for length in lengths]
    rest = algebra.expr(length_of(keys)) // algebra.multiply(*inner)
    return views.split_axes(keys, [keys.extents[:1], [rest, *inner]])


def _last_below(runs: TensorView, limits: TensorView) -> TensorView:
    """The last position in each sorted run whose key is below the limit, or -1.

    The runs lie along the last axis, on which `limits` has size 1. The other axes broadcast.
    """
    found = build.constant(-1, DataType.Int32, [ONE] * runs.ndim)
    halves = [1 << bit for bit in reversed(range(length_of(runs).bit_length() - 1))]
    for step in (*halves, 1):
        probe = found + step
        key = gathering.take_along(runs, probe, -1) if halves else runs
        found = pointwise.where(key < limits, probe, found)
    return found


def _count_below(runs: TensorView, limits: TensorView) -> TensorView:
    """Counts the keys of [..., run, position] that are below each of the limits [..., limit]."""
    last = _last_below(views.unsqueeze(runs, -3), views.unsqueeze(views.unsqueeze(limits, -1), -1))
    return reductions.sum(views.squeeze(last + 1, -1), -1, dtype=DataType.Int32)


def count_below(keys: TensorView, limits: TensorView) -> TensorView:
    """How many of the sorted keys [batch, length] are below each of the limits [batch, limit]."""
    # As a sum over two halves, the search is stored, and not repeated for every element that uses it.
    return _count_below(in_runs(keys, length_of(keys) // 2), limits)


def _merged(keys: TensorView, run: int, count: int) -> TensorView:
    """Merges each `count` sorted runs into one."""
    runs = in_runs(keys, count, run)
    # Flattening ends the kernel here, where there is one value to store for each key.
    ranks = views.flatten(_count_below(runs, in_runs(keys, count * run)))
    # Ranks rise along a run, so each place can search the runs for the one key that has its rank.
    ranks = views.unsqueeze(views.split_axes(ranks, [runs.extents]), 2)
    runs = views.unsqueeze(runs, 2)
    place = build.along([ONE, ONE, algebra.expr(count * run), ONE, ONE], 2, lambda i: i, DataType.Int32)
    if run > 1:
        nearest = pointwise.maximum(_last_below(ranks, place + 1), 0)
        ranks, runs = (gathering.take_along(x, nearest, -1) for x in (ranks, runs))
    chosen = views.squeeze(pointwise.where(pointwise.eq(ranks, place), runs, 0), -1)
    return views.merge_axes(reductions.sum(chosen, -1, dtype=keys.dtype), [1, 2])


def sort(keys: TensorView) -> TensorView:
    """Sorts each row of [batch, length] in ascending order."""
    run, length = 1, length_of(keys)
    while run < length:
        count = min(length // run, FIRST_MERGE if run == 1 else LATER_MERGES)
        keys, run = _merged(keys, run, count), run * count
    return keys
