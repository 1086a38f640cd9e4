"""Pools and depthwise convolutions."""

import numpy as np
import pytest
from conv_harness import KINDS, Conv, channels_last, is_channels_last, kinds_in_turn, to_torch, torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kernels import BF16, F16, assert_close, assert_compiles_cleanly, assert_exact, integers, normal, wide

import tilefuse
from tilefuse import ops
from tilefuse.runtime.on_simulator import observe

F = torch.nn.functional


def depthwise(channels, size, taps, multiplier=1, **geometry):
    return Conv(2, channels, channels * multiplier, size, taps, groups=channels, **geometry)


DEPTHWISE = {
    "3x3": depthwise(16, (7, 10), (3, 3), padding=1),
    "strided": depthwise(16, (9, 16), (3, 3), stride=2, padding=1),
    "5x5": depthwise(8, (8, 8), (5, 5), padding=2),
    "dilated and flipped": depthwise(12, (8, 9), (3, 2), dilation=5, padding=4, flip=True),
    "odd channels in 1-D": depthwise(5, (19,), (4,), padding=((3, 0),)),
    "multiplier in 3-D": depthwise(4, (3, 4, 5), (2, 1, 3), multiplier=2, stride=(1, 2, 1), padding=1),
}


@pytest.mark.parametrize(("where", "name", "kind"), list(kinds_in_turn(DEPTHWISE)))
def test_depthwise(where, name, kind):
    program = DEPTHWISE[name].check(kind, where)
    assert "_window_" in program.kernels[0].name
    assert_compiles_cleanly(program.kernels[0])


@pytest.mark.parametrize("kind", KINDS)
def test_depthwise_channels_first(device, kind):
    DEPTHWISE["strided"].check(kind, device, np.float32, [np.ascontiguousarray] * 2)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_a_thread_takes_a_pair_of_positions_where_only_the_inner_axis_slides(device, kind, stride):
    conv = depthwise(5, (20,), (4,), padding=3, stride=stride)
    program = conv.check(kind, device, np.float16, [np.ascontiguousarray] * 2)
    assert kind != "fprop" or program.kernels[0].name.endswith("_window_f16_2_v1")


def test_a_thread_loads_its_patch_once_and_in_vectors():
    conv = depthwise(32, (16, 16), (3, 3), padding=1)
    with observe() as reports:
        (kernel,) = conv.check("fprop", "sim").kernels
    assert kernel.name.endswith("_2x4_v8")
    (report,) = reports
    image_bytes = 2 * 32 * 16 * 16 * 2
    assert report.global_bytes_read["a"] < image_bytes * (4 * 6) / (2 * 4)
    assert report.instructions["LoadOrZero"] == 4 * 6 * image_bytes // (16 * 2 * 4 * 32)


def test_work_on_both_sides_is_fused(device):
    def block(lib, x, w, gain, bias):
        y = lib.conv2d(lib.relu(x * gain[:, None, None] + 1), w, bias, padding=1, groups=16)
        return lib.relu(y + x), y

    inputs = (*DEPTHWISE["3x3"].operands("fprop"), integers((16,)), integers((16,), seed=1))
    program = tilefuse.jit(lambda *inputs: block(ops, *inputs)).compile(*inputs, device=device)
    (kernel,) = program.kernels
    assert "_window_" in kernel.name
    assert_compiles_cleanly(kernel)
    for got, expected in zip(program(*inputs), block(F, *map(to_torch, inputs)), strict=True):
        assert is_channels_last(got)
        assert_exact(got, expected.numpy())


@st.composite
def pools(draw):
    rank = draw(st.sampled_from([2, 1, 3]))

    def per_axis(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * rank))

    taps = per_axis(1, 3)
    arguments = {
        "kernel_size": taps,
        "stride": draw(st.sampled_from([per_axis(1, 3), None])),
        "padding": tuple(draw(st.integers(0, count // 2)) for count in taps),
        "ceil_mode": draw(st.booleans()),
    }
    if draw(st.booleans()):
        name, arguments["dilation"] = "max", per_axis(1, 2)
    else:
        name, arguments["count_include_pad"] = "avg", draw(st.booleans())
        if rank > 1:
            arguments["divisor_override"] = draw(st.sampled_from([None, None, 5]))
    shape = (draw(st.integers(1, 2)), draw(st.sampled_from([8, 3, 12, 1])), *per_axis(5, 4 + 8 // rank))
    return f"{name}_pool{rank}d", shape, arguments


@settings(max_examples=14)
@given(
    pool=pools(),
    order=st.sampled_from([channels_last, np.ascontiguousarray]),
    dtype=st.sampled_from([BF16, F16, np.float32]),
)
def test_any_pool(device, pool, order, dtype):
    name, shape, arguments = pool
    x = order(normal(shape, dtype) - dtype(2))  # mostly negative, so that padding with zeros would show
    program = tilefuse.jit(lambda x: getattr(ops, name)(x, **arguments)).compile(x, device=device)
    expected = getattr(F, name)(to_torch(x), **arguments).numpy()
    assert_close(program(x), expected)
    assert_close(program.reference(x), expected)


@pytest.mark.parametrize("pool", [ops.max_pool, ops.avg_pool])
def test_pools_compile_cleanly(pool):
    x = channels_last(integers((2, 64, 16, 16)))
    (kernel,) = tilefuse.jit(lambda x: pool(x, 3, 2, 1)).compile(x, device="sim").kernels
    assert "_window_" in kernel.name and kernel.name.endswith("_v8")
    assert_compiles_cleanly(kernel)


def test_max_pool_keeps_nan_and_infinity(device):
    x = channels_last(np.full((1, 8, 6, 6), -np.inf, F16))
    x[0, 1, 2, 3], x[0, 2, 5, 5] = np.nan, np.inf
    y = tilefuse.jit(lambda x: ops.max_pool2d(x, 3, 2, 1), device=device)(x)
    np.testing.assert_array_equal(wide(y), F.max_pool2d(to_torch(x), 3, 2, 1).numpy())


def test_max_pool_of_integers(device):
    x = channels_last(integers((1, 16, 5, 7), np.int8, limit=20) - 100)
    y = tilefuse.jit(lambda x: ops.max_pool(x, 3, 1, "same"), device=device)(x)
    assert y.dtype == np.int8
    assert_exact(y, F.max_pool2d(to_torch(x), 3, 1, 1).numpy())


@pytest.mark.parametrize("size", [1, (3, 2), (None, 4), (6, 8)])
def test_adaptive_pool(device, size):
    x = channels_last(normal((2, 8, 6, 8), np.float32))
    y = tilefuse.jit(lambda x: ops.adaptive_avg_pool2d(x, size), device=device)(x)
    assert_close(y, F.adaptive_avg_pool2d(to_torch(x), size).numpy())
