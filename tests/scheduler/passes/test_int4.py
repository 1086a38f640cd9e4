"""4-bit integers as inputs, results and values in between."""

import ml_dtypes
import numpy as np
import pytest
from kernels import ARCHS, BF16, assert_exact, integers, normal, wide

import tilefuse
from tilefuse import DataType, InputError, Packed, TensorSpec, ops, pack, unpack

TYPES = [DataType.Int4, DataType.UInt4]


def nibbles(shape, dtype=DataType.Int4, seed=0):
    limits = ml_dtypes.iinfo(dtype.numpy)
    values = np.random.default_rng([seed, *shape]).integers(limits.min, limits.max + 1, shape)
    return np.asarray(values).astype(dtype.numpy)


def assert_same(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(got.astype(np.int64), expected.astype(np.int64))


def test_the_first_of_two_neighbours_is_the_low_half():
    packed = pack(np.array([[1, -2, -8], [7, 0, -1]]))
    assert (packed.shape, packed.dim, packed.dtype) == ((2, 3), 1, DataType.Int4)
    assert packed.data.tolist() == [[0xE1, 0x08], [0x07, 0x0F]]
    assert pack(np.array([[1, 2], [15, 4]]), DataType.UInt4, dim=0).data.tolist() == [[0xF1, 0x42]]


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("shape", "dim"), [((), -1), ((1,), 0), ((0, 3), 1), ((3, 5, 2), 1), ((4, 6), -1)])
def test_unpack_undoes_pack(dtype, shape, dim):
    values = nibbles(shape, dtype)
    assert_same(unpack(pack(values, dim=dim)), values)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("shape", [(), (1,), (2,), (7,), (0, 3), (3, 1), (5, 2), (5, 33), (3, 64)])
def test_loads_and_stores(device, dtype, shape):
    x = nibbles(shape, dtype)
    widened, same = tilefuse.jit(lambda x: (ops.cast(x, DataType.Float), x), device=device)(x)
    assert_exact(widened, wide(x))
    assert_same(same, x)


def test_one_function_serves_odd_and_even_sizes(device):
    negate = tilefuse.jit(lambda x: -x, device=device)
    for shape in [(3, 6), (3, 7), (4, 2), (2, 3), (2, 64), (3, 66)]:
        x = nibbles(shape)
        assert_same(negate(x), (-x.astype(np.int8)).astype(x.dtype))


def test_views_of_numpy_arrays(device):
    whole = nibbles((6, 5, 7))
    copy = tilefuse.jit(lambda x: x, device=device)
    for x in (whole.transpose(2, 0, 1), whole[1:, ::-2, 1:], np.broadcast_to(whole[0, :, :1], (3, 5, 4))):
        assert_same(copy(x), x)
    out = np.full((6, 10, 7), 3, whole.dtype)
    copy(whole, out=out[:, ::2])
    assert_same(out[:, ::2], whole)
    assert (out[:, 1::2] == 3).all()


