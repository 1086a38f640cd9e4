"""Describes a plan for people."""

from __future__ import annotations

from collections.abc import Iterable

from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.scheduler.plan import Plan, Slot, Temporary


def explain(plan: Plan) -> str:
    """The kernels in the order in which they run, and why each cut was made."""
    if not plan.steps:
        return "No kernels: every output is empty."
    lines = [f"{len(plan.steps)} kernel{'s' * (len(plan.steps) > 1)}"]
    firsts: dict[Fusion, int] = {}
    for number, step in enumerate(plan.steps, start=1):
        first = firsts.setdefault(step.fusion, number)
        lines.append(
            f"{number}. {step.fusion.name}" + f", with the code of kernel {first}" * (first < number)
        )
        count = len(step.inputs)
        lines.append(f"   reads  {_listed(each for each in step.operands[:count] if each[0].consumers)}")
        lines.append(f"   writes {_listed(step.operands[count:])}")
        if step.params is not None:
            lines.append(f"   {step.params}")
        lines += [f"   fused: {feature}" for feature in step.fused.splitlines()]
        lines += [f"   cut: {reason}" for reason in step.reason.splitlines()]
    return "\n".join(lines)


def _listed(operands: Iterable[tuple[TensorView, Slot, str]]) -> str:
    described = []
    for tv, slot, name in operands:
        place = f" in temporary {slot.position}" if isinstance(slot, Temporary) else ""
        described.append(tv.typed(name) + place)
    return ", ".join(described) or "nothing"
