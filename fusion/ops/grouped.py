"""The matrix products of a mixture of experts."""

from __future__ import annotations

from tilefuse.fusion.dtypes import DataType, Kind
from tilefuse.fusion.index.expr import ONE
from tilefuse.fusion.ir.nodes import GroupEnds
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ops import build, pointwise, products, reductions, views
from tilefuse.fusion.ops.context import error, op
from tilefuse.fusion.ops.symbolic import Size
from tilefuse.fusion.schedule.grouped import GatherGroup


def groups_of_rows(offsets: TensorView, x: TensorView) -> TensorView:
    """The first group that ends after each row of `x`, or else the number of groups, as [1, M, 1]."""
    shape = [build.extents(offsets)[0], build.extents(x)[0], ONE]
    ends = build.arrange(GroupEnds, offsets, [shape[0], ONE, ONE], [0])
    rows, groups = (build.along(shape, d, lambda i: i, DataType.Int) for d in (1, 0))
    first = pointwise.choose(rows < build.convert(ends, DataType.Int), groups, Size(shape[0]), DataType.Int)
    return reductions.amin(first, 0, keepdim=True)


@op
def grouped_mm(
    x: TensorView, w: TensorView, offsets: TensorView, *, out_dtype: DataType | None = None
) -> TensorView:
    """`x[offsets[e - 1]:offsets[e]] @ w[e]` for each e, of x [M, K] and w [E, K, N], as one [M, N].

    `offsets` holds where each group ends, and stays on the device. A group that would end before it starts
    is empty. Rows after the last group are zero.
    """
    dtype = products.product_type(x, w, out_dtype)
    if (x.ndim, w.ndim, build.tensor(offsets).ndim) != (2, 3, 1):
        shapes = ", ".join(build.show(tensor.extents) for tensor in (x, w, offsets))
        raise error(f"grouped_mm takes x [M, K], w [E, K, N] and offsets [E], but they are {shapes}.")
    if offsets.dtype.kind is not Kind.Integer:
        raise error(f"the offsets must be integers, not {offsets.dtype.name}. Use counts.cumsum(0).")
    sizes = build.sizes()
    if not sizes.unify(w.extents[0], offsets.extents[0]):
        raise error(
            f"w has {sizes.show(w.extents[0])} matrices, but there are {sizes.show(offsets.extents[0])} "
            "offsets. Give the end of each group, without a leading 0."
        )
    if not sizes.unify(x.extents[1], w.extents[1]):
        raise error(
            f"x has {sizes.show(x.extents[1])} columns, but each matrix of w has {sizes.show(w.extents[1])} "
            "rows. For weights stored [E, N, K], pass w.permute(0, 2, 1)."
        )
    every = products.batched_product(views.unsqueeze(x, 0), w, b_is_transposed=False)
    shape = [ONE, *build.extents(every)[1:]]
    if build.is_empty(every.extents):
        return build.constant(0, dtype, shape[1:])
    own = build.define(GatherGroup((every, groups_of_rows(offsets, x)), 0), shape, every.dtype)
    return build.convert(views.squeeze(own, 0), dtype)
