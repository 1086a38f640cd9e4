"""What the passes that replace a type with others share: a new fusion, and ways to add to it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilefuse.fusion.dtypes import DataType
from tilefuse.fusion.errors import Location
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import ONE, TRUE, ZERO, Expr, Index
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import Constant, IndexMap, Iota, Number, Op, Pointwise, View, ViewKind
from tilefuse.fusion.ir.scalars import COMPARISONS
from tilefuse.fusion.ir.tensor import TensorView


def reduced_places(tv: TensorView) -> list[int]:
    return [d for d, axis in enumerate(tv.logical) if axis.is_reduction]


def logical_shape(tv: TensorView) -> list[Expr]:
    return [axis.extent for axis in tv.logical]


def replaced(values: Sequence[Expr], place: int, value: Index) -> list[Expr]:
    return [algebra.expr(value) if d == place else old for d, old in enumerate(values)]


class Rebuilder:
    """New tensors take their names and source lines from the old one that they are `replacing`."""

    def __init__(self, old: Fusion) -> None:
        self.fusion = Fusion(old.name, old.sizes)
        self.fusion.gpu, self.fusion.index_bits = old.gpu, old.index_bits
        self._name: str = "t"
        self._location: Location | None = None

    def replacing(self, tv: TensorView, suffix: str = "") -> None:
        self._name, self._location = tv.name + suffix, tv.location

    def add(self, op: Op, shape: Sequence[Index], dtype: DataType, reduced: Sequence[int] = ()) -> TensorView:
        return self.fusion.add(op, shape, dtype, reduced=reduced, name=self._name, location=self._location)

    def apply(self, function: str, *operands: TensorView | Number, to: DataType | None = None) -> TensorView:
        """A Pointwise. Numbers take the type of the last tensor, and so does the result by default."""
        tensors = [x for x in operands if isinstance(x, TensorView)]
        dtype = tensors[-1].dtype
        ready = tuple(x if isinstance(x, TensorView) else self.add(Constant(x), (), dtype) for x in operands)
        shapes = zip(*(x.extents for x in tensors if x.axes), strict=True)
        shape = [next((size for size in sizes if size != 1), ONE) for sizes in shapes]
        result = to or (DataType.Bool if function in COMPARISONS else dtype)
        return self.add(Pointwise(function, ready), shape, result)

    def along(
        self, shape: Sequence[Expr], dim: int, value: Callable[[Expr], Index], to: DataType
    ) -> TensorView:
        """A function of the position along one axis, which broadcasts on the others."""
        line = replaced([ONE] * len(shape), dim, shape[dim])
        return self.add(Iota(IndexMap.build(line, lambda *index: [value(index[dim])])), line, to)

    def view(
        self,
        kind: ViewKind,
        x: TensorView,
        shape: Sequence[Expr],
        index: Callable[..., Sequence[Index]],
        valid: Callable[..., Expr] | None = None,
    ) -> TensorView:
        """It is zero where it is not `valid`."""

        def source(*position: Expr) -> list[Index]:
            return [ZERO if size == 1 else i for i, size in zip(index(*position), x.extents, strict=True)]

        condition = valid and IndexMap.build(shape, lambda *position: [valid(*position)])
        if condition and condition.results[0] == TRUE:
            condition = None
        return self.add(View(kind, (x,), IndexMap.build(shape, source), condition), shape, x.dtype)
