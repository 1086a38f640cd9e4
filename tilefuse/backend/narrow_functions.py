"""Functions of 16-bit floats, to the accuracy that such a result can show.

The float32 forms take so many instructions that an epilogue with one outlasts its matmul. Both of these are
one sigmoid, which is two instructions of the special function unit.
"""

from __future__ import annotations

from typing import Any

from tilefuse.fusion import ops
from tilefuse.fusion.dtypes import DataType
from tilefuse.fusion.ir.tensor import TensorView

_NARROW = (DataType.Half, DataType.BFloat16)
_LINEAR_BELOW = 2.0**-6  # there tanh(x) is x to 13 bits, while the difference from 1 loses digits

# The log-odds of the normal distribution, in odd powers from the first. It is a minimax fit that keeps GELU
# within 2^-12 of its value, or 2^-24 of its argument. It rises everywhere, so it needs no clamp.
_LOG_ODDS = (1.5947937, 0.073969509, -0.00058360646, -2.2373367e-05, 8.0013317e-07)


def tanh(x: TensorView) -> TensorView:
    if x.dtype not in _NARROW:
        return ops.tanh(x)
    wide = ops.cast(x, DataType.Float)  # so that no cut between kernels rounds the sigmoid
    is_small = ops.abs(wide) - _LINEAR_BELOW < 0  # a test of a sign, which has nothing before it rounded
    return ops.where(is_small, wide, ops.sigmoid(wide * 2) * 2 - 1)


def gelu(x: TensorView, approximate: str = "none") -> TensorView:
    if x.dtype not in _NARROW or approximate != "none":
        return ops.gelu(x, approximate)
    wide = ops.cast(x, DataType.Float)
    square = wide * wide
    factor: Any = _LOG_ODDS[-1]
    for coefficient in reversed(_LOG_ODDS[:-1]):
        factor = factor * square + coefficient
    return wide * ops.sigmoid(wide * factor)
