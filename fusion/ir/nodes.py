"""The primitive operations. Each defines one TensorView; `ops` writes everything else in terms of them.

Operands of `Pointwise`, `MmaOp` and `Reduction` have rank 0 or one axis per logical axis of the result, and
an axis of size 1 broadcasts. Any other change of shape is a `View`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import TYPE_CHECKING, Literal, TypeAlias

from tilefuse.fusion.errors import FailedAssertion, Location
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import TRUE, ZERO, Expr, Var

if TYPE_CHECKING:
    from tilefuse.fusion.ir.tensor import TensorView

Number: TypeAlias = bool | int | float | complex

# A View's index alone decides its values. These kinds also tell a scheduler, or a derivative, what it is for.
ViewRole: TypeAlias = Literal[
    "beside",  # a prologue's input that each thread loads for itself
    "broadcast",
    "expand",
    "fold",  # an image with neighbouring pixels as more channels
    "interleaved",  # an array in an interleaved layout, as the tensor that it holds
    "offsets",  # the ends of a grouped product's groups
    "reshape",
    "rfactor",  # the operand of a partial reduction
    "scales",  # block scales, with one for each term of a product
    "slice",
    "squeeze",
    "staged",  # a prologue's input that goes through the pipeline
    "taps",  # filters as a matrix
    "tiles",  # an epilogue's value, with an axis over the tiles that each reduce their own part
    "unfold",  # an image as a convolution's matrix
    "window",  # an image with an axis over each position's neighbours
]
# The others only name it for a reader.
ViewKind: TypeAlias = (
    ViewRole
    | Literal["adjoint", "blocks", "bytes", "cat", "detach", "diagonal", "flip", "high", "low", "nibbles"]
    | Literal["packed", "pad", "patch", "permute", "regroup", "unsqueeze"]
)

# A View of the kind "taps" arranges filters as a matrix in which each run of this many columns is strided.
TAP_COLUMNS = 64


@dataclass(frozen=True)
class IndexMap:
    """A function from a position in the result to integer expressions."""

    axes: tuple[Var, ...]
    results: tuple[Expr, ...]

    @staticmethod
    def build(shape: Sequence[Expr], function: Callable[..., Sequence[Expr | int]]) -> IndexMap:
        """`function` takes one index per axis of `shape`."""
        axes = tuple(Var(f"i{d}", extent) for d, extent in enumerate(shape))
        index = (ZERO if extent == 1 else axis for axis, extent in zip(axes, shape, strict=True))
        return IndexMap(axes, tuple(map(algebra.expr, function(*index))))

    def __call__(self, index: Sequence[Expr]) -> tuple[Expr, ...]:
        values = dict(zip(self.axes, index, strict=True))
        return tuple(algebra.substitute(result, values) for result in self.results)

    def with_sizes(self, resize: Callable[[Expr], Expr]) -> IndexMap:
        shape = [resize(axis.limit) for axis in self.axes if axis.limit is not None]
        resized = IndexMap(self.axes, tuple(map(resize, self.results)))
        return IndexMap.build(shape, lambda *index: resized(index))


@dataclass(frozen=True, eq=False)
class Constant:
    """A number, at every position."""

    value: Number
    operands: tuple[()] = ()


@dataclass(frozen=True, eq=False)
class Iota:
    """An integer computed from the position and from sizes, converted to the result's type."""

    value: IndexMap  # one result
    operands: tuple[()] = ()


class Assertion(str):
    """The function `(value, condition) -> value`, which fails where the condition is false.

    Its text is its name, so two are the same function if they have the same message and line.
    """

    message: str
    location: Location | None

    def __new__(cls, message: str, location: Location | None) -> Assertion:
        made = super().__new__(cls, f"assert[{location}: {message}]")
        made.message, made.location = message, location
        return made

    def failure(self) -> FailedAssertion:
        return FailedAssertion(f"{self.message}.", self.location)


@dataclass(frozen=True, eq=False)
class Pointwise:
    """A function of `functions.FUNCTIONS`, or an `Assertion`, element by element."""

    function: str
    operands: tuple[TensorView, ...]


