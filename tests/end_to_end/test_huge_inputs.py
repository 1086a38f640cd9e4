"""Inputs that are too big to simulate. Each has a small twin in test_ordinary_inputs.py, or in
test_beyond_32_bits.py."""

import pytest
from kernels import ARCHS

import tilefuse
from tilefuse import DataType, MatmulParams, ops

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("arch", ARCHS)]

HUGE = 2**31 + 4096  # beyond TMA's coordinates, and beyond one row of a grid
PARTS = [slice(start, start + 2**24) for start in range(0, HUGE, 2**24)]


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    module.manual_seed(0)
    yield module
    module.cuda.empty_cache()


def integers(torch, shape, dtype):
    return torch.randint(-2, 3, shape, device="cuda", dtype=dtype)


def require_memory(torch, gibibytes):
    if (free := torch.cuda.mem_get_info()[0] >> 30) < gibibytes:
        pytest.skip(f"needs {gibibytes} GiB of free GPU memory, and the card has {free}")


@pytest.mark.parametrize("side", "MN")
def test_a_product_with_a_side_of_2_to_the_31(torch, arch, side):
    require_memory(torch, 67)
    product, small = tilefuse.jit(lambda a, b: a @ b, arch=arch), integers(torch, (8, 8), torch.bfloat16)
    assert torch.equal(product(small, small), small @ small)  # its kernel must not serve the next call
    if side == "M":
        tall = integers(torch, (HUGE, 8), torch.bfloat16)
        got = product(tall, small)
    else:
        tall = integers(torch, (8, HUGE), torch.bfloat16).T
        got = product(small.T, tall.T).T
    assert all(torch.equal(got[part], tall[part].contiguous() @ small) for part in PARTS)


def test_a_product_with_a_k_of_2_to_the_31(torch, arch):
    require_memory(torch, 20)
    a, b = (integers(torch, (2, HUGE), torch.bfloat16) for _ in range(2))
    got = tilefuse.jit(lambda a, b: ops.matmul(a, b.T, out_dtype=DataType.Float), arch=arch)(a, b)
    assert torch.equal(
        got, sum((a[:, None, part] * b[:, part]).sum(2, dtype=torch.float32) for part in PARTS)
    )


def test_an_epilogue_that_reads_2_to_the_31_rows(torch, arch):
    require_memory(torch, 39)
    a, b = integers(torch, (HUGE, 8), torch.bfloat16), integers(torch, (8, 8), torch.bfloat16)
    got = tilefuse.jit(lambda a, b: ops.sum((a @ b) * a, 1), arch=arch)(a, b)
    assert all(torch.equal(got[part], ((a[part] @ b) * a[part]).sum(1)) for part in PARTS)


def test_a_group_that_starts_at_row_2_to_the_31(torch, arch):
    require_memory(torch, 67)
    a, b = integers(torch, (HUGE, 8), torch.bfloat16), integers(torch, (2, 8, 8), torch.bfloat16)
    got = tilefuse.jit(ops.grouped_mm, arch=arch)(a, b, torch.tensor([2**31, HUGE], device="cuda"))
    assert all(torch.equal(got[part], a[part] @ b[part.start >> 31]) for part in PARTS)


def test_a_batch_of_2_to_the_31_products(torch, arch):
    require_memory(torch, 67)
    a = integers(torch, (HUGE, 2, 2), torch.float32)
    got = tilefuse.jit(lambda a: a @ a, arch=arch)(a)
    assert all(torch.equal(got[part], (a[part, :, :, None] * a[part, None]).sum(2)) for part in PARTS)


def test_more_than_2_to_the_31_elements(torch, arch):
    x = integers(torch, (2**31 + 128,), torch.int8)
    x[-1] = 100
    assert torch.equal(tilefuse.jit(lambda x: x + 1, arch=arch)(x).sub_(1), x)
    assert tilefuse.jit(lambda x: ops.argmax(x, 0), arch=arch)(x).item() == 2**31 + 127
    rows = x.view(-1, 128)
    assert torch.equal(tilefuse.jit(lambda x: ops.amax(x, 1), arch=arch)(rows), rows.amax(1))


def test_rows_that_are_2_to_the_30_apart(torch, arch):
    far = torch.empty(2**31 + 128, device="cuda", dtype=torch.float16)
    a, out = far.as_strided((3, 64), (2**30, 1)), far.as_strided((3, 64), (2**30, 1), 64)
    dense, b = integers(torch, (3, 64), torch.float16), integers(torch, (64, 64), torch.float16)
    a.copy_(dense)
    results = tilefuse.jit(lambda a: (a + 1, ops.sum(a, 1)), arch=arch)(a)
    assert torch.equal(results[0], dense + 1)
    assert torch.equal(results[1], dense.sum(1))
    tilefuse.jit(lambda a, b: a @ b, arch=arch)(a, b, out=out)
    assert torch.equal(out, dense @ b)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_batch_of_65537_products(torch, arch, dtype):
    a, b = (integers(torch, (65_537, 16, 16), getattr(torch, dtype)) for _ in range(2))
    assert torch.equal(tilefuse.jit(lambda a, b: a @ b, arch=arch)(a, b), a @ b)


@pytest.mark.parametrize("parts", [1, 4, 7])
def test_split_k_sums_in_float32_and_repeats_its_bits(torch, arch, parts):
    shapes = [(64, 14336), (14336, 4096), (4096,)]
    a, b, bias = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes)
    params = MatmulParams(split_k=parts)
    layer = tilefuse.jit(lambda a, b, bias: ops.relu(a @ b + bias), arch=arch, params=params)
    first = layer(a, b, bias)
    # One rounding of the result. Partial sums in bf16 would be off by about 0.2, and a second bias by 1.
    expected = torch.relu(a.double() @ b.double() + bias.double())
    torch.testing.assert_close(first.double(), expected, rtol=2**-8, atol=0.02)
    assert all(torch.equal(layer(a, b, bias), first) for _ in range(20))
