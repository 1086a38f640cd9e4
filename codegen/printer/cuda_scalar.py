"""Scalar types and functions in CUDA C++, with the few helpers that they need."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import numpy as np

from tilefuse.codegen.printer import cuda_complex
from tilefuse.fusion.dtypes import DataType, Kind
from tilefuse.fusion.ir.nodes import Number

FUNCTION = "__device__ __forceinline__"


def _narrow_float(name: str, bits: int, widen: str, narrow: str) -> dict[str, str]:
    return {
        name: f"struct {name} {{ u{bits} bits; }};",
        f"{name}_to_f32": f"{FUNCTION} f32 {name}_to_f32({name} x) {{\n  {widen}\n}}",
        f"to_{name}": f"{FUNCTION} {name} to_{name}(f32 x) {{\n  {narrow}\n}}",
    }


def _to_16_bits(name: str) -> str:
    """Writes a cast to a 16-bit float by the instruction for a pair, which is four times as fast."""
    return f'u32 r;\n  asm("cvt.rn.{name}x2.f32 %0, %1, %1;" : "=r"(r) : "f"(x));\n  return {{(u16)r}};'


def _overflow(name: str, x: str, step: int) -> str:
    """The term that takes a saturated e5m2 on to infinity, the next code. PTX can only saturate."""
    return f" + (fabsf({x}) >= 61440.0f ? {step} : 0)" if name == "e5m2" else ""


def _magnitude(mantissa: int, bias: int, largest: int) -> str:
    """Sets `r` to the bits of a narrow float for `fabsf(x)`. It rounds to nearest even, and saturates."""
    cut = 23 - mantissa
    return f"""const f32 size = fminf(fabsf(x), {largest}.0f);
  const u32 bits = __float_as_uint(size);
  const u32 normal = (bits + {(1 << cut - 1) - 1} + (bits >> {cut} & 1)) >> {cut};
  r = size < 0x1p{1 - bias}f ? __float2uint_rn(size * 0x1p{bias - 1 + mantissa}f)
      : normal - {127 - bias << mantissa};"""


def _to_8_bits(name: str, mantissa: int, bias: int, largest: int) -> str:
    """Rounds to nearest even, in one instruction where the card has it."""
    return f"""u16 r;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.satfinite.{name}x2.f32 %0, %1, %1;" : "=h"(r) : "f"(x));
#else
  {_magnitude(mantissa, bias, largest)}
  r = x != x ? 0x7F : r | __float_as_uint(x) >> 31 << 7;
