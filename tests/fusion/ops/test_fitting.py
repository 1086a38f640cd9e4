"""Numbers at and beyond the ends of a dtype's range, and the dtypes that declared scalars give."""

import ml_dtypes
import numpy as np
import pytest
from ops_harness import Trace, run

import tilefuse
from tilefuse import DataType, DefinitionError, FusionDefinition, InputError, ops
from tilefuse.scalar_limits import checking

STORES = {
    "where": lambda o, x, v: o.where(x != x, x, v),
    "masked_fill": lambda o, x, v: o.masked_fill(x, x == x, v),
    "full": lambda o, x, v: o.full([2], v, dtype=x.dtype),
    "full_like": lambda o, x, v: o.full_like(x, v),
    "pad": lambda o, x, v: o.pad(x, [0, 1], value=v),
}
E4M3 = ml_dtypes.float8_e4m3fn
FITS = [("int8", -128), ("int8", 127), ("uint8", 255), ("int64", 2**63 - 1), ("float16", -65504.0)]
FITS += [("float16", -np.inf), ("float16", 65519), (E4M3, 448.0), ("float32", np.nan)]
MISFITS = [("int8", 128), ("int8", -129), ("uint8", -1), ("int32", 2**31), ("int64", 2**63)]
MISFITS += [("float16", -1e9), ("float16", 65520), ("float32", 1e39), (E4M3, np.inf), (E4M3, 500.0)]


@pytest.mark.parametrize("name", STORES)
def test_a_stored_number_must_fit(name):
    def last(dtype, number):
        return run(lambda o, x: STORES[name](o, x, number), np.ones(2, dtype))[0][-1]

    for dtype, number in FITS:
        np.testing.assert_equal(last(dtype, number), np.array(number).astype(dtype)[()])
    for dtype, number in MISFITS:
        with pytest.raises(DefinitionError, match=f"{name}: the number .* does not fit .* wider dtype"):
            last(dtype, number)


@pytest.mark.parametrize(
    "function",
    [
        lambda o, x: o.clamp(x, min=128),
        lambda o, x: o.hardtanh(x, -300, -200),
        lambda o, x: o.maximum(x, 300),
        lambda o, x: o.clamp(x.half(), max=-1e9),
        lambda o, x: o.full_like(x, np.nan),
        lambda o, x: o.masked_fill(x, x > 0, 300.0),
        lambda o, x: o.add(x, x, alpha=300),
        lambda o, x: x // 300,
        lambda o, x: x % 256,
        lambda o, x: x**256,
        lambda o, x: x << 256,
        lambda o, x: o.full_like(x, x.shape[0]),
        lambda o, x: o.arange(x.shape[0], dtype=x.dtype),
        lambda o, x: o.arange(0.0, 1e5, 1e4, dtype=DataType.Half),
    ],
)
def test_a_number_that_would_wrap_or_overflow_is_refused(function):
    with pytest.raises(DefinitionError, match="does not fit"):
        run(function, np.ones(200, np.int8))


