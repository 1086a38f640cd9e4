"""Sizes beyond the limits of TMA and of the grid: compiled as they are, and run with the limits lowered."""

import numpy as np
import pytest
from kernels import ARCHS, assert_exact, integers

import tilefuse
from examples import tutorial_matmul
from tilefuse import DataType, MatmulParams, ScheduleError, TensorSpec, ops
from tilefuse.codegen.passes import grid
from tilefuse.scheduler.analysis import specialize

HUGE = 2**31 + 4096


def spec(*shape, strides=None):
    return TensorSpec(shape, DataType.BFloat16, strides)


def product(a, b):
    return a @ b


def uses_tma(program):
    return any("TensorMap" in kernel.cuda_code for kernel in program.kernels)


# Each function, with its inputs for a given length.
LONG_AXES = {
    "M": (product, lambda n: [spec(n, 8), spec(8, 8)]),
    "N": (product, lambda n: [spec(8, 8), spec(8, n)]),
    "K": (product, lambda n: [spec(8, n), spec(n, 8)]),
    "batch": (product, lambda n: [spec(n, 8, 8), spec(n, 8, 8)]),
    "merged rows": (product, lambda n: [spec(n // 64, 64, 8), spec(8, 8)]),
    "stride": (product, lambda n: [spec(2, 64, strides=(256 * n, 1)), spec(64, 64)]),
    "side input": (lambda a, b, c: a @ b + c, lambda n: [spec(n, 8), spec(8, 64), spec(n, 64)]),
    "groups": (ops.grouped_mm, lambda n: [spec(n, 8), spec(4, 8, 8), TensorSpec([4], DataType.Int)]),
    "images": (ops.conv, lambda n: [spec(n // 2, 64, 4, strides=(256, 1, 64)), spec(8, 64, 3)]),
}


@pytest.mark.parametrize(("function", "inputs"), LONG_AXES.values(), ids=LONG_AXES)
def test_only_sizes_within_its_limits_get_tma(function, inputs):
    jitted = tilefuse.jit(function, device="sim", arch="sm_90a")
    assert [uses_tma(jitted.compile(*inputs(n))) for n in (2**30, HUGE, 2**30)] == [True, False, True]


@pytest.mark.parametrize(
    ("a", "cause"),
    [
        (spec(HUGE, 64), f"an axis of {HUGE} elements"),
        (spec(2, 64, strides=(2**39, 1)), f"a stride of {2**40}"),
    ],
)
def test_a_hand_schedule_cannot_ask_for_tma_beyond_its_limits(a, cause):
    layer = tilefuse.jit(
        lambda x, w, bias: x @ w.T + bias, device="sim", arch="sm_90a", schedule=tutorial_matmul.schedule
    )
    assert uses_tma(layer.compile(spec(2**30, 64), spec(64, 64), spec(64)))
    with pytest.raises(ScheduleError, match=f"TMA cannot address x: it has {cause}.* Use Copy.Async"):
        layer.compile(a, spec(64, 64), spec(64))


@pytest.mark.parametrize(
    ("function", "params"),
    [
        (lambda a, b, c: a @ b + c, MatmulParams(cluster=(2, 1), schedule="pingpong")),
        (lambda a, b, c: ops.sum((a @ b) * c, 0), None),
        (lambda a, b, c: ops.relu(a) @ b, MatmulParams(cta_tile=(256, 16, 64), warp_tile=(64, 16, 64))),
    ],
    ids=["cluster", "reduction", "four warpgroups"],
)
def test_products_without_tma(function, params, device, monkeypatch):
    monkeypatch.setattr(specialize, "TMA_MAX_EXTENT", 100)
    inputs = integers((136, 24), limit=1), integers((24, 40), limit=1), integers((136, 40), limit=1)
    program = tilefuse.jit(function, device=device, arch="sm_90a", fuse="always", params=params).compile(
        *inputs
    )
    assert not uses_tma(program) and "wgmma" in program.kernels[0].cuda_code
    assert_exact(program(*inputs), program.reference(*inputs))


@pytest.mark.parametrize(
    ("arch", "dtype", "params"),
    [
        *((arch, np.float32, None) for arch in ARCHS),
        ("sm_80", np.float16, None),
        ("sm_90a", np.float16, MatmulParams(schedule="cooperative", persistent=False, cluster=(2, 1))),
    ],
)
def test_a_grid_of_several_rows(arch, dtype, params, device, monkeypatch):
    monkeypatch.setattr(specialize, "MAX_32_BIT_INDEX", 0)
    monkeypatch.setattr(grid, "MAX_GRID_BLOCKS", 5)
    a = integers((7, 8, 8), dtype)
    program = tilefuse.jit(product, device=device, arch=arch, params=params).compile(a, a)
    assert "blockIdx.y" in program.kernels[0].cuda_code
    assert_exact(program(a, a), a @ a)
