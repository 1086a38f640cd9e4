"""A convolution gets every schedule, split and epilogue of a matmul."""

import math

import numpy as np
import pytest
from conv_harness import (
    KINDS,
    ROLES,
    Conv,
    channels_last,
    is_channels_last,
    kinds_in_turn,
    on_card_only,
    to_torch,
    torch,
)
from kernels import (
    ARCHS,
    F16,
    assert_close,
    assert_compiles_cleanly,
    assert_exact,
    integers,
    normal,
    wide,
)

import tilefuse
from tilefuse import MatmulParams, ops
from tilefuse.runtime.on_simulator import observe


def tile(m, n, k=64, **more):
    return MatmulParams(cta_tile=(m, n, k), **more)


SCHEDULES = {
    "cooperative": ("sm_90a", tile(128, 64, schedule="cooperative", cluster=(2, 1), split_k=1)),
    "pingpong": ("sm_90a", tile(64, 64, schedule="pingpong", cluster=(1, 2), split_k=1)),
    "pipelined": (
        "sm_90a",
        tile(64, 64, schedule="pipelined", persistent=False, smem_epilogue=False, split_k=1),
    ),
    "stream": ("sm_90a", tile(64, 64, schedule="cooperative", split_k_mode="stream")),
    "ampere": ("sm_80", tile(64, 64, 32, stages=3, persistent=True, split_k=1)),
    "ampere stream": ("sm_80", tile(64, 64, 32, split_k_mode="stream")),
}


@pytest.mark.parametrize(("where", "name", "kind"), list(kinds_in_turn(SCHEDULES)))
def test_schedules(where, name, kind):
    arch, params = SCHEDULES[name]
    conv = Conv(3, 64, 72, (13, 8), (3, 2), stride=(2, 1), padding=1)
    program = conv.check(kind, where, arch=arch, params=params)
    kernel = next(kernel for kernel in program.kernels if kernel.params)
    assert kernel.params.given().items() >= params.given().items()
    assert (".im2col" in kernel.cuda_code) == (arch == "sm_90a")
    assert ("multicast" in kernel.cuda_code) == (kernel.params.cluster != (1, 1))
    assert_compiles_cleanly(kernel)


def splits():
    whole, twin = Conv(1, 288, 160, (17, 11), (3, 3), padding=1), Conv(1, 32, 32, (7, 11), (3, 1), padding=1)
    for mode in ("serial", "parallel"):
        for parts in (1, 2, 3, 4, 201):
            for arch in ARCHS:
                yield on_card_only(whole, arch, mode, parts, id=f"cuda-{arch}-{mode}-{parts}")
        for arch, parts in zip(ARCHS, (201, 2), strict=True):
            yield pytest.param("sim", twin, arch, mode, parts, id=f"sim-{arch}-{mode}-{parts}")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("where", "conv", "arch", "mode", "parts"), list(splits()))
def test_splits_apply_alpha_and_beta_once(where, conv, arch, mode, parts, kind):
    @tilefuse.jit
    def scaled(a, b, c, alpha, beta):
        return alpha * conv.define(kind, a, b) + beta * c

    a, b = conv.operands(kind, F16)
    c = channels_last(integers(conv.shape(ROLES[kind][2]), F16, seed=2))
    params = MatmulParams(split_k=parts, split_k_mode=mode)
    program = scaled.compile(a, b, c, 2.0, 2.0, device=where, arch=arch, params=params)
    for _ in range(1 + (where == "cuda")):  # the second run finds the first one's scratch
        assert_exact(program(a, b, c, 2.0, 2.0), 2 * conv.expected(kind, a, b) + 2 * wide(c))


