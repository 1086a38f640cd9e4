"""The scheduling primitives: everything that a scheduler, or a user, can say about how a tensor is computed.

None of them changes a result. A tensor that is left alone is computed where it is used, element by element.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, cast

from tilefuse.fusion.errors import ScheduleError
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import ZERO, Expr, Index
from tilefuse.fusion.ir.builder import Builder, logical_shape, reduced_places
from tilefuse.fusion.ir.nodes import Copy, CopyOp, MmaOp, Pointwise, is_collective, rebuild
from tilefuse.fusion.ir.traverse import backward_slice
from tilefuse.fusion.schedule import inlining
from tilefuse.fusion.schedule.domain import (
    Alias,
    Align,
    IterDomain,
    Merge,
    Split,
    Transform,
    Zigzag,
    parameters,
)
from tilefuse.fusion.schedule.parallel import (
    Loop,
    MemoryType,
    Parallel,
    Pipeline,
    Ranks,
    Threads,
    Tile,
    Turns,
    as_number,
)
from tilefuse.fusion.schedule.rfactor import rfactor
from tilefuse.fusion.schedule.tile_scheduler import (
    MOST_PARTS,
    ClusterSplitK,
    Sharing,
    SplitK,
    Stream,
    StreamK,
    TakeShare,
    even_parts,
)
from tilefuse.fusion.schedule.transcript import primitive
from tilefuse.fusion.target.layouts import Layout

if TYPE_CHECKING:
    from tilefuse.fusion.ir.tensor import TensorView

SWIZZLE_WIDTHS_BYTES = (32, 64, 128)


def is_count(value: object) -> bool:
    return isinstance(value, Integral) and int(value) >= 1


def _require(value: object, kind: type[Copy | MemoryType]) -> None:
    if not isinstance(value, kind):
        choices = ", ".join(map(str, kind))
        raise ScheduleError(f"{value!r} is not a {kind.__name__}. Use one of {choices}.")


class Primitives:
    """The part of TensorView that holds and changes its schedule."""

    def _reset_schedule(self) -> None:
        self.memory_type = MemoryType.Local
        self.transforms: list[Transform] = []
        self.own_loops: list[IterDomain] = list(self._tv.logical)
        self.parallel: dict[IterDomain, Parallel] = {}  # of the own loops
        self.host: TensorView | None = None  # whose first `depth` loops come before the own ones
        self.depth = 0
        self.window: inlining.Window | None = None
        self.swizzle_bytes = 0
        self.deferred_at: IterDomain | None = None
        self.prefetched_steps = 0
        self.skips_overhang = False
        self.pipeline: Pipeline | None = None
        self._allocation: tuple[IterDomain, ...] | None = None
        self._pinned = 0  # how many leading loops other tensors share

    @property
    def _tv(self) -> TensorView:
        return cast("TensorView", self)

    # What a schedule can read

    @property
    def loop(self) -> tuple[IterDomain, ...]:
        """The loop domain, outermost first, including the loops shared through `inline_at`."""
        return (*(self.host.loop[: self.depth] if self.host is not None else ()), *self.own_loops)

    @property
    def allocation(self) -> tuple[IterDomain, ...]:
        """The allocation domain, outermost first."""
        tv = self._tv
        if tv.memory is not None:
            return tuple(tv.axes[d] for d in tv.memory.order)
        if self._allocation is not None:
            return self._allocation
        return tv.axes if self.window is None else self.window.box

    @property
    def reducing(self) -> set[IterDomain]:
        """The reduction axes, and every axis derived from them."""
        axes = set(self._tv.reduction_axes)
        for step in self.transforms:
            if step.inputs[0] in axes:
                axes.update(step.outputs)
        return axes

    @property
    def reduced_loops(self) -> list[IterDomain]:
        reducing = self.reducing
        return [axis for axis in self.loop if axis in reducing]

    def owner(self, axis: IterDomain) -> TensorView:
        """The tensor whose own loop this is."""
        return self._tv if self.host is None or axis in self.own_loops else self.host.owner(axis)

    def parallel_type(self, axis: IterDomain) -> Parallel:
        return self.owner(axis).parallel.get(axis, Loop.Serial)

    # Loops

    def _find(self, axis: IterDomain, verb: str, *, moving: bool = True) -> int:
        """The position of an own loop."""
        name = self._tv.name
        if self._tv.definition is None:
            raise ScheduleError(
                f"Cannot {verb} an axis of {name}: an input has no loops. Schedule its cache_after()."
            )
        if not isinstance(axis, IterDomain):
            raise ScheduleError(f"Cannot {verb} {axis!r}: pass an axis of {name}.loop itself, not a number.")
        if axis not in self.loop:
            raise ScheduleError(f"Cannot {verb} {axis}: the loops of {name} are {list(self.loop)}.")
        if axis not in self.own_loops:
            raise ScheduleError(
                f"Cannot {verb} {axis} of {name}: that loop belongs to {self.owner(axis).name}."
            )
        if moving and self.loop.index(axis) < self._pinned:
            raise ScheduleError(
                f"Cannot {verb} {axis} of {name}: a tensor is inlined there. Inline it afterwards."
            )
        return self.own_loops.index(axis)

    def _apply(self, step: Transform, verb: str = "transform") -> None:
        """Replace the step's inputs by its outputs, where the first input was."""
        first = min(self._find(axis, verb) for axis in step.inputs)
        if len({axis in self.reducing for axis in step.inputs}) > 1:
            raise ScheduleError(
                f"Cannot {verb} {list(step.inputs)}: only one is a reduction axis. Keep them apart."
            )
        if isinstance(step, Align) and (isinstance(self._tv.definition, MmaOp) or is_collective(self._tv)):
            raise ScheduleError(
                f"Cannot align {self._tv.name}: products, scans and sorts start at a row's first element. "
                "Use split alone."
            )
        self.own_loops = [axis for axis in self.own_loops if axis not in step.inputs]
        self.own_loops[first:first] = step.outputs
        self.parallel = {axis: kind for axis, kind in self.parallel.items() if axis not in step.inputs}
        self.transforms.append(step)

    @primitive
    def split(
        self, axis: IterDomain, factor: Index, *, inner: bool = True, name: str | None = None
    ) -> tuple[IterDomain, IterDomain]:
        """Return (outer, inner). `factor` is the inner extent, or the outer one with `inner=False`.

        The inner axis keeps the name, and `name` names the outer one.
        """
        self._find(axis, "split")
        if not isinstance(factor, Integral | Expr) or (size := algebra.expr(factor)).lo < 1:
            raise ScheduleError(
                f"Cannot split {axis} by {factor!r}: the factor must be an integer, 1 or more."
            )
        rest = algebra.ceildiv(axis.extent, size)
        reduces = axis in self.reducing
        outer = IterDomain(rest if inner else size, name or f"{axis.name}_o", is_reduction=reduces)
        inside = IterDomain(size if inner else rest, axis.name, is_reduction=reduces)
        self._apply(Split(axis, outer, inside), "split")
        return outer, inside

    @primitive
    def merge(
        self, outer: IterDomain, inner: IterDomain, *, group: int = 1, name: str | None = None
    ) -> IterDomain:
        """Return one axis over both.

        With `group`, that many outer positions are visited for each inner one.
        """
        if self._find(outer, "merge") == self._find(inner, "merge") or not is_count(group):
            raise ScheduleError(
                f"Cannot merge {outer} and {inner}: it takes two axes and a group of 1 or more."
            )
        whole = IterDomain(
            outer.extent * inner.extent, name or inner.name, is_reduction=inner in self.reducing
        )
        self._apply(Merge(outer, inner, whole, group), "merge")
        return whole

    @primitive
    def zigzag(self, axis: IterDomain) -> IterDomain:
        """Return an axis that takes this one's positions from both ends in turn, starting with the last.

        Where the work grows along the axis, as under a causal mask, any two neighbours then cost the same.
        """
        self._find(axis, "zigzag")
        order = IterDomain(axis.extent, axis.name, is_reduction=axis in self.reducing)
        self._apply(Zigzag(axis, order), "zigzag")
        return order

    @primitive
    def align(self, axis: IterDomain, rows: IterDomain, width: int) -> IterDomain:
        """Return a longer axis that starts at a multiple of `width` in the row-major walk of [rows, axis].

        Dense rows of any length can then move in aligned vectors, with ragged ones at both ends.
        """
        self._find(axis, "align")
        outer = [loop for loop in self.loop[: self.loop.index(axis)] if loop not in self.reducing]
        if rows not in outer:
            raise ScheduleError(f"Cannot align {axis} in each of {rows!r}. Pass one of the loops {outer}.")
        if not is_count(width):
            raise ScheduleError(f"Cannot align {axis} to {width!r}: the width must be an integer, 1 or more.")
        aligned = IterDomain(axis.extent + width - 1, axis.name, is_reduction=axis in self.reducing)
        self._apply(Align(axis, aligned, rows, width), "align")
        return aligned

    @primitive
    def reorder(self, axes: Sequence[IterDomain]) -> None:
        """Put these loops in this order, in the places that they hold now."""
        fixed = self.loop[: max(self.depth, self._pinned)]
        listed = [axis for axis in fixed if axis in axes]
        if list(axes[: len(listed)]) == listed:
            axes = axes[len(listed) :]
        places = sorted({self._find(axis, "reorder") for axis in axes})
        if len(places) != len(axes):
            raise ScheduleError(f"Cannot reorder {list(axes)}: an axis is listed twice.")
        for place, axis in zip(places, axes, strict=True):
            self.own_loops[place] = axis

    @primitive
    def parallelize(self, types: Mapping[IterDomain, Parallel]) -> None:
        """Say how each of these loops runs. See `ParallelType`."""
        if not isinstance(types, Mapping):
            raise ScheduleError("parallelize takes a dict, such as {axis: ParallelType.Thread}.")
        for axis, kind in types.items():
            self._find(axis, "parallelize", moving=False)
            if not isinstance(kind, Parallel):
                raise ScheduleError(f"{kind!r} is not a ParallelType, such as ParallelType.Thread.")
            if isinstance(kind, Threads | Ranks | Turns) and not all(map(is_count, vars(kind).values())):
                raise ScheduleError(f"Cannot run {axis} as {kind!r}: it takes an integer, 1 or more.")
        self.parallel.update(types)

    @primitive
    def distribute(self, axes: Sequence[IterDomain], layout: Layout) -> list[IterDomain]:
        """Split a tile between threads and registers as `layout` says, and return the register axes.

        The tile's loops become the innermost ones, and the register axes are unrolled.
        """
        if [axis.extent for axis in axes] != list(layout.shape):
            raise ScheduleError(f"Cannot distribute {list(axes)}: the layout covers {list(layout.shape)}.")
        parts = []
        for axis, all_digits in zip(axes, layout.axes, strict=True):
            *upper, lowest = [digit for digit in all_digits if digit.extent > 1] or all_digits[-1:]
            for digit in upper:
                part, axis = self.split(axis, digit.extent, inner=False, name=f"{axis.name}{digit.stride}")
                parts.append((digit, part))
            parts.append((lowest, axis))
        parts.sort(key=lambda part: (not part[0].is_thread, -part[0].stride))
        ordered = [axis for _, axis in parts]
        self.reorder([*(axis for axis in self.own_loops if axis not in ordered), *ordered])
        self.parallelize({axis: Threads(d.stride) if d.is_thread else Loop.Unroll for d, axis in parts})
        return [axis for digit, axis in parts if not digit.is_thread]

    @primitive
    def share(self, tile: IterDomain, steps: Index, parts: int) -> SplitK:
        """Split-K: visit each tile `parts` times, on the axis `.visit`. See `take_share`."""
        if not is_count(parts):
            raise ScheduleError(f"Cannot share {tile} in {parts} parts. Use 1 or more.")
        steps = algebra.expr(steps)
        visit = IterDomain(tile.extent * even_parts(steps, parts)[1], "visit")
        self._apply(sharing := SplitK(tile, visit, steps, parts), "share")
        return sharing

    @primitive
    def share_in_cluster(self, tile: IterDomain, steps: Index, parts: int) -> ClusterSplitK:
        """Split-K through shared memory: run `.part` as the slowest ClusterRank loop. See `take_share`."""
        if not is_count(parts) or parts < 2:
            raise ScheduleError(f"Cannot share {tile} between {parts} blocks. Use 2 or more.")
        visit, part = IterDomain(tile.extent, "visit"), IterDomain(parts, "part")
        self._apply(sharing := ClusterSplitK(tile, visit, part, algebra.expr(steps)), "share")
        return sharing

    @primitive
    def stream(
        self, tile: IterDomain, steps: Index, workers: Index, *, most_parts: int = MOST_PARTS
    ) -> StreamK:
        """Stream-K: deal the tiles out to the axes `.worker` and `.visit`. See `take_share`.

        The tiles that do not fill a wave are cut into stretches of equal length, but none in more than about
        `most_parts`: one worker has to add them all up.
        """
        stream = Stream(tile.extent, algebra.expr(steps), algebra.expr(workers), most_parts)
        worker = IterDomain(workers, "worker")
        visit = IterDomain(stream.visits(worker.index), "visit")
        self._apply(sharing := StreamK(tile, worker, visit, stream), "stream")
        return sharing

    @primitive
    def take_share(self, axis: IterDomain, sharing: Sharing) -> IterDomain:
        """Reduce only this visit's part of `axis`. The parts are then added up, in a fixed order.

        Outside a cluster no visit waits for another, so they may run in any order and anywhere on the card.
        """
        self._find(axis, "share")
        if axis not in self.reducing or axis.extent != sharing.steps or self.sharing is not None:
            raise ScheduleError(
                f"take_share needs the one reduction axis of {sharing.steps} steps, not {axis}."
            )
        if self.window is None or sharing not in self.window.history:
            raise ScheduleError(
                f"Inline {self._tv.name} at the tensor whose tiles are shared, before take_share."
            )
        steps = sharing.work_item(inlining.at_loops(sharing.outputs)).steps
        part = IterDomain(steps, axis.name, is_reduction=True)
        self._apply(TakeShare(axis, part, sharing), "share")
        return part

    @property
    def sharing(self) -> Sharing | None:
        return next((step.sharing for step in self.transforms if isinstance(step, TakeShare)), None)

    @primitive
    def defer(self, axis: IterDomain) -> None:
        """Issue each step's asynchronous MMAs one step of `axis` late, behind that step's first MMAs.

        They then run while the threads work on the result of those. That is software pipelining of the MMAs.
        """
        if not isinstance(self._tv.definition, MmaOp) or axis not in self.reduced_loops:
            raise ScheduleError(f"defer takes a reduction loop of an MmaOp, not {axis} of {self._tv.name}.")
        self.deferred_at = axis

    @primitive
    def transform_like(
        self, reference: TensorView, axes: Mapping[IterDomain, IterDomain] | None = None
    ) -> None:
        """Repeat the reference's transforms, order and parallel types on the axes that both have.

        The reference's axes then name this tensor's too. `axes` pairs own loops with axes of the reference,
        where the graph does not show that they correspond.
        """
        for own, shared in (axes or {}).items():
            if own.extent != shared.extent:
                raise ScheduleError(f"{own} cannot run as {shared}. Pair axes of one extent.")
            self._apply(Alias(own, shared))
        tv = self._tv
        classes = inlining.equivalent_axes(tv)
        made = {axis for step in reference.transforms for axis in step.outputs}
        roots = [axis for step in reference.transforms for axis in step.inputs] + reference.own_loops
        for shared in (axis for axis in reference.logical if axis in roots and axis not in made):
            for own in self.own_loops:
                if own in tv.logical and classes[own] == classes[shared] and shared not in self.loop:
                    self._apply(Alias(own, shared))
                    break
        for step in reference.transforms:
            if all(axis in self.own_loops for axis in step.inputs + parameters(step)):
                self._apply(step)
        common = [axis for axis in reference.own_loops if axis in self.own_loops]
        self.reorder([*common, *(axis for axis in self.own_loops if axis not in common)])
        alike = type(tv.definition) is type(reference.definition)
        for axis in common:
            kind = reference.parallel_type(axis)
            self.parallel[axis] = Loop.Unroll if isinstance(kind, Tile) and not alike else kind

    @primitive
    def rfactor(self, axes: Sequence[IterDomain]) -> TensorView:
        """Return a new, unscheduled tensor that reduces these axes. This one then reduces only the others.

        The new tensor's logical axes are this one's iteration axes, the other reduction loops, then `axes`.
        """
        for axis in axes:
            self._find(axis, "rfactor")
        reduced = self.reduced_loops
        if not axes or not set(axes) < set(reduced):
            raise ScheduleError(
                f"rfactor takes some of the reduction loops {reduced}, but not all. Split one first."
            )
        if any(isinstance(step, Align) for step in self.transforms):
            raise ScheduleError(f"{self._tv.name} is aligned already. Call rfactor before align.")
        return rfactor(self._tv, axes)

    # Memory

    @primitive
    def cache_after(
        self,
        how: Copy = Copy.Plain,
        *,
        consumers: Iterable[TensorView] | None = None,
        name: str | None = None,
    ) -> TensorView:
        """Return a copy of this tensor, which its consumers (or just those given) read from now on."""
        tv = self._tv
        _require(how, Copy)
        readers = self._readers(consumers, "cache after")
        name = name or f"{tv.name}_cache"
        cache = tv.fusion.add(CopyOp(how, (tv,)), tv.extents, tv.dtype, name=name, location=tv.location)
        tv.fusion.redirect(tv, cache, readers)
        return cache

    def _readers(self, consumers: Iterable[TensorView] | None, verb: str) -> list[TensorView]:
        tv = self._tv
        if not tv.consumers:
            raise ScheduleError(
                f"Cannot {verb} {tv.name}: nothing reads it. For an output, use cache_before()."
            )
        readers = tv.consumers if consumers is None else list(consumers)
        if not readers or not set(tv.consumers).issuperset(readers):
            raise ScheduleError(f"Cannot {verb} {tv.name} for {readers}. Name some of {tv.consumers}.")
        return readers

    @primitive
    def cache_before(self, how: Copy = Copy.Plain, *, name: str | None = None) -> TensorView:
        """Return a new tensor that takes over this one's definition. This one becomes a copy of it."""
        tv = self._tv
        _require(how, Copy)
        if tv.definition is None or tv.reduction_axes:
            raise ScheduleError(f"Cannot cache before {tv.name}, an input or a reduction. Use cache_after().")
        name = name or f"{tv.name}_cache"
        cache = tv.fusion.add(tv.definition, tv.extents, tv.dtype, name=name, location=tv.location)
        tv.fusion.define(tv, CopyOp(how, (cache,)))
        return cache

    @primitive
    def widen(self) -> TensorView:
        """Return a tensor with this one's values in the compute type. This one then narrows them again."""
        tv = self._tv
        if tv.dtype is tv.dtype.compute:
            raise ScheduleError(
                f"Cannot widen {tv.name}: {tv.dtype.name} is a compute type. Use cache_before()."
            )
        wide = (
            Builder(tv.fusion).like(tv).apply("convert", self.cache_before(name=tv.name), to=tv.dtype.compute)
        )
        tv.fusion.define(tv, Pointwise("convert", (wide,)))
        return wide

    @primitive
    def merge_axes(
        self, groups: Sequence[Sequence[int]], *, consumers: Iterable[TensorView] | None = None
    ) -> TensorView:
        """Return a view with one axis for each group of places in `.axes`, merged in row-major order.

        The consumers (or just those given) read the view from now on, so a cache of it has the merged axes.
        """
        tv, readers = self._tv, self._readers(consumers, "merge the axes of")
        listed, places = [d for group in groups for d in group], range(len(tv.axes))
        if sorted(listed) != [d for d in places if d in listed or tv.extents[d] != 1]:
            raise ScheduleError(
                f"Cannot merge the axes {groups} of {tv!r}. List each one that is longer than 1, once."
            )
        strides = [algebra.row_major_strides(tv.extents[d] for d in group) for group in groups]

        def apart(*index: Expr) -> list[Expr]:
            element: list[Expr] = [ZERO] * len(places)
            for i, group, steps in zip(index, groups, strides, strict=True):
                for d, step in zip(group, steps, strict=True):
                    element[d] = i // step % tv.extents[d]
            return element

        def together(*element: Expr) -> list[Expr]:
            return [algebra.dot((element[d] for d in g), s) for g, s in zip(groups, strides, strict=True)]

        new = Builder(tv.fusion)
        merged = new.view(tv, [algebra.multiply(*(tv.extents[d] for d in group)) for group in groups], apart)
        tv.fusion.redirect(tv, new.view(merged, tv.extents, together), readers)
        return merged

    @primitive
    def set_memory_type(self, memory: MemoryType) -> None:
        _require(memory, MemoryType)
        if MemoryType.Global in (memory, self.memory_type) and memory is not self.memory_type:
            raise ScheduleError(
                f"Cannot move {self._tv.name} from {self.memory_type.value} to {memory.value} memory: "
                "inputs and outputs are global, and nothing else is. Use cache_after() or cache_before()."
            )
        self.memory_type = memory

    @primitive
    def set_allocation_domain(self, axes: Sequence[IterDomain]) -> None:
        """Lay a shared tensor out along these axes: its box's, or ones split or merged from them."""
        if self.memory_type is not MemoryType.Shared or self.window is None:
            raise ScheduleError(
                f"{self._tv.name} must be in shared memory, and inlined, to be given a layout."
            )
        cut = list(self.window.box)
        for step in self.transforms:
            if all(axis in cut and axis not in axes for axis in step.inputs):
                cut = [*(axis for axis in cut if axis not in step.inputs), *step.outputs]
        if len(axes) != len(cut) or set(axes) != set(cut):
            raise ScheduleError(f"{list(axes)} does not cover the box {list(self.window.box)} exactly once.")
        self._allocation = tuple(axes)

    @primitive
    def swizzle(self, width_bytes: int) -> None:
        """Permute the 16-byte pieces of each `width_bytes` of a shared tensor, as TMA and wgmma do."""
        if width_bytes not in SWIZZLE_WIDTHS_BYTES or self.memory_type is not MemoryType.Shared:
            raise ScheduleError(
                f"Cannot swizzle {self._tv.name} by {width_bytes}: it takes a tensor in shared memory and "
                f"a width of {SWIZZLE_WIDTHS_BYTES} bytes."
            )
        self.swizzle_bytes = int(as_number(width_bytes))

    @primitive
    def skip_overhang(self) -> None:
        """Let TMA leave a box's rows past the tensor's edge undefined. It is slow to fill them with zeros."""
        self.skips_overhang = True

    @primitive
    def prefetch(self, steps: int) -> None:
        """Have TMA bring the boxes of the first steps to the L2, before the wait for the kernel ahead."""
        if not is_count(steps):
            raise ScheduleError(f"Cannot prefetch {steps!r} steps of {self._tv.name}. Use 1 or more.")
        self.prefetched_steps = steps

    # Placement

    @primitive
    def inline_at(self, consumer: TensorView, axis: IterDomain | None) -> tuple[IterDomain, ...]:
        """Compute this tensor inside the consumer's loops through `axis` (or before them all, for None).

        Returns the box that one iteration holds, whose axes become this tensor's own loops. In shared or
        tensor memory they are whole tile sides, in logical order. In registers they are the consumer's inner
        loops, with their threads, so that each thread computes just what it reads.

        A tensor that has those loops already, through `transform_like`, simply shares them. That is how two
        outputs, or two reductions, get one loop nest.
        """
        tv = self._tv
        if tv.definition is None:
            raise ScheduleError(f"Cannot inline the input {tv.name}. Inline its cache_after().")
        if axis is not None and axis not in consumer.loop:
            raise ScheduleError(
                f"Cannot inline at {axis}: the loops of {consumer.name} are {list(consumer.loop)}."
            )
        if any(host is tv for host in consumer.hosts):
            raise ScheduleError(
                f"Cannot inline {tv.name} at {consumer.name}, which runs in the loops of {tv.name}."
            )
        depth = 0 if axis is None else consumer.loop.index(axis) + 1
        shared = consumer.loop[:depth]
        if self.loop[:depth] == shared and depth >= self.depth and (depth or self.transforms):
            if self.window is None and self.memory_type is not MemoryType.Global:
                self.window = inlining.own_window(tv, depth)
            self.own_loops = list(self.loop[depth:])
        else:
            self._take_window(consumer, depth)
        self.host, self.depth = consumer, depth
        for host in consumer.hosts:
            host._pinned = max(host._pinned, depth)
            depth = min(depth, host.depth)
        return () if self.window is None else self.window.box

    @property
    def hosts(self) -> list[TensorView]:
        """This tensor, the one it is inlined at, and so on."""
        return [self._tv, *(self.host.hosts if self.host is not None else ())]

    def _take_window(self, consumer: TensorView, depth: int) -> None:
        tv, reducing = self._tv, self.reducing
        untouched = (
            self.window is None and not self._pinned and all(s.inputs[0] in reducing for s in self.transforms)
        )
        if self.memory_type is MemoryType.Global or not untouched:
            raise ScheduleError(
                f"Cannot inline {tv.name} at {consumer.name}: its loops {list(self.loop)} do not start with "
                f"{list(consumer.loop[:depth])}. Call transform_like({consumer.name}) first, or inline an "
                "intermediate tensor before you transform it."
            )
        is_whole = self.memory_type is not MemoryType.Local
        window = inlining.window_in(tv, consumer, depth, whole_tiles=is_whole)
        if loose := [axis for axis in window.box if algebra.constant(axis.extent) is None]:
            raise ScheduleError(
                f"Cannot inline {tv.name} there: its box would span {loose[0]}, whose size is not known "
                "until run time. Split that axis, and inline inside the outer part."
            )
        self.window = window
        self.own_loops = [*window.box, *(axis for axis in self.own_loops if axis in reducing)]
        for axis in () if is_whole else window.box:
            kind = consumer.parallel_type(axis)
            self.parallel[axis] = kind if isinstance(kind, Threads) else Loop.Unroll


