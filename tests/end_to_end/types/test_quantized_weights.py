"""4-bit weights with scales: unpacked in pairs, and read in whole words by a product with a vector."""

import numpy as np
import pytest
from kernels import assert_close, assert_exact, integers, normal, wide
from typed import TYPES, values

import tilefuse
from tilefuse import DataType, MatmulParams, ops


def by_groups(w, scale):
    groups = ops.cast(w, scale.dtype).reshape(w.shape[0], -1, 32)
    return (groups * scale[:, :, None]).reshape(w.shape)


def rounded_weights(w, scale):
    return wide((wide(w) * np.repeat(wide(scale), 32, 1)).astype(scale.dtype))


@pytest.mark.parametrize(("name", "floats", "arch"), [("i4", "bf16", "sm_90a"), ("u4", "f16", "sm_80")])
def test_pairs_round_as_single_weights_do(device, name, floats, arch):
    w, scale = values((64, 96), name), normal((64, 3), TYPES[floats].numpy)
    scale[0] = np.float32([2**-24, -(2**-14), 4000])
    x = np.eye(96, dtype=scale.dtype)[::3]
    layer = tilefuse.jit(lambda x, w, s: x @ by_groups(w, s).T, device=device, arch=arch, fuse="always")
    assert "scaled_nibble" in layer.compile(x, w, scale).kernels[0].cuda_code
    assert_exact(layer(x, w, scale), wide(x) @ rounded_weights(w, scale).T)


