"""A class of dynamic sizes promises only what holds for each of its members."""

import numpy as np

from tilefuse import DataType
from tilefuse.fusion.index.expr import Var
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.tensor import Strided
from tilefuse.scheduler.sizes import SizeClass, dynamic_rows

FUSION = Fusion()
ROWS, OTHER, STRIDE = FUSION.sizes.symbol("rows", 9), FUSION.sizes.symbol("other", 7), Var("stride")
SHIFTED = FUSION.sizes.extent(ROWS - 1)
FUSION.add_input("x", (OTHER, ROWS), DataType.Half, Strided.dense((OTHER, ROWS)))


def class_of(rows, other=7):
    values = {ROWS: rows, OTHER: other, SHIFTED: rows - 1, STRIDE: rows * 6144}
    return values, SizeClass.around(values, FUSION, dynamic_rows(FUSION, 8), 8)


def test_every_member_is_within_its_class():
    for rows, other in np.random.default_rng(0).integers(3, [100_000, 40], (500, 2)).tolist():
        values, found = class_of(rows, other)
        assert all(n <= found[var] and n % found.divisor(var) == 0 for var, n in values.items())
        assert found[ROWS] < 2 * rows and not found.is_exact(ROWS)


def test_sizes_are_equal_in_a_class_only_if_they_are_in_every_member():
    (_, equal), (_, apart) = class_of(40, 40), class_of(40, 48)
    assert equal.are_equal(ROWS, OTHER) and not apart.are_equal(ROWS, OTHER) and equal.key != apart.key


def test_lengths_fall_into_few_classes():
    assert len({class_of(rows)[1].renamed({ROWS: ROWS}).key for rows in range(65, 513)}) == 6
