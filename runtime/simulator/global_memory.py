"""Global memory: the caller's bytes, and the order of accesses across a whole launch."""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Set
from dataclasses import dataclass

import numpy as np

from tilefuse.codegen.kernel_ir import Buffer
from tilefuse.runtime.simulator.clocks import AGENT, IN_FLIGHT, Actors, Clocks
from tilefuse.runtime.simulator.faults import Fault
from tilefuse.runtime.simulator.lanes import Array, Lanes
from tilefuse.runtime.simulator.report import Report


@dataclass(frozen=True, eq=False)
class HostMemory:
    """The memory behind a global buffer. Its real address decides what is aligned."""

    data: Array  # one-dimensional uint8: the whole span of the tensor
    origin: int = 0  # the offset in `data` of the element at index 0
    written: Array | None = None  # a bool for each byte, which a launch updates; None if all are written


class GridOrder:
    """Happens-before between clusters. They run one after another, and only counters order them."""

    clocks: Clocks  # of the running cluster

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._names: list[str] = []
        # What has been released to each counter: a clock for each cluster, by its place in `_starts`.
        self._counters: dict[int, dict[int, Array]] = {}
        # What the running cluster has acquired, with the stamp of the arrival that acquired it.
        self._acquired: list[tuple[int, dict[int, Array]]] = []

    def begin(self, clocks: Clocks, name: str) -> None:
        self.clocks = clocks
        self._starts.append(clocks.start)
        self._names.append(name)
        self._acquired = []

    def arrive(self, address: int, thread: Lanes) -> None:
        """Has one thread acquire from a counter and release to it."""
        running = len(self._starts) - 1
        counter = self._counters.setdefault(address, {})
        if running in counter:
            self.clocks.acquire(thread, counter[running])
        for stamp, clocks in self._acquired:
            if self.clocks.knows(thread, stamp):
                for cluster, clock in clocks.items():
                    counter[cluster] = np.maximum(counter.get(cluster, 0), clock)
        others = {cluster: clock for cluster, clock in counter.items() if cluster != running}
        self._acquired.append((self.clocks.tick() + int(thread.threads[0]), others))
        counter[running] = self.clocks.release(thread)

    def is_foreign(self, stamps: Array) -> Array:
        foreign: Array = (stamps != 0) & (stamps & ~IN_FLIGHT < self.clocks.start)
        return foreign

    def unordered(self, stamps: Array, actors: Actors) -> Array | None:
        """Which stamps, from any cluster, do not happen before the next access. See `Clocks.unordered`."""
        if not np.count_nonzero(stamps):
            return None
        foreign = self.is_foreign(stamps)
        late = self.clocks.unordered(np.where(foreign, 0, stamps), actors)
        if not np.count_nonzero(foreign):
            return late
        owners = np.searchsorted(self._starts, stamps & ~IN_FLIGHT, side="right") - 1
        for stamp, clocks in reversed(self._acquired):
            unaware = self.clocks.unordered(np.full(actors.warps.shape, stamp), actors)
            for cluster in clocks.keys() & np.unique(owners[foreign]).tolist():
                covered = (owners == cluster) & (clocks[cluster][stamps & AGENT] >= stamps)
                foreign &= ~covered if unaware is None else ~covered | unaware
            if not np.count_nonzero(foreign):
                return late
        return foreign if late is None else foreign | late

    def describe(self, stamp: int) -> str:
        cluster = bisect.bisect_right(self._starts, stamp & ~IN_FLIGHT) - 1
        return f"{self.clocks.describe(stamp)} in {self._names[cluster]}"


