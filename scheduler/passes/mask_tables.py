"""Tabulates which tiles a chain's masks leave, for masks that read data or leave no one range of steps.

Interval arithmetic takes each mask apart, down to the least and the greatest value of a tensor in each tile.
So a comparison of two vectors, such as document ids, is never evaluated at full size.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial, reduce
from typing import TypeAlias

from tilefuse.fusion.dtypes import DataType, Kind
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import ONE, ZERO, Expr, Var
from tilefuse.fusion.index.intervals import bounds, solve
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import Constant, Factored, IndexMap, Iota, Number, Reduction, function_of
from tilefuse.fusion.ir.rewrite import Rewriter, copy_fusion
from tilefuse.fusion.ir.scalars import COMPARISONS, identity
from tilefuse.fusion.ir.tensor import Strided, TensorView
from tilefuse.fusion.ir.traverse import own_element
from tilefuse.fusion.schedule.masks import Mask, find_masks, tile_bounds
from tilefuse.scheduler.analysis.chains import Chain

Bounds: TypeAlias = "tuple[TensorView, TensorView]"  # [*batch, tile of rows, step]. For a bool: must, may
_ORDERS = {"lt": ("lt", 0, 1), "le": ("le", 0, 1), "gt": ("lt", 1, 0), "ge": ("le", 1, 0)}


def needs_table(chain: Chain) -> bool:
    """Whether a mask empties tiles that the bounds of a loop cannot skip."""

    def is_one_range(mask: Mask) -> bool:
        *_, row, column = element = own_element(mask.tv.axes)
        tile, step = Var("tile"), Var("step")
        box = {
            i: (first * 2, first * 2 + 1) for i, first in ((row, tile), (column, step)) if isinstance(i, Var)
        }
        return solve(tile_bounds(mask, element, box)[1], step, Var("steps")) is not None

    masks = find_masks(chain.totals) if chain.streams_columns else []
    return any(mask.empties and not (mask.is_positional and is_one_range(mask)) for mask in masks)


def tabulate_masks(fusion: Fusion, rows: int, step: int) -> tuple[Fusion, Fusion]:
    """A fusion that makes the table for tiles of this shape, and the chain that reads its two outputs."""
    chain = Chain(fusion)
    found = find_masks(chain.totals)
    new = _Tiles(fusion, rows, step, [mask.tv for mask in found if _keeps_columns(mask)])
    masks = [(mask, new.kept(mask)) for mask in found]
    is_whole = reduce(partial(new.apply, "bitwise_and"), (must for _, (must, _) in masks))
    is_visited = reduce(partial(new.apply, "bitwise_and"), (may for mask, (_, may) in masks if mask.empties))
    shape, last = [*is_visited.extents[:-1], algebra.ceildiv(chain.frame[-1], step)], len(chain.frame) - 1

    def along(x: TensorView) -> TensorView:
        """The tensor with its steps on an axis more, over which a reduction then runs for each step."""
        return new.view(x, [*x.extents[:-1], ONE, shape[-1]], lambda *i: (*i[:-2], i[-1]))

    def total(where: TensorView, term: TensorView | int) -> TensorView:
        terms = new.apply("where", where, term, new.add(Constant(0), (), DataType.Int32))
        extents = [*terms.extents[:last], shape[-1], shape[-1]]
        return new.add(Reduction("add", (terms,)), extents, DataType.Int32, [last + 1])

    own, other = (new.along([*shape, shape[-1]], d, lambda i: i, DataType.Int32) for d in (last, last + 1))
    visits = along(is_visited)
    earlier = total(new.apply("bitwise_and", visits, new.apply("lt", other, own)), 1)
    counts = new.apply("maximum", total(visits, 1), 1)  # for each step again, which spares a kernel
    entry = new.apply(
        "add", new.apply("mul", other, 2), new.apply("convert", along(is_whole), to=DataType.Int32)
    )
    entries = total(new.apply("bitwise_and", visits, new.apply("eq", along(earlier), own)), entry)

    kernel, has_features = copy_fusion(fusion), bool(chain.sums)
    for name, tv in (("step_counts", counts), ("steps", entries)):
        memory = Strided.dense(extents := (*tv.extents[:-1], *[ONE] * has_features, tv.extents[-1]))
        new.fusion.add_output(tv, Strided.dense(tv.extents), name)
        kernel.add_input(name, extents, DataType.Int32, memory)
    new.fusion.prune()
    return new.fusion, kernel


def _keeps_columns(mask: Mask) -> bool:
    """Whether the mask is true for the columns that count, the same for all rows, as that of padding is."""
    is_of_columns = all(extent == 1 for extent in mask.tv.extents[:-1])
    return mask.is_positional and mask.empties and bool(mask.keeps) and is_of_columns


class _Tiles(Rewriter):
    def __init__(self, chain: Fusion, rows: int, step: int, counted: Sequence[TensorView]) -> None:
        """A tensor's bounds leave out the columns where one of the `counted` masks is false."""
        super().__init__(chain)
        self._counted = [tv.definition.value for tv in counted if isinstance(tv.definition, Iota)]
        for tv in chain.inputs:
            self.add_input(tv)
        self._tiled: dict[TensorView, TensorView] = {}
        self._tile, self.bounds = (rows, step), cache(self._bounds)

    def kept(self, mask: Mask) -> Bounds:
        """Whether the mask keeps all of a tile, and whether it may keep any."""
        if mask.tv.dtype is DataType.Bool:
            return self.bounds(mask.tv) if mask.keeps else self._negated(self.bounds(mask.tv))
        return (
            self._extreme("minimum", self[mask.tv], ("eq", mask.keeps)),
            self._extreme("maximum", self[mask.tv], ("ne", mask.drops)),
        )

    def _bounds(self, tv: TensorView) -> Bounds:
        function = function_of(tv)
        if not tv.axes:
            return self[tv], self[tv]
        if isinstance(tv.definition, Iota) and (found := self._of_positions(tv, tv.definition)) is not None:
            return found
        is_logic = tv.dtype is DataType.Bool and function in ("bitwise_and", "bitwise_or", "bitwise_not")
        if is_logic or (function in COMPARISONS and tv.operands[0].dtype.kind is Kind.Integer):
            operands = list(map(self.bounds, tv.operands))
            self.like(tv)
            return self._of_operation(function, *operands)
        return self._extreme("minimum", self[tv]), self._extreme("maximum", self[tv])

    def _of_operation(self, function: str, a: Bounds, b: Bounds | None = None) -> Bounds:
        if b is None:
            return self._negated(a)
        if function in _ORDERS:
            order, (low, high), (other_low, other_high) = (
                _ORDERS[function][0],
                *((a, b)[n] for n in _ORDERS[function][1:]),
            )
            return self.apply(order, high, other_low), self.apply(order, low, other_high)
        if function in ("eq", "ne"):
            equal = self._of_operation(
                "bitwise_and", *(self._of_operation(order, a, b) for order in ("le", "ge"))
            )
            return equal if function == "eq" else self._negated(equal)
        return self.apply(function, a[0], b[0]), self.apply(function, a[1], b[1])

    def _negated(self, x: Bounds) -> Bounds:
        return self.apply("bitwise_not", x[1]), self.apply("bitwise_not", x[0])

    def _sides(self, tv: TensorView) -> tuple[list[Expr], list[Expr]]:
        """The shape of a tensor's tiles, and that of one tile."""
        sides = [
            ONE if extent == 1 else algebra.expr(side)
            for extent, side in zip(tv.extents[-2:], self._tile, strict=True)
        ]
        return [*tv.extents[:-2], *map(algebra.ceildiv, tv.extents[-2:], sides)], sides

    def _of_positions(self, tv: TensorView, op: Iota) -> Bounds | None:
        shape, sides = self._sides(tv)
        tiles, inner = IndexMap.build(shape, lambda *index: index), [Var("i", side) for side in sides]
        element = [
            *tiles.results[:-2],
            *(i * side + j for i, side, j in zip(tiles.results[-2:], sides, inner, strict=True)),
        ]
        found = bounds(
            op.value(element)[0], {i: (ZERO, side - 1) for i, side in zip(inner, sides, strict=True)}
        )
        if found is None:
            return None
        low, high = (self.like(tv).add(Iota(IndexMap(tiles.axes, (e,))), shape, tv.dtype) for e in found)
        return low, high

    def _extreme(self, function: str, x: TensorView, test: tuple[str, Number] | None = None) -> TensorView:
        """The least or the greatest value in each tile: of the tensor, or of its comparison with a number."""
        (shape, sides), rank = self._sides(x), len(x.axes)

        def tested(values: TensorView) -> TensorView:
            return values if test is None else self.like(x).apply(test[0], values, test[1])

        if sides == [1, 1]:
            return tested(x)

        def element(*index: Expr) -> list[Expr]:
            return [*index[: rank - 2], *(index[rank - 2 + n] * sides[n] + index[rank + n] for n in (0, 1))]

        def inside(*index: Expr) -> Expr:
            at = element(*index)
            counted = [mask(at)[0] for mask in self._counted if x.extents[-1] != 1]
            return algebra.all_of([*map(algebra.less, at[-2:], x.extents[-2:]), *counted])

        # Both extremes read one view, and so share a kernel.
        if x not in self._tiled:
            self._tiled[x] = self.like(x).view(x, [*shape, *sides], element, inside, node=Factored)
        is_inside, values = self.like(x).iota([*shape, *sides], inside, DataType.Bool), tested(self._tiled[x])
        terms = self.apply("where", is_inside, values, identity(function, values.dtype))
        return self.add(Reduction(function, (terms,)), terms.extents, values.dtype.compute, [rank, rank + 1])