@pytest.mark.parametrize(("source", "target"), [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize("order", "CF")
def test_packed_along_any_axis_in_any_order(device, source, target, order):
    x = nibbles((7, 9))
    given = Packed(np.array(pack(x, dim=source).data, order=order), dim=source, size=x.shape[source])
    given.data[(slice(None),) * source + (-1,)] |= 0xA0  # the spare half
    expected = pack(x, dim=target)
    out = Packed(np.full(expected.data.shape, 0xFF, np.uint8, order=order), dim=target, size=x.shape[target])
    assert tilefuse.jit(lambda x: x, device=device)(given, out=out) is out
    np.testing.assert_array_equal(out.data, expected.data)


@pytest.mark.parametrize("dtype", TYPES)
def test_arithmetic_wraps_at_four_bits(device, dtype):
    def every(a, b):
        arithmetic = [a + b, a - b, a * b, a // b, a % b, ops.fmod(a, b), ops.pow(a, b), -a, abs(a), ~a]
        others = [a << b, a >> b, ops.maximum(a, b), (a ^ b) + 3, ops.div(a, b, rounding_mode="trunc")]
        return [ops.cast(x, DataType.Int32) for x in (*arithmetic, *others, a + b < a, (a * b).amax(0))]

    values = np.arange(16).astype(dtype.numpy)
    a, b = np.meshgrid(values, values)
    program = tilefuse.jit(every).compile(a, b, device=device)
    results = program(a, b)
    assert_exact(results[2], (a.astype(int) * b.astype(int)).astype(dtype.numpy))
    for got, expected in zip(results, program.reference(a, b), strict=True):
        assert_same(got, expected)


@pytest.mark.parametrize(("dtype", "low", "high"), [(DataType.Int4, -8, 7), (DataType.UInt4, 0, 15)])
def test_floats_saturate_and_integers_wrap(device, dtype, low, high):
    x = np.array([-np.inf, -300, -8.5, -7.5, -0.5, 0.5, 1.5, 2.5, 7.5, 14.5, 15.5, 300, np.inf, np.nan], "f")
    i = np.arange(-20, 21, dtype=np.int32)
    convert = tilefuse.jit(lambda x, i: (ops.cast(ops.round(x), dtype), ops.cast(i, dtype)), device=device)
    rounded, wrapped = convert(x, i)
    assert_exact(rounded, np.clip(np.nan_to_num(np.rint(x)), low, high))
    assert_exact(wrapped, (i - low) % 16 + low)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("n", [24, 19])
def test_a_product_with_a_requantizing_epilogue(device, arch, n):
    def layer(x, w, scale):
        return ops.cast(ops.round((x @ w.T) * scale), DataType.Int4)

    x, w, scale = nibbles((9, 2 * n + 16)), nibbles((n, 2 * n + 16), seed=1), np.full(n, 1 / 32, np.float32)
    x[0], w[0] = -8, -8
    got = tilefuse.jit(layer, device=device, arch=arch)(x, w, scale)
    assert_same(got, np.clip(np.rint(wide(x) @ wide(w).T / 32), -8, 7).astype(x.dtype))


def test_weights_with_a_scale_for_each_group(device):
    def layer(x, w, scales):
        groups = ops.cast(w, DataType.BFloat16).reshape(w.shape[0], -1, 32)
        return x @ (groups * scales[:, :, None]).reshape(w.shape).T

    x, w, scales = integers((3, 64)), nibbles((16, 64)), integers((16, 2), limit=1)
    expected = wide(x) @ (wide(w) * np.repeat(wide(scales), 32, 1)).T
    assert_exact(tilefuse.jit(layer, device=device)(x, pack(w), scales), expected)


def test_in_place(device):
    x = nibbles((5, 7))
    expected, packed = (x.astype(int) + 1).astype(x.dtype), pack(x)
    increment = tilefuse.jit(lambda x: x + 1, device=device)
    assert_same(unpack(increment(packed, out=packed)), expected)
    assert_same(increment(x, out=x), expected)


def test_pytorch_hands_over_bytes(device):
    torch = pytest.importorskip("torch")
    values = torch.from_numpy(nibbles((5, 7)).astype(np.int8)).to("cpu" if device == "sim" else "cuda")
    program = tilefuse.jit(lambda x: x.T).compile(pack(values), device=device)
    result = program(pack(values))
    assert (result.shape, result.dim, result.data.dtype) == ((7, 5), 1, torch.uint8)
    assert torch.equal(unpack(result), values.T)
    assert_exact(program.reference(pack(values)), values.T.cpu().numpy())


def test_a_scalar_and_a_declared_shape(device):
    with tilefuse.FusionDefinition() as fd:
        x = fd.define_tensor([3, 5], contiguity=True, dtype=DataType.Int4)
        fd.add_output(x * fd.define_scalar(dtype=DataType.Int4))
    x = nibbles((3, 5))
    assert_same(fd.execute([x, -3], device=device)[0], (x.astype(int) * -3).astype(x.dtype))


def test_aligned_rows_of_bytes_are_stored_in_whole_vectors():
    quantize = tilefuse.jit(lambda x: ops.cast(x, DataType.Int4).T)
    (kernel,) = quantize.compile(TensorSpec([96, 64], DataType.Int4, [1, 96])).kernels
    assert kernel.name.endswith("v16") and kernel.cubin


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pack(np.array([8])), "holds -8 to 7, but a value is 8"),
        (lambda: pack(np.array([-1]), DataType.UInt4), "holds 0 to 15, but a value is -1"),
        (lambda: pack(normal((2,), BF16)), "takes integers"),
        (lambda: pack([1, 2]), "need an array"),
        (lambda: pack(np.array([1]), DataType.Int8), "Only DataType.Int4"),
        (lambda: pack(np.array([1]), dim=1), "Use -1 to 0"),
        (lambda: Packed(np.zeros(3, np.uint8), size=4), "hold 6 elements, or one fewer"),
        (lambda: unpack(np.zeros(3, np.uint8)), "takes a Packed"),
        (lambda: tilefuse.jit(lambda x: x, device="sim")(Packed(np.zeros(3, np.int32))), "x must hold uint8"),
    ],
)
def test_errors(call, message):
    with pytest.raises(InputError, match=message):
        call()
