"""8-bit floats: scales, and partial sums that are promoted to float32."""

import numpy as np
import pytest
from kernels import ARCHS, assert_compiles_cleanly, assert_exact, wide
from typed import TYPES, values

import tilefuse
from tilefuse import DataType, DefinitionError, MatmulParams, ScheduleError, TensorSpec, ops

M, N, K = 40, 136, 400
E4M3 = DataType.Float8_e4m3fn


def scaled_mm(*inputs):
    return ops.scaled_mm(*inputs, out_dtype=DataType.Float)


def powers_of_two(shape):
    return np.exp2(np.random.default_rng([*shape]).integers(-2, 3, shape)).astype(np.float32)


def times(x, scale):
    for d, size in enumerate(x.shape):
        if np.ndim(scale) and scale.shape[d] not in (1, size):
            scale = np.repeat(scale, 128, d).take(range(size), d)
    return wide(x) * scale


@pytest.mark.parametrize(
    ("arch", "of_a", "of_b", "params"),
    [
        ("sm_80", (), (1, 1), None),
        ("sm_90a", (M, 1), (1, N), None),
        *((arch, (M, 4), (4, 2), None) for arch in ARCHS),
        ("sm_90a", (1, 1), (4, N), MatmulParams(cta_tile=(64, 64, 64), split_k=2)),
        ("sm_90a", (M, 4), (1, 2), MatmulParams(split_k=3, split_k_mode="parallel")),
        ("sm_90a", (M, 4), (4, 2), MatmulParams(split_k=5, split_k_mode="parallel")),
    ],
)
def test_scales(device, arch, of_a, of_b, params):
    a, b = values((M, K), "e4m3"), values((N, K), "e5m2").T
    inputs = a, b, powers_of_two(of_a) if of_a else 0.25, powers_of_two(of_b), powers_of_two((N,))
    program = tilefuse.jit(scaled_mm, device=device, arch=arch, params=params).compile(*inputs)
    assert "_gemm_e4m3_e5m2_" in program.kernels[0].name
    assert_exact(program(*inputs), times(a, inputs[2]) @ times(b, inputs[3]) + inputs[4])


def test_a_definition_without_sizes(device):
    with tilefuse.FusionDefinition() as fd:
        tensors = [fd.define_tensor([-1, -1], dtype=dtype) for dtype in [E4M3] * 2 + [DataType.Float] * 2]
        fd.add_output(scaled_mm(*tensors))
    a, b, of_a, of_b = values((M, K), "e4m3"), values((N, K), "e4m3").T, *map(powers_of_two, [(M, 4), (4, 2)])
    (got,) = tilefuse.parse(str(fd)).execute([a, b, of_a, of_b], device=device)
    assert_exact(got, times(a, of_a) @ times(b, of_b))


def test_scales_follow_the_sizes_and_may_be_computed(device):
    @tilefuse.jit(device=device)
    def layer(a, b, of_a, of_b):
        return scaled_mm(a, b.T, ops.amax(of_a, -1), of_b.T * 2)

    for m, n, k in [(20, 144, 256), (1, 16, 272)]:
        a, b = values((m, k), "e4m3"), values((n, k), "e4m3")
        of_a, of_b = powers_of_two((m, -(-k // 128), 3)), powers_of_two((-(-n // 128), -(-k // 128)))
        assert_exact(layer(a, b, of_a, of_b), times(a, of_a.max(-1)) @ times(b, of_b * 2).T)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_89"])
def test_small_terms_survive_beside_a_large_sum(device, arch):
    """In 13 bits, 2**17 would swallow every later term."""
    a, b = np.ones((16, 512), E4M3.numpy), np.full((16, 512), 0.125, E4M3.numpy)
    a[:, :128], b[:, :128] = 32, 32
    b[:, 128:] *= np.arange(384) % 32 == 0
    product = tilefuse.jit(lambda a, b: scaled_mm(a, b.T, 1, 1), device=device, arch=arch)
    assert_exact(product(a, b), np.full((16, 16), 2**17 + 1.5))


def test_a_saturated_result_and_its_absolute_maximum(device):
    def layer(a, b, scale):
        y = scaled_mm(a, b.T, scale, 1)
        return ops.cast(y, E4M3), ops.amax(ops.abs(y))

    a, b = values((M, 64), "e4m3"), values((48, 64), "e4m3")
    y, largest = tilefuse.jit(layer, device=device)(a, b, 8.0)
    exact = 8 * wide(a) @ wide(b).T
    assert_exact(y, np.clip(exact, -448, 448))
    assert largest == np.abs(exact).max() > 448


@pytest.mark.parametrize("name", ["e4m3", "e5m2"])
def test_widening_keeps_every_value(device, name):
    every = np.zeros((256, 32), np.uint8)
    every[np.arange(256), np.arange(256) % 32] = np.arange(256)
    a, b = every.view(TYPES[name].numpy), np.ones((8, 32), TYPES[name].numpy)
    product = tilefuse.jit(
        lambda a, b: ops.matmul(a, b.T, out_dtype=DataType.Float), device=device, arch="sm_80"
    )
    with np.errstate(invalid="ignore"):
        assert_exact(product(a, b), wide(a) @ wide(b).T)


def test_a_large_kernel_with_block_scales_does_not_spill():
    specs = [TensorSpec((4096, 4096), E4M3, strides) for strides in [(4096, 1), (1, 4096)]]
    specs += [TensorSpec(shape, DataType.Float) for shape in [(4096, 32), (32, 32)]]
    (kernel,) = tilefuse.jit(scaled_mm, device="sim").compile(*specs).kernels
    assert_compiles_cleanly(kernel)
    with pytest.raises(ScheduleError, match="need a k that divides 128"):
        tilefuse.jit(scaled_mm, device="sim", params=MatmulParams(cta_tile=(64, 64, 256))).compile(*specs)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (
            lambda x, s: ops.scaled_mm(s, s.T, 1.0, 1.0),
            r"one is Float.*ops.cast\(x, DataType.Float8_e4m3fn\)",
        ),
        (lambda x, s: ops.scaled_mm(x, x.T, s, 1.0), "Along K it needs 1 or 4 elements"),
        (lambda x, s: ops.scaled_mm(x, x.T, 1.0, s[:1]), "Along N it needs 1 or 40 elements"),
        (lambda x, s: ops.scaled_mm(x, x.T, s[:, 0], 1.0), r"write scale_a\[:, None\]"),
        (lambda x, s: ops.scaled_mm(x, x.T, 1.0, s > 0), r"ops.cast\(scale_b, DataType.Float\)"),
        (lambda x, s: ops.scaled_mm(x, x, 1.0, 1.0), "cannot be multiplied"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(DefinitionError, match=message):
        tilefuse.jit(mistake, device="sim")(values((M, K), "e4m3"), powers_of_two((M, 3)))
