"""Splits reductions that reach across tiles: the matmul's kernel reduces each tile, and a second the rest.

Partial results keep the accumulator's axes, but count parts where it counts rows or columns. A part is a
block's tile. Where only the instruction's rows are reduced, it is one warp's rows, so that no warp waits.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilefuse.fusion.dtypes import DataType
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import ONE, TRUE, ZERO, Expr
from tilefuse.fusion.ir.builder import reduced_places
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import IndexMap, Iota, Number, Partial, Reduction, Tiled
from tilefuse.fusion.ir.rewrite import Rewriter
from tilefuse.fusion.ir.scalars import COMPARISONS, identity
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ir.traverse import forward_slice
from tilefuse.fusion.target.atoms import WARP_ROWS
from tilefuse.fusion.target.gpu import VECTOR_BYTES
from tilefuse.scheduler.analysis.layouts import padded_layout
from tilefuse.scheduler.analysis.online_reductions import OnlineReduction, online_form
from tilefuse.scheduler.matmul.config import Config
from tilefuse.scheduler.matmul.roles import Roles, Side
from tilefuse.scheduler.passes.online import finite_or_zero, moved_squares


@dataclass(frozen=True)
class _Cut:
    """How one side of the accumulator falls into parts. Each has `runs` of `run` elements, `pitch` apart."""

    place: int
    length: Expr
    tile: int
    runs: int
    run: int
    pitch: int

    @staticmethod
    def of(side: Side, sides: tuple[Side, ...], roles: Roles, config: Config) -> _Cut:
        axis, tile = roles.sides[side], config.cta_tile[side]
        place = roles.mma.axes.index(axis)
        if not config.reduces_by_warp(sides):
            return _Cut(place, axis.extent, tile, 1, tile, tile)
        runs = config.warp_tile[side] // config.instruction_rows
        return _Cut(place, axis.extent, tile, runs, WARP_ROWS, config.instruction_rows)

    @property
    def parts(self) -> Expr:
        return algebra.ceildiv(self.length, self.tile) * (self.tile // (self.runs * self.run))

    def position(self, part: Expr, i: Expr) -> Expr:
        side_by_side = self.pitch // self.run
        start = part // side_by_side * self.runs * self.pitch + part % side_by_side * self.run
        return start + i // self.run * self.pitch + i % self.run

    def count(self, part: Expr) -> Expr:
        """The elements of a part that lie inside the tensor."""
        starts = (self.position(part, algebra.expr(n * self.run)) for n in range(self.runs))
        return algebra.add(*(algebra.minimum(self.run, algebra.maximum(0, self.length - s)) for s in starts))


class _Parts:
    """Builds the partial results of the reductions that fold the same axes."""

    def __init__(self, new: Rewriter, sides: tuple[Side, ...], roles: Roles, config: Config) -> None:
        self._new, self._rank = new, len(roles.mma.axes)
        self._sides = sides
        self._cuts = [_Cut.of(side, sides, roles, config) for side in sides]
        self._shape = list(roles.mma.extents)
        for cut in self._cuts:
            self._shape[cut.place] = cut.parts
        self._within = [algebra.expr(cut.runs * cut.run) for cut in self._cuts]
        self._known: dict[tuple[str, int], TensorView] = {}
        self._like = roles.mma
        self.partials: list[TensorView] = []

    def terms(self, total: TensorView) -> TensorView:
        """What the second fusion reduces in place of the total's operand."""
        assert isinstance(total.definition, Reduction)
        new, self._like = self._new, total
        if (found := online_form(total)) is None:
            return self._reduced(total.definition.function, new[total.operands[0]])
        online = replace(found, value=new[found.value], shift=new[found.shift])
        return self._exponentials(online) if online.kind == "exp" else self._squares(online)

    def _exponentials(self, online: OnlineReduction) -> TensorView:
        apply, largest = self._apply, self._reduced("maximum", online.value)
        shift = finite_or_zero(self._new.like(self._like), largest)
        # The largest term is 1, so the others need few digits: see docs/numerics.md.
        below = apply("sub", self._tiled(online.value, -math.inf), self._spread(shift))
        weights = (
            apply("exp2_term", apply("mul", below, math.log2(math.e)))
            if self._like.dtype is DataType.Float
            else apply("exp", below)
        )
        return apply("mul", self._partial("add", weights), apply("exp", apply("sub", largest, online.shift)))

    def _squares(self, online: OnlineReduction) -> TensorView:
        """A part adds its own squared deviations, and those of its mean."""
        apply, count = self._apply, self._count()
        mean = apply("mul", self._reduced("add", online.value), apply("div", 1, self._count(least=1)))
        centre = finite_or_zero(self._new.like(self._like), mean)
        deviation = apply("sub", self._tiled(online.value, 0), self._spread(centre))
        squares = self._partial("add", self._masked(apply("mul", deviation, deviation)))
        return apply("add", squares, moved_squares(self._new.like(self._like), count, mean, online.shift))

    def _reduced(self, function: str, x: TensorView) -> TensorView:
        if (function, id(x)) not in self._known:
            tiled = self._tiled(x, identity(function, self._like.dtype))
            self._known[function, id(x)] = self._partial(function, tiled)
        return self._known[function, id(x)]

    def _partial(self, function: str, tiled: TensorView) -> TensorView:
        reduced, like = range(self._rank, len(tiled.axes)), self._like
        op, name = Partial(function, (tiled,), self._sides), f"{like.name}_{function[:3]}_parts"
        self.partials.append(self._new.like(like, name).add(op, tiled.extents, like.dtype, reduced))
        return self.partials[-1]

    def _element(self, index: Sequence[Expr]) -> list[Expr]:
        element = list(index[: self._rank])
        for cut, i in zip(self._cuts, index[self._rank :], strict=True):
            element[cut.place] = cut.position(element[cut.place], i)
        return element

    def _view(self, x: TensorView, index: IndexMap, fill: Number) -> TensorView:
        def inside(*position: Expr) -> list[Expr]:
            element = self._element(position)
            return [algebra.all_of(algebra.less(element[cut.place], cut.length) for cut in self._cuts)]

        shape = [*self._shape, *self._within]
        valid = IndexMap.build(shape, inside)
        view = Tiled((x,), index, None if valid.results[0] == TRUE else valid, fill)
        return self._new.like(x).add(view, shape, x.dtype)

    def _tiled(self, x: TensorView, fill: Number) -> TensorView:
        return self._view(x, IndexMap.build([*self._shape, *self._within], lambda *i: self._element(i)), fill)

    def _masked(self, tiled: TensorView) -> TensorView:
        return self._view(tiled, IndexMap.build(tiled.extents, lambda *index: index), 0)

    def _spread(self, x: TensorView) -> TensorView:
        shape = [*x.extents, *[ONE] * len(self._cuts)]
        view = Tiled((x,), IndexMap.build(shape, lambda *index: index[: self._rank]))
        return self._new.like(x).add(view, shape, x.dtype)

    def _count(self, least: int = 0) -> TensorView:
        places = [cut.place for cut in self._cuts]
        shape = [size if d in places else ONE for d, size in enumerate(self._shape)]

        def count(*index: Expr) -> list[Expr]:
            return [algebra.maximum(least, algebra.multiply(*(c.count(index[c.place]) for c in self._cuts)))]

        op, like = Iota(IndexMap.build(shape, count)), self._like
        return self._new.like(like, "count").add(op, shape, like.dtype)

    def _apply(self, function: str, *operands: TensorView | Number) -> TensorView:
        dtype = self._like.dtype
        return self._new.like(self._like).apply(
            function, *operands, to=None if function in COMPARISONS else dtype
        )


