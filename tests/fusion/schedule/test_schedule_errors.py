"""Each mistake in a hand schedule is a ScheduleError that names its cause."""

from types import SimpleNamespace

import pytest

import tilefuse
from tilefuse import DataType, ScheduleError, TensorSpec, ops
from tilefuse.schedule import Copy, MemoryType, Role, circular_buffer, fragment, resident_clusters
from tilefuse.schedule import ParallelType as P


def refused(message, function, inputs, prepare, mistake, arch="sm_90a"):
    def schedule(fusion):
        mistake(prepare(fusion))

    with pytest.raises(ScheduleError, match=message) as caught:
        tilefuse.jit(function).compile(*inputs, schedule=schedule, device="sim", arch=arch)
    assert str(caught.value).startswith(f"{__name__.rpartition('.')[2]}.py:")


def steps(*_):
    """Lets a lambda make several calls."""


def tiled(fusion):
    """The first output as [tile, m, n], with tiles of 32x64."""
    out = fusion.outputs[0]
    (m_tile, m), (n_tile, n) = out.split(out.loop[0], 32), out.split(out.loop[-1], 64)
    out.reorder([m_tile, n_tile, m, n])
    tile = out.merge(m_tile, n_tile, name="tile")
    return SimpleNamespace(
        fusion=fusion, x=fusion.inputs[0], y=fusion.inputs[1], out=out, tile=tile, m=m, n=n
    )


def cached(s, how=Copy.Plain, memory=MemoryType.Shared, source=None, inner=None):
    tv = (s.x if source is None else source).cache_after(how)
    tv.set_memory_type(memory)
    box = tv.inline_at(s.out, s.tile)
    tv.parallelize(dict.fromkeys(box, inner) if inner else {})
    return tv


def local(s, how=Copy.Plain, **options):
    return cached(s, how, MemoryType.Local, **options)


def by_tma(s, **options):
    return cached(s, Copy.Tma, inner=P.Bulk, **options)


def stored_by_tma(s):
    staged = s.out.cache_before(Copy.Tma)
    staged.set_memory_type(MemoryType.Shared)
    staged.inline_at(s.out, s.tile)
    s.out.parallelize({s.m: P.Bulk, s.n: P.Bulk})
    return staged


def run_as(tv, axis, factor, kind):
    tv.parallelize({tv.split(axis, factor)[1]: kind})


def tma_rows_in_threes(s):
    tv = cached(s, Copy.Tma)
    tv.split(s.m, 3)
    tv.parallelize({s.n: P.Bulk})


def outside_the_producers_loops(s, memory):
    loaded = s.x.cache_after()
    loaded.set_memory_type(memory)
    filled = cached(s, source=loaded)
    loaded.inline_at(filled, s.tile)
    circular_buffer([filled], 1, producer=Role())


def tma_for_each_thread(s):
    s.out.parallelize({s.m: P.Thread})
    s.tile = s.m
    by_tma(s)


def tma_rows_of(s, columns):
    tv = by_tma(s)
    outer, inner = tv.split(s.n, columns)
    tv.set_allocation_domain([outer, s.m, inner])
    tv.reorder([outer, s.m, inner])
    tv.parallelize({inner: P.Bulk})


def multicast(s, how, inner):
    share, s.m = s.out.split(s.m, 2, inner=False)
    s.out.parallelize({share: P.ClusterRank})
    s.tile = share
    tv = cached(s, how)
    half, rows = tv.split(s.m, 2, inner=False)
    tv.parallelize({half: P.Multicast(share), rows: inner, s.n: inner})


def one_fills_the_other(s):
    first = cached(s)
    circular_buffer([first, cached(s, source=first)], 1)


def matrices(s, how, memory, layout=None):
    tv = cached(s, how, memory, source=cached(s) if layout else None)
    tv.parallelize({tv.split(s.n, layout or 2)[1]: P.Matrix})


def reads_other_threads(s):
    local(s).parallelize({s.m: P.Thread})


