"""The index algebra against plain arithmetic, at every point."""

import itertools
import operator
import os
import random
import shutil
import subprocess

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilefuse.codegen.printer import cuda_scalar
from tilefuse.codegen.printer.cuda import _IndexWriter
from tilefuse.codegen.printer.names import Names
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import Var

EXAMPLES = int(os.environ.get("TILEFUSE_TEST_EXAMPLES", "300"))

N, M = Var("n", lo=1), Var("m", lo=4, divisor=4)  # sizes
I, J, K, S = Var("i", N), Var("j", M), Var("k", 8), Var("s", 4, lo=-3)  # noqa: E741
VARIABLES = [N, M, I, J, K, S]
_rows = itertools.product([1, 2, 3, 7], [4, 12], range(7), range(12), range(8), range(-3, 4))
POINTS = np.array([row for row in _rows if row[2] < row[0] and row[3] < row[1]])
VALUES = dict(zip(VARIABLES, POINTS.T, strict=True))


# An expression is drawn together with its values, which NumPy alone computes.


def leaf(rng):
    if rng.random() < 0.25:
        number = rng.randint(-9, 17)
        return algebra.expr(number), np.full(len(POINTS), number)
    var = rng.choice(VARIABLES)
    return var, VALUES[var]


def positive(rng):
    factor = rng.choice([1, 2, 2, 3, 4, 4, 6, 8, 16])
    if rng.random() < 0.65:
        return algebra.expr(factor), np.full(len(POINTS), factor)
    var, offset = rng.choice([N, M]), rng.choice([0, 0, 0, 1, 4])
    factor = rng.choice([1, factor])
    return var * factor + offset, VALUES[var] * factor + offset


def condition(rng, depth):
    if depth > 1 and rng.random() < 0.3:
        (a, x), (b, y) = condition(rng, depth - 1), condition(rng, depth - 1)
        return rng.choice(
            [(algebra.all_of([a, b]), x & y), (algebra.any_of([a, b]), x | y), (algebra.negate(a), 1 - x)]
        )
    (a, x), (b, y) = integer(rng, depth - 1), rng.choice([positive(rng), integer(rng, depth - 1)])
    build, values = rng.choice(
        [
            (algebra.less, x < y),
            (algebra.at_most, x <= y),
            (algebra.equal, x == y),
            (algebra.within, (x >= 0) & (x < y)),
        ]
    )
    return build(a, b), values.astype(int)


