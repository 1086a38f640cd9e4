"""The loop over K: operands go from global to shared memory, and from there into the MMAs.

A circular buffer software-pipelines the loads. With warp specialization, a producer issues them.
"""

from __future__ import annotations

import itertools

from tilefuse.fusion.ir.nodes import Copy, MmaOp
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.schedule.domain import IterDomain
from tilefuse.fusion.schedule.parallel import MemoryType, Role
from tilefuse.fusion.schedule.parallel import ParallelType as P
from tilefuse.fusion.schedule.pipelines import circular_buffer
from tilefuse.fusion.target.layouts import Layout, simt_fragment
from tilefuse.scheduler.matmul.config import Config
from tilefuse.scheduler.matmul.microscaling import stage_microscales
from tilefuse.scheduler.matmul.promotion import place_partial
from tilefuse.scheduler.matmul.roles import SIDES, Roles, staged
from tilefuse.scheduler.matmul.simt_staging import stage_for_fmas
from tilefuse.scheduler.matmul.staging import Loops, compute_fragments, load_fragments, stage
from tilefuse.scheduler.matmul.tensor_memory import load_accumulators
from tilefuse.scheduler.matmul.tiling import Tiles
from tilefuse.scheduler.steps import merge_all, whole_or


def split_depth(roles: Roles, config: Config) -> tuple[IterDomain, IterDomain]:
    """Returns the product's loops over the steps along K, and within one."""
    acc, depth = roles.mma, config.cta_tile[2]
    acc.name = "acc"
    if config.problem.mainloop.is_ranged:
        k_tile, k = acc.split_range(depth)
    elif config.scales_sums:  # each warp tile sums terms that share a scale, and `acc` adds up those sums
        group, k = acc.split(roles.k.named("k"), config.warp_tile[2], name="group")
        acc.rfactor([k])
        k_tile, k = acc.split(group, config.warp_grid[2], name="k_tile")
    else:
        k_tile, k = acc.split(merge_all(acc, roles.k_axes).named("k"), depth, name="k_tile")
    return merge_all(acc, [*roles.outer_k, k_tile]) if roles.offsets is None else k_tile, k


def schedule_mainloop(
    roles: Roles, depth: tuple[IterDomain, IterDomain], tiles: Tiles, config: Config
) -> None:
    loops, shared = _schedule_mma(roles, *depth, tiles, config)
    products = [loops.mma, *(_follow(sibling, roles, loops, tiles, config) for sibling in roles.mmas[1:])]
    loads, fragments = iter(config.problem.operands.loads), []
    for side in SIDES:
        count = itertools.count()
        for factor in dict.fromkeys(mma.operands[side] for mma in products):
            readers = [mma for mma in products if mma.operands[side] is factor]
            operand, users = (factor.operands[0], [factor]) if config.scales_sums else (factor, readers)
            is_computed = config.problem.operands.prologue == side
            for matrix in [operand] if config.atom.is_simt else staged(operand):
                load, name = next(loads), f"{'ab'[side]}{next(count) or ''}_smem"
                if config.atom.is_simt:
                    shared.append(
                        stage_for_fmas(roles.simt[matrix], readers, side, loops, tiles, config, name)
                    )
                else:
                    how = Copy.Tma if load.layout.by_tma else Copy.Async
                    shared.append(
                        matrix.cache_after(how, consumers=None if is_computed else users, name=name)
                    )
                    stage(shared[-1], readers[0], load, loops, tiles, config)
                if load.packing == 1 and (is_computed or not config.atom.reads_shared):
                    fragments.append(load_fragments(shared[-1], readers[0], load, loops, config))
            if is_computed:
                shared += compute_fragments(operand, readers[0], side, loops, config)
    if config.atom.scales is not None:
        shared += [stage_microscales(side, loops, config) for side in SIDES]
    if config.atom.in_tensor_memory:
        circular_buffer(shared, config.stages, producer=config.producer)
        circular_buffer(products, config.accumulator_stages, producer=Role(warps=1))
        load_accumulators(products, tiles, config)
    elif config.atom.reads_shared:
        # Promotion and prologues wait for each step's MMAs, which frees their registers.
        waits = config.problem.mainloop.promotes or config.problem.operands.prologue is not None
        in_flight = 0 if waits else min(1, config.stages - 1)
        circular_buffer(shared, config.stages, producer=config.producer, in_flight=in_flight)
    else:
        circular_buffer(shared, config.stages, producer=config.producer)
        circular_buffer(fragments, 2)


