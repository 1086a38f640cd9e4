"""Where a tensor's elements lie in global memory, seen through views."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import ZERO, Expr
from tilefuse.fusion.ir.nodes import Copy, CopyOp, Unfold
from tilefuse.fusion.ir.traverse import is_padded, resolve
from tilefuse.fusion.target.gpu import IM2COL_CORNER_BITS, IM2COL_MAX_STEP, TMA_MAX_RANK, VECTOR_BYTES

if TYPE_CHECKING:
    from tilefuse.fusion.ir.tensor import TensorView


@dataclass(frozen=True)
class GlobalView:
    """A tensor whose element i is at `offset + sum(i * strides)` in `base`, an input or an output."""

    base: TensorView
    offset: Expr
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]

    @property
    def contiguous_axis(self) -> int | None:
        return next((d for d, stride in enumerate(self.strides) if stride == 1), None)

    @property
    def alignment(self) -> int:
        """The bytes, up to 16, to which every run along the contiguous axis is aligned."""
        assert self.base.memory is not None
        size = self.base.memory.alignment
        steps = [self.offset, *(s for d, s in enumerate(self.strides) if d != self.contiguous_axis)]
        while any(step.divisor * self.base.dtype.bits % (size * 8) for step in steps) and size > 1:
            size //= 2
        return size

    def tma_obstacle(self) -> str | None:
        """Why TMA cannot address this tensor, if it cannot."""
        if self.base.dtype.bits > 64:
            return "its elements are wider than 8 bytes"
        if self.contiguous_axis is None:
            return "none of its axes is contiguous"
        if any(stride.lo < 0 for stride in self.strides):
            return "it has a negative stride"
        if self.alignment < VECTOR_BYTES:
            return f"its rows are aligned to {self.alignment} bytes, not {VECTOR_BYTES}"
        if sum(stride != 0 for stride in self.strides) > TMA_MAX_RANK:
            return f"it has more than {TMA_MAX_RANK} axes"
        return None


def global_view(tv: TensorView) -> GlobalView | None:
    """The tensor as strided global memory, if it is that or an unscheduled, unpadded view of that."""

    def ends_chain(step: TensorView) -> bool:
        is_special = isinstance(op := step.definition, CopyOp) and op.how is not Copy.Plain
        return is_special or is_padded(step) or step.window is not None

    found = resolve(tv, stop=ends_chain)
    base, index = found.base, found.index
    if base.memory is None:
        return None
    affine = algebra.linear(algebra.dot(index, base.memory.strides), [axis.var for axis in tv.axes])
    if affine is None:
        return None
    offset, strides = affine
    return GlobalView(base, offset, tv.extents, tuple(strides.get(axis.var, ZERO) for axis in tv.axes))


def im2col_obstacle(matrix: TensorView) -> str | None:
    """Why TMA cannot load this unfolded image, if it cannot."""
    op, view = matrix.definition, global_view(matrix.operands[0])
    assert isinstance(op, Unfold)
    if view is None or view.contiguous_axis != 1:
        return "it is not in memory with contiguous channels"
    if any(stride == 0 and size != 1 for size, stride in zip(view.shape, view.strides, strict=True)):
        return "it is expanded"
    if max(op.steps) > IM2COL_MAX_STEP:
        return f"its stride is over {IM2COL_MAX_STEP}"
    rank = len(op.steps)
    limit = 1 << IM2COL_CORNER_BITS[rank] - 1
    if max(*map(abs, op.lower), *op.overhang) >= limit or max(op.reach) >= 2 * limit:
        return f"its padding or its filter reaches {limit} or more"
    return view.tma_obstacle()
