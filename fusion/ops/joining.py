"""Ops that extend a tensor: with padding, or with other tensors."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

from tilefuse.fusion.dtypes import DataType
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import ZERO, Expr
from tilefuse.fusion.ir.nodes import Number, Pad, Piece
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ops import build, pointwise, views
from tilefuse.fusion.ops.context import error, op
from tilefuse.fusion.ops.fitting import require_fit
from tilefuse.fusion.ops.promotion import Operand, promote_types
from tilefuse.fusion.ops.symbolic import Size, as_expr


def _reflect(i: Expr, extent: Expr) -> Expr:
    return algebra.minimum(algebra.maximum(i, -i), 2 * (extent - 1) - i)


# Where each mode reads for a position outside an axis, and how far outside that position may be.
_BORDERS: dict[str, tuple[Callable[[Expr, Expr], Expr], Callable[[Expr], Expr] | None]] = {
    "reflect": (_reflect, lambda extent: extent - 1),
    "replicate": (lambda i, extent: algebra.minimum(algebra.maximum(i, 0), extent - 1), None),
    "circular": (lambda i, extent: (i + extent) % extent, lambda extent: extent),
}


def _is_inside(x: TensorView, shape: Sequence[Expr], offsets: Sequence[Expr]) -> Callable[..., Expr]:
    """Whether a position in `shape` falls on `x`, when that is placed at `offsets`."""
    old = build.extents(x)
    moved = [d for d in range(len(old)) if offsets[d] != 0 or build.sizes().resolve(shape[d]) != old[d]]
    return lambda *position: algebra.all_of(algebra.within(position[d] - offsets[d], old[d]) for d in moved)


def _place(
    x: TensorView, shape: Sequence[Expr], offsets: Sequence[Expr], fill: Number = 0, node: type[Pad] = Pad
) -> TensorView:
    def index(*position: Expr) -> list[Expr]:
        return [i - offset for i, offset in zip(position, offsets, strict=True)]

    return build.view(node, x, shape, index, _is_inside(x, shape, offsets), fill)


@op
def pad(
    x: TensorView, pad: Sequence[Size | int], mode: str = "constant", value: Operand | None = None
) -> TensorView:
    """Pads or crops the last axes.

    `pad` lists (before, after) for the last axis, then for the one before it. Negative amounts crop.
    """
    sizes, old = build.sizes(), build.extents(x)
    amounts = [as_expr(amount, "an amount of padding") for amount in build.as_tuple(pad)]
    if len(amounts) % 2 or len(amounts) > 2 * len(old):
        raise error(f"needs pairs of amounts for at most {len(old)} axes, but got {len(amounts)} numbers.")
    if mode != "constant" and mode not in _BORDERS:
        raise error(f'mode must be "constant", "reflect", "replicate" or "circular", but it is {mode!r}.')
    if mode != "constant" and value is not None:
        raise error(f'only mode "constant" takes a value, but the mode is {mode!r}.')
    if all(amount == 0 for amount in amounts):
        return x
    amounts += [ZERO] * (2 * len(old) - len(amounts))
    before, after = amounts[-2::-2], amounts[::-2]
    shape = [build.new_extent(extent + b + a) for extent, b, a in zip(old, before, after, strict=True)]
    offsets = [sizes.extent(amount) for amount in before]
    if mode != "constant":
        return _pad_from_inside(x, shape, offsets, after, mode)
    if not isinstance(value, TensorView | Size):
        fill = 0 if value is None else value
        require_fit(fill, x.dtype)
        return _place(x, shape, offsets, fill)
    if isinstance(value, TensorView) and value.axes:
        raise error(f"the value must be a scalar, but its shape is {build.show(value.extents)}.")
    inside = build.iota(shape, _is_inside(x, shape, offsets), DataType.Bool)
    return pointwise.choose(inside, _place(x, shape, offsets), value, x.dtype)


def _pad_from_inside(
    x: TensorView, shape: Sequence[Expr], before: Sequence[Expr], after: Sequence[Expr], mode: str
) -> TensorView:
    sizes, old = build.sizes(), build.extents(x)
    border, reach = _BORDERS[mode]
    padded = [d for d in range(len(old)) if before[d] != 0 or after[d] != 0]
    for d in padded:
        widest = algebra.maximum(before[d], after[d])
        if old[d] == 0 or (reach is not None and not sizes.expect(algebra.at_most(widest, reach(old[d])))):
            raise error(
                f"dim {d}, of size {sizes.show(old[d])}, is too short for {sizes.show(widest)} elements "
                f"of {mode} padding."
            )

    def index(*position: Expr) -> list[Expr]:
        return [border(i - before[d], old[d]) if d in padded else i for d, i in enumerate(position)]

    return build.view(Pad, x, shape, index)


def _tensors(tensors: object) -> list[TensorView]:
    if not isinstance(tensors, Sequence) or not tensors:
        raise error(f"needs a list of at least one tensor, but got {tensors!r}.")
    return [build.tensor(x) for x in tensors]


def _require_same_shape(first: TensorView, other: TensorView, apart_from: int | None = None) -> None:
    pairs = enumerate(zip(first.extents, other.extents, strict=False))
    if first.ndim != other.ndim or not all(
        d == apart_from or build.sizes().unify(*pair) for d, pair in pairs
    ):
        exception = "" if apart_from is None else f" apart from dim {apart_from}"
        raise error(
            f"the shapes {build.show(first.extents)} and {build.show(other.extents)} "
            f"must be equal{exception}."
        )


@op
def cat(tensors: Sequence[TensorView], dim: int = 0) -> TensorView:
    sizes, (first, *others) = build.sizes(), _tensors(tensors)
    dim = build.axis(dim, first.ndim)
    for other in others:
        _require_same_shape(first, other, apart_from=dim)
    dtype = functools.reduce(promote_types, (x.dtype for x in tensors))
    pieces = [x for x in tensors if x.extents[dim] != 0] or [first]
    if len(pieces) == 1:
        return build.convert(pieces[0], dtype)
    lengths = [x.extents[dim] for x in pieces]
    *starts, total = itertools.accumulate(
        lengths, lambda start, length: sizes.extent(start + length), initial=algebra.expr(0)
    )
    shape = [total if d == dim else extent for d, extent in enumerate(build.extents(first))]
    placed = [
        _place(x, shape, [start if d == dim else ZERO for d in range(len(shape))], node=Piece)
        for x, start in zip(pieces, starts, strict=True)
    ]
    result = placed[0]
    for piece, start in zip(placed[1:], starts[1:], strict=True):
        is_earlier = build.along(shape, dim, functools.partial(algebra.less, b=start), DataType.Bool)
        result = pointwise.choose(is_earlier, result, piece, dtype)
    return result


@op
def stack(tensors: Sequence[TensorView], dim: int = 0) -> TensorView:
    first, *others = _tensors(tensors)
    for other in others:
        _require_same_shape(first, other)
    return cat([views.unsqueeze(x, dim) for x in tensors], dim)
