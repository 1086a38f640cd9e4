"""The primitives that add tensors to a hand schedule: `cache_with_halo` and `recompute`."""

import pytest
from scheduling import check, integers

import tilefuse
from tilefuse import ScheduleError, ops
from tilefuse.runtime.on_simulator import observe
from tilefuse.schedule import MemoryType, cache_with_halo, recompute
from tilefuse.schedule import ParallelType as P


def parts(fusion):
    (out,), (total,) = fusion.outputs, [tv for tv in fusion.tensors if tv.reduction_axes]
    return out, total


def tiled(memory, height=3, width=4):
    """A block takes a tile of positions. In shared memory, each of its threads takes one of them."""

    def schedule(fusion):
        out, total = parts(fusion)
        n, c, h, w = out.loop
        (h_tile, h), (w_tile, w) = out.split(h, height), out.split(w, width)
        out.reorder([h_tile, w_tile, h, w])
        block = out.merge(out.merge(n, c), out.merge(h_tile, w_tile))
        inside = (P.Threads(width), P.Thread) if memory is MemoryType.Shared else (P.Unroll, P.Unroll)
        out.parallelize({block: P.Block, h: inside[0], w: inside[1]})
        total.transform_like(out)
        total.parallelize(dict.fromkeys(total.reduced_loops, P.Unroll))
        for patch in cache_with_halo(total, [h_tile, w_tile]):
            patch.set_memory_type(memory)
            patch.inline_at(total, block)
            patch.parallelize(dict.fromkeys(patch.own_loops, P.Unroll))
        total.inline_at(out, w)

    return schedule


STENCILS = {
    "padded pool": lambda x, y, w: ops.max_pool(x - 5, 3, stride=1, padding=1),
    "strided pool of two inputs": lambda x, y, w: ops.max_pool(x * y + 1, 3, stride=2, padding=1),
    "dilated convolution": lambda x, y, w: ops.conv(x, w, padding=2, dilation=2, groups=2),
}


@pytest.mark.parametrize("memory", [MemoryType.Local, MemoryType.Shared])
@pytest.mark.parametrize("name", STENCILS)
def test_a_halo_leaves_the_result_as_it_is(name, memory, device):
    inputs = integers(2, 2, 7, 9), integers(2, 2, 7, 9, seed=1), integers(2, 1, 3, 3)
    check(STENCILS[name], *inputs, device=device, kernels=1, schedule=tiled(memory))


def pool(x):
    return ops.max_pool(x, 3, stride=1)


def test_a_tile_loads_each_element_of_its_patch_once():
    x = integers(2, 2, 8, 10)  # each image has 2 x 2 tiles, which read 5 x 6 elements each
    with observe() as reports:
        tilefuse.jit(pool, schedule=tiled(MemoryType.Shared), device="sim")(x)
    assert reports[0].global_bytes_read.total() == 4 * 4 * 30 * x.itemsize


def test_a_hand_schedule_gets_the_stencil_schedulers_kernel():
    x = integers(2, 18, 8).transpose(0, 2, 1)
    (automatic,) = tilefuse.jit(pool).compile(x, device="sim").kernels

    def schedule(fusion):
        out, total = parts(fusion)
        n, c, position = out.loop
        tile, position = out.split(position, 8)
        vectors, v = out.split(c, 4)
        block, thread = out.split(out.merge(n, out.merge(tile, vectors)), 128, name="block")
        out.reorder([block, thread.named("thread"), position, v.named("v")])
        out.parallelize({block: P.Block, thread: P.Thread, position: P.Unroll, v: P.Unroll})
        total.transform_like(out)
        (tap,) = total.reduction_axes
        total.reorder([tap, position, v])
        total.parallelize({tap: P.Unroll})
        (patch,) = cache_with_halo(total, [tile])
        patch.inline_at(total, thread)
        patch.reorder([*(axis for axis in patch.own_loops if axis is not v), v])
        patch.parallelize({**dict.fromkeys(patch.own_loops, P.Unroll), v: P.Vectorize})
        total.inline_at(out, thread)
        out.parallelize({v: P.Vectorize})
        fusion.name = automatic.name.partition("_")[2]

    (by_hand,) = tilefuse.jit(pool).compile(x, device="sim", schedule=schedule).kernels
    assert by_hand.cuda_code == automatic.cuda_code


def centred(x):
    squares = (x + 1) * x
    return squares - ops.sum(squares, dim=1, keepdim=True)


def test_recomputed_tensors_are_inlined_at_two_places(device):
    def schedule(fusion):
        out, total = parts(fusion)
        (squares,) = total.operands
        copies = recompute([squares, squares.operands[0]], [total])
        assert total.operands == (copies[0],) and copies[0].operands[0] is copies[1]
        row, column = out.loop
        _, thread = out.split(column, 32)
        out.parallelize({row: P.Block, thread: P.Thread})
        chunk, _ = total.split(total.reduction_axes[0], 4)
        total.inline_at(out, row)
        copies[0].inline_at(total, chunk)
        squares.inline_at(out, thread)

    check(centred, integers(3, 50), device=device, schedule=schedule)


def split_last(out, total, *how, **options):
    tile, _ = out.split(out.loop[-1], *how, **options)
    total.transform_like(out)
    return [tile]


def upsampled(x):
    return ops.conv_dgrad(x, ops.ones((2, 1, 3)), (2, 2, 21), stride=2, groups=2)


MISTAKES = [
    ("not the reduction of a pool", pool, lambda x, out, total: cache_with_halo(out)),
    ("not the reduction of a pool", centred, lambda x, out, total: cache_with_halo(total)),
    ("cached already", pool, lambda x, out, total: (x.cache_after(), cache_with_halo(total))),
    ("cached already", pool, lambda x, out, total: (cache_with_halo(total), cache_with_halo(total))),
    (
        "which is inlined",
        pool,
        lambda x, out, total: (total.inline_at(out, out.loop[-1]), cache_with_halo(total)),
    ),
    (
        "call transform_like",
        pool,
        lambda x, out, total: cache_with_halo(total, out.split(out.loop[-1], 4)[:1]),
    ),
    (
        "until run time",
        pool,
        lambda x, out, total: cache_with_halo(total, split_last(out, total, 4, inner=False)),
    ),
    (
        "multiple of the stride",
        upsampled,
        lambda x, out, total: cache_with_halo(total, split_last(out, total, 3)),
    ),
    ("no input or output", centred, lambda x, out, total: recompute([x], x.consumers)),
    ("do not read it", centred, lambda x, out, total: recompute(total.operands[0].operands[:1], [total])),
]


@pytest.mark.parametrize(("message", "function", "mistake"), MISTAKES)
def test_a_mistake_is_named(message, function, mistake):
    def schedule(fusion):
        mistake(fusion.inputs[0], *parts(fusion))

    with pytest.raises(ScheduleError, match=message):
        tilefuse.jit(function).compile(integers(2, 2, 10), schedule=schedule, device="sim")
