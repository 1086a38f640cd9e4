import ml_dtypes
import numpy as np
import pytest
from scheduling import check, integers, traffic

import tilefuse
from tilefuse import DataType, TensorSpec, ops

BF16 = ml_dtypes.bfloat16


def test_contiguous_data_moves_once_in_16_byte_vectors(device):
    x = integers(40, 256, dtype=BF16)
    program = check(lambda x: x * 2 + 1, x, device=device, kernels=1)
    assert program.kernels[0].name.endswith("pointwise_bf16_v8")
    assert traffic(lambda x: x * 2 + 1, x) == (x.nbytes, x.nbytes)


@pytest.mark.parametrize("length", [1, 7, 4095, 4096, 4097])
def test_a_ragged_end(device, length):
    check(lambda x: x + 1, integers(length, dtype=np.float16), device=device)


VIEWS = {
    "odd pitch": lambda x: x[:, :47],
    "shifted base": lambda x: x[:, 1:],
    "half aligned": lambda x: x[:, 4:44],
    "every other column": lambda x: x[:, ::2],
    "flipped": lambda x: x[::-1, ::-1],
    "expanded": lambda x: np.broadcast_to(x[:, :1], x.shape),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_strides(device, view):
    x = view(integers(20, 48, dtype=np.float16))
    bias = integers(x.shape[1], dtype=np.float16)
    (got,) = check(lambda x, bias: [x + bias], x, bias, device=device, kernels=1)(x, bias)
    np.testing.assert_array_equal(got, x + bias)


def test_an_output_view_leaves_the_rest_of_its_buffer_alone():
    x, buffer = integers(32, 470, dtype=np.float16), np.full((32, 512), 9, np.float16)
    tilefuse.jit(lambda x: x + 1, device="sim")(x, out=buffer[:, :470])
    np.testing.assert_array_equal(buffer, np.pad(x + 1, ((0, 0), (0, 42)), constant_values=9))


def test_outputs_of_one_shape_share_their_loads(device):
    def both(x, y):
        return x + y, x * y

    x, y = integers(3, 40, 24), integers(3, 40, 24, seed=1)
    check(both, x, y, device=device, kernels=1)
    assert traffic(both, x, y) == (2 * x.nbytes, 2 * x.nbytes)


def test_outputs_of_different_shapes(device):
    check(lambda x, s: (x + s, s * 2, x[0]), integers(5, 12), integers(), device=device, kernels=3)


def test_two_slices_of_one_input_are_both_vectorized(device):
    program = check(lambda x: x[:, :32] * x[:, 32:], integers(9, 64), device=device, kernels=1)
    assert program.kernels[0].scheduled_ir.count("Vectorize") == 3


def test_padding_joining_and_gathering(device):
    def mixed(x, y, index):
        return ops.gather(ops.cat([ops.pad(x + 1, [2, 1], value=5), y], 1), 1, index)

    index = np.random.default_rng(0).integers(0, 27, (6, 40))
    check(mixed, integers(6, 16), integers(6, 8), index, device=device, kernels=1)


def test_many_inputs(device):
    check(lambda *xs: sum(xs), *(integers(3, 20, seed=n) for n in range(20)), device=device, kernels=1)


def test_an_empty_output_has_no_kernel():
    assert (
        check(lambda x: x + 1, integers(5, 0, 7), device="sim", kernels=0).explain().startswith("No kernels")
    )


@pytest.mark.parametrize(
    ("spec", "is_wide"),
    [
        (TensorSpec((2**20, 64), DataType.Half), False),
        (TensorSpec((2**31 + 128,), DataType.Half), True),
        (TensorSpec((3, 64), DataType.Half, (2**30, 1)), True),
    ],
)
def test_the_index_width_follows_the_address_span(spec, is_wide):
    (kernel,) = tilefuse.jit(lambda x: x + 1, device="sim").compile(spec).kernels
    assert ("const int thread" not in kernel.cuda_code) == is_wide
