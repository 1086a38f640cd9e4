"""A structural hash of a fusion, which is the same in every process.

It covers every field of every node, and numbers tensors and size variables by position. So it is equal for
a model's equal layers, and it is the key of shared kernels, of tuning results and of the disk cache.
"""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from functools import cache
from typing import Any

from tilefuse.fusion.index.expr import Const, Expr, Sum, Var
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import IndexMap
from tilefuse.fusion.ir.tensor import TensorView


@dataclass(frozen=True)
class Fingerprint:
    digest: str  # of the structure
    names: str  # a digest of what tensors and sizes are called, which reaches only the text of the CUDA
    variables: tuple[Var, ...]  # the sizes and strides, in the order of their numbers
    refined: tuple[Var, ...]  # the forms of those that the fusion uses, of which more is known


def fingerprint(fusion: Fusion, facts: Iterable[Expr] = ()) -> Fingerprint:
    """The fingerprint of an unscheduled fusion, with any conditions that are known of its sizes."""
    writer, tensors = _Writer(), fusion.tensors
    lines = [repr((fusion.gpu, fusion.index_bits)), *map(writer.tensor, tensors)]
    lines.append(writer.text((tuple(fusion.inputs), tuple(fusion.outputs), tuple(facts))))
    names = [fusion.name, *(tv.name for tv in tensors), *(var.name for var in writer.variables)]
    return Fingerprint(digest(*lines), digest(*names), tuple(writer.variables), tuple(writer.refined))


def digest(*parts: object) -> str:
    return hashlib.sha256("\n".join(map(str, parts)).encode(errors="backslashreplace")).hexdigest()


@cache
def _field_names(kind: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind))


class _Writer:
    def __init__(self) -> None:
        self.variables: dict[Var, int] = {}
        self.refined: dict[Var, None] = {}
        self._places: dict[TensorView, int] = {}
        self._texts: dict[Expr, str] = {}

    def tensor(self, tv: TensorView) -> str:
        self._places[tv] = len(self._places)
        axes = ",".join([self._expr(axis.extent) + "r" * axis.is_reduction for axis in tv.logical])
        return f"{tv.dtype.short}[{axes}]={self.text(tv.definition)}@{self.text(tv.memory)}"

    def text(self, value: Any) -> str:
        kind = type(value)
        if kind is TensorView:
            return f"%{self._places[value]}"
        if kind is tuple:
            return f"({','.join([self.text(item) for item in value])})"
        if kind is IndexMap:
            axes: dict[Expr, str] = {var: f"i{d}" for d, var in enumerate(value.axes)}
            limits = [self._expr(var.limit) for var in value.axes]
            return f"<{','.join(limits)}:{','.join([self._expr(e, axes) for e in value.results])}>"
        if isinstance(value, Expr):
            return self._expr(value)
        if value is None or isinstance(value, int | float | complex | str | Enum):
            return repr(value)  # which tells -0.0 from 0.0, and 1 from True
        return kind.__name__ + self.text(
            tuple([getattr(value, name) for name in _field_names(value.__class__)])
        )

    def _expr(self, e: Expr, axes: dict[Expr, str] | None = None) -> str:
        """An expression's text. `axes` holds those that depend on an index map's own variables."""
        if type(e) is Const:
            return str(e.value)
        known = self._texts if axes is None else axes
        if (text := known.get(e)) is None:
            text = known[e] = self._spell(e, axes)
        return text

    def _spell(self, e: Expr, axes: dict[Expr, str] | None) -> str:
        if isinstance(e, Var):
            if e.origin is not e:
                self.refined[e] = None
            return f"s{self.variables.setdefault(e.origin, len(self.variables))}:{e.lo}:{e.hi}:{e.divisor}"
        if isinstance(e, Sum):
            terms = ["*".join([str(c), *[self._expr(atom, axes) for atom in atoms]]) for atoms, c in e.terms]
            return f"({'+'.join(terms)}+{e.constant})"
        return f"{type(e).__name__}({','.join([self._expr(arg, axes) for arg in e.args])})"
