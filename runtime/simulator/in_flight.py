"""Asynchronous work that is retired in groups: cp.async, TMA stores and wgmma.

Its bytes move when it is issued, but what it touches stays off limits until a wait retires it. So a kernel
that passes cannot tell at which moment in between the work was done.
"""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

import numpy as np

from tilefuse.codegen.kernel_ir import Buffer
from tilefuse.runtime.simulator.clocks import AGENT, Clocks
from tilefuse.runtime.simulator.faults import Fault
from tilefuse.runtime.simulator.lanes import Array, Integers, Lanes


class PendingCopy(NamedTuple):
    """One statement's copies, with a row for each thread that has yet to wait for its own."""

    buffer: Buffer
    history: Array  # the stamps of shared memory, of which `cells` are held
    cells: Array
    stamps: Array
    groups: Array


class CopyGroups:
    """Each thread's committed groups of one kind of copy."""

    def __init__(self, clocks: Clocks) -> None:
        self._clocks = clocks
        self._committed = np.zeros(clocks.first_warp_agent, np.int64)
        self.copies: list[PendingCopy] = []

    def add(self, buffer: Buffer, history: Array, cells: Array, stamps: Array) -> None:
        self.copies.append(PendingCopy(buffer, history, cells, stamps, self._committed[stamps[:, 0] & AGENT]))

    def commit(self, lanes: Lanes) -> None:
        self._committed[lanes.threads] += 1

    def wait(self, lanes: Lanes, pending: int) -> None:
        """Retires copies, which become ordinary accesses that their threads make now."""
        retired = np.zeros_like(self._committed)
        retired[lanes.threads] = self._committed[lanes.threads] - pending
        self._retire(retired)

    def hand_over(self, lanes: Lanes, agent: int) -> int:
        """Retires all of the threads' copies as accesses of another agent. Returns their stamp."""
        retired = np.zeros_like(self._committed)
        retired[lanes.threads] = self._committed[lanes.threads] + 1
        return self._retire(retired, agent) + agent

    def _retire(self, retired: Array, agent: int | None = None) -> int:
        now, copies, self.copies = self._clocks.tick(), self.copies, []
        for buffer, history, cells, stamps, groups in copies:
            done = groups < retired[stamps[:, 0] & AGENT]
            count = np.count_nonzero(done)
            if count < len(done):
                left = ~done if count else slice(None)
                self.copies.append(PendingCopy(buffer, history, cells[left], stamps[left], groups[left]))
            if count:
                cells, stamps = cells[done], stamps[done]
                held = history[cells]
                history[cells] = np.where(held == stamps, now + (agent or stamps & AGENT), held)
        return now


class WgmmaOperand(NamedTuple):
    """The registers of a wgmma."""

    key: int  # the identity of their buffer
    start: int
    stop: int
    shape: str | None  # of the instruction, if they are its accumulator

    def overlaps(self, key: int, start: int, stop: int) -> bool:
        return key == self.key and start < self.stop and self.start < stop


class WgmmaQueue:
    """A crew's wgmmas, and which registers ordinary instructions have touched since the last fence."""

    def __init__(self) -> None:
        self.open: set[WgmmaOperand] = set()
        self.groups: deque[tuple[int, set[WgmmaOperand]]] = deque()  # with the time of their commit
        self._touched: set[tuple[int, int, int]] | None = None  # None before the first fence

    @property
    def busy(self) -> bool:
        return bool(self.open) or any(operands for _, operands in self.groups)

    def _in_flight(self) -> set[WgmmaOperand]:
        return self.open.union(*(operands for _, operands in self.groups))

    def fence(self) -> None:
        self._touched = set()

    def touch(self, buffer: Buffer, lanes: Lanes, index: Integers, count: int) -> None:
        """Notes an ordinary access to registers."""
        if self._touched is None:
            return
        if isinstance(index, np.ndarray):
            own = lanes.pick(index)
            index, count = int(own.min()), int(own.max() - own.min()) + count
        span = id(buffer), index, index + count
        self._touched.add(span)
        if (self.open or self.groups) and any(operand.overlaps(*span) for operand in self._in_flight()):
            raise Fault(
                f"missing wgmma wait: {buffer.name}[{index}] belongs to a wgmma that is still in flight"
            )

    def issue(self, buffer: Buffer, index: int, count: int, shape: str | None) -> None:
        operand = WgmmaOperand(id(buffer), index, index + count, shape)
        if self._touched is None or any(operand.overlaps(*span) for span in self._touched):
            raise Fault(
                f"missing wgmma fence: none lies between this wgmma and earlier uses of {buffer.name}"
            )
        for other in self._in_flight():
            both_read = shape is None and other.shape is None
            if other != operand and not both_read and other.overlaps(*operand[:3]):
                raise Fault(f"missing wgmma wait: a wgmma in flight uses {buffer.name} in another shape")
        self.open.add(operand)

    def commit(self, time: int) -> None:
        self.groups.append((time, self.open))
        self.open = set()

    def wait(self, pending: int) -> int:
        """The time up to which wgmmas have now finished, or 0 if none has."""
        time = 0
        while len(self.groups) > pending:
            time = self.groups.popleft()[0]
        return time