POINTWISE = [
    ("an input has no loops", lambda s: s.x.split(s.x.loop[0], 2)),
    ("not a number", lambda s: s.out.split(0, 2)),
    (r"the loops of out are \[tile", lambda s: s.out.split(s.out.logical[0], 2)),
    ("that loop belongs to out", lambda s: cached(s).split(s.tile, 2)),
    ("a tensor is inlined there. Inline it afterwards", lambda s: steps(cached(s), s.out.split(s.tile, 2))),
    ("by 0: the factor must be an integer", lambda s: s.out.split(s.m, 0)),
    ("by 2.5: the factor must be an integer", lambda s: s.out.split(s.m, 2.5)),
    ("it takes two axes", lambda s: s.out.merge(s.m, s.m)),
    ("a group of 1 or more", lambda s: s.out.merge(s.m, s.n, group=0)),
    ("listed twice", lambda s: s.out.reorder([s.m, s.m])),
    ("parallelize takes a dict", lambda s: s.out.parallelize([s.m, P.Thread])),
    ("'Thread' is not a ParallelType", lambda s: s.out.parallelize({s.m: "Thread"})),
    (r"as Threads\(stride=0\)", lambda s: s.out.parallelize({s.m: P.Threads(0)})),
    (r"the layout covers \[16, 64\]", lambda s: s.out.distribute([s.m, s.n], fragment(16, 64))),
    ("in 0 parts", lambda s: s.out.share(s.tile, 4, 0)),
    ("Pair axes of one extent", lambda s: cached(s).transform_like(s.out, {s.m: s.n})),
    (r"For an output, use cache_before\(\)", lambda s: s.out.cache_after()),
    ("Name some of", lambda s: s.x.cache_after(consumers=[s.out])),
    ("'tma' is not a Copy. Use one of Copy.Plain", lambda s: s.x.cache_after("tma")),
    ("Cannot cache before x", lambda s: s.x.cache_before()),
    ("'shared' is not a MemoryType", lambda s: s.x.cache_after().set_memory_type("shared")),
    ("Cannot move x from global to shared", lambda s: s.x.set_memory_type(MemoryType.Shared)),
    ("must be in shared memory, and inlined", lambda s: local(s).set_allocation_domain([s.n, s.m])),
    ("does not cover the box", lambda s: cached(s).set_allocation_domain([s.m])),
    ("Cannot swizzle x_cache by 16", lambda s: cached(s).swizzle(16)),
    ("Cannot inline the input x", lambda s: s.x.inline_at(s.out, s.tile)),
    ("Cannot inline at 1: the loops of out", lambda s: s.x.cache_after().inline_at(s.out, 1)),
    ("which runs in the loops of out", lambda s: s.out.inline_at(cached(s), s.tile)),
    (r"Call transform_like\(out\) first", lambda s: cached(s).inline_at(s.out, None)),
    ("not known until run time. Split that axis", lambda s: s.x.cache_after().inline_at(s.out, None)),
    ("which does not read it", lambda s: s.y.cache_after().inline_at(cached(s), s.tile)),
    ("tensors that are inlined", lambda s: circular_buffer([s.x.cache_after()], 2)),
    ("in one kind of memory", lambda s: circular_buffer([cached(s), local(s, source=s.y)], 2)),
    ("stages=0 must be an integer from 1", lambda s: circular_buffer([cached(s)], 0)),
    ("Use stages=3", lambda s: circular_buffer([cached(s)], 2, in_flight=2)),
    ("producer=4 must be a Role", lambda s: circular_buffer([cached(s)], 2, producer=4)),
    # Lowering finds the rest.
    (r"no place. Call inline_at\(\)", lambda s: s.x.cache_after(Copy.Tma)),
    ("needs its innermost loops parallelized as Bulk", lambda s: cached(s, Copy.Tma)),
    ("Bulk loops belong to a copy by TMA", lambda s: s.out.parallelize({s.n: P.Bulk})),
    ("mix Bulk and Vectorize", lambda s: s.out.parallelize({s.m: P.Bulk, s.n: P.Vectorize})),
    ("Mma takes the m, n and k axes", lambda s: s.out.parallelize({s.n: P.Mma})),
    ("Vectorize loops must be its innermost", lambda s: s.out.parallelize({s.m: P.Vectorize})),
    ("runs as Thread, which needs a constant extent", lambda s: s.out.parallelize({s.tile: P.Thread})),
    ("runs as Unroll, which needs a constant extent", lambda s: s.out.parallelize({s.tile: P.Unroll})),
    (r"run one as Threads\(32\)", lambda s: s.out.parallelize({s.m: P.Thread, s.n: P.Thread})),
    ("all run as Block. Merge them", lambda s: s.out.parallelize({s.tile: P.Block, s.m: P.Block})),
    ("needs 2048 threads; a block has 1024", lambda s: s.out.parallelize({s.m: P.Thread, s.n: P.Warp})),
    ("A cluster of 32 blocks is too large", lambda s: s.out.parallelize({s.m: P.ClusterRank})),
    ("one number of Turns", lambda s: s.out.parallelize({s.tile: P.Turns(2), s.m: P.Turns(3)})),
    ("spans several blocks", lambda s: cached(s).parallelize({s.m: P.Block})),
    ("spans several teams", lambda s: cached(s).parallelize({s.m: P.Turns(2)})),
    ("size of its box .* is not known", lambda s: local(s).split(s.m, resident_clusters())),
    ("from another thread's registers", reads_other_threads),
    ("needs 240.0 KiB of shared memory", lambda s: circular_buffer([cached(s)], 60)),
    (
        "must be contiguous and aligned",
        lambda s: steps(s.out.reorder([s.n, s.m]), run_as(s.out, s.m, 4, P.Vectorize)),
    ),
    ("cp.async copies vectors of 4, 8 or 16 bytes", lambda s: cached(s, Copy.Async)),
    ("can only fill shared memory", lambda s: circular_buffer([local(s)], 2, producer=Role())),
    (
        r"Use Role\(warps=2\)",
        lambda s: steps(
            tv := cached(s), tv.parallelize({s.n: P.Thread}), circular_buffer([tv], 2, producer=Role(1))
        ),
    ),
    (r"Role\(registers=20\) needs", lambda s: circular_buffer([by_tma(s)], 2, producer=Role(4, 20))),
    ("a producer Role fills it", lambda s: outside_the_producers_loops(s, MemoryType.Local)),
    ("a producer Role fills it", lambda s: outside_the_producers_loops(s, MemoryType.Shared)),
    ("cannot depend on each other", one_fills_the_other),
    ("filled ahead of its loop", lambda s: circular_buffer([cached(s, source=cached(s))], 2)),
    ("needs an outer ClusterRank loop", lambda s: by_tma(s).parallelize({s.m: P.Multicast(s.tile)})),
    ("only a TMA load can be multicast", lambda s: multicast(s, Copy.Plain, P.Serial)),
    ("each block there needs another box", lambda s: multicast(s, Copy.Tma, P.Bulk)),
    ("TMA cannot load it: it is not an input", lambda s: by_tma(s, source=s.out.operands[0])),
    ("TMA cannot load it: its box must lie", lambda s: by_tma(s).set_allocation_domain([s.n, s.m])),
    (r"11 parts of 3 overhang \w+\{32\}", tma_rows_in_threes),
    ("would load its own box, but 32 threads share one barrier", tma_for_each_thread),
    ("rows of 128 bytes. Make them 64", lambda s: by_tma(s).swizzle(64)),
    ("rows of 8 bytes. Make them a multiple of 16", lambda s: tma_rows_of(s, 4)),
    (
        "start at a multiple of 128 bytes",
        lambda s: steps(tv := cached(s, Copy.Tma), run_as(tv, s.n, 8, P.Bulk)),
    ),
    ("TMA cannot store it: its box must lie", lambda s: stored_by_tma(s).set_allocation_domain([s.n, s.m])),
    ("Put a plain copy between them", lambda s: circular_buffer([stored_by_tma(s)], 2, producer=Role())),
    (
        "or from shared memory to an output",
        lambda s: steps(s.out.cache_before(Copy.Tma), s.out.parallelize({s.n: P.Bulk})),
    ),
    ("must cover 4, 8 or 16 bytes, not 32", lambda s: matrices(s, Copy.LdMatrix, MemoryType.Local, 16)),
    ("ldmatrix copies from shared memory", lambda s: matrices(s, Copy.LdMatrix, MemoryType.Local)),
    ("stmatrix copies from registers", lambda s: matrices(s, Copy.StMatrix, MemoryType.Local)),
    ("do not hold 8x8 matrices", lambda s: matrices(s, Copy.StMatrix, MemoryType.Shared)),
]
MATRIX = TensorSpec((256, 256), DataType.Half)


