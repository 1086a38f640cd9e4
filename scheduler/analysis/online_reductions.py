"""Sums that wait for another reduction of the same rows, and yet can be formed in parts.

`sum(exp(x - s))` and `sum((x - s) ** 2)` need `s`, a maximum or a mean, before their first term. But each
part of a row can measure `x` from a pivot of its own, and be corrected once `s` is known.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from tilefuse.fusion.dtypes import Kind
from tilefuse.fusion.index import algebra
from tilefuse.fusion.ir.nodes import MmaOp, Pointwise, Reduction, View, broadcast_index, rebuild
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.scheduler.analysis.access import Element, Reads, own_element, source_of, volume


@dataclass(frozen=True)
class Pivot:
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


def pivot_of(total: TensorView) -> Pivot | None:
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
            return Pivot("square" if is_square else "exp", value, shift, tuple(reversed(chain)))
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
    """The tensors of a pivoted sum that nothing else reads: all of them, or none."""
    pivot = pivot_of(total)
    return pivot.chain if pivot and all(len(tv.consumers) == 1 for tv in pivot.chain) else ()


def make_private(total: TensorView) -> None:
    """Give a pivoted sum its own copy of the tensors from `x - s` on, if others read them too."""
    pivot, fusion = pivot_of(total), total.fusion
    if pivot is None or private_chain(total):
        return
    known = {operand: operand for operand in pivot.chain[0].operands}
    assert total.definition is not None
    fusion.define(total, rebuild(total.definition, fusion.import_tensors(total.operands, known)))


def feeds_back(reduction: TensorView) -> bool:
    """Whether its result is spread over the rows again, as a norm's is. Pivoted sums do not count."""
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
    """The pivoted sum whose private chain starts at this tensor."""
    tv = difference
    while isinstance(tv.definition, Pointwise) and len(tv.consumers) == 1:
        (tv,) = tv.consumers
    chain = private_chain(tv)
    return tv if chain and chain[0] is difference else None
