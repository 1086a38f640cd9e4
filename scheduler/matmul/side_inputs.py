"""What an epilogue reads beside the product: rows, columns and whole matrices."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import ZERO
from tilefuse.fusion.ir.memory import global_view
from tilefuse.fusion.ir.nodes import Copy, Element, Pointwise, broadcast_index
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.schedule.domain import IterDomain
from tilefuse.fusion.schedule.parallel import MemoryType
from tilefuse.fusion.schedule.parallel import ParallelType as P
from tilefuse.fusion.schedule.primitives import SWIZZLE_WIDTHS_BYTES
from tilefuse.scheduler.matmul.roles import Roles


@dataclass(frozen=True, eq=False)
class SideInput:
    """A tensor from memory, of which the `ops` all read the same element for one of the accumulator's."""

    tv: TensorView
    ops: list[TensorView]
    # If TMA can load it in tiles: for each axis of the accumulator, the places of the axes that it merges.
    merges: list[list[int]] | None


def side_inputs(roles: Roles) -> list[SideInput]:
    tensors, path = roles.mma.fusion.tensors, {*roles.mmas, *roles.epilogue}
    loaded: set[TensorView] = set()
    for tv in tensors:
        if tv not in path and (tv.memory is not None or not loaded.isdisjoint(tv.operands)):
            loaded.add(tv)

    # Work on a whole matrix, as in `beta * c`, is left to each element: the matrix is the input.
    places: dict[
        TensorView, dict[Element, TensorView]
    ] = {}  # each with an op of the path that reads it there
    readers: dict[tuple[int, Element], SideInput] = {}
    for op in reversed(tensors):
        if op in roles.full and isinstance(op.definition, Pointwise) and not loaded.isdisjoint(op.operands):
            places[op] = {roles.axis_map.element(op): op}
        elif not all(reader in places and reader.extents == op.extents for reader in op.consumers):
            places.pop(op, None)  # it is read elsewhere too
        for tv in filter(loaded.__contains__, dict.fromkeys(op.operands) if op in places else ()):
            if isinstance(tv.definition, Pointwise) and tv.extents == op.extents:
                places.setdefault(tv, {}).update(places[op])
            elif len(places[op]) == 1:
                ((element, on_path),) = places[op].items()
                key = id(tv), broadcast_index(tv, element)
                if key not in readers:
                    readers[key] = SideInput(tv, [], _merges(roles, tv, on_path))
                readers[key].ops.append(op)
    return list(reversed(readers.values()))


def _merges(roles: Roles, tv: TensorView, op: TensorView) -> list[list[int]] | None:
    if op not in roles.full or (op not in roles.held and roles.reader_of(op) is None):
        return None
    view, found = global_view(tv), roles.axis_map.reshaping(op)
    if view is None or found is None or found.splits or tv.extents != op.extents or tv.dtype.bytes > 4:
        return None
    merges = [[op.axes.index(part) for part in found.merges.get(axis, [])] for axis in roles.mma.axes]
    strides = view.strides
    pairs = (pair for places in merges for pair in itertools.pairwise(places))
    if any(strides[outer] != strides[inner] * view.shape[inner] for outer, inner in pairs):
        return None
    flat = replace(
        view, shape=roles.mma.extents, strides=tuple(strides[p[-1]] if p else ZERO for p in merges)
    )
    m, n = (flat.strides[roles.mma.axes.index(side)] for side in roles.sides)
    fits_tma = tv.fusion.gpu.tma_reaches and flat.tma_obstacle() is None
    return merges if m != 0 and m != 1 and n == 1 and fits_tma else None


def prefetch(side: SideInput, roles: Roles, tile: IterDomain) -> tuple[TensorView, SideInput]:
    """Has TMA load a tile of the input to shared memory. Returns that, and the input as read from there."""
    assert side.merges is not None
    matrix = side.tv.merge_axes(side.merges, consumers=side.ops)  # it has the accumulator's axes
    (back,) = matrix.consumers
    shared = matrix.cache_after(Copy.Tma, name=f"{side.tv.name}_smem")
    shared.set_memory_type(MemoryType.Shared)
    rows, columns = roles.inline_in_tile(shared, tile)
    if roles.mma.axes.index(roles.sides[0]) > roles.mma.axes.index(roles.sides[1]):
        rows, columns = columns, rows
    width = math.gcd(columns.extent.lo * shared.dtype.bytes, SWIZZLE_WIDTHS_BYTES[-1])
    box, columns = shared.split(columns, width // shared.dtype.bytes, name="box")
    shared.set_allocation_domain([box, rows, columns])
    shared.swizzle(width)
    shared.reorder([box, rows, columns])
    shared.parallelize({box: P.Unroll, rows: P.Bulk, columns: P.Bulk})
    return shared, SideInput(back, side.ops, side.merges)


def cache(side: SideInput, reader: TensorView, piece: IterDomain, run: IterDomain | None) -> None:
    """Loads a piece's part of the input before any of it is needed. A row or a column is loaded only once.

    `run` is a thread's neighbouring columns, which one access moves if it can.
    """
    view = global_view(side.tv)
    name = f"{(side.tv if view is None else view.base).name}_piece"
    tv = side.tv.cache_after(consumers=side.ops, name=name)
    if run not in tv.inline_at(reader, piece):
        return
    assert tv.window is not None and run is not None
    is_one_access, width = side.merges is not None and run.extent == 2, run.extent.lo
    if view is not None and view.base.memory is not None:
        address = view.offset + algebra.dot(tv.window.index, view.strides)
        start = algebra.substitute(address, {run.var: ZERO})
        is_aligned = (
            start.divisor % width == 0 and view.base.memory.alignment >= width * view.base.dtype.bytes
        )
        is_one_access = address - start == run.var and is_aligned
    if is_one_access:
        tv.parallelize({run: P.Vectorize})
