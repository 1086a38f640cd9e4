"""Tutorial 4: causal flash attention on Hopper, from the plain mathematics.

A persistent block keeps 128 queries and streams the keys past them, 128 at a time. The scores never leave
its registers. Its CUDA is the automatic scheduler's, to the letter. Run it to see both forms.
"""

import math

import ml_dtypes
import numpy as np

import tilefuse
from tilefuse import TensorView, ops
from tilefuse.schedule import (
    Copy,
    Fusion,
    IterDomain,
    MemoryType,
    Role,
    as_chain,
    circular_buffer,
    fragment,
    make_online,
    minimum,
    pad_columns,
    resident_clusters,
    skip_masked,
)
from tilefuse.schedule import ParallelType as P

HEAD, QUERIES, KEYS = 64, 128, 128
PRODUCER = Role(warps=4, registers=40)


@tilefuse.jit
def attention(q: TensorView, k: TensorView, v: TensorView) -> TensorView:
    q, k, v = (x.reshape(*x.shape[:-1], HEAD) for x in (q, k, v))  # a tile's size must be a constant
    is_earlier = ops.arange(k.shape[1]) <= ops.arange(q.shape[1]).unsqueeze(1)
    return ops.softmax(ops.where(is_earlier, q @ k.mT * HEAD**-0.5, -math.inf), dim=-1) @ v


def schedule(fusion: Fusion) -> Fusion:
    # 1. Three graph passes change the form of the mathematics. The first moves all views to the inputs, and
    # the division by a row's sum past the second product. The second pads the keys to whole steps, behind a
    # mask. The third has each step subtract a running maximum, the pivot, and rescale the sums when it moves.
    fusion = make_online(pad_columns(as_chain(fusion), KEYS), KEYS)
    fusion.name, fusion.dependent_launch = "chain_bf16_1to1_d64x64_128x128_s3_deferred", True
    named = {tv.name: tv for tv in reversed(fusion.tensors)}  # the first of each name
    (out,), (scores, total) = fusion.outputs, fusion.mmas
    row_max, row_sum, pivot, step_max = (named[name] for name in ("row_max", "row_sum", "pivot", "step_max"))

    # 2. Tiles. Later queries see more keys, so each block takes a long tile and a short one in turn.
    batch, row, feature = out.loop
    row_tile, row = out.split(row.named("row"), QUERIES, name="row_tile")
    tile = out.merge(batch.named("batch"), out.zigzag(row_tile), name="tile")
    pair, side = out.split(tile, 2, name="pair")
    nth, block = out.split(pair, minimum(pair.extent, resident_clusters()), name="nth")
    out.reorder([block.named("block"), nth, side.named("side"), row, feature.named("feature")])
    out.parallelize({block: P.Block})

    # 3. Four reductions last for a whole tile, and take their steps in one loop. `skip_masked` solves the
    # masks for that loop's bounds, and for the steps that need no masking.
    totals = [total, row_sum, row_max, pivot]
    for tv in totals:
        tv.inline_at(out, side)
    keys = total.reduction_axes[0].named("column")
    step, column = total.split(keys, KEYS, name="step")
    total.reorder([step, row, feature, column])
    row_sum.transform_like(total, {row_sum.reduction_axes[0]: keys})
    for tv in (row_max, pivot):  # these take one term in each step: its own maximum
        tv.transform_like(total, {tv.reduction_axes[0]: step})
    step = skip_masked(totals, step)  # [block, nth, side, step | row, feature, column]
    for tv in totals[1:]:
        tv.inline_at(total, step)

    # 4. What one step holds in registers. All else is computed where it is used.
    masked, weights = step_max.operands[0].operands[0], total.operands[0]
    tiles = [masked, named["exponentials"], weights]
    states = [named["old_pivot"], named["new_pivot"], named["decay"]]
    for tv in (scores, *tiles, *states):
        tv.inline_at(total, step)
    step_max.inline_at(pivot, step)
    finishing = [named["correction"], out.operands[0].operands[0].operands[1]]  # and 1 / the row's sum
    for tv in finishing:
        tv.inline_at(out, side)

    # 5. Every thread works on the elements that the first wgmma leaves it, and those are just the ones that
    # the second wants as its operand. A row lies in four lanes, so its reductions end with two shuffles.
    layout = fragment(QUERIES, KEYS, warps=8)
    for tv in (row_sum, *tiles):
        *_, neighbours = tv.distribute([row, column], layout)
    weights.parallelize({neighbours: P.Vectorize})  # they are rounded in pairs
    step_max.distribute([row, step_max.reduction_axes[0]], layout)
    for tv in (row_max, pivot, *states, *finishing):
        tv.distribute([row], layout.rows)
    multiply(scores, row, column, scores.reduction_axes[0].named("depth"))
    multiply(total, row, feature, column)

    # 6. The producer warps load Q once for a tile, and K and V in each step. Deferring the second product
    # lets it run beside the next step's softmax. Every wait and every mbarrier follows from these lines.
    circular_buffer([load(scores, 0, side)], stages=2, producer=PRODUCER)
    circular_buffer([load(scores, 1, step)], stages=3, producer=PRODUCER)
    circular_buffer([load(total, 1, step)], stages=3, producer=PRODUCER)
    total.defer(step)

    # 7. The epilogue is the third tutorial's: each warp stores its 16 rows through shared memory of its own.
    warp, row = out.split(row, 16, name="warp")
    out.parallelize({warp: P.Warp, row: P.Bulk, feature: P.Bulk})
    staged = out.cache_before(Copy.Tma, name="out_smem")
    staged.cache_before(Copy.StMatrix)
    staged.set_memory_type(MemoryType.Shared)
    staged.swizzle(128)
    staged.inline_at(out, warp)
    across, down, neighbours = staged.distribute([row, feature], fragment(16, HEAD))
    j, across = staged.split(across, 2, name="j")
    staged.parallelize({j: P.Unroll, across: P.Matrix, down: P.Matrix, neighbours: P.Matrix})
    circular_buffer([staged], stages=2)
    return fusion


def multiply(product: TensorView, m: IterDomain, n: IterDomain, k: IterDomain) -> None:
    """Gives each of two warpgroups 64 rows of a product, as a run of wgmmas."""
    k_step, k = product.split(k, 16, name="k_step")
    warpgroup, m = product.split(m, 64)
    product.reorder([warpgroup, k_step, m, n, k])
    product.parallelize({warpgroup: P.WarpGroup, k_step: P.Unroll, m: P.Mma, n: P.Mma, k: P.Mma})


def load(product: TensorView, factor: int, at: IterDomain) -> TensorView:
    """Has TMA bring a factor's tile to shared memory, in each iteration of a loop."""
    (matrix,) = product.operands[factor].operands
    shared = matrix.cache_after(Copy.Tma, name=f"{matrix.name}_smem")
    shared.set_memory_type(MemoryType.Shared)
    shared.swizzle(128)
    shared.parallelize(dict.fromkeys(shared.inline_at(product, at), P.Bulk))
    return shared


def main(device: str | None = None) -> tilefuse.Program:
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((2, 300, HEAD)).astype(ml_dtypes.bfloat16) for _ in range(3))
    program = attention.compile(q, k, v, schedule=schedule, device=device, arch="sm_90a")
    got, expected = program(q, k, v), program.reference(q, k, v)
    np.testing.assert_allclose(got.astype(np.float32), expected.astype(np.float32), rtol=2**-6, atol=2**-6)
    return program


if __name__ == "__main__":
    (kernel,) = main().kernels
    print(kernel.scheduled_ir, kernel.cuda_code, sep="\n\n")
