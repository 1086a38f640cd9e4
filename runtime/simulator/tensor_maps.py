"""Tensor maps: the driver's limits, and the elements that a box covers."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from tilefuse.codegen.kernel_ir import TensorMap
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import Expr, Var
from tilefuse.fusion.target import gpu
from tilefuse.runtime.simulator.faults import INT32_LIMIT, Fault
from tilefuse.runtime.simulator.lanes import Array

ALIGNMENT_BYTES = 16
MAX_EXTENT = 2**31  # the driver takes twice that, but no coordinate reaches the rest
MAX_STRIDE_BYTES = 2**40
IM2COL_MAX_PIXELS = 1024
IM2COL_MAX_STEP = 8
IM2COL_BITS = {3: 16, 4: 8, 5: 5}  # of a corner or of a tap's offset, by the map's rank


class EncodedMap:
    """A map with its sizes filled in. Offsets are in bytes from the buffer's element 0."""

    def __init__(self, source: TensorMap, sizes: Mapping[Var, int], buffer_address: int) -> None:
        def evaluate(exprs: Sequence[Expr]) -> list[int]:
            return [int(algebra.evaluate(algebra.expr(e), sizes)) for e in exprs]

        self.name, self.buffer, self.box = source.name, source.buffer, source.box
        self.swizzle_bytes, self.rounds_to_tf32 = source.swizzle_bytes, source.rounds_to_tf32
        self.element_bytes = source.buffer.dtype.bytes
        self.offset, *self.strides = (
            n * self.element_bytes for n in evaluate([source.offset, *source.strides])
        )
        self.shape = evaluate(source.shape)
        self.rank = len(self.shape)
        self.box_bytes = math.prod(self.box) * self.element_bytes
        self.box = source.encoded_box(self.shape)
        self.is_im2col = source.im2col is not None
        self._check(buffer_address + self.offset)
        if (window := source.im2col) is not None:
            self.lower, self.upper, self.steps = map(evaluate, (window.lower, window.upper, window.steps))
            self._check_window()

    def _require(self, holds: bool, rule: str) -> None:
        if not holds:
            raise Fault(f"tensor map {self.name} of {self.buffer.name}: {rule}")

    def _check(self, address: int) -> None:
        require, swizzle = self._require, self.swizzle_bytes
        require(
            1 <= self.rank <= gpu.TMA_MAX_RANK, f"its rank is {self.rank}, outside 1 to {gpu.TMA_MAX_RANK}"
        )
        require(len(self.strides) == self.rank, f"{len(self.strides)} strides for {self.rank} axes")
        require(
            len(self.box) == (2 if self.is_im2col else self.rank), f"the box {self.box} has the wrong rank"
        )
        require(address % ALIGNMENT_BYTES == 0, "its base is misaligned: it must be a multiple of 16 bytes")
        require(all(1 <= n <= MAX_EXTENT for n in self.shape), f"the extents {self.shape} must be 1 to 2**31")
        require(self.strides[0] == self.element_bytes, "its innermost stride must be 1")
        for stride in self.strides[1:]:
            fits = 0 <= stride < MAX_STRIDE_BYTES and stride % ALIGNMENT_BYTES == 0
            require(fits, f"a stride of {stride} bytes must be a multiple of 16 from 0 to 2**40")
        for axis, side in enumerate(self.box):
            limit = IM2COL_MAX_PIXELS if self.is_im2col and axis else gpu.TMA_MAX_BOX_SIDE
            require(1 <= side <= limit, f"a box side of {side} is outside 1 to {limit}")
        row = self.box[0] * self.element_bytes
        require(row % ALIGNMENT_BYTES == 0, f"the box's inner side of {row} bytes must be a multiple of 16")
        require(swizzle in (0, 32, 64, 128), f"there is no swizzle of {swizzle} bytes")
        # The driver also takes a narrower side, but the manual does not say how such rows are laid out.
        require(
            swizzle in (0, row), f"the box's inner side of {row} bytes must equal the swizzle of {swizzle}"
        )

    def _check_window(self) -> None:
        require = self._require
        require(self.rank in IM2COL_BITS, f"im2col needs a rank of 3 to 5, not {self.rank}")
        lengths = {len(self.lower), len(self.upper), len(self.steps)}
        require(lengths == {self.rank - 2}, f"its window must have {self.rank - 2} axes")
        half = 1 << (IM2COL_BITS[self.rank] - 1)
        for corner in self.lower + self.upper:
            require(-half <= corner < half, f"a corner of {corner} is outside {-half} to {half - 1}")
        for step in self.steps:
            require(1 <= step <= IM2COL_MAX_STEP, f"a step of {step} is outside 1 to {IM2COL_MAX_STEP}")
        for extent, lower, upper in zip(self.shape[1:-1], self.lower, self.upper, strict=True):
            require(
                lower < extent + upper, f"the corners {lower} and {upper} leave nothing of {extent} pixels"
            )

    def _check_corner(self, corner: Sequence[int]) -> None:
        fits = all(-INT32_LIMIT <= coordinate < INT32_LIMIT for coordinate in corner)
        self._require(fits, f"the coordinates {list(corner)} must be signed 32-bit integers")

    def tile(self, corner: Sequence[int], *, store: bool = False) -> tuple[Array, Array]:
        """The offsets of the box's elements, in the order of shared memory, and which are in the tensor."""
        self._check_corner(corner)
        outer = np.indices(self.box[:0:-1]).reshape(self.rank - 1, math.prod(self.box[1:]))[::-1]
        columns = self.shape[0]
        if store:  # the hardware clips a row only at a multiple of 16 bytes
            columns += -columns % (ALIGNMENT_BYTES // self.element_bytes)
        return self._elements(corner[0], columns, outer + np.array(corner[1:], np.int64)[:, None])

    def pixels(self, corner: Sequence[int], taps: Sequence[int]) -> tuple[Array, Array]:
        """The offsets and bounds of an im2col box: a walk from `corner` through the window, across images."""
        self._check_corner(corner)
        limit = 1 << IM2COL_BITS[self.rank]
        self._require(all(0 <= tap < limit for tap in taps), f"the offsets {taps} must be 0 to {limit - 1}")
        advance, outer = np.arange(self.box[1]), []
        for axis, (start, lower, step) in enumerate(zip(corner[1:-1], self.lower, self.steps, strict=True)):
            end = self.shape[axis + 1] + self.upper[axis]
            self._require(
                lower <= start < end, f"a copy starts at {start}, outside the window {lower} to {end - 1}"
            )
            # After the rest of the first row, the walk starts each row at the lower corner.
            beyond = advance - -((start - end) // step)
            laps, position = np.divmod(beyond, -((lower - end) // step))
            outer.append(np.where(beyond < 0, start + advance * step, lower + position * step) + taps[axis])
            advance = np.where(beyond < 0, 0, laps + 1)
        return self._elements(corner[0], self.shape[0], np.array([*outer, corner[-1] + advance]))

    def _elements(self, first_column: int, columns: int, outer: Array) -> tuple[Array, Array]:
        """The offsets of a box's elements, and which are in the tensor.

        `outer` has a row of coordinates for each axis but the innermost.
        """
        start = first_column * self.element_bytes
        self._require(start % ALIGNMENT_BYTES == 0, f"a box is misaligned: its rows start at byte {start}")
        inner = first_column + np.arange(self.box[0])
        extents, strides = (np.array(values[1:], np.int64)[:, None] for values in (self.shape, self.strides))
        rows_inside = np.logical_and.reduce((outer >= 0) & (outer < extents))
        offsets = (outer * strides).sum(axis=0)[:, None] + (self.offset + inner * self.element_bytes)
        return offsets.reshape(-1), (rows_inside[:, None] & ((inner >= 0) & (inner < columns))).reshape(-1)
