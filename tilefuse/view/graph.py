"""The picture of the whole program: each kernel's tensors, and the cuts between kernels."""

from __future__ import annotations

from collections.abc import Sequence

import networkx as nx

from tilefuse.fusion.ir.nodes import Constant, Iota, MmaOp, Pointwise, Reduction, View
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.schedule.parallel import MemoryType
from tilefuse.scheduler.plan import Slot
from tilefuse.view.drawing import HEIGHT, MARGIN, ROW, Drawing, Edge, Node
from tilefuse.view.markup import Markup, shortened, tag
from tilefuse.view.subject import Subject, operation, origin

_MIN_WIDTH = 560  # room for a kernel's name
_CAPTION_CHARACTERS = 76


def _is_free(tv: TensorView) -> bool:
    """Whether it has no storage and no loops: it is computed where it is read."""
    return tv.window is None and isinstance(tv.definition, Pointwise | Constant | Iota | View)


def _groups(subject: Subject) -> dict[TensorView, TensorView]:
    """The tensor that stands for each, so that an op such as gelu is one node and not ten."""
    leader: dict[TensorView, TensorView] = {}
    for tv in reversed(subject.tensors):
        readers = list({leader[reader]: None for reader in tv.consumers if reader in leader})
        leader[tv] = tv
        if len(readers) == 1 and _is_free(tv):
            is_same_op = (
                isinstance(readers[0].definition, Pointwise | View) and tv.location == readers[0].location
            )
            if is_same_op or not tv.operands:
                leader[tv] = readers[0]
    return leader


def _kind(tv: TensorView) -> str:
    if tv.memory_type is not MemoryType.Local:
        return str(tv.memory_type.value)
    return "math" if isinstance(tv.definition, MmaOp | Reduction) else "registers"


def _node(subject: Subject, tv: TensorView, members: Sequence[TensorView], row: int) -> Node:
    steps = dict.fromkeys(operation(member) for member in members if member.operands or member is tv)
    shape = f"{tv.dtype.short}[{', '.join(map(str, tv.extents))}]"
    detail = shape if tv.memory is not None or tv.definition is None else " ".join(steps)
    tooltip = f"{tv!r}: {', '.join(steps)}" + (f" ({origin(tv)})" if origin(tv) else "")
    attributes: dict[str, object] = {"data_t": subject.keys(reversed(members)), "tabindex": 0}
    return Node(row, subject.names.get(tv, tv.name), detail, _kind(tv), tooltip, attributes)


def _nodes(subject: Subject, first_row: int) -> dict[TensorView, Node]:
    """Places each node as low as it can go, so that an input stands just above its first use."""
    leader = _groups(subject)
    members: dict[TensorView, list[TensorView]] = {}
    for tv in subject.tensors:
        members.setdefault(leader[tv], []).append(tv)
    flow: nx.DiGraph[TensorView] = nx.DiGraph()
    flow.add_nodes_from(members)
    flow.add_edges_from((tv, leader[reader]) for tv in members for reader in subject.readers(tv))
    generations = nx.topological_generations(flow.reverse())
    height = {tv: n for n, generation in enumerate(generations) for tv in generation}
    last_row = first_row + max(height.values())
    nodes = {tv: _node(subject, tv, group, last_row - height[tv]) for tv, group in members.items()}
    return {tv: nodes[leader[tv]] for tv in subject.tensors}


def draw_graph(subjects: Sequence[Subject]) -> Markup:
    nodes: dict[Node, None] = {}
    edges: dict[Edge, None] = {}
    written: dict[Slot, Node] = {}
    bands, row = [], 0
    for subject in subjects:
        step, of = subject.step, _nodes(subject, row + 1)  # the first row holds the kernel's name
        nodes |= dict.fromkeys(of.values())
        pairs = ((of[tv], of[reader]) for tv in subject.tensors for reader in subject.readers(tv))
        edges |= {Edge(start, end): None for start, end in pairs if start is not end}
        reads = zip(step.fusion.inputs, step.inputs, strict=True)
        edges |= {Edge(written[slot], of[tv], "cut"): None for tv, slot in reads if slot in written}
        written |= {slot: of[tv] for tv, slot in zip(step.fusion.outputs, step.outputs, strict=True)}
        bands.append((subject, row, max(node.row for node in of.values())))
        row = bands[-1][2] + 1

    drawing = Drawing(list(nodes), list(edges), min_width=_MIN_WIDTH)
    boxes, captions = [], []
    for subject, first, last in bands:
        top = MARGIN + first * ROW + 2 - 10 * (first == 0)
        bottom = MARGIN + last * ROW + HEIGHT + 10
        size = {"width": drawing.width - 2, "height": bottom - top}
        boxes.append(tag("rect.band", x=1, y=top, rx=10, data_kernel=subject.number, **size))
        caption = shortened(f"{subject.number + 1}. {subject.kernel.name}", _CAPTION_CHARACTERS)
        captions.append(tag("text.caption", caption, x=12, y=top + 20))
    return drawing.svg("The tensors of each kernel", boxes, captions)