def split_partial_reductions(segment: Fusion, config: Config) -> tuple[Fusion, Fusion, tuple[int, ...]]:
    """Two fusions for a flat segment, and the positions of the outputs that the second writes.

    Both read the segment's inputs. The first writes the other outputs and then the partial results, which are
    the second's last inputs.
    """
    roles, new = Roles(segment, config.atom), Rewriter(segment)
    totals = {tv: roles.sides_of(tv) for tv in roles.reductions if not roles.is_resident(tv)}
    builders = {sides: _Parts(new, sides, roles, config) for sides in dict.fromkeys(totals.values())}

    def finish(new: Rewriter, total: TensorView) -> TensorView | None:
        if not isinstance(op := total.definition, Reduction) or total not in totals:
            return None
        terms = builders[totals[total]].terms(total)
        kept = new.like(total).reduce_keeping_axes(op.function, terms, reduced_places(total), total.dtype)
        index = [ZERO if axis.is_reduction else axis.index for axis in total.logical]
        return new.view_over(kept, total.axes, index, total.extents)

    both, after = new.run(segment, finish), set(forward_slice(totals))
    late = tuple(n for n, out in enumerate(segment.outputs) if out in after)
    first, second = Rewriter(both), Rewriter(both)
    for tv in both.inputs:
        first.add_input(tv)
        second.add_input(tv)
    first.add_outputs(out for n, out in enumerate(both.outputs) if n not in late)
    for sides, builder in builders.items():
        innermost = roles.mma.axes.index(roles.sides[0 if sides == (1,) else 1])
        for partial in builder.partials:
            memory = padded_layout(partial.extents, partial.dtype, innermost, VECTOR_BYTES)
            first.fusion.add_output(first[partial], memory, partial.name)
            second.add_input(partial, memory)
    second.add_outputs(both.outputs[n] for n in late)
    return first.fusion, second.fusion, late
