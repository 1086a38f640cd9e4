"""Ordinary loads and stores by a crew's active threads, in any memory. Data are a row of bytes per thread."""

from __future__ import annotations

import numpy as np

from tilefuse.fusion.schedule.parallel import MemoryType
from tilefuse.runtime.simulator.clocks import Actors
from tilefuse.runtime.simulator.faults import INT32_LIMIT, Fault, require_int32
from tilefuse.runtime.simulator.global_memory import GlobalBuffer
from tilefuse.runtime.simulator.lanes import Array, Lanes
from tilefuse.runtime.simulator.machine import Crew, Pointer
from tilefuse.runtime.simulator.shared_memory import excess_wavefronts


def byte_offsets(pointer: Pointer, lanes: Lanes) -> Array:
    return lanes.pick(pointer.element) * pointer.buffer.dtype.bytes


def shared_addresses(crew: Crew, pointer: Pointer) -> Array:
    return byte_offsets(pointer, crew.active) + crew.block.shared.address(pointer.buffer)


def register_count(crew: Crew, pointer: Pointer, width: int, alignment: int) -> int:
    """How many elements make `width` bytes of registers. Checks their alignment."""
    buffer, element = pointer.buffer, pointer.element
    size = buffer.dtype.bytes
    if alignment > size:
        if isinstance(element, np.ndarray):
            element = int(np.bitwise_or.reduce(crew.active.pick(element)))
        if (element * size | buffer.alignment) % alignment:
            raise Fault(
                f"misaligned: these registers of {buffer.name} must start at a multiple of {alignment} bytes"
            )
    if width % size:
        raise Fault(f"misaligned: {width} bytes are only a part of an element of {buffer.name}")
    return width // size


def read_registers(crew: Crew, pointer: Pointer, width: int, alignment: int = 4) -> Array:
    buffer, element, registers = pointer
    if registers is None:
        raise Fault(f"{buffer.name} must be in registers")
    count = register_count(crew, pointer, width, alignment)
    crew.wgmmas.touch(buffer, crew.active, element, count)
    return registers.read(crew.active, element, count).view(np.uint8)


def write_registers(crew: Crew, pointer: Pointer, data: Array, alignment: int = 4) -> None:
    buffer, element, registers = pointer
    if registers is None:
        raise Fault(f"{buffer.name} must be in registers")
    count = register_count(crew, pointer, data.shape[1], alignment)
    crew.wgmmas.touch(buffer, crew.active, element, count)
    registers.write(crew.active, element, data.view(buffer.dtype.numpy), count)


def _locate_global(crew: Crew, pointer: Pointer, lanes: Lanes) -> tuple[GlobalBuffer, Array]:
    memory = crew.global_buffer(pointer.buffer, lanes)
    # In a smaller buffer, an index that overflows is also out of bounds.
    if memory.stop - memory.start >= INT32_LIMIT and crew.launch.kernel.index_bits == 32:
        require_int32(lanes.pick(pointer.element), f"the index into {pointer.buffer.name}")
    return memory, byte_offsets(pointer, lanes)


def read_global(crew: Crew, pointer: Pointer, width: int, lanes: Lanes) -> Array:
    stamps = crew.clocks.tick() + lanes.threads[:, None]
    memory, offsets = _locate_global(crew, pointer, lanes)
    return memory.read(offsets, width, Actors.each(lanes), stamps)


def write_shared(crew: Crew, pointer: Pointer, data: Array, stamps: Array) -> Array:
    """Writes to shared memory, and returns the cells that it wrote."""
    buffer, lanes, shared = pointer.buffer, crew.active, crew.block.shared
    addresses, width = shared_addresses(crew, pointer), data.shape[1]
    cells = shared.cells(buffer, addresses, width)
    shared.write(buffer, cells, Actors.each(lanes), stamps)
    shared.put(addresses, data)
    if excess := excess_wavefronts(addresses, lanes.index, width):
        crew.launch.report.store_conflicts[buffer.name] += excess
    return cells


def load(crew: Crew, pointer: Pointer, width: int) -> Array:
    buffer, lanes, shared = pointer.buffer, crew.active, crew.block.shared
    if buffer.memory is MemoryType.Local:
        return read_registers(crew, pointer, width, width)
    if buffer.memory is MemoryType.Global:
        return read_global(crew, pointer, width, lanes)
    addresses = shared_addresses(crew, pointer)
    shared.read_by_threads(buffer, shared.cells(buffer, addresses, width), lanes)
    if excess := excess_wavefronts(addresses, lanes.index, width):
        crew.launch.report.load_conflicts[buffer.name] += excess
    return shared.get(addresses, width)


def store(crew: Crew, pointer: Pointer, data: Array) -> None:
    buffer, lanes = pointer.buffer, crew.active
    if buffer.memory is MemoryType.Local:
        write_registers(crew, pointer, data, data.shape[1])
        return
    stamps = crew.clocks.tick() + lanes.threads[:, None]
    if buffer.memory is MemoryType.Global:
        memory, offsets = _locate_global(crew, pointer, lanes)
        memory.write(offsets, data, Actors.each(lanes), stamps)
    else:
        write_shared(crew, pointer, data, stamps)
