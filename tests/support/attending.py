"""Attention in float64, and what a compiled one costs."""

import numpy as np
from kernels import wide

import tilefuse
from tilefuse import ops

SCALE = 0.25


def softmax(scores):
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def exact(q, k, v, mask=True, scale=SCALE, bias=0):
    return softmax(np.where(mask, wide(q) @ wide(k).mT * scale + wide(bias), -np.inf)) @ wide(v)


def assert_near(got, expected):
    """Within the roundings of the weights and of the result, with NaN in the same places."""
    tolerance = {"bfloat16": 2**-6, "float16": 2**-9}.get(got.dtype.name, 1e-5)
    assert got.shape == expected.shape
    np.testing.assert_allclose(wide(got), expected, rtol=tolerance, atol=tolerance * 0.75)


def positions(q, k):
    return ops.arange(q.shape[-2])[:, None], ops.arange(k.shape[-2])


def temporary_bytes(function, *inputs, **options):
    jitted = tilefuse.jit(function, **options)
    return sum(jitted._dispatchers[jitted._options].compile_job(inputs, {}, None)[1].temporary_bytes)


def chains(program):
    return [kernel for kernel in program.kernels if "_chain_" in kernel.name]
