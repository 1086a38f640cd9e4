"""The even and the odd columns of a product's epilogue, each computed from a product of its own.

A byte of 4-bit results takes two columns. As siblings, the two products meet in one kernel with equal places
in their accumulators, so that packing them is ordinary pointwise work.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeAlias

import networkx as nx

from tilefuse.fusion.dtypes import Kind
from tilefuse.fusion.index import algebra
from tilefuse.fusion.ir.builder import Rebuilder, logical_shape, reduced_places, replaced
from tilefuse.fusion.ir.nodes import MmaOp, Pointwise, View, rebuild
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.scheduler.matmul.operands import unfolded
from tilefuse.scheduler.passes.int4_views import byte_view
from tilefuse.scheduler.segment.groups import is_matrix_product, own_axes

Halves: TypeAlias = tuple[TensorView, TensorView]


class _NotHalvedError(Exception):
    pass


def last_products(tv: TensorView) -> list[TensorView]:
    """Those that it is computed from with no other product in between."""
    graph = tv.fusion.graph
    products = set(filter(is_matrix_product, nx.ancestors(graph, tv)))
    return [mma for mma in products if products.isdisjoint(nx.descendants(graph, mma))]


def halves(builder: Rebuilder, value: TensorView, dim: int) -> Halves | None:
    """None unless `value` is a product's pointwise epilogue, with an even number of columns along `dim`."""
    is_even = algebra.equal(value.extents[dim] % 2, 0)
    sizes = builder.fusion.sizes
    if is_even != 1 and sizes.resolve(is_even) not in map(sizes.resolve, sizes.guards):
        return None
    products = last_products(value)
    try:
        return _Halving(builder, products).of(value, dim) if products else None
    except _NotHalvedError:
        return None


class _Halving:
    def __init__(self, builder: Rebuilder, products: list[TensorView]) -> None:
        self._builder = builder
        self._epilogue = {tv for mma in products for tv in (mma, *nx.descendants(mma.fusion.graph, mma))}
        self._known: dict[tuple[TensorView, int], Halves] = {}

    def of(self, tv: TensorView, dim: int) -> Halves:
        if not tv.axes or tv.extents[dim] == 1:
            return tv, tv
        if (tv, dim) not in self._known:
            low, high = self._computed(tv, dim) if tv in self._epilogue else self._sliced(tv, dim)
            self._known[tv, dim] = low, high
        return self._known[tv, dim]

    def _sliced(self, tv: TensorView, dim: int) -> Iterator[TensorView]:
        shape = replaced(tv.extents, dim, algebra.ceildiv(tv.extents[dim], 2))
        for half in (0, 1):
            yield self._builder.view(
                "slice", tv, shape, lambda *i, half=half: replaced(i, dim, 2 * i[dim] + half)
            )

    def _computed(self, tv: TensorView, dim: int) -> Iterator[TensorView]:
        op, place = tv.definition, tv.logical.index(tv.axes[dim])
        if isinstance(op, View) and op.valid is None and (view := byte_view(tv, dim)):
            op, source_dim = view.op, view.source_dim
        elif isinstance(op, Pointwise) or (isinstance(op, MmaOp) and _has_siblings_along(tv, place)):
            source_dim = place
        else:
            raise _NotHalvedError
        shape = replaced(logical_shape(tv), place, algebra.ceildiv(tv.extents[dim], 2))
        halves = zip(*(self.of(operand, source_dim) for operand in tv.operands), strict=True)
        for suffix, operands in zip(("_even", "_odd"), halves, strict=True):
            self._builder.replacing(tv, suffix)
            yield self._builder.add(rebuild(op, operands), shape, tv.dtype, reduced_places(tv))


def _has_siblings_along(mma: TensorView, place: int) -> bool:
    """Whether one operand's rows can be dealt out between two products that share a kernel."""
    dtype = mma.operands[0].dtype
    has_room = dtype.bits == 16 or (dtype.bits == 8 and dtype.kind is Kind.Integer)
    rows = (place in own_axes(mma, slot) and unfolded(mma.operands[slot]) is None for slot in (0, 1))
    return has_room and any(rows) and mma.logical[place].extent != 2