@dataclass(frozen=True, eq=False)
class View:
    """result[i] = source[index(i)] where valid(i) holds, and `fill` elsewhere.

    Wherever it is valid, the index must lie inside the source.
    """

    kind: ViewKind
    operands: tuple[TensorView]
    index: IndexMap
    valid: IndexMap | None = None  # one result
    fill: Number = 0

    def valid_at(self, index: Sequence[Expr]) -> Expr:
        return TRUE if self.valid is None else self.valid(index)[0]


@dataclass(frozen=True, eq=False, kw_only=True)
class Unfold(View):
    """The matrix [group, phase, pixel, column] of an image [n, channel, *spatial], as im2col needs it.

    Pixels count over n and a grid of positions. On spatial axis d, position p reads the image at
    `p * steps[d] + lower[d] + offset`. Each `run` of columns has the same offsets and consecutive channels.
    """

    plan: IndexMap  # the channel, whether the tap exists, its offsets, and the sides of the grid
    steps: tuple[int, ...]
    lower: tuple[int, ...]
    reach: tuple[int, ...]  # the largest offsets
    run: int


@dataclass(frozen=True, eq=False)
class Gather:
    """result[i] = source[i, with indices[i] in place of axis `dim`]; zero where that is out of range.

    The operands are the source and the indices. Both have the result's rank, and both broadcast.
    """

    operands: tuple[TensorView, TensorView]
    dim: int


@dataclass(frozen=True, eq=False)
class Reduction:
    """Folds the result's reduction axes with a function of `functions.REDUCTIONS`."""

    function: str
    operands: tuple[TensorView]


@dataclass(frozen=True, eq=False)
class MmaOp:
    """The sum of a * b over the result's reduction axes, formed in the result's type.

    Each operand is first rounded to its own dtype.
    """

    operands: tuple[TensorView, TensorView]


class Copy(Enum):
    """How a cached tensor's elements move."""

    Plain = "copy"  # ordinary loads and stores
    Async = "cp.async"  # global to shared
    Tma = "tma"  # global to shared, or shared to global
    LdMatrix = "ldmatrix"  # shared to registers
    StMatrix = "stmatrix"  # registers to shared


@dataclass(frozen=True, eq=False)
class CopyOp:
    how: Copy
    operands: tuple[TensorView]


Op: TypeAlias = Constant | Iota | Pointwise | View | Gather | Reduction | MmaOp | CopyOp


def broadcast_index(operand: TensorView, index: Sequence[Expr]) -> tuple[Expr, ...]:
    if not operand.axes:
        return ()
    return tuple(ZERO if axis.is_broadcast else i for axis, i in zip(operand.axes, index, strict=True))


def operand_index(op: Op, slot: int, index: Sequence[Expr]) -> tuple[Expr, ...] | None:
    """Where operand `slot` is read for a position in the result's logical domain; None if data decides."""
    if isinstance(op, View):
        return op.index(index)
    if isinstance(op, Gather) and slot == 0:
        return None
    operands: tuple[TensorView, ...] = op.operands
    return broadcast_index(operands[slot], index)


def rebuild(op: Op, operands: Sequence[TensorView], resize: Callable[[Expr], Expr] | None = None) -> Op:
    """The same operation on other operands, and with other size expressions."""
    if resize is not None and isinstance(op, Iota):
        return Iota(op.value.with_sizes(resize))
    if resize is not None and isinstance(op, Unfold):
        op = replace(op, plan=op.plan.with_sizes(resize))
    if resize is not None and isinstance(op, View):
        op = replace(op, index=op.index.with_sizes(resize), valid=op.valid and op.valid.with_sizes(resize))
    return replace(op, operands=tuple(operands))  # type: ignore[arg-type]


def ancestors(
    roots: Iterable[TensorView], operands: Callable[[TensorView], Iterable[TensorView]]
) -> set[TensorView]:
    """The roots too."""
    found, stack = set(), list(roots)
    while stack:
        if (tv := stack.pop()) not in found:
            found.add(tv)
            stack += operands(tv)
    return found


def beneath_views(tv: TensorView) -> TensorView:
    while isinstance(tv.definition, View):
        tv = tv.operands[0]
    return tv


def has_role(tv: TensorView, role: ViewRole) -> bool:
    return isinstance(tv.definition, View) and tv.definition.kind == role


def is_assertion(tv: TensorView) -> bool:
    return isinstance(tv.definition, Pointwise) and isinstance(tv.definition.function, Assertion)
