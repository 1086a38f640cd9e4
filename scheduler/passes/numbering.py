"""Replaces names by numbers, so that equal kernels of different programs have the same text."""

from __future__ import annotations

from tilefuse.fusion.index.expr import UNBOUNDED, Var
from tilefuse.fusion.ir.fingerprint import Fingerprint
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.rewrite import copy_fusion


def number_names(fusion: Fusion, found: Fingerprint) -> tuple[Fusion, tuple[Var, ...]]:
    """A copy with new names, and its variable for each that its fingerprint lists."""
    numbered = {
        var: Var(f"size{n}", None if var.hi == UNBOUNDED else var.hi + 1, lo=var.lo, divisor=var.divisor)
        for n, var in enumerate(found.variables)
    }
    refined = {
        var: numbered[var.origin].refined(divisor=var.divisor, at_most=var.hi) for var in found.refined
    }
    copy = copy_fusion(fusion, numbered | refined)
    copy.name = "region"
    for prefix, tensors in (("t", copy.tensors), ("in", copy.inputs), ("out", copy.outputs)):
        for n, tv in enumerate(tensors):
            tv.name = f"{prefix}{n}"
    return copy, tuple(numbered.values())
