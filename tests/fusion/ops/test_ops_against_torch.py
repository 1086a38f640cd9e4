"""Each op gives PyTorch's values, shape and dtype, when traced and when replayed from a recording."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ops_harness import Trace, as_list, data, record, replay, run

from tilefuse.fusion import ops
from tilefuse.fusion.dtypes import DataType

torch = pytest.importorskip("torch")

TYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
TOLERANCE = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 2e-5, "complex64": 2e-5, "float64": 2e-6}


class Torch:
    """PyTorch's functions in one namespace, as ours are."""

    expand, size = staticmethod(torch.Tensor.expand), staticmethod(torch.Tensor.size)

    def __getattr__(self, name):
        return getattr(torch.nn.functional, name, None) or getattr(torch, name)


def to_torch(value):
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(value.astype("float32")).bfloat16()
    return torch.from_numpy(value)


def expected(function, values):
    return as_list(function(Torch(), *map(to_torch, values)))


def assert_same(results, wanted):
    for ours, theirs in zip(results, wanted, strict=True):
        assert (ours.shape, f"torch.{ours.dtype.name}") == (tuple(theirs.shape), str(theirs.dtype))
        if tolerance := TOLERANCE.get(ours.dtype.name):
            wide = theirs.cdouble() if theirs.is_complex() else theirs.double()
            np.testing.assert_allclose(ours.astype(wide.numpy().dtype), wide, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(ours, theirs.numpy())


def check(function, *values):
    wanted = expected(function, values)
    assert_same(run(function, *values), wanted)
    assert_same(replay(record(function, values), *values), wanted)


def check_where_defined(function, cases):
    """Compares the cases that PyTorch's CPU build implements. There must be some."""
    compared = 0
    for values in cases:
        try:
            wanted = expected(function, values)
        except (RuntimeError, TypeError, IndexError):
            continue
        assert_same(run(function, *values), wanted)
        compared += 1
    assert compared


UNARY = (
    *("neg", "abs", "sign", "square", "reciprocal", "sqrt", "rsqrt", "exp", "exp2", "expm1", "log", "log2"),
    *("log10", "log1p", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "erf", "erfc"),
    *(
        "sigmoid",
        "floor",
        "ceil",
        "trunc",
        "round",
        "isnan",
        "isinf",
        "isfinite",
        "logical_not",
        "bitwise_not",
    ),
    *("relu", "relu6", "gelu", "silu", "leaky_relu", "elu", "softplus", "logsigmoid", "mish", "hardtanh"),
    *("hardsigmoid", "hardswish", "zeros_like", "ones_like"),
)
BINARY = (
    *("add", "sub", "mul", "div", "floor_divide", "remainder", "fmod", "pow", "maximum", "minimum", "atan2"),
    *("copysign", "eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or", "logical_xor"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_left_shift", "bitwise_right_shift"),
)
REDUCTIONS = ("sum", "mean", "var", "std", "amax", "amin", "logsumexp", "any", "all")


@pytest.mark.parametrize("name", UNARY)
def test_unary(name):
    special = np.array([0.0, -0.0, 0.5, 1.5, 2.5, -1.0, 30.0, -30.0, np.nan], "float32")
    infinite = [] if name == "gelu" else [np.array([np.inf, -np.inf], "float32")]  # PyTorch's builds differ
    types = [dtype for dtype in TYPES if (name, dtype) != ("hardtanh", "uint8")]
    cases = [[x] for x in (*(data(3, 5, dtype=dtype) for dtype in types), special, *infinite)]
    check_where_defined(lambda o, x: getattr(o, name)(x), cases)


@pytest.mark.parametrize("name", BINARY)
def test_binary(name):
    def operand(dtype):
        signs = [1, 1, 1, 1] if "shift" in name else [1, -1, 1, -1]
        return (np.array([1, 2, 3, 2]) * signs).astype(dtype)

    pairs = [
        *zip(TYPES, TYPES, strict=True),
        ("int32", "float32"),
        ("int8", "int64"),
        ("float16", "bfloat16"),
    ]
    check_where_defined(
        lambda o, a, b: getattr(o, name)(a, b), [(data(3, 1, dtype=a), operand(b)) for a, b in pairs]
    )


def test_promotion_of_tensors_and_scalars():
    types = [*TYPES, "complex64"]
    operands = [np.ones(shape, dtype) for dtype in types for shape in ((2,), ())]
    for a, b in itertools.product(operands, [*operands, True, 3, 2.5]):
        wanted = torch.result_type(to_torch(a), to_torch(b))
        if not (wanted.is_complex and wanted.itemsize == 4):  # there are no 16-bit complex types here
            assert_same(run(lambda o, a, b: a * b, a, b), expected(lambda o, a, b: a * b, (a, b)))
    for a, number in itertools.product(operands, [True, 3, 2.5, 1j]):
        if number != 1j or "16" not in a.dtype.name:
            check(lambda o, a, number=number: number * a, a)


@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.parametrize("keepdim", [False, True])
@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_reduction(name, keepdim):
    def along(dim):
        return lambda o, x: getattr(o, name)(x, dim, keepdim=keepdim)

    check_where_defined(along(-1), [[data(3, 5, dtype=dtype)] for dtype in TYPES])
    shapes = [(2, 3, 4), (1, 3, 1), (2, 0, 4), (0, 3, 4), (1, 1, 4)]
    for dim in (0, (0, 2), (2, 1, 0)):
        check_where_defined(along(dim), [[data(*shape)] for shape in shapes])
    check(along(0), data())


@pytest.mark.parametrize("name", ["argmax", "argmin"])
@pytest.mark.parametrize("dim", [None, 0, -1])
@pytest.mark.parametrize("keepdim", [False, True])
def test_first_extreme_wins_and_nan_beats_all(name, dim, keepdim):
    ties = np.array([[1, 7, 7, 1], [2, np.nan, 9, np.nan], [-np.inf] * 4], "float32")
    for x in (ties, data(5, 9, dtype="int8"), data(4, 1, dtype="bfloat16"), data()):
        check(lambda o, x: getattr(o, name)(x, dim, keepdim), x)


X, ROW, HALF = data(2, 3, 4), data(4), data(3, 8, dtype="float16")
INDEX = np.array([[2, 0, 1], [1, 1, 0]])
MASKED = np.array([[-np.inf] * 3, [np.inf, 0, 1], [-np.inf, 0, 1000], [np.nan, 0, 1]], "float32")

CASES = {
    "gelu-tanh": (lambda o, x: o.gelu(x, approximate="tanh"), X),
    "gelu-tanh-half": (lambda o, x: o.gelu(x, approximate="tanh"), HALF),
    "activation-arguments": (
        lambda o, x, s: (o.leaky_relu(x, s), o.softplus(x, s, 1), o.elu(x, s)),
        HALF,
        0.5,
    ),
    "operators": (
        lambda o, x, y: (2 - x, 2 / x, -x % 3, x // y, 2**x, abs(x), x == y, x.shape[0] < x, x != 1),
        X,
        ROW,
    ),
    "bit-operators": (lambda o, i: (~i, i & 1, 1 | i, i ^ i, i << 2, i >> 1, (i > 0) & (i < 2)), INDEX),
    "alpha": (lambda o, x, y: (o.add(x, y, alpha=3), o.sub(x, y, alpha=0.5)), X, ROW),
    "rounding": (lambda o, i: [o.div(i - 7, -2, rounding_mode=m) for m in (None, "floor", "trunc")], INDEX),
    "powers": (lambda o, x: [x**e for e in (-2, -1, -0.5, 0, 0.5, 1, 2, 3, 4, 5, 1.5, 2.0)], X),
    "integer-powers": (lambda o, i: [i**e for e in (0, 1, 2, 3, 7, 0.5, 2.0)], INDEX),
    "clamp": (
        lambda o, x, y: (o.clamp(x, 0), x.clamp(max=1), o.clamp(x, 1, -1), o.clamp(x, y, y + 1)),
        X,
        ROW,
    ),
    "clamp-promotes": (lambda o, i: o.clamp(i, 0.5, 1), INDEX),
    "where": (lambda o, x: (o.where(x > 0, 0.0, x), o.where(x > 0, 1.0, 0), o.where(x > 0, 1, 0)), HALF),
    "masked_fill": (lambda o, x, y: x.masked_fill(y > 0, -math.inf), X, ROW),
    "equal-to-number": (lambda o, x, s: (x == 0.1, x == s), np.array([0.1, 0.2], "float16"), 0.1),
    "weak-arithmetic": (lambda o, x, s, n: x * (s * s + 1 / n) ** 0.5, HALF, 1.5, 3),
    "casts": (lambda o, x: (x.half(), x.bfloat16().float(), x.double(), x.int(), x.long(), x.bool()), X),
    "sizes": (
        lambda o, x: (x / x.shape[-1], x * x.size(0) ** -0.5, x + x.numel() // 5 % 3, 1 / x.shape[1] - x),
        HALF,
    ),
    "prod": (lambda o, x, i: (o.prod(x, 1), o.prod(i + 1), x.sum(), x.mean(), x.var(correction=0)), X, INDEX),
    "infinite-rows": (lambda o, x: (o.logsumexp(x, 1), o.softmax(x, 1), x.log_softmax(1), x.amax(1)), MASKED),
    "softmax": (lambda o, x, y: (o.softmax(x, 1), o.log_softmax(x, 0), y.softmax(-1)), X, HALF),
    "softmax-edges": (lambda o, *xs: [o.softmax(x, -1) for x in xs], data(3, 0), data(3, 1), data()),
    "variance-of-far-values": (lambda o, x: o.var(x.double() + 1e8, 1), X),
    "layer_norm": (
        lambda o, x, w: (o.layer_norm(x, [4], w, w * 2), o.layer_norm(x, x.shape[1:], eps=0.1)),
        X,
        ROW,
    ),
    "rms_norm": (lambda o, x, w, y: (o.rms_norm(x, [4], w, 0.1), o.rms_norm(y / 64, [8])), X, ROW, HALF),
    "permute": (
        lambda o, x: (o.permute(x, (2, 0, 1)), x.transpose(0, -1), x.mT, x[0].T, x.permute(0, 1, 2)),
        X,
    ),
    "squeeze": (
        lambda o, x: (x.squeeze(), o.squeeze(x, 0), x.squeeze((1, 2)), o.unsqueeze(x, -2)),
        data(1, 3, 1),
    ),
    "flatten": (
        lambda o, x, s: (o.flatten(x), x.flatten(1), s.flatten(), o.unflatten(x, 2, (-1, 2))),
        X,
        data(),
    ),
    "reshape": (lambda o, x: (x.view(4, -1), o.reshape(x, (x.shape[0], -1, 1, 2)), x.reshape(3, 8)), X),
    "reshape-empty": (lambda o, x: (x.reshape(-1, 7), x.reshape(3, 0)), data(2, 0)),
    "expand": (lambda o, x: (o.expand(x, (2, -1, 5)), x.expand(3, 0), x[0, 0].expand_as(x)), data(3, 1)),
    "flip": (lambda o, x: (o.flip(x, [0, -1]), x.flip(1)), X),
    "index": (lambda o, x: (x[1], x[-1, ..., None, 1:], x[:, ::2, -3:9], x[None], x[:, 2:1], x[0, 1, 2]), X),
    "index-by-size": (lambda o, x: (x[..., : x.shape[-1] // 2], x[:, x.shape[0] :], x[x.shape[0] - 1]), X),
    "index-by-tensor": (lambda o, x, i: x[i - 2], X, INDEX),
    "narrow": (lambda o, x: (o.narrow(x, 2, -3, 2), o.select(x, 1, -1), x.narrow(0, 2, 0)), X),
    "split": (lambda o, x: (*o.split(x, [1, 0, 3], 2), *o.chunk(x, 2, 1), *x.chunk(2, -1)), X),
    "triangles": (lambda o, x: (o.tril(x), o.triu(x, 1), x.tril(-1), (x > 0).triu()), X),
    "cat": (
        lambda o, x, y: (o.cat([x, y, x], 1), o.cat((y, y), 0), o.cat([x[:0], x])),
        X,
        data(2, 1, 4, dtype="int8"),
    ),
    "stack": (lambda o, x: (o.stack([x, -x, x * x], 1), o.stack([x[0, 0, 0]] * 2)), X),
    "pad": (
        lambda o, x: (o.pad(x, (1, 2)), o.pad(x, (-1, 2, 0, 1), value=7), o.pad(x[:0], (0, 0, 0, 0, 1, 1))),
        X,
    ),
    "pad-with-scalar": (lambda o, x, s: o.pad(x, (1, 0, 0, x.shape[0]), value=s), X, 2.5),
    "pad-modes": (lambda o, x: [o.pad(x, (3, 1, 1, 2), m) for m in ("reflect", "replicate", "circular")], X),
    "full": (
        lambda o, x, s: (o.full(x.shape, 2), o.full((2,), s), o.full_like(x, s), o.full((), True)),
        HALF,
        0.1,
    ),
    "zeros": (lambda o, x: (o.zeros((2, x.shape[0] - 1)), o.ones(3), o.full((2,), x.shape[0])), X),
    "arange": (
        lambda o, x: (o.arange(x.shape[2]), o.arange(9, x.shape[0], -2), o.arange(0, 1, 0.3), o.arange(0)),
        X,
    ),
    "gather": (
        lambda o, x, i: (o.gather(x, 1, i), x.gather(0, i[:, :2]), x.gather(1, i[:1])),
        data(3, 4),
        INDEX,
    ),
    "take_along_dim": (lambda o, x, i: o.take_along_dim(x, i[None, :1].permute(0, 2, 1), 1), X, INDEX),
    "index_select": (lambda o, x, i: (o.index_select(x, 1, i[0]), x.index_select(-1, i[0, 0])), X, INDEX),
    "embedding": (lambda o, i, w: (o.embedding(i, w), o.embedding(i[0, 0], w)), INDEX, HALF),
    "linear": (
        lambda o, x, w, b: (o.linear(x, w, b), o.linear(x[0, 0], w), o.linear(x, w[0])),
        X,
        data(5, 4),
        data(5),
    ),
    "linear-matrix-bias": (lambda o, x, w, b: o.linear(x, w, b), X, data(5, 4), data(3, 5)),
    "addmm": (
        lambda o, c, a, s: (o.addmm(c, a.T, a), o.addmm(c, a.T, a, beta=s, alpha=2)),
        ROW,
        data(3, 4),
        0.5,
    ),
    "beta-zero": (
        lambda o, c, a, s: [o.addmm(c, a, a.T, beta=b) for b in (0, s)],
        MASKED[:, :1],
        data(4, 2),
        0.0,
    ),
    "products": (lambda o, x: (o.bmm(x, x.mT), o.mm(x[0], x[1].T), o.baddbmm(x[..., :1], x, x.mT)), X),
    "outer": (lambda o, a, b: o.outer(a, b), ROW, data(3)),
}


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    check(*CASES[name])


def test_ops_whose_number_of_results_depends_on_a_size():
    def function(o, x):
        return (*o.split(x, 3, 2), *o.unbind(x, 1), *o.chunk(x, 3, 2), *x)

    assert_same(run(function, X), expected(function, [X]))


@pytest.mark.parametrize(
    "shapes",
    [
        *(
            ((3, 4), (4, 5)),
            ((4,), (4,)),
            ((4,), (4, 5)),
            ((3, 4), (4,)),
            ((4,), (2, 4, 5)),
            ((2, 3, 4), (4,)),
        ),
        *(((2, 3, 4), (4, 5)), ((3, 4), (2, 4, 5)), ((2, 1, 3, 4), (6, 4, 5)), ((4, 8, 1), (4, 1, 16))),
        *(((3, 0), (0, 5)), ((5, 0, 7), (5, 7, 9)), ((1, 1), (1, 1)), ((2, 0, 4), (4, 5))),
    ],
)
@pytest.mark.parametrize("dtype", ["bfloat16", "float64", "int32", "complex64"])
def test_matmul(shapes, dtype):
    check(lambda o, a, b: o.matmul(a, b), *(data(*shape, dtype=dtype) for shape in shapes))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("mk,nk->mn", [(3, 4), (5, 4)]),
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 1, 6, 5)]),
        ("abkl,lkcd->dacb", [(2, 3, 4, 5), (5, 4, 2, 3)]),
        ("ij,jK", [(3, 4), (4, 5)]),
        ("...ij, ...jk -> ...ik", [(2, 1, 3, 4), (5, 4, 2)]),
        ("...i,...i->i", [(2, 3, 4), (3, 4)]),
        ("i,j->ji", [(3,), (4,)]),
        ("ij,ij->ij", [(3, 4), (3, 1)]),
        ("ij,jk->k", [(3, 4), (1, 5)]),
        ("iij,j->i", [(3, 3, 4), (4,)]),
        ("ij,jk->ik", [(3, 0), (0, 5)]),
        ("ii", [(3, 3)]),
        ("ij->ji", [(3, 4)]),
        (",i", [(), (4,)]),
        ("ij,jk,kl->il", [(2, 3), (3, 4), (4, 5)]),
    ],
)
def test_einsum(equation, shapes):
    check(lambda o, *xs: o.einsum(equation, *xs), *(data(*shape) for shape in shapes))


def test_dtype_arguments():
    def function(o, x):
        wide, narrow = (DataType.Float, DataType.Int32) if o is ops else (torch.float32, torch.int32)
        sums = o.sum(x, 1, dtype=wide), o.sum(x, dtype=narrow), o.mean(x.int(), dtype=wide)
        return (*sums, o.softmax(x, 0, dtype=wide), o.arange(3, dtype=wide), o.ones(2, dtype=narrow))

    check(function, HALF)


BOUNDS = st.none() | st.integers(-7, 7)
SHAPES = st.tuples(st.integers(0, 8), st.integers(0, 8))


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(SHAPES, min_size=4, max_size=4), BOUNDS, BOUNDS, st.integers(1, 3), st.integers(0, 4))
def test_a_trace_is_right_for_all_sizes_that_pass_its_guards(shapes, start, stop, step, which):
    function = [
        lambda o, x: x[start:stop:step].sum(0),
        lambda o, x: o.pad(x[:, start:stop], (step, 0)).flatten()[::step],
        lambda o, x: o.cat([x[start:], x[:stop], x]).T.reshape(-1),
        lambda o, x: o.pad(x.flatten(), (0, -x.numel() % step)).reshape(-1, step),
        lambda o, x: o.cat(o.chunk(x, step, 1)[::-1], 1),
    ][which]
    trace = Trace(function, [data(*shapes[0])])
    assert trace([data(*shapes[0])]) is not None
    for x in (data(rows, columns) for (rows, _), (_, columns) in itertools.product(shapes, shapes)):
        if (results := trace([x])) is not None:
            assert_same(results, expected(function, [x]))


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([1, 2, 2, 3, 4]), min_size=1, max_size=5), st.randoms(use_true_random=False))
def test_reshape_between_any_two_factorings(factors, random):
    def factoring():
        shuffled = random.sample(factors, len(factors))
        cuts = sorted(random.choices(range(len(factors) + 1), k=random.randrange(4)))
        return [math.prod(shuffled[a:b]) for a, b in itertools.pairwise([0, *cuts, None])]

    old, new = factoring(), factoring()
    if random.random() < 0.5:
        new[random.randrange(len(new))] = -1
    check(lambda o, x: x.reshape(new), data(*old))
