"""Reductions of a product start in its kernel."""

import numpy as np
import pytest
from fusing import compiled, on_both_archs, run
from kernels import ARCHS, BF16, assert_close, assert_compiles_cleanly, assert_exact, integers, normal

import tilefuse
from tilefuse import DataType, MatmulParams, ops

M, N, K = 136, 600, 24
F32 = DataType.Float


def wide_product(x, w):
    return ops.matmul(x, w.T, out_dtype=F32)


def bias_gradient(x, w, matrix, **_):
    d = (x @ w.T) * ops.sigmoid(matrix)
    return d, ops.sum(d, 0, dtype=F32)


def statistics(x, w, **_):
    y = wide_product(x, w)
    return y, ops.mean(y, 0), ops.var(y, 0)


def logsumexp_by_hand(x, w, row, **_):
    y = wide_product(x, w) + row
    largest = ops.amax(y, -1, keepdim=True)
    return ops.log(ops.exp(y - largest).sum(-1, keepdim=True)) + largest


REDUCTIONS = {
    "row_sums": lambda x, w, **_: ops.sum(wide_product(x, w), 1),
    "column_maxima": lambda x, w, row, **_: ops.amax(ops.relu(x @ w.T + row), 0),
    "logsumexp": lambda x, w, **_: ops.logsumexp(wide_product(x, w), 1),
    "logsumexp_by_hand": logsumexp_by_hand,
    "column_logsumexp": lambda x, w, **_: ops.logsumexp(wide_product(x, w), 0),
    "statistics": statistics,
    "row_variance": lambda x, w, **_: ops.var(wide_product(x, w) + 100, 1),
    "absolute_maximum": lambda x, w, **_: (y := x @ w.T, ops.amax(abs(y))),
    "weighted": lambda x, w, matrix, **_: ops.sum(wide_product(x, w) * matrix, 1),
    "norm_parameters": lambda x, w, matrix, **_: (d := wide_product(x, w), (d * matrix).sum(0), d.sum(0)),
    "rounded": lambda x, w, **_: ops.logsumexp(ops.cast(x @ w.T, DataType.BFloat16), 1),
    "batched": lambda x, w, **_: (y := wide_product(x.reshape(2, -1, K), w), y.sum((0, 1))),
    "transposed": lambda x, w, **_: ops.amin(wide_product(x, w).T, 1),
    "siblings": lambda x, w, **_: (wide_product(x, w[:296]).sum(0), wide_product(x, w[296:592]).amax(0)),
}


def inputs():
    shapes = {"x": (M, K), "w": (N, K), "row": (N,), "matrix": (M, N)}
    return [normal(shape, scale=K**-0.25) for shape in shapes.values()]


def positional(function):
    return lambda x, w, row, matrix: function(x=x, w=w, row=row, matrix=matrix)


@on_both_archs("name", REDUCTIONS)
def test_the_product_is_not_read_back(name, arch, device):
    program = run(positional(REDUCTIONS[name]), *inputs(), device=device, arch=arch, kernels=2)
    assert "fused: reductions of the product" in program.explain()


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_a_bias_gradient_sums_the_very_values_that_are_stored(arch, device):
    x, w, _, matrix = inputs()
    program = tilefuse.jit(bias_gradient_of, device=device, arch=arch, fuse="always").compile(x, w, matrix)
    assert len(program.kernels) == 2 and "fused: reductions of the product" in program.explain()
    stored, sums = program(x, w, matrix)
    assert_close(stored, program.reference(x, w, matrix)[0])
    # Not the reference's sums: a term that lies near a tie may round the other way there.
    assert_close(sums, stored.astype(np.float64).sum(0))