def _place(mma: TensorView, roles: Roles, tiles: Tiles, config: Config) -> None:
    """Has a product sum one tile at a time: in the epilogue's registers, or in tensor memory before them."""
    if config.atom.in_tensor_memory:
        registers = mma.cache_after(Copy.TensorLoad, name=f"{mma.name}_regs")
        roles.inline_in_tile(registers, tiles.innermost)
        mma.set_memory_type(MemoryType.Tensor)
        mma.inline_at(registers, tiles.innermost)
    else:
        roles.inline_in_tile(mma, tiles.innermost)


def _schedule_mma(
    roles: Roles, k_tile: IterDomain, k_in_tile: IterDomain, tiles: Tiles, config: Config
) -> tuple[Loops, list[TensorView]]:
    """Returns the product's loops, and any scales that go through shared memory with its operands."""
    acc, scales = roles.mma, list[TensorView]()
    if tiles.groups is not None:
        k_tile = acc.take_group(k_tile, tiles.groups)
    if config.problem.mainloop.promotes:
        acc.rfactor([k_in_tile])
    _place(acc, roles, tiles, config)
    if tiles.sharing is not None:
        k_tile = acc.take_share(k_tile, tiles.sharing)
    if not isinstance(acc.definition, MmaOp):
        acc, scales = place_partial(acc, k_tile, tiles, config)
        k_in_tile = acc.reduction_axes[-1]
    k_unit, k = acc.split(k_in_tile, whole_or(k_in_tile, config.warp_tile[2]), name="k_unit")
    k_step, k = acc.split(k, config.problem.atom.k, name="k_step")
    rows, columns = tiles.rows, tiles.columns
    if config.atom.in_tensor_memory:
        rows, columns = tiles.sides[config.rows], tiles.sides[config.columns]
    width = (
        whole_or(columns, config.instruction_columns) if config.atom.is_async else config.instruction_columns
    )
    blocks_of_columns, columns = acc.split(columns, width, name="j")
    spread = [
        axis for axis in (*tiles.mma_warps, k_unit, k_step, tiles.blocks_of_rows) if axis in acc.own_loops
    ]
    acc.reorder([k_tile, *spread, blocks_of_columns, rows, columns, k])
    acc.parallelize({k_unit: config.k_slices})
    acc.parallelize({k_step: P.Unroll, blocks_of_columns: P.Unroll})
    if config.atom.is_simt:
        rows, columns = _spread_over_lanes(acc, tiles, blocks_of_columns, columns, config)
        acc.parallelize({k: P.Unroll})
    else:
        acc.parallelize({rows: P.Mma, columns: P.Mma, k: P.Mma})
    return Loops(acc, k_tile, k_in_tile, k_step, blocks_of_columns, (rows, columns, k)), scales


def _spread_over_lanes(
    acc: TensorView, tiles: Tiles, blocks_of_columns: IterDomain, columns: IterDomain, config: Config
) -> tuple[IterDomain, IterDomain]:
    """Divides one instruction tile of FMAs between a warp's lanes. Returns each lane's rows and columns."""
    runs = []
    for axis, digits in zip((tiles.rows, columns), simt_fragment(*config.runs).axes, strict=True):
        *of_lanes, of_registers = digits
        lanes, run = acc.split(axis, of_registers.extent, name="lane")
        acc.distribute([lanes], Layout((tuple(of_lanes),)))
        runs.append(run)
    registers = [tiles.blocks_of_rows, runs[0], blocks_of_columns, runs[1]]  # a thread finishes row after row
    registers = [axis for axis in registers if axis in acc.own_loops]
    acc.reorder([*(axis for axis in acc.own_loops if axis not in registers), *registers])
    acc.parallelize(dict.fromkeys(runs, P.Unroll))
    return runs[0], runs[1]


def _follow(sibling: TensorView, roles: Roles, loops: Loops, tiles: Tiles, config: Config) -> TensorView:
    """Has a sibling product take its steps along K together with the first (horizontal fusion)."""
    sibling.name = f"acc{roles.mmas.index(sibling)}"
    _place(sibling, roles, tiles, config)
    sibling.transform_like(
        loops.mma, dict(zip(sibling.reduction_axes, loops.mma.reduction_axes, strict=True))
    )
    sibling.inline_at(loops.mma, loops.k_step)
    return sibling
