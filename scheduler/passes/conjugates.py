"""Moves conjugations past views, to the operations that use the values.

A product then loads a conjugated operand as it lies, and only changes the signs of its multiplies.
"""

from __future__ import annotations

from dataclasses import replace

from tilefuse.fusion.ir.builder import Rebuilder, logical_shape, reduced_places
from tilefuse.fusion.ir.encodings import Conjugated
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import Pointwise, View, rebuild
from tilefuse.fusion.ir.tensor import Strided, TensorView


def is_conjugate(tv: TensorView) -> bool:
    return isinstance(tv.definition, Pointwise) and tv.definition.function == "conj"


def with_late_conjugates(fusion: Fusion) -> Fusion:
    """A copy whose inputs are what their memory holds, or the fusion itself if nothing is conjugated."""
    has_any = any(is_conjugate(tv) or isinstance(tv.memory, Conjugated) for tv in fusion.graph)
    return _Conjugates(fusion).fusion if has_any else fusion


class _Conjugates(Rebuilder):
    def __init__(self, old: Fusion) -> None:
        super().__init__(old)
        self._values: dict[TensorView, tuple[TensorView, bool]] = {}  # and whether a conjugation is owed
        self._settled: dict[TensorView, TensorView] = {}
        for tv in old.inputs:
            memory = tv.memory and Strided(**vars(tv.memory))
            new = self.fusion.add_input(tv.name, tv.extents, tv.dtype, memory)
            self._values[tv] = new, isinstance(tv.memory, Conjugated)
        for tv in old.tensors:
            if tv.definition is not None and tv.memory is None:
                self.replacing(tv)
                self._values[tv] = self._value(tv)
        for out in old.outputs:
            assert out.memory is not None
            self.replacing(out)
            self.fusion.add_output(self._settle(out.operands[0]), out.memory, out.name)

    def _value(self, tv: TensorView) -> tuple[TensorView, bool]:
        op, is_owed = tv.definition, False
        assert op is not None
        if is_conjugate(tv):
            value, is_owed = self._values[tv.operands[0]]
            return value, not is_owed
        if isinstance(op, View):
            value, is_owed = self._values[op.operands[0]]
            op = replace(op, operands=(value,), fill=op.fill.conjugate() if is_owed else op.fill)
        else:
            op = rebuild(op, [self._settle(operand) for operand in tv.operands])
        return self.add(op, logical_shape(tv), tv.dtype, reduced_places(tv)), is_owed

    def _settle(self, tv: TensorView) -> TensorView:
        value, is_owed = self._values[tv]
        if is_owed and value not in self._settled:
            self._settled[value] = self.apply("conj", value)
        return self._settled[value] if is_owed else value
