"""Products on the CUDA cores: float32 in full precision, and the types that have no tensor cores."""

import numpy as np
import pytest
from kernels import assert_compiles_cleanly, assert_exact, integers, normal

import tilefuse
from tilefuse import DataType, MatmulParams, ScheduleError, TensorSpec, ops

F32 = np.float32
LAYOUTS = ["CC", "CF", "FC", "FF"]


def operands(m, n, k, orders="CC", dtype=F32):
    a, b = integers((m, k), dtype), integers((k, n), dtype, seed=1)
    return np.asarray(a, order=orders[0]), np.asarray(b, order=orders[1])


def compiled(function, *inputs, kernels=1, **options):
    program = tilefuse.jit(function).compile(*inputs, **options)
    assert len(program.kernels) == kernels and "_fma_" in program.kernels[0].name
    return program


def test_every_bit_of_an_operand_counts(device):
    a = normal((40, 24), F32)
    np.testing.assert_array_equal(tilefuse.jit(ops.matmul, device=device)(a, np.eye(24, dtype=F32)), a)


@pytest.mark.parametrize("orders", LAYOUTS)
@pytest.mark.parametrize(("shape", "arch"), [((36, 68, 28), "sm_90a"), ((37, 43, 27), "sm_80")])
def test_each_layout_with_an_epilogue(device, arch, orders, shape):
    (a, b), bias = operands(*shape, orders), integers(shape[1:2], F32)
    params = MatmulParams(cta_tile=(32, 64, 8), warp_tile=(32, 64, 8))
    options = {"device": device, "arch": arch, "params": params}
    program = compiled(lambda a, b, bias: ops.relu(a @ b + bias), a, b, bias, **options)
    assert_exact(program(a, b, bias), np.maximum(a @ b + bias, 0))


@pytest.mark.parametrize(
    ("orders", "dtype", "split_k"), [("CF", F32, 1), ("FC", F32, 1), ("CC", F32, 2), ("FF", np.complex64, 1)]
)
def test_a_producer_copies_for_the_others(device, orders, dtype, split_k):
    a, b = operands(36, 44, 68, orders, dtype)
    depth = 64 // a.itemsize
    params = MatmulParams(
        cta_tile=(32, 64, depth), warp_tile=(8, 32, depth), schedule="cooperative", split_k=split_k
    )
    program = compiled(ops.matmul, a, b, device=device, arch="sm_90a", params=params)
    assert "cooperative" in program.kernels[0].name
    np.testing.assert_array_equal(program(a, b), a @ b)


def test_two_results_in_different_orders_and_one_in_place(device):
    (a, b), c = operands(44, 36, 20), integers((44, 36), F32, seed=2)
    expected, other = c + a @ b, np.empty((36, 44), F32)
    tilefuse.jit(lambda a, b, c: (c + (y := a @ b), y.T), device=device)(a, b, c, out=[c, other])
    assert_exact(c, expected)
    assert_exact(other, (a @ b).T)


@pytest.mark.parametrize(
    ("split", "kernels", "name"),
    [
        ({"split_k": 3}, 1, "_serial3_"),
        ({"split_k": 40, "split_k_mode": "serial"}, 1, "_serial40_"),
        ({"split_k_mode": "stream"}, 1, "_stream1_"),
        ({"split_k": 3, "split_k_mode": "parallel"}, 2, "_parallel3_"),
    ],
)
@pytest.mark.parametrize("orders", ["CC", "FF"])
def test_split_k(device, orders, split, kernels, name):
    a, b = operands(36, 20, 150, orders)
    options = {"device": device, "params": MatmulParams(**split), "kernels": kernels}
    program = compiled(lambda a, b: ops.relu(a @ b), a, b, **options)
    assert name in program.kernels[0].name
    assert_exact(program(a, b), np.maximum(a @ b, 0))


@pytest.mark.parametrize(
    ("params", "name"),
    [
        ({"persistent": True, "cta_tile": (16, 32, 8)}, "_persistent_"),
        ({"smem_epilogue": True}, "_staged_"),
        ({"cta_tile": (32, 32, 16), "warp_tile": (16, 32, 8)}, "_warps2x1x2_"),
        ({"cta_tile": (12, 24, 5), "warp_tile": (4, 8, 5), "stages": 1}, "_12x24x5_"),
        # Only tensor cores can do these, and one set of parameters serves every product of a program.
        ({"cluster": (2, 1), "schedule": "pingpong", "persistent": False}, "_c1x1_"),
        ({"split_k_mode": "stream", "split_k": 2, "persistent": False}, "_stream1_"),
    ],
)
def test_other_parameters(device, params, name):
    a, b = operands(36, 44, 40)
    program = compiled(ops.matmul, a, b, device=device, params=MatmulParams(**params))
    (kernel,) = program.kernels
    assert name in kernel.name
    assert_exact(program(a, b), a @ b)
    assert compiled(ops.matmul, a, b, device=device, params=kernel.params).kernels[0].name == kernel.name


