"""What the primitives can express beyond the automatic schedulers' use of them."""

import numpy as np
import pytest
from kernels import assert_compiles_cleanly, assert_exact, integers, wide

import tilefuse
from tilefuse import ops
from tilefuse.schedule import Copy, MemoryType, Role, circular_buffer, fragment
from tilefuse.schedule import ParallelType as P


def check(function, schedule, inputs, expected, device):
    program = tilefuse.jit(function).compile(*inputs, schedule=schedule, device=device, arch="sm_90a")
    assert_exact(program(*inputs), expected)
    (kernel,) = program.kernels
    assert_compiles_cleanly(kernel)
    return kernel


@pytest.mark.parametrize(("reduce", "reference"), [(ops.sum, np.sum), (ops.amax, np.max)])
@pytest.mark.parametrize("threads", [8, 32, 96])
@pytest.mark.parametrize("columns", [5, 200])
def test_rfactor_reduces_in_each_thread_and_then_across(reduce, reference, threads, columns, device):
    def schedule(fusion):
        (out,), (total,) = fusion.outputs, [tv for tv in fusion.tensors if tv.reduction_axes]
        (row,) = out.loop
        out.parallelize({row: P.Block})
        step, thread = total.split(total.reduction_axes[0], threads)
        partial = total.rfactor([step])
        total.inline_at(out, row)
        total.parallelize({thread: P.Thread})
        partial.inline_at(total, thread)

    x = integers((3, columns), np.float32) - 5  # all negative, so a zero in the overhang would win amax
    kernel = check(lambda x: reduce(x, dim=1), schedule, [x], reference(x, axis=1), device)
    assert "shfl" in kernel.ptx


def one_warpgroup(fusion):
    """A block for each 64x64 tile, stored straight from registers. Returns the accumulator and its axes."""
    (out,), (acc,) = fusion.outputs, fusion.mmas
    (m_tile, m), (n_tile, n) = (out.split(axis, 64) for axis in out.loop)
    out.reorder([m_tile, n_tile, m, n])
    tile = out.merge(m_tile, n_tile)
    out.parallelize({tile: P.Block})
    acc.inline_at(out, tile)
    out.distribute([m, n], fragment(64, 64, warps=4))
    k_tile, k = acc.split(acc.reduction_axes[0], 64)
    k_step, k = acc.split(k, 16)
    acc.reorder([k_tile, k_step, m, n, k])
    acc.parallelize({k_step: P.Unroll, m: P.Mma, n: P.Mma, k: P.Mma})
    return acc, k_tile, m, k


def in_shared(operand, how, acc, k_tile):
    tv = operand.cache_after(how)
    tv.set_memory_type(MemoryType.Shared)
    tv.swizzle(128)
    rows, columns = tv.inline_at(acc, k_tile)
    if how is Copy.Tma:
        tv.parallelize({rows: P.Bulk, columns: P.Bulk})
    else:
        columns, vector = tv.split(columns, 8)
        turn, thread = tv.split(tv.merge(rows, columns), 128)
        tv.parallelize({turn: P.Unroll, thread: P.Thread, vector: P.Vectorize})
    return tv


def check_shifted_product(schedule, device):
    """The + 1 would make the overhang along K count, unless lowering zeroes it."""
    a, b = integers((100, 200)), integers((72, 200), seed=1)
    return check(lambda a, b: (a + 1) @ b.T, schedule, [a, b], (wide(a) + 1) @ wide(b).T, device)


@pytest.mark.parametrize("through_shared", [False, True])
def test_wgmma_takes_a_from_registers(through_shared, device):
    def schedule(fusion):
        acc, k_tile, m, k = one_warpgroup(fusion)
        a, b = acc.operands
        ring = [in_shared(b, Copy.Tma, acc, k_tile)]
        if through_shared:
            ring.append(in_shared(fusion.inputs[0], Copy.Tma, acc, k_tile))
        registers = a.cache_after()
        registers.inline_at(acc, k_tile)
        registers.distribute([m, k], fragment(64, 16, warps=4))
        circular_buffer(ring, 2)

    wgmmas = [
        line for line in check_shifted_product(schedule, device).ptx.splitlines() if "wgmma.mma" in line
    ]
    assert wgmmas and all(line.count("{%") == 2 for line in wgmmas)  # two register lists: D and A


