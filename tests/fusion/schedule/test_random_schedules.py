"""No schedule changes a result. One that lowering cannot keep its word on is a ScheduleError.

TILEFUSE_TEST_EXAMPLES sets how many schedules each test draws.
"""

import contextlib
import os

import numpy as np
from hypothesis import event, given, note, settings
from hypothesis import strategies as st
from kernels import assert_exact, integers, wide
from test_hand_schedules import in_shared, one_warpgroup

import tilefuse
from tilefuse import ScheduleError, ops
from tilefuse.fusion.index import algebra
from tilefuse.schedule import Copy, MemoryType, Role, circular_buffer, resident_clusters
from tilefuse.schedule import ParallelType as P

EXAMPLES = int(os.environ.get("TILEFUSE_TEST_EXAMPLES", "60"))


def pointwise(x, y, bias):
    return ops.relu(x - y.T) * bias + x


def two_outputs(x, y, bias):
    total = x + y.T
    return total * bias, total - 1


def reduced(x, y, bias):
    return ops.sum(x * bias + y.T, dim=1)


def centered(x, y, bias):
    return x - ops.amax(x + bias, dim=1, keepdim=True) + y.T


def product(x, y, bias):
    return (x + bias) @ y


def shifted(x, y, bias):
    return ops.pad(x, (1, 0))[:, :-1] * bias + ops.flip(y, [0]).T


def run(function, schedule, device, rows, columns, dtype=np.float32):
    shapes = [(rows, columns), (columns, rows), (columns,)]
    inputs = [integers(shape, dtype, seed, limit=5) for seed, shape in enumerate(shapes)]

    def noted(fusion):
        schedule(fusion)
        note(str(fusion))

    program = tilefuse.jit(function).compile(*inputs, schedule=noted, device=device, arch="sm_90a")
    got, expected = program(*inputs), program.reference(*inputs)
    for pair in zip(got, expected, strict=True) if function is two_outputs else [(got, expected)]:
        assert_exact(*pair)


def size(axes):
    return algebra.constant(algebra.multiply(*(axis.extent for axis in axes)))


def shuffle_loops(rng, tv, axes, steps):
    """Random splits, merges and a reorder of these adjacent loops. Returns the loops in their place."""
    axes = list(axes)
    for _ in range(rng.randint(0, steps)):
        axis = axes.pop(rng.randrange(len(axes)))
        if axes and rng.random() < 0.4:
            axes.append(tv.merge(axis, axes.pop(rng.randrange(len(axes))), group=rng.randint(1, 3)))
        else:
            axes += tv.split(axis, rng.randint(1, 5), inner=rng.random() < 0.7)
    rng.shuffle(axes)
    tv.reorder(axes)
    return axes


def spread(rng, tv, axes):
    """Give one of these loops to threads, perhaps, and unroll some others."""
    tv.parallelize({axis: P.Unroll for axis in axes if rng.random() < 0.3})
    short = [axis for axis in axes if size([axis]) <= 256]
    if short and rng.random() < 0.8:
        tv.parallelize({rng.choice(short): P.Thread})


