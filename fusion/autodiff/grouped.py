"""The gradient of `grouped_mm` by its weights: for each group, a product that sums over that group's rows."""

from __future__ import annotations

from tilefuse.fusion import ops
from tilefuse.fusion.dtypes import DataType
from tilefuse.fusion.index import algebra
from tilefuse.fusion.ir.nodes import View
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ops import build, gathering, products
from tilefuse.fusion.ops.symbolic import Size


def innermost_axis(w: TensorView) -> int | None:
    """The contiguous axis of the input that `w` comes from.

    Its gradient is formed in that order, and needs no transposing.
    """
    if w.memory is not None:
        return w.memory.order[-1]
    if len(w.operands) != 1 or w.operands[0].ndim != w.ndim or (d := innermost_axis(w.operands[0])) is None:
        return None
    if not isinstance(view := w.definition, View):
        return d
    return next((n for n, axis in enumerate(view.index.axes) if axis == view.index.results[d]), None)


def weight_gradient(x: TensorView, dy: TensorView, offsets: TensorView) -> TensorView:
    """The gradient [E, K, N] by the weights, from x [M, K] and dy [M, N].

    Only the device knows how long a group is, and a product's sum has one length. So each group is dealt into
    blocks of the mean length, padded with zeros. That never takes more than two blocks for each group.
    """
    rows, groups = build.extents(x)[0], build.extents(offsets)[0]
    length = Size(build.sizes().extent(algebra.ceildiv(rows, groups)))
    group, block = ops.arange(Size(groups)), ops.arange(Size(2 * groups))
    is_earlier = group < group[:, None]
    given = ops.clamp(build.convert(offsets, DataType.Int), 0, Size(rows))
    starts = ops.where(is_earlier, given, 0).amax(1)
    ends = ops.maximum(starts, given)
    counts = (ends - starts + (length - 1)) // length
    firsts = ops.where(is_earlier, counts, 0).sum(1)

    owners = ops.sum(firsts + counts <= block[:, None], 1)  # E, for a block that no group needs
    start, end, first = (gathering.take(each, 0, owners) for each in (starts, ends, firsts))
    row = (start + (block - first) * length)[:, None] + ops.arange(length)
    row = ops.where(row < end[:, None], row, -1)
    x, dy = (gathering.take(each, 0, row) for each in (x, dy))
    parts = products.batched_product(x.mT, dy, b_is_transposed=False)
    own = ops.where(group < counts[:, None], firsts[:, None] + group, -1)
    return ops.sum(gathering.take(parts, 0, own), 1)
