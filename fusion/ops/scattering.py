"""Ops that add where a tensor of indices points. An index out of range fails an assertion.

Nothing is written through an index: each element of the result finds its own terms, and sums them in a fixed
order. So there are no atomics, and every run gives the same bits.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilefuse.fusion.dtypes import DataType
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import ONE, ZERO, Expr
from tilefuse.fusion.ir.nodes import Broadcast, Pointwise, Slice, SlidingWindow, View
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ops import build, gathering, joining, pointwise, reductions, sorting, views
from tilefuse.fusion.ops.checks import in_range, require_indices
from tilefuse.fusion.ops.context import error, op
from tilefuse.fusion.ops.promotion import Operand
from tilefuse.fusion.ops.sweeps import is_traced
from tilefuse.fusion.ops.symbolic import Size

# Comparing every index with every position is one kernel. Sorting costs about this much for each of either.
SORTING_COST = 32
# The terms that one thread adds. However often an index repeats, no thread has more than twice as many.
BLOCK = 16


def scattered(
    values: TensorView, dim: int, index: TensorView, size: Expr, *, checks: bool = False
) -> TensorView:
    """Sums `values` into `size` positions along `dim`, in their compute type. `index` broadcasts to them.

    An index out of range adds nothing, unless it `checks` them.
    """
    sizes, old = build.sizes(), build.extents(values)
    values, size = build.convert(values, values.dtype.compute), sizes.resolve(size)
    shape = [size if d == dim else extent for d, extent in enumerate(old)]
    if checks and size == 0:
        in_range(index, size)
    if build.is_empty([*old, size]) or not is_traced(old, shape):
        return build.constant(0, values.dtype, shape)
    index = build.convert(_without_repeats(index, dim), DataType.Int)
    index = in_range(index, size) if checks else index
    if sizes.decide(algebra.at_most(old[dim] * size, (old[dim] + size) * SORTING_COST)):
        return _by_comparing(values, dim, index, size)
    batch = [d for d in range(len(old)) if d != dim and index.extents[d] != 1]
    shared = [d for d in range(len(old)) if d != dim and d not in batch]
    order = [*batch, dim, *shared]
    total = _by_sorting(
        views.merge_axes(views.permute(values, order), [len(batch), 1, len(shared)]),
        views.merge_axes(views.permute(index, order), [len(batch), 1 + len(shared)]),
        size,
    )
    total = views.split_axes(total, [[old[d] for d in batch], [size], [old[d] for d in shared]])
    return views.permute(total, [order.index(d) for d in range(len(old))])


def _varying_axes(x: TensorView) -> set[int]:
    """The axes along which the values may differ."""
    long = {d for d, extent in enumerate(x.extents) if extent != 1}
    while isinstance(x.definition, Pointwise) and len(x.operands) == 1 and x.operands[0].axes:
        x = x.operands[0]
    if x.memory is not None:
        return {d for d in long if x.memory.strides[d] != 0}
    if isinstance(x.definition, View) and x.definition.valid is None:
        index = x.definition.index
        moving = [index.results[d] for d in _varying_axes(x.operands[0])]
        return {d for d in long if any(index.axes[d] in result.vars for result in moving)}
    return long


def _without_repeats(index: TensorView, dim: int) -> TensorView:
    """Undoes the expansion of indices that PyTorch's scatter_add needs, so that they are sorted once."""
    kept = {dim, *_varying_axes(index)}
    shape = tuple(extent if d in kept else ONE for d, extent in enumerate(build.extents(index)))
    return index if shape == build.extents(index) else build.arrange(Slice, index, shape, range(index.ndim))


def _by_comparing(values: TensorView, dim: int, index: TensorView, size: Expr) -> TensorView:
    values, index = views.unsqueeze(values, dim), views.unsqueeze(index, dim)
    position = build.along([size] * values.ndim, dim, lambda i: i, DataType.Int)
    terms = pointwise.choose(pointwise.eq(index, position), values, 0, values.dtype)
    return reductions.sum(terms, dim + 1, dtype=values.dtype)