def legal_schedule(rng, vector, fusion):
    """Loops over tiles, loops within a tile and a vector, with any tensors cached at a loop over tiles."""
    (out,) = fusion.outputs
    rows, columns = out.loop
    row_tile, rows = out.split(rows, rng.choice([1, 2, 3, 4, 8]))
    column_tile, columns = out.split(columns, vector * rng.choice([1, 2, 3, 8]))
    columns, lanes = out.split(columns, vector)
    out.reorder([row_tile, column_tile, rows, columns, lanes])
    outer = shuffle_loops(rng, out, [row_tile, column_tile], 3)
    inner = shuffle_loops(rng, out, [rows, columns], 3)
    spread(rng, out, inner)
    out.parallelize({lanes: rng.choice([P.Vectorize, P.Unroll, P.Serial])})
    if rng.random() < 0.7:
        out.parallelize({rng.choice(outer): P.Block})

    def cache(tv, is_shared, how=Copy.Plain):
        copy = tv.cache_after(how)
        if is_shared:
            copy.set_memory_type(MemoryType.Shared)
        box = list(copy.inline_at(out, outer[-1]))
        if is_shared and box:
            if how is Copy.Async and box[-1].extent % vector == 0:
                box[-1], copied = copy.split(box[-1], vector)
                copy.parallelize({copied: P.Vectorize})
            elif rng.random() < 0.3:
                copy.set_allocation_domain(rng.sample(box, len(box)))
            spread(rng, copy, shuffle_loops(rng, copy, box, 2))
        if is_shared and rng.random() < 0.4:
            copy.swizzle(rng.choice([32, 64, 128]))
        return copy

    # Other threads may compute a shared tensor, so they cannot read its operands from registers.
    all_shared = False
    if rng.random() < 0.4:
        all_shared = rng.random() < 0.5
        cache(rng.choice([tv for tv in fusion.tensors if tv.operands and tv is not out]), all_shared)
    for tv in rng.sample(fusion.inputs, rng.randint(0, 3)):
        is_async = tv is fusion.inputs[0] and rng.random() < 0.5
        copy = cache(tv, all_shared or is_async or rng.random() < 0.5, Copy.Async if is_async else Copy.Plain)
        if rng.random() < 0.5:
            circular_buffer([copy], rng.randint(1, 4))


def check_legal(rng, device):
    vector = rng.choice([1, 2, 4])
    rows, columns = rng.randint(2, 13), vector * rng.randint(2, 9)
    run(pointwise, lambda fusion: legal_schedule(rng, vector, fusion), device, rows, columns)


@settings(max_examples=EXAMPLES)
@given(rng=st.randoms(use_true_random=True))
def test_legal_schedules_give_the_result(rng, device):
    check_legal(rng, device)


FUNCTIONS = [pointwise, two_outputs, reduced, centered, product, shifted]
KINDS = [P.Serial, P.Unroll, P.Block, P.Thread, P.Thread, P.Warp, P.Threads(4), P.Vectorize, P.Bulk]
RARE_KINDS = [P.ClusterRank, P.Turns(2), P.WarpGroup, P.Matrix, P.Mma]


def any_step(rng, fusion):
    """One primitive, with arguments of the right types and no further thought."""
    tensors = [tv for tv in fusion.tensors if tv.operands]
    placed = [tv for tv in tensors if tv.host is not None or tv in fusion.outputs]
    tv, other = rng.choice(placed if rng.random() < 0.97 else tensors), rng.choice(placed)
    axis, second = (rng.choice(tv.own_loops or [None]) for _ in range(2))

    def inline(producer):
        producer.inline_at(tv, rng.choice([*tv.loop, *tv.loop, None]))

    def cache():
        how = rng.choice([Copy.Plain] * 8 + list(Copy))
        copy = tv.cache_before(how) if rng.random() < 0.2 else rng.choice(fusion.tensors).cache_after(how)
        if rng.random() < 0.5:
            copy.set_memory_type(MemoryType.Shared)
        inline(copy)

    def cache_by_tma():
        is_store = tv in fusion.outputs and rng.random() < 0.5
        copy = tv.cache_before(Copy.Tma) if is_store else rng.choice(fusion.inputs).cache_after(Copy.Tma)
        copy.set_memory_type(MemoryType.Shared)
        inline(copy)
        moved = tv if is_store else copy
        moved.parallelize(dict.fromkeys(moved.own_loops[-rng.randint(1, 2) :], P.Bulk))

    def ring():
        producer = Role(rng.choice([1, 4])) if rng.random() < 0.3 else None
        members = [tv, other][: rng.choice([1, 1, 2])]
        circular_buffer(members, rng.randint(1, 3), producer=producer, in_flight=rng.choice([0, 0, 1]))

    def like():
        follower = rng.choice(tensors)
        follower.transform_like(tv)
        inline(follower)

    steps = {
        lambda: tv.split(axis, rng.choice([1, 2, 3, 4, 8]), inner=rng.random() < 0.8): 5,
        lambda: tv.split(axis, resident_clusters()): 0.2,
        lambda: tv.merge(axis, second, group=rng.randint(1, 2)): 2,
        lambda: tv.align(axis, second, rng.choice([2, 3, 4])): 2,
        lambda: tv.reorder(rng.sample(tv.own_loops, len(tv.own_loops))): 2,
        lambda: tv.parallelize({axis: rng.choice(KINDS)}): 5,
        lambda: tv.parallelize({axis: rng.choice(RARE_KINDS)}): 0.7,
        lambda: tv.set_memory_type(rng.choice(list(MemoryType))): 0.5,
        lambda: tv.set_allocation_domain(rng.sample(tv.own_loops, len(tv.own_loops))): 1,
        lambda: tv.swizzle(rng.choice([32, 64, 128])): 0.5,
        lambda: inline(tv.rfactor([axis])): 1,
        lambda: inline(rng.choice(tensors)): 2,
        cache: 4,
        cache_by_tma: 1,
        ring: 2,
        like: 1,
    }
    rng.choices(list(steps), list(steps.values()))[0]()


