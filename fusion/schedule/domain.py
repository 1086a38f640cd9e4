"""Axes, and the transforms that derive one axis from another."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import TRUE, ZERO, Expr, Index, Var
from tilefuse.fusion.schedule.grouped import SplitGroups, SplitRange, TakeGroup
from tilefuse.fusion.schedule.tile_scheduler import Sharing, TakeShare
from tilefuse.fusion.schedule.transcript import primitive

if TYPE_CHECKING:
    from tilefuse.fusion.ir.nodes import Element, Number
    from tilefuse.fusion.ir.tensor import TensorView


class IterDomain:
    """An axis: the integers from 0 up to `extent`. The object is its identity, and tensors may share it."""

    def __init__(self, extent: Index, name: str = "i", *, is_reduction: bool = False) -> None:
        # Each axis has a constant of its own, so that a listener can tell whose it is.
        value = algebra.constant(extent)
        self.extent = algebra.expr(extent if value is None else value)
        self.name = name
        self.is_reduction = is_reduction
        self.var = Var(name, self.extent)
        self.is_broadcast = self.extent == 1

    @property
    def index(self) -> Expr:
        """A position on this axis."""
        return ZERO if self.is_broadcast else self.var

    @primitive
    def named(self, name: str) -> IterDomain:
        """Rename the axis, and so its loop variable in the generated code."""
        self.name = self.var.name = name
        return self

    def __repr__(self) -> str:
        return f"{'r:' * self.is_reduction}{self.name}{{{self.extent}}}"


Position: TypeAlias = "dict[IterDomain, Expr]"


@dataclass(frozen=True)
class Split:
    """Splits an axis: whole = outer * inner.extent + inner."""

    whole: IterDomain
    outer: IterDomain
    inner: IterDomain

    @property
    def inputs(self) -> tuple[IterDomain, ...]:
        return (self.whole,)

    @property
    def outputs(self) -> tuple[IterDomain, ...]:
        return (self.outer, self.inner)

    @property
    def is_exact(self) -> bool:
        whole = self.whole.extent
        return self.outer.extent * self.inner.extent == whole or any(
            whole % part.extent == 0 and other.extent == algebra.ceildiv(whole, part.extent)
            for part, other in ((self.inner, self.outer), (self.outer, self.inner))
        )

    def forward(self, at: Position) -> tuple[Expr, ...]:
        return at[self.whole] // self.inner.extent, at[self.whole] % self.inner.extent

    def backward(self, at: Position) -> tuple[Expr, ...]:
        return (ZERO if self.whole.is_broadcast else at[self.outer] * self.inner.extent + at[self.inner],)

    def valid(self, at: Position) -> Expr:
        if self.whole.is_broadcast:  # whose position is 0 in the overhang too
            return algebra.less(at[self.outer] + at[self.inner], 1)
        return TRUE if self.is_exact else algebra.less(at[self.whole], self.whole.extent)

    def __str__(self) -> str:
        return f"split {self.whole} -> {self.outer}, {self.inner}"


@dataclass(frozen=True)
class Merge:
    """Merges two axes. `whole` walks them row by row, or down `group` rows before the next column.

    The last group may be shorter, so the walk has no holes.
    """

    outer: IterDomain
    inner: IterDomain
    whole: IterDomain
    group: int = 1

    @property
    def inputs(self) -> tuple[IterDomain, ...]:
        return (self.outer, self.inner)

    @property
    def outputs(self) -> tuple[IterDomain, ...]:
        return (self.whole,)

    def _height(self, first_row: Expr) -> Expr:
        rows = algebra.constant(self.outer.extent)
        if rows is None:
            return algebra.minimum(self.group, algebra.maximum(1, self.outer.extent - first_row))
        # Known ranges would fold that maximum away, and leave an overhanging tile a divisor below 1.
        return algebra.select(
            algebra.less(first_row + self.group, rows), self.group, (rows - 1) % self.group + 1
        )

    def forward(self, at: Position) -> tuple[Expr, ...]:
        first = at[self.outer] // self.group * self.group
        return (
            first * self.inner.extent + at[self.inner] * self._height(first) + at[self.outer] % self.group,
        )

    def backward(self, at: Position) -> tuple[Expr, ...]:
        if self.inner.is_broadcast or self.outer.is_broadcast:  # whose position must visibly be 0
            return (at[self.whole], ZERO) if self.inner.is_broadcast else (ZERO, at[self.whole])
        per_group = self.inner.extent * self.group
        first, inside = at[self.whole] // per_group * self.group, at[self.whole] % per_group
        height = self._height(first)
        return first + inside % height, inside // height

    def landmarks(self, at: Position) -> dict[Expr, str]:
        """What `backward` computes on its way, with names for the generated code."""
        per_group = self.inner.extent * self.group
        group, inside = at[self.whole] // per_group, at[self.whole] % per_group
        height, left = self._height(group * self.group), self.outer.extent - group * self.group
        found = {group: "band", inside: f"{self.whole.name}_in_band", height: "band_height"}
        return found | {
            inside % height: f"{self.outer.name}_in_band",
            algebra.maximum(1, left): f"{self.outer.name}s_left",
        }

    def valid(self, at: Position) -> Expr:
        return TRUE

    def __str__(self) -> str:
        grouped = f" in groups of {self.group}" * (self.group > 1)
        return f"merge {self.outer}, {self.inner}{grouped} -> {self.whole}"


@dataclass(frozen=True)
class Alias:
    """Runs `own` as `shared`, an equivalent axis of another tensor."""

    own: IterDomain
    shared: IterDomain

    @property
    def inputs(self) -> tuple[IterDomain, ...]:
        return (self.own,)

    @property
    def outputs(self) -> tuple[IterDomain, ...]:
        return (self.shared,)

    def forward(self, at: Position) -> tuple[Expr, ...]:
        return (at[self.own],)

    def backward(self, at: Position) -> tuple[Expr, ...]:
        return (at[self.shared],)

    def valid(self, at: Position) -> Expr:
        return TRUE

    def __str__(self) -> str:
        return f"alias {self.own} -> {self.shared}"


@dataclass(frozen=True)
class Zigzag:
    """`order` takes the positions of `whole` from both ends in turn: the last, the first, and so on."""

    whole: IterDomain
    order: IterDomain

    @property
    def inputs(self) -> tuple[IterDomain, ...]:
        return (self.whole,)

    @property
    def outputs(self) -> tuple[IterDomain, ...]:
        return (self.order,)

    def backward(self, at: Position) -> tuple[Expr, ...]:
        i, last = at[self.order], self.whole.extent - 1
        return (algebra.select(algebra.equal(i % 2, 0), algebra.maximum(0, last - i // 2), i // 2),)

    def valid(self, at: Position) -> Expr:
        return TRUE

    def __str__(self) -> str:
        return f"zigzag {self.whole} -> {self.order}"


@dataclass(frozen=True)
class Align:
    """`aligned` starts before `whole`, at a multiple of `width` in the row-major walk of [rows, whole]."""

    whole: IterDomain
    aligned: IterDomain
    rows: IterDomain
    width: int

    @property
    def inputs(self) -> tuple[IterDomain, ...]:
        return (self.whole,)

    @property
    def outputs(self) -> tuple[IterDomain, ...]:
        return (self.aligned,)

    def lead(self, at: Position) -> Expr:
        """How many positions come before a row's first element."""
        return at[self.rows] * self.whole.extent % self.width

    def forward(self, at: Position) -> tuple[Expr, ...]:
        return (at[self.whole] + self.lead(at),)

    def backward(self, at: Position) -> tuple[Expr, ...]:
        return (at[self.aligned] - self.lead(at),)

    def valid(self, at: Position) -> Expr:
        return algebra.within(at[self.whole], self.whole.extent)

    def __str__(self) -> str:
        return f"align {self.whole} to {self.width} in each of {self.rows} -> {self.aligned}"