def cases(table):
    return pytest.mark.parametrize(("message", "mistake"), table, ids=[message for message, _ in table])


@cases(POINTWISE)
def test_mistake_in_a_pointwise_schedule(message, mistake):
    refused(message, lambda x, y: x + y, [MATRIX] * 2, tiled, mistake)


@cases(
    [
        ("sm_80 has no tma", by_tma),
        ("sm_80 has no producer Role", lambda s: circular_buffer([cached(s)], 2, producer=Role())),
        ("sm_80 allows 1", lambda s: run_as(s.out, s.m, 2, P.ClusterRank)),
    ]
)
def test_hopper_feature_on_ampere(message, mistake):
    refused(message, lambda x, y: x + y, [MATRIX] * 2, tiled, mistake, arch="sm_80")


@pytest.mark.parametrize(
    ("message", "function", "mistake"),
    [
        ("reads it at two different positions", lambda x, y: x + x.T + y, cached),
        ("positions that data decides", lambda x, y: x[ops.cast(y[0], DataType.Int)], cached),
        ("from outside the loops .* that hold it", lambda x, y: (x + y, x - y), cached),
        (
            "rows are aligned to 2 bytes",
            lambda x, y: x[:, 1:] + y[:, 1:],
            lambda s: by_tma(s, source=s.x.consumers[0]),
        ),
    ],
)
def test_schedule_that_does_not_suit_the_fusion(message, function, mistake):
    refused(message, function, [MATRIX] * 2, tiled, mistake)


