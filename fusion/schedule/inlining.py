"""Windows, or computed regions: the part of a tensor that one iteration of its consumer's loops reads."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import networkx as nx

from tilefuse.fusion.errors import ScheduleError
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import ZERO, Expr, FloorDiv, Mod, Var
from tilefuse.fusion.ir.nodes import operand_index
from tilefuse.fusion.ir.traverse import forward_slice
from tilefuse.fusion.schedule.domain import (
    Alias,
    Align,
    IterDomain,
    Merge,
    Position,
    Split,
    TakeSteps,
    Transform,
    walk_back,
    walk_forward,
)
from tilefuse.fusion.schedule.grouped import SplitGroups, SplitRange

if TYPE_CHECKING:
    from tilefuse.fusion.ir.tensor import TensorView


@dataclass(frozen=True)
class Window:
    """The region that an inlined tensor computes: inside the loops `outer`, an element for each of `box`.

    The box's axes are the consumer's own, so the window never has to be inverted: a reader finds an element
    by its position on those axes, and `index` proves that it is the right one.
    """

    outer: tuple[IterDomain, ...]
    box: tuple[IterDomain, ...]
    index: tuple[Expr, ...]  # the element, in terms of those axes' variables
    history: tuple[Transform, ...] = ()  # how the consumer derived them
    unused: tuple[IterDomain, ...] = ()  # the consumer's inner loops on which the element does not depend
    consumer: TensorView | None = None  # if the window was made from what that tensor reads
    stepwise: tuple[Expr, ...] | None = None  # or else `index` as such a window would spell it

    def element(self, at: Position) -> tuple[Expr, ...]:
        values = {axis.var: at[axis] for axis in (*self.outer, *self.box)}
        return tuple(algebra.substitute(i, values) for i in self.index)


def position(tv: TensorView, at: Position) -> Position:
    """Extend a position in the tensor's loops to every axis that they derive from, logical ones included."""
    at = walk_back(tv.transforms, dict(at))
    if tv.window is not None:
        for axis in tv.window.unused:
            at.setdefault(axis, ZERO)
        walk_back(tv.transforms, walk_back(tv.window.history, at))  # a share depends on the consumer's axes
        at.update(zip(tv.axes, tv.window.element(at), strict=True))
        walk_back(tv.transforms, at)  # an aligned axis depends on its row
    return at


def at_loops(axes: Iterable[IterDomain]) -> Position:
    """The position that is each axis's own variable."""
    return {axis: axis.index for axis in axes}


def elements_read(
    producer: TensorView, consumer: TensorView, index: tuple[Expr, ...]
) -> set[tuple[Expr, ...] | None]:
    """Up to two of the elements of `producer` that one element of `consumer` reads; None if data decides.

    The paths between them may lead through any tensor but a reduction.
    """
    last = consumer.serial if consumer.fusion.is_in_order else consumer.fusion.count

    def ends_path(tv: TensorView) -> bool:
        return (
            bool(tv.reduction_axes) or tv.serial > last
        )  # or a residual stream would make planning quadratic

    between = {tv for tv in forward_slice([producer], ends_path) if not ends_path(tv)}
    stack, seen = [(consumer, index)], set()
    found: set[tuple[Expr, ...] | None] = set()
    while stack and len(found) < 2:
        tv, index = stack.pop()
        for slot, operand in enumerate(tv.operands):
            if operand is not producer and operand not in between:
                continue
            assert tv.definition is not None
            read = operand_index(tv.definition, slot, index)
            if operand is producer or read is None:
                found.add(read)
            elif (id(operand), read) not in seen:
                seen.add((id(operand), read))
                stack.append((operand, read))
    return found


def elements_read_at(
    producer: TensorView, consumer: TensorView, at: Position, given: Collection[IterDomain]
) -> set[tuple[Expr, ...] | None]:
    """The `elements_read` at a position that is known on the axes `given` and those they derive from.

    The consumer's transforms are undone one at a time, while the range of each axis is still known. So a
    reshape and the merge that reverses it cancel, even though a ragged tile will overhang both.
    """
    found = elements_read(producer, consumer, tuple(axis.index for axis in consumer.logical))
    return {index and _undone(consumer, index, at, given) for index in found}


