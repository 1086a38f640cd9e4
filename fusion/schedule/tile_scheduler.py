"""Tile schedulers: split-K and stream-K, by which several blocks share the reduction of one output tile.

A `Sharing` is a transform of the output's tile axis that visits some tiles more than once. Each visit does a
`WorkItem`, a part of the tile's reduction. The visit that finishes last adds the parts up and carries on.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import TRUE, ZERO, Expr, Index, Var

if TYPE_CHECKING:
    from tilefuse.fusion.schedule.domain import IterDomain, Position

MOST_PARTS = 8  # of a streamed tile, by default: one worker has to add them all up
FEWEST_STEPS = 4  # a shorter part of a stream costs more to add up than to compute


@dataclass(frozen=True)
class WorkItem:
    """The steps of one tile's reduction that one visit computes."""

    tile: Expr
    first_step: Expr
    steps: Expr  # at least 1, unless a cluster has more blocks than there are steps
    part: Expr
    parts: Expr
    first_slot: Expr  # a tile's parts have consecutive slots for their partial results


def even_parts(steps: Expr, wanted: int) -> tuple[Expr, Expr]:
    """The steps in a part, and the parts. There are fewer parts than wanted if some would be empty."""
    length = algebra.ceildiv(steps, wanted)
    return length, algebra.maximum(1, algebra.ceildiv(steps, length))


@dataclass(frozen=True)
class SplitK:
    """Split-K: every tile is cut into the same parts."""

    tile: IterDomain
    visit: IterDomain
    steps: Expr
    wanted: int

    @property
    def inputs(self) -> tuple[IterDomain, ...]:
        return (self.tile,)

    @property
    def outputs(self) -> tuple[IterDomain, ...]:
        return (self.visit,)

    @property
    def shared_tiles(self) -> Expr:
        return self.tile.extent

    @property
    def slots(self) -> Expr:
        return self.visit.extent

    def work_item(self, at: Position) -> WorkItem:
        # Neighboring blocks take the same part of different tiles, so that they read the same operands.
        length, parts = even_parts(self.steps, self.wanted)
        tile, part = at[self.visit] % self.tile.extent, at[self.visit] // self.tile.extent
        steps = algebra.maximum(1, algebra.minimum(length, self.steps - part * length))
        return WorkItem(tile, part * length, steps, part, parts, tile * parts)

    def backward(self, at: Position) -> tuple[Expr, ...]:
        return (self.work_item(at).tile,)

    def valid(self, at: Position) -> Expr:
        return TRUE

    def __str__(self) -> str:
        return f"share {self.tile} in {self.wanted} parts -> {self.visit}"


