"""The primitives that add tensors to the graph: `widen`, `merge_axes`, and `rfactor` of a scaled product."""

from functools import reduce

import ml_dtypes
import numpy as np
import pytest
from kernels import BF16, assert_exact, integers, normal

import tilefuse
from tilefuse import DataType, ScheduleError, ops
from tilefuse.schedule import ParallelType as P


def by_threads(out):
    """Gives each element a thread, and returns the threads' loop."""
    block, thread = out.split(reduce(out.merge, out.loop), 32)
    out.parallelize({block: P.Block, thread: P.Thread})
    return thread


def test_a_widened_value_keeps_its_rounding(device):
    def schedule(fusion):
        (out,) = fusion.outputs
        wide = next(tv for tv in fusion.tensors if tv.dtype is DataType.BFloat16).widen()
        assert wide.dtype is DataType.Float
        wide.inline_at(out, by_threads(out))

    x = normal((3, 32), np.float32)
    f = tilefuse.jit(lambda x: x.to(DataType.BFloat16).float() - x)
    program = f.compile(x, schedule=schedule, device=device)
    assert_exact(program(x), x.astype(BF16).astype(np.float32) - x)


def test_merged_axes_are_read_where_they_were(device):
    def schedule(fusion):
        (x,), (out,) = fusion.inputs, fusion.outputs
        merged = x.merge_axes([[2, 0], [1]])
        assert merged.extents == (x.extents[2] * x.extents[0], x.extents[1])
        merged.cache_after().inline_at(out, by_threads(out))

    x = normal((3, 4, 8), np.float32)
    program = tilefuse.jit(lambda x: x + 1).compile(x, schedule=schedule, device=device)
    assert_exact(program(x), x + 1)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda x: x.consumers[0].widen(), "Float is a compute type"),
        (lambda x: x.merge_axes([[0]]), "List each one that is longer than 1, once"),
        (lambda x: x.merge_axes([[0, 1], [1]]), "List each one"),
        (lambda x: x.merge_axes([[0, 1, 2]]), "List each one"),
    ],
)
def test_errors(step, message):
    with pytest.raises(ScheduleError, match=message):
        tilefuse.jit(lambda x: x + 1).compile(
            normal((3, 4), np.float32), schedule=lambda fusion: step(fusion.inputs[0]), device="sim"
        )


@pytest.mark.parametrize(("part", "operands"), [(64, 2), (128, 2), (96, 4)])
def test_scales_multiply_partial_sums_that_stay_within_a_block(device, part, operands):
    def schedule(fusion):
        (out,), (total,) = fusion.outputs, fusion.mmas
        k_part, k = total.split(total.reduction_axes[0], part)
        partial = total.rfactor([k])
        assert len(partial.operands) == operands
        total.inline_at(out, by_threads(out))
        partial.inline_at(total, k_part)

    a, b = (integers(shape, ml_dtypes.float8_e4m3fn) for shape in [(2, 300), (300, 4)])
    of_a, of_b = (np.exp2(integers(shape, np.float32)) for shape in [(2, 3), (3, 4)])
    f = tilefuse.jit(lambda *inputs: ops.scaled_mm(*inputs, out_dtype=DataType.Float))
    program = f.compile(a, b, of_a, of_b, schedule=schedule, device=device)
    assert_exact(program(a, b, of_a, of_b), program.reference(a, b, of_a, of_b))
