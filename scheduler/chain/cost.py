"""Whether two products with no softmax between them are faster in one kernel."""

from __future__ import annotations

from collections.abc import Sequence

from tilefuse.fusion.target.gpu import Gpu
from tilefuse.scheduler.chain.config import padded_features

SCORE_BYTES = 2
TILE_ROWS = 128
# Of the tensor cores' peak. A chain waits for the work between its products, and a plain matmul does not.
CHAIN_EFFICIENCY, MATMUL_EFFICIENCY = 0.55, 0.7
FLOPS_PER_SM_PER_MICROSECOND = 7e6  # at the peak, for 16-bit floats on Hopper


def is_worth_a_chain(gpu: Gpu, scores: int) -> bool:
    """Whether writing this many scores and reading them back takes longer than a launch."""
    return gpu.memory_bound_microseconds(2 * SCORE_BYTES * scores) > 2 * gpu.costs.launch_microseconds


def chaining_pays(gpu: Gpu, rows: int, columns: int, features: Sequence[int]) -> bool:
    """Compares one kernel with one for each product. `features` has the short side of each."""
    peak = FLOPS_PER_SM_PER_MICROSECOND * gpu.sm_count
    apart = sum(
        max(
            gpu.memory_bound_microseconds(SCORE_BYTES * (rows * columns + (rows + columns) * width)),
            gpu.costs.launch_microseconds + 2 * rows * columns * width / (MATMUL_EFFICIENCY * peak),
        )
        for width in features
    )
    wave = TILE_ROWS * gpu.sm_count
    flops = 2 * -(-rows // wave) * wave * columns * sum(map(padded_features, features))
    moved = gpu.memory_bound_microseconds(SCORE_BYTES * (rows + columns) * sum(features))
    return is_worth_a_chain(gpu, rows * columns) and moved + flops / (CHAIN_EFFICIENCY * peak) < apart
