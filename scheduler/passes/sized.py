"""The result of a pass that depends on the sizes."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

from tilefuse.fusion.ir.graph import Fusion
from tilefuse.scheduler.sizes import SizeClass

Decision = TypeVar("Decision", bound=Hashable)


@dataclass(frozen=True)
class Sized(Generic[Decision]):
    decide: Callable[[SizeClass], Decision]  # runs for each set of sizes, so it must be quick
    apply: Callable[[Decision], Fusion]  # runs once for each decision
