"""Compiles, checks and times one matmul's candidates on a card."""

from __future__ import annotations

import concurrent.futures
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tilefuse.fusion.errors import DeviceError, ScheduleError
from tilefuse.fusion.index import algebra
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.runtime import cache, progress, timing
from tilefuse.runtime.driver import Card
from tilefuse.runtime.job import Job, Stage
from tilefuse.runtime.nvrtc import Binary
from tilefuse.runtime.on_card import CardRunner
from tilefuse.runtime.views import View
from tilefuse.scheduler.plan import Input, Output, Plan, Slot, Step, Temporary, Tunable
from tilefuse.tuning.checking import agree

# Lowers a step, and numbers its slots with the given function.
Stager: TypeAlias = Callable[[Step, Callable[[Slot], int]], Stage]

MAX_CANDIDATES = 24
# Candidates that are not ready this long after the start are left out. With the rounds, that is under 10 s.
COMPILE_DEADLINE_SECONDS = 4.5
CHECK_DEADLINE_SECONDS = 6.5
FINALISTS = 3  # beside the model's choice
MARGIN = 0.005  # a smaller gain does not repeat from run to run
WINNING_SHARE = 0.75  # of the turns; chance gives that about one time in twenty


@dataclass(frozen=True)
class Round:
    turn_seconds: float
    turns: int
    seconds: float  # slow kernels get fewer turns, to stay within this

    def run(self, on: timing.Bench, rivals: Sequence[timing.Rival], call_seconds: float) -> list[list[float]]:
        graph_seconds = call_seconds * rivals[0].calls
        replays = max(1, round(self.turn_seconds / graph_seconds))
        affordable = math.floor(self.seconds / (len(rivals) * replays * graph_seconds))
        return on.race(rivals, max(3, min(self.turns, affordable)), replays, warm_up_replays=replays)


HEATS = Round(turn_seconds=0.003, turns=7, seconds=0.7)
# A power-limited card runs a burst faster than sustained work, so these turns are long enough to settle.
FINAL = Round(turn_seconds=0.02, turns=15, seconds=1.4)


@dataclass(frozen=True)
class Outcome:
    name: str
    seconds: float
    model_seconds: float
    timed: int


def _view(tv: TensorView, segment: Tunable) -> View | None:
    if tv.memory is None:
        return None
    shape = tuple(int(algebra.evaluate(e, segment.sizes)) for e in tv.extents)
    strides = tuple(int(algebra.evaluate(e, segment.sizes)) for e in tv.memory.strides)
    return View(shape, strides, tv.dtype, tv.memory.alignment)


def _job(segment: Tunable, plan: Plan, stager: Stager) -> Job:
    """The segment's plan as a job of its own, in which no output is an input."""
    inputs, outputs = len(segment.fusion.inputs), len(segment.fusion.outputs)
    firsts = {Input: 0, Output: inputs, Temporary: inputs + outputs}
    return Job(
        tuple(stager(step, lambda slot: firsts[type(slot)] + slot.position) for step in plan.steps),
        segment.sizes,
        inputs=tuple(_view(tv, segment) for tv in segment.fusion.inputs),
        outputs=tuple(view for tv in segment.fusion.outputs if (view := _view(tv, segment))),
        temporary_bytes=tuple(int(algebra.evaluate(size, segment.sizes)) for size in plan.temporary_bytes),
        allocates_outputs=False,
        overwrites={},
    )


def pick(seconds: Sequence[Sequence[float]]) -> int:
    """The place of the winner, given each rival's time in each turn. The first stays unless it is beaten."""
    best, best_ratio = 0, 1 - MARGIN
    for n, times in enumerate(seconds):
        ratios = [ours / first for ours, first in zip(times, seconds[0], strict=True)]
        is_steady = sum(ratio < 1 for ratio in ratios) >= WINNING_SHARE * len(ratios)
        if is_steady and statistics.median(ratios) < best_ratio:
            best, best_ratio = n, statistics.median(ratios)
    return best


