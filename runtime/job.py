"""What the runtime is asked to run: kernels in order, over numbered slots.

A slot holds a tensor's address or a scalar. The inputs come first, then the outputs, then the temporaries.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

from tilefuse.codegen.kernel_ir import Buffer, Kernel, Temp
from tilefuse.codegen.printer.cuda import print_cuda
from tilefuse.fusion.index.expr import Var
from tilefuse.runtime.views import View

# Takes the slots of the inputs, and those of the outputs if the caller has them. Returns the outputs it made.
Runner: TypeAlias = Callable[[list[Any]], list[Any]]


@dataclass(frozen=True, eq=False)
class Code:
    """A kernel, and the architecture that its cubin is built for."""

    kernel: Kernel
    build_arch: str

    @cached_property
    def source(self) -> str:
        return print_cuda(self.kernel)


@dataclass(frozen=True)
class Stage:
    code: Code
    slots: tuple[tuple[Buffer | Temp, int], ...]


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