def _undone(
    tv: TensorView, index: Sequence[Expr], at: Position, given: Collection[IterDomain]
) -> tuple[Expr, ...]:
    stages = [
        {
            axis.var: value
            for axis, value in zip(step.inputs, step.backward(at_loops(step.outputs)), strict=True)
        }
        for step in tv.transforms
        if isinstance(step, Split | SplitGroups | SplitRange | Merge | Alias)
        and not any(a in given for a in step.inputs)
    ]
    stages.append({axis.var: value for axis, value in at.items()})
    return tuple(functools.reduce(algebra.substitute, stages, i) for i in index)


def reads_in_place(reader: TensorView, tv: TensorView) -> bool:
    """Whether each position of the reader reads the element that the tensor's window holds there."""
    window = tv.window
    assert window is not None
    # A tensor that a consumer reads in place reads, in turn, what that consumer reads through it.
    while reader is not window.consumer and not reader.reduction_axes and reader.window is not None:
        if reader.window.consumer is None:
            break
        reader = reader.window.consumer
    if reader is window.consumer:
        return True
    if reader.window is not None and reader.window.consumer is not None:
        return False
    if window.consumer is None:  # its index came from a plain walk back, and only the same walk matches it
        at = position(reader, at_loops(reader.loop))
        return elements_read_at(tv, reader, at, reader.logical) == {window.index}
    axes = (*window.outer, *window.box)
    at = walk_back(reader.transforms, at_loops(axes))  # only a walk crosses a shared tile's visits
    return elements_read_at(tv, reader, at, axes) == {window.index}


def _read_index(
    producer: TensorView, consumer: TensorView, at: Position, given: Collection[IterDomain]
) -> tuple[Expr, ...]:
    found = elements_read_at(producer, consumer, at, given)
    if len(found) == 1 and (only := next(iter(found))) is not None:
        return only
    if not found:
        problem = "does not read it, other than through another reduction. Inline it at a tensor that does"
    elif None in found:
        problem = "reads it at positions that data decides. Leave it unscheduled"
    else:
        problem = "reads it at two different positions. Leave it unscheduled, to be computed where it is used"
    raise ScheduleError(f"{producer.name} cannot be inlined at {consumer.name}, which {problem}.")


def _coarsest(axes: Sequence[IterDomain], history: Sequence[Transform]) -> list[IterDomain]:
    """Undo the transforms that produced nothing but these axes, but not one that pads an axis to one tile."""
    result = list(axes)
    for step in reversed(history):
        pads = isinstance(step, Split) and step.outer.is_broadcast and not step.is_exact
        if (
            all(axis in result for axis in step.outputs)
            and not pads
            and not isinstance(step, TakeSteps | Align)
        ):
            first = min(result.index(axis) for axis in step.outputs)
            result = [axis for axis in result if axis not in step.outputs]
            result[first:first] = step.inputs
    return result


