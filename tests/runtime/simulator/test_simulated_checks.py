"""Control flow and memory order: what is legal runs, and what is not is named."""

import gc
import weakref

import numpy as np
import pytest
from handmade import (
    BLOCK,
    F16,
    F32,
    I32,
    LANE,
    THREAD,
    WARP,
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
    store,
    when,
    zeros,
)

from tilefuse.codegen import kernel_ir as ir
from tilefuse.codegen import ptx
from tilefuse.fusion.errors import SimulationError
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import Var
from tilefuse.fusion.target import gpu
from tilefuse.runtime.simulator import HostMemory, launch

X, Y, TILE, R, BAR = (
    in_global("x"),
    in_global("y"),
    in_shared("tile", 256),
    in_registers("r", 8),
    mbarriers("bar", 2),
)
COUNTER, PARTIALS = in_global("counter", I32), in_global("partials")
INDEX = Var("i")
WARP_SYNC, BLOCK_SYNC = call(ptx.WarpSync()), call(ptx.BlockSync())
pytestmark = pytest.mark.filterwarnings("error")


def result(*body, values=None, seed=None, **options):
    """y, for x = 0, 1, 2, ..."""
    x, y = aligned(np.arange(256), np.float32), zeros(256)
    run(kernel(body, **{"shared": [TILE, BAR], **options}), {X: x, Y: y}, values, seed)
    return y


def number(index):
    return ir.FromIndex(algebra.expr(index), F32)


def init(*arrivals):
    inits = [call(ptx.BarrierInit(), ref(BAR, i), count) for i, count in enumerate(arrivals)]
    return [only(THREAD, 0, inits), BLOCK_SYNC]


def arrive(index=0):
    return call(ptx.BarrierArrive(), ref(BAR, index))


def wait(index=0, parity=0):
    return call(ptx.BarrierWait(), ref(BAR, index), parity)


FILL = store(TILE, THREAD, load(X, THREAD))


def read(index):
    return store(Y, THREAD, load(TILE, index))