def test_a_size_that_fitted_is_checked_again():
    trace = Trace(lambda o, x: o.full_like(x, x.shape[0]), [np.ones(5, np.int8)])
    assert trace([np.ones(127, np.int8)])[0][0] == 127
    assert trace([np.ones(128, np.int8)]) is None


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_bounds_and_comparisons_beyond_the_range_are_exact(dtype, device):
    def function(x):
        n = x.shape[0]
        bounded = ops.clamp(x, -128, 256), ops.hardtanh(x, -300.5, 100.5), ops.minimum(x, n)
        return *bounded, x < 256, x == -1, x >= -129, x < n

    x = np.arange(256).astype(dtype)
    wide = x.astype(int)
    expected = x, np.minimum(x, 100), x, wide < 256, wide == -1, wide >= -129, wide < 256
    for got, want in zip(tilefuse.jit(function, device=device)(x), expected, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def test_integer_scalars_bound_and_compare_exactly(device):
    with FusionDefinition() as fd:
        x, n = fd.define_tensor([-1], dtype=DataType.Int8), fd.define_scalar(DataType.Int)
        fd.add_output(ops.clamp(x, -n, n))
        fd.add_output(x < n)
    clamped, less = fd.execute([np.array([-128, 100], np.int8), 300], device=device)
    assert (clamped.tolist(), less.tolist()) == ([-128, 100], [True, True])


@pytest.mark.parametrize("name", STORES)
@pytest.mark.parametrize("derive", [lambda s: s, lambda s: -s * 0.5])
def test_the_check_of_a_run_time_scalar(name, derive):
    x = np.ones(2, np.float16)
    traced = Trace(lambda o, x, s: STORES[name](o, x, derive(s)), [x, 1.0]).traced
    checked = checking(len, traced, traced.sizes.hints)
    assert checked([x, 6e4]) == checked([x, -np.inf]) == 2
    with pytest.raises(InputError, match=rf"test_fitting.py:\d+: {name}: the number .* does not fit Half"):
        checked([x, 1e9])


def test_a_run_time_scalar_is_checked_on_every_call(device):
    fill = tilefuse.jit(lambda x, value: x.masked_fill(x > 0, value), device=device)
    x = np.ones(2, np.float16)
    assert fill(x, -np.inf).tolist() == [-np.inf] * 2
    with pytest.raises(InputError, match="does not fit Half"):
        fill(x, -1e9)
    with FusionDefinition() as fd:
        fd.add_output(
            ops.full_like(fd.define_tensor([-1], dtype=DataType.Int8), fd.define_scalar(DataType.Int))
        )
    with pytest.raises(InputError, match="the number 300 does not fit Int8"):
        fd.execute([np.ones(2, np.int8), 300], device=device)


def test_an_integer_range_takes_no_fractions():
    for start, step in ((0, 1.5), (0.5, 1)):
        with pytest.raises(DefinitionError, match="Int32 holds no fractions"):
            run(lambda o, start=start, step=step: o.arange(start, 6, step, dtype=DataType.Int32))
    assert run(lambda o: o.arange(0.0, 4.5, 2.0, dtype=DataType.Int32))[0].tolist() == [0, 2, 4]


@pytest.mark.parametrize("zero", [0, 0.0, np.zeros((), np.float32)])
def test_a_factor_of_zero_hides_nan(zero, device):
    def function(ones, nans, zero):
        return (
            ops.addmm(ones, nans, ones, alpha=zero),
            ops.baddbmm(ones[0], ones[None], nans[None], alpha=zero, beta=2),
            ops.addmm(nans, ones, ones, beta=zero),
            ops.addmm(nans, nans, ones, beta=zero, alpha=zero),
        )

    ones = np.ones((3, 3), np.float32)
    results = tilefuse.jit(function, device=device)(ones, ones * np.nan, zero)
    assert [np.unique(y).tolist() for y in results] == [[1], [2], [3], [0]]


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_e5m2_overflows_to_infinity(arch, device):
    x = np.tile(np.array([np.inf, -np.inf, 1e9, 61440, -61440, 61439, np.nan, 1], np.float32), 16)
    cast = tilefuse.jit(lambda x: ops.cast(x, DataType.Float8_e5m2), device=device, arch=arch)
    expected = np.tile([np.inf, -np.inf, np.inf, np.inf, -np.inf, 57344, np.nan, 1], 16)
    for got in (cast(x), cast.compile(x).reference(x)):
        np.testing.assert_array_equal(got.astype(float), expected)


@pytest.mark.parametrize("is_constant", [False, True])
def test_declared_doubles_keep_their_precision(is_constant, device):
    with FusionDefinition() as fd:
        c = fd.define_tensor([-1], dtype=DataType.Bool)
        a, b = (fd.define_scalar(value if is_constant else None, DataType.Double) for value in (0.1, 0.2))
        for y in (ops.where(c, a, b), ops.full([2], a), ops.where(c, a, c.half()), ops.where(c, 0.1, 0.2)):
            fd.add_output(y)
    inputs = [np.array([True, False]), *([] if is_constant else [0.1, 0.2])]
    for definition in (fd, tilefuse.parse(str(fd))):
        results = definition.execute(inputs, device=device)
        assert [y.dtype.name for y in results] == ["float64", "float64", "float16", "float32"]
        assert results[0].tolist() == [0.1, 0.2]
    assert tilefuse.jit(ops.where, device=device)(inputs[0], 0.1, 0.2).dtype == np.float32
