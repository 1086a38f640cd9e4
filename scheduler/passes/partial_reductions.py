"""Reductions that reach across tiles: the matmul's kernel reduces each tile, and a second fusion the rest.

Partial results keep the accumulator's axes, but count parts where it counts rows or columns. A part is a
block's tile. Where only the instruction's rows are reduced, it is one warp's rows, so that no warp waits.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import networkx as nx

from tilefuse.fusion.dtypes import DataType
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import ONE, TRUE, ZERO, Expr
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import Constant, IndexMap, Iota, Number, Reduction, View, rebuild
from tilefuse.fusion.ir.scalars import COMPARISONS, identity
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.target.gpu import VECTOR_BYTES
from tilefuse.scheduler.analysis.layouts import padded_layout
from tilefuse.scheduler.analysis.online_reductions import Pivot, pivot_of
from tilefuse.scheduler.matmul.config import WARP_ROWS, Config
from tilefuse.scheduler.matmul.roles import Partial, Roles, Side
from tilefuse.scheduler.passes.flatten_epilogue import folded
from tilefuse.scheduler.passes.sink_views import applied, viewed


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

    def __init__(self, sides: tuple[Side, ...], roles: Roles, config: Config) -> None:
        self._fusion, self._rank = roles.mma.fusion, len(roles.mma.axes)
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
        self._like, pivot = total, pivot_of(total)
        if pivot is None:
            return self._reduced(total.definition.function, total.operands[0])
        return self._exponentials(pivot) if pivot.kind == "exp" else self._squares(pivot)

    def _exponentials(self, pivot: Pivot) -> TensorView:
        apply, largest = self._apply, self._reduced("maximum", pivot.value)
        shift = apply("where", apply("lt", apply("abs", largest), float("inf")), largest, 0)
        # The largest term is 1, so the others need few digits: see docs/numerics.md.
        exp = "exp_term" if self._like.dtype is DataType.Float else "exp"
        weights = apply(exp, apply("sub", self._tiled(pivot.value, -float("inf")), self._spread(shift)))
        return apply("mul", self._partial("add", weights), apply("exp", apply("sub", largest, pivot.shift)))

    def _squares(self, pivot: Pivot) -> TensorView:
        """Chan's formula: a part adds its own squared deviations, and those of its mean."""
        apply, count = self._apply, self._count()
        mean = apply("mul", self._reduced("add", pivot.value), apply("div", 1, self._count(least=1)))
        centre = apply("where", apply("lt", apply("abs", mean), float("inf")), mean, 0)  # not inf - inf
        deviation = apply("sub", self._tiled(pivot.value, 0), self._spread(centre))
        squares = self._partial("add", self._masked(apply("mul", deviation, deviation)))
        # Infinities of both signs have no mean. Their squares are infinite, or NaN if the shift is infinite.
        offset = apply("sub", apply("where", apply("eq", mean, mean), mean, pivot.shift), pivot.shift)
        weighted = apply("where", apply("gt", count, 0), apply("mul", count, apply("mul", offset, offset)), 0)
        return apply("add", squares, weighted)

    def _reduced(self, function: str, x: TensorView) -> TensorView:
        if (function, id(x)) not in self._known:
            tiled = self._tiled(x, identity(function, self._like.dtype))
            self._known[function, id(x)] = self._partial(function, tiled)
        return self._known[function, id(x)]

    def _partial(self, function: str, tiled: TensorView) -> TensorView:
        reduced, like = range(self._rank, len(tiled.axes)), self._like
        op, name = Partial(function, (tiled,), self._sides), f"{like.name}_{function[:3]}_parts"
        self.partials.append(
            self._fusion.add(
                op, tiled.extents, like.dtype, reduced=reduced, name=name, location=like.location
            )
        )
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
        view = View("tiles", (x,), index, None if valid.results[0] == TRUE else valid, fill)
        return self._fusion.add(view, shape, x.dtype, name=x.name, location=x.location)

    def _tiled(self, x: TensorView, fill: Number) -> TensorView:
        return self._view(x, IndexMap.build([*self._shape, *self._within], lambda *i: self._element(i)), fill)

    def _masked(self, tiled: TensorView) -> TensorView:
        return self._view(tiled, IndexMap.build(tiled.extents, lambda *index: index), 0)

    def _spread(self, x: TensorView) -> TensorView:
        shape = [*x.extents, *[ONE] * len(self._cuts)]
        view = View("tiles", (x,), IndexMap.build(shape, lambda *index: index[: self._rank]))
        return self._fusion.add(view, shape, x.dtype, name=x.name, location=x.location)

    def _count(self, least: int = 0) -> TensorView:
        places = [cut.place for cut in self._cuts]
        shape = [size if d in places else ONE for d, size in enumerate(self._shape)]

        def count(*index: Expr) -> list[Expr]:
            return [algebra.maximum(least, algebra.multiply(*(c.count(index[c.place]) for c in self._cuts)))]

        op, like = Iota(IndexMap.build(shape, count)), self._like
        return self._fusion.add(op, shape, like.dtype, name="count", location=like.location)

    def _apply(self, function: str, *operands: TensorView | Number) -> TensorView:
        fusion, like = self._fusion, self._like
        ready = tuple(
            x if isinstance(x, TensorView) else fusion.add(Constant(x), (), like.dtype) for x in operands
        )
        return applied(function, ready, like, DataType.Bool if function in COMPARISONS else None)


