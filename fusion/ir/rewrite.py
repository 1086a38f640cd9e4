"""The rewriter: every change to a fusion's mathematics makes a new fusion, through here.

A pass gives only its rule. The rewriter walks the old graph, operands first, asks the rule for each tensor's
replacement, copies the tensor if there is none, and drops what is dead at the end.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from tilefuse.fusion.dtypes import DataType
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import Expr, Var
from tilefuse.fusion.ir.builder import Builder, reduced_places
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import rebuild
from tilefuse.fusion.ir.tensor import Strided, TensorView
from tilefuse.fusion.ir.traverse import backward_slice


class Rewriter(Builder):
    """Builds a new, unscheduled fusion out of an old one. `rewriter[tv]` stands for the old tensor `tv`.

    `sizes` replaces size variables. The new fusion is empty at first, unless it is given as `into`.
    """

    def __init__(
        self, old: Fusion, sizes: Mapping[Var, Expr] | None = None, into: Fusion | None = None
    ) -> None:
        super().__init__(into or Fusion(old.name, old.sizes))
        self.fusion.gpu, self.fusion.index_bits = old.gpu, old.index_bits
        self.known: dict[TensorView, TensorView] = {}
        self._sizes = sizes or {}
        self._resized: dict[Expr, Expr] = {}

    def __getitem__(self, tv: TensorView) -> TensorView:
        """The tensor's counterpart. If it has none yet, it is copied, with what it is computed from."""
        if tv not in self.known:
            for missing in backward_slice([tv], self.known.__contains__):
                if missing not in self.known:
                    self.known[missing] = self.copy(missing)
        return self.known[tv]

    def resize(self, e: Expr) -> Expr:
        if not self._sizes or not e.vars:
            return e
        if (known := self._resized.get(e)) is None:
            known = self._resized[e] = algebra.substitute(e, self._sizes)
        return known

    def copy(
        self, tv: TensorView, operands: Sequence[TensorView] | None = None, dtype: DataType | None = None
    ) -> TensorView:
        """Adds the same operation, by default on the counterparts of its operands. It is no output."""
        assert tv.definition is not None, f"the input {tv.name} has no counterpart"
        operands = [self[operand] for operand in tv.operands] if operands is None else operands
        op = rebuild(tv.definition, operands, self.resize if self._sizes else None)
        shape = [self.resize(axis.extent) for axis in tv.logical]
        return self.like(tv).add(op, shape, dtype or tv.dtype, reduced_places(tv))

    def add_input(self, tv: TensorView, memory: Strided | None = None) -> TensorView:
        """Makes the tensor an input, which lies in `memory` or else where the tensor does."""
        memory = memory or tv.memory
        shape = [self.resize(extent) for extent in tv.extents]
        self.known[tv] = self.fusion.add_input(tv.name, shape, tv.dtype, memory and self._placed(memory))
        return self.known[tv]

    def add_outputs(self, outputs: Iterable[TensorView]) -> None:
        for out in outputs:
            assert out.memory is not None
            self.known[out] = self.fusion.add_output(
                self[out.operands[0]], self._placed(out.memory), out.name
            )

    def _placed(self, memory: Strided) -> Strided:
        return replace(memory, strides=tuple(map(self.resize, memory.strides))) if self._sizes else memory

    def run(self, old: Fusion, rule: Rule | None = None) -> Fusion:
        ends = {*old.inputs, *old.outputs}
        live = set(backward_slice(old.outputs)) - ends
        is_changed = False
        for tv in (*old.inputs, *(tv for tv in old.tensors if tv in live), *old.outputs):
            if rule is not None and (new := rule(self.like(tv), tv)) is not None:
                self.known[tv], is_changed = new, True
            elif tv in live:
                self.known[tv] = self.copy(tv)
            elif tv.definition is None:
                self.add_input(tv)
            else:
                self.add_outputs([tv])
        if is_changed:
            self.fusion.prune()
        return self.fusion


# Gives a tensor's replacement, or None to keep it. For an input or an output it must add one in turn.
Rule: TypeAlias = Callable[[Rewriter, TensorView], TensorView | None]


def rewrite(fusion: Fusion, rule: Rule, where: Callable[[TensorView], object] | None = None) -> Fusion:
    """A copy with the rule applied. With `where`, the rule meets only such tensors, and if there are none
    the fusion itself comes back."""
    if where is None:
        return Rewriter(fusion).run(fusion, rule)
    chosen = set(filter(where, fusion.tensors))
    return rewrite(fusion, lambda new, tv: rule(new, tv) if tv in chosen else None) if chosen else fusion


def copy_fusion(fusion: Fusion, sizes: Mapping[Var, Expr] | None = None) -> Fusion:
    """An unscheduled copy without dead tensors, in which `sizes` replaces size variables."""
    return Rewriter(fusion, sizes).run(fusion)
