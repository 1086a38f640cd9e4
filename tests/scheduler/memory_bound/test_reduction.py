import itertools
import re

import ml_dtypes
import numpy as np
import pytest
from scheduling import check, integers, reports, traffic

import tilefuse
from tilefuse import DataType, TensorSpec, ops
from tilefuse.runtime import cache

BF16 = ml_dtypes.bfloat16
AXES = [axes for count in (1, 2, 3) for axes in itertools.combinations(range(3), count)]


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
@pytest.mark.parametrize("axes", AXES, ids=str)
def test_a_sum_over_any_axes(device, axes, order):
    x = integers(5, 19, 24).transpose(order)
    program = check(lambda x: ops.sum(x, axes), x, device=device, kernels=1)
    np.testing.assert_array_equal(program(x), x.sum(axes))


@pytest.mark.parametrize(("shape", "dim"), [((1100, 40), 0), ((2, 70001), 1), ((300, 301), None)])
@pytest.mark.parametrize("function", [ops.sum, ops.amax])
def test_a_long_reduction_with_few_results_is_split(device, function, shape, dim):
    x = integers(*shape, dtype=np.float16) / 64 - 1 / 16  # negative, so that padding must not count
    program = check(lambda x: function(x, dim), x, device=device, kernels=2)
    assert re.search(r"partial\w*: f32.* in temporary", program.explain())
    assert "too long for one block" in program.explain()


@pytest.mark.parametrize("length", [2, 8, 77, 768, 1000, 5000])
def test_softmax_reads_its_row_once(device, length):
    x = integers(5, length, dtype=BF16)
    check(lambda x: ops.softmax(x, -1), x, device=device, kernels=1, tolerance=2**-8)
    assert traffic(lambda x: ops.softmax(x, -1), x) == (x.nbytes, x.nbytes)


def test_a_row_that_does_not_fit_is_read_in_passes(device):
    x = integers(2, 40000)
    check(lambda x: ops.softmax(x, -1), x, device=device, kernels=1, tolerance=1e-6)
    assert traffic(lambda x: ops.softmax(x, -1), x) == (3 * x.nbytes, x.nbytes)


@pytest.mark.parametrize(
    "function", [lambda x: ops.softmax(x, -1), lambda x: ops.log_softmax(x, -1).amax(-1)]
)
def test_rows_that_would_overflow_the_l2_get_the_largest_blocks(device, function):
    x, arch = (integers(16, 33001), "sm_87") if device == "sim" else (integers(600, 50257), None)
    program = check(function, x, device=device, arch=arch, kernels=1, tolerance=1e-5)  # sm_87's L2 is small
    assert "_1x1024_" in program.kernels[0].name


ODD_ROWS = {
    "sum": lambda x, y: x.sum(-1),
    "maximum": lambda x, y: (x - 9).amax(-1),  # negative, so that what lies before a row must not count
    "centered": lambda x, y: x - y.amax(-1, keepdim=True) * y[0, 0],
    "two_axes": lambda x, y: x - (x * y).amin((1, 2), keepdim=True),
    "argmax": lambda x, y: ops.argmax(x, -1),
}


