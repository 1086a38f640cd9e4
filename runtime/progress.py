"""Shows what a compile is doing: on the `tilefuse` logger and, once it is slow, on one line of a terminal."""

from __future__ import annotations

import contextlib
import logging
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar

logger = logging.getLogger("tilefuse")

QUIET_SECONDS = 2.0
REFRESH_SECONDS = 0.25


class _Line:
    """A line of the terminal that a thread rewrites, and that is blank again at the end."""

    def __init__(self, subject: str) -> None:
        self.subject, self.status = subject, "starting"
        self._start, self._width = time.monotonic(), 0
        self._lock, self._is_done = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._refresh, name="progress", daemon=True)
        self._thread.start()

    def _refresh(self) -> None:
        pause = QUIET_SECONDS
        while not self._is_done.wait(pause):
            text = (
                f"tilefuse: {time.monotonic() - self._start:.0f} s, compiling {self.subject}: {self.status}"
            )
            self.write(text[: shutil.get_terminal_size().columns - 1])
            pause = REFRESH_SECONDS

    def write(self, text: str) -> None:
        with self._lock:
            if text or self._width:
                print(text.ljust(self._width), end="\r", file=sys.stderr, flush=True)
            self._width = len(text)

    def close(self) -> None:
        self._is_done.set()
        self._thread.join()
        self.write("")


_line: ContextVar[_Line | None] = ContextVar("line", default=None)


@contextlib.contextmanager
def showing(subject: str) -> Iterator[None]:
    """Marks a compile. One within another shares the outer one's line and its clock."""
    if _line.get() is not None or not (sys.stderr and sys.stderr.isatty()):
        yield
        return
    token = _line.set(line := _Line(subject))
    try:
        yield
    finally:
        _line.reset(token)
        line.close()


def update(status: str) -> None:
    if (line := _line.get()) is not None:
        line.status = status


def say(text: str) -> None:
    """Prints a line that stays, whether or not stderr is a terminal."""
    if (line := _line.get()) is not None:
        line.write("")
    print(f"tilefuse: {text}", file=sys.stderr, flush=True)
