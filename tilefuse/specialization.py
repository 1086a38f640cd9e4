"""What of a tensor is compiled into a kernel, and what stays a variable."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import lru_cache

from tilefuse.fusion.dtypes import DataType
from tilefuse.fusion.index.expr import ONE, ZERO, Expr, Var
from tilefuse.fusion.ir.encodings import Conjugated, PackedBytes, Packing
from tilefuse.fusion.ir.tensor import Strided
from tilefuse.runtime.views import View


class Stride(Enum):
    Zero = "0"
    Unit = "1"
    NegativeUnit = "-1"
    Contiguous = "the next inner stride times its size"
    Free = "a variable"
    NegativeFree = "minus a variable"


@dataclass(frozen=True)
class Layout:
    """The class of tensors that one `Strided` describes."""

    order: tuple[int, ...]
    strides: tuple[Stride, ...]
    alignment: int
    packing: Packing | None = None  # of 4-bit integers, whose bytes the other fields describe
    is_conjugated: bool = False

    @staticmethod
    @lru_cache(maxsize=1024)  # at each new size, most of a model's tensors are weights that it has seen
    def of(view: View) -> Layout:
        if (axis := view.packed_axis) is not None:
            return replace(Layout.of(view.stored), packing=Packing(axis, view.shape[axis] % 2 == 0))
        if view.is_conjugated:
            return replace(Layout.of(replace(view, is_conjugated=False)), is_conjugated=True)
        if not view.count:  # neither its strides nor its address mean anything
            view = View.dense(tuple(size or 2 for size in view.shape), view.dtype)
        order = _memory_order(view)
        kinds, contiguous = [Stride.Zero] * len(order), None
        for d in reversed(order):
            size, stride = view.shape[d], view.strides[d]
            if size == 1 or stride == 0:
                continue
            if abs(stride) == 1:
                kinds[d] = Stride.Unit if stride > 0 else Stride.NegativeUnit
            elif stride == contiguous:
                kinds[d] = Stride.Contiguous
            else:
                kinds[d] = Stride.Free if stride > 0 else Stride.NegativeFree
            contiguous = stride * size
        return Layout(order, tuple(kinds), view.alignment)

    def strided(self, name: str, shape: Sequence[Expr]) -> tuple[Strided, dict[int, Var]]:
        """The layout in symbols, and the variable of each axis whose stride has one."""
        if self.packing is not None:
            data, variables = replace(self, packing=None).strided(name, self.packing.data_shape(shape))
            return PackedBytes(**vars(data), packing=self.packing), variables
        strides: list[Expr] = [ZERO] * len(shape)
        variables = {}
        contiguous: Expr = ONE
        for d in reversed(self.order):
            match kind := self.strides[d]:
                case Stride.Zero:
                    continue
                case Stride.Unit | Stride.NegativeUnit:
                    strides[d] = ONE if kind is Stride.Unit else -ONE
                case Stride.Contiguous:
                    strides[d] = contiguous
                case Stride.Free | Stride.NegativeFree:
                    variables[d] = Var(f"{name}_stride{d}", lo=2)
                    strides[d] = variables[d] if kind is Stride.Free else -variables[d]
            contiguous = strides[d] * shape[d]
        encoding = Conjugated if self.is_conjugated else Strided
        return encoding(tuple(strides), self.order, self.alignment), variables


def _memory_order(view: View) -> tuple[int, ...]:
    """Expanded axes go outermost. An axis of size 1 has no place in memory, and stays where it is."""
    moving = [d for d, size in enumerate(view.shape) if size != 1]
    ranked = iter(sorted(moving, key=lambda d: (view.strides[d] != 0, -abs(view.strides[d]))))
    return tuple(next(ranked) if d in moving else d for d in range(len(view.shape)))


@dataclass(frozen=True)
class Specialization:
    """What a trace knows of an input."""

    dtype: DataType
    sizes: tuple[int | None, ...] = ()  # None is symbolic
    layout: Layout | None = None  # None for a scalar

    @staticmethod
    def of(view: View, declared: Sequence[int] | None = None) -> Specialization:
        fixed = [size != -1 for size in declared] if declared else [False] * len(view.shape)
        sizes = (size if known or size < 2 else None for size, known in zip(view.shape, fixed, strict=True))
        return Specialization(view.dtype, tuple(sizes), Layout.of(view))