@pytest.mark.parametrize("name", ODD_ROWS)
@pytest.mark.parametrize(("length", "dtype"), [(17001, BF16), (16390, np.float16), (16387, np.float32)])
def test_long_rows_of_any_length_move_in_whole_vectors(device, name, length, dtype):
    shape = (3, 3, length // 3 | 1) if name == "two_axes" else (3, 3, length)
    x, y = np.random.default_rng(0).integers(-4, 5, (2, *shape)).astype(dtype)
    x[..., 0], x[..., -1] = np.arange(9).reshape(3, 3), np.arange(9)[::-1].reshape(3, 3)
    program = check(ODD_ROWS[name], x.copy(), y.copy(), device=device, kernels=1)
    assert program.kernels[0].name.endswith(f"_v{16 // x.itemsize}")


def test_a_longer_row_gets_another_kernel(device):
    softmax = tilefuse.jit(lambda x: ops.softmax(x, -1), device=device)
    for length in (96, 128, 136, 2048, 24):
        np.testing.assert_allclose(softmax(np.zeros((3, length), np.float32)), 1 / length, rtol=1e-6)


def test_short_rows_share_a_block():
    (kernel,) = tilefuse.jit(lambda x: ops.softmax(x, -1), device="sim").compile(integers(64, 32)).kernels
    assert kernel.name.endswith("normalization_f32_16x8_v4")


def test_a_residual_norm_with_its_statistics_is_one_kernel(device):
    def norm(x, residual, weight, bias):
        h = x + residual
        return h, ops.layer_norm(h, h.shape[-1:], weight, bias), ops.mean(h, -1)

    inputs = [integers(*shape, seed=n) for n, shape in enumerate([(2, 5, 200)] * 2 + [(200,)] * 2)]
    check(norm, *inputs, device=device, kernels=1, tolerance=1e-5)


def test_a_norm_over_several_axes_of_a_sliced_input(device):
    x = integers(6, 7, 24)[:, :5, :20]
    check(lambda x: ops.layer_norm(x, x.shape[1:]), x, device=device, kernels=1, tolerance=1e-5)


@pytest.mark.parametrize("shape", [(50, 40), (1100, 12)])
def test_a_norm_down_the_columns(device, shape):
    check(lambda x: ops.softmax(x, 0), integers(*shape), device=device, tolerance=1e-6)


def test_reductions_of_one_input_share_its_load(device):
    def moments(x):
        return ops.sum(x, 1), ops.sum(x * x, 1), ops.argmax(x, 1)

    x = integers(7, 300)
    check(moments, x, device=device, kernels=1)
    assert traffic(moments, x)[0] == x.nbytes


@pytest.mark.parametrize("axes", [1, 2, (0, 1)], ids=str)
def test_gathered_rows_are_summed_in_vectors(device, axes):
    table, indices = integers(9, 21, dtype=BF16), np.arange(15).reshape(3, 5) % 9
    program = check(lambda t, i: ops.embedding(i, t).sum(axes), table, indices, device=device, kernels=1)
    assert program.kernels[0].name.endswith("_v8")


def test_a_loss_gathers_from_its_own_row(device):
    x, target = integers(6, 100), np.arange(6).reshape(6, 1) * 17
    check(
        lambda x, t: ops.gather(ops.log_softmax(x, 1), 1, t),
        x,
        target,
        device=device,
        kernels=1,
        tolerance=1e-6,
    )


def test_nan_survives_a_maximum(device):
    x = integers(4, 257)
    x[2, 256] = np.nan
    np.testing.assert_array_equal(tilefuse.jit(lambda x: ops.amax(x, 1), device=device)(x), x.max(1))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
def test_a_product_without_tensor_cores(device, orders, dtype):
    a = np.asarray(integers(70, 36, dtype=dtype), order=orders[0])
    b = np.asarray(integers(36, 52, dtype=dtype, seed=1), order=orders[1])
    program = check(lambda a, b: ops.relu(a @ b + 1), a, b, device=device, kernels=1)
    np.testing.assert_array_equal(program(a, b), np.maximum(a @ b + 1, 0))


@pytest.mark.parametrize(
    "shapes", [((3, 9, 33), (33, 5)), ((2, 1, 9, 7), (3, 7, 5)), ((33,), (33, 20)), ((4, 4100), (4100, 6))]
)
def test_batched_thin_and_deep_products(device, shapes):
    check(lambda a, b: a @ b, *(integers(*shape, dtype=np.int32) for shape in shapes), device=device)


@pytest.mark.parametrize("order", "CF")
def test_a_product_has_no_bank_conflicts(order):
    a = np.asarray(integers(64, 64, dtype=np.int32), order=order)
    (report,) = reports(lambda a, b: a @ b, a, a.copy(order))
    assert not report.bank_conflicts


@pytest.mark.parametrize("length", [4096, 24576, 32768, 50257, 50304])
@pytest.mark.parametrize("norm", [lambda x: ops.softmax(x, -1), lambda x: ops.layer_norm(x, x.shape[-1:])])
def test_norms_do_not_spill(norm, length):
    (kernel,) = (
        tilefuse.jit(norm, device="sim").compile(TensorSpec((4096, length), DataType.BFloat16)).kernels
    )
    assert " 0 bytes spill stores" in cache.binary(kernel.cuda_code, "sm_90a").log
