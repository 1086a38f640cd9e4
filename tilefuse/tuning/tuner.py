"""Decides each matmul of a program: by a stored winner, by a contest, or by the model if nothing can run."""

from __future__ import annotations

import time

from tilefuse.fusion.errors import ScheduleError
from tilefuse.fusion.index import algebra
from tilefuse.runtime.driver import Card, OutOfMemoryError
from tilefuse.scheduler.matmul.params import MatmulParams
from tilefuse.scheduler.plan import MatmulSegment
from tilefuse.tuning import store
from tilefuse.tuning.contest import MAX_CANDIDATES, Contest, Stager
from tilefuse.tuning.progress import Progress


def _subject(segment: MatmulSegment) -> str:
    (mma,) = segment.fusion.mmas
    sizes = (algebra.evaluate(axis.extent, segment.sizes) for axis in mma.logical)
    return f"{segment.fusion.name} {'x'.join(map(str, sizes))}"


def _is_legal(segment: MatmulSegment, params: MatmulParams) -> bool:
    try:
        segment.steps(params)
    except ScheduleError:
        return False
    return True


class Tuner:
    """A `Chooser` for one planning of a program."""

    def __init__(
        self, card: Card | None, fixed: MatmulParams | None, stager: Stager, *, is_capturing: bool
    ) -> None:
        self._card, self._fixed, self._stager, self._is_capturing = card, fixed, stager, is_capturing
        self.has_put_off = False  # whether a call outside the capture would tune

    def __call__(self, segment: MatmulSegment) -> MatmulParams:
        record, progress = store.Record(store.describe(segment, self._fixed)), Progress(_subject(segment))
        stored = next((params for params in record.winners(self._card) if _is_legal(segment, params)), None)
        if self._card is None:
            used = "a stored winner" if stored else "the cost model's choice"
            progress.say(f"nothing was timed, as this is the simulator; using {used}")
        if stored:
            return stored
        model = next(iter(segment.candidates.values()))
        if self._card is None or len(segment.candidates) == 1:
            return model
        if self._is_capturing:
            self.has_put_off = True
            progress.say(
                "nothing was timed, as a CUDA graph is being captured; using the cost model's choice. "
                "Call it once before the capture."
            )
            return model
        try:
            return self._tune(segment, self._card, record, progress)
        except OutOfMemoryError:
            progress.say("the card has no room for scratch tensors; using the cost model's choice")
            return model

    def _tune(
        self, segment: MatmulSegment, card: Card, record: store.Record, progress: Progress
    ) -> MatmulParams:
        start = time.monotonic()
        progress.say(f"up to {min(MAX_CANDIDATES, len(segment.candidates))} candidates on {card.name}")
        outcome = Contest(segment, card, self._stager, progress).run()
        params = segment.candidates[outcome.name]
        verdict = f"against {outcome.model_seconds * 1e6:.1f} us for the cost model's choice"
        if outcome.name == next(iter(segment.candidates)):
            verdict = "and is the cost model's choice"
        progress.say(
            f"timed {outcome.timed} in {time.monotonic() - start:.1f} s; {outcome.name} takes "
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
            progress.say(f"the winner is kept for this process only, as {reason}")
        return params
