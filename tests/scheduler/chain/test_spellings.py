"""Any spelling of attention is one kernel, which stores no scores."""

import math

import numpy as np
import pytest
from attending import SCALE, assert_near, chains, exact, positions, softmax, temporary_bytes
from kernels import ARCHS, BF16, assert_compiles_cleanly, assert_exact, integers, normal, stored, wide

import tilefuse
from tilefuse import DataType, MatmulParams, TensorSpec, ops

Q, K, V = (
    normal((1, 2, length, size), seed=n) for n, (length, size) in enumerate([(70, 16), (150, 16), (150, 24)])
)


def scores(q, k):
    return ops.matmul(q, k.mT, out_dtype=DataType.Float) * SCALE


def by_hand(q, k, v):
    exponentials = ops.exp((s := scores(q, k)) - ops.amax(s, -1, keepdim=True))
    return (exponentials / ops.sum(exponentials, -1, keepdim=True)).to(v.dtype) @ v


def divided_last(q, k, v):
    exponentials = ops.exp((s := scores(q, k)) - ops.amax(s, -1, keepdim=True))
    return ((exponentials.to(v.dtype) @ v) / ops.sum(exponentials, -1, keepdim=True)).to(v.dtype)


def in_one_batch(q, k, v):
    """As PyTorch decomposes it, and with literal sizes."""
    s = (q.flatten(0, 1) @ k.mT.flatten(0, 1)).reshape(1, 2, 70, 150) / 4
    weights = ops.softmax(s, -1, dtype=DataType.Float).to(v.dtype)
    return (weights.flatten(0, 1) @ v.flatten(0, 1)).reshape(1, 2, 70, -1)


SPELLINGS = {
    "softmax": lambda q, k, v: ops.softmax(q @ k.mT * SCALE, -1) @ v,
    "op": lambda q, k, v: ops.scaled_dot_product_attention(q, k, v),
    "by hand": by_hand,
    "divided last": divided_last,
    "logsumexp": lambda q, k, v: ops.exp((s := scores(q, k)) - ops.logsumexp(s, -1, True)).to(v.dtype) @ v,
    "log_softmax": lambda q, k, v: ops.exp(ops.log_softmax(q @ k.mT / 4, -1)) @ v,
    "transposed": lambda q, k, v: (v.mT @ ops.softmax(k @ q.mT * SCALE, -2)).mT,
    "einsum": lambda q, k, v: ops.einsum(
        "bhqk,bhkd->bhqd", ops.softmax(ops.einsum("bhqd,bhkd->bhqk", q, k) * SCALE, -1), v
    ),
    "one batch": in_one_batch,
}


def run(function, *inputs, device, kernels=1, **options):
    program = tilefuse.jit(function, device=device, **options).compile(*inputs)
    assert kernels in (len(program.kernels), None) and chains(program), program.explain()
    return program(*inputs)


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("arch", ARCHS)
def test_a_spelling_is_one_kernel_without_temporaries(spelling, arch, device):
    assert_near(run(SPELLINGS[spelling], Q, K, V, device=device, arch=arch), exact(Q, K, V))
    assert temporary_bytes(SPELLINGS[spelling], Q, K, V, device=device, arch=arch) == 0


@pytest.mark.parametrize(
    ("depth", "width", "dtype"),
    [(16, 256, BF16), (72, 40, np.float16), (256, 256, np.float16), (40, 24, np.float32)],
)
@pytest.mark.parametrize("arch", ARCHS)
def test_head_sizes_and_types(depth, width, dtype, arch, device):
    q, k, v = (normal((1, n, size), dtype, seed=n) for n, size in [(20, depth), (90, depth), (90, width)])
    got = run(ops.scaled_dot_product_attention, q, k, v, device=device, arch=arch)
    assert_near(got, exact(q, k, v, scale=depth**-0.5))


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (2, 0, 1, 3), (1, 0, 2, 3)])
def test_grouped_heads_in_any_order_need_no_copy(order, device):
    def layer(q, k, v, w):
        k, v = (x.unsqueeze(2).expand(-1, -1, 3, -1, -1).flatten(1, 2) for x in (k, v))
        return (ops.softmax(q @ k.mT * SCALE, -1) @ v).transpose(1, 2).flatten(2) @ w

    q, k, v = (stored(normal((2, heads, 40, 16), seed=n), order) for n, heads in enumerate((6, 2, 2)))
    got = run(layer, q, k, v, np.eye(96, dtype=BF16), device=device, kernels=2)
    assert_near(got, exact(q, k.repeat(3, 1), v.repeat(3, 1)).transpose(0, 2, 1, 3).reshape(2, 40, 96))


