"""The mbarrier object of the PTX manual."""

from __future__ import annotations

import numpy as np

from tilefuse.runtime.simulator.faults import Fault
from tilefuse.runtime.simulator.lanes import Array

MAX_COUNT = 2**20 - 1  # of arrivals, and of outstanding bytes in either direction


class Mbarrier:
    def __init__(self, name: str, arrivals: int, agent: int, initialized: int, blank: Array) -> None:
        if not 1 <= arrivals <= MAX_COUNT:
            raise Fault(f"mbarrier {name} expects {arrivals} arrivals, outside 1 to {MAX_COUNT}")
        self.name = name
        self.agent = agent  # of the TMA loads that report here
        self.initialized = initialized  # the stamp of `mbarrier.init`
        self.fenced = False  # whether TMA can see that it is initialized
        self.arrivals = self.missing = arrivals
        self.bytes = 0  # negative while bytes have landed that nobody expects yet
        self.phase = 0
        self.released = blank  # by all arrivals so far
        self.completed = blank  # by those of finished phases, which is what a wait acquires

    def arrive(self, count: int, clock: Array, expected_bytes: int = 0) -> None:
        if count > self.missing:
            raise Fault(f"{count} arrivals on mbarrier {self.name}, whose phase lacks only {self.missing}")
        self.released = np.maximum(self.released, clock)
        self.missing -= count
        self._add_bytes(expected_bytes)

    def publish(self, stamp: int) -> None:
        """Makes the asynchronous writes up to this stamp visible to those who wait for the phase."""
        self.released = self.released.copy()
        # TMA's writes need no proxy fence, so they go into both halves of the clock.
        own = self.released.reshape(2, -1)[:, self.agent]
        np.maximum(own, stamp, out=own)

    def complete_bytes(self, count: int, stamp: int) -> None:
        self.publish(stamp)
        self._add_bytes(-count)

    def _add_bytes(self, count: int) -> None:
        self.bytes += count
        if abs(self.bytes) > MAX_COUNT:
            raise Fault(f"mbarrier {self.name} counts {self.bytes} bytes, beyond its limit of {MAX_COUNT}")
        if self.missing == 0 and self.bytes == 0:
            self.phase, self.missing, self.completed = self.phase + 1, self.arrivals, self.released

    def __str__(self) -> str:
        lacks = f"{self.missing} of {self.arrivals} arrivals and {self.bytes} bytes"
        return f"mbarrier {self.name}, whose phase {self.phase} lacks {lacks}"
