"""Each instruction against NumPy, with layouts spelled out one element at a time."""

import itertools

import numpy as np
import pytest
from handmade import (
    F16,
    F32,
    LANE,
    THREAD,
    aligned,
    call,
    in_global,
    in_registers,
    in_shared,
    kernel,
    load,
    loop,
    mbarriers,
    only,
    ref,
    run,
    small_integers,
    store,
    tensor_map,
    zeros,
)

from tilefuse.codegen import kernel_ir as ir
from tilefuse.codegen import ptx
from tilefuse.fusion.dtypes import DataType
from tilefuse.fusion.errors import SimulationError
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import Var
from tilefuse.fusion.target.atoms import WGMMA, MmaAtom

INDEX = Var("i")


def per_thread(buffer, registers):
    """Fills registers from a global array of [thread, register]."""
    fill = store(registers, INDEX, load(buffer, THREAD * registers.size + INDEX))
    return [ir.Allocate(registers), loop(INDEX, registers.size, fill)]


def dump(registers, buffer):
    return loop(INDEX, registers.size, store(buffer, THREAD * registers.size + INDEX, load(registers, INDEX)))


def copy(to, source, size, threads=32):
    return loop(INDEX, size, store(to, INDEX, load(source, INDEX)), start=THREAD, step=threads)