def _power_of_two_above(count: Expr) -> int:
    """Rounds a count up to a power of two. Only that is part of the specialization."""
    sizes = build.sizes()
    power = 1 << max(1, (sizes.hint(count) or 1) - 1).bit_length()
    sizes.decide(algebra.within(count - power // 2 - 1, power // 2))
    return power


def _by_sorting(values: TensorView, index: TensorView, size: Expr) -> TensorView:
    """Sums values [batch, count, width] by indices [batch, count] into [batch, size, width].

    Sorted by index, the terms of a position are a run. Each term gets the sum from itself to the end of its
    run or its block. The sums that begin blocks are the terms of the next level. A position then takes one
    sum from each level that its run reaches.
    """
    count = build.extents(index)[1]
    length = _power_of_two_above(count)
    bits = length.bit_length() - 1
    is_short = build.sizes().decide(algebra.less((size + 1) * length, 2**31))
    dtype = DataType.Int32 if is_short else DataType.Int
    index = joining.pad(index, [0, Size(length - count)], value=-1)
    bins = build.convert(pointwise.where((index >= 0) & (index < Size(size)), index, Size(size)), dtype)
    keys = sorting.sort(bins << bits | build.iota([ONE, algebra.expr(length)], lambda _, i: i, dtype))

    position = build.iota([ONE, size], lambda _, i: i, dtype)
    start = sorting.count_below(keys, position << bits)
    bins, rows = keys >> bits, keys & (length - 1)
    total: Operand = 0
    while True:
        block = length if length <= 2 * BLOCK else BLOCK
        values = _sums_to_block_ends(values, bins, rows, block)
        is_reached = (start < length) & pointwise.eq(gathering.take_along(bins, start, 1), position)
        row = views.unsqueeze(pointwise.where(is_reached, start, -1), 2)
        total = pointwise.add(total, gathering.take_along(values, row, 1))
        if block == length:
            return build.convert(total, values.dtype)
        length, start = length // block, start // block + 1
        bins = bins[:, ::block]
        rows = build.iota([ONE, algebra.expr(length)], lambda _, i: i * BLOCK, DataType.Int32)


def _sums_to_block_ends(values: TensorView, bins: TensorView, rows: TensorView, block: int) -> TensorView:
    """For each i, sums the terms `values[rows[j]]` from j = i on that share its bin and its block."""
    batch, length = build.extents(bins)

    def following(x: TensorView) -> TensorView:
        shape = [x.extents[0], length, algebra.expr(block), ONE]
        return build.view(SlidingWindow, x, shape, lambda b, i, j, _: [b, i // block * block + j])

    own = build.arrange(Broadcast, bins, [batch, length, ONE, ONE], [0, 1])
    is_later = build.iota(
        [ONE, length, algebra.expr(block), ONE],
        lambda b, i, j, _: algebra.at_most(i % block, j),
        DataType.Bool,
    )
    wanted = pointwise.where(is_later & pointwise.eq(following(bins), own), following(rows), -1)
    terms = gathering.take_along(views.unsqueeze(values, 1), wanted, 2)
    return reductions.sum(terms, 2, dtype=values.dtype)


def _require_same_dtype(x: TensorView, source: TensorView) -> None:
    if build.tensor(x).dtype is not build.tensor(source).dtype:
        raise error(
            f"the tensor is {x.dtype.name}, but what is added is {source.dtype.name}. Use ops.cast first."
        )


def _added(x: TensorView, total: TensorView) -> TensorView:
    return build.convert(pointwise.add(build.convert(x, total.dtype), total), x.dtype)


def _fits(need: Expr, have: Expr) -> bool:
    sizes = build.sizes()
    return (
        sizes.unify(need, have)
        if sizes.expect(algebra.equal(need, have))
        else sizes.expect(algebra.less(need, have))
    )


@op
def scatter_add(x: TensorView, dim: int, index: TensorView, src: TensorView) -> TensorView:
    """The inverse of `gather`. `index` may be smaller than `src` and, off `dim`, than `x`."""
    require_indices(index)
    _require_same_dtype(x, src)
    shapes = f"the indices are {build.show(index.extents)}, the tensor {build.show(x.extents)}"
    shapes += f" and src {build.show(src.extents)}"
    if not x.ndim == index.ndim == src.ndim:
        raise error(f"{shapes}, but they must have equally many axes.")
    if not x.axes:
        x, index, src = (views.unsqueeze(each, 0) for each in (x, index, src))
        return views.squeeze(scatter_add(x, dim, index, src), 0)
    dim = build.axis(dim, x.ndim)
    for d, need in enumerate(index.extents):
        if not _fits(need, src.extents[d]) or (d != dim and not _fits(need, x.extents[d])):
            raise error(f"{shapes}. At dim {d} the indices are too large.")
    if build.extents(src) != build.extents(index):
        src = build.arrange(Slice, src, build.extents(index), range(src.ndim))
    return _added(x, _grown(scattered(src, dim, index, x.extents[dim], checks=True), build.extents(x)))


def _grown(x: TensorView, shape: Sequence[Expr]) -> TensorView:
    missing = [whole - part for whole, part in zip(shape, build.extents(x), strict=True)]
    return joining.pad(x, [Size(amount) for after in reversed(missing) for amount in (ZERO, after)])


@op
def index_add(
    x: TensorView, dim: int, index: TensorView, source: TensorView, *, alpha: Operand = 1
) -> TensorView:
    """The inverse of `index_select`: adds slice i of `source`, times `alpha`, to slice `index[i]` of `x`."""
    return _index_add(x, dim, index, source, alpha, checks=True)


@op
def index_add_in_range(x: TensorView, dim: int, index: TensorView, source: TensorView) -> TensorView:
    """An `index_add` in which an index out of range adds nothing. It is for operators of PyTorch."""
    return _index_add(x, dim, index, source, 1, checks=False)


def _index_add(
    x: TensorView, dim: int, index: TensorView, source: TensorView, alpha: Operand, *, checks: bool
) -> TensorView:
    require_indices(index)
    _require_same_dtype(x, source)
    dim = build.axis(dim, x.ndim)
    if index.ndim > 1:
        raise error(f"the indices must have one axis, but their shape is {build.show(index.extents)}.")
    index = views.flatten(index)
    wanted = [index.extents[0] if d == dim else extent for d, extent in enumerate(x.extents)]
    if source.ndim != x.ndim or not all(map(build.sizes().unify, wanted, source.extents)):
        raise error(
            f"{build.show(index.extents)} indices along dim {dim} of {build.show(x.extents)} need a "
            f"source of {build.show(wanted)}, but it is {build.show(source.extents)}."
        )
    index = views.broadcast(index, [d != dim for d in range(x.ndim)])
    if not (isinstance(alpha, int | float) and alpha == 1):
        source = pointwise.add(build.constant(0, source.dtype), source, alpha=alpha)
    return _added(x, scattered(source, dim, index, x.extents[dim], checks=checks))
