"""A 16-bit value may be rounded or not, but never in a way that lets two of its readers disagree."""

import ml_dtypes
import numpy as np
import pytest

import tilefuse
from tilefuse import DataType, ops

BF16 = ml_dtypes.bfloat16


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(BF16)


def place(device):
    return "cpu" if device == "sim" else device


def compiled(function, front_end, device):
    if front_end == "jit":
        return tilefuse.jit(function, device=device)
    torch = pytest.importorskip("torch")
    torch.compiler.reset()
    return torch.compile(function, backend="tilefuse", options={"device": device})


@pytest.mark.parametrize(
    "distance",
    [
        lambda s: s - s.amin(),
        lambda s: ops.abs(s).amax() - ops.abs(s),
        lambda s: -(-s).amin().detach() - s,
    ],
)
@pytest.mark.parametrize("seed", range(2))
def test_an_extreme_that_crosses_a_cut_is_one_of_the_elements(distance, seed, device):
    x = normal(300, 300, seed=seed)
    program = tilefuse.jit(lambda x: distance(x * 1.7), device=device).compile(x)
    assert len(program.kernels) > 1
    assert program(x).min() == 0


@pytest.mark.parametrize(
    "value",
    [lambda x, w: x * w, lambda x, w: x * w + w, lambda x, w: (x * w).float() * 2, lambda x, w: (x / w).T],
)
@pytest.mark.parametrize("front_end", ["jit", "backend"])
def test_a_comparison_sees_what_eager_mode_computes(value, front_end, device):
    torch = pytest.importorskip("torch")
    x, w = torch.randn(2, 32, 64, generator=torch.Generator().manual_seed(0)).to(
        place(device), torch.bfloat16
    )
    compare = compiled(lambda x, w, y: value(x, w) == y, front_end, device)
    assert compare(x, w, value(x, w)).all()


@pytest.mark.parametrize(
    "test",
    [lambda x, w, y: x * w - y == 0, lambda x, w, y: x * w - y > 0, lambda x, w, y: x * 1e-4 * 1e-4 != 0],
)
def test_so_does_a_comparison_with_zero(test, device):
    x, w = (normal(16, 64, seed=seed).astype(np.float16) for seed in (0, 1))
    np.testing.assert_array_equal(tilefuse.jit(test, device=device)(x, w, x * w), test(x, w, x * w))


@pytest.mark.parametrize(
    "stored",
    [
        lambda library, new, p: new,
        lambda library, new, p: library.where(p > 0, new, p),
        lambda library, new, p: library.cat([new, p])[:8].contiguous(),
    ],
    ids=["itself", "where", "cat"],
)
@pytest.mark.parametrize("front_end", ["jit", "backend"])
def test_a_compensated_update_adds_up(stored, front_end, device):
    torch = pytest.importorskip("torch")

    def update(p, c, u):
        c = c + u
        new = p + c
        return stored(ops if front_end == "jit" else torch, new, p), c + (p - new)

    p, c, u = (torch.full([8], n, dtype=torch.bfloat16, device=place(device)) for n in (4.0, 0.0, 0.001))
    step = compiled(update, front_end, device)
    for _ in range(100):
        p, c = step(p, c, u)
    assert p.tolist() == [4.09375] * 8


@pytest.mark.parametrize("fuse", ["always", "never"])
@pytest.mark.parametrize(
    "reader",
    [
        lambda y, w: y,
        lambda y, w: y.T.T,
        lambda y, w: ops.cast(y, y.dtype),
        lambda y, w: y @ w,
        lambda y, w: y.clamp(-100, 100),
        lambda y, w: -(-y @ w),
        lambda y, w: y.float() + y.float().sum() * 0,
    ],
)
def test_every_reader_of_a_tensor_sees_one_value(reader, fuse, device):
    def function(x, w):
        y = x @ w * 1.7
        return reader(y, w), y.float() * 1

    x, w = normal(64, 64), np.eye(64, dtype=BF16)
    first, second = tilefuse.jit(function, device=device, fuse=fuse)(x, w)
    np.testing.assert_array_equal(first.astype(np.float32), second)


