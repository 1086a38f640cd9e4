"""A norm of a product's rows runs in its kernel, where a block or a cluster can hold a row."""

import numpy as np
import pytest
from fusing import compiled, on_both_archs, run
from kernels import ARCHS, BF16, assert_compiles_cleanly, normal, wide

from tilefuse import DataType, MatmulParams, ops

M, K = 72, 40


def residual_layer_norm(x, w, b, r):
    return ops.layer_norm(x @ w.T + b + r, [w.shape[0]], b, b)


def layer_norm_by_hand(x, w, b, r):
    y = ops.matmul(x, w.T, out_dtype=DataType.Float) + r
    mean = y.mean(-1, keepdim=True)
    scale = ops.rsqrt(((y - mean) ** 2).mean(-1, keepdim=True) + 1e-5)
    return ops.cast((y - mean) * (scale * b), DataType.BFloat16), mean, scale.squeeze(-1)


def norm_gradient(x, w, b, r):
    d = ops.matmul(x, w.T, out_dtype=DataType.Float)
    scaled = d * b
    dx = scaled - scaled.mean(1, keepdim=True) - r * (scaled * r).mean(1, keepdim=True)
    return dx, (d * r).sum(0)


NORMS = {
    "softmax": lambda x, w, b, r: ops.softmax(x @ w.T * 3, -1),
    "log_softmax": lambda x, w, b, r: ops.log_softmax(ops.linear(x, w, b), 1),
    "layer_norm": residual_layer_norm,
    "by_hand": layer_norm_by_hand,
    "rms_norm_and_its_input": lambda x, w, b, r: (y := x @ w.T + r, ops.rms_norm(y, [w.shape[0]], b)),
    "batched": lambda x, w, b, r: residual_layer_norm(x.reshape(2, -1, K), w, b, r.reshape(2, M // 2, -1)),
    "transposed": lambda x, w, b, r: ops.softmax(w @ x.T, 0),
    "gated": lambda x, w, b, r: ops.rms_norm(ops.silu(x @ w.T) * (x @ (w + w).T), [w.shape[0]]),
}


def inputs(n, m=M):
    return [normal(shape, scale=K**-0.25) for shape in [(m, K), (n, K), (n,), (m, n)]]


@on_both_archs("name", NORMS)
def test_a_norm_is_part_of_the_epilogue_however_it_is_spelled(name, arch, device):
    program = run(NORMS[name], *inputs(296), device=device, arch=arch, kernels=1 + (name == "gated"))
    assert "fused: work that needs whole rows" in program.explain()


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("n", [3, 77, 1024])
def test_rows_of_any_length_up_to_1024(n, arch, device):
    has_no_room = n == 1024 and arch.startswith("sm_12")
    cut = {"kernels": 2, "compare": rounded_terms} if has_no_room else {}
    run(residual_layer_norm, *inputs(n, m=19), device=device, arch=arch, **cut)


def rounded_terms(got, expected):
    """A cut rounds the norm's operand. That error remains where the bias cancels the rest."""
    eps = 2**-7
    np.testing.assert_allclose(
        wide(got), wide(expected), rtol=2 * eps, atol=eps / 2 * abs(wide(expected)).max()
    )


@pytest.mark.parametrize(
    "params",
    [
        MatmulParams(cta_tile=(64, 48, 64), schedule="pingpong"),
        MatmulParams(cta_tile=(64, 96, 64), warp_tile=(64, 48, 64), cluster=(2, 2)),
        MatmulParams(cta_tile=(128, 32, 64), schedule="pipelined", persistent=False),
        MatmulParams(cta_tile=(64, 144, 32), split_k=2),
    ],
    ids=["three_blocks", "two_by_two", "five_blocks", "split"],
)
def test_a_cluster_shares_a_row(params, device):
    run(layer_norm_by_hand, *inputs(136, m=300), device=device, params=params)


@pytest.mark.parametrize("arch", ARCHS)
def test_row_and_column_reductions_in_one_kernel(arch, device):
    run(norm_gradient, *inputs(104), device=device, arch=arch, kernels=2)


@pytest.mark.parametrize("arch", ARCHS)
def test_wider_rows_are_cut_and_still_right(arch, device):
    program = run(NORMS["softmax"], *inputs(4104, m=5), device=device, arch=arch, kernels=2, compare=rounded)
    assert "needs whole rows of a matrix product, and no kernel has room" in program.explain()


@pytest.mark.parametrize("merges_first", [False, True])
def test_a_batch_that_is_merged_with_the_rows(merges_first, device):
    def weights(q, k):
        scores = ops.matmul(q, k.mT, out_dtype=DataType.Float)
        return (
            ops.softmax(scores.flatten(0, 1), -1) if merges_first else ops.softmax(scores, -1).flatten(0, 1)
        )

    run(weights, normal((3, 20, 16)), normal((3, 24, 16)), device=device, kernels=1 + merges_first)


def rounded(got, expected):
    np.testing.assert_allclose(got.astype(float), expected.astype(float), rtol=0.1, atol=1e-6)


@pytest.mark.parametrize("arch", ARCHS)
def test_a_transformer_s_norm_compiles_cleanly(arch):
    given = [np.empty(shape, BF16) for shape in [(16384, 768), (768, 768), (768,), (16384, 768)]]
    assert_compiles_cleanly(*compiled(residual_layer_norm, *given, arch=arch, fuse="always").kernels)


def test_a_norm_s_gradient_is_cut_from_a_large_product():
    """Each of its passes would load the norm's input again."""

    def function(g, w, residual, x, mean, scale, gain):
        d = g @ w + residual
        unit, scaled = (x - mean) * scale, d * gain
        dx = scale * (scaled - scaled.mean(1, True) - unit * (scaled * unit).mean(1, True))
        return dx, (d * unit).sum(0), d.sum(0), dx.sum(0)

    m, n = 8192, 768
    given = [np.empty(shape, BF16) for shape in [(m, n), (n, n), (m, n), (m, n), (m, 1), (m, 1), (n,)]]
    assert "the cost model expects separate kernels to be faster" in compiled(function, *given).explain()
