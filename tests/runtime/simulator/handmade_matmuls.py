"""Two pipelined matmuls, C = A @ B.T in float16. `without` names a piece of synchronization to leave out."""

import numpy as np
from handmade import (
    BLOCK,
    F16,
    LANE,
    THREAD,
    WARP,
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
    when,
    zeros,
)

from tilefuse.codegen import kernel_ir as ir
from tilefuse.codegen import ptx
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import Var
from tilefuse.fusion.target.atoms import WGMMA, MmaAtom

A, B, C = (in_global(name, F16) for name in "abc")


def check(build, m, n, k, seed=None, **options):
    a, b, c = (
        small_integers((m, k), np.float16),
        small_integers((n, k), np.float16, 1),
        zeros((m, n), np.float16),
    )
    report = run(build(m, n, k, **options), {A: a, B: b, C: c}, seed=seed)
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b.astype(np.float32).T)
    return report


def hopper(m, n, k, cluster=1, without=""):
    """128x128x64 tiles: a producer lane, two consumer warpgroups, and B shared by the cluster."""

    def keep(name, statement):
        return None if name == without else statement

    stages, steps, columns, share = 2, -(-k // 64), -(-n // 128), 128 // cluster
    sa, sb = in_shared("sa", stages * 8192, F16), in_shared("sb", stages * 8192, F16)
    staged, full, empty = (
        in_shared("staged", 8192, F16),
        mbarriers("full", stages),
        mbarriers("empty", stages),
    )
    acc, packed = in_registers("acc", 64), in_registers("packed", 8, F16)
    maps = [tensor_map(A, (k, m), (64, 128), 128), tensor_map(B, (k, n), (64, share), 128)]
    maps.append(tensor_map(C, (n, m), (64, 16), 128))
    i, j, piece = Var("i"), Var("j"), Var("piece")
    rank, slot, lap = BLOCK % cluster, i % stages, i // stages % 2
    row, column = (BLOCK // cluster // columns * cluster + rank) * 128, BLOCK // cluster % columns * 128

    load_b = [
        ref(sb, slot * 8192 + rank * share * 64),
        maps[1],
        ref(full, slot),
        i * 64,
        column + rank * share,
    ]
    producer = [
        call(ptx.PrefetchTensorMap(), maps[0]),
        loop(
            i,
            steps,
            keep("empty wait", call(ptx.BarrierWait(), ref(empty, slot), 1 - lap)),
            call(ptx.BarrierExpect(), ref(full, slot), 16384 if without == "expected bytes" else 32768),
            call(ptx.TmaLoad(2), ref(sa, slot * 8192), maps[0], ref(full, slot), i * 64, row),
            call(ptx.TmaLoad(2, multicast=True), *load_b, 2**cluster - 1),
        ),
        keep(
            "drain", loop(i, steps + stages, call(ptx.BarrierWait(), ref(empty, slot), 1 - lap), start=steps)
        ),
    ]

    def release(step):
        arrive = call(ptx.BarrierArriveAt(), ref(empty, step % stages), LANE)
        return keep("release", when(algebra.less(LANE, cluster), arrive))

    fields = 1 << 62 | 64 << 32 | 1 << 16
    da = ir.Descriptor(ref(sa, slot * 8192 + (WARP // 4 - 1) * 4096), fields, j * 32)
    db = ir.Descriptor(ref(sb, slot * 8192), fields, j * 32)
    own = (WARP - 4) * 1024
    consumer = [
        ir.Allocate(acc),
        ir.Allocate(packed),
        loop(
            i,
            steps,
            keep("full wait", call(ptx.BarrierWait(), ref(full, slot), lap)),
            keep("wgmma fence", call(ptx.WgmmaFence())),
            loop(j, 4, call(ptx.Wgmma(MmaAtom(64, 128, 16, F16, F16, WGMMA)), ref(acc), da, db, i + j)),
            call(ptx.WgmmaCommit()),
            keep("wait before release", call(ptx.WgmmaWait(1))),
            when(algebra.less(0, i), release(i - 1)),
        ),
        keep("last wgmma wait", call(ptx.WgmmaWait(0))),
        call(ptx.Pin(acc.dtype, 64), ref(acc)),
        release(steps - 1),
        loop(
            piece,
            2,
            keep("store wait", only(LANE, 0, call(ptx.TmaStoreWait(0)))),
            keep("sync after store wait", call(ptx.WarpSync())),
            loop(
                j,
                4,
                call(ptx.Narrow(F16, 8), ref(packed), ref(acc, piece * 32 + j * 8)),
                call(
                    ptx.StoreMatrix(4),
                    ref(staged, own + LANE % 16 * 64 + algebra.xor(j * 2 + LANE // 16, LANE % 8) * 8),
                    ref(packed),
                ),
            ),
            keep("proxy fence", call(ptx.FenceProxyAsync())),
            keep("sync before store", call(ptx.WarpSync())),
            only(
                LANE,
                0,
                call(ptx.TmaStore(2), maps[2], ref(staged, own), column + piece * 64, row + (WARP - 4) * 16),
                call(ptx.TmaStoreCommit()),
            ),
        ),
        keep("last store wait", only(LANE, 0, call(ptx.TmaStoreWait(0)))),
    ]
    return kernel(
        only(
            THREAD,
            0,
            loop(i, stages, call(ptx.BarrierInit(), ref(full, i), 1)),
            loop(i, stages, call(ptx.BarrierInit(), ref(empty, i), 8 * cluster)),
            keep("init fence", call(ptx.FenceBarrierInit())),
        ),
        keep("first sync", call(ptx.ClusterSync())),
        keep("prior grid", call(ptx.WaitForPriorGrid())),
        when(
            algebra.less(WARP, 4),
            keep("register release", call(ptx.SetRegisters("dec", 40))),
            only(THREAD, 0, producer),
            otherwise=[call(ptx.SetRegisters("inc", 232)), consumer],
        ),
        threads=384,
        blocks=-(-m // (128 * cluster)) * cluster * columns,
        cluster=cluster,
        shared=[sa, sb, staged, full, empty],
        parameters=maps,
        dependent_launch=True,
    )


def ampere(m, n, k, without=""):
    """128x128x64 tiles in three stages, and four warps of 64x64, fully unrolled."""

    def keep(name, statement):
        return None if name == without else statement

    stages, steps, i, j = 3, k // 64, Var("i"), Var("j")
    sa, sb = in_shared("sa", stages * 8192, F16), in_shared("sb", stages * 8192, F16)
    acc, ra, rb = in_registers("acc", 128), in_registers("ra", 32, F16), in_registers("rb", 32, F16)
    row, column = BLOCK // (n // 128) * 128, BLOCK % (n // 128) * 128

    def at(buffer, step, line, chunk):
        chunk = chunk if without == "swizzle" else algebra.xor(chunk, line % 8)
        return ref(buffer, step % stages * 8192 + line * 64 + chunk * 8)

    def fetch(step):
        copies = [
            call(
                ptx.CpAsync(16),
                at(to, step, line, THREAD % 8),
                ref(source, (first + line) * k + step * 64 + THREAD % 8 * 8),
                algebra.less(step, steps),
            )
            for to, source, first in ((sa, A, row), (sb, B, column))
            for line in (THREAD // 8 + 16 * part for part in range(8))
        ]
        return [copies, call(ptx.CpAsyncCommit())]

    def multiply(kk):
        mma, ldmatrix = ptx.MmaSync(MmaAtom(16, 8, 16, F16, F16)), ptx.LoadMatrix(4)
        a_line, b_line = WARP // 2 * 64 + LANE % 16, WARP % 2 * 64 + LANE // 16 * 8 + LANE % 8
        return [
            [
                call(ldmatrix, ref(ra, 8 * x), at(sa, i, a_line + 16 * x, 2 * kk + LANE // 16))
                for x in range(4)
            ],
            [
                call(ldmatrix, ref(rb, 8 * y), at(sb, i, b_line + 16 * y, 2 * kk + LANE // 8 % 2))
                for y in range(4)
            ],
            [
                call(mma, ref(acc, 32 * x + 4 * y), ref(ra, 8 * x), ref(rb, 4 * y))
                for x in range(4)
                for y in range(8)
            ],
        ]

    out_row = row + WARP // 2 * 64 + j // 32 * 16 + j // 2 % 2 * 8 + LANE // 4
    out_column = column + WARP % 2 * 64 + j // 4 % 8 * 8 + LANE % 4 * 2 + j % 2
    return kernel(
        [ir.Allocate(buffer) for buffer in (acc, ra, rb)],
        keep("zeroing", loop(j, 128, store(acc, j, 0))),
        [fetch(step) for step in range(stages - 1)],
        loop(
            i,
            steps,
            call(ptx.CpAsyncWait(stages - 1 if without == "enough waiting" else stages - 2)),
            keep("barrier", call(ptx.BlockSync())),
            fetch(i + stages - 1),
            [multiply(kk) for kk in range(4)],
        ),
        loop(j, 128, store(C, out_row * n + out_column, ir.Apply("cast", (load(acc, j),), F16))),
        threads=128,
        blocks=m // 128 * (n // 128),
        shared=[sa, sb],
        arch="sm_80",
    )