def any_schedule(rng, fusion):
    out = fusion.outputs[0]
    tiles = [out.split(axis, rng.choice([2, 3, 4, 8]))[0] for axis in out.loop]
    out.reorder([*tiles, *(axis for axis in out.loop if axis not in tiles)])
    for tv in fusion.tensors:
        if tv.reduction_axes:
            tv.inline_at(out, rng.choice(out.loop))
    for _ in range(rng.randint(1, 14)):
        with contextlib.suppress(ScheduleError):  # a refused step must leave a schedule that still holds
            any_step(rng, fusion)


def check_any(rng, device):
    """Returns whether the schedule was accepted."""
    function, dtype = rng.choice(FUNCTIONS), rng.choice([np.float32, np.float16])
    rows, columns = rng.choice([2, 5, 8, 11]), rng.choice([3, 4, 8, 10, 16])
    try:
        run(function, lambda fusion: any_schedule(rng, fusion), device, rows, columns, dtype)
    except ScheduleError:
        return False
    return True


@settings(max_examples=3 * EXAMPLES)
@given(rng=st.randoms(use_true_random=True))
def test_any_schedule_is_right_or_refused(rng):
    event("accepted" if check_any(rng, "sim") else "refused")


def disturbed_matmul(rng, fusion):
    """A working wgmma schedule, with a few arbitrary steps on top."""
    acc, k_tile, _, _ = one_warpgroup(fusion)
    ring = [in_shared(tv, rng.choice([Copy.Plain, Copy.Async, Copy.Tma]), acc, k_tile) for tv in acc.operands]
    for members in rng.choice([[], [ring], [ring[:1]], [ring[:1], ring[1:]]]):
        stages, producer = rng.randint(1, 4), rng.choice([None, Role(warps=4)])
        circular_buffer(members, stages, producer=producer, in_flight=rng.randrange(stages))
    for _ in range(rng.randint(0, 3)):
        with contextlib.suppress(ScheduleError):
            any_step(rng, fusion)


def check_matmul(rng, device):
    def schedule(fusion):
        disturbed_matmul(rng, fusion)
        note(str(fusion))

    depth = rng.choice([8, 72, 200])
    a, b = integers((72, depth)), integers((40, depth), seed=1)
    try:
        program = tilefuse.jit(lambda a, b: a @ b.T).compile(
            a, b, schedule=schedule, device=device, arch="sm_90a"
        )
    except ScheduleError:
        return False
    assert_exact(program(a, b), wide(a) @ wide(b).T)
    return True


@settings(max_examples=EXAMPLES)
@given(rng=st.randoms(use_true_random=True))
def test_disturbed_matmul_is_right_or_refused(rng):
    event("accepted" if check_matmul(rng, "sim") else "refused")
