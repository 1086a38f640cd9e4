"""Schedules a reduction over a sliding window: a pool, or a depthwise convolution or one of its gradients.

A thread owns a vector of channels and a tile of neighbouring positions. It loads the patch of the image that
their windows cover, each element once, and unrolls the taps.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import ONE, TRUE, ZERO, Expr, Index, Var
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import (
    Copy,
    CopyOp,
    IndexMap,
    Number,
    Op,
    Pointwise,
    SlidingWindow,
    View,
    broadcast_index,
    rebuild,
)
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ir.traverse import backward_slice, is_padded, own_element, resolve
from tilefuse.fusion.schedule import inlining
from tilefuse.fusion.schedule.domain import IterDomain
from tilefuse.fusion.schedule.parallel import ParallelType
from tilefuse.scheduler import steps
from tilefuse.scheduler.analysis.access import Access, Reads, evaluate, is_load, long_axes, source_of
from tilefuse.scheduler.analysis.row_space import row_space
from tilefuse.scheduler.matmul.params import MatmulParams
from tilefuse.scheduler.plan import KernelPlan, Options
from tilefuse.scheduler.protocol import Scheduler, SegmentKind, Stages
from tilefuse.scheduler.sizes import SizeClass

THREADS = 128
TILE_SIDES = (1, 2, 4, 8)
MAX_REGISTERS = 200  # for the patch, the weights and the sums. Addresses and widened values need the rest.
MAX_UNROLLED = 2048  # steps of the reduction in one thread, which bounds the time to compile
REGISTER_BYTES = 4


@dataclass(frozen=True, eq=False)
class _Slide:
    """How the reduction walks one axis of the image. Either loop may be reduced, or missing."""

    index: Expr
    position: IterDomain | None
    tap: IterDomain | None

    @property
    def taps(self) -> int:
        return self.tap.extent.lo if self.tap else 1

    def at(self, position: Index, tap: Index) -> Expr:
        pairs = ((self.position, position), (self.tap, tap))
        return algebra.substitute(self.index, {axis.var: algebra.expr(i) for axis, i in pairs if axis})

    def offsets(self, side: int) -> range | None:
        """What the first tile reads, if every other tile reads the same further on."""
        tile = Var("tile", lo=0)
        points = list(itertools.product(range(side), range(self.taps)))
        first = [self.at(*point) for point in points]
        shifts = {
            self.at(tile * side + p, tap) - start for (p, tap), start in zip(points, first, strict=True)
        }
        if len(shifts) > 1 or any(start.vars for start in first):
            return None
        return range(min(start.lo for start in first), max(start.lo for start in first) + 1)

    @cached_property
    def spans(self) -> dict[int, int]:
        """For each possible side of a tile, the side of its patch."""
        tiled = {side: self.offsets(side) for side in TILE_SIDES[1:] if self.position and self.tap}
        return {1: self.taps} | {side: len(offsets) for side, offsets in tiled.items() if offsets}


@dataclass(frozen=True)
class Tiling:
    width: int
    sides: tuple[int, ...]  # for each axis of the image


class Windowed:
    """A fusion with one reduction, whose first operand is a window. Use `Windowed.of`."""

    def __init__(self, fusion: Fusion, total: TensorView, window: View, slides: Sequence[_Slide]) -> None:
        self.fusion, self.total, self.window, self.slides = fusion, total, window, slides
        (self.image,) = window.operands
        self.prologue = backward_slice([self.image], lambda tv: not isinstance(tv.definition, Pointwise))
        self.loads = [tv for tv in self.prologue if is_load(tv) and tv.extents == self.image.extents]

    @staticmethod
    def of(fusion: Fusion) -> Windowed | None:
        total, *others = (tv for tv in fusion.tensors if tv.reduction_axes)
        found, space = _window_of(total), row_space(fusion.tensors)
        if found is None or others or any(map(space.columns_of, fusion.outputs)):
            return None
        window, element = found
        slides = [_slide(index, total) for index in window.index(element)]
        walked = [axis for slide in slides for axis in (slide.position, slide.tap) if axis]
        if len(walked) != len(set(walked)) or set(walked) != set(long_axes(total.logical)):
            return None
        work = Windowed(fusion, total, window, slides)
        is_slid = any(slide.position and slide.tap for slide in slides)
        if not is_slid or not work.loads or not work.lanes or work.lanes.is_reduction:
            return None
        return work if work.candidates else None

    @cached_property
    def order(self) -> list[_Slide]:
        """The image's axes that are longer than 1, outermost first."""
        load = self.loads[0]
        axes = Access.of(load, own_element(load.axes)).memory_order(load.axes)
        slides = [self.slides[load.axes.index(axis)] for axis in axes]
        return [slide for slide in slides if slide.position or slide.tap]

    @property
    def lanes(self) -> IterDomain | None:
        """The axis along which neighbouring threads lie."""
        return self.order[-1].position

    # Choice

    def _widest(self) -> int:
        inner = self.order[-1]
        if self.lanes is None or inner.index != self.lanes.index:
            return 1
        d = self.slides.index(inner)
        return min(
            steps.run_width(Access.of(tv, own_element(tv.axes)), long_axes(tv.axes), [tv.axes[d]])
            for tv in self.loads
        )

    @cached_property
    def candidates(self) -> dict[Tiling, float]:
        """The tilings that fit, each with the loads that it issues for one position of one channel."""
        spans = [{1: slide.taps} if slide is self.order[-1] else slide.spans for slide in self.slides]
        widest, found = self._widest(), {}
        for width in (widest >> shift for shift in range(widest.bit_length())):
            for sides in itertools.product(*spans):
                patch = math.prod(span[side] for span, side in zip(spans, sides, strict=True))
                loads = [(patch, tv.dtype) for tv in self.loads]
                loads += [(self._held(tv.axes, sides), tv.dtype) for tv in self.total.operands[1:]]
                values = [(self._held(self.total.logical, sides, reduced=False), self.total.dtype)]
                if self.image not in self.loads:
                    values.append((patch, self.image.dtype.compute))
                registers = sum(n * -(-width * dtype.bytes // REGISTER_BYTES) for n, dtype in loads + values)
                unrolled = self._held(self.total.logical, sides) * width
                if registers <= MAX_REGISTERS and unrolled <= MAX_UNROLLED:
                    found[Tiling(width, sides)] = sum(n for n, _ in loads) / (math.prod(sides) * width)
        return found

    def _held(self, axes: Sequence[IterDomain], sides: Sequence[int], *, reduced: bool = True) -> int:
        """The vectors that one tile covers, of a tensor whose axes line up with the reduction's."""
        extents = {slide.position: side for slide, side in zip(self.slides, sides, strict=True)}
        extents |= {slide.tap: slide.taps for slide in self.slides}
        pairs = zip(axes, self.total.logical, strict=False)
        return math.prod(
            extents[axis]
            for own, axis in pairs
            if not own.is_broadcast and (reduced or not axis.is_reduction)
        )

    def choose(self, sizes: SizeClass) -> Tiling:
        counts = [evaluate(slide.position.extent, sizes) if slide.position else 1 for slide in self.slides]

        def cost(choice: Tiling) -> tuple[float, int]:
            padded = math.prod(-(-n // side) * side for n, side in zip(counts, choice.sides, strict=True))
            return self.candidates[choice] * padded, math.prod(choice.sides)

        return min(self.candidates, key=cost)


class StencilScheduler(Scheduler[Tiling]):
    kind = SegmentKind.Rows
    _work: Windowed

    @classmethod
    def accept(cls, segment: Fusion, options: Options) -> StencilScheduler | None:
        if (work := Windowed.of(segment)) is None:
            return None
        scheduler = cls(segment, options)
        scheduler._work = work
        return scheduler

    def choose(self, sizes: SizeClass, params: MatmulParams | None) -> Tiling:
        return self._work.choose(sizes)

    def stages(self, choice: Tiling) -> Stages:
        return Stages(KernelPlan(self.segment, schedule, choice))


def schedule(fusion: Fusion, choice: Tiling) -> None:
    work = Windowed.of(fusion)
    assert work is not None
    _Schedule(work, choice).apply()


def _window_of(total: TensorView) -> tuple[View, tuple[Expr, ...]] | None:
    """The window that the reduction's first operand is a view of, and the element of it that a step reads."""
    tv = total.operands[0]
    element = broadcast_index(tv, own_element(total.logical))
    found = resolve(tv, element, lambda x: is_padded(x) or isinstance(x.definition, SlidingWindow))
    return (view, found.index) if isinstance(view := found.base.definition, SlidingWindow) else None


def _slide(index: Expr, total: TensorView) -> _Slide:
    axes = [axis for axis in total.logical if axis.var in index.vars]
    is_tap = bool(axes) and not axes[-1].extent.vars and (len(axes) > 1 or axes[-1].is_reduction)
    tap = axes.pop() if is_tap else None
    return _Slide(index, axes[0] if axes else None, tap)


class _Schedule:
    """The reduction's loops are [block, thread, reduced tiles, taps, positions in the tile, v]."""

    def __init__(self, work: Windowed, choice: Tiling) -> None:
        self.work, self.total, self.fusion, self.width = work, work.total, work.fusion, choice.width
        self.sides = dict(zip(work.slides, choice.sides, strict=True))
        self.tiles: dict[_Slide, IterDomain] = {}  # the loop over each axis's tiles
        self.inside: list[IterDomain] = []  # the loops within a tile

    def apply(self) -> None:
        total, fusion = self.total, self.fusion
        space, out = row_space(fusion.tensors), fusion.outputs[0]
        elements = {
            tv: tuple(space.axes_of(tv).get(axis, axis).index for axis in tv.logical) for tv in fusion.outputs
        }
        own = {first: axis for axis, first in space.axes_of(out).items()}
        self._tile_output(out, own)
        for tv in (total, *fusion.outputs[1:]):
            steps.follow(tv, out, {a: own[b] for a, b in space.axes_of(tv).items() if b in own})
        outer = self._tile_reduction(out)

        patches = self._read_through_patches()
        reads = Reads.of({total: own_element(total.logical)})
        image = backward_slice(patches)
        weights = [steps.cache_load(tv, reads) for tv in reads.loads() if tv not in image]
        for patch in patches:
            self._load_patch(patch, outer)
        total.inline_at(out, self.thread)
        for cache in weights:
            cache.inline_at(total, outer)
            self._vectorize_weights(cache)

        innermost = long_axes(out.loop[:-1])[-1]  # the outputs differ in their axes of size 1
        for tv in fusion.outputs[1:]:
            tv.inline_at(out, innermost)
        reads = Reads.of(elements)
        for load, access in list(reads.loads().items())[: steps.MAX_CACHED_LOADS]:
            reader = next(tv for tv in fusion.outputs if load in Reads.of({tv: elements[tv]}).elements)
            cache = steps.cache_load(load, reads)
            is_per_channel = len(access.moves_with(total.axes)) <= 1
            cache.inline_at(reader, self.thread if is_per_channel else innermost)
            steps.vectorize(cache, self.element)
        for tv in fusion.outputs:
            steps.vectorize(tv, self.element)
        shape = "x".join(str(side) for slide, side in self.sides.items() if slide.tap)
        fusion.name = steps.kernel_name(fusion, "window", shape, f"v{self.width}")

    def _tile(self, tv: TensorView, slide: _Slide, axis: IterDomain) -> None:
        self.tiles[slide] = axis
        if self.sides[slide] > 1:
            self.tiles[slide], inside = tv.split(axis, self.sides[slide])
            self.inside.append(inside)

    def _tile_output(self, out: TensorView, own: Mapping[IterDomain, IterDomain]) -> None:
        for slide in self.work.order:
            if slide.position and slide.position in own:
                self._tile(out, slide, own[slide.position])
        *tiles, lanes = self.tiles.values()
        vectors, self.element = out.split(lanes, self.width)
        self.block, self.thread = out.split(steps.merge_all(out, [*tiles, vectors]), THREADS, name="block")
        registers = [
            *(own[slide.tap] for slide in self.work.order if slide.tap and slide.tap in own),
            *self.inside,
        ]
        steps.order_loops(
            out, [self.block, self.thread.named("thread"), *registers], last=self.element.named("v")
        )
        out.parallelize(dict.fromkeys(out.loop, ParallelType.Unroll))
        out.parallelize({self.block: ParallelType.Block, self.thread: ParallelType.Thread})

    def _tile_reduction(self, out: TensorView) -> IterDomain:
        """Returns the innermost loop over tiles."""
        total, outer = self.total, [self.block, self.thread]
        for slide in self.work.order:
            if slide.position and slide.position.is_reduction:
                self._tile(total, slide, slide.position)
                outer.append(self.tiles[slide])
        unrolled = [axis for axis in total.loop if axis not in outer]
        steps.order_loops(
            total, [*outer, *sorted(unrolled, key=lambda axis: axis in out.loop)], last=self.element
        )
        total.parallelize(dict.fromkeys(unrolled, ParallelType.Unroll))
        return outer[-1]

    # The patch

    def _read_through_patches(self) -> list[TensorView]:
        """Have the window read patches, one for each load that makes up the image. Returns them."""
        work, total = self.work, self.total
        index = [slide.index for slide in work.slides]
        inside = algebra.all_of(map(algebra.within, index, work.image.extents))
        found = _window_of(total)
        assert found is not None
        valid = work.window.valid_at(found[1])
        patches, spread = [], {}
        for tv in work.prologue:
            if tv in work.loads:
                patches.append(self._patch(tv))
                spread[tv] = self._view(patches[-1], self._place_in_patch())
            elif isinstance(tv.definition, Pointwise) and tv.axes:
                op = rebuild(tv.definition, [spread[operand] for operand in tv.operands])
                spread[tv] = self._add(op, [axis.extent for axis in total.logical], tv)
            elif tv.axes:
                read = broadcast_index(tv, index)
                spread[tv] = self._view(tv, read, algebra.all_of(map(algebra.within, read, tv.extents)))
            else:
                spread[tv] = tv
        if work.image in work.loads and work.window.fill == 0:  # a patch is zero outside the image already
            valid = algebra.all_of(
                part for part in algebra.conjuncts(valid) if part not in algebra.conjuncts(inside)
            )
        element = broadcast_index(spread[work.image], own_element(total.logical))
        masked = self._view(spread[work.image], element, valid, work.window.fill)
        assert total.definition is not None
        self.fusion.define(total, rebuild(total.definition, [masked, *total.operands[1:]]))
        return patches

    def _add(self, op: Op, shape: Sequence[Expr], like: TensorView) -> TensorView:
        return self.fusion.add(op, shape, like.dtype, name=like.name, location=like.location)

    def _view(
        self, tv: TensorView, index: Sequence[Expr], valid: Expr = TRUE, fill: Number = 0
    ) -> TensorView:
        """A view over the reduction's axes. It broadcasts along those that the arguments do not mention."""
        axes, used = self.total.logical, {var for e in (*index, valid) for var in e.vars}
        shape = [axis.extent if axis.var in used else ONE for axis in axes]

        def mapped(*exprs: Expr) -> IndexMap:
            return IndexMap.build(shape, lambda *at: IndexMap(tuple(axis.var for axis in axes), exprs)(at))

        op = SlidingWindow((tv,), mapped(*index), None if valid == TRUE else mapped(valid), fill)
        return self._add(op, shape, tv)

    def _patch(self, load: TensorView) -> TensorView:
        """A copy of the load as [*tiles, *places in the patch], which is zero outside it."""
        slides = self.work.slides
        shape = [self.tiles[slide].extent if slide.position else ONE for slide in slides]
        shape += [algebra.expr(slide.spans[self.sides[slide]]) for slide in slides]

        def source(*at: Expr) -> list[Expr]:
            index = []
            for slide, tile, place in zip(slides, at, at[len(slides) :], strict=False):
                side = self.sides[slide]
                start = slide.at(tile * side, 0) - slide.at(0, 0) + self._first(slide)
                index.append(slide.at(tile, place) if side == 1 else start + place)
            return index

        inside = IndexMap.build(
            shape, lambda *at: [algebra.all_of(map(algebra.within, source(*at), load.extents))]
        )
        op = View((load,), IndexMap.build(shape, source), inside)
        patch = self._add(op, shape, load)
        return self.fusion.add(
            CopyOp(Copy.Plain, (patch,)), shape, load.dtype, name=f"{source_of(load).name}_patch"
        )

    def _first(self, slide: _Slide) -> int:
        return (slide.offsets(self.sides[slide]) or range(1)).start

    def _place_in_patch(self) -> list[Expr]:
        tiles, places = [], []
        for slide, side in self.sides.items():
            position, tap = (axis.index if axis else ZERO for axis in (slide.position, slide.tap))
            tiles.append(position // side)
            places.append(tap if side == 1 else slide.at(position % side, tap) - self._first(slide))
        return [*tiles, *places]

    def _load_patch(self, patch: TensorView, outer: IterDomain) -> None:
        slides = self.work.slides
        steps.follow(patch, self.total, {patch.axes[slides.index(s)]: tile for s, tile in self.tiles.items()})
        patch.inline_at(self.total, outer)
        patch.parallelize(dict.fromkeys(patch.own_loops, ParallelType.Unroll))
        steps.vectorize(patch, self.element)

    def _vectorize_weights(self, cache: TensorView) -> None:
        """As a rule each channel's taps lie together. Then a thread's weights are one run of memory."""
        axes = cache.own_loops
        at = inlining.position(cache, inlining.at_loops(cache.loop))
        access = Access.of(cache, tuple(at[axis] for axis in cache.axes))
        strides = {axis: algebra.constant(step) or 0 for axis, step in access.steps(axes).items()}
        ordered = sorted(axes, key=lambda axis: -strides[axis])
        if axes and strides.get(self.element) != 1 and steps.contiguous_run(ordered, [access]) == len(axes):
            pieces, element = cache.split(steps.merge_all(cache, ordered), self.width)
            cache.parallelize({pieces: ParallelType.Unroll, element: ParallelType.Unroll})
            steps.vectorize(cache, element)
        else:
            steps.vectorize(cache, self.element)
