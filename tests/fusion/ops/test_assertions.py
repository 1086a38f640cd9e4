"""An index out of range fails: with an exception on the simulator, and a device-side assertion on a card."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilefuse
from tilefuse import DataType, DefinitionError, InputError, TensorSpec, ops

X = np.arange(12, dtype=np.float32).reshape(4, 3)
NIBBLES = np.ones((4, 8), np.float16)

# Of a table of 4 rows and 4 indices. Each has the name in its message, and whether -1 is the last row.
CASES = {
    "embedding": (lambda x, i: ops.embedding(i, x), False),
    "index_select": (lambda x, i: ops.index_select(x, 0, i).sum(), False),
    "gather": (lambda x, i: ops.gather(x, 0, i[:, None]), False),
    "take_along_dim": (lambda x, i: ops.take_along_dim(x, i[:, None], 0), True),
    "x[indices]": (lambda x, i: x[i], True),
    "scatter_add": (lambda x, i: ops.scatter_add(x, 0, i[:, None], x), False),
    "index_add": (lambda x, i: ops.index_add(x, 0, i, x), False),
    "cross_entropy": (lambda x, i: ops.cross_entropy(x @ x.T, i), False),
}


def indices(last):
    return np.array([0, 1, 2, last])


@pytest.mark.parametrize("name", CASES)
def test_an_index_out_of_range_names_the_op_and_the_line(name):
    function, wraps = CASES[name]
    program = tilefuse.jit(function, device="sim").compile(X, indices(3))
    last = program(X, indices(3))
    if wraps:
        assert np.array_equal(program(X, indices(-1)), last)
    for wrong in (4, -5 if wraps else -1, 2**32 + 1):
        for run in (program, program.reference):
            with pytest.raises(InputError, match="out of range") as caught:
                run(X, indices(wrong))
            assert str(caught.value).startswith(
                f"test_assertions.py:{function.__code__.co_firstlineno}: {name}: "
            )


def test_sorted_scatters_are_checked_too():
    index, function = (
        np.arange(300) % 100,
        tilefuse.jit(lambda x, i, s: ops.index_add(x, 0, i, s), device="sim"),
    )
    x, source = np.zeros(100, np.float32), np.ones(300, np.float32)
    assert (function(x, index, source) == 3).all()
    index[17] = 100
    with pytest.raises(InputError, match="index_add"):
        function(x, index, source)


def test_padding_and_ragged_tiles_raise_no_false_alarm(device):
    """Where there is no index, a kernel computes with zero, and zero minus one would be out of range."""

    def function(x, i):
        rows = ops.embedding(i - 1, x)
        return ops.pad(rows, [0, 0, 2, 3]), ops.cat([rows, x]).sum(0), ops.avg_pool1d(rows.T[None], 3, 1, 1)

    index = np.arange(37) % 4 + 1
    program = tilefuse.jit(function, device=device).compile(X, index)
    for got, expected in zip(program(X, index), program.reference(X, index), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-6)


def test_a_matmul_leaves_the_check_to_another_kernel():
    function = tilefuse.jit(lambda x, table, i: x @ x.T + ops.embedding(i, table), device="sim")
    table = np.ones((4, 4), np.float16)
    matmul, check = function.compile(NIBBLES, table, indices(3)).kernels
    assert matmul.params and "__assertfail" not in matmul.cuda_code and "__assertfail" in check.cuda_code
    assert (function(NIBBLES, table, indices(3)) == 9).all()
    with pytest.raises(InputError, match="embedding"):
        function(NIBBLES, table, indices(4))


def test_the_cuda_compiles_whatever_the_file_is_called():
    text = "input x: f32[M, N]\ninput i: i64[K]\noutput embedding(i, x)"
    fd = tilefuse.parse(text, filename='a "bé\\ ??/ %s.fuse')
    (kernel,) = fd.compile([X, indices(0)], arch="sm_80").kernels
    assert b"embedding: an index is out of range" in kernel.cubin


@pytest.mark.parametrize(
    "function, index, message",
    [
        (lambda x, i: ops.index_select(x[:0], 0, i), DataType.Int, "every index is out of range"),
        (lambda x, i: ops.index_add(x[:0], 0, i, x), DataType.Int, "every index is out of range"),
    ],
)
def test_indices_that_are_refused_at_once(function, index, message):
    with pytest.raises(DefinitionError, match=message):
        tilefuse.jit(function).compile(X, TensorSpec([4], index))


@pytest.mark.gpu
def test_a_card_prints_the_op_and_the_line():
    """A failed assertion ends the process's use of the card, so each case has its own."""

    def run(name):
        script = f"import runpy, tilefuse; s = runpy.run_path({__file__!r}); "
        script += f"tilefuse.jit(s['CASES'][{name!r}][0], device='cuda')(s['X'], s['indices'](4))"
        return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)

    with ThreadPoolExecutor(4) as pool:
        for name, done in zip(CASES, pool.map(run, CASES), strict=True):
            line = CASES[name][0].__code__.co_firstlineno
            assert done.returncode and "DeviceError" in done.stderr and "assertion" in done.stderr
            assert f"test_assertions.py:{line}" in done.stderr and f"{name}: a" in done.stderr


def test_a_tensor_that_is_filled_in_must_fit():
    fill = tilefuse.jit(lambda x, value: ops.masked_fill(x, x > 0, value), device="sim")
    for value in (-np.inf, -65504, 0.5):
        assert (fill(NIBBLES, np.array(value, np.float32)) == value).all()
    with pytest.raises(InputError, match="masked_fill: the value does not fit Half"):
        fill(NIBBLES, np.array(-1e9, np.float32))


def test_an_index_of_uint8_gathers_for_numpy_and_is_refused_for_pytorch():
    torch = pytest.importorskip("torch")
    x, index = np.arange(3, dtype=np.float32), np.uint8([1, 0, 1])
    take = tilefuse.jit(lambda x, i: x[i], device="sim")
    np.testing.assert_array_equal(take(x, index), x[index])
    with pytest.raises(tilefuse.DefinitionError, match="PyTorch takes an index of uint8 for a mask"):
        tilefuse.jit(lambda x, i: x[i], device="sim")(torch.from_numpy(x), torch.from_numpy(index))
