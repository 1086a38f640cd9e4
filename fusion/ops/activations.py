"""Activation functions."""

from __future__ import annotations

import math

from tilefuse.fusion.dtypes import DataType, Kind
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ops import build, pointwise
from tilefuse.fusion.ops.context import error, op
from tilefuse.fusion.ops.pointwise import narrowed, widened
from tilefuse.fusion.ops.promotion import Operand, is_weak, kind_of

# (1 + tanh(u)) / 2 is sigmoid(2 u), so these are twice the coefficients of GELU's tanh form.
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = GELU_LINEAR * 0.044715


@op
def relu(x: Operand) -> TensorView:
    return pointwise.maximum(x, 0)


@op
def gelu(x: Operand, approximate: str = "none") -> TensorView:
    if approximate not in ("none", "tanh"):
        raise error(f'approximate must be "none" or "tanh", but it is {approximate!r}.')
    x, dtype = widened(x)
    if approximate == "tanh":
        return narrowed(x * pointwise.sigmoid(x * (x * x * GELU_CUBIC + GELU_LINEAR)), dtype)
    return narrowed(x * (pointwise.erf(x * math.sqrt(0.5)) * 0.5 + 0.5), dtype)


@op
def silu(x: Operand) -> TensorView:
    x, dtype = widened(x)
    return narrowed(x * pointwise.sigmoid(x), dtype)


@op
def leaky_relu(x: Operand, negative_slope: Operand = 0.01) -> TensorView:
    x, dtype = widened(x)
    return narrowed(pointwise.where(x > 0, x, x * negative_slope), dtype)


@op
def elu(x: Operand, alpha: Operand = 1.0) -> TensorView:
    x, dtype = widened(x)
    return narrowed(pointwise.where(x > 0, x, pointwise.expm1(x) * alpha), dtype)


@op
def softplus(x: Operand, beta: Operand = 1.0, threshold: Operand = 20.0) -> TensorView:
    x, dtype = widened(x)
    is_plain = isinstance(beta, int | float) and beta == 1
    scaled = x if is_plain else x * beta
    smooth = pointwise.log1p(pointwise.exp(scaled))
    return narrowed(pointwise.where(scaled > threshold, x, smooth if is_plain else smooth / beta), dtype)


@op
def logsigmoid(x: Operand) -> TensorView:
    x, dtype = widened(x)
    return narrowed(pointwise.minimum(x, 0) - pointwise.log1p(pointwise.exp(-abs(x))), dtype)


@op
def mish(x: Operand) -> TensorView:
    x, dtype = widened(x)
    return narrowed(x * pointwise.tanh(softplus(x)), dtype)


@op
def hardtanh(x: Operand, min_val: Operand = -1, max_val: Operand = 1) -> TensorView:
    """Clamps `x` to a range. Integers stay integers, so a bound that is a float is truncated."""
    if kind_of(x) is Kind.Integer:
        min_val, max_val = map(_whole, (min_val, max_val))
    return pointwise.clamp(x, min_val, max_val)


def _whole(bound: Operand) -> Operand:
    if kind_of(bound) is not Kind.Float or not is_weak(bound):
        return bound
    if isinstance(bound, float):
        return build.representable(bound, DataType.Int)
    whole = pointwise.cast(bound, DataType.Int)
    whole.from_scalars = True
    return whole


@op
def relu6(x: Operand) -> TensorView:
    return pointwise.clamp(x, 0, 6)


@op
def hardsigmoid(x: Operand) -> TensorView:
    x, dtype = widened(x)
    return narrowed(relu6(x + 3) / 6, dtype)


@op
def hardswish(x: Operand) -> TensorView:
    x, dtype = widened(x)
    return narrowed(x * hardsigmoid(x), dtype)
