"""What the runtime is asked to run: kernels in order, over numbered slots.

A slot holds a tensor's address or a scalar. The inputs come first, then the outputs, then the temporaries.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from tilefuse.codegen.kernel_ir import Buffer, Kernel, Temp
from tilefuse.fusion.index.expr import Var
from tilefuse.runtime.views import View

# Takes the slots of the inputs, and those of the outputs if the caller has them. Returns the outputs it made.
Runner: TypeAlias = Callable[[list[Any]], list[Any]]


@dataclass(frozen=True, eq=False)
class Code:
    """A lowered kernel. One that was loaded from disk for a card has no body, only its source."""

    kernel: Kernel
    build_arch: str  # of its cubin
    source: str
    operands: tuple[Buffer | Temp, ...] = ()  # its fusion's inputs and outputs, whether or not it takes them
    variables: tuple[Var, ...] = ()  # its fusion's sizes and strides
    key: str = ""  # of its entry on disk


@dataclass(frozen=True)
class Stage:
    code: Code
    slots: tuple[tuple[Buffer | Temp, int], ...]
    sizes: tuple[tuple[Var, Var], ...] = ()  # each variable of the kernel, with the job's that it stands for

    @staticmethod
    def of(code: Code, slots: Sequence[int], sizes: Sequence[Var]) -> Stage:
        pairs = zip(code.operands, slots, strict=True)
        return Stage(code, tuple(pairs), tuple(zip(code.variables, sizes, strict=True)))

    def own_sizes(self, sizes: Mapping[Var, int]) -> dict[Var, int]:
        return {own: sizes[var] for own, var in self.sizes}


@dataclass(frozen=True)
class Job:
    stages: tuple[Stage, ...]
    sizes: Mapping[Var, int]
    inputs: tuple[View | None, ...]  # None for a scalar
    outputs: tuple[View, ...]
    temporary_bytes: tuple[int, ...]
    allocates_outputs: bool
    overwrites: Mapping[int, int]  # from the slot of an input to that of the output which is the same memory
    is_transient: bool = False  # its kernels are unloaded after their last use, which slows each call

    @property
    def output_slots(self) -> range:
        return range(len(self.inputs), len(self.inputs) + len(self.outputs))
