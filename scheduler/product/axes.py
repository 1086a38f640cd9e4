"""What each axis of a product is to its kernel, and how its operands lie in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import TRUE, Expr
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import View, broadcast_index
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ir.traverse import own_element
from tilefuse.fusion.schedule.domain import IterDomain
from tilefuse.scheduler.analysis.access import Access, long_axes
from tilefuse.scheduler.analysis.accumulator_map import AccumulatorMap, Reshaping
from tilefuse.scheduler.analysis.contraction import own_axes
from tilefuse.scheduler.passes.conjugates import is_conjugate
from tilefuse.scheduler.product.tiles import Lie


class Operand:
    """`staged` is what goes to shared memory: a conjugation is left to the multiplies, where it is free."""

    def __init__(self, mma: TensorView, slot: int) -> None:
        self.reader, self.staged = mma, mma.operands[slot]
        if is_conjugate(self.staged):
            self.reader, self.staged = self.staged, self.staged.operands[0]
        tv, element = self.staged, broadcast_index(self.staged, own_element(mma.logical))
        self.is_copied = True  # whether its bytes go unchanged, with zeros for padding
        self._valid: Expr = TRUE
        while tv.memory is None and tv.operands:
            if isinstance(op := tv.definition, View):
                self.is_copied &= op.valid is None or op.fill == 0
                self._valid, element = algebra.all_of([self._valid, op.valid_at(element)]), op.index(element)
            else:
                self.is_copied = False
            tv = tv.operands[0]
        self._axes = long_axes(mma.logical)
        self._access = Access(tv, element) if tv.memory else None
        self.is_copied &= self._access is not None

    def lie(self, side: Sequence[IterDomain], k: Sequence[IterDomain]) -> Lie:
        is_deep = self._distance(k[-1]) < self._distance(side[-1])
        return Lie(is_deep, self._vector((k if is_deep else side)[-1]))

    def _distance(self, axis: IterDomain) -> float:
        """How far apart in memory neighbours along an axis are, at a guess."""
        if self._access is None or axis.var not in self._access.address.vars:
            return math.inf
        step = self._access.steps(self._axes)[axis]
        return abs(algebra.evaluate(step, {var.origin: 1 << 10 for var in step.vars})) or math.inf

    def _vector(self, last: IterDomain) -> int:
        access = self._access
        if access is None or not self.is_copied:
            return 1
        width = access.full_width
        while width > 1:
            piece, lane = IterDomain(algebra.ceildiv(last.extent, width)), IterDomain(algebra.expr(width))
            inside = {last.var: piece.var * width + lane.var}
            start = algebra.substitute(access.address, inside) - lane.var
            is_whole = last.extent.divisor % width == 0
            is_uniform = lane.var not in start.vars | algebra.substitute(self._valid, inside).vars
            if is_whole and is_uniform and access.aligned_width([start]) >= width:
                break
            width //= 2
        return width


class Axes:
    """Axes of the accumulator. `sides` are M and N, and the first output is contiguous along `columns`."""

    def __init__(self, fusion: Fusion) -> None:
        (self.mma,) = fusion.mmas
        mma, out = self.mma, fusion.outputs[0]
        self.operands = Operand(mma, 0), Operand(mma, 1)
        self.reshapings = {tv: _reshaping(mma, tv) for tv in fusion.outputs}
        found = self.reshapings[out]
        in_memory = [part for axis in out.allocation for part in found.splits.get(axis, [axis])]
        order = sorted(found.merges, key=lambda axis: in_memory.index(found.merges[axis][-1]))
        self.sides = [
            [axis for axis in order if mma.logical.index(axis) in own_axes(mma, slot)] for slot in (0, 1)
        ]
        self.batch = [axis for axis in order if axis not in (*self.sides[0], *self.sides[1])]
        self.columns = int(order.index(self.sides[1][-1]) > order.index(self.sides[0][-1]))
        self.k = long_axes(mma.reduction_axes)
        self.lies = [x.lie(side, self.k) for x, side in zip(self.operands, self.sides, strict=True)]


def _reshaping(mma: TensorView, tv: TensorView) -> Reshaping:
    found = AccumulatorMap(mma).reshaping(tv)
    assert found is not None
    return found
