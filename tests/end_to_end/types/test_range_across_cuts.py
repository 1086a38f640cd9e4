"""Sums that a scale brings back into range must not be stored in a narrow type before it."""

import ml_dtypes
import numpy as np
import pytest

import tilefuse

E4M3 = ml_dtypes.float8_e4m3fn


@pytest.mark.parametrize(("dtype", "value"), [(E4M3, 4), (np.float16, 32)])
def test_a_scaled_product_that_a_later_kernel_reads(dtype, value, device):
    x, scale = np.full((9, 256), value, dtype), np.full((9, 1), 0.01, np.float32)
    function = tilefuse.jit(lambda x, s, v: ((x @ x.T) * s) @ v, device=device)
    np.testing.assert_allclose(function(x, scale, np.eye(9, dtype=np.float32)), 2.56 * value**2, rtol=1e-6)


@pytest.mark.parametrize("factor", [1, 2])
def test_8_bit_sums_that_are_read_in_two_places(factor, device):
    def symmetric(x, s):
        y = x @ x.T if factor == 1 else (x @ x.T) * factor
        return (y * s + y.T * s) / 2

    x, scale = np.full((9, 256), 4, E4M3), np.full((9, 1), 0.01, np.float32)
    np.testing.assert_allclose(tilefuse.jit(symmetric, device=device)(x, scale), 40.96 * factor, rtol=1e-6)
