import re

import ml_dtypes
import numpy as np
import pytest
from scheduling import check, integers, traffic

import tilefuse
from tilefuse import DataType, InputError, TensorSpec, ops
from tilefuse.fusion.index.expr import Var
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import Pointwise
from tilefuse.fusion.ir.tensor import Strided
from tilefuse.fusion.schedule.parallel import ParallelType
from tilefuse.runtime.on_simulator import observe
from tilefuse.scheduler.plan import Options
from tilefuse.scheduler.planner import Planner
from tilefuse.scheduler.sizes import SizeClass

BF16 = ml_dtypes.bfloat16


def test_a_cut_is_explained(device):
    program = check(
        lambda x: ops.sum(x - ops.amax(x, 1, True), 0), integers(20, 30), device=device, kernels=2
    )
    assert "test_segmenter.py" in program.explain()
    assert "reduces other axes than" in program.explain()


def test_a_view_is_never_stored(device):
    def spread(x, y):
        return ops.expand(ops.sum(x, 1, True), y.shape) + y

    x, y = integers(20, 30), integers(20, 50)
    check(spread, x, y, device=device, kernels=2)
    assert traffic(spread, x, y)[1] == y.nbytes + 20 * 4


def test_a_cut_value_that_is_an_output_is_read_back(device):
    def sums(x):
        rows = ops.sum(x, 1)
        return rows, ops.sum(rows, 0)

    assert "temporary" not in check(sums, integers(20, 30), device=device, kernels=2).explain()


def test_a_reshaped_result_needs_no_copy(device):
    def group_norm(x):
        groups = ops.reshape(x, [3, 4, 50])
        return ops.reshape(groups - ops.amax(groups, 2, True), x.shape)

    check(group_norm, integers(3, 8, 25), device=device, kernels=1)


def test_what_follows_cheaply_from_a_stored_value_is_not_stored(device):
    def normalized(a, b):
        y = a @ b
        return y - ops.sum(y * y, 1, True)

    a, b = integers(20, 8), integers(8, 24)
    check(normalized, a, b, device=device, kernels=2)
    assert traffic(normalized, a, b)[1] == 2 * 20 * 24 * 4


def test_dead_temporaries_are_reused(device):
    def alternating(x):
        for step in range(8):
            x = x - ops.amax(x, step % 2, True)
        return x

    text = check(alternating, integers(12, 20), device=device, kernels=8).explain()
    assert "temporary 1" in text
    assert "temporary 2" not in text


def test_views_do_not_multiply_the_work(device):
    def shuffled(x):
        for step in range(14):
            x = ops.maximum(ops.pad(x, [1 << step % 5, 0])[:, :40], x.T) - 1
        return x

    program = check(shuffled, integers(40, 40), device=device)
    assert "too many positions" in program.explain()
    assert sum(kernel.cuda_code.count("maximum_f32(") for kernel in program.kernels) < 300


def test_the_code_grows_linearly_with_the_fusion():
    def lines(steps):
        def chain(x):
            for step in range(steps):
                x = ops.softmax(x, 1) if step % 10 == 9 else ops.tanh(x) + x
            return x

        program = tilefuse.jit(chain, device="sim").compile(integers(8, 64))
        return sum(kernel.cuda_code.count("\n") for kernel in program.kernels)

    assert lines(200) < 13 * lines(20)


def test_an_empty_sum_is_zero(device):
    a, b, bias = integers(12, 0, dtype=BF16), integers(0, 24, dtype=BF16), integers(24, dtype=BF16)
    program = check(lambda a, b, bias: ops.relu(a @ b + bias), a, b, bias, device=device, kernels=1)
    np.testing.assert_array_equal(program(a, b, bias), np.tile(np.maximum(bias, 0), (12, 1)))


def test_the_same_decisions_give_the_same_plan():
    m, n = Var("m", lo=2), Var("n", lo=2)
    fusion, memory = Fusion(), Strided.dense((m, n))
    x = fusion.add_input("x", (m, n), DataType.Half, memory)
    fusion.add_output(fusion.add(Pointwise("neg", (x,)), (m, n), DataType.Half), memory)
    planner = Planner(fusion, Options())

    def kernel(rows, columns):
        (step,) = planner.plan(SizeClass({m: rows, n: columns})).steps
        return step.kernel

    assert len({kernel(rows, 64) for rows in range(2, 200)}) == 1
    assert kernel(8, 64) is kernel(8, 4096) is not kernel(8, 63)


def test_a_schedule_by_hand_replaces_the_segmenter(device):
    def by_rows(fusion):
        (out,) = fusion.outputs
        out.parallelize({out.loop[0]: ParallelType.Block})

    def größe(x):
        return x + 1

    (kernel,) = check(größe, integers(4, 6), device=device, schedule=by_rows).kernels
    assert kernel.name.isascii()
    assert ":Block" in kernel.scheduled_ir
    assert "Thread" not in kernel.scheduled_ir


# Outputs that overwrite inputs


