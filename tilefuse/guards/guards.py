"""A list of conditions on live objects, compiled into one Python function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilefuse.guards import values

ABSENT = object()


class Guards:
    """Straight-line code that starts at some roots, reads its way from object to object, and tests each."""

    def __init__(self) -> None:
        self._lines: list[tuple[str, str]] = []  # each with the state that it reads, as the user writes it
        self._conditions: set[str] = set()
        self._scope: dict[str, Any] = {"ABSENT": ABSENT, "same": values.same, "all_same": values.all_same}

    def constant(self, value: object) -> str:
        """A name by which the code knows `value`, and keeps it alive."""
        name = f"c{len(self._scope)}"
        self._scope[name] = value
        return name

    def bind(self, expression: str, label: str) -> str:
        """A variable that holds the expression's value."""
        name = f"v{len(self._lines)}"
        self._lines.append((f"{name} = {expression}", label))
        return name

    def require(self, condition: str, label: str) -> None:
        if condition not in self._conditions:
            self._conditions.add(condition)
            self._lines.append((f"if not ({condition}): return {label!r}", label))

    def compile(self) -> Callable[[], str | None]:
        """A function that names the first state that has changed, or gives None."""
        first_line = 3
        source = [
            "def changed():",
            "  try:",
            *(f"    {line}" for line, _ in self._lines),
            "    return None",
            "  except Exception as error:",  # an attribute or an entry has gone
            f"    return labels[error.__traceback__.tb_lineno - {first_line}]",
        ]
        scope = {**self._scope, "labels": [label for _, label in self._lines]}
        exec(compile("\n".join(source), "<tilefuse guards>", "exec"), scope)
        changed: Callable[[], str | None] = scope.pop("changed")
        return changed
