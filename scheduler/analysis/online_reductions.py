"""Matches online softmax, `sum(exp(x - max))`, and parallel variance, `sum((x - mean) ** 2)`.

Both need a statistic of the row before their first term. But each tile can use its own maximum or mean, and a
second stage corrects its sum: that is Chan's form of Welford's algorithm for the variance.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Container
from dataclasses import dataclass
from typing import Literal

from tilefuse.fusion.dtypes import Kind
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import TRUE
from tilefuse.fusion.ir.nodes import (
    Element,
    MmaOp,
    Pointwise,
    Reduction,
    View,
    WeightedSum,
    broadcast_index,
    function_of,
    number_of,
)
from tilefuse.fusion.ir.rewrite import Rewriter
from tilefuse.fusion.ir.scalars import CONVERSIONS, EXPONENTIALS
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ir.traverse import backward_slice, own_element, resolve
from tilefuse.scheduler.analysis.access import Reads, long_axes, source_of, volume


@dataclass(frozen=True)
class OnlineReduction:
    kind: Literal["exp", "square"]
    value: TensorView  # x
    shift: TensorView  # s
    chain: tuple[TensorView, ...]  # from x - s to the sum's operand


def _only_declares(tv: TensorView) -> bool:
    match tv.definition:
        case Pointwise("convert", (operand,)):
            return operand.dtype.compute is tv.dtype.compute
    return False


def _applied(tv: TensorView, chain: list[TensorView]) -> tuple[str, tuple[TensorView, ...]]:
    """The function that computes `tv`, with its operands. Adds to `chain` the tensors that it passes."""
    while _only_declares(tv):
        chain.append(tv)
        tv = tv.operands[0]
    chain.append(tv)
    return tv.definition.function if isinstance(tv.definition, Pointwise) else "", tv.operands


def online_form(total: TensorView) -> OnlineReduction | None:
    op = total.definition
    if not isinstance(op, Reduction) or op.function != "add" or total.dtype.kind is not Kind.Float:
        return None
    chain: list[TensorView] = []
    function, operands = _applied(op.operands[0], chain)
    is_square = function == "mul" and operands[0] is operands[1]
    if not is_square and function != "exp":
        return None
    function, operands = _applied(operands[0], chain)
    shape = tuple(axis.extent for axis in total.logical)
    if function != "sub" or any(tv.extents != shape for tv in chain):
        return None
    for value, shift in (operands, operands[::-1])[: 1 + is_square]:
        if value.extents == shape and _is_statistic(shift, total):
            return OnlineReduction("square" if is_square else "exp", value, shift, tuple(reversed(chain)))
    return None


def _is_statistic(shift: TensorView, total: TensorView) -> bool:
    """Whether `shift` comes from reductions other than products, and is the same for every term of a sum."""
    reads = Reads.behind(shift, broadcast_index(shift, own_element(total.logical))).elements
    summed = {axis.var for axis in total.reduction_axes}

    def varies(tv: TensorView, element: Element | None) -> bool:
        if element is not None and tv is shift and isinstance(tv.definition, View):
            element = (tv.definition.valid_at(element),)  # it may expand a statistic, but not pad it
        return element is None or any(not summed.isdisjoint(i.vars) for i in element)

    is_constant = not any(varies(tv, element) for tv, found in reads.items() for element in found)
    return is_constant and any(isinstance(tv.definition, Reduction) for tv in reads)


def private_chain(total: TensorView) -> tuple[TensorView, ...]:
    """The tensors of an online reduction that nothing else reads: all of them, or none."""
    online = online_form(total)
    return online.chain if online and all(len(tv.consumers) == 1 for tv in online.chain) else ()


def normalizes(reduction: TensorView) -> bool:
    """Whether its result is spread over the rows again, as a norm's is. Online reductions do not count."""
    size, stack, seen = volume(reduction.axes), reduction.consumers, set()
    while stack:
        tv = stack.pop()
        if tv in seen or isinstance(tv.definition, MmaOp):
            continue
        seen.add(tv)
        copies = algebra.exact_quotient(volume(tv.axes), size)
        if copies is not None and copies != 1 and (tv.memory or isinstance(tv.definition, Pointwise)):
            total = None if tv.memory else _sum_after(tv)
            if total is None:
                return True
            stack.append(total)
        elif volume(source_of(tv).axes) == size:
            stack += tv.consumers
    return False


