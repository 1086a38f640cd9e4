"""Lists the kernels worth considering for a problem, within what the user has fixed."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from tilefuse.fusion.errors import ScheduleError
from tilefuse.fusion.target.atoms import WGMMA_M
from tilefuse.fusion.target.gpu import MAX_CLUSTER_BLOCKS, SMEM_RESERVED_BYTES_PER_BLOCK
from tilefuse.scheduler.matmul.config import Config, Problem
from tilefuse.scheduler.matmul.legality import obstacle
from tilefuse.scheduler.matmul.params import MatmulParams

T = TypeVar("T")

# (m, n) of a block, for each schedule. Tiles whose m is no multiple of 64 run with their operands swapped.
_HOPPER_TILES = {
    "cooperative": [
        *((128, n) for n in (256, 208, 192, 128, 112, 96, 64, 32, 16)),
        *((64, n) for n in (256, 192, 96, 64, 48, 32, 16)),
        *((m, 128) for m in (256, 192, 32, 16)),
        *((m, 64) for m in (256, 32, 16)),
        *((m, 256) for m in (160, 136)),
    ],
    "pingpong": [(128, 128), (128, 192), (128, 160), (256, 64), (128, 64), (64, 128)],
}
_AMPERE_TILES = [
    (128, 256),
    (256, 128),
    (128, 128),
    (128, 64),
    (64, 128),
    (64, 64),
    (32, 128),
    (16, 128),
    (32, 32),
]
_SPLITS = (2, 3, 4, 6, 8, 16)
RASTER_ELEMENTS = 2048  # a wave of large tiles is then nearly square, and shares the most in the L2


def _either(given: T | None, default: Sequence[T]) -> Sequence[T]:
    return default if given is None else [given]


def _depths(m: int, n: int, k: int, problem: Problem) -> list[int]:
    """Tiles so small that a step is over in no time take longer steps on Hopper. Ampere has less room, and a
    whole K of 8-bit numbers may be shorter than a step."""
    if not problem.is_hopper:
        return [*[2 * k] * (problem.bits == 64), k, k // 2, *[k // 4] * (m + n > 512)]
    if problem.prologue is not None and min(m, n) <= 32:  # narrow weights fill a row of 128 bytes only so
        return [4 * k, 2 * k, k]
    longer = [2 * k] * (m + n <= 112 and not problem.folds)
    return [*longer, k, *[k // 2] * (problem.bits == 8)]


def _shared_out(tiles: list[tuple[int, int]], problem: Problem) -> list[tuple[int, int]]:
    """Sibling products each take a part of a tile, rounded down to whole instructions."""
    if problem.products == 1:
        return tiles

    def part(length: int, copies: int) -> int:
        return length if copies == 1 else max(16, length // copies // 16 * 16)

    if (64, 256) in tiles:  # one more width, with which few rows may fill just one wave
        tiles = [*tiles, (64, 224)]
    return list(dict.fromkeys((part(m, problem.copies[0]), part(n, problem.copies[1])) for m, n in tiles))


def _row_tiles(problem: Problem) -> list[tuple[int, int]]:
    """Tiles of which one, or one for each block of a cluster, cover the side that must be whole."""
    tiles = []
    for blocks in range(1, MAX_CLUSTER_BLOCKS + 1 if problem.is_hopper else 2):
        least = -(-problem.length // blocks)
        # Wider tiles divide between more warps, and suit wider swizzles.
        widths = dict.fromkeys(-(-least // step) * step for step in (16, 32, 64, 128))
        heights = (128, 64) if problem.is_hopper else (128, 64, 32, 16)
        tiles += [(height, width) for width in widths for height in heights]
    return list(dict.fromkeys((m, n) if problem.whole else (n, m) for m, n in tiles))


def _clusters(problem: Problem, tile: tuple[int, int, int]) -> list[tuple[int, int]]:
    if problem.whole is None:
        return [(1, 1), (2, 1), (1, 2)] if problem.is_hopper else [(1, 1)]
    blocks = -(-problem.length // tile[problem.whole])
    others = [1, 2] if problem.is_hopper and blocks <= 4 else [1]
    return [(other, blocks) if problem.whole else (blocks, other) for other in others]


def _warp_tiles(problem: Problem, tile: tuple[int, int, int], schedule: str) -> list[tuple[int, int, int]]:
    """Ways to divide a block's tile, best first."""
    m, n, k = tile
    if problem.is_hopper:
        counts = (
            [(1, 1)]
            if schedule == "pingpong"
            else [(2, 1), (1, 2), (3, 1), (1, 3), (1, 1), (2, 2), (4, 1), (1, 4)]
        )
        counts = [(a, b) for a, b in counts if m % (a * WGMMA_M) == 0 or n % (b * WGMMA_M) == 0]
        if problem.prologue is not None:  # warpgroups that shared its rows would each compute them
            ways = [(4, 1), (2, 2), (2, 1), (1, 2), (1, 1)] if min(m, n) <= 32 else [(2, 1), (4, 1), (1, 1)]
            rows = [
                (tile[problem.prologue] // a, k // b) for a, b in ways if schedule != "pingpong" or a * b == 1
            ]
            return [(m, length, depth) if problem.prologue else (length, n, depth) for length, depth in rows]
        # A wgmma narrower than 128 waits for shared memory, which matters more than a second warpgroup.
        counts.sort(key=lambda c: -min(128, n // c[1] if m // c[0] % WGMMA_M == 0 else m // c[0]))
    else:  # 64x64 for a warp loads the fewest fragments; below that, four warps keep an SM's schedulers busy
        counts = [(a, b) for a in (1, 2, 3, 4, 8) for b in (1, 2, 3, 4, 8)]
        counts.sort(key=lambda c: (abs(c[0] * c[1] - max(4, m * n // 4096)), m / c[0] + n / c[1]))
    return [(m // a, n // b, k) for a, b in counts if m % a == 0 and n % b == 0] or [tile]


def _with_stages(config: Config) -> Config:
    """As many stages as help and fit."""
    gpu = config.problem.gpu
    room = gpu.smem_bytes_per_block
    if not config.is_hopper and config.threads <= 128:  # a second block fills the gaps at barriers
        room = max(
            (room - SMEM_RESERVED_BYTES_PER_BLOCK) // 2, 3 * config.stage_bytes + config.other_smem_bytes
        )
    most = (min(room, gpu.smem_bytes_per_block) - config.other_smem_bytes) // config.stage_bytes
    # The threads load the scales of packed weights themselves, and would wait behind a deeper ring.
    is_deep = config.is_hopper and all(load.packing == 1 for load in config.problem.loads)
    return replace(config, stages=max(2, min(most, 12 if is_deep else 4)))


def _making_room(config: Config) -> list[Config]:
    """The same with fewer stages, if that lets it prefetch the epilogue's inputs."""
    room = config.problem.gpu.smem_bytes_per_block - config.other_smem_bytes - config.input_smem_bytes
    stages = room // config.stage_bytes
    return [replace(config, stages=stages)] if config.input_smem_bytes and 2 <= stages < config.stages else []


def _variants(problem: Problem, p: MatmulParams) -> Iterator[list[Config]]:
    """Lists of configurations that differ only in how they meet the limits. The first legal one counts."""
    is_hopper, k = problem.is_hopper, 128 * 8 // problem.bits
    schedules = ["cooperative", "pingpong"] if is_hopper else ["pipelined"]
    if p.split_k is None and p.split_k_mode is None:  # a stream finds its own split, with one kernel for all
        splits = [("serial", 1), ("stream", 1)]
    else:
        counts = [1] if p.split_k_mode == "stream" else _SPLITS
        splits = [(p.split_k_mode or "serial", count) for count in _either(p.split_k, counts)]
    for schedule in _either(p.schedule, schedules):
        sides = _HOPPER_TILES.get(schedule, _HOPPER_TILES["cooperative"]) if is_hopper else _AMPERE_TILES
        if problem.prologue == 1 and is_hopper:  # the operands change places
            sides = [(n, m) for m, n in sides if m % WGMMA_M == 0] + [
                (16, 256),
                (32, 256),
                (8, 128),
                (8, 256),
            ] * (schedule != "pingpong")
        sides = _shared_out(sides, problem) if problem.whole is None else _row_tiles(problem)
        tiles = [(m, n, depth) for m, n in sides for depth in _depths(m, n, k, problem)]
        if p.warp_tile is not None:
            m, n, depth = p.warp_tile
            grids = [(2, 1), (1, 1), (1, 2)] if is_hopper else [(2, 2), (2, 4), (1, 1)]
            tiles = [(a * m, b * n, depth) for a, b in grids]
        pairs = [
            (tile, cluster)
            for tile in _either(p.cta_tile, tiles)
            for cluster in _either(p.cluster, _clusters(problem, tile))
        ]
        for (tile, cluster), (mode, count) in itertools.product(pairs, splits):
            persistent = _either(p.persistent, [is_hopper or mode == "stream"])[0]
            raster = p.raster or max(2, RASTER_ELEMENTS // tile[0])
            shape = (cluster, schedule, persistent, raster, count, mode)
            yield [
                Config(problem, tile, warp_tile, p.stages or 1, *shape, staged)
                for staged in _either(p.smem_epilogue, [True, False])
                for warp_tile in _either(p.warp_tile, _warp_tiles(problem, tile, schedule))
            ]


def candidates(problem: Problem, params: MatmulParams) -> tuple[Config, ...]:
    """Raises `ScheduleError` if the parameters leave none."""
    legal, refused = [], []
    for variants in _variants(problem, params):
        for config in variants:
            if not params.stages and not obstacle(config):
                config = _with_stages(config)
            if refusal := obstacle(config):
                refused.append(refusal)
            else:
                legal += [config, *([] if params.stages else _making_room(config))]
                break
    if not legal:
        # The candidate that came closest shows what the parameters themselves rule out.
        raise ScheduleError(max(refused, key=lambda refusal: refusal.checks_passed).reason)
    return tuple(legal)
