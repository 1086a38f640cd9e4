"""HTML and SVG, built so that any plain string is escaped and a user's names stay text."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence
from typing import TypeAlias


class Markup(str):
    """Text that is HTML already."""


Content: TypeAlias = "str | Iterable[Content] | None"


def joined(content: Content) -> Markup:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else Markup(html.escape(content))
    return Markup("".join(map(joined, content or ())))


def _attribute(value: object) -> str:
    return f"{value:.1f}" if isinstance(value, float) else html.escape(str(value))


def tag(name: str, *content: Content, **attributes: object) -> Markup:
    """Builds an element.

    `name` may end in classes, as in "div.card". In an attribute `_` is `-`, and None omits it.
    """
    element, *classes = name.split(".")
    attributes = {"class": " ".join(classes) or None, **attributes}
    written = "".join(
        f' {key.replace("_", "-")}="{_attribute(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{element}{written}>{joined(content)}</{element}>")


def row(cells: Sequence[Content], **attributes: object) -> Markup:
    return tag("tr", (tag("td", cell) for cell in cells), **attributes)


def table(headings: Sequence[str], rows: Iterable[Markup]) -> Markup:
    return tag("table", tag("tr", (tag("th", heading) for heading in headings)), rows)


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "\u2026"