@dataclass(frozen=True, eq=False)
class Halves:
    """`first` has the segment's inputs, and writes `early`, then the partial results. `second` reads the
    segment's inputs, then the partial results, and writes `late`. Both count among the segment's outputs."""

    first: Fusion
    second: Fusion
    early: list[int]
    late: list[int]


def with_inputs(segment: Fusion) -> tuple[Fusion, dict[TensorView, TensorView]]:
    """An empty fusion with the segment's inputs, and the twin of each."""
    fusion = Fusion(segment.name, segment.sizes)
    fusion.gpu, fusion.index_bits = segment.gpu, segment.index_bits
    return fusion, {tv: fusion.add_input(tv.name, tv.extents, tv.dtype, tv.memory) for tv in segment.inputs}


def split_off_totals(segment: Fusion, config: Config) -> Halves:
    """The segment is flat, and is modified."""
    roles = Roles(segment)
    totals = {tv: roles.sides_of(tv) for tv in roles.reductions if not roles.is_whole(tv)}
    builders = {sides: _Parts(sides, roles, config) for sides in dict.fromkeys(totals.values())}
    after = {tv for total in totals for tv in nx.descendants(segment.graph, total)}
    for total, sides in totals.items():
        assert isinstance(total.definition, Reduction)
        terms = builders[sides].terms(total)
        kept = folded(total.definition.function, terms, [axis.is_reduction for axis in total.logical], total)
        index = [ZERO if axis.is_reduction else axis.index for axis in total.logical]
        finished = viewed(kept, total.axes, tuple(index), total.extents)
        for consumer in total.consumers:
            assert consumer.definition is not None
            operands = [finished if operand is total else operand for operand in consumer.operands]
            segment.define(consumer, rebuild(consumer.definition, operands))

    late = [n for n, out in enumerate(segment.outputs) if out in after]
    early = [n for n, out in enumerate(segment.outputs) if out not in after]
    (first, known), (second, given) = with_inputs(segment), with_inputs(segment)
    _copy_outputs(first, known, [segment.outputs[n] for n in early])
    for sides, builder in builders.items():
        innermost = roles.mma.axes.index(roles.sides[0 if sides == (1,) else 1])
        for partial in builder.partials:
            memory = padded_layout(partial, innermost, VECTOR_BYTES)
            first.add_output(first.import_tensors([partial], known)[0], memory, partial.name)
            given[partial] = second.add_input(partial.name, partial.extents, partial.dtype, memory)
    _copy_outputs(second, given, [segment.outputs[n] for n in late])
    return Halves(first, second, early, late)


def _copy_outputs(fusion: Fusion, known: dict[TensorView, TensorView], outputs: list[TensorView]) -> None:
    for out in outputs:
        assert out.memory is not None
        fusion.add_output(fusion.import_tensors(out.operands, known)[0], out.memory, out.name)
