"""Transforms, layouts and shares cover each position exactly once."""

import itertools
from collections import defaultdict

import numpy as np
import pytest

from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import Var
from tilefuse.fusion.schedule.domain import IterDomain, Merge, Split
from tilefuse.fusion.schedule.tile_scheduler import SplitK, Stream, StreamK, even_parts
from tilefuse.schedule import fragment


def value(e, values):
    return int(algebra.evaluate(e, values))


@pytest.mark.parametrize("group", [1, 2, 3, 8])
@pytest.mark.parametrize("is_symbolic", [False, True])
def test_merge_walks_down_each_group_and_has_an_inverse(group, is_symbolic):
    for rows, columns in itertools.product(range(1, 10), range(1, 5)):
        sizes = {Var("rows", lo=1): rows, Var("columns", lo=1): columns}
        outer, inner = map(IterDomain, sizes if is_symbolic else sizes.values())
        whole = IterDomain(outer.extent * inner.extent)
        merge = Merge(outer, inner, whole, group)
        back = merge.backward({whole: whole.index})
        (forth,) = merge.forward({outer: outer.index, inner: inner.index})
        walk = sorted(np.ndindex(rows, columns), key=lambda at: (at[0] // group, at[1], at[0]))
        for i, (row, column) in enumerate(walk):
            assert [value(e, sizes | {whole.var: i}) for e in back] == [row, column]
            assert value(forth, sizes | {outer.var: row, inner.var: column}) == i


@pytest.mark.parametrize("divisor", [1, 4])
@pytest.mark.parametrize("factor_is_inner", [False, True])
def test_split_is_valid_once_at_each_position(divisor, factor_is_inner):
    size = Var("size", lo=divisor, divisor=divisor)
    for factor, count in itertools.product(range(1, 9), range(divisor, 21, divisor)):
        whole, parts = IterDomain(size), [IterDomain(factor), IterDomain(algebra.ceildiv(size, factor))]
        split = Split(whole, *(reversed(parts) if factor_is_inner else parts))
        at = {part: part.index for part in parts}
        (at[whole],) = split.backward(at)
        points = (
            {size: count, parts[0].var: i, parts[1].var: j}
            for i, j in np.ndindex(factor, -(-count // factor))
        )
        reached = [value(at[whole], point) for point in points if value(split.valid(at), point)]
        assert sorted(reached) == list(range(count))


def assert_shares_cover(sharing, visits, sizes, tiles, steps):
    share = sharing.work_item({axis: axis.index for axis in sharing.outputs})
    by_tile, slots = defaultdict(list), []
    for visit in visits:
        found = {name: value(e, sizes | visit) for name, e in vars(share).items()}
        by_tile[found["tile"]].append(found)
    assert sorted(by_tile) == list(range(tiles))
    for tile, parts in by_tile.items():
        covered = [part["first_step"] + step for part in parts for step in range(part["steps"])]
        assert sorted(covered) == list(range(steps))
        assert all(part["parts"] == len(parts) for part in parts)
        if len(parts) > 1:
            assert tile < value(sharing.shared_tiles, sizes)
            assert sorted(part["part"] for part in parts) == list(range(len(parts)))
            assert len({part["first_slot"] for part in parts}) == 1
            slots += [part["first_slot"] + part["part"] for part in parts]
    assert len(set(slots)) == len(slots)
    assert set(slots) <= set(range(value(sharing.slots, sizes)))


TILES, STEPS, WORKERS = (Var(name, lo=1) for name in ("tiles", "steps", "workers"))


@pytest.mark.parametrize("wanted", [1, 2, 3, 7])
def test_split_k_covers_every_step_once(wanted):
    visit = IterDomain(TILES * even_parts(STEPS, wanted)[1])
    sharing = SplitK(IterDomain(TILES), visit, STEPS, wanted)
    for tiles, steps in itertools.product(range(1, 5), range(1, 17)):
        sizes = {TILES: tiles, STEPS: steps}
        visits = [{visit.var: i} for i in range(value(visit.extent, sizes))]
        assert_shares_cover(sharing, visits, sizes, tiles, steps)


@pytest.mark.parametrize("most_parts", [2, 8])
def test_stream_k_covers_every_step_once(most_parts):
    stream, worker = Stream(TILES, STEPS, WORKERS, most_parts), IterDomain(WORKERS)
    visit = IterDomain(stream.visits(worker.index))
    sharing = StreamK(IterDomain(TILES), worker, visit, stream)
    for tiles, steps, workers in itertools.product(range(1, 8), [1, 2, 7, 16], [1, 2, 3, 5]):
        sizes = {TILES: tiles, STEPS: steps, WORKERS: workers}
        visits = [
            {worker.var: w, visit.var: i}
            for w in range(workers)
            for i in range(value(visit.extent, sizes | {worker.var: w}))
        ]
        assert_shares_cover(sharing, visits, sizes, tiles, steps)


@pytest.mark.parametrize("columns", [8, 160, 208, 256])
def test_fragment_is_the_wgmma_accumulator(columns):
    layout = fragment(64, columns, warps=4)
    assert (layout.threads, layout.registers) == (128, columns // 2)
    thread, register = Var("thread", 128), Var("register", columns // 2)
    t, i = np.indices((128, columns // 2))
    row, column = (algebra.evaluate(e, {thread: t, register: i}) for e in layout.element(thread, register))
    np.testing.assert_array_equal(row, 16 * (t // 32) + 8 * (i // 2 % 2) + t % 32 // 4)
    np.testing.assert_array_equal(column, 8 * (i // 4) + 2 * (t % 4) + i % 2)
