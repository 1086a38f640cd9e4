"""Computing a large product again in the backward pass, a slice at a time, instead of saving it.

The logits of a language model are such a product. What follows from one element by element is repeated for
each slice, up to the reductions that consume it. Their results are then added or joined.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import replace

from tilefuse.fusion import ops
from tilefuse.fusion.autodiff.saving import volume
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import Expr
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import IndexMap, Iota, Pointwise, Reduction, Slice, Unfold, View, rebuild
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ir.traverse import backward_slice, beneath, is_view
from tilefuse.fusion.ops import build
from tilefuse.fusion.ops.context import OpCall, Tape, running

SLICES = 8  # each adds kernels, and a pass over the gradient that is summed across them
MIN_ELEMENTS = 2**20  # a smaller product is not worth the launches
MAX_SIDE_WORK = 16  # tensors, beyond which a side operand is not repeated for each slice
WIDTH_UNIT = 256  # whole tiles


def slice_logits(
    fusion: Fusion, tape: Tape, results: Sequence[TensorView], gradients: dict[TensorView, TensorView]
) -> list[set[TensorView]]:
    """Rewrites the gradients of each product that a `logsumexp` consumes.

    Returns, for each that it slices, the tensors that both passes must round.
    """
    forward = set(backward_slice(results))
    normalized = [
        x for calls in tape.values() for call in calls if call.name == "logsumexp" for x in call.tensors
    ]
    logits = set(backward_slice(normalized, lambda tv: bool(tv.reduction_axes)))
    rounded = []
    for product in fusion.mmas:
        if product not in logits:
            continue
        with running(OpCall("the gradient of logsumexp", fusion, product.location)):
            if not fusion.sizes.decide(algebra.at_most(MIN_ELEMENTS, algebra.multiply(*product.extents))):
                continue
            for dim in sorted(
                range(product.ndim), key=lambda d: -(fusion.sizes.hint(product.extents[d]) or 0)
            ):
                region = _SlicedRegion(product, dim, forward)
                if region.grow(gradients.values()) and (parts := _parts(product.extents[dim])):
                    rounded.append(region.agree_on_rounding(results))
                    region.repeat(parts, rounded[-1], gradients)
                    break
    return rounded


def _parts(extent: Expr) -> list[tuple[int, Expr]]:
    """The start and the length of each slice. None, if the axis is too short for two."""
    sizes = build.sizes()
    total = sizes.hint(extent) or 0
    width = -(-total // (SLICES * WIDTH_UNIT)) * WIDTH_UNIT
    starts = range(0, total - 1, width)  # a last slice of one element would be a broadcast
    if len(starts) < 2:
        return []
    sizes.decide(algebra.within(extent - starts[-1] - 2, width))
    return [(start, sizes.extent(extent - start if start == starts[-1] else width)) for start in starts]


class _SlicedRegion:
    """The tensors of the backward pass that follow from a product, and keep one of its axes."""

    def __init__(self, product: TensorView, dim: int, forward: Collection[TensorView]) -> None:
        self._product, self._forward = product, forward
        self._axis = {product: product.logical.index(product.axes[dim])}  # its place in each logical domain
        self._inner = {product: dim}  # its place among the axes that consumers see
        self._ends: list[TensorView] = []

    def _operands(self, tv: TensorView) -> Sequence[TensorView]:
        return () if tv.reduction_axes and tv in self._forward else tv.operands

    def grow(self, gradients: Collection[TensorView]) -> bool:
        """Grows the region.

        False if a tensor needs all slices at once, or if another is as large as the product.
        """
        needed, later = set(backward_slice(gradients, sources=self._operands)), set()
        for tv in self._product.fusion.tensors:
            operands = self._operands(tv) if tv in needed else ()
            dims = {self._inner[x] for x in operands if x in self._inner}
            if any(x in later for x in operands):
                later.add(tv)
            if not dims:
                continue
            dim = _carried(tv, *dims) if len(dims) == 1 and tv not in later else None
            if dim is None or any(self._is_large(x) for x in operands if x not in self._inner):
                return False
            self._axis[tv] = dim
            if tv.reduction_axes:
                self._ends.append(tv)
                later.add(tv)
            else:
                self._inner[tv] = dim
        is_summed = all(getattr(tv.definition, "function", "add") == "add" for tv in self._ends)
        return bool(self._ends) and is_summed and self._inner.keys().isdisjoint(gradients)

    def _is_large(self, tv: TensorView) -> bool:
        """Whether it is read from a tensor in memory that has an element for each of the product's."""
        sources = set(backward_slice([tv], lambda x: bool(x.reduction_axes)))
        factors = set(backward_slice(self._product.operands))
        kept = (x for x in sources - factors if x.reduction_axes or x.memory is not None)
        return any(volume(beneath(x, is_view)) >= volume(self._product) for x in kept)

    def agree_on_rounding(self, results: Collection[TensorView]) -> set[TensorView]:
        """Makes both passes find the same logits, or the probabilities would not add up to one.

        A narrow tensor is rounded wherever a pass happens to be cut, so it is declared wide. If something
        needs one as it is, or takes a part and so has it stored, they are returned for both passes to round.
        """
        narrow: set[TensorView] = set()
        for tv in self._inner:
            op, is_narrow = tv.definition, tv in self._forward and tv.dtype is not tv.dtype.compute
            if is_narrow and (
                op.function != "cast" if isinstance(op, Pointwise) else tv.operands[0] in narrow
            ):
                narrow.add(tv)
        readers = {reader for tv in narrow for reader in tv.consumers} - narrow
        is_cut = any(volume(tv) != volume(self._product) for tv in self._inner)
        if (
            not is_cut
            and narrow.isdisjoint(results)
            and all(isinstance(tv.definition, Pointwise | Reduction) for tv in readers)
        ):
            for tv in narrow:
                tv.dtype = tv.dtype.compute
            return set()
        return {tv for tv in narrow if isinstance(tv.definition, Pointwise)}

    def repeat(
        self,
        parts: Sequence[tuple[int, Expr]],
        rounded: Collection[TensorView],
        gradients: dict[TensorView, TensorView],
    ) -> None:
        pieces: dict[TensorView, list[TensorView]] = {end: [] for end in self._ends}
        for start, length in parts:
            twins: dict[TensorView, TensorView] = {}
            for tv, dim in self._axis.items():
                operands = [twins[x] if x in twins else _part(x, dim, start, length) for x in tv.operands]
                twin = _resized(tv, operands, dim, length)
                twins[tv] = ops.cast(twin, twin.dtype) if tv in rounded else twin
            for end, found in pieces.items():
                if end.logical[self._axis[end]].is_reduction:  # added at once, so that only one sum is kept
                    found[:] = [functools.reduce(ops.add, [*found, twins[end]])]
                else:
                    found.append(_narrowed(end, twins[end])[1])
        for end, found in pieces.items():
            axis = end.logical[self._axis[end]]
            if axis.is_reduction:
                _replace(end, found[0], gradients)
            else:
                whole = ops.cat(found, end.axes.index(axis))
                _replace(
                    _narrowed(end, None)[0],
                    build.arrange(View, whole, end.extents, range(end.ndim)),
                    gradients,
                )


