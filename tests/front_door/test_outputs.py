"""Layouts of inputs and of `out=`, and the ways in which they may overlap."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal

import tilefuse
from tilefuse import InputError


def numbers(*shape):
    return np.arange(np.prod(shape, dtype=int), dtype=np.float32).reshape(shape)


def axpy(x, y):
    return 2 * x + y


@st.composite
def views(draw, shape):
    """A buffer of distinct numbers, and a permuted, sliced, stepped and flipped view of it."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, -1, 2, -3])) for _ in shape]
    starts = [draw(st.integers(0, 2)) for _ in shape]
    buffer = numbers(*(starts[d] + shape[d] * abs(steps[d]) for d in order))
    view = buffer.transpose(np.argsort(order))[tuple(slice(start, None) for start in starts)]
    return buffer, view[tuple(slice(None, None, step) for step in steps)]


@given(data=st.data(), shape=st.lists(st.integers(1, 5), min_size=1, max_size=3))
def test_any_layout_in_and_out(device, data, shape):
    (_, x), (_, y), (buffer, out) = (data.draw(views(shape)) for _ in range(3))
    before = buffer.copy()
    original = out.copy()
    assert tilefuse.jit(axpy, device=device)(x, y, out=out) is out
    assert_array_equal(out, axpy(x, y))
    out[...] = original
    assert_array_equal(buffer, before, "the gaps of the view were written")


def test_each_call_may_differ_from_the_last(device):
    jitted, base = tilefuse.jit(axpy, device=device), numbers(64, 64)
    expanded = np.broadcast_to(base[0], (64, 64))
    for x in (base, base[:62, :62], base.T, base[:, 1:], base.astype(np.float16), expanded, base[:1], base):
        result = jitted(x, x)
        assert result.flags.c_contiguous and result.dtype == x.dtype
        assert_array_equal(result, (3 * x.astype(np.float64)).astype(x.dtype))


def test_empty_and_zero_dimensional_tensors(device):
    jitted = tilefuse.jit(axpy, device=device)
    assert jitted(numbers(5, 0, 7), numbers(7)).shape == (5, 0, 7)
    assert jitted(np.array(3, np.float32), np.array(1, np.float32)) == 7


def test_fields_of_packed_records_are_inputs_but_not_outputs(device):
    records = np.zeros(9, [("flag", "u1"), ("value", "f4")])
    records["value"] = numbers(9)
    jitted = tilefuse.jit(axpy, device=device)
    assert_array_equal(jitted(records["value"], numbers(9)), 3 * numbers(9))
    with pytest.raises(InputError, match="out is read-only, or its elements are not aligned"):
        jitted(numbers(9), numbers(9), out=records["value"])


def test_several_outputs(device):
    x, outs = numbers(4, 6), [np.empty((4, 6), np.float32), np.empty((6, 4), np.float32).T]
    results = tilefuse.jit(lambda x: {"up": x + 1, "down": x - 1}, device=device)(x, out=outs)
    assert results["up"] is outs[0] and results["down"] is outs[1]
    assert_array_equal(outs, [x + 1, x - 1])


def test_an_output_may_be_exactly_an_input(device):
    jitted, x, y = tilefuse.jit(axpy, device=device), numbers(8, 16), np.ones((8, 16), np.float32)
    jitted(x, y, out=np.empty_like(y))
    jitted(x, y, out=y)
    assert_array_equal(y, 2 * x + 1)
    jitted(x, x, out=x)
    assert_array_equal(x, 3 * numbers(8, 16))


def test_views_of_one_buffer_that_share_no_element(device):
    buffer = numbers(6, 8)
    left, right = buffer[:, :4], buffer[:, 4:]
    tilefuse.jit(axpy, device=device)(left, left, out=right)
    assert_array_equal(buffer, np.hstack([numbers(6, 8)[:, :4], 3 * numbers(6, 8)[:, :4]]))


def test_overlap_is_found_on_a_warm_call_too(device):
    jitted, buffer = tilefuse.jit(axpy, device=device), numbers(64)
    jitted(buffer[:16], buffer[:16], out=buffer[16:32])
    before = buffer.copy()
    for start in (4, 12):
        with pytest.raises(InputError, match="out overlaps x"):
            jitted(buffer[:16], buffer[:16], out=buffer[start : start + 16])
        with pytest.raises(InputError, match="out overlaps y"):
            jitted(buffer[32:48], buffer[start : start + 16], out=buffer[:16])
    assert_array_equal(buffer, before)


def test_an_input_that_is_read_elsewhere_is_not_overwritten():
    x = numbers(8, 8)
    with pytest.raises(InputError, match="out is the input x"):
        tilefuse.jit(lambda x: x.T + 1, device="sim")(x, out=x)


def test_outputs_do_not_share_memory():
    out = numbers(8)
    with pytest.raises(InputError, match=r"out\[1\] overlaps out\[0\]"):
        tilefuse.jit(lambda x: (x + 1, x - 1), device="sim")(numbers(8), out=[out, out])


@pytest.mark.parametrize(
    "out, message",
    [
        (numbers(4, 5), r"out has shape \[4, 5\].*the result has shape \[4, 6\]"),
        (numbers(4, 6).astype(np.float16), "DataType.Half, but the result"),
        ([numbers(4, 6), numbers(4, 6)], "out holds 2"),
        (as_strided(numbers(24), (4, 6), (4, 4)), "out overlaps itself"),
        (as_strided(numbers(24), (4, 6), (0, 4)), "out overlaps itself"),
        (np.broadcast_to(numbers(4, 6), (4, 6)), "out is read-only"),
        ("y", "out is a str"),
        (1.0, "out is a scalar"),
    ],
)
def test_a_wrong_out_is_named(out, message):
    with pytest.raises(InputError, match=message):
        tilefuse.jit(axpy, device="sim")(numbers(4, 6), numbers(4, 6), out=out)
