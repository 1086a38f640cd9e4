"""The loop over K: operands go from global to shared memory, and from there into the tensor cores."""

from __future__ import annotations

import itertools

from tilefuse.fusion.ir.nodes import Copy
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.schedule.parallel import ParallelType as P
from tilefuse.fusion.schedule.primitives import circular_buffer
from tilefuse.scheduler.matmul.config import Config
from tilefuse.scheduler.matmul.promotion import place_partial
from tilefuse.scheduler.matmul.roles import SIDES, Roles, staged
from tilefuse.scheduler.matmul.staging import Loops, compute_fragments, load_fragments, stage
from tilefuse.scheduler.matmul.tiling import Tiles
from tilefuse.scheduler.steps import merge_all


def schedule_mainloop(roles: Roles, tiles: Tiles, config: Config) -> None:
    loops = _schedule_mma(roles, tiles, config)
    products = [loops.mma, *(_follow(sibling, roles, loops, tiles) for sibling in roles.mmas[1:])]
    loads, shared, fragments = iter(config.problem.operands.loads), [], []
    for side in SIDES:
        count = itertools.count()
        for operand in dict.fromkeys(mma.operands[side] for mma in products):
            readers = [mma for mma in products if mma.operands[side] is operand]
            is_computed = config.problem.operands.prologue == side
            for matrix, load in zip(staged(operand), loads, strict=False):
                how, name = Copy.Tma if load.layout.by_tma else Copy.Async, f"{'ab'[side]}{next(count) or ''}"
                shared.append(
                    matrix.cache_after(how, consumers=None if is_computed else readers, name=f"{name}_smem")
                )
                stage(shared[-1], readers[0], load, loops, tiles, config)
                if load.packing == 1 and (is_computed or not config.atom.reads_shared):
                    fragments.append(load_fragments(shared[-1], readers[0], load, loops, config))
            if is_computed:
                compute_fragments(operand, readers[0], side, loops, config)
    if config.atom.reads_shared:
        waits = (
            config.problem.mainloop.promotes or config.problem.operands.prologue is not None
        )  # for registers to be free again
        in_flight = 0 if waits else min(1, config.stages - 1)
        circular_buffer(shared, config.stages, producer=config.producer, in_flight=in_flight)
    else:
        circular_buffer(shared, config.stages)
        circular_buffer(fragments, 2)


def _schedule_mma(roles: Roles, tiles: Tiles, config: Config) -> Loops:
    acc = roles.mma
    acc.name = "acc"
    k_tile, k_in_tile = acc.split(roles.k.named("k"), config.cta_tile[2], name="k_tile")
    if tiles.groups is None:
        k_tile = merge_all(acc, [*roles.outer_k, k_tile])
    else:
        k_tile = acc.take_group(k_tile, tiles.groups)
    partial = acc.rfactor([k_in_tile]) if config.problem.mainloop.promotes else None
    roles.inline_in_tile(acc, tiles.innermost)
    if tiles.sharing is not None:
        k_tile = acc.take_share(k_tile, tiles.sharing)
    if partial is not None:
        acc, k_in_tile = partial, place_partial(partial, acc, k_tile, tiles, config)
    k_unit, k = acc.split(k_in_tile, config.warp_tile[2], name="k_unit")
    k_step, k = acc.split(k, config.problem.atom.k, name="k_step")
    blocks_of_columns, columns = acc.split(tiles.columns, config.instruction_columns, name="j")
    spread = [
        axis for axis in (*tiles.mma_warps, k_unit, k_step, tiles.blocks_of_rows) if axis in acc.own_loops
    ]
    acc.reorder([k_tile, *spread, blocks_of_columns, tiles.rows, columns, k])
    acc.parallelize({k_unit: P.Threads(config.consumer_threads // config.warp_grid[2])})
    acc.parallelize(
        {k_step: P.Unroll, blocks_of_columns: P.Unroll, tiles.rows: P.Mma, columns: P.Mma, k: P.Mma}
    )
    return Loops(acc, k_tile, k_in_tile, k_step, blocks_of_columns, (tiles.rows, columns, k))


def _follow(sibling: TensorView, roles: Roles, loops: Loops, tiles: Tiles) -> TensorView:
    """Have another product take its steps along K together with the first."""
    sibling.name = f"acc{roles.mmas.index(sibling)}"
    roles.inline_in_tile(sibling, tiles.innermost)
    sibling.transform_like(
        loops.mma, dict(zip(sibling.reduction_axes, loops.mma.reduction_axes, strict=True))
    )
    sibling.inline_at(loops.mma, loops.k_step)
    return sibling