@primitive
def recompute(tensors: Iterable[TensorView], consumers: Iterable[TensorView]) -> list[TensorView]:
    """Have `consumers` read new copies of these tensors, which are returned. The copies read each other."""
    tensors, consumers = list(tensors), list(consumers)
    chosen = set(tensors)
    read = set(backward_slice([x for tv in consumers for x in tv.operands], lambda tv: tv not in chosen))
    if unread := [tv for tv in tensors if tv not in read]:
        raise ScheduleError(
            f"Cannot recompute {unread[0].name} for {[tv.name for tv in consumers]}, which do not read it. "
            "List the tensors between them too."
        )
    copies: dict[TensorView, TensorView] = {}
    for tv in backward_slice(tensors, lambda tv: tv not in chosen):
        if tv not in chosen:
            continue
        if tv.definition is None or tv.memory is not None or tv.transforms or tv.window is not None:
            raise ScheduleError(
                f"Cannot recompute {tv.name}. It must be unscheduled, and no input or output."
            )
        op = rebuild(tv.definition, [copies.get(operand, operand) for operand in tv.operands])
        copies[tv] = Builder(tv.fusion).like(tv).add(op, logical_shape(tv), tv.dtype, reduced_places(tv))
    for tv, copy in copies.items():
        tv.fusion.redirect(tv, copy, [reader for reader in consumers if tv in reader.operands])
    return [copies[tv] for tv in tensors]
