"""The segmenter's groups, and the values that pass between them through global memory."""

from __future__ import annotations

from typing import TypeAlias

from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import Gather, View
from tilefuse.fusion.ir.tensor import Strided, TensorView
from tilefuse.scheduler.analysis.access import is_transparent, long_axes, source_of
from tilefuse.scheduler.analysis.layouts import dense_layout
from tilefuse.scheduler.passes.simplify import is_declared_8_bits, is_empty
from tilefuse.scheduler.segment.groups import Group, MatmulGroup, ProductGroup, Store

# A tensor, and a number for the chain of views through which it is read.
Evaluations: TypeAlias = frozenset[tuple[TensorView, int]]


class Cutter:
    def __init__(self, fusion: Fusion) -> None:
        self.fusion = fusion
        self.groups: list[Group] = []
        self.stored: dict[TensorView, Store] = {}  # what later kernels read instead of computing it
        self._home: dict[TensorView, Group] = {}
        self._after: dict[TensorView, int] = {}  # the last group whose results a tensor reads from memory
        self._evaluations: dict[TensorView, Evaluations] = {}
        self._chains: dict[tuple[TensorView, int], int] = {}
        self._partials: dict[TensorView, Strided] = {}  # the first halves of split reductions
        self._innermost: dict[TensorView, int] = {}
        outputs = {n: out for n, out in enumerate(fusion.outputs) if not is_empty(out)}
        # An output that overwrites an input may have to wait in a temporary, so nothing reads it back.
        self._readable = {
            out.operands[0]: n for n, out in outputs.items() if out.memory and not out.memory.aliased
        }

    def _cut(self, operand: TensorView, consumer: TensorView, why: str, cut: set[TensorView]) -> None:
        """Have the consumer read this operand, or what it is a view of, from global memory."""
        cut.add(operand)
        source = source_of(operand, lambda tv: is_transparent(tv) or is_declared_8_bits(tv))
        if source.operands:
            store = self._store(source, f"{describe(consumer)} {why}")
            self._after[consumer] = max(self._after[consumer], store.group.number)

    def _store(self, value: TensorView, reason: str, memory: Strided | None = None) -> Store:
        if value not in self.stored:
            output = self._readable.get(value)
            memory = memory or self._fixed_layout(value)
            if value in self._home:
                group = self._home[value]
            else:
                memory = memory or self._natural_layout(value)
                group = self._host(value, memory)
                self._after[value], self._evaluations[value] = group.number, frozenset([(value, 0)])
            self.stored[value] = Store(value, group, output, memory, reason)
            group.stores.append(self.stored[value])
        return self.stored[value]

    def _host(self, value: TensorView, memory: Strided) -> Group:
        """A group to write a loose value: one that has its operands at hand, or else a new one."""
        group = next((group for group in self._neighbours(value) if group.admit_guest(value, memory)), None)
        if group is None:
            group = Group(len(self.groups))
            self.groups.append(group)
        group.touched.update(self._touched(value))
        return group

    def _fixed_layout(self, value: TensorView) -> Strided | None:
        """Where the value lies, or will lie, if that is already settled."""
        if value.memory is not None:
            return value.memory
        if value in self.stored:
            return self.stored[value].memory
        if value in self._readable:
            return self.fusion.outputs[self._readable[value]].memory
        return self._partials.get(value)

    def _natural_layout(self, value: TensorView) -> Strided:
        return dense_layout(value, self._preferred_axis(value))

    def _preferred_axis(self, value: TensorView) -> int | None:
        group = self._home.get(value)
        if isinstance(group, MatmulGroup | ProductGroup):
            return group.frame.columns_axis(value)
        return self._innermost.get(value)

    def _neighbours(self, tv: TensorView) -> list[Group]:
        """The groups, late enough to compute `tv`, that touch one of its largest tensors."""
        touched = self._touched(tv) - ({tv} if tv.reduction_axes else set())
        rank = min(len(long_axes(tv.logical)), max(len(long_axes(other.axes)) for other in touched))
        large = {other for other in touched if len(long_axes(other.axes)) >= rank}
        return [group for group in self.groups[self._after[tv] + 1 :] if not large.isdisjoint(group.touched)]

    def _touched(self, tv: TensorView) -> set[TensorView]:
        return {other for other, _ in self._evaluations[tv]}

    def _evaluations_of(self, tv: TensorView, cut: set[TensorView]) -> Evaluations:
        found = {(tv, 0)}
        for slot, operand in enumerate(tv.operands):
            below = frozenset([(source_of(operand), 0)]) if operand in cut else self._evaluations[operand]
            if isinstance(tv.definition, View) or (isinstance(tv.definition, Gather) and slot == 0):
                chains = self._chains
                found.update((other, chains.setdefault((tv, c), len(chains) + 1)) for other, c in below)
            else:
                found.update(below)
        return frozenset(found)


def describe(tv: TensorView) -> str:
    return tv.name if tv.location is None else f"{tv.name} ({tv.location})"
