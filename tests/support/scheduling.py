"""What the tests of the schedulers share."""

import numpy as np

import tilefuse
from tilefuse.runtime.on_simulator import observe


def integers(*shape, dtype=np.float32, seed=0):
    """Small integers, whose sums and products are exact in any order."""
    return np.asarray(np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype))


def _listed(results):
    return results if isinstance(results, list | tuple) else [results]


def check(function, *inputs, device, kernels=None, tolerance=0, **options):
    """Compile and run the function, and compare it with the NumPy reference. Returns the program."""
    program = tilefuse.jit(function, device=device, **options).compile(*inputs)
    assert kernels in (None, len(program.kernels)), program.explain()
    for got, want in zip(_listed(program(*inputs)), _listed(program.reference(*inputs)), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        np.testing.assert_allclose(got.astype(float), want.astype(float), rtol=tolerance, atol=tolerance)
    return program


def reports(function, *inputs):
    with observe() as collected:
        tilefuse.jit(function, device="sim")(*inputs)
    return collected


def traffic(function, *inputs):
    """The bytes that the simulated kernels read from global memory, and those that they write."""
    collected = reports(function, *inputs)
    read = sum(report.global_bytes_read.total() for report in collected)
    return read, sum(report.global_bytes_written.total() for report in collected)
