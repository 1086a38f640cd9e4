"""Highlighted CUDA, in which each line knows the tensors that it works for."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator

from tilefuse.codegen import kernel_ir as ir
from tilefuse.codegen.printer.cuda import cuda_lines
from tilefuse.codegen.rewrite import bodies, uses, walk
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.view.markup import Markup, shortened, tag
from tilefuse.view.subject import Subject

Tensors = dict[TensorView, None]  # a set that keeps its order

_GUTTER_CHARACTERS = 14
_TOKEN = re.compile(
    r"""(?P<comment>//.*|\#pragma.*)
    |(?P<string>"(?:\\.|[^"\\])*")
    |(?P<keyword>\b(?:if|else|for|while|do|return|const|constexpr|extern|struct|template|typename|typedef|using
        |asm|volatile|inline|static|alignas|operator|__\w+__)\b)
    |(?P<type>\b(?:void|bool|char|short|int|long|unsigned|float|double|[iufc]\d+|bf16|e4m3|e5m2|TensorMap)\b)
    |(?P<number>\b\d[\w.]*)
    |(?P<call>\b\w+(?=\())
    |\w+|.""",
    re.VERBOSE,
)


def _highlighted(line: str) -> Iterator[str]:
    for token in _TOKEN.finditer(line):
        yield tag(f"span.{token.lastgroup}", token[0]) if token.lastgroup else token[0]


def _declared(stmt: ir.Stmt) -> object:
    match stmt:
        case ir.Let(target) | ir.Allocate(target):
            return target
    return None


class _Origins:
    """Finds the tensors that each statement works for.

    Lowering marks the statements that it writes for a tensor. The rest get their tensors from those.

    A loop or a branch works for what is inside it, and a name for what uses it. Anything else, such as a
    fence, works for the loop or branch that it stands in.
    """

    def __init__(self, kernel: ir.Kernel) -> None:
        self._of_statement: dict[int, Tensors] = {}
        self._of_name: defaultdict[object, Tensors] = defaultdict(dict)
        self._visit(kernel.body)
        for stmt in walk(kernel.body):
            for inner in (inner for body in bodies(stmt).values() for inner in body):
                self._of_statement[id(inner)] = self.of(inner) or self.of(stmt)
            if isinstance(stmt, ir.Call):
                self._of_name[stmt.instruction] |= self.of(stmt)

    def _visit(self, body: ir.Body) -> Tensors:
        found: Tensors = {}
        for stmt in reversed(body):  # uses come after declarations
            own = dict.fromkeys(stmt.origin if isinstance(stmt, ir.Attributed) else ())
            for inner in bodies(stmt).values():
                own |= self._visit(inner)
            if not own and (name := _declared(stmt)) is not None:
                own = dict(self._of_name[name])
            if not own and isinstance(stmt, ir.Call):  # such as setting up a barrier
                own = {tv: None for name in uses(stmt) if _is_memory(name) for tv in self._of_name[name]}
            for name in uses(stmt):
                self._of_name[name] |= own
            self._of_statement[id(stmt)] = own
            found = own | found
        return found

    def of(self, node: object) -> Tensors:
        return self._of_statement[id(node)] if id(node) in self._of_statement else self._of_name.get(node, {})


def _is_memory(name: object) -> bool:
    return isinstance(name, ir.Buffer | ir.TensorMap)


def draw_code(subject: Subject) -> Markup:
    origins, lines = _Origins(subject.kernel), []
    for line in cuda_lines(subject.kernel)[:-1]:
        tensors = subject.in_order(origins.of(line.node))
        names = ",".join(tv.name for tv in tensors) if len(tensors) <= 2 else "\u2026"
        parts = [tag("span.gutter", shortened(names, _GUTTER_CHARACTERS)), tag("code", _highlighted(line))]
        entry = "" if line.startswith('extern "C"') else None
        lines.append(tag("div.line", parts, data_t=subject.keys(tensors) or None, data_entry=entry))
    return tag("div.code", tag("div", lines), tabindex=0, aria_label="CUDA. The arrow keys choose a line.")
