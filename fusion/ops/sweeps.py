"""How a filter moves along each spatial axis: the arguments that convolutions and pools share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import Expr, Index
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ops import build, views
from tilefuse.fusion.ops.context import error

PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | Sequence[int | Sequence[int]] | str


@dataclass(frozen=True)
class Sweep:
    """A filter's walk along one axis: position p reads `p * stride - before + tap * dilation`."""

    size: Expr  # of the input
    count: Expr  # of the result
    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    def source(self, position: Expr, tap: Expr) -> Expr:
        return position * self.stride - self.before + tap * self.dilation

    @property
    def is_pointwise(self) -> bool:
        return (self.taps, self.stride, self.before) == (1, 1, 0) and build.sizes().unify(
            self.size, self.count
        )


def is_traced(*shapes: Sequence[Expr]) -> bool:
    """Whether sizes are known, which they are not while a FusionDefinition is only being checked."""
    return all(build.sizes().hint(extent) is not None for shape in shapes for extent in shape)


def fixed(extent: Expr) -> int:
    """The size as a number, which makes it part of the specialization. A stand-in while it is not known."""
    hint = build.sizes().hint(build.sizes().resolve(extent))
    if hint is None:
        return 2
    build.sizes().unify(extent, hint)
    return hint


def _is_integer(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def per_axis(value: object, rank: int, name: str, lowest: int = 1) -> tuple[int, ...]:
    values = build.as_tuple(value)
    numbers = tuple(v for v in values if isinstance(v, int) and _is_integer(v) and v >= lowest)
    if len(numbers) != len(values) or len(values) not in (1, rank):
        raise error(f"{name} must be an integer of {lowest} or more, or {rank} of them, but it is {value!r}.")
    return numbers * (rank // len(numbers))


def margins(padding: object, reaches: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    rank = len(reaches)
    if padding == "same" and max(strides) > 1:
        raise error(
            f'padding="same" needs a stride of 1, not {list(strides)}. Give (lower, upper) pairs instead.'
        )
    if padding in ("same", "valid"):
        return [(reach // 2, reach - reach // 2) if padding == "same" else (0, 0) for reach in reaches]
    pairs = [build.as_tuple(item) * (1 + _is_integer(item)) for item in build.as_tuple(padding)]
    if len(pairs) not in (1, rank) or not all(
        len(pair) == 2 and all(map(_is_integer, pair)) for pair in pairs
    ):
        raise error(
            f'padding must be an integer, {rank} integers or (lower, upper) pairs, "same" or "valid", '
            f"but it is {padding!r}."
        )
    return pairs * (rank // len(pairs))  # type: ignore[return-value]


def sweeps(
    sizes: Sequence[Expr], taps: Sequence[int], stride: PerAxis, padding: Padding, dilation: PerAxis
) -> list[Sweep]:
    """The `Sweep` of each spatial axis of an input."""
    rank, known = len(sizes), build.sizes()
    strides, dilations = per_axis(stride, rank, "stride"), per_axis(dilation, rank, "dilation")
    reaches = [(count - 1) * step for count, step in zip(taps, dilations, strict=True)]
    result = []
    for d, (before, after) in enumerate(margins(padding, reaches, strides)):
        padded = sizes[d] + before + after
        if taps[d] < 1 or not known.expect(algebra.less(reaches[d], padded)):
            raise error(
                f"on spatial axis {d}, the filter spans {reaches[d] + 1} and the padded input "
                f"{known.show(padded)}. The filter must have a tap, and fit. Add padding, or use a smaller "
                "filter or dilation."
            )
        count = known.extent((padded - reaches[d] - 1) // strides[d] + 1)
        result.append(Sweep(known.resolve(sizes[d]), count, taps[d], strides[d], dilations[d], before, after))
    return result


def batched(x: TensorView, rank: int, apply: Callable[[TensorView], TensorView]) -> TensorView:
    """Adds the batch axis if it was left out, as PyTorch allows."""
    if build.tensor(x).ndim not in (rank + 1, rank + 2):
        raise error(
            f"the input must have {rank + 1} or {rank + 2} axes, but its shape is {build.show(x.extents)}."
        )
    return apply(x) if x.ndim == rank + 2 else views.squeeze(apply(views.unsqueeze(x, 0)), 0)


def digits(number: Expr, radices: Sequence[Index]) -> list[Expr]:
    """The digits of a row-major position.

    The first is not wrapped, so a number past the end stays past it.
    """
    strides = algebra.row_major_strides(radices)
    return [
        number // stride % radix if d else number // stride
        for d, (stride, radix) in enumerate(zip(strides, radices, strict=True))
    ]


def number(position: Sequence[Index], radices: Sequence[Index]) -> Expr:
    return algebra.dot(position, algebra.row_major_strides(radices))
