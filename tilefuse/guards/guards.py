"""A list of conditions on live objects, compiled into one Python function."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from tilefuse.guards import values
from tilefuse.guards.values import ABSENT

__all__ = ["ABSENT", "Guards"]


class Guards:
    """Straight-line code that starts at some roots, reads its way from object to object, and tests each."""

    def __init__(self) -> None:
        # Each line has the state that it reads, as the user writes it, and the weak root that it depends on.
        self._lines: list[tuple[str, str, weakref.ref[Any] | None]] = []
        self._roots: dict[str | None, weakref.ref[Any]] = {}  # by variable
        self._names: dict[int, str] = {}
        self._scope: dict[str, Any] = {
            name: getattr(values, name) for name in ("ABSENT", "same", "all_same", "stored_attribute")
        }

    def constant(self, value: object) -> str:
        """A name by which the code knows `value`, and keeps it alive."""
        name = self._names.setdefault(id(value), f"c{len(self._scope)}")
        self._scope[name] = value
        return name

    def bind(self, expression: str, label: str, source: str | None = None) -> str:
        """A variable that holds the value of an expression in the variable `source`."""
        name = f"v{len(self._lines)}"
        if source in self._roots:
            self._roots[name] = self._roots[source]
        self._lines.append((f"{name} = {expression}", label, self._roots.get(source)))
        return name

    def bind_weakly(self, value: object, label: str) -> str:
        """A variable that holds the value. If that is gone by the time of `compile`, so are its guards."""
        name, root = f"v{len(self._lines)}", weakref.ref(value)
        self._roots[name] = root
        self._lines.append((f"{name} = {self.constant(root)}()", label, root))
        return name

    def is_lasting(self, variable: str | None) -> bool:
        return variable is not None and variable not in self._roots

    def require(self, condition: str, label: str, source: str | None) -> None:
        self._lines.append((f"if not ({condition}): return {label!r}", label, self._roots.get(source)))

    def compile(self) -> Callable[[], str | None]:
        """A function that names the first state that has changed, or gives None."""
        kept = [(line, label) for line, label, root in self._lines if root is None or root() is not None]
        first_line = 3
        source = [
            "def changed():",
            "  try:",
            *(f"    {line}" for line, _ in kept),
            "    return None",
            "  except Exception as error:",  # an attribute or an entry has gone
            f"    return labels[error.__traceback__.tb_lineno - {first_line}]",
        ]
        code = compile("\n".join(source), "<tilefuse guards>", "exec")
        used = {name for inner in code.co_consts for name in getattr(inner, "co_names", ())}
        scope = {name: value for name, value in self._scope.items() if name in used}
        exec(code, scope := scope | {"labels": [label for _, label in kept]})
        changed: Callable[[], str | None] = scope.pop("changed")
        return changed
