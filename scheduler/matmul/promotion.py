"""Accumulator promotion, for sums of 8-bit floats, which tensor cores keep to 13 bits, and for block scales.

Each step along K starts from zero. Ordinary instructions scale its sum and add it to the float32 accumulator,
while another warpgroup has the tensor cores.
"""

from __future__ import annotations

from tilefuse.fusion.index.expr import ZERO
from tilefuse.fusion.ir.nodes import BlockScales, IndexMap, MmaOp, Pointwise, Reduction, Slice, View
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.schedule.domain import IterDomain
from tilefuse.fusion.schedule.parallel import ParallelType as P
from tilefuse.fusion.target.atoms import WARP_ROWS
from tilefuse.fusion.target.layouts import fragment
from tilefuse.scheduler.matmul.config import Config
from tilefuse.scheduler.matmul.tiling import Tiles


def _of_steps(scale: TensorView) -> TensorView:
    """A scale at the first term of each step, which never lies past the end of K."""
    terms, shape = scale.definition, scale.extents[:-1]
    assert isinstance(terms, View)
    index = IndexMap.build(shape, lambda *i: terms.index([*i, ZERO]))
    return scale.fusion.add(Slice(terms.operands, index), shape, scale.dtype)


def _scale_sums(partial: TensorView, acc: TensorView) -> list[TensorView]:
    """Move the scales, if any, from each term of a step to its sum. Returns them."""
    fusion, (a, b, *scales), term = acc.fusion, partial.operands, partial
    fusion.define(partial, MmaOp((a, b)))
    of_steps = [_of_steps(scale) for scale in scales]
    if of_steps:
        both = fusion.add(Pointwise("mul", tuple(of_steps)), partial.extents, acc.dtype, name="scale")
        term = fusion.add(Pointwise("mul", (partial, both)), partial.extents, acc.dtype, name="scaled")
    fusion.define(acc, Reduction("add", (term,)))
    return of_steps


def _spreading(scale: TensorView) -> TensorView:
    """The view that gives each element its block's scale."""
    while not isinstance(scale.definition, BlockScales):
        scale = scale.operands[0]
    return scale


def place_partial(
    partial: TensorView, acc: TensorView, k_tile: IterDomain, tiles: Tiles, config: Config
) -> IterDomain:
    """Have `acc` add up the partial sums. Returns their K axis.

    A wgmma's are added for one instruction's rows at a time. A warp of mma.sync keeps those of its whole
    tile, so as to load each fragment once.
    """
    scales = _scale_sums(partial, acc)
    units, blocks = (
        [axis for axis in axes if axis in acc.loop] for axes in (tiles.mma_warps, [tiles.blocks_of_rows])
    )
    acc.reorder([k_tile, *units, *blocks, tiles.rows, tiles.columns])  # [k_tile, units, i, rows, columns]
    acc.parallelize(dict.fromkeys(blocks, P.Unroll))
    innermost = [k_tile, *units, *blocks * config.atom.is_async][-1]
    partial.inline_at(acc, innermost)
    rows, columns = tiles.rows.extent.lo, tiles.columns.extent.lo
    acc.distribute([tiles.rows, tiles.columns], fragment(rows, columns, warps=rows // WARP_ROWS))
    for name, scale in zip(("a_scale", "b_scale"), scales, strict=False):
        spread = _spreading(scale)  # before it, the columns of a block share one register
        cache = spread.operands[0].cache_after(consumers=[spread], name=name)
        cache.inline_at(acc, innermost)  # loaded while the tensor cores work
    return partial.reduction_axes[-1]
