"""Pointwise work on an operand happens on its way to the tensor cores."""

import ml_dtypes
import numpy as np
import pytest
from fusing import compiled, on_both_archs, run
from kernels import ARCHS, BF16, F16, assert_compiles_cleanly, assert_exact, integers, normal, stored

import tilefuse
from tilefuse import DataType, MatmulParams, TensorSpec, ops

M, N, K = 72, 88, 104

# None of them is zero at zero, so a ragged K shows whether padding stays zero.
PROLOGUES = {
    "left": lambda x, w, y, row: (x + 1) @ w.T,
    "right": lambda x, w, y, row: x @ (ops.relu(w) - 1).T,
    "two_matrices": lambda x, w, y, row: (x * y + row) @ w.T,
    "infinite_past_k": lambda x, w, y, row: (2 / (abs(x) * 0 + row * row / (row * row))) @ w.T,
    "batched": lambda x, w, y, row: ops.linear((x - y + 2).reshape(2, -1, K), w),
    "siblings": lambda x, w, y, row: ((z := x + row) @ w[:40].T) + z @ w[40:80].T,
    "reduced": lambda x, w, y, row: ops.amax((x + 1) @ w.T, 1),
}


def inputs():
    return integers((M, K)), integers((N, K)), integers((M, K), seed=1), integers((K,)) * BF16(2) + BF16(1)


@on_both_archs("name", PROLOGUES)
def test_an_operand_is_computed_in_the_kernel(name, arch, device):
    program = run(PROLOGUES[name], *inputs(), device=device, arch=arch, compare=assert_exact)
    assert "fused: the work on an operand" in program.explain()


@on_both_archs("dtype", [BF16, np.float32, np.int8])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_any_type_and_layout_can_be_cast_on_the_way(dtype, order, arch, device):
    x, w = stored(integers((M, K), dtype), order), integers((N, K), F16)
    run(lambda x, w: ops.cast(x, DataType.Half) @ w.T, x, w, device=device, arch=arch, compare=assert_exact)


@pytest.mark.parametrize("arch", ARCHS)
def test_a_norm_leaves_only_its_statistics_in_memory(arch, device):
    x, w, gain = normal((M, K)), normal((N, K)), normal((K,))
    program = run(
        lambda x, w, g: ops.rms_norm(x, [K], g) @ w.T,
        x,
        w,
        gain,
        device=device,
        arch=arch,
        kernels=2,
        compare=loosely,
    )
    assert "the prologue of" in program.explain()


def loosely(got, expected):
    np.testing.assert_allclose(got.astype(float), expected.astype(float), rtol=0.02, atol=0.1)


@pytest.mark.parametrize("arch", ARCHS)
def test_a_convolution_s_padding_stays_zero(arch, device):
    def layer(x, w, shift):
        return ops.conv2d(ops.relu(x + shift.reshape(-1, 1, 1)), w, padding=1)

    x, w = (
        integers((2, 6, 5, 64)).transpose(0, 3, 1, 2),
        integers((24, 3, 3, 64), limit=1).transpose(0, 3, 1, 2),
    )
    run(layer, x, w, integers((64,)), device=device, arch=arch, compare=assert_exact)


def dequantized(q, scale, zero):
    n, groups = scale.shape
    grouped = ops.cast(q, scale.dtype).reshape(n, groups, -1)
    return ((grouped - zero.unsqueeze(-1)) * scale.unsqueeze(-1)).reshape(q.shape)


def from_words(words, scale, zero):
    """Eight unsigned values in each int32, unpacked by hand."""
    shifts = ops.arange(8, dtype=DataType.Int32) * 4
    return dequantized(((words.unsqueeze(-1) >> shifts) & 15).flatten(1), scale, zero)


@pytest.mark.parametrize("m", [2, 72])
@on_both_archs("dtype, group", [(ml_dtypes.int4, 128), (ml_dtypes.uint4, 32), (np.int8, 64), (np.int32, 128)])
def test_quantized_weights_are_plain_arithmetic(dtype, group, m, arch, device):
    k, rng = 384, np.random.default_rng(0)
    if dtype is np.int32:
        q, weights = rng.integers(-(2**31), 2**31, (N, k // 8)).astype(dtype), from_words
    else:
        limits = ml_dtypes.iinfo(dtype)
        q, weights = rng.integers(limits.min, limits.max + 1, (N, k)).astype(dtype), dequantized
    scale, zero = (2.0 ** rng.integers(-2, 1, (N, k // group))).astype(BF16), integers((N, k // group))

    def linear(x, q, scale, zero):
        return ops.matmul(x, weights(q, scale, zero).T, out_dtype=DataType.Float)

    run(linear, integers((m, k)), q, scale, zero, device=device, arch=arch, compare=assert_exact)


@pytest.mark.parametrize(
    "params",
    [
        MatmulParams(cta_tile=(64, 64, 64), schedule="pingpong", cluster=(2, 1)),
        MatmulParams(cta_tile=(64, 32, 64), warp_tile=(64, 32, 32), schedule="pipelined"),
        MatmulParams(cta_tile=(128, 32, 32), split_k_mode="stream", cluster=(1, 2)),
    ],
    ids=["pingpong", "slices_of_k", "stream"],
)
def test_a_prologue_takes_every_schedule(params, device):
    run(PROLOGUES["two_matrices"], *inputs(), device=device, params=params, compare=assert_exact)


def test_the_cost_model_cuts_out_work_that_every_tile_would_repeat():
    def activated(x, w):
        return ops.gelu(x) @ w.T

    x = np.empty((8192, 1024), BF16)
    wide, narrow = compiled(activated, x, np.empty((8192, 1024), BF16)), compiled(activated, x, x[:64])
    assert (len(wide.kernels), len(narrow.kernels)) == (2, 1)
    assert "the cost model expects separate kernels to be faster" in wide.explain()
    assert_compiles_cleanly(*narrow.kernels)


def test_decoding_with_int4_weights_is_one_kernel():
    q, scale = tilefuse.TensorSpec((14336, 4096), DataType.Int4), np.empty((14336, 32), BF16)
    program = compiled(lambda x, *w: x @ dequantized(*w).T, np.empty((16, 4096), BF16), q, scale, scale)
    assert_compiles_cleanly(*program.kernels)


def test_two_products_share_the_cost_of_a_cut():
    """Each alone would gain by its prologue, in a pipeline of two stages."""

    def gradients(logits, wide, lse, x, w):
        d = ops.cast(wide - ops.exp(logits - lse), DataType.BFloat16)
        return d.T @ x, d @ w

    shapes = (4096, 65536), (4096, 65536), (4096, 1), (4096, 512), (65536, 512)
    specs = [
        TensorSpec(s, DataType.Float if n in (1, 2) else DataType.BFloat16) for n, s in enumerate(shapes)
    ]
    program = tilefuse.jit(gradients).compile(*specs, arch="sm_90a")
    assert [kernel.params is None for kernel in program.kernels] == [True, False, False]