@dataclass(frozen=True)
class ClusterSplitK:
    """Split-K in a cluster: the positions of `part`, a ClusterRank loop, take equal runs of the steps."""

    tile: IterDomain
    visit: IterDomain
    part: IterDomain
    steps: Expr

    @property
    def inputs(self) -> tuple[IterDomain, ...]:
        return (self.tile,)

    @property
    def outputs(self) -> tuple[IterDomain, ...]:
        return (self.visit, self.part)

    def work_item(self, at: Position) -> WorkItem:
        part, parts = at[self.part], self.part.extent
        first, end = (n * self.steps // parts for n in (part, part + 1))
        return WorkItem(at[self.visit], first, algebra.maximum(0, end - first), part, parts, ZERO)

    def backward(self, at: Position) -> tuple[Expr, ...]:
        return (at[self.visit],)

    def valid(self, at: Position) -> Expr:
        return TRUE

    def __str__(self) -> str:
        return f"share {self.tile} in a cluster -> {self.visit}, {self.part}"


class Stream:
    """Stream-K's arithmetic. Tiles that fill whole waves are not shared.

    The steps of the others form one stream, of which each worker takes an equal stretch. With two workers
    or more for each such tile, stretches start with the tiles: workers then pass through K together, and
    find each other's operands in the L2.
    """

    def __init__(self, tiles: Expr, steps: Expr, workers: Expr, most_parts: int) -> None:
        named = Var.standing_for
        self.steps, self.workers = steps, workers
        self.waves, self.streamed = named(tiles // workers, "waves"), named(tiles % workers, "streamed_tiles")
        is_crowded = algebra.less(workers, 2 * self.streamed)
        worth_having = algebra.minimum(most_parts, algebra.ceildiv(steps, FEWEST_STEPS))
        parts = algebra.minimum(worth_having, workers // algebra.maximum(1, self.streamed))
        aligned = algebra.ceildiv(steps, algebra.maximum(1, parts))
        even = algebra.ceildiv(self.streamed * steps, workers)
        self.stretch = named(algebra.maximum(1, algebra.select(is_crowded, even, aligned)), "stretch")
        padded = algebra.ceildiv(steps, self.stretch) * self.stretch
        # The room that a tile takes in the stream.
        self.pitch = named(algebra.maximum(1, algebra.select(is_crowded, steps, padded)), "pitch")
        self.work_item = functools.cache(self._work_item)  # every tensor of the kernel asks for the same one

    def streamed_visits(self, worker: Expr) -> Expr:
        begin = worker * self.stretch
        end = algebra.minimum(begin + self.stretch, self.streamed * self.pitch)
        return algebra.select(
            algebra.less(begin, end), algebra.ceildiv(end, self.pitch) - begin // self.pitch, 0
        )

    def _work_item(self, worker: Expr, visit: Expr) -> WorkItem:
        steps, pitch, stretch, early = self.steps, self.pitch, self.stretch, self.streamed_visits(worker)

        def either(streamed: Index, whole: Index) -> Expr:
            return algebra.maximum(0, algebra.select(algebra.less(visit, early), streamed, whole))

        tile = worker * stretch // pitch + visit
        begin = algebra.maximum(0, worker * stretch - tile * pitch)
        end = algebra.minimum(steps, (worker + 1) * stretch - tile * pitch)
        first, last = tile * pitch // stretch, (tile * pitch + steps - 1) // stretch
        return WorkItem(
            tile=either(tile, self.streamed + (visit - early) * self.workers + worker),
            first_step=either(begin, ZERO),
            steps=algebra.maximum(1, either(end - begin, steps)),
            part=worker - first,
            parts=either(last - first + 1, 1),
            first_slot=first + tile,  # worker + tile grows by one or two from each visit to the next
        )

    def visits(self, worker: Expr) -> Expr:
        return algebra.maximum(0, self.streamed_visits(worker) + self.waves)


@dataclass(frozen=True)
class StreamK:
    """Stream-K: persistent workers take equal runs of all tiles' steps."""

    tile: IterDomain
    worker: IterDomain
    visit: IterDomain
    stream: Stream

    @property
    def inputs(self) -> tuple[IterDomain, ...]:
        return (self.tile,)

    @property
    def outputs(self) -> tuple[IterDomain, ...]:
        return (self.worker, self.visit)

    @property
    def steps(self) -> Expr:
        return self.stream.steps

    @property
    def shared_tiles(self) -> Expr:
        return self.stream.workers

    @property
    def slots(self) -> Expr:
        return self.stream.workers + self.stream.streamed

    def work_item(self, at: Position) -> WorkItem:
        return self.stream.work_item(at[self.worker], at[self.visit])

    def backward(self, at: Position) -> tuple[Expr, ...]:
        return (self.work_item(at).tile,)

    def valid(self, at: Position) -> Expr:
        return TRUE

    def __str__(self) -> str:
        return f"stream {self.tile} -> {self.worker}, {self.visit.name}"


Sharing: TypeAlias = SplitK | ClusterSplitK | StreamK


@dataclass(frozen=True)
class TakeShare:
    """Runs `part` over this work item's steps of the reduction axis `whole`."""

    whole: IterDomain
    part: IterDomain
    sharing: Sharing

    @property
    def inputs(self) -> tuple[IterDomain, ...]:
        return (self.whole,)

    @property
    def outputs(self) -> tuple[IterDomain, ...]:
        return (self.part,)

    def backward(self, at: Position) -> tuple[Expr, ...]:
        return (ZERO if self.whole.is_broadcast else self.sharing.work_item(at).first_step + at[self.part],)

    def valid(self, at: Position) -> Expr:
        return TRUE

    def __str__(self) -> str:
        return f"take this visit's share of {self.whole}"