class BenchmarkRun:
    """One benchmark run of a matmul's candidates.

    The model's choice comes first in every list. Its errors are raised, and another's only drop it.
    """

    def __init__(self, segment: Tunable, card: Card, stager: Stager, subject: str) -> None:
        self._segment, self._card, self._stager, self._subject = segment, card, stager, subject
        self._start = time.monotonic()

    def _left(self, deadline: float) -> float:
        return self._start + deadline - time.monotonic()

    def run(self) -> Outcome:
        jobs = self._compile()
        with timing.bench(self._card) as on:
            first = next(iter(jobs.values()))
            operands = timing.Operands(on, first.inputs, first.outputs)
            runners = self._check(on, operands, jobs)
            names = list(runners)
            progress.update(f"{self._subject}: timing {len(names)} kernels")
            estimate = on.estimate(runners[names[0]], operands)
            calls = operands.graph_calls(estimate)
            rivals = [on.capture(runner, operands, calls) for runner in runners.values()]
            medians = [statistics.median(times) for times in HEATS.run(on, rivals, estimate)]
            places = [0, *sorted(range(1, len(names)), key=medians.__getitem__)[:FINALISTS]]
            progress.update(f"{self._subject}: timing {len(places)} finalists")
            final = FINAL.run(on, [rivals[n] for n in places], medians[0])
        best = pick(final)
        seconds, model_seconds = statistics.median(final[best]), statistics.median(final[0])
        return Outcome(names[places[best]], seconds, model_seconds, len(names))

    def _compile(self) -> dict[str, Job]:
        """Lowers one candidate after another, while other threads run NVRTC on those before it."""
        candidates = list(self._segment.candidates.items())[:MAX_CANDIDATES]
        started: dict[str, tuple[Job, list[concurrent.futures.Future[Binary]]]] = {}
        batch = cache.Batch()
        try:
            for n, (name, params) in enumerate(candidates):
                if started and self._left(COMPILE_DEADLINE_SECONDS) < 0:
                    break
                progress.update(f"{self._subject}: compiling {n + 1} of {len(candidates)}")
                try:
                    job = _job(self._segment, self._segment.plan(params), self._stager)
                except ScheduleError as error:
                    self._drop(name, error, is_first=not started)
                else:
                    started[name] = job, [batch.start(s.code.source, s.code.build_arch) for s in job.stages]
            for future in next(iter(started.values()))[1]:
                future.result()
            concurrent.futures.wait(batch.futures.values(), max(0, self._left(COMPILE_DEADLINE_SECONDS)))
        finally:
            batch.cancel()
        concurrent.futures.wait([future for future in batch.futures.values() if not future.cancelled()])
        return {
            name: job for name, (job, futures) in started.items() if not any(f.cancelled() for f in futures)
        }

    def _check(
        self, on: timing.Bench, operands: timing.Operands, jobs: dict[str, Job]
    ) -> dict[str, CardRunner]:
        runners: dict[str, CardRunner] = {}
        expected = None
        for n, (name, job) in enumerate(jobs.items()):
            if runners and self._left(CHECK_DEADLINE_SECONDS) < 0:
                break
            progress.update(f"{self._subject}: checking {n + 1} of {len(jobs)}")
            try:
                runner = on.runner(job)
            except DeviceError as error:
                self._drop(name, error, is_first=not runners)
                continue
            try:
                results = operands.results(runner)
            except DeviceError as error:
                raise type(error)(f"While tuning {name}: {error}") from None
            expected = expected or results
            if all(agree(*pair) for pair in zip(results, expected, strict=True)):
                runners[name] = runner
            else:
                progress.say(
                    f"{self._subject}: left out {name}: its result differs from that of the model's choice"
                )
        return runners

    def _drop(self, name: str, error: Exception, *, is_first: bool) -> None:
        if is_first:
            raise error
        progress.say(f"{self._subject}: left out {name}: {error}")
