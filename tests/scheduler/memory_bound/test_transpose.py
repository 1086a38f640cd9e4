import ml_dtypes
import numpy as np
import pytest
from scheduling import check, reports, traffic

import tilefuse
from tilefuse import ops

DTYPES = [np.int8, ml_dtypes.bfloat16, np.float32, np.float64]


def numbered(*shape, dtype=np.float32):
    return (np.arange(np.prod(shape)) % 127).reshape(shape).astype(dtype)


def is_tiled(program):
    return [("transpose" in kernel.name) for kernel in program.kernels] == [True]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(128, 256), (144, 208), (37, 75)])
def test_a_matrix(device, shape, dtype):
    x = numbered(*shape, dtype=dtype)
    program = check(lambda x: x.T, x, device=device)
    assert is_tiled(program)
    np.testing.assert_array_equal(program(x), x.T)


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_byte_moves_once_without_bank_conflicts(dtype):
    x = numbered(128, 256, dtype=dtype)
    (report,) = reports(lambda x: x.T, x)
    assert not report.bank_conflicts
    assert traffic(lambda x: x.T, x) == (x.nbytes, x.nbytes)


@pytest.mark.parametrize("order", [(0, 2, 1), (2, 1, 0), (2, 0, 1), (1, 2, 0)])
def test_a_permutation_that_moves_the_contiguous_axis(device, order):
    assert is_tiled(check(lambda x: ops.permute(x, order), numbered(9, 20, 40), device=device))


def test_a_permutation_that_keeps_the_contiguous_axis_needs_no_tile(device):
    assert not is_tiled(check(lambda x: ops.permute(x, (1, 0, 2)), numbered(9, 20, 40), device=device))


def test_a_thin_matrix_needs_no_tile(device):
    assert not is_tiled(check(lambda x: x.T, numbered(3, 500), device=device))


def test_operands_of_both_orders_and_several_types(device):
    def mixed(x, y, z, bias):
        total = x.T + y + z.T + bias
        return total, ops.cast(total, tilefuse.DataType.Half)

    inputs = (
        numbered(40, 72, dtype=np.float16),
        numbered(72, 40),
        numbered(40, 72, dtype=np.int8),
        numbered(40),
    )
    assert is_tiled(check(mixed, *inputs, device=device))


def test_a_matrix_and_its_own_transpose(device):
    assert is_tiled(check(lambda x: x - x.T, numbered(48, 48), device=device))


def test_a_column_major_output():
    x, out = numbered(40, 72), np.zeros((40, 72), np.float32, order="F")
    tilefuse.jit(lambda x: x + 1, device="sim")(x, out=out)
    np.testing.assert_array_equal(out, x + 1)
