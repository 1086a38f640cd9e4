"""Brings large complex products to the tensor cores, as four real products of planar operands (4M)."""

from __future__ import annotations

import itertools
from dataclasses import replace
from functools import partial

from tilefuse.fusion.dtypes import DataType, Kind
from tilefuse.fusion.ir.builder import logical_shape, reduced_places
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import MmaOp, Unfold, View, mma_of
from tilefuse.fusion.ir.rewrite import Rewriter, rewrite
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ir.traverse import backward_slice
from tilefuse.fusion.schedule.primitives import SWIZZLE_WIDTHS_BYTES
from tilefuse.scheduler.analysis.access import evaluate, is_transparent, volume
from tilefuse.scheduler.analysis.contraction import is_matrix_product, own_axes
from tilefuse.scheduler.passes.conjugates import is_conjugate
from tilefuse.scheduler.passes.sized import Sized
from tilefuse.scheduler.plan import Options
from tilefuse.scheduler.sizes import SizeClass

# Below these, separating the parts costs more than tensor cores save: in launches, and in memory traffic.
FEWEST_MULTIPLIES = 384**3
SHORTEST_SIDE = 64


def complex_to_real(fusion: Fusion, options: Options) -> Fusion | Sized[frozenset[TensorView]]:
    products = [mma for mma in fusion.mmas if mma.dtype.kind is Kind.Complex and _fits(mma, options)]

    def apply(chosen: frozenset[TensorView]) -> Fusion:
        return rewrite(fusion, partial(_planar_product, {}), chosen.__contains__)

    def decide(sizes: SizeClass) -> frozenset[TensorView]:
        return frozenset(mma for mma in products if _pays(mma, sizes))

    return Sized(decide, apply) if products else fusion


def _fits(mma: TensorView, options: Options) -> bool:
    """Whether the tensor cores could take the parts of this product."""
    part = mma.dtype.stored
    views = [tv.definition for tv in backward_slice(mma.operands, lambda tv: not is_transparent(tv))]
    runs = [view.run * part.bytes for view in views if isinstance(view, Unfold)]
    fills_rows = all(run % SWIZZLE_WIDTHS_BYTES[0] == 0 for run in runs)
    is_allowed = part is not DataType.Float or mma_of(mma).purpose in options.allow_tf32
    return is_allowed and bool(mma.fusion.gpu.mma_atoms(part, part)) and fills_rows and is_matrix_product(mma)


def _pays(mma: TensorView, sizes: SizeClass) -> bool:
    sides = [*([mma.logical[d] for d in own_axes(mma, slot)] for slot in (0, 1)), list(mma.reduction_axes)]
    is_thick = all(evaluate(volume(side), sizes) >= SHORTEST_SIDE for side in sides)
    return is_thick and evaluate(volume(mma.logical), sizes) >= FEWEST_MULTIPLIES


def _planar_product(
    planes: dict[tuple[TensorView, str], TensorView], new: Rewriter, mma: TensorView
) -> TensorView:
    def plane(tv: TensorView, part: str) -> TensorView:
        """One part of a tensor. The views are kept, so that a convolution still unfolds an image."""
        if (tv, part) not in planes:
            if isinstance(op := tv.definition, View):
                view = replace(op, operands=(plane(op.operands[0], part),), fill=getattr(op.fill, part))
                planes[tv, part] = new.add(view, tv.extents, tv.dtype.stored)
            else:
                value = new[tv]
                planes[tv, part] = new.like(tv, f"{tv.name}_{part}").apply(part, value, to=tv.dtype.stored)
        return planes[tv, part]

    def term(parts: tuple[str, ...]) -> TensorView:
        """The product of one part of each factor, as they are before any conjugation."""
        a, b = map(plane, (x.operands[0] if is_conjugate(x) else x for x in mma.operands), parts)
        new.like(mma, "_".join([mma.name, *parts]))
        op = MmaOp((a, b), purpose=mma_of(mma).purpose)
        return new.add(op, logical_shape(mma), mma.dtype.stored, reduced_places(mma))

    both_real, real_imag, imag_real, both_imag = map(term, itertools.product(("real", "imag"), repeat=2))
    a_flips, b_flips = map(is_conjugate, mma.operands)
    real = new.like(mma).apply("sub" if a_flips == b_flips else "add", both_real, both_imag)
    first = new.apply("neg", real_imag) if b_flips else real_imag
    imag = new.apply("sub" if a_flips else "add", first, imag_real)
    return new.apply("complex", real, imag, to=mma.dtype)