def test_keys_may_be_contiguous_along_their_positions(device):
    k, v = (stored(normal((1, 2, 152, 16), seed=n), (0, 1, 3, 2)) for n in (1, 2))
    assert_near(run(SPELLINGS["softmax"], Q, k, v, device=device), exact(Q, k, v))


def test_a_new_length_needs_no_new_kernel():
    def codes(rows, lengths, **how):
        function = tilefuse.jit(
            lambda q, k, v: ops.scaled_dot_product_attention(q, k, v, **how), arch="sm_90a"
        )
        shapes = ([(4, 32, rows or n, 64), (4, 8, n, 64), (4, 8, n, 64)] for n in lengths)
        programs = (function.compile(*(TensorSpec(s, DataType.BFloat16) for s in each)) for each in shapes)
        return {tuple(kernel.cuda_code for kernel in program.kernels) for program in programs}

    assert len(codes(None, [17, 128, 197, 1000, 4099, 30000], is_causal=True, enable_gqa=True)) == 1
    assert len(codes(1, [2, 127, 128, 2049, 100_000], enable_gqa=True)) == 1


@pytest.mark.parametrize("scale", [-0.25, 1e4, -1e30, 0.0])
@pytest.mark.parametrize("is_constant", [True, False])
def test_huge_scores_and_negative_scales(scale, is_constant, device):
    def attend(q, k, v, factor):
        return ops.softmax(q @ k.mT * (scale if is_constant else factor), -1) @ v

    q, k = integers((1, 40, 16)), integers((1, 300, 16), seed=1)  # whose scores are exact, with many ties
    v = normal((1, 300, 16))
    assert_near(run(attend, q, k, v, scale, device=device), exact(q, k, v, scale=scale))


@pytest.mark.parametrize("slope", [0.02, -0.02, 1.0])
def test_scores_that_keep_growing_move_the_maximum(slope, device):
    q, k, v = (normal((1, n, 16), np.float16, seed=n) for n in (20, 700, 700))
    bias = np.arange(700, dtype=np.float32) * np.float32(slope)
    got = run(
        lambda q, k, v, b: ops.softmax(scores(q, k) + b, -1).half() @ v,
        q,
        k,
        v,
        bias,
        device=device,
        kernels=None,
    )
    assert_near(got, exact(q, k, v, bias=bias))


def test_exponentials_without_a_maximum_stay_in_a_float16s_range(device):
    def attend(q, k, v):
        exponentials = ops.exp(scores(q, k) + 20)
        return (exponentials / ops.sum(exponentials, -1, keepdim=True)).half() @ v

    q, k, v = (x.astype(np.float16) for x in (Q, K, V))
    assert_near(run(attend, q, k, v, device=device, kernels=2), exact(q, k, v))


def test_soft_capping_alibi_a_bias_and_a_sink(device):
    def attend(q, k, v, slopes, bias, sinks):
        i, j = positions(q, k)
        s = 3 * ops.tanh(scores(q, k) / 3) + slopes[:, None, None] * (j - i) + bias
        s = ops.cat([s, sinks[:, None, None].expand(*s.shape[:-1], 1)], -1)
        return ops.softmax(s, -1)[..., :-1].to(v.dtype) @ v

    slopes, bias, sinks = np.float32([0.05, -0.01]), normal((2, 70, 150)), np.float32([2, 9])
    s = 3 * np.tanh(wide(Q) @ wide(K).mT * SCALE / 3) + wide(bias)
    s += slopes[:, None, None] * (np.arange(150) - np.arange(70)[:, None])
    s = np.concatenate([s, np.broadcast_to(sinks[:, None, None], (1, 2, 70, 1))], -1)
    assert_near(run(attend, Q, K, V, slopes, bias, sinks, device=device), softmax(s)[..., :-1] @ wide(V))


