"""Shared memory: where each buffer lies, its swizzle, and the stages of each pipeline."""

from __future__ import annotations

from collections import Counter

from tilefuse.codegen.analysis.storage import SWIZZLE_ROWS, swizzled
from tilefuse.codegen.kernel_ir import Buffer
from tilefuse.codegen.passes.rings import BarrierRing, Ring, StoreRing, ThreadRing
from tilefuse.fusion.dtypes import DataType
from tilefuse.fusion.index import algebra
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.target.gpu import VECTOR_BYTES
from tilefuse.view.markup import Content, Markup, row, table, tag
from tilefuse.view.subject import Subject, operation

_PIECES_IN_A_LINE = 8  # of 16 bytes, over the 32 banks
_COLORS = 8


def _bytes(buffer: Buffer) -> int:
    return buffer.size * buffer.dtype.bytes


def _owners(subject: Subject) -> dict[Buffer, TensorView]:
    """The tensor in each buffer. The others are barriers and scratch."""
    stored = {(tv.name, chip.buffer.size): tv for tv, chip in subject.context.on_chip.items()}
    found = ((buffer, stored.get((buffer.name, buffer.size))) for buffer in subject.kernel.shared)
    return {buffer: tv for buffer, tv in found if tv is not None}


def _swizzle(width: int, tensors: list[TensorView]) -> Markup:
    """Draws a swizzle, as computed by the function that indexes the kernel's buffers."""
    per_row = width // VECTOR_BYTES
    places = {
        algebra.evaluate(swizzled(algebra.expr(piece * VECTOR_BYTES), width, DataType.Int8), {}): piece
        for piece in range(SWIZZLE_ROWS * per_row)
    }
    cells = [
        tag(f"span.c{piece % per_row}", tag("small", f"r{piece // per_row}"), f" {piece % per_row}")
        for _, piece in sorted(places.items())
    ]
    banks = (tag("i", f"{4 * n}\u2013{4 * n + 3}") for n in range(_PIECES_IN_A_LINE))
    return tag(
        "figure",
        tag("h3", f"{width}-byte swizzle of {', '.join(tv.name for tv in tensors)}"),
        tag("div.swizzle", banks, cells),
        tag(
            "figcaption.note",
            "Columns are banks. A cell is 16 bytes, with its row and its place in that row. "
            "One color is one column of the tile: its eight rows lie in different banks.",
        ),
    )


def draw_shared_memory(subject: Subject, conflicts: Counter[str] | None) -> Content:
    kernel, owners = subject.kernel, _owners(subject)
    if not kernel.shared:
        return tag("p", "This kernel uses none.")
    limit = subject.step.fusion.gpu.smem_bytes_per_block
    bars, rows = [], []
    swizzles: dict[int, list[TensorView]] = {}
    for n, (buffer, offset) in enumerate(kernel.shared.items()):
        tv, size = owners.get(buffer), _bytes(buffer)
        keys = None if tv is None else subject.keys([tv])
        stages = tv.pipeline.stages if tv is not None and tv.pipeline else 1
        width = 0 if tv is None else tv.swizzle_bytes
        if tv is not None and width:
            swizzles.setdefault(width, []).append(tv)
        color = f"c{3 * n % _COLORS}"
        place = f"left:{100 * offset / kernel.smem_bytes:.3f}%;width:{100 * size / kernel.smem_bytes:.3f}%"
        slots = [tag("span")] * stages
        bars.append(
            tag(f"div.{color}", slots, tag("b", buffer.name), style=place, data_t=keys, title=buffer.name)
        )
        layout = "\u00d7".join(str(axis.extent) for axis in tv.allocation) if tv is not None else buffer.size
        cells: list[Content] = [[tag(f"span.swatch.{color}"), buffer.name], f"{offset:,}", f"{size:,}"]
        cells += [f"{buffer.dtype.short} {layout}", str(stages), f"{width} B" if width else "none"]
        rows.append(row([*cells, "?" if conflicts is None else f"{conflicts[buffer.name]:,}"], data_t=keys))
    return [
        tag("div.map", bars),
        tag(
            "p.note",
            f"{kernel.smem_bytes:,} of the {limit:,} bytes that a block may have. Lines part the stages.",
        ),
        table(["Buffer", "Offset", "Bytes", "Box", "Stages", "Swizzle", "Conflicts"], rows),
        [_swizzle(width, tensors) for width, tensors in swizzles.items()],
    ]


def _slot(ring: Ring, slot: int) -> Markup:
    """What a slot holds in a steady iteration i."""
    ahead = slot - ring.in_flight
    state, text = "filling", "being filled"
    if ring.stages == 1:
        state, text = "reading", "filled, then read"
    elif isinstance(ring, StoreRing):
        ahead = slot + 1 - ring.stages
        state, text = ("flying", "being stored") if ahead else (state, text)
    elif ahead <= 0:
        state, text = ("flying", "MMA in flight") if ahead else ("reading", "being read")
    iteration = f"i{ahead:+}".replace("-", "\u2212") if ahead else "i"
    return tag(f"div.{state}", tag("b", iteration), tag("small", text))


def _pipeline(subject: Subject, ring: Ring) -> Markup:
    pipeline = ring.pipeline
    role, tensors = pipeline.producer, pipeline.tensors
    who = "the warps that compute" if role is None else f"{role.warps} producer warp(s)"
    how = ", ".join(dict.fromkeys(map(operation, tensors)))
    order = "It is in registers, and needs no barriers."
    if isinstance(ring, BarrierRing):
        order = "Each slot has a full and an empty mbarrier."
    elif isinstance(ring, ThreadRing):
        order = "Barriers of those warps keep the order."
    loop = f" along {ring.loop.name}" if ring.loop else ""
    readers = ", ".join(f"{reader.name} ({operation(reader)})" for reader in ring.readers)
    return tag(
        "figure",
        tag("h3", f"{', '.join(tv.name for tv in tensors)}: {ring.stages} stage(s){loop}"),
        tag("div.stages", (_slot(ring, slot) for slot in range(ring.stages)), data_t=subject.keys(tensors)),
        tag("figcaption.note", f"Filled by {who} ({how}), and read by {readers}. {order}"),
    )


def draw_pipelines(subject: Subject) -> Content:
    return [_pipeline(subject, ring) for ring in subject.rings] or tag("p", "This kernel has none.")
