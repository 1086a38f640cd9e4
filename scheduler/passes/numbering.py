"""Replaces names by numbers, so that equal kernels of different programs have the same text."""

from __future__ import annotations

from collections.abc import Sequence

from tilefuse.fusion.index.expr import UNBOUNDED, Var
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.rewrite import copy_fusion


def number_names(fusion: Fusion, variables: Sequence[Var]) -> tuple[Fusion, tuple[Var, ...]]:
    """A copy with new names, and its variable for each of these."""
    numbered = {
        var: Var(f"size{n}", None if var.hi == UNBOUNDED else var.hi + 1, lo=var.lo, divisor=var.divisor)
        for n, var in enumerate(variables)
    }
    copy = copy_fusion(fusion, numbered)
    copy.name = "region"
    for prefix, tensors in (("t", copy.tensors), ("in", copy.inputs), ("out", copy.outputs)):
        for n, tv in enumerate(tensors):
            tv.name = f"{prefix}{n}"
    return copy, tuple(numbered.values())