def test_several_updates_in_place_share_a_kernel():
    def update(weight, velocity, gradient):
        velocity = 2 * velocity + gradient
        return weight - velocity, velocity

    weight, velocity, gradient = (integers(9, 40, seed=n) for n in range(3))
    want = update(weight, velocity, gradient)
    with observe() as launches:
        tilefuse.jit(update, device="sim")(weight, velocity, gradient, out=[weight, velocity])
    np.testing.assert_array_equal([weight, velocity], want)
    assert len(launches) == 1


@pytest.mark.parametrize(
    ("other", "reference"),
    [(lambda x: x.T, np.transpose), (lambda x: ops.sum(x, 0), lambda x: x.sum(0)), (lambda x: x, np.copy)],
)
def test_other_outputs_see_the_old_values(other, reference):
    x = integers(70, 70)
    old, second = x.copy(), np.zeros(reference(x).shape, np.float32)
    tilefuse.jit(lambda x: (x + 1, other(x)), device="sim")(x, out=[x, second])
    np.testing.assert_array_equal(x, old + 1)
    np.testing.assert_array_equal(second, reference(old))


def test_a_swap():
    x, y = integers(5, 9), integers(5, 9, seed=1)
    want = y.copy(), x.copy()
    tilefuse.jit(lambda x, y: (y, x), device="sim")(x, y, out=[x, y])
    np.testing.assert_array_equal([x, y], want)


@pytest.mark.parametrize("function", [lambda x: x + x.T, lambda x: x @ x, lambda x: ops.softmax(x, 1)])
def test_an_input_that_is_not_read_in_step_cannot_be_overwritten(function):
    x = integers(16, 16)
    with pytest.raises(InputError, match="element by element"):
        tilefuse.jit(function, device="sim")(x, out=x)


# Matmuls on tensor cores

ARCHES = pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])


def halves(*shapes):
    return [integers(*shape, dtype=np.float16, seed=n) for n, shape in enumerate(shapes)]


@ARCHES
def test_an_mlp_has_a_kernel_for_each_matmul(device, arch):
    def mlp(x, up, bias, down):
        return ops.relu(x @ up.T + bias) @ down.T + x

    check(mlp, *halves((40, 32), (72, 32), (72,), (32, 72)), device=device, arch=arch, kernels=2)


@ARCHES
def test_an_odd_pitch_is_repacked_only_while_it_is_odd(device, arch):
    product = tilefuse.jit(lambda a, b: a @ b, device=device, arch=arch)
    for k, kernels in [(64, 1), (63, 2), (72, 1)]:
        a, b = halves((24, k), (k, 32))
        assert len(product.compile(a, b).kernels) == kernels
        np.testing.assert_array_equal(product(a, b), a @ b)


def test_matmuls_share_a_repacked_operand(device):
    program = check(
        lambda x, q, k: (x @ q, x @ k), *halves((24, 31), (31, 16), (31, 40)), device=device, kernels=3
    )
    assert "cannot load x as it is" in program.explain()


def test_a_norm_writes_the_operand_in_a_layout_that_loads(device):
    def projected(x, w):
        return (x - ops.amax(x, -1, True)) @ w

    check(projected, *halves((2, 12, 31), (31, 16)), device=device, kernels=2)


def test_an_expanded_batch_is_repacked_once(device):
    a, b = halves((24, 31), (3, 31, 16))
    program = check(lambda a, b: a @ b, np.broadcast_to(a, (3, 24, 31)), b, device=device, kernels=2)
    assert "f16[1, " in program.explain()


def test_operands_without_a_contiguous_matrix_axis(device):
    a, b = halves((24, 16, 8), (8, 16, 24))
    constant = np.broadcast_to(np.float16(2), b.shape)
    check(lambda a, b: a @ b, a.transpose(2, 0, 1), constant, device=device, kernels=3)


def test_an_operand_with_expanded_rows_is_repacked(device):
    row, b = halves((1, 16), (16, 24))
    check(lambda a, b: a @ b, np.broadcast_to(row, (40, 16)), b, device=device, kernels=2)


def test_an_operand_that_is_also_returned_keeps_its_own_layout(device):
    a, b = halves((24, 32), (16, 24))
    check(lambda a, b: (a @ b, a), a[:, ::2], b, device=device, kernels=3)


def test_a_cut_is_explained_under_the_kernel_that_stores_the_value():
    def loss(x, w, target):
        rows = ops.layer_norm(x, x.shape[-1:]).reshape(-1, x.shape[-1])
        return ops.cross_entropy(rows @ w.T, target)

    shapes = {(8, 512, 256): DataType.Half, (4096, 256): DataType.Half, (4096,): DataType.Int}
    text = tilefuse.jit(loss).compile(*map(TensorSpec, shapes, shapes.values()), arch="sm_90a").explain()
    kernels = re.split(r"\n\d+\. ", text)[1:]
    stored = [(name, kernel) for kernel in kernels for name in re.findall(r"cut: (\w+) is stored", kernel)]
    assert len(stored) == 2 and all(f"{name}_out" in kernel for name, kernel in stored)
    assert "loads its operands from global memory" in kernels[0]
