"""Writes the kernel IR and index expressions as JSON, and reads them back.

Reading builds only the plain records that are listed here, and calls nothing that the text names. Each object
is written once, in a table, so that buffers and variables keep their identity.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from typing import Any, TypeAlias

from tilefuse.codegen import kernel_ir, ptx
from tilefuse.fusion.dtypes import DataType
from tilefuse.fusion.errors import Location
from tilefuse.fusion.index import expr
from tilefuse.fusion.index.expr import Const, Expr, Sum, Var
from tilefuse.fusion.ir.nodes import Assertion
from tilefuse.fusion.schedule.parallel import MemoryType
from tilefuse.fusion.target import atoms
from tilefuse.fusion.target.gpu import RESIDENT_CLUSTERS

Parts: TypeAlias = Callable[[Any], tuple[str, Iterable[Any]]]
Build: TypeAlias = Callable[[str, list[Any]], Any]

_MODULES = (kernel_ir, ptx, expr, atoms)
_MEMBERS = [*(each for module in _MODULES for each in vars(module).values()), DataType, MemoryType, Location]
_TYPES: dict[str, Any] = {
    f"{kind.__module__}.{kind.__name__}": kind
    for kind in _MEMBERS
    if isinstance(kind, type) and kind.__module__.startswith("tilefuse.")
    if dataclasses.is_dataclass(kind) or issubclass(kind, Enum | Expr)
}
_NAMES = {kind: name for name, kind in _TYPES.items()}


def dumps(value: object, variables: Sequence[Var] = (), parts: Parts | None = None) -> str:
    """`variables` are written by their position, and `loads` takes others in their place.

    For other objects than the kernel IR, `parts` stands in for `parts_of`, and `build` for `built`.
    """
    writer = _Writer([RESIDENT_CLUSTERS, *variables], parts or parts_of)
    root = writer.write(value)
    return json.dumps([writer.table, root], separators=(",", ":"))


def loads(text: str | bytes, variables: Sequence[Var] = (), build: Build | None = None) -> Any:
    """Raises `ValueError` for text that `dumps` did not write."""
    objects: list[Any] = [RESIDENT_CLUSTERS, *variables]

    def read(item: Any) -> Any:
        return objects[item[0]] if type(item) is list else item

    try:
        table, root = json.loads(text)
        for kind, *items in table:
            objects.append((build or built)(kind, [read(item) for item in items]))
        return read(root)
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"not a serialized kernel: {error!r}") from None


class _Writer:
    """A number, a string or None stands for itself, and `[n]` for the nth object."""

    def __init__(self, known: Iterable[Var], parts: Parts) -> None:
        self._parts = parts
        self.table: list[list[Any]] = []
        self._places: dict[Any, int] = {}
        self._kept: list[object] = []  # so that no id is used twice
        self._first = 0
        for var in known:
            self._places[var], self._first = self._first, self._first + 1

    def write(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, str):
            return value
        key = value if isinstance(value, Expr) else (id(value),)
        if (place := self._places.get(key)) is None:
            kind, items = self._parts(value)
            self.table.append([kind, *map(self.write, items)])
            place = self._places[key] = self._first + len(self.table) - 1
            self._kept.append(value)
        return [place]


def parts_of(value: Any) -> tuple[str, Iterable[Any]]:
    match value:
        case Var() if value.origin is not value:
            return "refined", (value.origin, value.divisor, value.hi)
        case Var():
            return "var", (value.name, value.limit, value.lo, value.divisor, value.definition)
        case Const(number):
            return _NAMES[Const], (number,)
        case Sum(terms, constant):
            return _NAMES[Sum], (terms, constant)
        case Expr():
            return _NAMES[type(value)], value.args
        case Enum():
            return _NAMES[type(value)], (value.name,)
        case Assertion():
            return "assertion", (value.message, value.location)
        case float():
            return "float", (value.hex(),)
        case complex():
            return "complex", (value.real, value.imag)
        case tuple() | list():
            return "tuple", value
        case dict():
            return "dict", value.items()
    # A field that is not compared, such as a statement's tensors, is only for people.
    return _NAMES[type(value)], [
        getattr(value, field.name) for field in dataclasses.fields(value) if field.compare
    ]


def built(kind: str, items: list[Any]) -> Any:
    match kind, items:
        case "tuple", _:
            return tuple(items)
        case "dict", _:
            return dict(items)
        case "float", [text]:
            return float.fromhex(text)
        case "complex", _:
            return complex(*items)
        case "assertion", _:
            return Assertion(*items)
        case "refined", [origin, divisor, hi]:
            return Var.refined(origin, divisor=divisor, at_most=hi)
        case "var", [name, limit, lo, divisor, definition]:
            var = Var(name, limit, lo=lo, divisor=divisor)
            var.definition = definition
            return var
    made = _TYPES[kind]
    return made[items[0]] if issubclass(made, Enum) else made(*items)
