"""Bounds and ranges hold at every point, by brute force."""

import itertools

import pytest

from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import Var
from tilefuse.fusion.index.intervals import bounds, solve

ROW, COLUMN, STEP, TILE = (Var(name) for name in ("row", "column", "step", "tile"))
BOX = {ROW: (TILE * 4, TILE * 4 + 3), COLUMN: (STEP * 3, STEP * 3 + 2)}
CAUSAL = algebra.at_most(COLUMN, ROW)
RANGES = [
    CAUSAL,
    algebra.all_of([CAUSAL, algebra.less(ROW - COLUMN, 5)]),
    algebra.any_of([CAUSAL, algebra.less(COLUMN, 7)]),
    algebra.less(ROW, 9),
    algebra.less(2 * ROW + 3, COLUMN),
    algebra.equal(ROW, COLUMN + 2),
]
OTHERS = [
    algebra.any_of([algebra.less(COLUMN, 2), algebra.less(ROW, COLUMN)]),
    algebra.equal(ROW // 5, COLUMN // 5),
    algebra.less(ROW % 7, COLUMN * ROW),
    algebra.less(algebra.select(CAUSAL, ROW, COLUMN), algebra.maximum(ROW // 2, 6)),
]


def points(condition, tile, step):
    box = itertools.product(range(tile * 4, tile * 4 + 4), range(step * 3, step * 3 + 3))
    return [algebra.evaluate(condition, {ROW: row, COLUMN: column}) for row, column in box]


@pytest.mark.parametrize("condition", RANGES + OTHERS, ids=str)
def test_bounds_enclose_every_point_of_a_box(condition):
    for tile, step in itertools.product(range(6), range(8)):
        must, may = (algebra.evaluate(e, {TILE: tile, STEP: step}) for e in bounds(condition, BOX))
        assert must <= min(points(condition, tile, step)) <= max(points(condition, tile, step)) <= may


@pytest.mark.parametrize("condition", RANGES, ids=str)
def test_a_range_has_exactly_the_steps_that_hold_a_point(condition):
    span = solve(bounds(condition, BOX)[1], STEP, algebra.expr(8))
    for tile in range(6):
        first, end = (algebra.evaluate(e, {TILE: tile}) for e in span)
        assert list(range(first, end)) == [step for step in range(8) if any(points(condition, tile, step))]


def test_two_separate_ranges_are_not_one():
    assert solve(bounds(OTHERS[0], BOX)[1], STEP, algebra.expr(8)) is None
