"""Convolutions of one tap over channels-first images, which are a product for each image as it lies."""

from __future__ import annotations

from collections.abc import Sequence

from tilefuse.fusion.dtypes import Kind
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import Expr
from tilefuse.fusion.ir.memory import global_view
from tilefuse.fusion.ir.nodes import Broadcast, Purpose, Reshape
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ops import build, views
from tilefuse.fusion.ops.products import accumulate
from tilefuse.fusion.ops.sweeps import Sweep, number

FEWEST_PIXELS = 256  # of an image. Tiles do not span images, so smaller ones would leave them half empty


def is_on_planes(x: TensorView, sweeps: Sequence[Sweep], groups: int) -> bool:
    """Whether tensor cores can load each image as a matrix. They transpose only 16-bit floats."""
    view = global_view(x)
    if view is None or view.contiguous_axis != x.ndim - 1 or (x.dtype.kind, x.dtype.bits) != (Kind.Float, 16):
        return False
    if groups > 1 or not all(sweep.is_pointwise for sweep in sweeps):
        return False
    pixels = algebra.multiply(*build.extents(x)[2:])
    return build.sizes().decide(
        algebra.all_of([algebra.equal(pixels % 8, 0), algebra.at_most(FEWEST_PIXELS, pixels)])
    )


def product(x: TensorView, w: TensorView, shape: Sequence[Expr], *, is_transposed: bool) -> TensorView:
    """The convolution or, if `is_transposed`, the gradient of its input."""
    planes, filters = views.flatten(x, 2), views.flatten(w, 1)
    sides = [shape[0], shape[1], planes.extents[2], planes.extents[1]]
    operands = (filters, [3, 1] if is_transposed else [1, 3]), (planes, [0, 3, 2])
    total, whole = (
        accumulate(operands, sides, [3], Purpose.Convolution),
        list(map(build.sizes().resolve, shape)),
    )
    return build.view(Reshape, total, whole, lambda n, k, *pixel: [n, k, number(pixel, whole[2:])])


def weight_gradient(x: TensorView, dy: TensorView, shape: Sequence[Expr]) -> TensorView:
    planes, cotangent = views.flatten(x, 2), views.flatten(dy, 2)
    sides = [shape[0], shape[1], planes.extents[0], planes.extents[2]]
    operands = (cotangent, [2, 0, 3]), (planes, [2, 1, 3])
    return build.arrange(
        Broadcast, accumulate(operands, sides, [2, 3], Purpose.FilterGradient), shape, [0, 1]
    )