def test_elements_that_cross_a_cut_include_their_extreme(device):
    def function(x, w):
        s = x * 1.7
        top = ops.cast(s, DataType.Float).amax(1, True)
        return top + (s @ w) * 0 - s

    distances = tilefuse.jit(function, device=device, fuse="never")(normal(16, 32), normal(32, 32, seed=1))
    assert not distances.min(1).any()


@pytest.mark.parametrize("number", [0.1, -1e4])
def test_a_number_that_was_chosen_equals_itself(number, device):
    def function(x, run_time):
        always = ops.eq(x, x)
        chosen = [
            [ops.where(always, n, x), x.masked_fill(always, n), ops.clamp(x, n, n), ops.minimum(x + 9, n)]
            for n in (number, run_time)
        ]
        return [ops.eq(y, number) for y in (*chosen[0], *chosen[1], ops.pad(x, (1, 0), value=number)[:1])]

    assert [y.all() for y in tilefuse.jit(function, device=device)(normal(4), number)] == [True] * 9


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_tensor_without_axes_is_compared_as_the_other_side_holds_it(dtype, device):
    def function(x, bound):
        return x >= bound, x == bound, x.masked_fill(x > 0, bound) == bound, ops.clamp(x, max=bound) == bound

    results = tilefuse.jit(function, device=device)(np.array([-1, 0.9], BF16), np.array(0.9, dtype))
    assert [y.tolist() for y in results] == [[False, True]] * 4


@pytest.mark.parametrize("dtype, first", [(BF16, 256), (np.float16, 2048), (np.float32, 2**24)])
def test_integers_are_compared_as_the_floats_that_they_promote_to(dtype, first, device):
    whole = np.arange(first, first + 8, dtype=np.int32)
    program = tilefuse.jit(ops.eq, device=device).compile(whole.astype(dtype), whole)
    assert program(whole.astype(dtype), whole).all() and program.reference(whole.astype(dtype), whole).all()


def test_an_overflow_is_seen_before_it_is_stored(device):
    def function(x):
        return (y := x * 1000), ops.isinf(y), ops.isfinite(y)

    y, is_infinite, is_finite = tilefuse.jit(function, device=device)(np.array([100, 1, -100], np.float16))
    assert y.tolist() == [np.inf, 1000, -np.inf]
    assert is_infinite.tolist() == (~is_finite).tolist() == [True, False, True]


@pytest.mark.parametrize("shape, dim", [((2, 9001), 1), ((2, 150, 64), 1)])
def test_a_product_minus_its_maximum_is_not_contracted(shape, dim, device):
    """A masked row is uniform. The simulator never contracts, so there it is the PTX that tells."""
    x = np.full(shape, -1e12, np.float32)
    program = tilefuse.jit(lambda x: ops.softmax(x * 0.3, dim), device=device).compile(x)
    assert "sub.rn.f32" in program.kernels[0].ptx
    np.testing.assert_allclose(program(x), 1 / shape[dim], rtol=1e-5)


@pytest.mark.parametrize(
    "distance", [lambda s, top: s + -top, lambda s, top: -s + top, lambda s, top: s + top * -1]
)
def test_nor_is_a_subtraction_that_is_written_as_a_sum(distance, device):
    x = np.full((2, 9001), -1e12, np.float32)
    program = tilefuse.jit(lambda x: distance(s := x * 0.3, s.amax(1, True)), device=device).compile(x)
    assert "sub.rn.f32" in program.kernels[-1].ptx
    assert not program(x).any()


def test_a_rounded_logsumexp_has_its_elements_rounded(device):
    def function(x):
        z = x * 3e4
        return z - ops.logsumexp(z, (0, 1))

    x = normal(300, 300)
    program = tilefuse.jit(function, device=device).compile(x)
    assert len(program.kernels) > 1
    assert program(x).max() == 0
