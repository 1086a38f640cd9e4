"""A register buffer, for all the threads of a crew."""

from __future__ import annotations

import copy

import numpy as np

from tilefuse.codegen.kernel_ir import Buffer
from tilefuse.runtime.simulator.faults import Fault
from tilefuse.runtime.simulator.lanes import Array, Integers, Lanes


class Registers:
    """One buffer of registers.

    Reads and writes take an element index, and one row of elements for each active thread.
    """

    def __init__(self, buffer: Buffer, threads: int) -> None:
        self.buffer = buffer
        self.values = np.zeros((threads, buffer.size), buffer.dtype.numpy)
        self.written = np.zeros((threads, buffer.size), np.bool_)
        self.written_by_all = bytearray(buffer.size)  # spares the look at `written` in most reads

    def part(self, span: slice) -> Registers:
        part = copy.copy(self)
        part.values, part.written = self.values[span], self.written[span]
        part.written_by_all = self.written_by_all.copy()
        return part

    def _place(self, lanes: Lanes, index: Integers, count: int) -> tuple[Array | slice, Array | slice]:
        place: tuple[Array | slice, Array | slice]
        if isinstance(index, np.ndarray):
            own = lanes.pick(index)
            low, high = own.min(), own.max()
            place = lanes.index[:, None], own[:, None] + np.arange(count)
        else:
            low = high = index
            place = lanes.rows, slice(index, index + count)
        if low < 0 or high + count > self.buffer.size:
            name, wrong = self.buffer.name, low if low < 0 else high + count - 1
            raise Fault(f"out of bounds: {name}[{wrong}], of {self.buffer.size} registers")
        return place

    def read(self, lanes: Lanes, index: Integers, count: int) -> Array:
        place = self._place(lanes, index, count)
        if isinstance(index, np.ndarray) or 0 in self.written_by_all[index : index + count]:
            written = self.written[place]
            if np.count_nonzero(written) < written.size:
                row, column = np.argwhere(~written)[0]
                element = f"{self.buffer.name}[{lanes.pick(index)[row] + column}]"
                raise Fault(f"read of unwritten register {element}", int(lanes.threads[row]))
        return self.values[place].copy()

    def write(self, lanes: Lanes, index: Integers, values: Array, count: int) -> None:
        place = self._place(lanes, index, count)
        self.values[place] = values
        if isinstance(index, np.ndarray) or not lanes.full:
            self.written[place] = True
        elif 0 in self.written_by_all[index : index + count]:
            self.written[place] = True
            self.written_by_all[index : index + count] = b"\1" * count
