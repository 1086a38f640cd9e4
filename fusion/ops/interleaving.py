"""Images and filters whose channels lie in blocks, as in NC32HW32.

A layout names an allocation domain: it lists the axes of an array from outermost to innermost. `C32` counts
blocks of 32 channels, and the closing `32` the channels of a block.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import Expr
from tilefuse.fusion.ir.nodes import Interleaved, View
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ops import build
from tilefuse.fusion.ops.context import error, op
from tilefuse.fusion.ops.sweeps import fixed, is_traced

_LOGICAL_ORDERS = ("NCW", "NCHW", "NCDHW", "KCS", "KCRS", "KCTRS")
_LAYOUT = re.compile(r"([A-Z]*C)([1-9][0-9]{0,3})([A-Z]*)\2")


@dataclass(frozen=True)
class Interleaving:
    order: tuple[int, ...]  # the logical axis of each axis of the array but the last
    block: int

    @staticmethod
    def parse(layout: object) -> Interleaving | None:
        found = _LAYOUT.fullmatch(layout.upper()) if isinstance(layout, str) else None
        letters = found[1] + found[3] if found else ""
        logical = next((order for order in _LOGICAL_ORDERS if sorted(order) == sorted(letters)), None)
        return Interleaving(tuple(map(logical.index, letters)), int(found[2])) if found and logical else None


def _parsed(layout: str, x: TensorView, more_axes: int) -> Interleaving:
    found = Interleaving.parse(layout)
    if found is None:
        raise error(
            f"{layout!r} is not an interleaved layout. Write one such as 'NC32HW32' for an image, or "
            "'C32RSK32' for filters: each axis once, and the size of a block after C and at the end."
        )
    if build.tensor(x).ndim != len(found.order) + more_axes:
        raise error(
            f"{layout} needs {len(found.order) + more_axes} axes, but the shape is {build.show(x.extents)}."
        )
    return found


@op
def from_layout(x: TensorView, layout: str) -> TensorView:
    """The image [N, C, ...] or the filters [K, C, ...] that an array in this layout holds."""
    form = _parsed(layout, x, 1)
    if not build.sizes().unify(x.extents[-1], algebra.expr(form.block)):
        raise error(f"{layout} ends in an axis of {form.block}, but the shape is {build.show(x.extents)}.")
    shape = [build.extents(x)[form.order.index(d)] for d in range(len(form.order))]
    shape[1] = (algebra.expr(fixed(shape[1])) if is_traced([shape[1]]) else shape[1]) * form.block

    def index(*i: Expr) -> list[Expr]:
        return [*(i[d] // form.block if d == 1 else i[d] for d in form.order), i[1] % form.block]

    return build.view(Interleaved, x, shape, index)


@op
def to_layout(x: TensorView, layout: str) -> TensorView:
    """An image [N, C, ...] or filters [K, C, ...] as an array in this layout."""
    form, sizes = _parsed(layout, x, 0), build.sizes()
    extents = build.extents(x)
    if not sizes.expect(algebra.equal(extents[1] % form.block, 0)):
        raise error(
            f"{sizes.show(extents[1])} channels do not fill blocks of {form.block}. Add zeros with ops.pad."
        )
    blocks = sizes.extent(
        (algebra.expr(fixed(extents[1])) if is_traced(extents) else extents[1]) // form.block
    )
    shape = [*(blocks if d == 1 else extents[d] for d in form.order), algebra.expr(form.block)]

    def index(*i: Expr) -> list[Expr]:
        position = [i[form.order.index(d)] for d in range(len(extents))]
        position[1] = position[1] * form.block + i[-1]
        return position

    return build.view(View, x, shape, index)
