"""Sets of threads that run a statement together."""

from __future__ import annotations

from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = "np.ndarray[Any, np.dtype[Any]]"
Integers: TypeAlias = Any  # an int if all active lanes agree, else an int64 array over all of a crew's lanes


class Lanes:
    """Some of a crew's threads. Threads and warps are numbered through the whole cluster."""

    def __init__(self, first: int, mask: Array) -> None:
        self.first = first
        self.mask = mask
        self.index = mask.nonzero()[0]
        self.count = len(self.index)
        self.full = self.count == len(mask)
        self.rows: Array | slice = slice(None) if self.full else self.index

    @cached_property
    def threads(self) -> Array:
        return self.index + self.first

    @cached_property
    def warp_of_thread(self) -> Array:
        return self.threads >> 5

    @cached_property
    def _per_warp(self) -> Array:
        return np.bincount(self.index >> 5, minlength=-(-len(self.mask) // 32))

    @cached_property
    def warps(self) -> Array:
        """The warps with at least one thread here."""
        return self._per_warp.nonzero()[0] + (self.first >> 5)

    @cached_property
    def whole_warps(self) -> Array:
        sizes = np.minimum(32, len(self.mask) - np.arange(0, len(self.mask), 32))
        return np.flatnonzero(self._per_warp == sizes) + (self.first >> 5)

    @cached_property
    def strays(self) -> list[int]:
        """The threads whose warp is here only in part."""
        if self.full or len(self.whole_warps) == len(self.warps):
            return []
        whole = set(self.whole_warps.tolist())
        return [thread for thread in self.threads.tolist() if thread >> 5 not in whole]

    def where(self, condition: Array) -> Lanes:
        mask = condition & self.mask
        return self if np.count_nonzero(mask) == self.count else Lanes(self.first, mask)

    def only(self, thread: int) -> Lanes:
        mask = np.zeros_like(self.mask)
        mask[thread - self.first] = True
        return Lanes(self.first, mask)

    def part(self, span: slice) -> Lanes:
        return Lanes(self.first + span.start, self.mask[span])

    def pick(self, value: Any) -> Array:
        """One entry for each thread here, from a uniform value or a vector over the crew."""
        if isinstance(value, np.ndarray):
            return value if self.full else value[self.index]
        return np.full(self.count, value)

    def spread(self, values: Array) -> Array:
        """The reverse of `pick`. Other threads get zero."""
        if self.full:
            return values
        result = np.zeros(len(self.mask), values.dtype)
        result[self.index] = values
        return result

    def simplify(self, value: Integers) -> Integers:
        """The value as one int, if the threads here agree."""
        if not isinstance(value, np.ndarray):
            return int(value)
        own = self.pick(value)
        if own[0] != own[-1] or own.tobytes() != own[:1].tobytes() * self.count:
            return value
        return int(own[0])

    def grouped(self, *values: Integers) -> list[tuple[Lanes, list[int]]]:
        """The threads, parted by the values that they hold."""
        simple = [self.simplify(value) for value in values]
        varying = next((value for value in simple if isinstance(value, np.ndarray)), None)
        if varying is None:
            return [(self, simple)]
        parts = (self.where(varying == key) for key in sorted(set(self.pick(varying).tolist())))
        return [group for part in parts for group in part.grouped(*simple)]
