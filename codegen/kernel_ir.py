"""The kernel IR: a typed tree that the CUDA printer writes down and the simulator runs.

Integers that address memory or steer control are index expressions, `Kernel.index_bits` wide. Data are
`Value`s. Variables and buffers are told apart by identity; their names are hints.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, TypeAlias

from tilefuse.fusion.dtypes import DataType
from tilefuse.fusion.index.expr import ONE, ZERO, Expr, Var
from tilefuse.fusion.ir.nodes import Number
from tilefuse.fusion.schedule.parallel import MemoryType

if TYPE_CHECKING:
    from tilefuse.codegen.ptx import Instruction
    from tilefuse.fusion.ir.tensor import TensorView


@dataclass(frozen=True, eq=False)
class Buffer:
    """An array in global memory, in shared memory or in each thread's registers.

    A global buffer is a pointer to the element at index 0 of a tensor, so offsets can be negative.
    Mbarriers are shared buffers of `DataType.Int`.
    """

    name: str
    dtype: DataType
    memory: MemoryType
    size: int = 0  # in elements; unused for global memory
    alignment: int = 16  # in bytes
    read_only: bool = False  # nothing writes this global memory while the kernel runs


@dataclass(frozen=True)
class Im2col:
    """The window of an im2col tensor map, innermost spatial axis first."""

    lower: tuple[Expr, ...]
    upper: tuple[Expr, ...]
    steps: tuple[Expr, ...]


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor that the host encodes at launch. Axes are listed innermost first."""

    name: str
    buffer: Buffer
    offset: Expr  # of the map's base in the buffer, in elements
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]  # in elements; the first is 1
    box: tuple[int, ...]  # for im2col: (channels, pixels)
    swizzle_bytes: int = 0
    im2col: Im2col | None = None
    rounds_to_tf32: bool = False  # to nearest, where wgmma alone would truncate
    takes_last_rows: bool = False  # its box has only the rows that the tensor's last box of this height has

    def encoded_box(self, shape: Sequence[int]) -> tuple[int, ...]:
        if not self.takes_last_rows:
            return self.box
        return self.box[0], (shape[1] - 1) % self.box[1] + 1, *self.box[2:]


# Values


@dataclass(frozen=True, eq=False)
class Temp:
    """A named scalar: a parameter, or the target of a `Let` or a `Call`."""

    name: str
    dtype: DataType


@dataclass(frozen=True)
class Literal:
    value: Number
    dtype: DataType


@dataclass(frozen=True)
class FromIndex:
    index: Expr
    dtype: DataType


@dataclass(frozen=True)
class Load:
    buffer: Buffer
    index: Expr

    @property
    def dtype(self) -> DataType:
        return self.buffer.dtype


@dataclass(frozen=True)
class Apply:
    """A function of `fusion.ir.scalars`. Only casts and those of nibbles take or give narrow floats."""

    function: str
    args: tuple[Value, ...]
    dtype: DataType


@dataclass(frozen=True)
class Predicated:
    """`condition ? value : otherwise`. Only the chosen side is evaluated."""

    condition: Expr
    value: Value
    otherwise: Value

    @property
    def dtype(self) -> DataType:
        return self.value.dtype


Value: TypeAlias = Temp | Literal | FromIndex | Load | Apply | Predicated


@dataclass(frozen=True)
class Ref:
    """The address of an element, or a run of registers that starts there."""

    buffer: Buffer
    index: Expr = ZERO


@dataclass(frozen=True)
class Descriptor:
    """A matrix descriptor: `(fields | (address(start) & 0x3FFFF) >> 4) + (advance_bytes >> 4)`."""

    start: Ref
    fields: int
    advance_bytes: Expr = ZERO
    meaning: str = "a matrix descriptor without its address"  # of the fields, for people


class Special(Enum):
    Thread = "threadIdx.x"
    Block = "blockIdx.x"
    WrappedBlock = "(i64)blockIdx.y * gridDim.x + blockIdx.x"
    Warp = "warp_index()"  # threadIdx.x / 32, in a form that the compiler knows to be the same for a warp


Argument: TypeAlias = Expr | Value | Ref | Descriptor | TensorMap


# Statements. A name is in scope from its statement to the end of the enclosing body.


@dataclass(frozen=True)
class Attributed:
    """A statement that remembers the tensors it was written for. Only people read them."""

    origin: tuple[TensorView, ...] = field(default=(), kw_only=True, compare=False, repr=False)


@dataclass(frozen=True)
class Let(Attributed):
    """Binds a name. A `Var` takes an index, an integer or a special register; a `Temp` takes a value."""

    target: Var | Temp
    value: Expr | Value | Special
    mutable: bool = False


@dataclass(frozen=True)
class Assign(Attributed):
    target: Var | Temp
    value: Expr | Value


@dataclass(frozen=True)
class Allocate:
    """Declares registers, which start unwritten."""

    buffer: Buffer


@dataclass(frozen=True)
class Store(Attributed):
    buffer: Buffer
    index: Expr
    value: Value


@dataclass(frozen=True)
class Call(Attributed):
    """Runs an instruction. One that returns something declares `result`."""

    instruction: Instruction
    args: tuple[Argument, ...] = ()
    result: Var | Temp | None = None


@dataclass(frozen=True)
class For:
    """A counted loop. Its bounds may differ between threads."""

    var: Var
    stop: Expr
    body: Body
    unroll: bool = False
    start: Expr = ZERO
    step: Expr = ONE


@dataclass(frozen=True)
class If:
    condition: Expr
    body: Body
    otherwise: Body = ()


@dataclass(frozen=True)
class Comment:
    text: str


class Pending:
    """The base of statements that exist only between lowering passes. No finished kernel holds one."""


Stmt: TypeAlias = Let | Assign | Allocate | Store | Call | For | If | Comment | Pending
Body: TypeAlias = tuple[Stmt, ...]

Parameter: TypeAlias = Buffer | TensorMap | Var | Temp


@dataclass(frozen=True)
class Scratch:
    """Global memory that belongs to one launch. No two launches that may overlap can share it."""

    buffer: Buffer
    size: Expr  # in elements
    zeroed: bool = False  # it must hold zeros at launch, and the kernel leaves it so


@dataclass(frozen=True, eq=False)
class Kernel:
    """A kernel and how to launch it.

    Expressions that the host evaluates (`blocks`, `derived`, tensor maps and scratch sizes) are written in
    the program's sizes and `gpu.RESIDENT_CLUSTERS`. A `Var` parameter is one of those, or a key of `derived`.
    """

    name: str
    arch: str
    parameters: tuple[Parameter, ...]
    body: Body
    blocks: Expr  # in one row, unless `wraps_grid`
    threads: int
    cluster: int = 1
    shared: dict[Buffer, int] = field(default_factory=dict)  # byte offsets from a base aligned to 1024
    smem_bytes: int = 0
    derived: dict[Var, Expr] = field(default_factory=dict)
    scratch: tuple[Scratch, ...] = ()
    index_bits: int = 32
    min_blocks_per_sm: int = 1
    dependent_launch: bool = False  # it waits for the kernel before it by itself, and so may start early
    wraps_grid: bool = False  # it may be launched as several rows of blocks, with some to spare
    # A launch has up to so many instances, each with arguments and blocks of its own, which count from 0.
    instances: int = 1