# A variable and its value: an expression, or an element of an input.
Binding: TypeAlias = "tuple[Var, Expr | tuple[TensorView, Element]]"


@dataclass(frozen=True, eq=False)
class TakeSteps:
    """Runs `part` over those steps of the reduction axis `whole` that the masks do not empty."""

    whole: IterDomain
    part: IterDomain
    step: Var
    is_whole: Var  # whether the masks leave this step whole. Each then has its `settled` value throughout
    settled: Mapping[TensorView, Number]
    before_loop: tuple[Binding, ...]  # among them the extent of `part`
    each_step: tuple[Binding, ...]  # among them `step` and `is_whole`

    @property
    def inputs(self) -> tuple[IterDomain, ...]:
        return (self.whole,)

    @property
    def outputs(self) -> tuple[IterDomain, ...]:
        return (self.part,)

    @property
    def tables(self) -> list[TensorView]:
        return [value[0] for _, value in (*self.before_loop, *self.each_step) if not isinstance(value, Expr)]

    def backward(self, at: Position) -> tuple[Expr, ...]:
        return (ZERO if self.whole.is_broadcast else self.step,)

    def valid(self, at: Position) -> Expr:
        return TRUE

    def __str__(self) -> str:
        masks = ", ".join(dict.fromkeys(tv.name for tv in self.settled))
        return f"skip the steps of {self.whole} that {masks} leaves empty -> {self.part}"


Transform: TypeAlias = (
    Split
    | Merge
    | Alias
    | Zigzag
    | Align
    | Sharing
    | TakeShare
    | SplitGroups
    | SplitRange
    | TakeGroup
    | TakeSteps
)


def parameters(step: Transform) -> tuple[IterDomain, ...]:
    """The loops whose positions the step depends on, but which it leaves as they are."""
    return (step.rows,) if isinstance(step, Align) else ()


def walk_back(transforms: list[Transform] | tuple[Transform, ...], at: Position) -> Position:
    """Add to `at` every axis that the known ones were derived from."""
    for step in reversed(transforms):
        needed = step.outputs + (step.sharing.outputs if isinstance(step, TakeShare) else ())
        needed += parameters(step)
        if all(axis in at for axis in needed) and not all(axis in at for axis in step.inputs):
            for axis, value in zip(step.inputs, step.backward(at), strict=True):
                at.setdefault(axis, value)
    return at


def walk_forward(transforms: list[Transform] | tuple[Transform, ...], at: Position) -> Position:
    """Add to `at` every axis that is derived from the known ones."""
    for step in transforms:
        if not isinstance(step, Split | Merge | Alias | Align):
            continue  # a shared tile has no one visit
        needed = step.inputs + parameters(step)
        if all(axis in at for axis in needed) and not all(axis in at for axis in step.outputs):
            for axis, value in zip(step.outputs, step.forward(at), strict=True):
                at.setdefault(axis, value)
    return at
