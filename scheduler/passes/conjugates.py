"""Sinks conjugations past views, to the operations that use the values.

A product then loads a conjugated operand as it lies, and only changes the signs of its multiplies.
"""

from __future__ import annotations

from dataclasses import replace

from tilefuse.fusion.ir.encodings import Conjugated
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import Pointwise, View
from tilefuse.fusion.ir.rewrite import Rewriter, rewrite
from tilefuse.fusion.ir.tensor import Strided, TensorView
from tilefuse.scheduler.plan import Options


def is_conjugate(tv: TensorView) -> bool:
    return isinstance(tv.definition, Pointwise) and tv.definition.function == "conj"


def sink_conjugates(fusion: Fusion, options: Options) -> Fusion:
    """Makes each input what its memory holds, and leaves no view or conjugation of a conjugation."""
    if not any(is_conjugate(tv) or isinstance(tv.memory, Conjugated) for tv in fusion.tensors):
        return fusion
    return rewrite(fusion, _sink)


def _sink(new: Rewriter, tv: TensorView) -> TensorView | None:
    op = tv.definition
    if op is None and isinstance(tv.memory, Conjugated):
        return new.apply("conj", new.add_input(tv, Strided(**vars(tv.memory))))
    if not (isinstance(op, View) or is_conjugate(tv)) or not is_conjugate(source := new[tv.operands[0]]):
        return None
    if isinstance(op, View):
        view = replace(op, operands=source.operands, fill=op.fill.conjugate())  # type: ignore[arg-type]
        return new.apply("conj", new.add(view, tv.extents, tv.dtype))
    return source.operands[0]
