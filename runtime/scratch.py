"""Scratch that holds zeros at launch. Kernels leave it so, and therefore it is cleared only once."""

from __future__ import annotations

import threading
from collections import defaultdict
from functools import cache

from cuda.bindings import driver as cu

from tilefuse.runtime import driver, lifetimes

ALIGNMENT = 256
_CHUNK_BYTES = 2 << 20  # the driver's granularity; it holds the counters of about a thousand launches
MAX_STREAMS = 256  # twice what PyTorch's pool of streams holds


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


class ZeroedArena:
    """Zeroed scratch, with a slice for each stream. A stream's launches run in turn, so they share it.

    Nothing tells us when a stream has ended, so its slice is never given back, and only so many get one.
    A captured launch gets a slice of its own, because its graph may be replayed on any stream at any time.
    That slice is used again once the graph has ended.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._next = self._end = 0
        self._of_streams: dict[int | None, tuple[int, int]] = {}  # an address and a size, by the stream's id
        self._of_graphs: dict[lifetimes.Graph, list[tuple[int, int]]] = {}
        self._free: defaultdict[int, list[int]] = defaultdict(list)  # addresses, by size

    def get(self, nbytes: int, stream: int, is_captured: bool) -> int | None:
        """The address of zeros, or None if too many streams have come. The card must be current."""
        if is_captured:
            return self._lend(_slice_bytes(nbytes), lifetimes.graph_of(stream))
        # A handle may be that of a destroyed stream whose kernels still run, or name a stream in each thread.
        key = None if stream in driver.DEFAULT_STREAMS else int(driver.call(cu.cuStreamGetId, stream))
        address, size = self._of_streams.get(key, (0, 0))
        if size < nbytes:
            if not size and key is not None and len(self._of_streams) >= MAX_STREAMS:
                return None
            size = _slice_bytes(nbytes)  # so all the outgrown slices together are smaller than this one
            with self._lock:
                address = self._take(size)
            self._of_streams[key] = address, size
        return address

    def _lend(self, size: int, graph: lifetimes.Graph) -> int:
        with self._lock:
            if graph not in self._of_graphs:
                for ended in [other for other in self._of_graphs if other.has_ended()]:
                    for address, its_size in self._of_graphs.pop(ended):
                        self._free[its_size].append(address)
            address = self._take(size)
            self._of_graphs.setdefault(graph, []).append((address, size))
            return address

    def _take(self, size: int) -> int:
        if self._free[size]:
            return self._free[size].pop()
        if self._next + size > self._end:
            chunk = max(size, _CHUNK_BYTES)
            self._next = _allocate_zeros(chunk)
            self._end = self._next + chunk
        self._next += size
        return self._next - size


def _slice_bytes(nbytes: int) -> int:
    return max(ALIGNMENT, 1 << (nbytes - 1).bit_length())


def _allocate_zeros(nbytes: int) -> int:
    # A stream of its own keeps the clearing out of any graph, and does not wait for the user's work.
    with driver.outside_capture():
        address = int(driver.call(cu.cuMemAlloc, nbytes))
        stream = driver.call(cu.cuStreamCreate, int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        try:
            driver.call(cu.cuMemsetD8Async, address, 0, nbytes, stream)
            driver.call(cu.cuStreamSynchronize, stream)
        finally:
            cu.cuStreamDestroy(stream)
    return address


@cache
def arena(card: driver.Card) -> ZeroedArena:
    return ZeroedArena()
