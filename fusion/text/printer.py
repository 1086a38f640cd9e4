"""Writes a listing down, one op call to a line, so that it parses back to the same calls."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tilefuse.fusion.dtypes import DataType
from tilefuse.fusion.errors import DefinitionError
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ops.context import map_leaves
from tilefuse.fusion.ops.promotion import DeclaredComplexDouble, DeclaredDouble
from tilefuse.fusion.ops.recording import RecordedCall
from tilefuse.fusion.ops.symbolic import Size
from tilefuse.fusion.text.limits import MAX_INTEGER
from tilefuse.fusion.text.listing import CONSTANTS, SIZE_OPERATORS, Listing
from tilefuse.fusion.text.syntax import VERSION

_SIGNS = {name: sign for sign, name in SIZE_OPERATORS.items()}


def write(listing: Listing, params: Mapping[str, Any]) -> str:
    return "".join(f"{line}\n" for line in _Printer(listing).lines(params))


def _symbolic(values: Any) -> list[int]:
    """The ids of the tensors and sizes among some arguments or results."""
    leaves: list[object] = []
    map_leaves(leaves.append, values)
    return [id(leaf) for leaf in leaves if isinstance(leaf, TensorView | Size)]


def _needed(listing: Listing) -> list[RecordedCall]:
    """The calls to print: all but unused sizes, and the answers that Python got, which later calls hold."""
    used: set[int] = set()
    kept = []
    for call in reversed(listing.recording.calls):
        results = _symbolic(call.results)
        if results and (not isinstance(call.results, Size) or results[0] in used):
            used.update(_symbolic((call.args, call.kwargs)))
            kept.append(call)
    return kept[::-1]


class _Printer:
    def __init__(self, listing: Listing) -> None:
        self._listing = listing
        self._names: dict[int, str] = {}
        self._taken = set(CONSTANTS)
        self._unnamed = 0

    def lines(self, params: Mapping[str, Any]) -> Iterator[str]:
        listing = self._listing
        yield f"version {VERSION}"
        if params:
            yield f"params {', '.join(self._keywords(params))}"
        sizes: dict[str, str] = {}
        for declared, tv in zip(listing.inputs, listing.recording.inputs, strict=True):
            self._names[id(tv)] = name = self._fresh(declared.name)
            for size in declared.shape or ():
                if isinstance(size, str) and size not in sizes:
                    sizes[size] = self._fresh(size)
            extents = [sizes[size] if isinstance(size, str) else str(size) for size in declared.shape or ()]
            kind = declared.dtype.short + ("" if declared.shape is None else f"[{', '.join(extents)}]")
            yield ", ".join([f"input {name}: {kind}", *self._keywords(declared.options)])
        for call in _needed(listing):
            yield f"{self._target(call.results, is_outermost=True)} = {self._call(call)}"
        for tv in listing.recording.outputs:
            yield f"output {self._names[id(tv)]}"

    def _fresh(self, name: str) -> str:
        found, number = name, 1
        while found in self._taken:
            number += 1
            found = f"{name}_{number}"
        self._taken.add(found)
        return found

    def _target(self, result: object, *, is_outermost: bool = False) -> str:
        if isinstance(result, tuple):
            names = ", ".join(map(self._target, result)) + "," * (len(result) == 1)
            return names if is_outermost else f"({names})"
        if not isinstance(result, TensorView | Size):
            return self._fresh("_")
        name = self._listing.names.get(id(result))
        while name is None or (name in self._taken and id(result) not in self._listing.names):
            name, self._unnamed = f"t{self._unnamed}", self._unnamed + 1
        self._names[id(result)] = self._fresh(name)
        return self._names[id(result)]

    def _call(self, call: RecordedCall) -> str:
        args = [self._value(arg) for arg in call.args]
        if call.name in _SIGNS:
            return f" {_SIGNS[call.name]} ".join(args)
        if call.name == "getitem":
            is_listed = isinstance(call.args[1], tuple) and call.args[1]
            return f"{args[0]}[{args[1][1:-1] if is_listed else args[1]}]"
        return f"{call.name}({', '.join([*args, *self._keywords(call.kwargs)])})"

    def _keywords(self, values: Mapping[str, Any]) -> list[str]:
        return [f"{key}={self._value(value)}" for key, value in values.items()]

    def _value(self, value: object) -> str:
        match value:
            case TensorView() | Size():
                return self._names[id(value)]
            case DataType():
                return value.short
            case None | bool():
                return repr(value)
            case int():
                return repr(int(value) if abs(value) < MAX_INTEGER else float(value))  # as ops take it
            case DeclaredDouble():
                return f"f64({float(value)!r})"
            case DeclaredComplexDouble():
                return f"c128({self._value(complex(value))})"
            case float():
                return repr(float(value))
            case complex():
                return f"complex({value.real!r}, {value.imag!r})"
            case str():
                return json.dumps(value)
            case slice():
                parts = (value.start, value.stop) + (value.step,) * (value.step is not None)
                return ":".join("" if part is None else self._value(part) for part in parts)
            case Sequence():
                return f"({', '.join(map(self._value, value))}{',' * (len(value) == 1)})"
        if value is Ellipsis:
            return "..."
        raise DefinitionError(f"{value!r} has no text form. Pass ops numbers, strings, dtypes and tuples.")
