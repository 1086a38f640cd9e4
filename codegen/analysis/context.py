"""What the lowering passes know about one scheduled fusion, and what they collect for its kernel."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from tilefuse.codegen.analysis.geometry import Geometry
from tilefuse.codegen.analysis.placement import Placement
from tilefuse.codegen.analysis.storage import OnChip, cursors
from tilefuse.codegen.kernel_ir import Body, Buffer, Scratch, Temp, TensorMap
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import Expr, Var
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import Number
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.schedule import inlining
from tilefuse.fusion.schedule.domain import Align, IterDomain, Position, Split, TakeSteps
from tilefuse.fusion.schedule.grouped import SplitRange
from tilefuse.fusion.schedule.parallel import MemoryType

if TYPE_CHECKING:
    from tilefuse.codegen.passes.rings import Ring


class Context:
    def __init__(self, fusion: Fusion) -> None:
        self.fusion = fusion
        self.placement = Placement(fusion)
        self.geometry = Geometry(fusion, self.placement)
        self.on_chip = {
            tv: OnChip(tv, self.geometry, cursor) for tv, cursor in cursors(self.placement).items()
        }
        # The first column of each tensor in tensor memory.
        self.columns = {tv: Var(tv.name) for tv in self.on_chip if tv.memory_type is MemoryType.Tensor}
        self.scalars = {tv: Temp(tv.name, tv.dtype) for tv in fusion.inputs if tv.memory is None}
        self.globals: dict[TensorView, Buffer] = {}
        for tv in (*fusion.inputs, *fusion.outputs):
            if tv.memory is not None:
                # Under dependent launch, the kernel before may still be writing what this one only reads.
                read_only = tv.definition is None and not tv.memory.aliased and not fusion.dependent_launch
                self.globals[tv] = Buffer(
                    tv.name, tv.dtype, MemoryType.Global, 0, tv.memory.alignment, read_only
                )
        self.tensor_maps: list[TensorMap] = []
        self.scratch: list[Scratch] = []
        self.rings: list[Ring] = []
        self.setup: Body = ()  # for one thread to run first, beside the rings' own
        self.early: Body = ()  # which runs beside that, and may not touch global memory
        self.state: Body = ()  # variables that the computing warps keep from one tile to the next
        self.derived: dict[Var, Expr] = {}
        self.names: dict[Expr, str] = {}  # for the index expressions that deserve a variable
        self._positions: dict[TensorView, Position] = {}
        steps = (
            step for tv in self.placement.tensors for step in tv.transforms if isinstance(step, TakeSteps)
        )
        self.ranges = [
            (tv, step)
            for tv in self.placement.tensors
            for step in tv.transforms
            if isinstance(step, SplitRange)
        ]
        self.masks = {mask for step in steps for mask in step.settled}
        self.settled: Mapping[TensorView, Number] = {}  # masks, while the code for whole steps is selected
        self.shifts: dict[TensorView, tuple[Expr, Expr]] = {}  # of scattered outputs, and whether they store
        self.restarts: dict[TensorView, Buffer] = {}  # the flags of the scans that have them
        self.may_be_empty: set[TensorView] = set()  # reductions whose loops were shortened
        self.trip_counts: dict[IterDomain, Expr] = {}
        self.implied: dict[tuple[TensorView, IterDomain], Expr] = {}  # what a shortened loop makes true

    def position(self, tv: TensorView, tile: Position | None = None, thread: Expr | None = None) -> Position:
        """This thread's position on the tensor's axes, with `tile` on those that an instruction covers."""
        if tile is not None or thread is not None:
            return inlining.position(tv, self.geometry.loop_position(tv, thread) | (tile or {}))
        if tv not in self._positions:
            self._positions[tv] = inlining.position(tv, self.geometry.loop_position(tv))
        return self._positions[tv]

    def is_valid(self, tv: TensorView, at: Position, among: set[IterDomain] | None = None) -> Expr:
        """The predicate that a position is a real element, and not a tile's overhang, on all axes or some."""
        aligned = {step.aligned for step in tv.transforms if isinstance(step, Align)}  # which mask their ends
        steps = (step for step in tv.transforms if not (isinstance(step, Split) and step.whole in aligned))
        conditions = [step.valid(at) for step in steps if among is None or step.inputs[0] in among]
        if tv.window is not None and among is None:
            conditions += [algebra.within(at[axis], axis.extent) for axis in tv.axes if not axis.is_broadcast]
            ranges = (step for step in tv.window.history if isinstance(step, SplitRange))
            conditions += [step.valid(at) for step in ranges if step.whole in at]
        implied = [self.implied.get((tv.owner(axis), axis)) for axis in tv.loop]
        known = {
            part for condition in implied if condition is not None for part in algebra.conjuncts(condition)
        }
        return algebra.all_of(
            part for part in algebra.conjuncts(algebra.all_of(conditions)) if part not in known
        )
