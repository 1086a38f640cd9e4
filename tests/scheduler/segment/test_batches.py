"""Concatenations that are written piece by piece, and independent uses of a kernel that share a launch."""

import ml_dtypes
import numpy as np
import pytest
from scheduling import check, integers, traffic

import tilefuse
from tilefuse import DataType, TensorSpec, ops

BF16 = ml_dtypes.bfloat16


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_many_pieces_are_one_launch(device, dim):
    pieces = [integers(2, 3, 8) + n for n in range(20)]
    program = check(lambda *xs: ops.cat(xs, dim), *pieces, device=device, kernels=1)
    assert "one launch for 20 uses" in program.explain()


def test_pieces_of_any_width_and_alignment(device):
    pieces = [integers(5, width, dtype=BF16) + BF16(width) for width in (8, 16, 1, 3, 4, 24, 7, 1, 2) * 2]
    program = check(lambda *xs: ops.cat(xs, 1), *pieces, device=device)
    assert len(program.kernels) <= 5
    shifted = [integers(5, x.shape[1] + (x.shape[1] > 1), dtype=BF16) for x in pieces]
    np.testing.assert_array_equal(program(*shifted), np.concatenate(shifted, 1))


def test_more_pieces_than_a_launch_has_room_for(device):
    check(lambda *xs: ops.stack(xs), *(integers(40) + n for n in range(70)), device=device, kernels=1)


def test_the_kernel_that_computes_a_piece_writes_it(device):
    def joined(x, w, *rest):
        return ops.cat([x @ w, ops.softmax(rest[0], 1), *(ops.relu(y).to(DataType.Half) for y in rest)], 1)

    inputs = integers(16, 32, dtype=np.float16), integers(32, 16, dtype=np.float16)
    rest = [integers(16, 8) + n for n in range(16)]
    function = tilefuse.jit(joined, device=device)
    program = function.compile(*inputs, *rest)
    np.testing.assert_allclose(program(*inputs, *rest), program.reference(*inputs, *rest), rtol=1e-5)
    assert len(program.kernels) == 3 and "temporary" not in program.explain()


def test_readers_of_a_concatenation_wait_for_all_of_it(device):
    def layer(w, *xs):
        whole = ops.cat([x * 2 for x in xs], 1)
        return whole @ w, ops.sum(whole, 1), ops.cat([whole] * 17, 0) + 1

    pieces = [integers(4, 8, dtype=np.float16) for _ in range(17)]
    program = check(layer, integers(136, 8, dtype=np.float16), *pieces, device=device)
    assert "joins too many pieces" in program.explain()


@pytest.mark.parametrize(
    ("count", "rows", "is_written"), [(4, 1 << 16, False), (8, 16, False), (8, 1 << 16, True)]
)
def test_few_or_small_pieces_fuse_with_their_reader(count, rows, is_written):
    specs = [TensorSpec((rows, 64), DataType.BFloat16)] * count
    program = tilefuse.jit(lambda *xs: ops.sum(ops.cat(xs, 1), 1), arch="sm_90a").compile(*specs)
    assert len(program.kernels) == 1 + is_written


def test_elementwise_work_on_tensors_of_any_shape_is_one_launch(device):
    xs = [integers(*shape) for shape in [(4, 8), (64,), (2, 2, 4), (300, 4), (8, 4)]]

    def scaled(scale, *xs):
        return [x * scale + 1 for x in xs]

    check(scaled, np.array(3, np.float32), *xs, device=device, kernels=1)
    assert traffic(scaled, np.array(3, np.float32), *xs)[1] == sum(x.nbytes for x in xs)


def test_uses_that_depend_on_each_other_stay_apart(device):
    def chain(x):
        for _ in range(4):
            x = (x - ops.amax(x, 1, True)).T
        return x

    assert "one launch" not in check(chain, integers(12, 12), device=device).explain()


def test_pieces_that_would_each_take_a_launch_stay_one_choice(device):
    program = check(
        lambda x: ops.stack([x[:, n : n + 16] for n in range(24)], 1), integers(8, 80), device=device
    )
    assert len(program.kernels) == 1


def test_arguments_may_have_the_names_of_a_batch(device):
    def scaled(turns, first_block, batch):
        return turns * 2, first_block * 2, batch * 2

    assert check(scaled, *(integers(8 * n) for n in (1, 2, 3)), device=device, kernels=1).kernels[0].cubin
