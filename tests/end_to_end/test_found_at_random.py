"""Fusions that random testing once broke, cut down to what matters."""

import pytest
from kernels import ARCHS
from random_fusions import check, tensor

from tilefuse import ops


@pytest.fixture(params=ARCHS)
def target(request, device):
    return {"device": device, "arch": request.param}


@pytest.mark.parametrize("dtype", ["Float", "Half"])
def test_a_product_whose_summed_axis_only_one_operand_has(target, dtype):
    def function(a, b):
        return [ops.fused_multiply_sum(a, b, [1]), ops.fused_multiply_sum(b, a, [1])]

    check(function, [tensor([1, 4, 64], dtype), tensor([31, 1, 1], dtype)], **target)


def test_views_that_cancel_only_within_the_range_of_their_axes(target):
    def function(x, w):
        turned = x.permute(4, 3, 2, 1, 0)
        return [ops.linear(ops.cast(turned, w.dtype), w), turned != 0]

    inputs = [tensor([1, 1, 30, 2, 7], "Float8_e4m3fn", offset=2), tensor([1, 1], "BFloat16")]
    check(function, inputs, **target)


@pytest.mark.parametrize("shape", [[32, 64], [1, 32, 64], [3, 1, 64], [8, 4, 1, 64]], ids=str)
def test_results_of_a_product_that_differ_by_axes_of_size_one(target, shape):
    def function(a, b):
        product = a @ b
        return [product, ops.unsqueeze(product, 1) + 1, ops.squeeze(product) * 2]

    check(function, [tensor(shape, "Half"), tensor([64, 16], "Half")], **target)


def test_a_normalization_whose_vectors_cross_the_ends_of_its_rows_axes(target):
    def function(x):
        return [ops.log_softmax(x, 0)]

    check(function, [tensor([72, 3, 1, 16, 3], "BFloat16")], **target)


def test_a_product_with_more_axes_than_tma_has(target):
    inputs = [tensor([2, 3, 2, 3, 8, 16], "Half"), tensor([2, 3, 2, 3, 16, 8], "Half")]
    check(lambda a, b: [a @ b], inputs, **target)


def test_a_residual_that_two_results_reach_through_different_views(target):
    def function(x, w, residual, index, scale, v):
        y = residual + ops.linear(x, w)
        heads = ops.unflatten(y, 1, [4, 16])
        weights = ops.softmax(heads * scale, 0) + ops.arange(2)
        return [ops.gather(y, 2, index), heads @ heads.mT, ops.einsum("abcdef,aczf->cbdef", weights, v)]

    inputs = [
        tensor([1, 64, 8, 2, 4], "BFloat16"),
        tensor([2, 4], "BFloat16", steps=[3, 1], seed=1),
        tensor([1, 64, 8, 2, 2], "BFloat16", seed=2),
        tensor([1, 64, 64, 2, 2], "Int32", 8),
        tensor([1, 4, 16, 8, 1, 2], "BFloat16", offset=1, seed=3),
        tensor([1, 16, 5, 2], "BFloat16", pitch=2, seed=4),
    ]
    check(function, inputs, fuse="always", **target)


def test_totals_of_a_product_that_has_one_tile_at_any_size_of_a_held_row(target):
    def function(x, w, gain):
        y = x @ w.T
        return [ops.rms_norm(y, [24], gain), ops.logsumexp(ops.le(y, gain), None)]

    inputs = [tensor(shape, "Half", "quarters") for shape in ([2, 2, 64], [24, 64], [24])]
    check(function, inputs, fuse="always", **target)


@pytest.mark.parametrize("pitch", [0, 1])
def test_operands_that_are_contiguous_along_different_axes_of_the_sum(pitch, target):
    inputs = [tensor([9, 8, 16], "Half"), tensor([8, 8, 16], "Half", order=[0, 2, 1], pitch=pitch, seed=1)]
    check(lambda a, b: [ops.fused_multiply_sum(a[:, None], b[None], [2, 3])], inputs, **target)


def test_a_float64_product_whose_prologue_loads_a_narrower_type(target):
    inputs = [tensor([32, 16], "Double"), tensor([32, 16], "Float", order=[1, 0], seed=1)]
    check(lambda a, b: [a @ b.double().T], inputs, fuse="always", **target)


def test_a_pool_whose_channels_lie_together_only_in_pairs(target):
    def function(dy, w):
        dx = ops.conv_dgrad(dy, w, [1, 32, 9, 7], [2, 2], [0, 1], [1, 1], 16)
        return [ops.sum(dx, [0, 2, 3], keepdim=True), ops.max_pool2d(dx, 3, 1, 0)]

    inputs = [tensor(shape, "Int8", order=[0, 2, 3, 1]) for shape in ([1, 16, 5, 4], [16, 2, 1, 3])]
    check(function, inputs, **target)
