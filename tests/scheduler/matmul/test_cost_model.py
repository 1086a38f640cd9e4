"""The cost model's choices follow from the shape in the ways that a kernel engineer would expect."""

import pytest

import tilefuse
from tilefuse import DataType, TensorSpec


def choice(m, n, k, arch="sm_90a"):
    specs = (TensorSpec(shape, DataType.BFloat16) for shape in ((m, k), (n, k)))
    return tilefuse.jit(lambda a, b: a @ b.T).compile(*specs, device="sim", arch=arch).kernels[0].params


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_large_problems_get_large_tiles(arch):
    m, n, _ = choice(8192, 8192, 8192, arch).cta_tile
    assert m * n >= 128 * 128


def test_a_short_k_hides_the_epilogue_behind_another_tile():
    assert choice(16384, 4096, 512).schedule == "pingpong"


def test_a_small_m_becomes_the_instructions_n():
    specs = (TensorSpec((rows, 8192), DataType.BFloat16) for rows in (16, 8192))
    constant_rows = tilefuse.jit(lambda a, b: a.reshape(16, 8192) @ b.T, device="sim", arch="sm_90a")
    assert constant_rows.compile(*specs).kernels[0].params.cta_tile[0] == 16


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_few_tiles_share_a_long_k(arch):
    assert choice(512, 512, 32768, arch).split_k_mode in ("stream", "parallel")
    params = choice(64, 64, 1 << 20, arch)
    assert (params.split_k_mode, params.split_k > 16) == ("parallel", True)