class _History:
    """Who last touched each cell of a range of host memory that the kernel writes."""

    def __init__(self, start: int, stop: int, cell_bytes: int) -> None:
        self.cell_bytes = cell_bytes
        self.first_cell = start // cell_bytes
        count = stop // cell_bytes - self.first_cell + 1
        self.writes = np.zeros(count, np.int64)
        # The last reader and one other: if there are two, one of them is not the next writer.
        self.reads = np.zeros(count, np.int64)
        self.other_reads = np.zeros(count, np.int64)

    def cells(self, addresses: Array, width: int) -> Array:
        first: Array = (addresses // self.cell_bytes - self.first_cell)[:, None]
        return first if width == self.cell_bytes else first + np.arange(width // self.cell_bytes)


class GlobalBuffer:
    """A buffer in global memory. Offsets are in bytes from the element at index 0, one for each access."""

    def __init__(self, buffer: Buffer, memory: HostMemory, order: GridOrder, report: Report) -> None:
        data, written = memory.data, memory.written
        if data.dtype != np.uint8 or data.ndim != 1 or not data.flags.c_contiguous:
            raise Fault(f"the memory of {buffer.name} must be a contiguous, one-dimensional uint8 array")
        if written is not None and (written.dtype != np.bool_ or written.shape != data.shape):
            raise Fault(f"`written` of {buffer.name} must hold a bool for each of its {len(data)} bytes")
        self.buffer, self.memory, self.order, self.report = buffer, memory, order, report
        self.start: int = data.ctypes.data
        self.stop = self.start + len(data)
        self.address = self.start + memory.origin
        self.history: _History | None = None

    def _units(self, array: Array, width: int) -> Array:
        """The aligned runs of `width` bytes, as rows."""
        skip = -self.start % width
        return array[skip : skip + (len(array) - skip) // width * width].reshape(-1, width)

    def _locate(self, offsets: Array, width: int) -> Array:
        """Finds the accessed rows of `_units`, and checks bounds and alignment."""
        low, high = int(offsets.min()), int(offsets.max())
        first, end = self.start - self.address, self.stop - self.address
        if low < first or high + width > end:
            size = self.buffer.dtype.bytes
            raise Fault(
                f"out of bounds: {width} bytes at {self._element(low if low < first else high)}, whose "
                f"elements run from {first // size} to {end // size - 1}"
            )
        positions: Array = offsets + (self.memory.origin - -self.start % width)
        if np.count_nonzero(positions & (width - 1)):
            raise Fault(f"misaligned: {width} bytes at {self._element(offsets[positions % width != 0][0])}")
        return positions // width

    def _element(self, offset: int) -> str:
        return f"{self.buffer.name}[{offset // self.buffer.dtype.bytes}]"

    def _fetch(self, offsets: Array, width: int) -> Array:
        rows = self._locate(offsets, width)
        if self.memory.written is not None:
            written = self._units(self.memory.written, width).take(rows, axis=0)
            if not written.all():
                offset = offsets[~written.all(axis=1)][0]
                raise Fault(f"read of unwritten global memory at {self._element(offset)}")
        self.report.global_bytes_read[self.buffer.name] += len(offsets) * width
        return self._units(self.memory.data, width).take(rows, axis=0)

    def read(self, offsets: Array, width: int, actors: Actors, stamps: Array | int) -> Array:
        data = self._fetch(offsets, width)
        if (history := self.history) is not None:
            cells = history.cells(offsets + self.address, width)
            self._require_order(offsets, history.writes[cells], actors, "read", "write")
            before = history.reads[cells]
            if np.count_nonzero(before):
                other = (before != 0) & (before & AGENT != stamps & AGENT) | self.order.is_foreign(before)
                history.other_reads[cells[other]] = before[other]
            history.reads[cells] = stamps
            lost = history.reads[cells] != stamps
            if np.count_nonzero(lost):
                history.other_reads[cells[lost]] = np.broadcast_to(stamps, lost.shape)[lost]
        return data

    def write(self, offsets: Array, data: Array, actors: Actors, stamps: Array | int) -> None:
        width, history = data.shape[1], self._writable()
        rows, units = self._locate(offsets, width), self._units(self.memory.data, width)
        cells = history.cells(offsets + self.address, width)
        before = history.writes[cells]
        if np.count_nonzero(before):
            # Replicas in one block may store the same bytes. In a cluster they could be two blocks.
            clocks = self.order.clocks
            ranks = (before & AGENT) // (32 * clocks.warps_per_block)
            same_block = (ranks == actors.warps // clocks.warps_per_block) & ~self.order.is_foreign(before)
            repeated = same_block & (units[rows] == data).all(axis=1, keepdims=True)
            self._require_order(offsets, np.where(repeated, 0, before), actors, "write", "write")
        for reads in (history.reads, history.other_reads):
            before = reads[cells]
            if np.count_nonzero(before):
                self._require_order(offsets, before, actors, "write", "read")
                reads[cells] = 0
        history.writes[cells] = stamps
        units[rows] = data
        lost = units.take(rows, axis=0) != data
        if np.count_nonzero(lost):
            element = self._element(offsets[lost.any(axis=1)][0])
            raise Fault(
                f"race on {element}: this statement writes different values to it", actors.thread_at(lost)
            )
        if self.memory.written is not None:
            self._units(self.memory.written, width)[rows] = True
        self.report.global_bytes_written[self.buffer.name] += data.size

    def increment(self, offset: int, last: int, thread: Lanes) -> int:
        """Runs `atom.acq_rel.gpu.inc.u32`. Atomic accesses do not race with each other."""
        offsets, history = np.array([offset]), self._writable()
        old = int(self._fetch(offsets, 4).view(np.uint32)[0, 0])
        self.order.arrive(self.address + offset, thread)
        writes = history.writes[history.cells(offsets + self.address, 4)]
        self._require_order(offsets, writes, Actors.each(thread), "atomic", "write")
        position = self.memory.origin + offset
        self.memory.data[position : position + 4].view(np.uint32)[0] = 0 if old >= last % 2**32 else old + 1
        self.report.global_bytes_written[self.buffer.name] += 4
        return old

    def _writable(self) -> _History:
        if self.history is None or self.buffer.read_only or not self.memory.data.flags.writeable:
            raise Fault(f"write to {self.buffer.name}, which is read-only")
        return self.history

    def _require_order(self, offsets: Array, stamps: Array, actors: Actors, access: str, other: str) -> None:
        if (late := self.order.unordered(stamps, actors)) is not None:
            raise Fault(
                f"race on {self._element(offsets[late.any(axis=1)][0])}: nothing orders this {access} "
                f"after the {other} by {self.order.describe(int(stamps[late][0]))}",
                actors.thread_at(late),
            )


def track_overlaps(
    buffers: Mapping[Buffer, GlobalBuffer], narrowest: Mapping[Buffer, int], written: Set[Buffer]
) -> None:
    """Gives one history to each set of overlapping buffers of which any is written."""
    groups: list[list[GlobalBuffer]] = []
    for bound in sorted(
        (buffers[buffer] for buffer in narrowest if buffer in buffers), key=lambda b: b.start
    ):
        if not groups or bound.start >= max(member.stop for member in groups[-1]):
            groups.append([])
        groups[-1].append(bound)
    for group in groups:
        if any(member.buffer in written for member in group):
            cell_bytes = min(narrowest[member.buffer] for member in group)
            history = _History(group[0].start, max(member.stop for member in group), cell_bytes)
            for member in group:
                member.history = history
