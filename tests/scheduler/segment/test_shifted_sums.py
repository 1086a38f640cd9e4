"""Sums of `(x - s) ** 2` and of `exp(x - s)` whose `s` is not one statistic for the whole row."""

import numpy as np
import pytest
from fusing import compiled, run
from kernels import ARCHS, integers

from tilefuse import DataType, TensorSpec, ops


def product(x, w):
    return ops.matmul(x, w.T, out_dtype=DataType.Float)


def squared_error(x, w, c):
    return ops.sum((product(x, w) - c) ** 2, 1)


def padded_maximum(x, w, c):
    y = product(x, w)
    return ops.sum((y - ops.pad(ops.amax(y, 1, keepdim=True), [0, y.shape[1] - 1])) ** 2, 1)


def gathered_row(x, w, c):
    y = product(x, w)
    row = ops.argmax(y, 1, keepdim=True) % 2
    return ops.sum((y - ops.gather(c, 0, ops.expand(row, y.shape))) ** 2, 1)


FUNCTIONS = [
    squared_error,
    lambda x, w, c: ops.sum(ops.exp(c - product(x, w)), 1),
    padded_maximum,
    gathered_row,
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_shift_that_varies_along_the_row(function, device):
    inputs = integers((8, 8), limit=1), integers((264, 8), limit=1), integers((8, 264), np.float32)
    run(function, *inputs, device=device, kernels=None)


def test_a_long_row_whose_shift_is_a_sum_for_each_term(device):
    y, c = integers((2, 140_000), np.float32), integers((2, 140_000, 2), np.float32)
    run(lambda y, c: ops.sum((y - ops.sum(c, 2)) ** 2, 1), y, c, device=device, kernels=None)


@pytest.mark.parametrize("arch", ARCHS)
def test_the_squared_error_of_a_large_product_is_fused(arch):
    inputs = [TensorSpec(shape, DataType.BFloat16) for shape in [(8192, 256), (4096, 256), (8192, 4096)]]
    first, second = compiled(squared_error, *inputs, arch=arch).kernels
    assert "gemm" in first.name and "reduction" in second.name
