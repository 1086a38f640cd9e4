"""Sizes and positions beyond 32 bits, in kernels whose tensors are small."""

import numpy as np
import pytest

import tilefuse
from tilefuse import ops

CASES = {
    "a square": (100_000, lambda x, n: x * (n * n), lambda x, n: x * n * n),
    "a size": (2**40, lambda x, n: x + n, lambda x, n: x + n),
    "a step": (2**30, lambda x, n: x + ops.arange(0, 4 * 2**30, 2**30), lambda x, n: x + np.arange(4) * n),
    "an index": (2**40 + 1, lambda x, n: x[n % 4 :], lambda x, n: x[1:]),
}


@pytest.mark.parametrize("case", CASES)
def test_arithmetic_on_sizes_does_not_overflow(device, case):
    size, ours, theirs = CASES[case]
    function = tilefuse.jit(lambda x, y: ours(x, y.shape[0]), device=device)
    x = np.arange(4)
    np.testing.assert_array_equal(function(x, np.broadcast_to(np.float32(1), size)), theirs(x, size))
