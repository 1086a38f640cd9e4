"""One block's shared memory: its bytes, who last touched them, and bank conflicts."""

from __future__ import annotations

import functools
from typing import NoReturn

import numpy as np

from tilefuse.codegen.kernel_ir import Buffer, Kernel
from tilefuse.runtime.simulator.clocks import AGENT, IN_FLIGHT, Actors, Clocks
from tilefuse.runtime.simulator.faults import Fault
from tilefuse.runtime.simulator.lanes import Array, Lanes

BANK_BYTES = 4
WAVEFRONT_BYTES = 128
CHUNK_BYTES = 16  # the unit that a swizzle moves


def swizzled(addresses: Array, width: int) -> Array:
    """XORs address bits 7 and up into bits 4 and up: three bits for a width of 128, none for 0."""
    return addresses ^ ((addresses >> 3) & (width - CHUNK_BYTES)) if width else addresses


def excess_wavefronts(addresses: Array, lanes: Array, width: int) -> int:
    """The bank conflicts of accesses of `width` bytes, for lanes counted from the start of a warp."""
    return _excess_wavefronts(addresses.tobytes(), lanes.tobytes(), max(width, BANK_BYTES))


@functools.lru_cache(maxsize=1024)  # loops and blocks repeat the same few patterns
def _excess_wavefronts(addresses: bytes, lanes: bytes, width: int) -> int:
    per_phase = WAVEFRONT_BYTES // width
    phases = np.frombuffer(lanes, np.int64) // per_phase
    distinct = np.unique(phases << 32 | np.frombuffer(addresses, np.int64) // width)
    banks = (distinct >> 32) * per_phase + distinct % per_phase
    depths = np.bincount(banks, minlength=(phases[-1] + 1) * per_phase).reshape(-1, per_phase).max(axis=1)
    return int(np.maximum(depths - 1, 0).sum())


class SharedMemory:
    """A block's shared memory, tracked in cells as wide as the kernel's narrowest access."""

    def __init__(self, kernel: Kernel, cell_bytes: int, clocks: Clocks) -> None:
        self.offsets = kernel.shared
        self.cell_bytes = cell_bytes
        self.clocks = clocks
        size = -(-kernel.smem_bytes // CHUNK_BYTES) * CHUNK_BYTES
        self.data = np.full(size, 0xFF, np.uint8)
        self.writes = np.zeros(size // cell_bytes, np.int64)
        # For each kind of reader, a row of stamps for each warp: a write must follow all of them.
        self.reads: dict[str, Array] = {}

    def address(self, buffer: Buffer) -> int:
        if buffer not in self.offsets:
            raise Fault(f"{buffer.name} has no place in the kernel's shared memory")
        return self.offsets[buffer]

    def cells(self, buffer: Buffer, addresses: Array, width: int) -> Array:
        """The cells of accesses of `width` bytes, along a new last axis. Checks bounds and alignment."""
        start = self.address(buffer)
        low, high = int(addresses.min()) - start, int(addresses.max()) - start
        size = buffer.size * buffer.dtype.bytes
        if low < 0 or high + width > size:
            offset = low if low < 0 else high
            raise Fault(f"out of bounds: {width} bytes at byte {offset} of {buffer.name}, which has {size}")
        if np.count_nonzero(addresses & (width - 1)):
            address = addresses[addresses % width != 0][0]
            raise Fault(f"misaligned: {width} bytes of {buffer.name} at shared address {address}")
        first: Array = (addresses // self.cell_bytes)[..., None]
        return first if width == self.cell_bytes else first + np.arange(width // self.cell_bytes)

    def get(self, addresses: Array, width: int) -> Array:
        return self.data.reshape(-1, width).take(addresses // width, axis=0)

    def put(self, addresses: Array, data: Array) -> None:
        width = data.shape[-1]
        self.data.reshape(-1, width)[addresses // width] = data

    def check_read(self, buffer: Buffer, cells: Array, actors: Actors, *, async_proxy: bool = False) -> None:
        stamps = self.writes[cells]
        if np.count_nonzero(stamps) < stamps.size:
            raise Fault(f"read of unwritten shared memory at {self._element(buffer, cells, stamps == 0)}")
        self._require_order(buffer, "read", "write", cells, stamps, actors, async_proxy)

    def _require_order(
        self,
        buffer: Buffer,
        access: str,
        other: str,
        cells: Array,
        stamps: Array,
        actors: Actors,
        needs_fence: bool,
    ) -> None:
        """Checks that an access follows the `other` accesses that left `stamps`."""
        late = self.clocks.unordered(stamps, actors, async_proxy=needs_fence)
        if late is None:
            return
        if (racing := self.clocks.unordered(stamps, actors)) is not None:
            self._race(buffer, access, other, cells, stamps, racing, actors)
        raise Fault(
            f"missing proxy fence: {self._element(buffer, cells, late)} has no fence.proxy.async between the "
            f"{other} by {self.clocks.describe(_first(stamps, late))} and this {access}",
            actors.thread_at(late),
        )

    def readers(self, kind: str) -> Array:
        if kind not in self.reads:
            self.reads[kind] = np.zeros((self.clocks.warps_per_block, len(self.writes)), np.int64)
        return self.reads[kind]

    def read_by_warps(self, kind: str, cells: Array, warps: Array, first_agent: int) -> None:
        rows = warps % self.clocks.warps_per_block
        self.readers(kind)[rows, cells] = self.clocks.tick() + first_agent + warps

    def read_by_threads(self, buffer: Buffer, cells: Array, lanes: Lanes) -> None:
        clocks, actors = self.clocks, Actors.each(lanes)
        self.check_read(buffer, cells, actors)
        reads = self.readers("load").reshape(-1)
        places = actors.warps % clocks.warps_per_block * len(self.writes) + cells
        before, threads = reads[places], lanes.threads[:, None]
        reads[places] = stamps = clocks.tick() + threads
        # A cell that several lanes have read since their warp last met counts as read by the whole warp.
        several = reads[places] != stamps
        several |= (before > clocks.synced_at[actors.warps]) & (before & AGENT != threads)
        if np.count_nonzero(several):
            by_warp = np.broadcast_to(clocks.now + clocks.first_warp_agent + actors.warps, several.shape)
            reads[places[several]] = by_warp[several]

    def write(
        self, buffer: Buffer, cells: Array, actors: Actors, stamps: Array | int, *, async_proxy: bool = False
    ) -> None:
        """Checks and records a write. The caller moves the bytes."""
        self._require_order(buffer, "write", "write", cells, self.writes[cells], actors, async_proxy)
        for kind, reads in self.reads.items():
            before = reads.take(cells, axis=1)
            if np.count_nonzero(before):
                needs_fence = async_proxy and kind == "load"  # wgmma and TMA read through the async proxy
                self._require_order(buffer, "write", "read", cells, before, actors, needs_fence)
                reads[:, cells] = 0
        self.writes[cells] = stamps
        after = self.writes[cells]
        if np.count_nonzero(after != stamps):
            self._race(buffer, "write", "write", cells, after & ~IN_FLIGHT, after != stamps, actors)

    def _element(self, buffer: Buffer, cells: Array, wrong: Array) -> str:
        offset = _first(cells, wrong) * self.cell_bytes - self.offsets[buffer]
        return f"{buffer.name}[{offset // buffer.dtype.bytes}]"

    def _race(
        self,
        buffer: Buffer,
        access: str,
        other: str,
        cells: Array,
        stamps: Array,
        late: Array,
        actors: Actors,
    ) -> NoReturn:
        raise Fault(
            f"race on {self._element(buffer, cells, late)}: nothing orders this {access} after the {other} "
            f"by {self.clocks.describe(_first(stamps, late))}",
            actors.thread_at(late),
        )


def _first(values: Array, wrong: Array) -> int:
    return int(np.broadcast_to(values, wrong.shape)[wrong][0])
