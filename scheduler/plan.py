"""What the schedulers hand to the compile driver: scheduled fusions in order, and the memory between them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias

from tilefuse.fusion.index.expr import Expr, Var
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.tensor import TensorView

if TYPE_CHECKING:
    from tilefuse.scheduler.matmul.params import MatmulParams


@dataclass(frozen=True)
class Options:
    params: MatmulParams | None = None
    schedule: Callable[[Fusion], object] | None = None
    fuse: Literal["auto", "always", "never"] = "auto"
    allow_tf32: bool = False


@dataclass(frozen=True)
class Input:
    position: int  # in the whole fusion's inputs


@dataclass(frozen=True)
class Output:
    position: int


@dataclass(frozen=True)
class Temporary:
    position: int  # in `Plan.temporary_bytes`


Slot: TypeAlias = Input | Output | Temporary


@dataclass(frozen=True, eq=False)
class Step:
    """One kernel. Plans that need the same kernel share one `fusion`, so it is lowered once."""

    fusion: Fusion  # scheduled; its name is the kernel's
    inputs: tuple[Slot, ...]  # one for each of fusion.inputs
    outputs: tuple[Slot, ...]
    params: MatmulParams | None = None
    reason: str = ""  # why the kernel ends where it does
    workspace_bytes: tuple[Expr, ...] = ()  # of the plan's last temporaries, which only this segment uses
    fused: str = ""  # what the kernel does beyond a matmul and a pointwise epilogue, and why
    names: tuple[str, ...] = ()  # of its inputs and outputs, if `fusion` was made for other tensors

    @property
    def operands(self) -> list[tuple[TensorView, Slot, str]]:
        """The inputs and then the outputs, each with its place and the name of what lies there."""
        tensors = [*self.fusion.inputs, *self.fusion.outputs]
        names = self.names or [tv.name for tv in tensors]
        return list(zip(tensors, (*self.inputs, *self.outputs), names, strict=True))


@dataclass(frozen=True, eq=False)
class Plan:
    steps: tuple[Step, ...]  # none for outputs that are empty
    temporary_bytes: tuple[Expr, ...] = ()  # each buffer is aligned to 256 bytes


@dataclass(frozen=True, eq=False)
class MatmulSegment:
    """One matmul with the work that is fused to it, at given sizes, before its kernel is chosen."""

    fusion: Fusion  # unscheduled
    sizes: Mapping[Var, int]
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    candidates: Mapping[str, MatmulParams]  # by kernel name, the cost model's best first
    steps: Callable[[MatmulParams], tuple[Step, ...]]  # any other slot in them is a temporary of their own


Chooser: TypeAlias = Callable[[MatmulSegment], "MatmulParams"]  # takes the cost model's place
