"""Equal segments of a fusion are scheduled and lowered once."""

import itertools

import numpy as np
import pytest

import tilefuse
from tilefuse import ops


def layers(x, *weights, scales):
    for w, scale in zip(weights, scales, strict=True):
        x = ops.tanh(x @ w * scale)
    return x


@pytest.mark.parametrize(("scales", "distinct"), [((2, 2, 2, 2), 1), ((2, 2, 3, 2), 2)])
def test_layers_share_a_kernel_only_if_they_are_equal(scales, distinct, device):
    """Each layer has other sizes, so the shared kernel must get each one's own."""
    rng, widths = np.random.default_rng(0), [64, 128, 192, 64, 128, 192, 64]
    x = rng.normal(0, 0.2, (16, 64)).astype(np.float16)
    weights = [rng.normal(0, 0.1, shape).astype(np.float16) for shape in itertools.pairwise(widths)]
    params = tilefuse.MatmulParams(cta_tile=(64, 64, 64), stages=3, split_k=1)
    model = tilefuse.jit(lambda x, *w: layers(x, *w, scales=(1, *scales, 1)), device=device, params=params)
    program = model.compile(x, *weights)
    assert len({kernel.cuda_code for kernel in program.kernels[1:-1]}) == distinct
    np.testing.assert_allclose(program(x, *weights), program.reference(x, *weights), atol=2e-2)


def test_the_explanation_names_each_layers_own_tensors_and_sizes():
    def model(x, a, b, c, d):
        return layers(x, a, b, c, d, scales=(2, 2, 2, 2))

    specs = [tilefuse.TensorSpec([16, 16], tilefuse.DataType.Half)] * 5
    lines = tilefuse.jit(model).compile(*specs, arch="sm_90a").explain().splitlines()
    reads = [line for line in lines if "reads" in line]
    assert [line.split()[1] for line in reads] == ["x:", "b:", "c:", "d:"]
    assert "c: f16[b_size1, c_size1]" in reads[2]
    assert next(line for line in lines if line.startswith("3.")).endswith("with the code of kernel 2")