def per_channel(values):
    return values[:, None, None]


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("taps", [1, 3])
def test_bias_batch_norm_residual_and_relu_are_one_kernel(device, arch, taps):
    def block(x, w, bias, mean, variance, gain, residual):
        y = ops.conv2d(x, w, bias, padding="same")
        return ops.relu((y - per_channel(mean)) * per_channel(gain * ops.rsqrt(variance + 1e-5)) + residual)

    conv = Conv(2, 64, 64, (7, 9), (taps, taps), padding=taps // 2)
    x, w = conv.operands("fprop")
    bias, mean, gain = (normal((64,), seed=seed) for seed in range(3))
    variance, residual = np.abs(normal((64,), seed=3)), channels_last(normal(conv.shape("y")))
    inputs = (x, w, bias, mean, variance, gain, residual)
    program = tilefuse.jit(block).compile(*inputs, device=device, arch=arch, params=MatmulParams(split_k=1))
    assert len(program.kernels) == 1
    centred = conv.expected("fprop", x, w) + per_channel(wide(bias) - wide(mean))
    scale = per_channel(wide(gain) / np.sqrt(wide(variance) + 1e-5))
    y = program(*inputs)
    assert is_channels_last(y)
    assert_close(y, np.maximum(centred * scale + wide(residual), 0))


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("groups", [1, 16])
def test_padding_is_zero_after_the_prologue(device, arch, groups):
    conv = Conv(2, 16, 16, (6, 5), (3, 3), padding=1, groups=groups)
    x, w = conv.operands("fprop")
    layer = tilefuse.jit(lambda x, w: conv.define("fprop", ops.relu(x + 1), w), device=device, arch=arch)
    assert_exact(layer(x, w), conv.expected("fprop", np.maximum(wide(x) + 1, 0), wide(w)))


def test_a_small_network(device):
    def network(lib, x, stem, depthwise, mix):
        x = lib.max_pool2d(lib.relu(lib.conv2d(x, stem, stride=2, padding=1)), 3, 2, 1)
        x = x + lib.conv2d(x, depthwise, padding=1, groups=16)
        return lib.adaptive_avg_pool2d(lib.conv2d(x, mix), 1)

    shapes = [(2, 3, 16, 16), (16, 3, 3, 3), (16, 1, 3, 3), (24, 16, 1, 1)]
    inputs = [channels_last(integers(shape, F16, limit=1)) for shape in shapes]
    result = tilefuse.jit(lambda *inputs: network(ops, *inputs), device=device)(*inputs)
    assert_close(result, network(torch.nn.functional, *map(to_torch, inputs)).numpy())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("arch", "channels"), [("sm_80", 16), ("sm_90a", 3)])
def test_the_unfolded_matrix_is_never_stored(arch, channels, kind):
    """It would be 25 times the image. A copy of the image, with its channels padded, may be."""
    conv = Conv(1, channels, 8, (48, 16), (5, 5), padding=2)
    with observe() as reports:
        conv.check(kind, "sim", orders=[np.ascontiguousarray] * 2, arch=arch, params=MatmulParams(split_k=1))
    written = sum(sum(report.global_bytes_written.values()) for report in reports)
    unfolded = 25 * 2 * math.prod(conv.shape("y" if kind == "dgrad" else "x"))
    assert 0 < written < unfolded / 2


@pytest.mark.parametrize(("arch", "instruction"), [("sm_90a", "Wgmma"), ("sm_80", "MmaSync")])
@pytest.mark.parametrize("taps", [1, 3])
def test_strided_dgrad_issues_no_mma_for_a_missing_tap(arch, instruction, taps):
    """So it issues as many as the forward pass, when the tiles of both are full."""
    conv, counts = Conv(1, 64, 64, (16, 16), (taps, taps), stride=2, padding=taps // 2), []
    for kind in ("fprop", "dgrad"):
        with observe() as reports:
            conv.check(kind, "sim", arch=arch, params=tile(64, 64, cluster=(1, 1), split_k=1))
        counts.append(sum(report.instructions[instruction] for report in reports))
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("params", [MatmulParams(split_k=3), MatmulParams(split_k_mode="stream")], ids=repr)
def test_two_outputs_of_a_grouped_convolution_whose_tiles_are_shared(device, arch, params):
    conv = Conv(2, 9, 24, (8, 8), (2, 1), stride=2, groups=3)
    operands = conv.operands("dgrad")

    def both(dy, w):
        dx = conv.define("dgrad", dy, w)
        return dx, ops.relu(dx)

    dx, positive = tilefuse.jit(both, device=device, arch=arch, params=params)(*operands)
    expected = conv.expected("dgrad", *operands)
    assert_exact(dx, expected)
    assert_exact(positive, np.maximum(expected, 0))


def test_outputs_of_a_window_kernel_that_differ_in_axes_of_size_one(device):
    conv = Conv(1, 8, 16, (33,), (3,), stride=3, padding=1, groups=8)
    operands = conv.operands("fprop")

    def both(x, w):
        y = conv.define("fprop", x, w)
        return y, ops.squeeze(y, 0) * 2

    y, doubled = tilefuse.jit(both, device=device)(*operands)
    expected = conv.expected("fprop", *operands)
    assert_exact(y, expected)
    assert_exact(doubled, 2 * expected[0])