@pytest.mark.parametrize("how_b", [Copy.Plain, Copy.Async, Copy.Tma])
@pytest.mark.parametrize(("stages", "in_flight"), [(1, 0), (3, 1)])
def test_producer_warps_fill_shared_memory_with_ordinary_stores(how_b, stages, in_flight, device):
    def schedule(fusion):
        acc, k_tile, _, _ = one_warpgroup(fusion)
        a, b = acc.operands
        ring = [in_shared(a, Copy.Plain, acc, k_tile), in_shared(b, how_b, acc, k_tile)]
        circular_buffer(ring, stages, producer=Role(warps=4), in_flight=in_flight)

    kernel = check_shifted_product(schedule, device)
    assert "threads=256" in kernel.kernel_ir and "st.shared" in kernel.ptx


def split_of_a_unit_axis(fusion, out, tile, m, n):
    out.split(out.split(m, 1)[1], 5)
    shared_copy(fusion.inputs[0]).inline_at(out, tile)


def shared_between_warps(fusion, out, tile, m, n):
    """Lanes tell the copies apart, but every warp reads each."""
    out.parallelize({m: P.Thread, n: P.Warp})
    shared_copy(fusion.inputs[0]).inline_at(out, m)


def output_without_a_grid(fusion, out, tile, m, n):
    other = fusion.outputs[1]
    other.parallelize({other.loop[0]: P.Block})
    out.cache_before().inline_at(out, tile)


def register_ring_at_a_thread_loop(fusion, out, tile, m, n):
    out.parallelize({m: P.Thread})
    cache = fusion.inputs[0].cache_after()
    cache.inline_at(out, m)
    circular_buffer([cache], 2)


def overhang_of_a_like_tensor_is_read(fusion, out, tile, m, n):
    value, cache = out.operands[0], out.cache_before()
    value.transform_like(out)
    value.inline_at(out, tile)
    cache.inline_at(out, m)


def shared_copy(tv):
    cache = tv.cache_after()
    cache.set_memory_type(MemoryType.Shared)
    return cache


@pytest.mark.parametrize(
    "finish",
    [
        split_of_a_unit_axis,
        shared_between_warps,
        output_without_a_grid,
        register_ring_at_a_thread_loop,
        overhang_of_a_like_tensor_is_read,
    ],
)
def test_odd_but_legal_schedule(finish, device):
    def schedule(fusion):
        out = fusion.outputs[0]
        (m_tile, m), (n_tile, n) = (out.split(axis, 4) for axis in out.loop)
        out.reorder([m_tile, n_tile, m, n])
        finish(fusion, out, n_tile, m, n)

    x, y = integers((7, 10), np.float32), integers((3, 5), np.float32)
    got = tilefuse.jit(lambda x, y: (x + 1, y * 2), schedule=schedule, device=device)(x, y)
    assert_exact(got[0], x + 1)
    assert_exact(got[1], y * 2)


def test_a_grouped_merge_under_an_overhanging_split(device):
    def schedule(fusion):
        (x,), (out,) = fusion.inputs, fusion.outputs
        (row_tile, rows), (column_tile, columns) = out.split(out.loop[0], 2), out.split(out.loop[-1], 3)
        out.reorder([row_tile, column_tile, columns, rows])
        _, thread = out.split(out.merge(columns, rows, group=2), 5)
        out.parallelize({thread: P.Thread})
        x.cache_after().inline_at(out, column_tile)

    x = integers((13, 8), np.float32)
    check(lambda x: x * 2, schedule, [x], x * 2, device)
