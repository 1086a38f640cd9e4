"""Why a configuration cannot become a kernel."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tilefuse.fusion.ir.nodes import SCALE_BLOCK
from tilefuse.fusion.schedule.primitives import SWIZZLE_WIDTHS_BYTES
from tilefuse.fusion.target.atoms import SCALES_IN_A_WORD, TENSOR_MEMORY_COLUMNS
from tilefuse.fusion.target.gpu import (
    MAX_BLOCK_THREADS,
    MAX_CLUSTER_BLOCKS,
    REGISTERS_PER_SM,
    TMA_MAX_BOX_SIDE,
    VECTOR_BYTES,
)
from tilefuse.fusion.target.layouts import SIMT_LANES
from tilefuse.scheduler.matmul.config import Config

SIMT_ACCUMULATOR_REGISTERS = 128  # of a thread
SIMT_DEPTH_BYTES = 64  # of a tile along K
MAX_STAGES = 24  # their barriers must fit the room that is set aside


class Obstacle(NamedTuple):
    checks_passed: int
    reason: str  # with the way out


def obstacle(config: Config) -> Obstacle | None:
    """The first reason to refuse a configuration. Each check may rely on those before it."""
    for passed, check in enumerate((_schedule, _tiles, _rows, _threads, _loads, _memory)):
        for reason in check(config):
            return Obstacle(passed, reason)
    return None


def _shape(tile: tuple[int, ...]) -> str:
    return "x".join(map(str, tile))


def _schedule(c: Config) -> Iterator[str]:
    arch, blocks = c.problem.gpu.arch, c.cluster_blocks
    features = c.problem.features
    if c.atom.in_tensor_memory != (c.pair > 1) and (c.pair > 1 or c.schedule != "cooperative"):
        ways = "'cooperative' or 'paired'" if c.atom.in_tensor_memory else "'cooperative' or 'pipelined'"
        yield f"This product runs as {c.atom.kind.opcode} on {arch}, which has no {c.schedule!r}. Use {ways}."
    if c.pair > 1 and c.cluster not in ((2, 1), (1, 2)):
        yield "schedule='paired' is for the two blocks of a cluster. Use cluster=(2, 1) or (1, 2)."
    if c.consumers > 1 and features.has_tma and not c.atom.is_async:
        yield "schedule='pingpong' needs wgmma. Use 'cooperative'."
    if c.atom.is_simt:
        yield from _transposing_producer(c) if c.has_producer else ()
    elif features != c.problem.gpu.features and (c.has_producer or blocks > 1):
        yield f"This product of {c.atom.a.name} has no wgmma. Use schedule='pipelined' and cluster=(1, 1)."
    elif c.has_producer and not features.has_warp_specialization:
        yield f"schedule={c.schedule!r} needs sm_90a. On {arch}, use schedule='pipelined'."
    if c.splits_in_cluster:
        yield from _cluster_split(c)
    if blocks > 1 and not features.has_clusters:
        yield f"cluster={c.cluster} needs sm_90a or sm_100a. On {arch}, use cluster=(1, 1)."
    if blocks > MAX_CLUSTER_BLOCKS:
        yield (
            f"cluster={c.cluster} has {blocks} blocks, and the limit is {MAX_CLUSTER_BLOCKS}. "
            "Use cluster=(2, 1)."
        )
    if blocks > c.problem.gpu.sm_count:
        yield f"A cluster of {blocks} blocks needs more than the card's {c.problem.gpu.sm_count} SMs."
    if c.schedule == "pingpong" and not c.persistent:
        yield (
            "schedule='pingpong' needs several tiles in a block. "
            "Use persistent=True, or schedule='cooperative'."
        )
    if c.split_k_mode == "stream" and not c.persistent:
        yield "split_k_mode='stream' needs persistent=True."
    if c.problem.mainloop.promotes and c.problem.operands.products > 1:
        yield "Partial sums of 8-bit floats leave no registers for a second product. Use fuse='never'."
    if c.problem.mainloop.is_grouped and (c.cluster[0] > 1 or c.shares_tiles or c.has_second_kernel):
        yield "Each tile of a grouped product finds its own rows. Use cluster=(1, 2), and leave out split_k."
    if c.problem.mainloop.is_ranged and c.shares_tiles:
        yield "Only the device knows how many rows a group sums. Leave out split_k and split_k_mode."
    if c.has_second_kernel and not c.problem.is_plain:
        product = "product without block scales" if c.atom.scales else "product with a pointwise epilogue"
        yield f"split_k_mode='parallel' takes one {product}. Use 'serial' or 'stream'."
    if c.split_k_mode == "stream" and c.split_k > 1:
        yield f"split_k_mode='stream' finds its own parts. Leave out split_k={c.split_k}."


def _cluster_split(c: Config) -> Iterator[str]:
    mode = "split_k_mode='cluster'"
    if not c.problem.features.has_clusters:
        yield f"{mode} needs wgmma on sm_90a, or tcgen05. Use 'serial' or 'stream'."
    if c.cluster_blocks > MAX_CLUSTER_BLOCKS:
        yield (
            f"{c.split_k} parts of cluster={c.cluster} are {c.cluster_blocks} blocks, and the limit is "
            f"{MAX_CLUSTER_BLOCKS}. Use a smaller split_k or cluster."
        )
    if c.persistent or c.consumers > 1:
        yield f"{mode} gives a cluster one tile. Use persistent=False and schedule='cooperative'."
    if c.warp_grid[2] > 1:
        yield f"{mode} cannot follow slice-K. Give warp_tile the k of cta_tile, or use 'serial'."
    if c.problem.epilogue.reductions:
        yield f"{mode} takes a pointwise epilogue. Use 'serial' or 'stream'."


def _transposing_producer(c: Config) -> Iterator[str]:
    """Checks a producer for FMAs, which lacks the threads for narrow loads and the registers for more."""
    loads, size = c.problem.operands.loads, c.atom.accumulator.bytes
    is_wide = all(load.layout.vector * size == VECTOR_BYTES for load in loads)
    held = sum(c.cta_tile[load.side] * max(1, len(load.layout.source_bytes)) for load in loads)
    fits = c.cta_tile[2] * size == SIMT_DEPTH_BYTES and max(c.cta_tile) <= 256 and held <= 384
    is_possible = c.problem.gpu.features.has_warp_specialization and c.consumer_threads == 256
    if not (is_possible and is_wide and fits and c.stages > 1):
        yield "A producer for FMAs needs sm_90a, aligned rows and eight warps. Use schedule='pipelined'."


def _tiles(c: Config) -> Iterator[str]:
    unit, step = "warpgroup" if c.atom.warps > 1 else "warp", c.problem.atom.k
    tile = f"A {unit}'s tile {_shape(c.warp_tile)}"
    if any(whole % part for whole, part in zip(c.cta_tile, c.warp_tile, strict=True)):
        yield f"warp_tile={c.warp_tile} does not divide cta_tile={c.cta_tile}. Make each side a divisor."
    if c.problem.mainloop.is_scaled and SCALE_BLOCK % c.cta_tile[2]:
        yield f"Scales along K need a k that divides {SCALE_BLOCK}, unlike that of cta_tile={c.cta_tile}."
    if c.atom.scales is not None and c.cta_tile[2] % (depth := SCALES_IN_A_WORD * c.atom.scale_block):
        yield f"Scales are loaded in words, so the k of cta_tile={c.cta_tile} must be a multiple of {depth}."
    if c.atom.in_tensor_memory:
        yield from _tensor_memory(c)
    if c.warp_tile[2] % step:
        yield f"{tile} needs a k that is a multiple of the instruction's {step}."
    if c.atom.is_simt and (c.warp_tile[c.rows] % SIMT_LANES[0] or c.warp_tile[c.columns] % SIMT_LANES[1]):
        lanes = SIMT_LANES[c.rows], SIMT_LANES[c.columns]
        yield f"{tile} must be a multiple of {_shape(lanes)}, its lanes. Change cta_tile or warp_tile."
    if c.warp_tile[c.rows] % c.instruction_rows or c.warp_tile[c.columns] % 8:
        yield (
            f"{tile} needs one side that is a multiple of {c.instruction_rows} and "
            "one that is a multiple of 8. Change cta_tile or warp_tile."
        )
    if c.atom.reads_shared and c.instruction_columns > c.atom.n:
        yield f"{tile} is wider than {c.atom.kind.opcode}'s {c.atom.n}. Use a narrower warp_tile."
    if c.atom.reads_shared and not any(
        a.n == c.instruction_columns for a in c.problem.gpu.mma_atoms(c.atom.a, c.atom.b, c.atom.scales)
    ):
        yield (
            f"{tile} has a width that no {c.atom.kind.opcode} of {c.atom.a.name} has. "
            f"Use a multiple of {128 if c.atom.scales else 16}."
        )


def _tensor_memory(c: Config) -> Iterator[str]:
    rows, columns, lanes = "mn"[c.rows], "mn"[c.columns], c.atom.m
    if (
        c.cta_tile[c.rows] != lanes
        or c.cta_tile[c.columns] % (16 * c.pair)
        or c.cta_tile[c.columns] > c.atom.n
    ):
        yield (
            f"With cluster={c.cluster}, tcgen05 needs a tile whose {rows} is {lanes} and whose {columns} is "
            f"a multiple of {16 * c.pair} up to {c.atom.n}, unlike cta_tile={c.cta_tile}."
        )
    if c.warp_tile[c.rows] != lanes // 4 or c.warp_grid[2] > 1:
        yield f"A warp reads {lanes // 4} lanes of tensor memory. Give warp_tile that {rows} and the whole k."
    if (needed := c.tensor_memory_columns(1)) > TENSOR_MEMORY_COLUMNS:
        yield f"{needed} columns are more than tensor memory's {TENSOR_MEMORY_COLUMNS}. Use a narrower tile."


def _rows(c: Config) -> Iterator[str]:
    side, length = c.problem.epilogue.resident, c.problem.epilogue.resident_length
    if side is None:
        return
    if -(-length // c.cta_tile[side]) != c.cluster[side]:
        yield (
            f"Rows of {length} are not {c.cluster[side]} tiles of {c.cta_tile[side]}. "
            "Choose cta_tile and cluster so that a cluster just covers a row."
        )
    if c.pair > 1 and c.cluster[side] > 1:
        yield "A pair cannot divide a row that the epilogue needs whole. Use schedule='cooperative'."
    if c.cluster[side] > 1 and any(
        reduction.is_resident and reduction.bytes not in (4, 8) for reduction in c.problem.epilogue.reductions
    ):
        yield "Blocks exchange only 32-bit and 64-bit values. Use a tile that covers a row."
    if c.cluster[side] > 1 and c.shares_tiles:
        yield "Blocks that hold one row together must finish it together. Leave out split_k."


def _threads(c: Config) -> Iterator[str]:
    if c.threads > MAX_BLOCK_THREADS:
        yield (
            f"A {_shape(c.cta_tile)} tile in parts of {_shape(c.warp_tile)} needs {c.threads} threads, "
            f"and a block has {MAX_BLOCK_THREADS}. Use a larger warp_tile."
        )
    if c.atom.is_simt:
        if c.accumulator_registers > min(
            SIMT_ACCUMULATOR_REGISTERS, REGISTERS_PER_SM // 2 // c.consumer_threads
        ):
            yield (
                f"{c.consumer_threads} threads would each hold {c.accumulator_registers} registers of sums. "
                "Use a smaller warp_tile or cta_tile."
            )
    elif c.registers > c.register_limit:
        yield (
            f"A warp_tile of {_shape(c.warp_tile)} needs about {c.registers} registers a thread, "
            f"{c.accumulator_registers} of them accumulators; a block of {c.threads} threads has "
            f"{c.register_limit}. Use a smaller {'cta_tile' if c.consumers > 1 else 'warp_tile or cta_tile'}."
        )


def _loads(c: Config) -> Iterator[str]:
    if c.atom.is_simt:  # threads load any tile
        return
    if c.problem.operands.prologue is not None and (
        c.atom.scales is not None or c.problem.mainloop.promotes or c.problem.epilogue.resident == c.rows
    ):
        yield "The registers that a prologue needs are taken. Use fuse='never'."
    for load in c.problem.operands.loads:
        side, rows = load.side, c.box_rows(load)
        name, sharers = (
            "k" if load.layout.k_major else "mn"[side],
            c.cluster[1 - side] if c.multicasts(load) else 1,
        )
        if not c.swizzle_bytes(load):
            tile, unit = (
                c.issued_tile if c.atom.reads_shared else c.cta_tile,
                SWIZZLE_WIDTHS_BYTES[0] * 8 // load.bits,
            )
            unit *= load.packing if load.layout.k_major else c.cta_tile[side] // c.held_length(side)
            yield (
                f"An operand that is contiguous along {name} needs a tile whose {name} is a multiple of "
                f"{unit}, not {tile['mnk'.index(name)]}."
            )
        if c.problem.features.has_tma and rows % (8 * sharers):
            yield (
                f"cluster={c.cluster} cannot share out a tile side of {rows} in multiples of 8. "
                f"Use a smaller cluster, or a side that is a multiple of {8 * sharers}."
            )
        if c.problem.features.has_tma and rows // sharers > TMA_MAX_BOX_SIDE and rows // sharers % 64:
            yield f"A tile side of {rows} takes several TMA boxes. Make it a multiple of {64 * sharers}."


def _memory(c: Config) -> Iterator[str]:
    gpu = c.problem.gpu
    most = min(MAX_STAGES, (gpu.smem_bytes_per_block - c.other_smem_bytes) // c.stage_bytes)
    if c.smem_bytes > gpu.smem_bytes_per_block:
        way_out = f"Use stages={most}" if most > 0 else "Use a smaller cta_tile"
        yield (
            f"{c.stages} stages of a {_shape(c.cta_tile)} tile need {c.stages * c.stage_bytes / 1024:g} KiB "
            f"of shared memory, and the epilogue {c.other_smem_bytes // 1024} more; {gpu.arch} has "
            f"{gpu.smem_bytes_per_block // 1024}. {way_out}."
        )
    if c.stages > MAX_STAGES and (c.has_producer or not c.atom.is_simt):
        yield f"stages={c.stages} is more than a ring can have. Use stages={most}."
