"""Checks on the host, before a launch, that run-time scalars fit the dtypes that ops put them into."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeVar

from tilefuse.fusion import reference
from tilefuse.fusion.errors import InputError
from tilefuse.fusion.index.expr import Var
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.rewrite import Rewriter
from tilefuse.fusion.ir.tensor import Strided, TensorView
from tilefuse.fusion.ir.traverse import backward_slice, beneath, is_view

R = TypeVar("R")


def checking(
    run: Callable[[list[Any]], R], fusion: Fusion, sizes: Mapping[Var, int]
) -> Callable[[list[Any]], R]:
    """`run`, behind the checks that `fusion` needs. Its argument starts with a value for each input."""
    scalars = [(beneath(tv, is_view), limit) for tv, limit in fusion.scalar_limits]
    checks = [(_reader(tv, sizes), limit) for tv, limit in dict.fromkeys(scalars) if not tv.axes]
    if not checks:
        return run

    def checked(inputs: list[Any]) -> R:
        for read, limit in checks:
            if not limit.admits(number := read(inputs)):
                place = f"{limit.call.location}: " if limit.call.location else ""
                raise InputError(f"{place}{limit.call.name}: {limit.complaint(number)}")
        return run(inputs)

    return checked


def _reader(scalar: TensorView, sizes: Mapping[Var, int]) -> Callable[[Sequence[Any]], Any]:
    """What gives the scalar's value from those of the inputs."""
    sources = set(backward_slice([scalar]))
    places = {tv: place for place, tv in enumerate(scalar.fusion.inputs) if tv in sources}
    if scalar in places:
        place = places[scalar]
        return lambda inputs: inputs[place]
    new = Rewriter(scalar.fusion)
    for tv in places:
        new.add_input(tv)
    new.fusion.add_output(new[scalar], Strided.dense(()))

    @lru_cache(maxsize=16)  # NumPy takes longer than a launch, and most scalars repeat
    def evaluate(*values: Any) -> Any:
        return reference.evaluate(new.fusion, values, sizes)[0].item()

    return lambda inputs: evaluate(*[inputs[place] for place in places.values()])
