"""Decides each matmul: by a stored winner, by a benchmark, or by the model if nothing can run."""

from __future__ import annotations

import time

from tilefuse.fusion.errors import ScheduleError
from tilefuse.fusion.index import algebra
from tilefuse.runtime import progress
from tilefuse.runtime.driver import Card, OutOfMemoryError
from tilefuse.scheduler.matmul.params import MatmulParams
from tilefuse.scheduler.plan import Tunable
from tilefuse.tuning import store
from tilefuse.tuning.benchmark import MAX_CANDIDATES, BenchmarkRun, Stager


def _subject(segment: Tunable) -> str:
    mma = segment.fusion.mmas[0]
    sizes = (algebra.evaluate(axis.extent, segment.sizes) for axis in mma.logical)
    return f"tuning {segment.fusion.name} {'x'.join(map(str, sizes))}"


def _is_legal(segment: Tunable, params: MatmulParams) -> bool:
    try:
        return all(step.fusion for step in segment.plan(params).steps)
    except ScheduleError:
        return False


class Tuner:
    """A `Chooser` for one planning of a program."""

    def __init__(
        self, card: Card | None, fixed: MatmulParams | None, stager: Stager, *, is_capturing: bool
    ) -> None:
        self._card, self._fixed, self._stager, self._is_capturing = card, fixed, stager, is_capturing
        self.has_put_off = False  # whether a call outside the capture would tune
        self.is_settled = True  # whether every choice is on disk, so that a later process would make it too
        self.consulted: dict[str, str] = {}  # the state of each problem's folder that a choice came from

    def __call__(self, segment: Tunable) -> MatmulParams:
        record, subject = store.Record(store.describe(segment, self._fixed)), _subject(segment)
        legal = (pair for pair in record.winners(self._card) if _is_legal(segment, pair[0]))
        stored, folder = next(legal, (None, record.folder.name))
        params = self._choose(segment, record, stored, subject)
        self.consulted |= {name: store.state(name, self._card) for name in (folder, record.folder.name)}
        self.is_settled &= len(segment.candidates) == 1 or store.is_saved(folder, self._card)
        return params

    def _choose(
        self, segment: Tunable, record: store.Record, stored: MatmulParams | None, subject: str
    ) -> MatmulParams:
        if self._card is None:
            used = "a stored winner" if stored else "the cost model's choice"
            progress.say(f"{subject}: nothing was timed, as this is the simulator; using {used}")
        if stored:
            return stored
        model = next(iter(segment.candidates.values()))
        if self._card is None or len(segment.candidates) == 1:
            return model
        if self._is_capturing:
            self.has_put_off = True
            progress.say(
                f"{subject}: nothing was timed, as a CUDA graph is being captured; "
                "using the cost model's choice. Call it once before the capture."
            )
            return model
        try:
            return self._tune(segment, self._card, record, subject)
        except OutOfMemoryError:
            progress.say(
                f"{subject}: the card has no room for scratch tensors; using the cost model's choice"
            )
            return model

    def _tune(self, segment: Tunable, card: Card, record: store.Record, subject: str) -> MatmulParams:
        start = time.monotonic()
        progress.say(
            f"{subject}: up to {min(MAX_CANDIDATES, len(segment.candidates))} candidates on {card.name}"
        )
        outcome = BenchmarkRun(segment, card, self._stager, subject).run()
        params = segment.candidates[outcome.name]
        verdict = f"against {outcome.model_seconds * 1e6:.1f} us for the cost model's choice"
        if outcome.name == next(iter(segment.candidates)):
            verdict = "and is the cost model's choice"
        progress.say(
            f"{subject}: timed {outcome.timed} in {time.monotonic() - start:.1f} s; {outcome.name} takes "
            f"{outcome.seconds * 1e6:.1f} us, {verdict}"
        )
        winner = {
            "params": params.given(),
            "kernel": outcome.name,
            "microseconds": round(outcome.seconds * 1e6, 3),
            "model_microseconds": round(outcome.model_seconds * 1e6, 3),
            "candidates": outcome.timed,
        }
        if reason := record.add(card, winner):
            progress.say(f"{subject}: the winner is kept for this process only, as {reason}")
        return params