def swizzle(offset, width):
    return offset ^ (offset // 128 % (width // 16) * 16) if width else offset


def operand_fragments(matrix):
    """[thread, element] of a [16 * warps, k] or an [8, k] operand."""
    (rows, k), per_register = matrix.shape, max(1, 4 // matrix.itemsize)
    height = min(rows, 16)
    threads = [
        [
            matrix[first + half + lane // 4, column + lane % 4 * per_register + i]
            for column in range(0, k, 4 * per_register)
            for half in range(0, height, 8)
            for i in range(per_register)
        ]
        for first in range(0, rows, height)
        for lane in range(32)
    ]
    return aligned(threads, matrix.dtype)


def accumulator_fragments(matrix):
    rows, columns = matrix.shape
    thread, i = np.indices((max(32, 2 * rows), min(rows, 16) * columns // 32))
    return matrix[thread // 32 * 16 + thread % 32 // 4 + i // 2 % 2 * 8, i // 4 * 8 + thread % 4 * 2 + i % 2]


@pytest.mark.parametrize(
    ("dtype", "m", "k"),
    [
        (F16, 16, 16),
        (DataType.BFloat16, 16, 16),
        (DataType.Int8, 16, 32),
        (DataType.Float8_e4m3fn, 16, 32),
        (F32, 16, 8),
        (DataType.Double, 8, 4),
        (DataType.Double, 16, 8),
    ],
)
def test_mma_sync(dtype, m, k):
    mma = MmaAtom(m, 8, k, dtype, dtype)
    a, b = small_integers((m, k), dtype.numpy), small_integers((8, k), dtype.numpy, 1)
    c = small_integers((m, 8), mma.accumulator.numpy, 2)
    ga, gb, gd = in_global("a", dtype), in_global("b", dtype), in_global("d", mma.accumulator)
    ra, rb = in_registers("ra", a.size // 32, dtype), in_registers("rb", b.size // 32, dtype)
    rd, d = in_registers("rd", c.size // 32, mma.accumulator), aligned(accumulator_fragments(c))
    loads = [per_thread(*pair) for pair in ((ga, ra), (gb, rb), (gd, rd))]
    body = kernel(loads, call(ptx.MmaSync(mma), ref(rd), ref(ra), ref(rb)), dump(rd, gd))
    run(body, {ga: operand_fragments(a), gb: operand_fragments(b), gd: d})
    np.testing.assert_array_equal(d, accumulator_fragments(c + a.astype(float) @ b.astype(float).T))


def shared_image(matrix, width, transposed):
    """An operand as consecutive boxes of `width` bytes across, and its descriptor's fields."""
    stored = matrix.T if transposed else matrix
    pitch, size = width or 16, matrix.itemsize
    box = len(stored) * pitch
    image = zeros(8192 // size, matrix.dtype)
    for (row, column), value in np.ndenumerate(stored):
        image[swizzle(column * size // pitch * box + row * pitch + column * size % pitch, width) // size] = (
            value
        )
    leading, stride = (8 * pitch, box) if transposed and not width else (box, 8 * pitch)
    return image, {0: 0, 128: 1, 64: 2, 32: 3}[width] << 62 | stride >> 4 << 32 | leading >> 4 << 16


@pytest.mark.parametrize("width", [0, 32, 64, 128])
@pytest.mark.parametrize(
    ("dtype", "a_from", "transpose_b"),
    [
        *itertools.product([F16], ["K-major", "M-major", "registers"], [False, True]),
        (DataType.Int8, "K-major", False),
        (F32, "registers", False),
    ],
)
def test_wgmma(dtype, a_from, transpose_b, width):
    mma = MmaAtom(64, 32 if width < 64 else 64, 32 // dtype.bytes, dtype, dtype, WGMMA)
    a, b = small_integers((64, mma.k), dtype.numpy), small_integers((mma.n, mma.k), dtype.numpy, 1)
    (a_image, a_fields), (b_image, b_fields) = (
        shared_image(a, width, a_from == "M-major"),
        shared_image(b, width, transpose_b),
    )
    ga, gb, gr = (in_global(name, dtype) for name in ("a", "b", "fragments"))
    sa, sb = in_shared("sa", a_image.size, dtype), in_shared("sb", b_image.size, dtype)
    ra, rd = in_registers("ra", a.size // 128, dtype), in_registers("rd", mma.n // 2, mma.accumulator)
    gd, d = in_global("d", mma.accumulator), zeros((128, mma.n // 2), mma.accumulator.numpy)
    instruction = ptx.Wgmma(mma, a_from == "M-major", transpose_b, a_from == "registers")
    operands = (
        ref(ra) if a_from == "registers" else ir.Descriptor(ref(sa), a_fields),
        ir.Descriptor(ref(sb), b_fields),
    )
    body = [
        [copy(sa, ga, sa.size, 128), copy(sb, gb, sb.size, 128), per_thread(gr, ra), ir.Allocate(rd)],
        [call(ptx.BlockSync()), call(ptx.FenceProxyAsync()), call(ptx.WgmmaFence())],
        [call(instruction, ref(rd), *operands, accumulate) for accumulate in (0, 1)],
        [call(ptx.WgmmaCommit()), call(ptx.WgmmaWait(0)), dump(rd, gd)],
    ]
    run(
        kernel(body, threads=128, shared=[sa, sb]),
        {ga: a_image, gb: b_image, gr: operand_fragments(a), gd: d},
    )
    np.testing.assert_array_equal(d, accumulator_fragments(2 * a.astype(float) @ b.astype(float).T))


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("transpose", [False, True])
def test_ldmatrix_and_stmatrix(count, transpose):
    x, fragments, y = (in_global(name, F16) for name in ("x", "fragments", "y"))
    first, second = in_shared("first", 64 * count, F16), in_shared("second", 64 * count, F16)
    r = in_registers("r", 2 * count, F16)
    matrices = aligned(np.arange(64 * count).reshape(count, 8, 8), np.float16)
    held, back = zeros((8, 4, count, 2), np.float16), zeros(matrices.shape, np.float16)
    body = [
        [copy(first, x, first.size), ir.Allocate(r), call(ptx.WarpSync())],
        [call(ptx.LoadMatrix(count, transpose), ref(r), ref(first, LANE * 8)), dump(r, fragments)],
        [call(ptx.StoreMatrix(count, transpose), ref(second, LANE * 8), ref(r)), call(ptx.WarpSync())],
        copy(y, second, second.size),
    ]
    run(kernel(body, shared=[first, second]), {x: matrices, fragments: held, y: back})
    for (g, t, j, i), value in np.ndenumerate(held):
        assert value == (matrices[j, 2 * t + i, g] if transpose else matrices[j, g, 2 * t + i])
    np.testing.assert_array_equal(back, matrices)


X, Y = in_global("x", F16), in_global("y", F16)


def tma_load(source, array, *integers, offset=0, **options):
    """The box as it lies in shared memory."""
    size = int(np.prod(source.box))
    box, bar, result = in_shared("box", offset + size, F16), mbarriers("bar"), zeros(size, np.float16)
    instruction = ptx.TmaLoad(len(source.shape), im2col=source.im2col is not None)
    issue = [
        [call(ptx.BarrierInit(), ref(bar), 1), call(ptx.FenceBarrierInit())],
        [
            call(instruction, ref(box, offset), source, ref(bar), *integers),
            call(ptx.BarrierExpect(), ref(bar), 2 * size),
        ],
    ]
    body = [only(THREAD, 0, issue), call(ptx.WarpSync()), call(ptx.BarrierWait(), ref(bar), 0)]
    body.append(loop(INDEX, size, store(Y, INDEX, load(box, offset + INDEX)), start=THREAD, step=32))
    run(kernel(body, shared=[box, bar], **options), {X: array, Y: result}, seed=0)
    return result


@pytest.mark.parametrize("width", [0, 32, 64, 128])
def test_tma_load_fills_with_zeros_and_swizzles_by_absolute_address(width):
    columns = (width or 48) // 2
    x = aligned(np.arange(1, 3 * 5 * 24 + 1).reshape(3, 5, 24), np.float16)
    source = tensor_map(X, (21, 5, 3), (columns, 8, 2), width, strides=(1, 24, 120))
    result = tma_load(source, x, 8, -1, 2, offset=64)
    expected = np.pad(x[:, :, :21], ((0, 1), (1, 2), (0, 64)))[2:4, :8, 8 : 8 + columns].ravel()
    places = [(swizzle(128 + 2 * i, width) - 128) // 2 for i in range(expected.size)]
    np.testing.assert_array_equal(result[places], expected)


def test_tma_load_in_one_dimension():
    result = tma_load(tensor_map(X, (12,), (16,)), aligned(np.arange(12), np.float16), 8)
    np.testing.assert_array_equal(result, [8, 9, 10, 11] + [0] * 12)


@pytest.mark.parametrize(("stride", "pad"), [(1, 1), (2, 1), (2, 0)])
def test_im2col_walks_across_rows_and_images(stride, pad):
    x = aligned(np.arange(1, 2 * 6 * 7 * 8 + 1).reshape(2, 6, 7, 8), np.float16)
    window = ir.Im2col(*((algebra.expr(value),) * 2 for value in (-pad, pad - 2, stride)))
    source = tensor_map(X, (8, 7, 6, 2), (8, 96), im2col=window)
    padded = np.pad(x, ((0, 0), (pad, pad), (pad, pad), (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(1, 2))[:, ::stride, ::stride]
    for r, s in ((0, 0), (1, 2)):
        pixels = windows[..., r, s].reshape(-1, 8)[windows.shape[2] + 1 :]
        result = tma_load(source, x, 0, stride - pad, stride - pad, 0, s, r).reshape(96, 8)
        np.testing.assert_array_equal(result, np.pad(pixels, ((0, 96 - len(pixels)), (0, 0))))


def test_tma_store_clips_rows_exactly_and_columns_to_16_bytes():
    box, y = in_shared("box", 128, F16), zeros((4, 32), np.float16)
    target = tensor_map(Y, (11, 3), (32, 4), strides=(1, 32))
    issue = [
        call(ptx.TmaStore(2), target, ref(box), 0, 0),
        call(ptx.TmaStoreCommit()),
        call(ptx.TmaStoreWait(0)),
    ]
    body = [store(box, THREAD, 1), call(ptx.FenceProxyAsync()), call(ptx.BlockSync()), only(THREAD, 0, issue)]
    run(kernel(body, threads=128, shared=[box]), {Y: y})
    np.testing.assert_array_equal(y, np.pad(np.ones((3, 16)), ((0, 1), (0, 16))))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offset": 4}, "base is misaligned"),
        ({"strides": (1, 60)}, "stride of 120 bytes"),
        ({"shape": (64, 0)}, "extents"),
        ({"shape": (64, 2**31 + 1)}, "extents"),
        ({"strides": (1, 2**39)}, f"stride of {2**40} bytes"),
        ({"box": (8, 257)}, "box side of 257"),
        ({"box": (4, 8)}, "inner side of 8 bytes"),
        ({"box": (64, 8), "swizzle": 64}, "swizzle of 64"),
        ({"shape": (8,) * 6, "box": (8,) * 6}, "rank is 6"),
        ({"shape": (8, 4, 4, 1), "im2col": ir.Im2col((-129, 0), (0, 0), (1, 1))}, "corner of -129"),
        ({"shape": (8, 4, 4, 1), "im2col": ir.Im2col((0, 0), (0, 0), (9, 1))}, "step of 9"),
    ],
)
def test_the_driver_refuses_a_tensor_map(options, message):
    bad = tensor_map(X, **{"shape": (64, 8), "box": (8, 8), **options})
    with pytest.raises(SimulationError, match=f"tensor map x_map of x: .*{message}"):
        run(kernel(parameters=[bad]), {X: zeros((8, 64), np.float16)})


def test_tma_coordinates_are_32_bits_wide():
    source, x = tensor_map(X, (64, 8), (8, 8)), zeros((8, 64), np.float16)
    with pytest.raises(SimulationError, match=r"coordinates \[0, 2147483648\] must be signed 32-bit"):
        tma_load(source, x, 0, 2**31, index_bits=64)


def test_tma_needs_aligned_addresses():
    source, x = tensor_map(X, (64, 8), (8, 8)), zeros((8, 64), np.float16)
    with pytest.raises(SimulationError, match=r"misaligned: TMA needs a multiple of 128, but box\[32\]"):
        tma_load(source, x, 0, 0, offset=32)
    with pytest.raises(SimulationError, match="rows start at byte 6"):
        tma_load(source, x, 3, 0)


@pytest.mark.parametrize("width", [4, 8, 16])
def test_cp_async_writes_zeros_where_it_is_not_valid(width):
    n = width // 2
    tile, x, y = (
        in_shared("tile", 32 * n, F16),
        small_integers((20, n), np.float16),
        aligned(np.ones((32, n), "f2")),
    )
    body = [
        call(ptx.CpAsync(width), ref(tile, THREAD * n), ref(X, THREAD * n), algebra.less(THREAD, 20)),
        [call(ptx.CpAsyncCommit()), call(ptx.CpAsyncWait(0))],
        call(ptx.CopyVector(width), ref(Y, THREAD * n), ref(tile, THREAD * n)),
    ]
    report = run(kernel(body, shared=[tile]), {X: x, Y: y})
    np.testing.assert_array_equal(y, np.pad(x, ((0, 12), (0, 0))))
    assert report.global_bytes_read == {"x": x.nbytes}


def test_shuffles_sum_a_warp():
    x, y, total, other = in_global("x"), in_global("y"), ir.Temp("total", F32), ir.Temp("other", F32)
    values, sums = small_integers((2, 32), np.float32), zeros((2, 32))
    step = [
        call(ptx.ShuffleXor(F32), total, algebra.shift_left(1, INDEX), result=other),
        ir.Assign(total, ir.Apply("add", (total, other), F32)),
    ]
    body = [ir.Let(total, load(x, THREAD), mutable=True), loop(INDEX, 5, step), store(y, THREAD, total)]
    run(kernel(body, threads=64), {x: values, y: sums})
    np.testing.assert_array_equal(sums, values.sum(axis=1, keepdims=True).repeat(32, axis=1))


@pytest.mark.parametrize(
    ("width", "stride", "excess"),
    [(4, 0, 0), (4, 1, 0), (4, 2, 1), (4, 32, 31), (8, 2, 0), (16, 4, 0), (16, 8, 4)],
)
def test_bank_conflicts_are_counted_per_phase(width, stride, excess):
    tile, r = in_shared("tile", 1024), in_registers("r", 4)
    body = [
        loop(INDEX, 1024, store(tile, INDEX, 1), start=THREAD, step=32),
        call(ptx.WarpSync()),
        ir.Allocate(r),
    ]
    report = run(kernel(body, call(ptx.CopyVector(width), ref(r), ref(tile, THREAD * stride)), shared=[tile]))
    assert report.load_conflicts["tile"] == excess
    assert not report.store_conflicts
