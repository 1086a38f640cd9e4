"""What the instructions that move data between threads, registers and memory do."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilefuse.codegen import ptx
from tilefuse.runtime.simulator import access, scalars
from tilefuse.runtime.simulator.clocks import IN_FLIGHT, Actors
from tilefuse.runtime.simulator.faults import Fault
from tilefuse.runtime.simulator.lanes import Array, Integers
from tilefuse.runtime.simulator.machine import Crew, Pointer
from tilefuse.runtime.simulator.shared_memory import excess_wavefronts

ROW_BYTES = 16  # of an 8x8 matrix


def copy_vector(crew: Crew, instruction: ptx.CopyVector, to: Pointer, source: Pointer) -> None:
    access.store(crew, to, access.load(crew, source, instruction.bytes))


def _read_or_zero(crew: Crew, source: Pointer, width: int, valid: Any) -> Array:
    """A row of bytes for each active lane."""
    reading = crew.active.where(np.asarray(valid != 0))
    data = np.zeros((len(crew.active.mask), width), np.uint8)
    if reading.count:
        data[reading.rows] = access.read_global(crew, source, width, reading)
    return data[crew.active.rows]


def load_or_zero(crew: Crew, instruction: ptx.LoadOrZero, to: Pointer, source: Pointer, valid: Any) -> None:
    access.write_registers(crew, to, _read_or_zero(crew, source, instruction.bytes, valid))


def cp_async(crew: Crew, instruction: ptx.CpAsync, to: Pointer, source: Pointer, valid: Any) -> None:
    active, data = crew.active, _read_or_zero(crew, source, instruction.bytes, valid)
    stamps = IN_FLIGHT + crew.clocks.tick() + active.threads[:, None]
    cells = access.write_shared(crew, to, data, stamps)
    crew.block.cp_asyncs.add(to.buffer, crew.block.shared.writes, cells, stamps)


def commit_cp_async(crew: Crew, _: ptx.CpAsyncCommit) -> None:
    crew.block.cp_asyncs.commit(crew.active)


def wait_for_cp_async(crew: Crew, instruction: ptx.CpAsyncWait) -> None:
    crew.block.cp_asyncs.wait(crew.active, instruction.pending)


def _matrix_rows(crew: Crew, pointer: Pointer, count: int) -> tuple[Array, Array, int]:
    """The addresses [warp, row] and cells of each warp's matrices, and their bank conflicts."""
    crew.require_whole_warps(of_32=True)
    addresses = access.shared_addresses(crew, pointer).reshape(-1, 32)[:, : 8 * count]
    cells = crew.block.shared.cells(pointer.buffer, addresses, ROW_BYTES).reshape(len(addresses), -1)
    return addresses, cells, excess_wavefronts(addresses, np.arange(addresses.size), ROW_BYTES)


def load_matrix(crew: Crew, instruction: ptx.LoadMatrix, to: Pointer, rows: Pointer) -> None:
    """Runs `ldmatrix`: from each matrix, lane l gets the elements 2 * (l % 4) and the next of row l // 4."""
    shared, count, warps = crew.block.shared, instruction.count, crew.active.warps[:, None]
    addresses, cells, excess = _matrix_rows(crew, rows, count)
    shared.check_read(rows.buffer, cells, Actors(warps))
    shared.read_by_warps("load", cells, warps, crew.clocks.first_warp_agent)
    if excess:
        crew.launch.report.load_conflicts[rows.buffer.name] += excess
    matrices = shared.get(addresses, ROW_BYTES).view(np.uint16).reshape(-1, count, 8, 8)
    if instruction.transpose:
        matrices = np.ascontiguousarray(matrices.swapaxes(2, 3))
    words = np.ascontiguousarray(matrices.view(np.uint32).reshape(-1, count, 32).swapaxes(1, 2))
    access.write_registers(crew, to, words.reshape(-1, count).view(np.uint8))


def store_matrix(crew: Crew, instruction: ptx.StoreMatrix, rows: Pointer, source: Pointer) -> None:
    shared, count, warps = crew.block.shared, instruction.count, crew.active.warps[:, None]
    addresses, cells, excess = _matrix_rows(crew, rows, count)
    ordered = np.sort(addresses, axis=1)
    if np.count_nonzero(ordered[:, 1:] == ordered[:, :-1]):
        raise Fault(f"race on {rows.buffer.name}: two rows of this stmatrix have the same address")
    shared.write(rows.buffer, cells, Actors(warps), crew.clocks.tick() + crew.clocks.first_warp_agent + warps)
    if excess:
        crew.launch.report.store_conflicts[rows.buffer.name] += excess
    words = access.read_registers(crew, source, 4 * count).view(np.uint32).reshape(-1, 32, count)
    matrices = np.ascontiguousarray(words.swapaxes(1, 2)).view(np.uint16).reshape(-1, count, 8, 8)
    if instruction.transpose:
        matrices = np.ascontiguousarray(matrices.swapaxes(2, 3))
    shared.put(addresses, matrices.view(np.uint8).reshape(*addresses.shape, ROW_BYTES))


def narrow(crew: Crew, instruction: ptx.Narrow, to: Pointer, source: Pointer) -> None:
    values = access.read_registers(crew, source, 4 * instruction.count).view(np.float32)
    access.write_registers(crew, to, scalars.cast(values, instruction.dtype).view(np.uint8))


def shuffle_xor(crew: Crew, _: ptx.ShuffleXor, value: Any, mask: Integers) -> Any:
    crew.require_whole_warps(of_32=True)
    if not isinstance(value, np.ndarray):
        return value
    return value.take(np.arange(len(value)) ^ (mask & 31), mode="clip")


def pin(crew: Crew, instruction: ptx.Pin, pointer: Pointer) -> None:
    """Checks that the registers exist. A pin emits no code, so it neither reads nor writes."""
    buffer = pointer.buffer
    end = int(np.max(pointer.element)) * buffer.dtype.bytes + 4 * instruction.words
    if pointer.registers is None or end > buffer.size * buffer.dtype.bytes:
        raise Fault(f"out of bounds: {buffer.name} does not have {instruction.words} registers from there")