def integer(rng, depth):
    if depth <= 0:
        return leaf(rng)
    (a, x), (b, y) = integer(rng, depth - 1), integer(rng, rng.randrange(depth))
    (d, z), (e, w) = positive(rng), positive(rng)
    match rng.randrange(16):
        case 0 | 1 | 2:
            apply = rng.choice([operator.add, operator.sub, operator.mul])
            return apply(a, b), apply(x, y)
        case 3 | 4:
            return a * d + b, x * z + y
        case 5 | 6:
            return a // d, x // z
        case 7 | 8:
            return a % d, x % z
        case 9:
            return algebra.ceildiv(a, d), -(-x // z)
        case 10:
            return a // d % e * d + a % d, x // z % w * z + x % z
        case 11:
            return a // d * d * e + a % d * e + b, x * w + y
        case 12:
            return rng.choice(
                [(algebra.minimum(a, b), np.minimum(x, y)), (algebra.maximum(a, b), np.maximum(x, y))]
            )
        case 13:
            return rng.choice(
                [
                    (algebra.xor(a % d, b % e), x % z ^ y % w),
                    (algebra.shift_left(a % d, b % 3), x % z << y % 3),
                ]
            )
        case 14:
            c, holds = condition(rng, depth)
            return algebra.select(c, a, b), np.where(holds, x, y)
    return condition(rng, depth)


def assert_means(e, values):
    assert np.all(algebra.evaluate(e, VALUES) == values), e
    assert e.lo <= values.min() and values.max() <= e.hi, e
    assert not np.any(values % e.divisor if e.divisor else values), e


def check_algebra(rng):
    e, values = integer(rng, rng.randint(1, 4))
    assert_means(e, values)

    digit, digits = integer(rng, 1)
    replaced = algebra.evaluate(e, VALUES | {K: digits % 8}) + np.zeros_like(values)
    assert_means(algebra.substitute(e, {K: digit % 8}), replaced)

    if affine := algebra.linear(e, [K, S]):
        origin, strides = affine
        assert all(part.vars.isdisjoint([K, S]) for part in (origin, *strides.values()))
        assert_means(origin + strides[K] * K + strides[S] * S, values)
    divisor, divisors = positive(rng)
    if (quotient := algebra.exact_quotient(e, divisor)) is not None:
        assert np.all(algebra.evaluate(quotient, VALUES) * divisors == values)


@settings(max_examples=EXAMPLES)
@given(rng=st.randoms(use_true_random=True))
def test_value_range_and_divisor_are_true(rng):
    check_algebra(rng)


@pytest.mark.parametrize(
    ("e", "simple"),
    [
        ((I * 8 + K) // 8, I),
        ((I * 8 + K) % 8, K),
        ((K * N + I) // N, K),
        ((K * N + I) % N, I),
        (J // 3 * 3 + J % 3, J),
        (K * N + I - K * N % 8, K * N // 8 * 8 + I),
        (J // 4 // 2, J // 8),
        (M % 4, 0),
        (algebra.less(I, N), 1),
        (algebra.less(I * 4 + K % 4, M), algebra.less(I * 4, M)),
    ],
)
def test_what_indexing_relies_on_folds(e, simple):
    assert e == simple


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
@pytest.mark.parametrize("bits", [32, 64])
def test_printed_c_has_the_same_values(bits, tmp_path):
    rng, names = random.Random(bits), Names()
    writer, word = _IndexWriter(names, bits), "int" if bits == 32 else "i64"
    parameters = ", ".join(f"{word} {names.declare(var, var.name)}" for var in VARIABLES)
    drawn = (integer(rng, 3) for _ in range(400))
    cases = [(writer.write(e), values) for e, values in drawn if np.abs(values).max() < 2**20]
    sample = rng.sample(range(len(POINTS)), 100)
    helpers = [text for text in cuda_scalar.definitions_for("floor_div floor_mod") if "floor_" in text]
    lines = [
        'extern "C" int printf(const char*, ...);',
        "typedef long long i64;",
        *(text.replace(cuda_scalar.FUNCTION, "") for text in helpers),
        f"{word} min({word} a, {word} b) {{ return a < b ? a : b; }}",
        f"{word} max({word} a, {word} b) {{ return a < b ? b : a; }}",
        f"void show({parameters}) {{",
        *(f'printf("%lld ", (i64)({text}));' for text, _ in cases),
        "}\nint main() {",
        *(f"show{tuple(POINTS[point].tolist())};" for point in sample),
        "}",
    ]
    (tmp_path / "indices.cpp").write_text("\n".join(lines))
    subprocess.run(["g++", "indices.cpp", "-o", "indices"], cwd=tmp_path, check=True)
    printed = np.array(subprocess.check_output([tmp_path / "indices"]).split(), int).reshape(len(sample), -1)
    for (text, values), got in zip(cases, printed.T, strict=True):
        assert np.array_equal(got, values[sample]), text


@pytest.mark.parametrize("seed", range(4))
def test_expressions_found_to_be_the_same_have_the_same_values(seed):
    rng, found = random.Random(seed), 0
    for _ in range(100):
        (a, x), (b, y) = leaf(rng), leaf(rng)
        (wrap, p), (step, q), (period, r) = (positive(rng) for _ in range(3))
        if rng.random() < 0.5:
            wrap, p = wrap * step * period, p * q * r
        one, other = (a + b % wrap) // step % period, (a + b) // step % period
        if algebra.are_same([one], [other]):
            found += one != other
            assert np.array_equal((x + y % p) // q % r, (x + y) // q % r), (one, other)
    assert found