PRODUCER = MatmulParams(cta_tile=(32, 64, 16), warp_tile=(8, 32, 16), schedule="cooperative")


@pytest.mark.parametrize(
    ("orders", "params"), [("CC", None), ("FF", None), ("CF", PRODUCER), ("FC", PRODUCER)]
)
def test_a_prologue_runs_on_the_way_to_shared_memory(device, orders, params):
    def layer(a, b, scale):
        y = ops.relu(a * scale) + 1  # which is not zero beyond K
        return y @ b + y

    (a, b), scale = operands(36, 20, 20, orders), integers((20,), F32)
    program = compiled(layer, a, b, scale, device=device, arch="sm_90a", fuse="always", params=params)
    assert_exact(program(a, b, scale), program.reference(a, b, scale))


@pytest.mark.parametrize(
    ("layer", "params"),
    [
        (lambda a, b: ops.exp2(a).T @ b, MatmulParams(split_k=3, split_k_mode="parallel")),
        (lambda a, b: ops.pad(ops.exp2(a[8:]), (0, 0, 4, 4)).T @ b, None),
        (lambda a, b: ops.pad(ops.exp2(a[:, :32]), (4, 4)) @ b, None),
        (lambda a, b: ops.cat([ops.exp2(a[:, :12]), a[:, 12:]], 1) @ b, None),
    ],
)
def test_padding_around_a_prologue_stays_zero(device, layer, params):
    a, b = operands(40, 12, 40)
    program = tilefuse.jit(layer, device=device, fuse="always", params=params).compile(a, b)
    assert "_fma_" in program.kernels[0].name
    assert_exact(program(a, b), program.reference(a, b))


def test_siblings_may_lie_differently(device):
    (x, gate), up = operands(36, 20, 24), np.asfortranarray(integers((24, 20), F32, seed=2))
    program = compiled(lambda x, g, u: ops.relu(x @ g) * (x @ u), x, gate, up, device=device, fuse="always")
    assert_exact(program(x, gate, up), np.maximum(x @ gate, 0) * (x @ up))


@pytest.mark.parametrize(("order", "params"), [("C", None), ("F", MatmulParams(split_k=2))])
def test_a_row_meets_only_its_own_groups_matrix(device, order, params):
    x, w = np.asarray(integers((44, 12), F32), order=order), integers((4, 12, 20), F32)
    ends = np.array([5, 5, 23, 41], np.int32)
    program = compiled(ops.grouped_mm, x, w, ends, device=device, params=params)
    expected = np.zeros((44, 20), F32)
    for matrix, start, end in zip(w, [0, *ends], ends, strict=False):
        expected[start:end] = x[start:end] @ matrix
    assert_exact(program(x, w, ends), expected)


def test_few_tiles_share_a_long_k():
    spec = TensorSpec((64, 1 << 18), DataType.Float)
    params = compiled(lambda a, b: a @ b.T, spec, spec, device="sim", kernels=2).kernels[0].params
    assert (params.split_k_mode, params.split_k > 16) == ("parallel", True)


def test_what_lies_beyond_k_is_not_multiplied(device):
    a, b = np.full((9, 32), np.inf, F32), np.full((32, 12), np.nan, F32)
    a[:, :19], b[:19] = operands(9, 12, 19)
    assert_exact(tilefuse.jit(ops.matmul, device=device)(a[:, :19], b[:19]), a[:, :19] @ b[:19])


@pytest.mark.parametrize("dtype", [np.int16, np.int64])
def test_types_of_other_widths(device, dtype):
    a, b = operands(33, 24, 21, "CC", dtype)
    assert_exact(compiled(ops.matmul, a, b, device=device)(a, b), a @ b)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)], ids=["nchw", "nhwc"])
def test_a_convolution_and_its_epilogue_are_one_kernel(device, order):
    def layer(x, w, bias):
        return ops.relu(ops.conv2d(x, w, bias, stride=(1, 2), padding=1))

    x, w = (
        np.ascontiguousarray(integers(shape, F32).transpose(order)).transpose(np.argsort(order))
        for shape in [(2, 8, 5, 7), (12, 8, 3, 3)]
    )
    bias = integers((12,), F32)
    program = compiled(layer, x, w, bias, device=device)
    assert_exact(program(x, w, bias), program.reference(x, w, bias))


def test_the_largest_tile_does_not_spill():
    spec = TensorSpec((4096, 4096), DataType.Float)
    assert_compiles_cleanly(compiled(lambda a, b: a @ b.T, spec, spec, device="sim").kernels[0])


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"stages": 99}, "99 stages of .* Use stages="),
        ({"cta_tile": (64, 64, 16), "warp_tile": (48, 32, 16)}, "does not divide"),
        ({"warp_tile": (128, 128, 8)}, "registers of sums"),
        ({"warp_tile": (30, 32, 8)}, "multiple of"),
    ],
)
def test_parameters_that_do_not_suit(params, message):
    with pytest.raises(ScheduleError, match=message):
        compiled(ops.matmul, *operands(8, 8, 8), device="sim", params=MatmulParams(**params))