def _sum_after(difference: TensorView) -> TensorView | None:
    """The online reduction whose private chain starts at this tensor."""
    tv = difference
    while isinstance(tv.definition, Pointwise) and len(tv.consumers) == 1:
        (tv,) = tv.consumers
    chain = private_chain(tv)
    return tv if chain and chain[0] is difference else None


@dataclass(frozen=True)
class Exponential:
    """The factor `weight = exp(value - statistics of the row)` of a sum whose terms are linear in it.

    Such a sum may use any other number in place of the statistics, if its result is then corrected.
    """

    value: TensorView
    steps: tuple[TensorView, ...]  # from the value to the weight
    rate: float  # the weight doubles each time that the value grows by 1 / rate
    dim: int  # the value's axis that is summed

    @property
    def weight(self) -> TensorView:
        return self.steps[-1]

    def weight_at(self, new: Rewriter, value: TensorView) -> TensorView:
        """The weight of another value. It corrects a sum that subtracted that value, and no statistics."""
        for before, step in itertools.pairwise((self.value, *self.steps)):
            assert isinstance(step.definition, Pointwise)
            operands = [value if x is before else new[x] for x in step.operands]
            value = new.like(step).apply(step.definition.function, *operands, to=step.dtype.compute)
        return value


def waiting(total: TensorView) -> set[TensorView]:
    """The tensors behind a reduction's terms that need another reduction to be finished, but for scores."""
    found: set[TensorView] = set()
    for tv in backward_slice(total.operands, lambda tv: bool(tv.reduction_axes)):
        is_statistic = isinstance(tv.definition, Reduction | WeightedSum)
        if is_statistic or (not tv.reduction_axes and not found.isdisjoint(tv.operands)):
            found.add(tv)
    return found


def exponential_form(total: TensorView) -> Exponential | None:
    """The weight through which alone a sum along one axis depends on other reductions, if there is one."""
    op, waits, summed = total.definition, waiting(total), long_axes(total.reduction_axes)
    is_sum = isinstance(op, WeightedSum) or (type(op) is Reduction and op.function == "add")
    if (
        not is_sum
        or len(summed) != 1
        or waits.isdisjoint(total.operands[:1])
        or total.dtype.kind is not Kind.Float
    ):
        return None
    found = resolve(total.operands[0], broadcast_index(total.operands[0], own_element(total.logical)))
    weights = _weights(found.base, waits)
    if weights is None or len(weights) != 1 or summed[0].var not in found.index or found.valid != TRUE:
        return None
    (tv,), dim = weights, found.index.index(summed[0].var)
    steps, rate = [tv], math.log2(math.e) if function_of(tv) == "exp" else 1.0
    while (value := _varying_operand(steps[0], dim)) is not None:
        rate *= scale_of(steps[0]) or 1
        if value not in waits and scale_of(value) is None:
            return (
                Exponential(value, tuple(steps), rate, dim) if value.extents == found.base.extents else None
            )
        steps.insert(0, value)
    return None


def scale_of(tv: TensorView) -> float | None:
    """The finite, positive constant by which the tensor multiplies its first operand, if it does."""
    factor = number_of(tv.operands[1]) if function_of(tv) == "mul" else None
    return factor if isinstance(factor, float) and 0 < factor < math.inf else None


def _varying_operand(tv: TensorView, dim: int) -> TensorView | None:
    """The one operand that varies along the axis, if the tensor is its exponential, shift or scaling."""
    varying = [n for n, x in enumerate(tv.operands) if x.axes and x.extents[dim] != 1]
    function = function_of(tv)
    is_plain = function in (*EXPONENTIALS, "sub") or _only_declares(tv) or scale_of(tv) is not None
    return (
        tv.operands[varying[0]]
        if (is_plain and varying == [0]) or (function == "add" and len(varying) == 1)
        else None
    )


def _weights(term: TensorView, waits: Container[TensorView]) -> set[TensorView] | None:
    """The exponentials in which the term is linear. None if it waits in any other way."""
    function, slots = function_of(term), [n for n, x in enumerate(term.operands) if x in waits]
    if function in EXPONENTIALS:
        return {term}
    if function == "where":
        is_linear = 0 not in slots and all(n in slots or number_of(term.operands[n]) == 0 for n in (1, 2))
    else:
        is_linear = (function in ("mul", "neg", *CONVERSIONS) and len(slots) == 1) or (function, slots) == (
            "div",
            [0],
        )
    found = [_weights(term.operands[n], waits) for n in slots] if is_linear else [None]
    return None if None in found else set().union(*filter(None, found))
