"""Operands of every type, and the exact results that they must give."""

import ml_dtypes
import numpy as np

from tilefuse import DataType
from tilefuse.fusion.dtypes import Kind

TYPES = {dtype.short: dtype for dtype in DataType} | {"tf32": DataType.Float}


def values(shape, name, seed=0):
    """Integers over their whole range, with a slice at each end of it. Floats whose sums are exact."""
    dtype, random = TYPES[name], np.random.default_rng([seed, *shape])
    if dtype.kind is Kind.Complex:
        return random.integers(-3, 4, (*shape, 2)).astype(float).view(complex)[..., 0].astype(dtype.numpy)
    if dtype.kind is not Kind.Integer:
        return random.integers(-3, 4, shape).astype(np.float32).astype(dtype.numpy)
    limits = ml_dtypes.iinfo(dtype.numpy)
    numbers = random.integers(limits.min, limits.max + 1, shape)
    numbers[0], numbers[-1] = limits.min, limits.max
    return numbers.astype(dtype.numpy)


def sums_type(name):
    return DataType.Int32 if TYPES[name].kind is Kind.Integer else TYPES[name].compute


def channels_last(x):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1)


def _taps(x, w, stride, pad):
    """The padded image, and for each tap its place in the filter and the pixels that it meets."""
    padded = np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    p, q = (size - taps + 1 for size, taps in zip(padded.shape[2:], w.shape[2:], strict=True))
    return padded, [
        ((..., r, s), (..., slice(r, r + p, stride), slice(s, s + q, stride)))
        for r, s in np.ndindex(w.shape[2:])
    ]


def conv(x, w, stride=1, pad=0):
    padded, taps = _taps(x, w, stride, pad)
    return sum(np.einsum("nchw,kc->nkhw", padded[pixels], w[tap]) for tap, pixels in taps)


def dgrad(dy, w, shape, stride=1, pad=0):
    padded, taps = _taps(np.zeros(shape, w.dtype), w, stride, pad)
    for tap, pixels in taps:
        padded[pixels] += np.einsum("nkhw,kc->nchw", dy, w[tap])
    return padded[..., pad : pad + shape[2], pad : pad + shape[3]]


def wgrad(x, dy, shape, stride=1, pad=0):
    dw = np.zeros(shape, x.dtype)
    padded, taps = _taps(x, dw, stride, pad)
    for tap, pixels in taps:
        dw[tap] = np.einsum("nchw,nkhw->kc", padded[pixels], dy)
    return dw
