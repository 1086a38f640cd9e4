"""What threads load and compute to bring an operand of FMAs to shared memory.

They can follow any strides, padding and pointwise ops, so no such operand is ever repacked.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import TRUE, Expr
from tilefuse.fusion.ir.nodes import Element, Pointwise, broadcast_index, mma_of
from tilefuse.fusion.ir.scalars import FLOAT_ONLY
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ir.traverse import own_element, resolve
from tilefuse.fusion.schedule.domain import IterDomain
from tilefuse.fusion.target.gpu import VECTOR_BYTES
from tilefuse.scheduler.analysis.access import Access, long_axes
from tilefuse.scheduler.analysis.contraction import unfolded
from tilefuse.scheduler.matmul.operands import SLOW_FUNCTION_OPS, UNCACHED_LOAD_OPS, OperandLayout
from tilefuse.scheduler.passes.conjugates import is_conjugate


@dataclass(frozen=True)
class _Read:
    load: TensorView  # a tensor in memory, or a chain of views of one
    access: Access
    valid: Expr


class SimtOperand:
    """`staged` goes to shared memory. A conjugation is left to the multiplies, where it is free."""

    def __init__(
        self, mma: TensorView, slot: int, side: Sequence[IterDomain], k: Sequence[IterDomain]
    ) -> None:
        """`side` and `k` are the product's axes that a tile merges."""
        operand = mma.operands[slot]
        self.staged = operand.operands[0] if is_conjugate(operand) else operand
        self._axes, self._ops = long_axes(mma.logical), 0
        self._reads: list[_Read] = []
        self._walk(broadcast_index(self.staged, own_element(mma.logical)))

        def moves(read: _Read, axes: Sequence[IterDomain]) -> bool:
            return any(axis.var in read.access.address.vars for axis in axes)

        matrices = [read for read in self._reads if moves(read, side) and moves(read, k)] or self._reads[:1]
        k_major = bool(matrices) and self._distance(matrices[0], k[-1]) < self._distance(
            matrices[0], side[-1]
        )
        found, positions = resolve(self.staged), Counter(read.load for read in self._reads)
        is_copied = found.base.memory is not None and all(
            v.valid is None or v.fill == 0 for v, _ in found.views
        )
        can_cache = all(positions[read.load] == 1 for read in matrices)
        vector = min((self._vector(read, (k if k_major else side)[-1]) for read in matrices), default=1)
        vector = math.gcd(vector, VECTOR_BYTES // self.staged.dtype.bytes)
        if not can_cache or (mma_of(mma).has_groups and slot == 0 and not k_major):
            vector = 1  # a group starts at any row
        self.loads = [read.load for read in matrices] if can_cache else []  # that may be cached in vectors
        self.layout = OperandLayout(
            k_major,
            by_tma=False,
            is_unfolded=unfolded(self.staged) is not None,
            vector=vector,
            is_scattered=k_major and self._distance(matrices[0], k[-1]) > 1,
            is_copied=is_copied,
            ops=self._ops + (len(self._reads) - len(matrices)) * UNCACHED_LOAD_OPS,
            source_bytes=tuple(read.access.base.dtype.bytes for read in matrices),
        )

    def _walk(self, element: Element) -> None:
        """Finds every load and operation behind one element."""
        stack: list[tuple[TensorView, Element, Expr]] = [(self.staged, element, TRUE)]
        seen = set()
        while stack:
            if (item := stack.pop()) in seen:
                continue
            seen.add(item)
            tv, element, valid = item
            found = resolve(tv, element)
            valid = algebra.all_of([valid, found.valid])
            if found.base.memory is not None:
                self._reads.append(_Read(tv, Access(found.base, found.index), valid))
            elif isinstance(op := found.base.definition, Pointwise):
                self._ops += SLOW_FUNCTION_OPS if op.function in FLOAT_ONLY else 1
                stack += [(x, broadcast_index(x, found.index), valid) for x in reversed(op.operands)]

    def _distance(self, read: _Read, axis: IterDomain) -> float:
        """How far apart in memory neighbours along an axis are, at a guess."""
        if axis.var not in read.access.address.vars:
            return math.inf
        step = read.access.steps(self._axes)[axis]
        return abs(algebra.evaluate(step, {var.origin: 1 << 10 for var in step.vars})) or math.inf

    def _vector(self, read: _Read, last: IterDomain) -> int:
        width = read.access.full_width
        while width > 1:
            piece, lane = IterDomain(algebra.ceildiv(last.extent, width)), IterDomain(algebra.expr(width))
            inside = {last.var: piece.var * width + lane.var}
            start = algebra.substitute(read.access.address, inside) - lane.var
            is_whole = last.extent.divisor % width == 0
            is_uniform = lane.var not in start.vars | algebra.substitute(read.valid, inside).vars
            if is_whole and is_uniform and read.access.aligned_width([start]) >= width:
                break
            width //= 2
        return width
