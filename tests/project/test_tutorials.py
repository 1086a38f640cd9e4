"""The tutorials compute the right values, and their lessons are true."""

import functools
import inspect
import runpy

import numpy as np
import pytest
from kernels import assert_compiles_cleanly

from examples import tutorial_attention, tutorial_matmul, tutorial_pointwise, tutorial_transpose
from tilefuse import DataType, ScheduleError, TensorSpec
from tilefuse.runtime.on_simulator import observe

TUTORIALS = [tutorial_pointwise, tutorial_transpose, tutorial_matmul, tutorial_attention]
each_tutorial = pytest.mark.parametrize("tutorial", TUTORIALS, ids=lambda module: module.__name__)


@each_tutorial
def test_tutorial_checks_its_result_and_compiles(tutorial, device):
    (kernel,) = tutorial.main(device).kernels
    assert_compiles_cleanly(kernel)


@each_tutorial
@pytest.mark.filterwarnings("ignore:.*simulator")
def test_tutorial_runs_as_a_script(tutorial, capsys):
    runpy.run_path(tutorial.__file__, run_name="__main__")
    assert "__global__" in capsys.readouterr().out


def test_pointwise_tutorial_moves_vectors():
    ptx = tutorial_pointwise.main("sim").kernels[0].ptx
    accesses = [line for line in ptx.splitlines() if "ld.global" in line or "st.global" in line]
    assert len(accesses) == 6 and all(".v4." in line or ".v2.b64" in line for line in accesses)


@pytest.mark.parametrize("swizzle", [False, True])
def test_swizzle_removes_the_transposes_bank_conflicts(swizzle):
    x = np.arange(64 * 64, dtype=np.float32).reshape(64, 64)
    schedule = functools.partial(tutorial_transpose.schedule, swizzle=swizzle)
    with observe() as reports:
        got = tutorial_transpose.transpose.compile(x, schedule=schedule, device="sim", arch="sm_90a")(x)
    np.testing.assert_array_equal(got, x.T)
    assert any(reports[0].bank_conflicts.values()) != swizzle


def test_matmul_tutorial_gives_the_automatic_schedulers_cuda():
    inputs = [TensorSpec(shape, DataType.BFloat16) for shape in [(4096, 1024), (2048, 1024), (2048,)]]
    compile_layer = functools.partial(tutorial_matmul.layer.compile, *inputs, device="sim", arch="sm_90a")
    (by_hand,) = compile_layer(schedule=tutorial_matmul.schedule).kernels
    (automatic,) = compile_layer(params=tutorial_matmul.PARAMS).kernels
    assert by_hand.cuda_code == automatic.cuda_code


def test_pointwise_tutorial_takes_a_ragged_last_vector(device):
    x = np.arange(99 * 35, dtype=np.float32).reshape(99, 35)
    program = tutorial_pointwise.gated.compile(x, x % 3, schedule=tutorial_pointwise.schedule, device=device)
    np.testing.assert_array_equal(program(x, x % 3), x * (x % 3) + 1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[a, b], stages=4", "[a, b], stages=5", "KiB of shared memory"),
        ("operand.swizzle(128)", "", "from swizzled shared memory"),
    ],
)
def test_suggested_changes_to_the_matmul_are_refused(old, new, message):
    namespace = dict(vars(tutorial_matmul))
    exec(inspect.getsource(tutorial_matmul.schedule).replace(old, new), namespace)
    inputs = [TensorSpec(shape, DataType.BFloat16) for shape in [(256, 64), (256, 64), (256,)]]
    with pytest.raises(ScheduleError, match=message):
        tutorial_matmul.layer.compile(*inputs, schedule=namespace["schedule"], device="sim", arch="sm_90a")