def _packing(
    axis: IterDomain, index: Sequence[Expr]
) -> tuple[list[Transform], list[IterDomain], Expr] | None:
    """Finds that several positions on an axis read one element, as 4-bit integers read a byte or a word.

    Returns the transforms that leave one axis over the elements, all the axes that they make, and the first
    position that reads each element.
    """

    def like(extent: Expr) -> IterDomain:
        return IterDomain(extent, axis.name, is_reduction=axis.is_reduction)

    steps: list[Transform] = []
    digits = [axis]
    while True:
        position = walk_back(steps, at_loops(digits))[axis]
        nodes = [node for i in index for node in algebra.substitute(i, {axis.var: position}).walk()]
        runs = {node.a: node.b for node in nodes if isinstance(node, FloorDiv | Mod) and not node.b.vars}
        whole = next((d for d in digits if d.var in runs and d.extent % runs[d.var] == 0), None)
        if whole is None:
            break
        steps.append(Split(whole, like(whole.extent // runs[whole.var]), like(runs[whole.var])))
        digits[digits.index(whole) : digits.index(whole) + 1] = steps[-1].outputs
    used = [digit for digit in digits if digit.var in nodes]
    if not used or digits[-1] in used:
        return None
    unused, merged = [digit for digit in digits if digit not in used], used[0]
    for digit in used[1:]:
        steps.append(Merge(merged, digit, merged := like(merged.extent * digit.extent)))
    return (
        steps,
        [merged, *unused],
        walk_back(steps, {merged: merged.index} | dict.fromkeys(unused, ZERO))[axis],
    )


def _parts_of(axes: Sequence[IterDomain], history: Sequence[Transform]) -> set[IterDomain]:
    """All that is split from the same axes as these are. No index shows whether a part of extent 1 counts."""
    family = set(axes)
    splits = [step for step in history if isinstance(step, Split)]
    for step in reversed(splits):
        family |= {step.whole} if not family.isdisjoint(step.outputs) else set()
    for step in splits:
        family |= {*step.outputs} if step.whole in family else set()
    return family


def window_in(producer: TensorView, consumer: TensorView, depth: int, *, whole_tiles: bool) -> Window:
    """The window of `producer` inside the first `depth` loops of `consumer`.

    With `whole_tiles` the box has the tile's axes as they were before the consumer divided them further, in
    the producer's logical order. Otherwise it has the consumer's own inner loops.
    """
    outer, inner = consumer.loop[:depth], list(consumer.loop[depth:])
    history = (*(consumer.window.history if consumer.window else ()), *consumer.transforms)
    dropped = consumer.window.unused if consumer.window else ()
    if whole_tiles:
        inner = _coarsest([*inner, *(axis for axis in dropped if axis.is_broadcast)], history)
    at = position(consumer, at_loops(outer) | walk_forward(history, at_loops(inner)))
    index = _read_index(producer, consumer, at, {*outer, *inner})

    for axis in tuple(inner) if whole_tiles else ():
        if (found := _packing(axis, index)) is not None:
            steps, axes, first = found
            index = tuple(algebra.substitute(i, {axis.var: first}) for i in index)
            inner[inner.index(axis) : inner.index(axis) + 1], history = axes, (*history, *steps)

    def first_use(axis: IterDomain) -> int:
        return next((d for d, i in enumerate(index) if axis.var in i.vars), -1)

    box = [axis for axis in inner if first_use(axis) >= 0]
    if not whole_tiles:
        parts = _parts_of(box, history)
        box = [axis for axis in inner if axis in box or (axis.is_broadcast and axis in parts)]
    if whole_tiles:
        box.sort(key=first_use)
    unused = (*(a for a in inner if a not in box), *dropped)
    return Window(outer, tuple(box), index, history, unused, consumer)


def own_window(tv: TensorView, depth: int) -> Window:
    """The window of a tensor that has been transformed like its consumer, and so has its loops already."""
    loops, reduced = tv.loop, tv.reduced_loops
    depth = min([depth, *(d for d, axis in enumerate(loops) if axis in reduced)])
    at = position(tv, at_loops(loops))
    box = tuple(axis for axis in loops[depth:] if axis not in reduced)
    stepwise = _undone(tv, [axis.index for axis in tv.axes], at, loops)
    return Window(loops[:depth], box, tuple(at[axis] for axis in tv.axes), stepwise=stepwise)


def equivalent_axes(tv: TensorView) -> dict[IterDomain, int]:
    """Number the fusion's logical axes, giving one number to those that some op reads in step."""
    links: nx.Graph[IterDomain] = nx.Graph()
    for consumer in tv.fusion.tensors:
        links.add_nodes_from(consumer.logical)
        by_var = {axis.var: axis for axis in consumer.logical}
        index = [axis.index for axis in consumer.logical]
        for slot, operand in enumerate(consumer.operands):
            assert consumer.definition is not None
            for axis, i in zip(
                operand.axes, operand_index(consumer.definition, slot, index) or (), strict=False
            ):
                if isinstance(i, Var) and i in by_var and by_var[i].extent == axis.extent:
                    links.add_edge(axis, by_var[i])
    return {axis: n for n, group in enumerate(nx.connected_components(links)) for axis in group}
