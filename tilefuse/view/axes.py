"""Each tensor's axes: the transforms from its logical axes to its loops."""

from __future__ import annotations

from tilefuse.fusion.index import algebra
from tilefuse.fusion.ir.printer import definition
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.schedule.domain import Alias, IterDomain, Merge, Transform
from tilefuse.fusion.schedule.parallel import Grid, Loop, Parallel, Ranks, Tile
from tilefuse.view.drawing import Drawing, Edge, Node
from tilefuse.view.markup import Markup, tag
from tilefuse.view.subject import Subject

_EXTENT_CHARACTERS = 8  # the tooltip has any that is longer


def _kind(parallel: Parallel) -> str:
    if isinstance(parallel, Loop):
        return "serial"
    return (
        "tile" if isinstance(parallel, Tile) else "block" if isinstance(parallel, Grid | Ranks) else "thread"
    )


def _extent(axis: IterDomain, subject: Subject) -> str:
    """An extent as it is written if that is short, and otherwise its value for the program's sizes."""
    text = str(axis.extent)
    if len(text) <= _EXTENT_CHARACTERS:
        return text
    try:
        return f"={algebra.evaluate(axis.extent, subject.values)}"
    except KeyError:  # it differs from block to block
        return "varies"


def _derivation(tv: TensorView) -> tuple[list[Transform], set[IterDomain]]:
    """The steps and axes that lead to its loops. An inlined tensor starts with its consumer's."""
    steps: list[Transform] = []
    needed = set(tv.loop)
    for step in reversed([*(tv.window.history if tv.window else ()), *tv.transforms]):
        if needed.intersection(step.outputs) and not any(step is known for known in steps):
            steps.append(step)
            needed.update(step.inputs)
    return steps[::-1], needed


def _tree(tv: TensorView, subject: Subject) -> Markup:
    nodes: dict[IterDomain, Node] = {}
    edges: list[Edge] = []

    def node(axis: IterDomain, row: int = 0, how: str = "") -> Node:
        return nodes.setdefault(axis, Node(row, axis.name, _extent(axis, subject), "axis", f"{axis!r} {how}"))

    steps, needed = _derivation(tv)
    for step in steps:
        if isinstance(step, Alias):  # the same axis under another tensor's name
            if step.shared not in nodes:
                nodes[step.shared] = node(step.own)
                nodes[step.shared].title = step.shared.name
            continue
        sources = [node(axis) for axis in step.inputs]
        for axis in filter(needed.__contains__, step.outputs):
            made = node(axis, max(source.row for source in sources) + 1, f"from {step}")
            kind = "merge" if isinstance(step, Merge) else "plain"
            edges += [Edge(source, made, kind) for source in sources if source.row < made.row]
    for axis in tv.loop:
        node(axis).kind = _kind(tv.parallel_type(axis))
    return Drawing(list(dict.fromkeys(nodes.values())), edges).svg(f"The axes of {tv.name}")


def _loops(tv: TensorView, subject: Subject) -> Markup:
    chips = []
    for depth, axis in enumerate(tv.loop, start=1):
        parallel = tv.parallel_type(axis)
        text = [tag("b", axis.name), f" {_extent(axis, subject)} {parallel}"]
        chips.append(tag(f"span.chip.{_kind(parallel)}", text, title=repr(axis)))
        if tv.host is not None and depth == tv.depth:
            chips.append(tag("span.inlined", f"\u25c2 loops of {tv.host.name}"))
    return tag("div.loops", chips)


def _card(subject: Subject, tv: TensorView, *, is_open: bool) -> Markup:
    if tv.definition is None:
        body = [tag("p", f"Strides {list(tv.memory.strides)}." if tv.memory else "Passed by value.")]
    elif tv.window is None and tv.memory is None:
        body = [tag("p", "It has no loops and no storage: it is computed where it is read.")]
    else:
        body = [_tree(tv, subject), tag("p.note", "Its loops, outermost first:"), _loops(tv, subject)]
    summary = tag("summary", tag("b", repr(tv)), f" = {definition(tv)}")
    return tag("details.tensor", summary, body, data_card=subject.keys([tv]), open="" if is_open else None)


def draw_axes(subject: Subject) -> Markup:
    """Draws the axes of the tensors that have loops. The others appear when they are chosen."""
    scheduled = [tv for tv in subject.tensors if tv.definition and (tv.window or tv.memory)]
    first = next((tv for tv in scheduled if tv.reduction_axes), scheduled[-1])
    others = [tv for tv in subject.tensors if not any(tv is other for other in scheduled)]
    return tag(
        "div",
        tag("div.unscheduled", (_card(subject, tv, is_open=False) for tv in others)),
        (_card(subject, tv, is_open=tv is first) for tv in scheduled),
    )