def test_loop_bounds_and_mutable_variables_differ_between_lanes():
    total, inner = Var("total", 1), Var("inner")
    step = [ir.Let(inner, INDEX * 2), when(algebra.less(INDEX, 40), ir.Assign(total, total + inner))]
    body = [
        ir.Let(inner, THREAD),
        ir.Let(total, algebra.expr(0), mutable=True),
        loop(INDEX, THREAD, step, start=WARP),
    ]
    y = result(body, store(Y, THREAD, number(total + inner)), threads=70)
    assert y[:70].tolist() == [t + 2 * sum(range(t // 32, min(t, 40))) for t in range(70)]


def test_untaken_sides_are_not_evaluated():
    divisor = Var("divisor", lo=1)
    guarded = ir.Predicated(
        algebra.less(0, THREAD), load(X, THREAD - 1 + 64 // divisor), load(X, 5 - THREAD * 999)
    )
    y = result(ir.Let(divisor, THREAD), store(Y, THREAD, guarded))
    assert y[:32].tolist() == [5] + [t - 1 + 64 // t for t in range(1, 32)]


def test_registers_take_an_index_that_differs_between_lanes():
    y = result(ir.Allocate(R), store(R, THREAD % 8, load(X, THREAD)), store(Y, THREAD, load(R, THREAD % 8)))
    assert y[:32].tolist() == list(range(32))


def test_sizes_and_scalars_come_from_the_host():
    size, half, scale = Var("size"), Var("half"), ir.Temp("scale", F32)
    product = store(Y, INDEX, ir.Apply("mul", (load(X, INDEX), scale), F32))
    y = result(
        loop(INDEX, half, product, start=BLOCK * 32 + THREAD, step=32 * gpu.RESIDENT_CLUSTERS),
        blocks=gpu.RESIDENT_CLUSTERS,
        parameters=[half, scale, gpu.RESIDENT_CLUSTERS],
        derived={half: size // 2},
        values={size: 400, scale: 0.5, gpu.RESIDENT_CLUSTERS: 3},
    )
    assert y.tolist() == [i / 2 for i in range(200)] + [0] * 56


@pytest.mark.parametrize("seed", [None, 0, 1])
def test_warps_of_one_warpgroup_wait_for_each_other(seed):
    consumer = only(
        WARP, 0, loop(INDEX, 3, wait(0, INDEX % 2), store(Y, INDEX * 32 + LANE, load(TILE, LANE)), arrive(1))
    )
    produce = [wait(1, 1 - INDEX % 2), store(TILE, LANE, load(X, INDEX * 32 + LANE)), arrive(0)]
    y = result(
        init(32, 32), consumer, only(WARP, 2, loop(INDEX, 3, produce)), BLOCK_SYNC, threads=128, seed=seed
    )
    assert y[:96].tolist() == list(range(96))


def test_named_barriers_join_pairs_of_warps():
    y = result(FILL, call(ptx.NamedSync(), 1 + WARP % 4, 64), read(algebra.xor(THREAD, 128)), threads=256)
    assert y.tolist() == [t ^ 128 for t in range(256)]


def test_one_lane_speaks_for_its_warp_after_a_warp_sync():
    y = result(
        init(8), FILL, WARP_SYNC, only(LANE, 0, arrive(), wait()), WARP_SYNC, read(255 - THREAD), threads=256
    )
    assert y.tolist() == list(range(255, -1, -1))


def vector(to, source):
    return call(ptx.CopyVector(16), to, source)


BIG = Var("big")
BROKEN = {
    r"out of bounds: 4 bytes at x\[256\]": store(Y, THREAD, load(X, THREAD + 1)),
    r"out of bounds: 4 bytes at y\[-1\]": store(Y, THREAD - 1, 0),
    r"out of bounds: 4 bytes at byte 1024 of tile": store(TILE, THREAD + 1, 0),
    r"out of bounds: r\[8\]": [ir.Allocate(R), store(R, 8, 0)],
    r"misaligned: 16 bytes at x\[2\]": [ir.Allocate(R), vector(ref(R), ref(X, 2))],
    r"misaligned: 16 bytes of tile": vector(ref(TILE, 1), ref(X)),
    r"misaligned: these registers of r": [ir.Allocate(R), vector(ref(R, 2), ref(X))],
    r"unwritten shared memory at tile\[0\]": read(THREAD),
    r"(?s)unwritten register r\[1\].*warp 1,": [
        ir.Allocate(R),
        only(WARP, 0, store(R, 1, 0)),
        store(Y, THREAD, load(R, 1)),
    ],
    r"tile\[1\]: .* read after the write by lane 1 of warp 0": [FILL, read(algebra.xor(THREAD, 1))],
    r"tile\[32\]: .* read after the write by lane 0 of warp 1": [
        FILL,
        WARP_SYNC,
        read(algebra.xor(THREAD, 32)),
    ],
    r"tile\[\d+\]: .* write after the read by lane": [FILL, BLOCK_SYNC, read(255 - THREAD), WARP_SYNC, FILL],
    r"tile\[31\]: .* write after the read by warp 0": [FILL, BLOCK_SYNC, only(WARP, 0, read(31)), FILL],
    r"tile\[1\]: .* write after the write": [FILL, store(TILE, algebra.xor(THREAD, 1), 0)],
    r"tile\[0\]: .* write after the write": store(TILE, THREAD // 2, 0),
    r"tile\[1\]: .* read after the write by lane 1 ": [
        init(8),
        FILL,
        only(LANE, 0, arrive()),
        wait(),
        read(1),
    ],
    r"tile\[32\]: .* read after the write": [init(256), FILL, arrive(), only(LANE, 0, wait()), read(32)],
    r"race on y\[0\]: this statement writes different values": store(Y, 0, load(X, THREAD)),
    r"race on y\[1\]: .* read after the write": [store(Y, THREAD, 1), store(TILE, THREAD, load(Y, 1))],
    r"race on bar\[0\]": [init(1), only(THREAD, 0, store(BAR, 0, 0))],
    r"uninitialized mbarrier.*bar\[1\]": [init(256), arrive(1)],
    r"256 arrivals on mbarrier bar\[0\]": [init(8), arrive()],
    r"(?s)deadlock.*at `barrier_wait\(&bar\[0\], 0\)`.*lacks 1 of 257 arrivals": [
        init(257),
        arrive(),
        wait(),
    ],
    r"(?s)deadlock.*warp 3, at `named_sync\(1, 64\)`.*32 of 64 threads": only(
        WARP, 3, call(ptx.NamedSync(), 1, 64)
    ),
    r"(?s)divergence.*block_sync": only(WARP, 0, BLOCK_SYNC),
    r"(?s)divergence.*warp_sync": only(LANE, 0, WARP_SYNC),
    r"(?s)divergence.*shuffle_xor": only(LANE, 0, call(ptx.ShuffleXor(F32), number(THREAD), 1)),
    r"(?s)divergence.*wgmma_fence": only(WARP, 1, call(ptx.WgmmaFence())),
    r"setmaxnreg takes a multiple of 8": call(ptx.SetRegisters("dec", 36)),
    r"overflow: thread \* 16777216 is 4278190080": ir.Let(BIG, THREAD * 2**24),
    r"overflow: i is 2147483648": loop(INDEX, 2**31 - 1, step=2**30),
    r"big is not in scope, in `y\[big\] = f32\(0\)`": [only(LANE, 0, ir.Let(BIG, THREAD)), store(Y, BIG, 0)],
    r"big is not mutable": [ir.Let(BIG, THREAD), ir.Assign(BIG, THREAD)],
    r"Half value needs a cast": store(Y, THREAD, ir.Literal(1, F16)),
}


@pytest.mark.parametrize("message", BROKEN)
def test_broken_kernels(message):
    with pytest.raises(SimulationError, match=message):
        result(BROKEN[message], threads=256)


def test_64_bit_indices_do_not_overflow():
    assert result(ir.Let(BIG, THREAD * 2**30), store(Y, THREAD, number(BIG)), index_bits=64)[31] == 31 * 2**30


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threads": 1056}, "1056 threads in a block"),
        ({"smem_bytes": 100 * 1024, "arch": "sm_86"}, "102400 bytes of shared memory"),
        ({"smem_bytes": 512}, "tile takes shared bytes 0 to 1024 of 512"),
        ({"cluster": 2, "blocks": 2, "arch": "sm_80"}, "2 blocks in a cluster"),
        ({"cluster": 2, "blocks": 3}, "not a whole number of clusters"),
        ({"blocks": 5}, "5 blocks in the grid"),
        ({"blocks": BIG}, "no value was given for big"),
        ({"parameters": [BIG], "values": {BIG: 2**31}}, "overflow: big"),
        ({"arch": "sm_80"}, "sm_80 does not have this instruction"),
    ],
)
def test_launch_limits(options, message, monkeypatch):
    monkeypatch.setattr(launch, "MAX_GRID_BLOCKS", 4)
    with pytest.raises(SimulationError, match=message):
        result(call(ptx.FenceProxyAsync()), **options)


@pytest.mark.parametrize("cluster", [1, 2])
def test_blocks_race_even_if_they_write_the_same_value(cluster):
    with pytest.raises(
        SimulationError, match=r"race on y\[0\]: .* write after the write by lane 0 of warp 0"
    ):
        result(store(Y, THREAD, 1), blocks=2, cluster=cluster)


def test_written_bytes_are_kept_across_launches():
    y = HostMemory(zeros(256, np.uint8), origin=128, written=np.zeros(256, bool))
    run(kernel(store(Y, THREAD - 32, 1)), {Y: y})
    assert y.written.tolist() == [True] * 128 + [False] * 128
    with pytest.raises(SimulationError, match=r"unwritten global memory at y\[0\]"):
        run(kernel(store(X, THREAD, load(Y, THREAD - 31))), {X: zeros(32), Y: y})


def test_overlapping_buffers_are_one_memory():
    x, index = aligned(np.arange(64), np.float32), BLOCK * 32 + THREAD
    run(kernel(store(Y, index, ir.Apply("neg", (load(X, index),), F32)), blocks=2), {X: x, Y: x})
    assert x.tolist() == list(range(0, -64, -1))
    with pytest.raises(SimulationError, match=r"race on x\[31\]: .* in block 0"):
        run(kernel(store(Y, index, load(X, 63 - index)), blocks=2), {X: x, Y: x})


def test_read_only_memory_is_not_written():
    frozen = in_global("frozen", read_only=True)
    with pytest.raises(SimulationError, match="frozen, which is read-only"):
        run(kernel(store(frozen, THREAD, 1)), {frozen: zeros(32)})


def sum_by_last_block(cluster=1, before=BLOCK_SYNC, after=BLOCK_SYNC, last=3, seed=None):
    old, seen, total = Var("old"), Var("seen"), ir.Temp("total", F32)
    flag = in_shared("flag", 1, I32)
    add = ir.Assign(total, ir.Apply("add", (total, load(PARTIALS, INDEX * 64 + THREAD)), F32))
    finish = [ir.Let(total, number(0), mutable=True), loop(INDEX, 4, add), store(Y, THREAD, total)]
    count = [call(ptx.CountArrival(), ref(COUNTER), last, result=old), store(flag, 0, ir.FromIndex(old, I32))]
    return result(
        [
            store(PARTIALS, BLOCK * 64 + THREAD, load(X, BLOCK * 64 + THREAD)),
            before,
            only(THREAD, 0, count),
            after,
        ],
        # Without the second barrier, no flag can be passed on: go by the order in which blocks run.
        [ir.Let(seen, load(flag) if after else BLOCK), only(seen, 3, finish)],
        threads=64,
        blocks=4,
        cluster=cluster,
        shared=[flag],
        scratch=(ir.Scratch(PARTIALS, algebra.expr(256)), ir.Scratch(COUNTER, algebra.expr(1), zeroed=True)),
        seed=seed,
    )


@pytest.mark.parametrize("seed", [None, 0, 1, 2])
@pytest.mark.parametrize("cluster", [1, 2])
def test_a_counter_orders_blocks(cluster, seed):
    np.testing.assert_array_equal(
        sum_by_last_block(cluster, seed=seed)[:64], np.arange(256).reshape(4, 64).sum(0)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"before": None}, r"race on partials\[1\]: .* read after the write by lane 1 of warp 0 in block 0"),
        ({"after": None}, r"race on partials\[1\]"),
        ({"last": 4}, r"counter\[0\] is not zero again"),
    ],
)
def test_broken_counting(options, message):
    with pytest.raises(SimulationError, match=message):
        sum_by_last_block(**options)


def test_a_kernel_is_not_kept_alive():
    program = kernel(store(Y, THREAD, 1))
    run(program, {Y: zeros(32)})
    watcher = weakref.ref(program)
    del program
    gc.collect()
    assert watcher() is None