#endif
  return {{(u8)(r{_overflow(name, "x", 1)})}};"""


def _float_pair(name: str) -> str:
    return f"""{FUNCTION} u16 to_{name}x2(f32 low, f32 high) {{
#if __CUDA_ARCH__ >= 890
  u16 r;
  asm("cvt.rn.satfinite.{name}x2.f32 %0, %1, %2;" : "=h"(r) : "f"(high), "f"(low));
  return r{_overflow(name, "low", 1)}{_overflow(name, "high", 256)};
#else
  return to_{name}(low).bits | to_{name}(high).bits << 8;
#endif
}}"""


def _integer_pair(name: str, ptx: str) -> str:
    """Writes a cast of two floats to 8-bit integers.

    From sm_86 on this is one instruction, which also takes in a `round` just before it.
    """
    return f"""{FUNCTION} u16 to_{name}x2(f32 low, f32 high) {{
  u32 r;
  asm("cvt.pack.sat.{ptx}.s32.b32 %0, %1, %2, 0;"
      : "=r"(r) : "r"(__float2int_rz(high)), "r"(__float2int_rz(low)));
  return r;
}}"""


def _integer_nibbles(name: str, base: int, one: int) -> str:
    """Sets `x` to two 4-bit integers as 16-bit floats. The last place of the float `base` is worth 1."""
    return f"""const u32 zero = (T)-1 < 0 ? {(base + 8) * 0x10001:#x} : {base * 0x10001:#x};
  u32 x = sizeof(T) == 1 ? (u8)byte * 0x1001u : (u32)byte >> (28 - lift) % 16;
  asm("lop3.b32 %0, %0, 0x000F000F, %1, 0x6A;" : "+r"(x) : "r"(zero));
  asm("fma.rn.{name}x2 %0, %0, %1, %2;" : "+r"(x) : "r"({one * 0x10001:#x}), "r"(zero | 0x80008000));"""


_BF16_NIBBLES = _integer_nibbles("bf16", 0x4300, 0x3F80)
_F16_NIBBLES = _integer_nibbles("f16", 0x6400, 0x3C00)
# Sets `x` to both e2m1 of a byte as bfloat16, in the way of `e2m1_to_f32`.
_E2M1_NIBBLES = """u32 x = (byte * 0x1001u & 0x000F000F) * 0x1040 & 0x81C081C0;
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(0x7E807E80), "r"(0x80008000));"""


def _half_of_pair(name: str, pair: str) -> str:
    return f"""{name} low, high;
  asm("mov.b32 {{%0, %1}}, %2;" : "=h"(low.bits), "=h"(high.bits) : "r"({pair}));
  return lift >= 4 * sizeof(T) ? low : high;"""


def _plain_nibbles(name: str, widen: str) -> dict[str, str]:
    """Like `_scaled_nibbles`, without a scale."""
    head = f"template <class T> {FUNCTION} {name} nibble_{name}(T byte, T lift)"
    return {f"nibble_{name}": f"{head} {{\n  {widen}\n  {_half_of_pair(name, 'x')}\n}}"}


def _scaled_nibbles(name: str, widen: str, prefix: str = "") -> dict[str, str]:
    """`(byte << lift >> 4) * scale`, or `>> 28` for an int32. The code in `widen` unpacks a pair.

    Both halves of a byte, or two nibbles 16 bits apart, share a register, so the compiler merges their calls.
    It sees through a `mov` where they are stored side by side, and through shifts where they are widened.
    """
    pair, one_half = f"scaled_nibbles_{prefix}{name}", f"scaled_nibble_{prefix}{name}"
    start, parameters = f"template <class T> {FUNCTION}", f"(T byte, T lift, {name} scale)"
    return {
        pair: f"""{start} u32 {pair}(T byte, T lift, {name} scale) {{
  {widen}
  asm("fma.rn.{name}x2 %0, %0, %1, %2;" : "+r"(x) : "r"(scale.bits * 0x10001u), "r"(0x80008000));
  return x;
}}""",
        one_half: f"""{start} {name} {one_half}{parameters} {{
  {_half_of_pair(name, f"{pair}(byte, lift, scale)")}
}}""",
        f"{one_half}_as_f32": f"""{start} f32 {one_half}_as_f32{parameters} {{
  return {name}_to_f32({{(u16)({pair}(byte, lift, scale) >> (lift >= 4 * sizeof(T) ? 0 : 16))}});
}}""",
    }


# Each definition may use those above it. A kernel gets only the ones that it mentions.
DEFINITIONS: dict[str, str] = {
    **{
        name: f"typedef {spelling} {name};"
        for name, spelling in {
            "i8": "signed char",
            "u8": "unsigned char",
            "i16": "short",
            "u16": "unsigned short",
            "i32": "int",
            "u32": "unsigned int",
            "i64": "long long",
            "u64": "unsigned long long",
            "f32": "float",
            "f64": "double",
        }.items()
    },
    **cuda_complex.DEFINITIONS,
    "TensorMap": "struct alignas(64) TensorMap { u64 opaque[16]; };",
    **_narrow_float("bf16", 16, "return __uint_as_float((u32)x.bits << 16);", _to_16_bits("bf16")),
    **_narrow_float(
        "f16",
        16,
        'f32 r;\n  asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"(x.bits));\n  return r;',
        _to_16_bits("f16"),
    ),
    **_narrow_float(
        "e4m3",
        8,
        "const u16 size = x.bits & 0x7F, shifted = (x.bits & 0x80) << 8 | size << 7;\n"
        "  return size == 0x7F ? __uint_as_float(0x7FFFFFFF) : f16_to_f32({shifted}) * 256.0f;",
        _to_8_bits("e4m3", 3, 7, 448),
    ),
    **_narrow_float("e5m2", 8, "return f16_to_f32({(u16)(x.bits << 8)});", _to_8_bits("e5m2", 2, 15, 57344)),
    **{f"to_{name}x2": _float_pair(name) for name in ("e4m3", "e5m2")},
    # The exponent of a float32. The lowest code is the subnormal 2^-127, and the highest is NaN.
    **_narrow_float(
        "e8m0",
        8,
        "return __uint_as_float((u32)x.bits << 23 | (x.bits == 0 || x.bits == 255) << 22);",
        "const u32 size = __float_as_uint(x) & 0x7FFFFFFF;\n"
        "  return {(u8)(size <= 0x400000 ? 0 : min((size + 0x400000) >> 23, 255u))};",
    ),
    "to_e8m0x2": f"""{FUNCTION} u16 to_e8m0x2(f32 low, f32 high) {{
  return to_e8m0(low).bits | to_e8m0(high).bits << 8;
}}""",
    "to_e2m1": f"""{FUNCTION} u8 to_e2m1(f32 x) {{
  u32 r;
  {_magnitude(1, 1, 6)}
  return x != x ? 0 : r | __float_as_uint(x) >> 31 << 3;
}}""",
    # The e2m1 `byte << lift >> 4`. Around the lowest bits of a float's exponent, it is 2^126 times too small.
    "e2m1_to_f32": f"""template <class T> {FUNCTION} f32 e2m1_to_f32(T byte, T lift) {{
  const u32 code = (u32)byte << lift & 0xF0;
  return __uint_as_float(code * 0x01040000 & 0x81C00000) * 0x1p126f;
}}""",
    **{f"to_{name}x2": _integer_pair(name, ptx) for name, ptx in (("i8", "s8"), ("u8", "u8"))},
    **{f"to_{t}": f"{FUNCTION} {t} to_{t}(f32 x) {{ return to_{t}x2(x, x); }}" for t in ("i8", "u8")},
    # Bytes `half` and `half + 2` of a word. As float16, the bits of an e4m3 are 256 times too small.
    "e4m3x2_to_f16x2": f"""{FUNCTION} u32 e4m3x2_to_f16x2(u32 x, int half) {{
  const u32 top = half ? x : x << 8, size = top >> 1 & 0x3F803F80, nan = size + 0x00800080 & 0x40004000;
  asm("mul.f16x2 %0, %1, %2;" : "=r"(x) : "r"(top & 0x80008000 | size | nan), "r"(0x5C005C00));
  return x;
}}""",
    "e5m2x2_to_f16x2": f"""{FUNCTION} u32 e5m2x2_to_f16x2(u32 x, int half) {{
  return __byte_perm(x, 0, half ? 0x3414 : 0x2404);
}}""",
    "smem_address": f"{FUNCTION} u32 smem_address(const void* p) {{ return __cvta_generic_to_shared(p); }}",
    "warp_index": f"{FUNCTION} int warp_index() {{ return __shfl_sync(~0u, threadIdx.x / 32, 0); }}",
    "descriptor": f"""{FUNCTION} u64 descriptor(const void* start, u64 fields) {{
  return fields | (smem_address(start) & 0x3FFFF) >> 4;
}}""",
    "floor_div": f"template <class T> {FUNCTION} T floor_div(T a, T b) {{ return a / b - (a % b < 0); }}",
    "floor_mod": f"""template <class T> {FUNCTION} T floor_mod(T a, T b) {{
  return a % b + (a % b < 0 ? b : 0);
}}""",
    "to_integer": f"""template <class T, class F> {FUNCTION} T to_integer(F x, T lowest, T highest) {{
  return x != x ? 0 : x <= (F)lowest ? lowest : x >= (F)highest ? highest : (T)x;
}}""",
    **{
        f"{name}_f32": f"""{FUNCTION} f32 {name}_f32(f32 a, f32 b) {{
  asm("{name[:3]}.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}}"""
        for name in ("maximum", "minimum")
    },
    "maximum": f"template <class T> {FUNCTION} T maximum(T a, T b) {{ return a != a || a > b ? a : b; }}",
    "minimum": f"template <class T> {FUNCTION} T minimum(T a, T b) {{ return a != a || a < b ? a : b; }}",
    "sigmoid_f32": f"""{FUNCTION} f32 sigmoid_f32(f32 x) {{
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * -1.442695041f));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x + 1.0f));
  return x;
}}""",
    "exp2_term_f32": f"""{FUNCTION} f32 exp2_term_f32(f32 x) {{
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}}""",
    # `byte << lift >> 4`. The bits go into a float whose last place is theirs, since conversions are slow.
    "nibble_to_f32": f"""template <class T> {FUNCTION} f32 nibble_to_f32(T byte, T lift) {{
  if (sizeof(T) == 4)
    return (u32)lift < 32 ? __uint_as_float((u32)byte << lift >> 28 ^ 0x4B000008) - 8388616.0f : 0;
  const u32 sign = (T)-1 < 0 ? 8 : 0, high = (u8)lift < 8 ? (u32)byte << lift : 0;
  if (lift == 4) return __uint_as_float(byte & 15 ^ (0x4B000000 | sign)) - (8388608.0f + sign);
  return __uint_as_float(high & 0xF0 ^ (0x49000000 | sign << 4)) - (524288.0f + sign);
}}""",
    **_plain_nibbles("bf16", _BF16_NIBBLES),
    **_plain_nibbles("f16", _F16_NIBBLES),
    **_scaled_nibbles("bf16", _BF16_NIBBLES),
    **_scaled_nibbles("f16", _F16_NIBBLES),
    **_scaled_nibbles("bf16", _E2M1_NIBBLES, "e2m1_"),
    "byte_to_f32": f"""template <class T> {FUNCTION} f32 byte_to_f32(T byte) {{
  const u32 sign = (T)-1 < 0 ? 128 : 0;
  return __uint_as_float((u8)byte ^ (0x4B000000 | sign)) - (8388608.0f + sign);
}}""",
    "logaddexp": f"""template <class T> {FUNCTION} T logaddexp(T a, T b) {{
  return maximum(a, b) + (a == b ? (T)0.6931471805599453 : log1p(exp(-fabs(a - b))));
}}""",
    "bitcast": f"""template <class T, class F> {FUNCTION} T bitcast(F x) {{
  union {{ F from; T to; }} bits = {{x}};
  return bits.to;
}}""",
    # The compiler shares the rounds between neighbours that differ only in `word`.
    "philox": f"""template <class T> {FUNCTION} T philox(T key, T high, T low, T word) {{
  u32 a = low, b = low >> 32, c = high, d = high >> 32, k0 = key, k1 = key >> 32;
  #pragma unroll
  for (int round = 0; round < 7; ++round, k0 += 0x9E3779B9, k1 += 0xBB67AE85) {{
    const u64 first = (u64)a * 0xD2511F53, second = (u64)c * 0xCD9E8D57;
    a = (u32)(second >> 32) ^ b ^ k0, b = second, c = (u32)(first >> 32) ^ d ^ k1, d = first;
  }}
  return word & 2 ? (word & 1 ? d : c) : (word & 1 ? b : a);
}}""",
    "remainder_float": f"""template <class T> {FUNCTION} T remainder_float(T a, T b) {{
  const T rest = fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}}""",
    "floor_divide_float": f"""template <class T> {FUNCTION} T floor_divide_float(T a, T b) {{
  if (b == 0) return a / b;
  const T rest = fmod(a, b), quotient = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0));
  return quotient == 0 ? copysign((T)0, a / b) : floor(quotient) + (quotient - floor(quotient) > (T)0.5);
}}""",
    "trunc_divide_int": f"""template <class T> {FUNCTION} T trunc_divide_int(T a, T b) {{
  return b == 0 ? 0 : (i64)b == -1 ? (T)(0 - (u64)a) : a / b;
}}""",
    "fmod_int": f"""template <class T> {FUNCTION} T fmod_int(T a, T b) {{
  return b == 0 || (i64)b == -1 ? 0 : a % b;
}}""",
    "floor_divide_int": f"""template <class T> {FUNCTION} T floor_divide_int(T a, T b) {{
  return trunc_divide_int(a, b) - (fmod_int(a, b) != 0 && ((i64)a < 0) != ((i64)b < 0));
}}""",
    "remainder_int": f"""template <class T> {FUNCTION} T remainder_int(T a, T b) {{
  const T rest = fmod_int(a, b);
  return rest != 0 && ((i64)rest < 0) != ((i64)b < 0) ? rest + b : rest;
}}""",
    "pow_int": f"""template <class T> {FUNCTION} T pow_int(T a, T b) {{
  if ((i64)b < 0) return a == 1 ? 1 : (i64)a == -1 ? (b & 1 ? a : 1) : 0;
  u64 power = 1;
  for (u64 square = a; b; b >>= 1, square *= square) power *= b & 1 ? square : 1;
  return power;
}}""",
    "shift_left_int": f"""template <class T> {FUNCTION} T shift_left_int(T a, T b) {{
  return (u64)b < 8 * sizeof(T) ? (u64)a << b : 0;
}}""",
    "shift_right_int": f"""template <class T> {FUNCTION} T shift_right_int(T a, T b) {{
  return (u64)b < 8 * sizeof(T) ? a >> b : (i64)a < 0 ? -1 : 0;
}}""",
}

_INFIX = {
    **{
        "add": "+",
        "sub": "-",
        "mul": "*",
        "div": "/",
        "bitwise_and": "&",
        "bitwise_or": "|",
        "bitwise_xor": "^",
    },
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
}
_C_LIBRARY = {"abs": "fabs", "round": "rint"}  # the others have the C library's names already


def words(text: str) -> set[str]:
    return set(re.findall(r"[A-Za-z_]\w*", text))


def definitions_for(text: str) -> list[str]:
    needed, found = words(text), []
    for name, definition in reversed(DEFINITIONS.items()):
        if name in needed:
            found.append(definition)
            needed |= words(definition)
    return found[::-1]


def literal(number: Number, dtype: DataType) -> str:
    if dtype is not dtype.compute:
        return f"{dtype.short}{{}}" if number == 0 else f"to_{dtype.short}({literal(number, dtype.compute)})"
    if dtype.kind is Kind.Complex:
        part = dtype.stored
        return cuda_complex.pair(literal(number.real, part), literal(number.imag, part), part)
    assert not isinstance(number, complex)
    if dtype.kind is Kind.Bool:
        return "true" if number else "false"
    if dtype.kind is Kind.Integer:
        value = int(np.array(int(number) % 2**64, np.uint64).astype(dtype.numpy))
        suffix = "LL" * (dtype.bits == 64)
        text = f"({value + 1}{suffix} - 1)" if value in (-(2**31), -(2**63)) else f"{value}{suffix}"
        return text if dtype.bits >= 32 else f"({dtype.short}){text}"
    with np.errstate(over="ignore"):
        rounded = dtype.numpy.type(number)
    if not math.isfinite(rounded):
        return f"({dtype.short})__uint_as_float({np.float32(rounded).view(np.uint32):#X})".replace("0X", "0x")
    return str(rounded) + "f" * (dtype is DataType.Float)


def cast(operand: str, source: DataType, target: DataType) -> str:
    if source is not source.compute:
        return f"{source.short}_to_f32({operand})"
    if target is not target.compute:
        return f"to_{target.short}({operand})"
    if source.kind is Kind.Complex and target.kind in (Kind.Integer, Kind.Float):
        return cast(f"{operand}.re", source.stored, target)
    if Kind.Complex in (source.kind, target.kind):
        return cuda_complex.cast(operand, source, target)
    if source.kind is Kind.Float and target.kind is Kind.Integer:
        limits = np.iinfo(target.numpy)
        lowest, highest = literal(limits.min, target), literal(limits.max, target)
        if source is DataType.Float and target.bits == 8:
            return f"to_{target.short}({operand})"
        if source is DataType.Float and target.bits <= 32:  # this conversion saturates, and makes NaN zero
            return f"({target.short})min(max(__float2int_rz({operand}), {lowest}), {highest})"
        return f"to_integer<{target.short}>({operand}, {lowest}, {highest})"
    if source in (DataType.Int8, DataType.UInt8) and target is DataType.Float:
        return f"byte_to_f32<{source.short}>({operand})"
    return f"({target.short}){operand}"


def apply(function: str, args: Sequence[str], dtype: DataType) -> str:
    """A function of operands of type `dtype`, each of which is a name, a call or in parentheses."""
    name, listed = dtype.short, ", ".join(args)
    if function == "where":
        return "({} ? {} : {})".format(*args)
    if dtype.kind is Kind.Complex or function == "complex":
        return cuda_complex.apply(function, args, dtype)
    if dtype.kind is not Kind.Float:
        return _apply_to_integers(function, args, dtype)
    if function in _INFIX:
        return f"({args[0]} {_INFIX[function]} {args[1]})"
    for helper in (f"{function}_{name}", f"{function}_float", function):
        if helper in DEFINITIONS:
            return f"{helper}({listed})"
    suffix = "f" * (dtype is DataType.Float)
    match function:
        case "neg":
            return f"(- {args[0]})"
        case "unfused_sub":
            return f"__{suffix or 'd'}sub_rn({listed})"
        case "trunc_divide":
            return f"trunc{suffix}({args[0]} / {args[1]})"
        case "sigmoid":
            return f"(1.0 / (1.0 + exp(- {args[0]})))"
    return f"{_C_LIBRARY.get(function, function)}{suffix}({listed})"


def _apply_to_integers(function: str, args: Sequence[str], dtype: DataType) -> str:
    name, unsigned = dtype.short, "u64" if dtype.bits == 64 else "u32"  # unsigned arithmetic wraps
    match function:
        case "add" | "sub" | "mul":
            return f"({name})(({unsigned}){args[0]} {_INFIX[function]} ({unsigned}){args[1]})"
        case "neg":
            return f"({name})(0 - ({unsigned}){args[0]})"
        case "abs":
            return f"({name})((i64){args[0]} < 0 ? 0 - ({unsigned}){args[0]} : {args[0]})"
        case "bitwise_not":
            return f"(!{args[0]})" if dtype is DataType.Bool else f"({name})(~{args[0]})"
        case "bitwise_and" | "bitwise_or" | "bitwise_xor":
            return f"({name})({args[0]} {_INFIX[function]} {args[1]})"
        case _ if function in _INFIX:
            return f"({args[0]} {_INFIX[function]} {args[1]})"
    return f"{function if function in DEFINITIONS else function + '_int'}<{name}>({', '.join(args)})"
