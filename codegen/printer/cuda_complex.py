"""Complex numbers in CUDA C++: a pair that is aligned to its size, so that one access moves it."""

from __future__ import annotations

from collections.abc import Sequence

from tilefuse.fusion.dtypes import DataType, Kind

_TEMPLATE = "template <class T> __device__ __forceinline__"


def _function(name: str, parameters: str, body: str, returns: str = "Complex<T>") -> dict[str, str]:
    listed = ", ".join(f"Complex<T> {parameter}" for parameter in parameters)
    return {f"complex_{name}": f"{_TEMPLATE} {returns} complex_{name}({listed}) {{\n  {body}\n}}"}


DEFINITIONS: dict[str, str] = {
    "Complex": f"""template <class T> struct alignas(2 * sizeof(T)) Complex {{ T re, im; }};
{_TEMPLATE} Complex<T> __shfl_xor_sync(u32 lanes, Complex<T> a, int mask) {{
  return {{__shfl_xor_sync(lanes, a.re, mask), __shfl_xor_sync(lanes, a.im, mask)}};
}}""",
    "c64": "typedef Complex<f32> c64;",
    "c128": "typedef Complex<f64> c128;",
    "to_complex": f"{_TEMPLATE} Complex<T> to_complex(T re, T im) {{ return {{re, im}}; }}",
    "complex_cast": """template <class T, class F>
__device__ __forceinline__ Complex<T> complex_cast(Complex<F> a) { return {(T)a.re, (T)a.im}; }""",
    **_function("neg", "a", "return {-a.re, -a.im};"),
    **_function("conj", "a", "return {a.re, -a.im};"),
    **_function("add", "ab", "return {a.re + b.re, a.im + b.im};"),
    **_function("sub", "ab", "return {a.re - b.re, a.im - b.im};"),
    **_function("mul", "ab", "return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};"),
    **_function(
        "multiply_add",
        "abc",
        "return {fma(-a.im, b.im, fma(a.re, b.re, c.re)), fma(a.im, b.re, fma(a.re, b.im, c.im))};",
    ),
    # Smith's method, which never squares a part of the divisor, so it overflows only where it must.
    **_function(
        "div",
        "ab",
        """if (b.re == 0 && b.im == 0) return {a.re / fabs(b.re), a.im / fabs(b.re)};
  if (fabs(b.re) < fabs(b.im)) a = {a.im, -a.re}, b = {b.im, -b.re};
  const T ratio = b.im / b.re, size = b.re + b.im * ratio;
  return {(a.re + a.im * ratio) / size, (a.im - a.re * ratio) / size};""",
    ),
    **_function("modulus", "a", "return hypot(a.re, a.im);", "T"),
    **_function("eq", "ab", "return a.re == b.re && a.im == b.im;", "bool"),
    **_function("ne", "ab", "return a.re != b.re || a.im != b.im;", "bool"),
}


def pair(real: str, imaginary: str, part: DataType) -> str:
    return f"to_complex<{part.short}>({real}, {imaginary})"


def cast(operand: str, source: DataType, target: DataType) -> str:
    """Writes a cast to a complex type, or from one to a bool."""
    if target is DataType.Bool:
        return f"complex_ne({operand}, {source.short}{{}})"
    if source.kind is Kind.Complex:
        return f"complex_cast<{target.stored.short}>({operand})"
    return pair(operand, "0", target.stored)


def apply(function: str, args: Sequence[str], dtype: DataType) -> str:
    """A function that takes or gives complex numbers. `dtype` is the type of its operands."""
    if function == "complex":
        return pair(args[0], args[1], dtype)
    if function in ("real", "imag"):
        return f"{args[0]}.{function[:2]}"
    return f"complex_{function}({', '.join(args)})"
