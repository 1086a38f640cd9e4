"""Products that share an operand share a kernel."""

import numpy as np
import pytest
from fusing import compiled, on_both_archs, run
from kernels import ARCHS, BF16, assert_compiles_cleanly, assert_exact, integers, normal, stored

import tilefuse
from tilefuse import DataType, MatmulParams, ops
from tilefuse.runtime.on_simulator import observe

M, N, K = 72, 88, 136


def swiglu(x, g, u):
    return ops.silu(x @ g.T) * (x @ u.T)


def two_slices(x, g, u, b, both):
    return ops.gelu(x @ both[:N].T) * (x @ both[N:].T)


def halves(x, g, u, b, both):
    gate, value = ops.chunk(ops.linear(x.reshape(2, -1, K), both, both[:, 0]), 2, -1)
    return ops.silu(gate) * value


GATES = {
    "swiglu": lambda x, g, u, *_: swiglu(x, g, u),
    "tanh_and_biases": lambda x, g, u, b, _: ops.tanh(ops.linear(x, g, b)) * (x @ u.T - b),
    "two_slices": two_slices,
    "halves_of_a_product": halves,
    "every_other_column": lambda x, g, u, b, both: (y := x @ both.T)[:, ::2] * ops.sigmoid(y[:, 1::2]),
    "einsum": lambda x, g, u, *_: ops.einsum("mk,nk->mn", x, u) * ops.sigmoid(ops.einsum("mk,nk->mn", x, g)),
    "shared_on_the_right": lambda x, g, u, *_: ops.relu(g @ x.T) * (u @ x.T),
    "saved": lambda x, g, u, *_: (a := x @ g.T, b := x @ u.T, ops.silu(a) * b),
    "batched": lambda x, g, u, *_: swiglu(x.reshape(2, -1, K), g, u),
}


def inputs():
    shapes = [(M, K), (N, K), (N, K), (N,), (2 * N, K)]
    return [normal(shape, seed=n, scale=K**-0.25) for n, shape in enumerate(shapes)]


@on_both_archs("name", GATES)
def test_a_gate_is_one_kernel_however_it_is_spelled(name, arch, device):
    run(GATES[name], *inputs(), device=device, arch=arch)


def qkv(x, q, k, v):
    return [(x @ w.T).reshape(M, -1, 8).permute(1, 0, 2) for w in (q, k, v)]


@pytest.mark.parametrize("arch", ARCHS)
def test_projections_share_a_kernel_where_their_widths_are_equal(arch, device):
    x, wide = integers((M, K)), integers((2 * N, K))
    q, k, v = (integers((N, K), seed=n) for n in range(3))
    run(qkv, x, q, k, v, device=device, arch=arch, compare=assert_exact)
    run(qkv, x, wide, k, v, device=device, arch=arch, compare=assert_exact, kernels=2)


@pytest.mark.parametrize(
    "params",
    [
        MatmulParams(cta_tile=(128, 64, 64), schedule="pingpong", cluster=(1, 2)),
        MatmulParams(cta_tile=(64, 32, 64), split_k=3),
        MatmulParams(cta_tile=(64, 32, 32), split_k_mode="stream"),
        MatmulParams(cta_tile=(16, 64, 64), schedule="pipelined", smem_epilogue=False),
    ],
    ids=["pingpong", "split", "stream", "swapped"],
)
def test_siblings_take_every_schedule(params, device):
    x, g, u = integers((M, K)), integers((N, K), seed=1), integers((N, K), seed=2)
    run(lambda x, g, u: x @ g.T - x @ u.T, x, g, u, device=device, params=params, compare=assert_exact)


def test_the_common_operand_is_loaded_once():
    x, g, u = (integers((64, 128), seed=n) for n in range(3))
    with observe() as reports:
        tilefuse.jit(swiglu, device="sim", fuse="always", params=MatmulParams(cta_tile=(64, 64, 64)))(x, g, u)
    assert sum(report.global_bytes_read.total() for report in reports) == 3 * x.nbytes


def test_a_repeated_cast_and_a_repacked_weight_do_not_part_siblings(device):
    def gate(x, g, u):
        return (ops.cast(x, DataType.BFloat16) @ g.T) + (ops.cast(x, DataType.BFloat16) @ u.T)

    x, g, u = integers((M, 37), np.float32), integers((N, 37)), integers((N, 37), seed=1)
    program = run(gate, x, g, u, device=device, kernels=None, compare=assert_exact)
    assert sum("gemm" in kernel.name for kernel in program.kernels) == 1


def test_products_that_cannot_share_a_kernel_are_still_right(device):
    x, g, u = integers((N, K)), integers((N, K), seed=1), integers((N, K), seed=2)
    run(swiglu, x, g, stored(u, (1, 0)), device=device, kernels=2)
    run(lambda x, g, u: x @ g.T + (x @ u.T).T, x, g, u, device=device, kernels=2, compare=assert_exact)
    # The last two products make a chain.
    run(lambda x, g: (x @ g.T, x[:, :N] @ (x[:, :N] @ g[:, :N]).T), x, g, device=device, kernels=2)


def test_the_option_and_the_cost_model_decide_and_say_so():
    x, g = np.empty((8192, 1024), BF16), np.empty((2816, 1024), BF16)
    fused = compiled(swiglu, x, g, g)
    assert "fused: products that share an operand, because the cost model expects" in fused.explain()
    assert_compiles_cleanly(*fused.kernels)
    apart = compiled(swiglu, x, g, g, fuse="never")
    assert len(apart.kernels) == 2
    assert "because the option fuse is 'never'" in apart.explain()
    crowded = compiled(swiglu, x, g, g, params=MatmulParams(cta_tile=(128, 256, 64)))
    assert "no kernel has room for it" in crowded.explain()


@pytest.mark.parametrize("is_grouped", [False, True])
def test_siblings_whose_k_is_known_to_be_one_step(is_grouped, device):
    def gate(x, w, offsets):
        x = x.reshape(-1, 24)
        y = ops.grouped_mm(x, w, offsets) if is_grouped else x @ w[0]
        return y[:, :8] * y[:, 8:]

    inputs = integers((40, 24)), integers((2, 24, 16)), np.array([9, 40], np.int32)
    params = MatmulParams() if is_grouped else MatmulParams(split_k_mode="stream")
    run(gate, *inputs, device=device, arch="sm_90a", params=params)
