"""Complex tensors: element by element, in sums, and as operands of products and convolutions."""

import itertools

import numpy as np
import pytest
from kernels import ARCHS, assert_compiles_cleanly, integers

import tilefuse
from tilefuse import DataType, DefinitionError, FusionDefinition, InputError, MatmulParams, TensorSpec, ops
from tilefuse.codegen.kernel_ir import TensorMap
from tilefuse.scheduler.passes import planar_complex

TYPES = [np.complex64, np.complex128]
each_type = pytest.mark.parametrize("dtype", TYPES)


def gaussian(shape, dtype=np.complex64, seed=0):
    """Small Gaussian integers, whose products and sums are exact."""
    return (integers(shape, float, 2 * seed) + 1j * integers(shape, float, 2 * seed + 1)).astype(dtype)


def assert_same(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(got, expected)


@each_type
def test_arithmetic(device, dtype):
    def function(lib, a, b):
        chosen = lib.where(a == b, -a, lib.conj(b) * (2 - 1j))
        return a + b, a - 1, a * b, a.real * b, a != b, chosen, a.real, b.imag

    a, b = gaussian((5, 14), dtype), gaussian((14,), dtype, seed=1)
    got = tilefuse.jit(lambda a, b: function(ops, a, b), device=device)(a, b)
    for ours, theirs in zip(got, function(np, a, b), strict=True):
        assert_same(ours, theirs)


@each_type
def test_division_and_modulus_do_not_overflow_early(device, dtype):
    huge = float(np.finfo(dtype).max) / 16
    values = np.array([3 + 4j, -1j, 2, 0.5 - 7j], dtype)
    a, b = np.concatenate([values, values * huge]), np.concatenate([values[::-1], values[::-1] * huge])
    quotient, modulus = tilefuse.jit(lambda a, b: (a / b, ops.abs(a)), device=device)(a, b)
    tolerance = 4 * np.finfo(dtype).eps
    np.testing.assert_allclose(quotient, np.tile(values / values[::-1], 2), tolerance)
    np.testing.assert_allclose(modulus, np.abs(a), tolerance)


def test_parts_that_are_not_finite_stay_apart(device):
    def function(real, imag):
        z = ops.complex(real, imag)
        return z, ops.isnan(z), ops.isinf(z), ops.isfinite(z)

    real, imag = np.array(list(itertools.product([1, np.inf, np.nan], repeat=2)), np.float32).T
    z, *tests = tilefuse.jit(function, device=device)(real, imag)
    assert_same(z.real, real)
    assert_same(z.imag, imag)
    for got, test in zip(tests, (np.isnan, np.isinf, np.isfinite), strict=True):
        assert_same(got, test(z))


def test_casts(device):
    others = [DataType.Bool, DataType.Int8, DataType.Half, DataType.Double, DataType.ComplexDouble]

    def there_and_back(z):
        return [ops.cast(ops.cast(z, dtype), DataType.ComplexFloat) for dtype in others]

    z = np.array([0, 2j, 1.5 - 1j, -300], np.complex64)
    expected = [z != 0, [0, 0, 1, -128], z.real, z.real, z]
    for got, values in zip(tilefuse.jit(there_and_back, device=device)(z), expected, strict=True):
        assert_same(got, np.array(values, np.complex64))


@each_type
def test_sums_transposes_and_a_product_with_a_vector(device, dtype):
    def function(a, v):
        return a.sum(0), a.sum(1), a.T.conj(), a @ v.conj()

    a, v = gaussian((40, 70), dtype), gaussian((70,), dtype, seed=1)
    for got, expected in zip(tilefuse.jit(function, device=device)(a, v), function(a, v), strict=True):
        assert_same(got, expected)


FORMS = {"n": lambda x: x, "t": lambda x: x.T, "c": lambda x: x.conj(), "h": lambda x: x.conj().T}


@pytest.mark.parametrize(("first", "second"), list(itertools.product(FORMS, repeat=2)))
def test_each_operand_is_plain_transposed_conjugated_or_both(device, first, second):
    def function(a, b, c):
        return (1 - 2j) * (FORMS[first](a) @ FORMS[second](b)) + 3j * c

    number = 4 * "ntch".index(first) + "ntch".index(second)
    dtype, arch = TYPES[number % 3 == 0], ARCHS[number // 2 % 2]
    a = gaussian((7, 10) if first in "th" else (10, 7), dtype)
    b = gaussian((13, 7) if second in "th" else (7, 13), dtype, seed=1)
    c = gaussian((10, 13), dtype, seed=2)
    program = tilefuse.jit(function).compile(a, b, c, device=device, arch=arch)
    assert len(program.kernels) == 1
    assert_same(program(a, b, c), function(a, b, c))


@each_type
@pytest.mark.parametrize("mode", ["serial", "parallel", "stream"])
def test_split_k(device, dtype, mode):
    a, b = gaussian((40, 10), dtype), gaussian((40, 12), dtype, seed=1)
    params = MatmulParams(split_k=None if mode == "stream" else 3, split_k_mode=mode)
    got = tilefuse.jit(lambda a, b: (a.mH @ b) * 1j, device=device, params=params)(a, b)
    assert_same(got, (a.conj().T @ b) * dtype(1j))


@each_type
def test_convolution_and_its_gradients(device, dtype):
    torch = pytest.importorskip("torch")
    shapes = [(2, 4, 5, 6), (6, 4, 3, 2), (6,), (2, 6, 3, 4)]
    x, w, bias, dy = (torch.from_numpy(gaussian(shape, dtype, n)) for n, shape in enumerate(shapes))

    def function(x, w, bias, dy):
        dx, dw = ops.conv_dgrad(dy, w.conj(), x.shape, 2, 1), ops.conv_wgrad(x.conj(), dy, w.shape, 2, 1)
        return ops.conv2d(x, w, bias, 2, 1), dx, dw

    got = tilefuse.jit(function, device=device)(x, w, bias, dy)
    y = torch.nn.functional.conv2d(x.requires_grad_(), w.requires_grad_(), bias, 2, 1)
    for ours, theirs in zip(got, (y, *torch.autograd.grad(y, (x, w), dy)), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.fixture
def small_products_pay(monkeypatch):
    monkeypatch.setattr(planar_complex, "FEWEST_MULTIPLIES", 0)
    monkeypatch.setattr(planar_complex, "SHORTEST_SIDE", 0)


def assert_on_tensor_cores(program):
    names = [kernel.name for kernel in program.kernels]
    assert any("mma" in kernel.cuda_code for kernel in program.kernels), names
    assert not any("_fma_" in name for name in names)


@pytest.mark.usefixtures("small_products_pay")
@pytest.mark.parametrize(
    ("forms", "dtype", "arch"),
    [
        ("nn", TYPES[1], "sm_90a"),
        ("hc", TYPES[1], "sm_80"),
        ("ct", TYPES[0], "sm_90a"),
        ("th", TYPES[0], "sm_80"),
    ],
)
def test_the_parts_of_a_product_on_tensor_cores(device, forms, dtype, arch):
    def function(a, b, c):
        return 2j * (FORMS[forms[0]](a) @ FORMS[forms[1]](b)) + c

    a, b, c = (gaussian((19, 19), dtype, seed) for seed in range(3))
    program = tilefuse.jit(function).compile(a, b, c, device=device, arch=arch, allow_tf32=True)
    assert_on_tensor_cores(program)
    maps = [x for x in program.kernels[-1]._code.kernel.parameters if isinstance(x, TensorMap)]
    assert all(x.buffer.dtype.bytes <= 8 for x in maps)  # the driver has no wider type
    assert_same(program(a, b, c), function(a, b, c))


@pytest.mark.usefixtures("small_products_pay")
@each_type
def test_the_parts_of_a_convolution_on_tensor_cores(device, dtype):
    x, w = gaussian((1, 8, 5, 6), dtype), gaussian((6, 8, 3, 2), dtype)
    function = tilefuse.jit(lambda x, w: ops.conv2d(x.conj(), w, padding=1))
    program = function.compile(x, w, device=device, allow_tf32=True)
    assert_on_tensor_cores(program)
    assert_same(program(x, w), program.reference(x, w))


def test_only_a_large_product_is_taken_apart():
    function = tilefuse.jit(ops.matmul, device="sim")
    small, large = ([TensorSpec((n, n), DataType.ComplexDouble)] * 2 for n in (256, 384))
    assert len(function.compile(*small).kernels) == 1
    assert any(kernel.params for kernel in function.compile(*large).kernels)


def test_lazily_conjugated_tensors_of_pytorch(device):
    torch = pytest.importorskip("torch")
    a, b = (torch.from_numpy(gaussian((12, 12), seed=seed)) for seed in (0, 1))
    a, b = (x.to("cpu" if device == "sim" else device) for x in (a, b))
    function = tilefuse.jit(lambda a, b: a @ b.conj() + a, device=device)
    for x, y in [(a, b), (a.conj(), b), (a.mH, b.conj())]:
        expected, program = x @ y.conj() + x, function.compile(x, y)
        assert len(program.kernels) == 1 and torch.equal(function(x, y), expected)
        assert_same(program.reference(x, y), expected.cpu().numpy())
    with pytest.raises(InputError, match=r"out is a lazily conjugated view.*resolve_conj"):
        function(a, b, out=torch.empty_like(a).conj())


def test_the_padding_of_a_conjugate_keeps_its_sign(device):
    z = gaussian((5,))
    got = tilefuse.jit(lambda z: ops.pad(z.conj(), (1, 0), value=1j), device=device)(z)
    assert_same(got, np.array([1j, *z.conj()], np.complex64))


def test_a_complex_scalar_is_a_run_time_input(device):
    with FusionDefinition() as fd:
        z = fd.define_tensor([-1], dtype=DataType.ComplexFloat)
        fd.add_output(z * fd.define_scalar(dtype=DataType.ComplexDouble))
    values = gaussian((9,))
    for factor in (2j, 1 - 1j):
        assert_same(fd.execute([values, factor], device=device)[0], values * factor)


@pytest.mark.parametrize("dtype", [DataType.ComplexFloat, DataType.ComplexDouble])
def test_every_function_compiles(dtype):
    def function(a, b):
        z = ops.where(a == b, -a / b, ops.complex(ops.abs(a), b.imag)) - ops.cast(a.real, dtype).conj()
        casts = [ops.cast(z, other) for other in DataType if other.bits >= 8]
        return (z * 2j).sum(1), *(ops.cast(x, dtype) for x in casts), a.mH @ b

    spec = TensorSpec((96, 96), dtype)
    for kernel in tilefuse.jit(function).compile(spec, spec, device="sim").kernels:
        assert kernel.cubin


def test_the_largest_tile_does_not_spill():
    spec = TensorSpec((4096, 4096), DataType.ComplexFloat)
    assert_compiles_cleanly(tilefuse.jit(lambda a, b: a @ b.mH).compile(spec, spec, device="sim").kernels[0])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda z: ops.imag(z.real), "needs complex operands, but got Float"),
        (lambda z: ops.complex(z, z), "needs float operands, but got ComplexFloat"),
        (lambda z: z @ z.real, r"ops.cast\(x, DataType.ComplexFloat\)"),
        (lambda z: z < z, "ComplexFloat"),
    ],
)
def test_what_has_no_meaning_is_refused(function, message):
    with pytest.raises(DefinitionError, match=message):
        tilefuse.jit(function, device="sim")(gaussian((2, 2)))
