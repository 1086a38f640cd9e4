"""Brings large complex products to the tensor cores, as four real products of their operands' parts."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from dataclasses import replace

from tilefuse.fusion.dtypes import DataType, Kind
from tilefuse.fusion.ir.builder import Rebuilder, logical_shape, reduced_places
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import MmaOp, Unfold, View, rebuild
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.schedule.primitives import SWIZZLE_WIDTHS_BYTES
from tilefuse.fusion.target.atoms import mma_instructions
from tilefuse.fusion.target.gpu import Gpu
from tilefuse.scheduler.analysis.access import Sizes, cone, evaluate, is_transparent, volume
from tilefuse.scheduler.passes.conjugates import is_conjugate
from tilefuse.scheduler.plan import Options
from tilefuse.scheduler.segment.groups import is_matrix_product, own_axes

# Below these, separating the parts costs more than tensor cores save: in launches, and in memory traffic.
FEWEST_MULTIPLIES = 384**3
SHORTEST_SIDE = 64


def candidates(fusion: Fusion, gpu: Gpu, options: Options) -> list[TensorView]:
    """The complex products whose parts the tensor cores could take."""

    def fits(mma: TensorView) -> bool:
        part = mma.dtype.stored
        is_allowed = options.schedule is None and (part is not DataType.Float or options.allow_tf32)
        views = [tv.definition for tv in cone(mma.operands, lambda tv: not is_transparent(tv))]
        runs = [view.run * part.bytes for view in views if isinstance(view, Unfold)]
        fills_rows = all(run % SWIZZLE_WIDTHS_BYTES[0] == 0 for run in runs)
        has_instruction = bool(mma_instructions(gpu, part, part))
        return is_allowed and has_instruction and fills_rows and is_matrix_product(mma)

    return [mma for mma in fusion.mmas if mma.dtype.kind is Kind.Complex and fits(mma)]


def pays(mma: TensorView, sizes: Sizes) -> bool:
    sides = [*([mma.logical[d] for d in own_axes(mma, slot)] for slot in (0, 1)), list(mma.reduction_axes)]
    is_thick = all(evaluate(volume(side), sizes) >= SHORTEST_SIDE for side in sides)
    return is_thick and evaluate(volume(mma.logical), sizes) >= FEWEST_MULTIPLIES


def in_planes(fusion: Fusion, products: Collection[TensorView]) -> Fusion:
    """A copy in which these products are real ones, or the fusion itself if there are none."""
    return _Planes(fusion, products).fusion if products else fusion


class _Planes(Rebuilder):
    def __init__(self, old: Fusion, products: Collection[TensorView]) -> None:
        super().__init__(old)
        self._values = {
            tv: self.fusion.add_input(tv.name, tv.extents, tv.dtype, tv.memory) for tv in old.inputs
        }
        self._planes: dict[tuple[TensorView, str], TensorView] = {}
        for tv in old.tensors:
            if tv.definition is not None and tv.memory is None:
                self.replacing(tv)
                self._values[tv] = self._product(tv) if tv in products else self._copy(tv)
        for out in old.outputs:
            assert out.memory is not None
            self.fusion.add_output(self._values[out.operands[0]], out.memory, out.name)

    def _copy(self, tv: TensorView) -> TensorView:
        assert tv.definition is not None
        op = rebuild(tv.definition, [self._values[operand] for operand in tv.operands])
        return self.add(op, logical_shape(tv), tv.dtype, reduced_places(tv))

    def _plane(self, tv: TensorView, part: str) -> TensorView:
        """The views are kept, so that a convolution still unfolds an image."""
        if (tv, part) not in self._planes:
            if isinstance(op := tv.definition, View):
                view = replace(op, operands=(self._plane(op.operands[0], part),), fill=getattr(op.fill, part))
                self._planes[tv, part] = self.add(view, tv.extents, tv.dtype.stored)
            else:
                self.replacing(tv, f"_{part}")
                self._planes[tv, part] = self.apply(part, self._values[tv], to=tv.dtype.stored)
        return self._planes[tv, part]

    def _term(self, tv: TensorView, *parts: str) -> TensorView:
        """The product of one part of each operand, as they are before any conjugation."""
        plain = (x.operands[0] if is_conjugate(x) else x for x in tv.operands)
        a, b = map(self._plane, plain, parts)
        self.replacing(tv, "_{}_{}".format(*parts))
        return self.add(MmaOp((a, b)), logical_shape(tv), tv.dtype.stored, reduced_places(tv))

    def _product(self, tv: TensorView) -> TensorView:
        terms = [self._term(tv, *parts) for parts in itertools.product(("real", "imag"), repeat=2)]
        both_real, real_imag, imag_real, both_imag = terms
        a_flips, b_flips = map(is_conjugate, tv.operands)
        self.replacing(tv)
        real = self.apply("sub" if a_flips == b_flips else "add", both_real, both_imag)
        first = self.apply("neg", real_imag) if b_flips else real_imag
        imag = self.apply("sub" if a_flips else "add", first, imag_real)
        return self.apply("complex", real, imag, to=tv.dtype)
