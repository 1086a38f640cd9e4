"""A cut after a matmul falls where the fewest bytes go through memory, if no value can overflow there."""

import ml_dtypes
import numpy as np
import pytest

import tilefuse
from tilefuse import ops


@pytest.mark.parametrize(
    ("dtype", "is_cast", "stored"),
    [(ml_dtypes.bfloat16, False, "bf16"), (np.float16, True, "f16"), (np.float16, False, "f32")],
)
def test_a_widened_product_is_stored_narrow(dtype, is_cast, stored, device):
    def norm_backward(a, b, weight, unit):
        g = (ops.cast(a @ b, a.dtype) if is_cast else a @ b).float() * weight
        return g - g.mean(1, keepdim=True) - unit * (g * unit).mean(1, keepdim=True)

    rng = np.random.default_rng(0)
    inputs = [rng.integers(-3, 4, shape).astype(dtype) for shape in ([24, 16], [16, 40], [40], [24, 40])]
    program = tilefuse.jit(norm_backward, device=device, fuse="never").compile(*inputs)
    product, _rows = program.kernels
    assert f"_f32_{stored}_" in product.name
    np.testing.assert_allclose(program(*inputs), program.reference(*inputs), atol=1e-4)
