"""What the tests of fused kernels share."""

import pytest
from kernels import ARCHS, assert_close

import tilefuse


def listed(results):
    return list(results) if isinstance(results, list | tuple) else [results]


def run(function, *inputs, device, kernels=1, fuse="always", compare=assert_close, **options):
    """Check the number of kernels, and the results against the reference. Returns the program."""
    program = tilefuse.jit(function, device=device, fuse=fuse, **options).compile(*inputs)
    assert kernels in (None, len(program.kernels)), program.explain()
    for got, expected in zip(listed(program(*inputs)), listed(program.reference(*inputs)), strict=True):
        assert got.dtype == expected.dtype
        compare(got, expected)
    return program


def compiled(function, *inputs, arch="sm_90a", **options):
    return tilefuse.jit(function, device="sim", arch=arch, **options).compile(*inputs)


def on_both_archs(names, cases):
    """Parametrizes a test over the cases, `arch` and `device`. On the simulator, where time is short, the
    cases take turns at the architectures."""
    rows = []
    for n, case in enumerate(cases):
        values = case if isinstance(case, tuple) else (case,)
        rows.append(pytest.param(*values, ARCHS[n % 2], "sim"))
        rows += [pytest.param(*values, arch, "cuda", marks=pytest.mark.gpu) for arch in ARCHS]
    return pytest.mark.parametrize(f"{names}, arch, device", rows)
