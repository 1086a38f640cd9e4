"""What the scheduler does differently for a type."""

import numpy as np
import pytest
from kernels import assert_exact, wide
from typed import values

import tilefuse
from tilefuse import DataType, MatmulParams, ops
from tilefuse.runtime.on_simulator import observe


@pytest.mark.parametrize(("name", "orders"), [("f64", "CC"), ("tf32", "FC")])
def test_plain_loads_of_fragments_have_no_bank_conflicts(name, orders):
    a, b = (np.asarray(values((32, 32), name), order=order) for order in orders)
    params = MatmulParams(cta_tile=(32, 32, 32))
    with observe() as reports:
        got = tilefuse.jit(ops.matmul, device="sim", arch="sm_80", allow_tf32=True, params=params)(a, b)
    assert_exact(got, wide(a) @ wide(b))
    assert reports[0].bank_conflicts["a_smem"] == reports[0].bank_conflicts["b_smem"] == 0


def test_fast_accumulation_does_not_fold(device):
    @tilefuse.jit(device=device)
    def product(a, b, fast):
        return ops.scaled_mm(a, b.T, 2, 1, out_dtype=DataType.Float, use_fast_accum=fast)

    a, b = values((24, 272), "e4m3"), values((16, 272), "e4m3")
    assert_exact(product(a, b, True), 2 * wide(a) @ wide(b).T)
    folds = ["acc_partial" in product.compile(a, b, fast).kernels[0].cuda_code for fast in (False, True)]
    assert folds == [True, False]


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_tf32_rounds_its_factors_to_nearest(device, arch):
    """Tensor cores alone would truncate, which makes every sum of positive terms too small."""
    a = (1 + np.arange(128 * 64).reshape(128, 64) % 16 * 2.0**-13).astype(np.float32)
    got = tilefuse.jit(lambda a, b: a @ b.T, device=device, arch=arch, allow_tf32=True)(
        a, np.eye(64, dtype="f")
    )
    steps = (a.astype(float) - 1) * 2**10
    np.testing.assert_array_equal(
        got, 1 + (np.round(steps) if arch == "sm_90a" else np.floor(steps + 0.5)) / 2**10
    )