def product(fusion):
    """A 64x64 tile, whose accumulator is inlined and has the loops [k_tile, m, n, k]."""
    (out,), (acc,) = fusion.outputs, fusion.mmas
    (m_tile, m), (n_tile, n) = (out.split(axis, 64) for axis in out.loop)
    out.reorder([m_tile, n_tile, m, n])
    acc.inline_at(out, n_tile)
    out.distribute([m, n], fragment(64, 64, warps=4))
    k_tile, k = acc.split(acc.reduction_axes[0], 64)
    acc.reorder([k_tile, m, n, k])
    return SimpleNamespace(out=out, acc=acc, tile=n_tile, k_tile=k_tile, m=m, n=n, k=k)


def on_tensor_cores(s, depth=16):
    k_step, s.k = s.acc.split(s.k, depth)
    s.acc.reorder([k_step, s.m, s.n, s.k])
    s.acc.parallelize({k_step: P.Unroll, s.m: P.Mma, s.n: P.Mma, s.k: P.Mma})


def operands(s, swizzle=128, memory=MemoryType.Shared):
    on_tensor_cores(s)
    caches = [operand.cache_after() for operand in s.acc.operands]
    for tv in caches:
        tv.set_memory_type(memory)
        tv.inline_at(s.acc, s.k_tile)
        if swizzle:
            tv.swizzle(swizzle)
    return caches


def ragged_k(s):
    outer, s.k = s.acc.split(s.k, 48)
    s.acc.reorder([outer, s.m, s.n, s.k])
    operands(s)