def _narrowed(end: TensorView, piece: TensorView | None) -> tuple[TensorView, TensorView]:
    """Applies a conversion of the whole to its pieces, since they wait in memory until they are joined."""
    match end.consumers:
        case [only] if isinstance(only.definition, Pointwise) and only.definition.function == "convert":
            return only, only if piece is None else build.convert(piece, only.dtype)
    return end, end if piece is None else piece


def _carried(tv: TensorView, dim: int) -> int | None:
    """Where an operand's axis is in the tensor's logical domain, if that takes it as it is."""
    view = tv.definition
    if not isinstance(view, View):
        return dim if tv.reduction_axes or isinstance(view, Pointwise) else None
    own, conditions = view.index.results[dim], view.valid_at(view.index.axes)
    others = [conditions, *(i for d, i in enumerate(view.index.results) if d != dim)]
    for d, axis in enumerate(view.index.axes):
        is_whole = build.extents(tv)[d] == build.extents(view.operands[0])[dim]
        if (
            not isinstance(view, Unfold)
            and own == axis
            and is_whole
            and not any(axis in e.vars for e in others)
        ):
            return d
    return None


def _pointwise_operands(tv: TensorView) -> Sequence[TensorView]:
    return tv.operands if isinstance(tv.definition, Pointwise) else ()


def _part(x: TensorView, dim: int, start: int, length: Expr) -> TensorView:
    """A slice of an operand from outside the region.

    Pointwise work is sliced at its own operands, where an epilogue sees that some vary only by row or column.
    """
    if not x.axes or x.extents[dim] == 1:
        return x
    shape = [length if d == dim else extent for d, extent in enumerate(build.extents(x))]

    def shifted(*index: Expr) -> list[Expr]:
        return [i + start * (d == dim) for d, i in enumerate(index)]

    match x.definition:
        case Pointwise(_, operands) if len(backward_slice([x], sources=_pointwise_operands)) <= MAX_SIDE_WORK:
            return _resized(x, [_part(operand, dim, start, length) for operand in operands], dim, length)
        case Iota(value):
            return build.iota(shape, lambda *index: value(shifted(*index))[0], x.dtype)
    return build.view(Slice, x, shape, shifted)


def _resized(tv: TensorView, operands: Sequence[TensorView], dim: int, length: Expr) -> TensorView:
    assert tv.definition is not None
    shape = [length if d == dim else build.sizes().resolve(axis.extent) for d, axis in enumerate(tv.logical)]
    op = rebuild(tv.definition, operands)
    if isinstance(old := op, View):
        valid = old.valid and IndexMap.build(shape, lambda *i: [old.valid_at(i)])
        op = replace(old, index=IndexMap.build(shape, lambda *i: old.index(i)), valid=valid)
    return build.define(op, shape, tv.dtype, [d for d, axis in enumerate(tv.logical) if axis.is_reduction])


def _replace(old: TensorView, new: TensorView, gradients: dict[TensorView, TensorView]) -> None:
    for consumer in old.consumers:
        assert consumer.definition is not None
        operands = [new if x is old else x for x in consumer.operands]
        old.fusion.define(consumer, rebuild(consumer.definition, operands))
    gradients.update({x: new for x, gradient in gradients.items() if gradient is old})
