"""The scalar functions of `fusion.ir.scalars`, on NumPy scalars and on vectors over lanes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilefuse.fusion.dtypes import DataType, Kind
from tilefuse.fusion.ir.nodes import Number
from tilefuse.runtime.simulator.lanes import Array

E4M3_LARGEST = 448.0
E2M1_SIZES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)  # by the three low bits


def cast(x: Any, dtype: DataType) -> Any:
    """Converts as a card does: floats clamp to an integer's range and saturate to e4m3, and integers wrap."""
    source = x.dtype
    if source == dtype.numpy:
        return x
    if source.kind == "c" and dtype.kind not in (Kind.Complex, Kind.Bool):
        x = x.real
    elif source.itemsize < 4 and source.kind not in "biu":
        x = x.astype(np.float32)
    if dtype.kind is Kind.Integer and x.dtype.kind == "f":
        return _clamp_to_integer(x.astype(np.float64), dtype)
    if dtype.kind is Kind.Float and dtype.bits == 8:
        x = x.astype(np.float32)
    if dtype is DataType.Float8_e8m0fnu:
        return _to_e8m0(x)
    if dtype is DataType.Float8_e4m3fn:
        x = np.clip(x, -E4M3_LARGEST, E4M3_LARGEST)
    return x.astype(dtype.numpy)


def _to_e8m0(x: Any) -> Any:
    """The exponent, which the first bit of the fraction rounds up, except in 2^-127 itself."""
    size = np.abs(x).view(np.uint32)
    code = np.where(size == 1 << 22, 0, np.minimum((size >> 23) + (size >> 22 & 1), 255))
    return code.astype(np.uint8).view(DataType.Float8_e8m0fnu.numpy)[()]


def _to_e2m1(x: Any) -> Any:
    """Counts the midpoints that the size has passed. A tie goes to the even code."""
    middles = enumerate((E2M1_SIZES[:-1] + E2M1_SIZES[1:]) / 2)
    code = sum(np.abs(x) >= middle if below % 2 else np.abs(x) > middle for below, middle in middles)
    return np.where(np.isnan(x), 0, code + 8 * np.signbit(x)).astype(np.uint8)[()]


def _e2m1(byte: Any, lift: Any) -> Any:
    code = np.left_shift(byte, lift) >> 4
    return np.where(code & 8, -E2M1_SIZES[code & 7], E2M1_SIZES[code & 7])[()]


def _clamp_to_integer(x: Any, dtype: DataType) -> Any:
    limits = np.iinfo(dtype.numpy)
    # The largest int64 is no float64, so the upper end is chosen after the conversion.
    above = x >= float(limits.max)
    inside = np.where(above | np.isnan(x), 0.0, np.maximum(x, limits.min)).astype(np.int64)
    return np.where(above, limits.max, inside).astype(dtype.numpy)[()]


def constant(value: Number, dtype: DataType) -> Any:
    return cast(np.asarray(value)[()], dtype)


def _nibble(word: Any, lift: Any) -> Any:
    return (np.left_shift(word, lift) >> 8 * word.itemsize - 4).astype(np.float32)


def _scaled_nibble(word: Any, lift: Any, scale: Any) -> Any:
    return (_nibble(word, lift) * scale.astype(np.float32)).astype(scale.dtype)


def _scaled_e2m1(byte: Any, lift: Any, scale: Any) -> Any:
    return (_e2m1(byte, lift) * scale.astype(np.float32)).astype(scale.dtype)


def _by_element(function: Callable[[float], float]) -> Callable[[Any], Any]:
    vectorized = np.frompyfunc(function, 1, 1)
    return lambda x: np.asarray(vectorized(x), x.dtype)[()]


def _trunc_divide(a: Any, b: Any) -> Any:
    if a.dtype.kind == "f":
        return np.trunc(a / b)
    return np.floor_divide(a - np.fmod(a, b), b)


def _pow(a: Any, b: Any) -> Any:
    if a.dtype.kind != "i":
        return np.power(a, b)
    # A negative power is a fraction that truncates to zero, unless the base is 1 or -1.
    power = np.power(a, np.where(b < 0, b & 1, b))
    return np.where((b < 0) & (np.abs(a) != 1), 0, power)[()]


def _where(condition: Array, a: Any, b: Any) -> Any:
    return np.where(condition, a, b)[()]


def _complex(real: Any, imaginary: Any) -> Any:
    return np.stack(np.broadcast_arrays(real, imaginary), -1).view(f"c{2 * real.itemsize}")[..., 0][()]


def _philox(key: Any, high: Any, low: Any, word: Any) -> Any:
    """Written from the paper by Salmon and others, in words of 32 bits that wrap."""
    pairs = np.stack(np.broadcast_arrays(low, high, key), -1).astype("<i8").view("<u4")
    counter, keys = pairs[..., :4], pairs[..., 4:]
    for _ in range(7):
        products = (counter[..., ::2] * np.array([0xD2511F53, 0xCD9E8D57], "<u8")).view("<u4")
        counter, kept = products[..., ::-1].copy(), counter[..., 1::2]
        counter[..., ::2] ^= kept ^ keys
        keys = keys + np.array([0x9E3779B9, 0xBB67AE85], np.uint32)
    return np.choose(word, np.moveaxis(counter, -1, 0)).astype(np.int64)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "div": np.divide,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp": np.exp,
    "exp2": np.exp2,
    "exp2_term": np.exp2,
    "nibble_to_f32": _nibble,
    "nibble_bf16": lambda word, lift: _nibble(word, lift).astype(DataType.BFloat16.numpy),
    "nibble_f16": lambda word, lift: _nibble(word, lift).astype(np.float16),
    "e2m1_to_f32": _e2m1,
    "to_e2m1": _to_e2m1,
    **{f"scaled_nibble_{name}": _scaled_nibble for name in ("bf16", "f16", "bf16_as_f32", "f16_as_f32")},
    **{f"scaled_nibble_e2m1_{name}": _scaled_e2m1 for name in ("bf16", "bf16_as_f32")},
    "expm1": np.expm1,
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "log1p": np.log1p,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "atan2": np.arctan2,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "tanh": np.tanh,
    "erf": _by_element(math.erf),
    "erfc": _by_element(math.erfc),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "round": np.rint,
    "copysign": np.copysign,
    "logaddexp": np.logaddexp,
    "philox": _philox,
    "neg": np.negative,
    "abs": np.abs,
    "add": np.add,
    "sub": np.subtract,
    "unfused_sub": np.subtract,
    "mul": np.multiply,
    "pow": _pow,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "floor_divide": np.floor_divide,
    "trunc_divide": _trunc_divide,
    "remainder": np.remainder,
    "fmod": np.fmod,
    "bitwise_not": np.invert,
    "bitwise_and": np.bitwise_and,
    "bitwise_or": np.bitwise_or,
    "bitwise_xor": np.bitwise_xor,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "where": _where,
    "modulus": np.abs,
    "conj": np.conj,
    "real": np.real,
    "imag": np.imag,
    "complex": _complex,
    "multiply_add": lambda a, b, c: a * b + c,
}


def rounded_to_tf32(bits: Any, *, ties_away: bool) -> Any:
    """The bits of float32 numbers, rounded to the nearest with 10 bits of fraction. NaN stays NaN."""
    half = np.uint32(0x1000) if ties_away else np.uint32(0xFFF) + (bits >> 13 & 1)
    return np.where(
        np.isnan(bits.view(np.float32)), np.uint32(0x7FFFE000), (bits + half) & np.uint32(0xFFFFE000)
    )
