"""One record for each generation of GPUs: its features, its tile tables and its cost constants."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

from tilefuse.fusion.target.atoms import FMA, MMA_SYNC, TCGEN05, WGMMA, MmaKind
from tilefuse.fusion.target.costs import Costs

Pair: TypeAlias = tuple[int, int]  # along (M, N)


@dataclass(frozen=True)
class Features:
    """What kernels may use beyond Ampere's instructions."""

    has_tma: bool = False
    has_clusters: bool = False
    has_stmatrix: bool = False
    has_warp_specialization: bool = False  # producer warps, which need mbarriers that a warp can sleep on
    has_setmaxnreg: bool = False
    has_dependent_launch: bool = False


@dataclass(frozen=True)
class TileTable:
    """The tiles that the matmul scheduler tries with one kind of atom."""

    blocks: Mapping[str, tuple[Pair, ...]]  # by schedule
    grids: tuple[Pair, ...]  # warp tiles in a block, where the warp tile comes first
    warps: tuple[Pair, ...] = ()  # if there are any, each is tried in each grid, in place of `blocks`
    # The (tile, schedule, cluster, split-K mode) of the kernels that, between them, come within a few percent
    # of the best on random shapes.
    versatile: frozenset[tuple[Pair, str, Pair, str]] = frozenset()


@dataclass(frozen=True)
class Generation:
    features: Features
    tiles: Mapping[MmaKind, TileTable]  # for each kind of atom that it has
    costs: Costs
    microscales_with: MmaKind | None = None  # the kind of atom that applies MXFP8's and NVFP4's scales


_SIDES = (16, 32, 64, 128)
_FMA_TILES = TileTable(
    {"cooperative": (), "pipelined": ()},
    grids=((2, 2), (4, 1), (1, 4), (4, 2), (2, 4)),
    warps=tuple(sorted(((m, n) for m in _SIDES for n in _SIDES if m * n <= 64 * 64), key=sum)),
)
_LARGE = ((128, 256), (256, 128), (128, 128))
_MMA_SYNC_TILES = TileTable(
    {"pipelined": (*_LARGE, (128, 64), (64, 128), (64, 64), (32, 128), (16, 128), (32, 32))},
    grids=((2, 2), (2, 4), (1, 1)),
    versatile=frozenset(
        (tile, "pipelined", (1, 1), "serial") for tile in [(128, 256), (128, 128), (64, 128), (64, 64)]
    ),
)
# With a producer warp and TMA. What TMA cannot load keeps Ampere's schedule.
_FED_MMA_SYNC_TILES = replace(
    _MMA_SYNC_TILES,
    blocks={"cooperative": _MMA_SYNC_TILES.blocks["pipelined"], **_MMA_SYNC_TILES.blocks},
    versatile=_MMA_SYNC_TILES.versatile
    | {(tile, "cooperative", cluster, mode) for tile, _, cluster, mode in _MMA_SYNC_TILES.versatile},
)
# One side is the 128 lanes of tensor memory. If that is N, the operands are swapped.
_TCGEN05_TILES = TileTable(
    {
        "cooperative": (*((128, n) for n in (256, 192, 128, 64, 32, 16)), *((m, 128) for m in (64, 32, 16))),
        "paired": ((128, 256), (128, 192), (128, 128), (128, 64)),
    },
    grids=((4, 1), (4, 2), (1, 4), (2, 4)),
    versatile=frozenset(
        {((128, n), "paired", (2, 1), "serial") for n in (256, 128)}
        | {(tile, "cooperative", (1, 1), "serial") for tile in [(128, 128), (128, 64), (32, 128), (16, 128)]}
        | {((128, 128), "cooperative", (1, 1), "stream"), ((32, 128), "cooperative", (1, 1), "stream")}
    ),
)
# Tiles whose m is no multiple of 64 run with their operands swapped.
_WGMMA_TILES = TileTable(
    {
        "cooperative": (
            *((128, n) for n in (256, 208, 192, 128, 112, 96, 64, 32, 16)),
            *((64, n) for n in (256, 192, 96, 64, 48, 32, 16)),
            *((m, 128) for m in (256, 192, 32, 16)),
            *((m, 64) for m in (256, 32, 16)),
            *((m, 256) for m in (160, 136)),
        ),
        "pingpong": ((128, 128), (128, 192), (128, 160), (256, 64), (128, 64), (64, 128)),
    },
    grids=((2, 1), (1, 1), (1, 2)),
    versatile=_MMA_SYNC_TILES.versatile
    | {
        ((128, 256), "cooperative", (2, 1), "serial"),
        ((128, 192), "pingpong", (2, 1), "serial"),
        ((128, 160), "pingpong", (2, 1), "serial"),
        ((128, 128), "pingpong", (1, 2), "serial"),
        ((128, 128), "cooperative", (1, 2), "stream"),
        ((128, 96), "cooperative", (1, 2), "serial"),
        ((64, 128), "pingpong", (1, 1), "serial"),
        ((64, 64), "cooperative", (1, 1), "serial"),
        ((32, 64), "cooperative", (1, 1), "stream"),
        ((16, 64), "cooperative", (1, 1), "stream"),
        # Where memory sets the pace, every tile looks alike to within the margin: these are the tight ones.
        *((tile, "cooperative", (1, 1), "serial") for tile in [(16, 64), (32, 64), (64, 48)]),
    },
)

HOPPER = Generation(
    Features(
        has_tma=True,
        has_clusters=True,
        has_stmatrix=True,
        has_warp_specialization=True,
        has_setmaxnreg=True,
        has_dependent_launch=True,
    ),
    {FMA: _FMA_TILES, MMA_SYNC: _MMA_SYNC_TILES, WGMMA: _WGMMA_TILES},
    Costs(),
)
AMPERE = Generation(
    Features(), {FMA: _FMA_TILES, MMA_SYNC: _MMA_SYNC_TILES}, HOPPER.costs
)  # no Ampere card was measured

BLACKWELL = replace(
    HOPPER,
    tiles={FMA: _FMA_TILES, MMA_SYNC: _FED_MMA_SYNC_TILES, TCGEN05: _TCGEN05_TILES},
    microscales_with=TCGEN05,
)
# sm_120 has clusters, but its multicast is slow.
BLACKWELL_RTX = Generation(
    replace(HOPPER.features, has_clusters=False),
    {FMA: _FMA_TILES, MMA_SYNC: _FED_MMA_SYNC_TILES},
    HOPPER.costs,
)

GENERATIONS = {  # any other architecture runs Ampere's kernels
    "sm_90a": HOPPER,
    **dict.fromkeys(["sm_100a", "sm_103a", "sm_110a"], BLACKWELL),
    **dict.fromkeys(["sm_120", "sm_121"], BLACKWELL_RTX),
    **dict.fromkeys(["sm_120a", "sm_121a"], replace(BLACKWELL_RTX, microscales_with=MMA_SYNC)),
}
