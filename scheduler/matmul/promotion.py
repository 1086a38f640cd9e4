"""Accumulator promotion, for sums of 8-bit floats, which tensor cores keep to 13 bits, and for scaled sums.

Each step along K starts from zero. Ordinary instructions scale its sum and add it to the float32 accumulator,
while another warpgroup has the tensor cores.
"""

from __future__ import annotations

from tilefuse.fusion.ir.nodes import BlockScales, Copy, Unstaged
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ir.traverse import is_load
from tilefuse.fusion.schedule.domain import IterDomain
from tilefuse.fusion.schedule.parallel import ParallelType as P
from tilefuse.fusion.target.atoms import WARP_ROWS
from tilefuse.fusion.target.layouts import fragment
from tilefuse.scheduler.analysis.contraction import find_view
from tilefuse.scheduler.matmul.config import Config
from tilefuse.scheduler.matmul.staging import cache_unstaged, stage_scales
from tilefuse.scheduler.matmul.tiling import Tiles


def place_partial(
    acc: TensorView, k_tile: IterDomain, tiles: Tiles, config: Config
) -> tuple[TensorView, list[TensorView]]:
    """Has `acc` add up the partial sums, which `rfactor` made. Returns those, and staged scales.

    A wgmma's are added for one instruction's rows at a time. A warp of mma.sync keeps those of its whole
    tile, so as to load each fragment once.
    """
    units, blocks = (
        [axis for axis in axes if axis in acc.loop] for axes in (tiles.mma_warps, [tiles.blocks_of_rows])
    )
    (term,) = acc.operands  # the partial sum, or its product with both scales
    partial = term if term.reduction_axes else term.operands[0]
    slices = [axis for axis in acc.reduced_loops if axis is not k_tile]
    acc.parallelize(dict.fromkeys(slices, config.k_slices))
    units += slices
    acc.reorder([k_tile, *units, *blocks, tiles.rows, tiles.columns])  # [k_tile, units, i, rows, columns]
    acc.parallelize(dict.fromkeys(blocks, P.Unroll))
    innermost = [k_tile, *units, *blocks * config.atom.is_async][-1]
    partial.inline_at(acc, innermost)
    rows, columns = tiles.rows.extent.lo, tiles.columns.extent.lo
    acc.distribute([tiles.rows, tiles.columns], fragment(rows, columns, warps=rows // WARP_ROWS))
    scales, staged = () if term is partial else term.operands[1].operands, list[TensorView]()
    if config.scales_sums:
        groups = find_view(scales[config.rows], Unstaged)
        assert groups is not None
        cache, staged = cache_unstaged(groups, acc, k_tile, config)
        cache.inline_at(acc, innermost)
        return partial, staged
    for name, scale in zip(("a_scale", "b_scale"), scales, strict=False):
        spread = find_view(scale, BlockScales)  # before it, the columns of a block share one register
        assert spread is not None
        if config.stages_scales and is_load(spread.operands[0]):
            staged.append(spread.operands[0].cache_after(Copy.Async, consumers=[spread], name=f"{name}_smem"))
            stage_scales(staged[-1], acc, k_tile)
        cache = spread.operands[0].cache_after(consumers=[spread], name=name)
        cache.inline_at(acc, innermost)  # loaded while the tensor cores work
    return partial, staged