def test_a_row_statistic_may_be_a_result_too(device):
    def attend(q, k, v):
        return ops.softmax(s := scores(q, k), -1).to(v.dtype) @ v, ops.logsumexp(s, -1)

    result, logsumexp = run(attend, Q, K, V, device=device)
    assert_near(result, exact(Q, K, V))
    assert_near(logsumexp, np.log(np.exp(wide(Q) @ wide(K).mT * SCALE).sum(-1)))


def mlp(x, up, down):
    return ops.linear(ops.relu(ops.linear(x, up)), down)


@pytest.mark.parametrize("arch", ARCHS)
def test_two_products_without_a_softmax_are_exact(arch, device):
    x, up, down = (
        integers((3, 50, 16), limit=1),
        integers((200, 16), seed=1, limit=1),
        integers((24, 200), limit=1),
    )
    got = run(mlp, x, up, down, device=device, arch=arch, fuse="always")
    assert_exact(got, np.maximum(wide(x) @ wide(up).T, 0) @ wide(down).T)


@pytest.mark.parametrize(
    ("rows", "width", "fuse", "kernels"),
    [(65536, 64, "auto", 1), (65536, 64, "never", 2), (256, 256, "auto", 2), (65536, 512, "always", 2)],
)
def test_the_cost_model_decides_on_two_products(rows, width, fuse, kernels):
    shapes = (rows, width), (1024, width), (width, 1024)
    program = tilefuse.jit(mlp, arch="sm_90a", fuse=fuse).compile(
        *(TensorSpec(s, DataType.Half) for s in shapes)
    )
    assert len(program.kernels) == kernels


@pytest.mark.parametrize("size", [64, 128, 256])
def test_real_sizes_compile_cleanly_and_softmax_overlaps_the_second_product(size):
    function = tilefuse.jit(
        lambda *qkv: ops.scaled_dot_product_attention(*qkv, is_causal=True), arch="sm_90a"
    )
    (kernel,) = function.compile(*[TensorSpec((4, 16, 4096, size), DataType.BFloat16)] * 3).kernels
    assert_compiles_cleanly(kernel)
    while_it_runs = kernel.kernel_ir.partition("wgmma_wait_1()")[2].partition("wgmma_wait_0()")[0]
    assert "exp2_term" in while_it_runs


def test_parameters_choose_the_tile_where_they_suit_it(device):
    for tile, name in [((64, 64, 64), "64x64_s2"), ((256, 256, 64), "128x128_s2")]:
        params = MatmulParams(cta_tile=tile, stages=2)
        program = tilefuse.jit(SPELLINGS["op"], device=device, arch="sm_90a", params=params).compile(Q, K, V)
        assert name in program.kernels[0].name
        assert_near(program(Q, K, V), exact(Q, K, V))


def test_the_tuner_may_choose_any_of_its_candidates(device, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEFUSE_CACHE_DIR", str(tmp_path))
    assert_near(run(SPELLINGS["op"], Q, K, V, device=device, tune=True), exact(Q, K, V))


def test_explain_and_the_viewer_tell_what_the_kernel_does():
    def attend(q, k, v, ids):
        return ops.softmax(ops.where(ids[:70, None] == ids, scores(q, k), -math.inf), -1).to(v.dtype) @ v

    program = tilefuse.jit(attend, device="sim", arch="sm_90a").compile(Q, K, V, np.arange(150) // 40)
    page = program.view()._repr_html_()
    for phrase in ("never stored", "online softmax", "a table of the tiles to visit"):
        assert phrase in program.explain() and phrase in page
    assert "step_counts: i32" in program.explain() and "not simulated" not in page


def test_scores_that_are_returned_equal_their_maximum_somewhere(device):
    def attend(q, k, v):
        scores = q @ k.mT * SCALE
        top = ops.amax(scores, -1, keepdim=True)
        return ops.exp(scores - top) @ v, scores == top

    q, k, v = (normal((8, n, 32), np.float32, seed=n) for n in (1, 64, 64))
    assert (tilefuse.jit(attend, device=device)(q, k, v)[1].sum(-1) == 1).all()