@pytest.mark.parametrize(
    "params",
    [
        MatmulParams(cta_tile=(128, 128, 64), schedule="pingpong", cluster=(1, 2)),
        MatmulParams(cta_tile=(128, 128, 64), warp_tile=(64, 64, 64), schedule="pipelined"),
        MatmulParams(cta_tile=(64, 128, 32), split_k=3),
        MatmulParams(cta_tile=(64, 256, 32), split_k_mode="stream"),
        MatmulParams(cta_tile=(32, 128, 64), smem_epilogue=False),
    ],
    ids=["pingpong", "four_warpgroups", "split", "stream", "swapped"],
)
def test_reductions_take_every_schedule(params, device):
    def sums(x, w):
        y = wide_product(x, w)
        return y, y.sum(0), y.amax(1), y.sum()

    program = run(
        sums,
        integers((M, K)),
        integers((N // 2, K)),
        device=device,
        params=params,
        kernels=None,
        compare=assert_exact,
    )
    assert "temporary" in program.explain()
    assert sum(len(kernel.name) > 80 for kernel in program.kernels) == 1


@pytest.mark.parametrize("arch", ARCHS)
def test_batch_norm_statistics_come_out_beside_a_convolution(arch, device):
    def layer(x, w):
        y = ops.conv2d(x, w, padding=1)
        wide = ops.cast(y, F32)
        return y, ops.mean(wide, (0, 2, 3)), ops.var(wide, (0, 2, 3), correction=0)

    x, w = integers((3, 7, 5, 16)).transpose(0, 3, 1, 2), integers((24, 3, 3, 16)).transpose(0, 3, 1, 2)
    run(layer, x, w, device=device, arch=arch, kernels=2)


def test_the_phases_of_a_transposed_convolution_overhang_and_must_not_be_summed(device):
    def layer(x, w):
        y = ops.conv_transpose2d(x, w, padding=1, stride=2)
        return y, ops.sum(y, (0, 2, 3), dtype=F32)

    run(
        layer,
        integers((2, 16, 4, 5)),
        integers((16, 16, 3, 3)),
        device=device,
        kernels=None,
        compare=assert_exact,
    )


def test_a_sibling_that_is_only_reduced_with_a_fixed_number_of_rows(device):
    def both(x, w, v):
        return x @ w.T, wide_product(x, v).sum(1), x.reshape(26, 5, K)

    run(both, integers((130, K)), integers((5, K)), integers((5, K), seed=1), device=device, kernels=3)


def test_as_many_parts_as_elements(device):
    params = MatmulParams(cta_tile=(32, 32, 32), warp_tile=(16, 32, 32))
    x, w = integers((2, K)), integers((40, K))
    options = {"device": device, "arch": "sm_80", "params": params, "compare": assert_exact}
    run(lambda x, w: wide_product(x.reshape(2, K), w).sum(0), x, w, kernels=2, **options)


def test_infinities_and_nan_are_as_in_one_pass(device):
    def masked(x, w, mask):
        return ops.logsumexp(wide_product(x, w) + mask, 1)

    mask = np.zeros((8, N), np.float32)
    mask[0], mask[1, :512], mask[2, 5], mask[3, 590], mask[4], mask[5, 300:] = (
        -np.inf,
        -np.inf,
        np.inf,
        np.nan,
        -1e4,
        -np.inf,
    )
    mask[5, :300] = -200
    run(masked, normal((8, K)), normal((N, K)), mask, device=device, kernels=2)


def test_squared_deviations_of_infinities_are_as_in_one_pass(device):
    def deviations(x, w, mask):
        y = wide_product(x, w) + mask
        return ops.sum((y - ops.clamp(ops.amax(y, 1, True), max=9)) ** 2, 1), ops.var(y, 1)

    mask = np.zeros((8, 4500), np.float32)  # too long to be held whole
    mask[0, 5], mask[1, 590], mask[2, 3:5], mask[3, 7] = np.inf, -np.inf, (np.inf, -np.inf), np.nan
    run(deviations, normal((8, K)), normal((4500, K)), mask, device=device, kernels=2, arch="sm_80")


def test_a_long_column_sum_is_fused_and_compiles_cleanly():
    x, w, matrix = (np.empty(shape, BF16) for shape in [(8192, 768), (3072, 768), (8192, 3072)])
    program = compiled(bias_gradient_of, x, w, matrix)
    assert len(program.kernels) == 2, program.explain()
    assert_compiles_cleanly(program.kernels[0])
    assert "the option fuse is 'never'" in compiled(bias_gradient_of, x, w, matrix, fuse="never").explain()


def bias_gradient_of(x, w, matrix):
    return bias_gradient(x, w, matrix)