@pytest.mark.parametrize(("arch", "kind"), [("sm_80", "_packed_rows_"), ("sm_90a", "_gemm_")])
@pytest.mark.parametrize(("name", "floats", "n", "k"), [("i4", "bf16", 21, 1056), ("u4", "f16", 6, 64)])
def test_a_vector_times_two_matrices(device, arch, kind, name, floats, n, k):
    def layer(x, gate, up, scale, bias):
        x = x[None]
        first, second = (ops.matmul(x, by_groups(w, scale).T, out_dtype=DataType.Float) for w in (gate, up))
        return ops.relu(first + bias) * second

    dtype = TYPES[floats].numpy
    gate, up, scale = values((n, k), name), values((n, k), name, 1), normal((n, k // 32), dtype)
    inputs = integers((k,), dtype), gate, up, scale, normal((n,), np.float32)
    program = tilefuse.jit(layer, device=device, arch=arch, fuse="always").compile(*inputs)
    assert [kind in kernel.name for kernel in program.kernels] == [True]
    first, second = (rounded_weights(w, scale) @ wide(inputs[0]) for w in (gate, up))
    assert_close(program(*inputs), (np.maximum(first + inputs[-1], 0) * second)[None])


@pytest.mark.parametrize("k", [64, 40])
def test_integer_rows_whole_words_or_not(device, k):
    w, x = values((2, 5, k), "i4"), values((k,), "u4")
    assert_exact(tilefuse.jit(ops.matmul, device=device)(w, x), wide(w) @ wide(x))


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
@pytest.mark.parametrize(("floats", "rows", "k"), [("bf16", 1, 512), ("bf16", 13, 800), ("f16", 70, 256)])
def test_weights_that_are_repacked_into_words(device, arch, floats, rows, k):
    def layer(x, words, scale):
        return x @ by_groups(ops.unpack_words(words, x.dtype), scale).T

    dtype = TYPES[floats].numpy
    x, w, scale = integers((rows, k), dtype), values((136, k), "i4"), normal((136, k // 32), dtype)
    words = tilefuse.jit(ops.pack_words, device=device)(w)
    program = tilefuse.jit(layer, device=device, arch=arch, fuse="always").compile(x, words, scale)
    assert len(program.kernels) == 1
    assert_close(program(x, words, scale), wide(x) @ rounded_weights(w, scale).T)


def in_words(w, scale, zero):
    return ops.unpack_words(w, scale.dtype).reshape(w.shape[0], -1, 128) * scale[:, :, None]


def with_zero_points(w, scale, zero):
    return scale[:, :, None] * (w.to(scale.dtype).reshape(w.shape[0], -1, 128) - zero[:, :, None])


def tile(m, n, k, warp_k, **more):
    return MatmulParams(cta_tile=(m, n, k), warp_tile=(m, 64, warp_k), **more)


@pytest.mark.parametrize(
    ("weights", "name", "floats", "rows", "k", "params"),
    [
        (in_words, "i4", "bf16", 1, 512, tile(8, 128, 256, 128)),
        (in_words, "i4", "f16", 13, 640, tile(16, 128, 256, 128, split_k=2)),
        (in_words, "i4", "bf16", 40, 1152, tile(32, 64, 256, 128, split_k_mode="stream")),
        (with_zero_points, "u4", "f16", 5, 384, tile(16, 128, 128, 64, schedule="pipelined")),
        (with_zero_points, "i8", "bf16", 16, 1024, tile(16, 64, 128, 128, split_k=2, split_k_mode="cluster")),
    ],
)
def test_with_few_rows_a_group_s_sum_is_scaled_and_no_weight_is_rounded(
    device, weights, name, floats, rows, k, params
):
    def layer(x, w, scale, zero):
        return ops.matmul(x, weights(w, scale, zero).reshape(w.shape[0], -1).T, out_dtype=DataType.Float)

    dtype = TYPES[floats].numpy
    x, w, scale = integers((rows, k), dtype), values((136, k), name), normal((136, k // 128), dtype)
    zero = integers(scale.shape, dtype, limit=3 * (weights is with_zero_points))
    stored = tilefuse.jit(ops.pack_words, device=device)(w) if weights is in_words else w
    jitted = tilefuse.jit(layer, device=device, arch="sm_90a", fuse="always", params=params)
    exact = (wide(w) - np.repeat(wide(zero), 128, 1)) * np.repeat(wide(scale), 128, 1)
    assert_close(jitted(x, stored, scale, zero), wide(x) @ exact.T)


@pytest.mark.parametrize(
    "work",
    [lambda w, s: w * 20000, lambda w, s: w - s * 2**14 * 2**15, lambda w, s: w - 2**17],
    ids=["weights", "zero_points", "number"],
)
def test_work_before_the_scale_is_not_narrowed(device, work):
    def layer(x, w, scale):
        weights = work(w.to(x.dtype).reshape(w.shape[0], -1, 128), scale[:, :, None]) * scale[:, :, None]
        return ops.matmul(x, weights.reshape(w.shape).T, out_dtype=DataType.Float)

    inputs = integers((8, 256), np.float16), values((128, 256), "i4"), np.full((128, 2), 2**-12, np.float16)
    program = tilefuse.jit(layer, device=device, arch="sm_90a", fuse="always").compile(*inputs)
    assert_close(program(*inputs), program.reference(*inputs))


@pytest.mark.parametrize(
    ("shape", "spread"),
    [
        ((2, 4), lambda s: s[:, None, :, None]),
        ((2, 2), lambda s: s[:, :, None].expand(2, 2, 128).reshape(2, 256, 1, 1)),
        ((4, 256), lambda s: s.T[None, :, :, None]),
    ],
    ids=["batch_and_group", "batch_and_rows", "groups_first"],
)
def test_scales_in_any_layout(device, shape, spread):
    def layer(x, w, scale):
        weights = w.to(x.dtype).reshape(2, 256, -1, 128) * spread(scale)
        return ops.matmul(x, weights.flatten(2).transpose(1, 2), out_dtype=DataType.Float)

    inputs = integers((2, 8, 512)), values((2, 256, 512), "i4"), integers(shape)
    program = tilefuse.jit(layer, device=device, arch="sm_90a", fuse="always").compile(*inputs)
    assert_exact(program(*inputs), program.reference(*inputs))


def test_a_cast_keeps_the_rounding_of_each_weight(device):
    def layer(x, w, scale):
        weights = ops.cast(w.to(x.dtype).reshape(w.shape[0], -1, 128) * scale[:, :, None], x.dtype)
        return ops.matmul(x, weights.reshape(w.shape).T, out_dtype=DataType.Float)

    x, w, scale = integers((16, 256)), values((128, 256), "i4"), normal((128, 2))
    jitted = tilefuse.jit(layer, device=device, arch="sm_90a", fuse="always", params=tile(16, 128, 256, 128))
    assert_close(jitted(x, w, scale), wide(x) @ rounded_weights(w, np.repeat(scale, 4, 1)).T)


@pytest.mark.parametrize(
    ("function", "spec", "message"),
    [
        (ops.pack_words, ((4, 32), DataType.Int8), "must be Int4, but they are Int8"),
        (ops.pack_words, ((4, 48), DataType.Int4), "must be a multiple of 32"),
        (lambda w: ops.unpack_words(w, DataType.Half), ((4, 4), DataType.Int), "must be Int32"),
    ],
)
def test_what_words_cannot_hold(function, spec, message):
    with pytest.raises(tilefuse.DefinitionError, match=message):
        tilefuse.jit(function).compile(tilefuse.TensorSpec(*spec), arch="sm_90a")


@pytest.mark.parametrize("widths", [(1024, 512, 256), (4096, 4096, 4096)])
def test_one_row_times_three_matrices_runs_on_the_tensor_cores(widths):
    x, weights = (
        tilefuse.TensorSpec((1, 4096), DataType.BFloat16),
        [tilefuse.TensorSpec((n, 4096), DataType.Int4) for n in widths],
    )
    program = tilefuse.jit(lambda x, ws: [x @ w.to(x.dtype).T for w in ws]).compile(x, weights, arch="sm_90a")
    assert all("_gemm_" in kernel.name for kernel in program.kernels)
