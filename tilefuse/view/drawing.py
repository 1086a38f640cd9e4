"""Draws a directed graph from top to bottom, in rows."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

import networkx as nx

from tilefuse.view.markup import Markup, shortened, tag

# In pixels. Labels are monospaced, so their width is known without a browser.
ROW, HEIGHT, GAP, MARGIN = 58, 36, 14, 14
_TITLE_CHARACTER, _DETAIL_CHARACTER, _PADDING = 7.3, 6.1, 18
_MAX_CHARACTERS = 34
_SWEEPS = 4  # more no longer move anything in a fusion's graphs


@dataclass(eq=False)
class Node:
    """A box of the drawing. Without a title, it only holds a place for an edge that passes its row."""

    row: int
    title: str = ""
    detail: str = ""
    kind: str = ""
    tooltip: str = ""
    attributes: dict[str, object] = field(default_factory=dict)
    x: float = 0.0  # of its middle

    @property
    def width(self) -> float:
        title, detail = (min(len(text), _MAX_CHARACTERS) for text in (self.title, self.detail))
        return max(title * _TITLE_CHARACTER, detail * _DETAIL_CHARACTER) + _PADDING * bool(title)

    @property
    def y(self) -> int:
        return MARGIN + self.row * ROW


@dataclass(frozen=True)
class Edge:
    start: Node
    end: Node
    kind: str = "plain"


class Drawing:
    def __init__(self, nodes: Sequence[Node], edges: Sequence[Edge], *, min_width: float = 0) -> None:
        self._nodes = nodes
        self._paths = [
            (edge.kind, [edge.start, *map(Node, range(edge.start.row + 1, edge.end.row)), edge.end])
            for edge in edges
        ]
        graph: nx.DiGraph[Node] = nx.DiGraph()
        graph.add_nodes_from(nodes)
        for _, path in self._paths:
            nx.add_path(graph, path)
        _place(graph)
        left = min((node.x - node.width / 2 for node in graph), default=0.0)
        used = max((node.x + node.width / 2 for node in graph), default=0.0) - left
        self.width = max(used + 2 * MARGIN, min_width)
        self.height = max((node.y for node in nodes), default=0) + HEIGHT + MARGIN
        for node in graph:
            node.x += (self.width - used) / 2 - left

    def svg(self, label: str, background: Sequence[Markup] = (), foreground: Sequence[Markup] = ()) -> Markup:
        edges = (tag(f"path.edge.{kind}", d=_curve(path)) for kind, path in self._paths)
        picture = tag(
            "svg",
            background,
            edges,
            map(_box, self._nodes),
            foreground,
            viewBox=f"0 0 {self.width:.0f} {self.height}",
            style=f"max-width:{self.width:.0f}px;min-width:{0.7 * self.width:.0f}px",
            aria_label=label,
        )
        return tag("div.drawing", picture)


def _place(graph: nx.DiGraph[Node]) -> None:
    """Sweeps down and up, moving each node toward the mean of its neighbors in the row before."""
    rows = [
        list(nodes) for _, nodes in itertools.groupby(sorted(graph, key=lambda n: n.row), lambda n: n.row)
    ]
    for sweep in range(2 * _SWEEPS + 1):
        neighbors = graph.succ if sweep % 2 else graph.pred
        for row in reversed(rows) if sweep % 2 else rows:
            wanted = {node: fmean([other.x for other in neighbors[node]] or [node.x]) for node in row}
            row.sort(key=wanted.__getitem__)
            free = -float("inf")
            for node in row:
                node.x = max(wanted[node], free + node.width / 2)
                free = node.x + node.width / 2 + GAP
            drift = fmean(node.x - wanted[node] for node in row)
            for node in row:
                node.x -= drift


def _curve(path: Sequence[Node]) -> str:
    parts = [f"M{path[0].x:.0f} {path[0].y + HEIGHT}"]
    for above, below in itertools.pairwise(path):
        middle = (above.y + HEIGHT + below.y) // 2
        parts.append(f"C{above.x:.0f} {middle} {below.x:.0f} {middle} {below.x:.0f} {below.y}")
        parts += [f"v{HEIGHT}"] * (below is not path[-1])
    return "".join(parts)


def _box(node: Node) -> Markup:
    return tag(
        f"g.node.{node.kind}",
        tag("title", node.tooltip or f"{node.title} {node.detail}"),
        tag("rect", x=node.x - node.width / 2, y=node.y, width=node.width, height=HEIGHT, rx=6),
        tag("text.title", shortened(node.title, _MAX_CHARACTERS), x=node.x, y=node.y + 15),
        tag("text.detail", shortened(node.detail, _MAX_CHARACTERS), x=node.x, y=node.y + 29),
        **node.attributes,
    )
