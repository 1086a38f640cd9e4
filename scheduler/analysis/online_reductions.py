"""Matches online softmax, `sum(exp(x - max))`, and parallel variance, `sum((x - mean) ** 2)`.

Both need a statistic of the row before their first term. But each tile can use its own maximum or mean, and a
second stage corrects its sum: that is Chan's form of Welford's algorithm for the variance.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from tilefuse.fusion.dtypes import Kind
from tilefuse.fusion.index import algebra
from tilefuse.fusion.ir.nodes import Element, MmaOp, Pointwise, Reduction, View, broadcast_index
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ir.traverse import own_element
from tilefuse.scheduler.analysis.access import Reads, source_of, volume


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