@cases(
    [
        ("only one is a reduction axis", lambda s: s.acc.merge(s.n, s.k)),
        ("rfactor takes some of the reduction loops", lambda s: s.acc.rfactor([s.k_tile, s.k])),
        (
            "take_share needs the one reduction axis",
            lambda s: s.acc.take_share(s.m, s.out.share(s.out.loop[-1], 4, 2)),
        ),
        ("before take_share", lambda s: s.acc.take_share(s.k, s.out.share(s.out.loop[-1], 64, 2))),
        ("is a reduction. Put its cache_after", lambda s: circular_buffer([s.acc], 2)),
        ("a reduction accumulates in registers", lambda s: s.acc.set_memory_type(MemoryType.Shared)),
        (r"no MMA of shape \[64, 64, 32\] for f16 x f16. It has m16n8k16", lambda s: on_tensor_cores(s, 32)),
        ("from shared memory or registers. Cache and inline it", on_tensor_cores),
        ("from swizzled shared memory", lambda s: operands(s, swizzle=0)),
        ("With a 64-byte swizzle its allocation must end in", lambda s: operands(s, swizzle=64)),
        (r"distribute\(\)d with the instruction's layout", lambda s: operands(s, 0, MemoryType.Local)),
        ("48 does not divide .* count twice", ragged_k),
        ("a multiple of 4 warps", lambda s: circular_buffer(operands(s), 2, producer=Role(warps=1))),
    ]
)
def test_mistake_in_a_matmul_schedule(message, mistake):
    refused(message, lambda x, y: x @ y.T, [MATRIX] * 2, product, mistake)


def row_sums(fusion):
    (out,), (total,) = fusion.outputs, [tv for tv in fusion.tensors if tv.reduction_axes]
    return SimpleNamespace(out=out, total=total, row=out.loop[0], column=total.reduction_axes[0])


def visited_twice(s):
    s.total.inline_at(s.out, s.out.share(s.row, 4, 2).visit)


@cases(
    [
        ("needs loops of its own", lambda s: None),
        (r"Give it its part of each with take_share\(\)", visited_twice),
        (
            "over 24 threads at stride 1 must divide or fill",
            lambda s: steps(s.total.inline_at(s.out, s.row), run_as(s.total, s.column, 24, P.Thread)),
        ),
    ]
)
def test_mistake_in_a_reduction_schedule(message, mistake):
    refused(message, lambda x: ops.sum(x, dim=1), [MATRIX], row_sums, mistake)


def output_tiles(rows, columns):
    def prepare(fusion):
        out = fusion.outputs[0]
        (m_tile, m), (n_tile, n) = out.split(out.loop[0], rows), out.split(out.loop[-1], columns)
        out.reorder([m_tile, n_tile, m, n])
        return SimpleNamespace(fusion=fusion, x=fusion.inputs[0], out=out, tile=n_tile, m=m, n=n)

    return prepare


def many_barriers(s):
    """Two sizes of group: 16 of two warps, and 8 of four."""
    pairs, rows = s.out.split(s.m, 2)
    s.out.parallelize({pairs: P.Threads(128), rows: P.Threads(64)})
    for axis in (pairs, rows):
        s.tile = axis
        cached(s, source=s.fusion.inputs[axis is rows])


@pytest.mark.parametrize(
    ("message", "tile", "mistake"),
    [
        ("over TMA's 256. Split it", (512, 8), by_tma),
        ("overhangs somewhere other than", (8, 12), lambda s: tma_rows_of(s, 8)),
        ("more than 16 barriers", (16, 8), many_barriers),
    ],
)
def test_hardware_limit(message, tile, mistake):
    refused(message, lambda x, y: x + y, [MATRIX] * 2, output_tiles(*tile), mistake)


def stored_transposed(s):
    """The second output shares the first one's loops, but wants the mirrored tile of x."""
    first, second = s.fusion.outputs
    cache = s.x.cache_after()
    cache.set_memory_type(MemoryType.Shared)
    second.transform_like(first, dict(zip(second.loop, first.logical, strict=True)))
    second.inline_at(first, s.tile)
    cache.inline_at(first, s.tile)


def test_reader_outside_the_box():
    def function(x, y):
        return x + y + y.T, x.T + 1

    refused("but one iteration holds only", function, [MATRIX] * 2, tiled, stored_transposed)
