"""Forked processes that fill the disk cache, so that planning, lowering and NVRTC use more than one core.

A worker hands nothing back. The caller then does the same work, and finds it in the cache. So a worker that
fails, or a cache that cannot be written, costs only time, and every error is raised by the caller itself.
"""

from __future__ import annotations

import contextlib
import gc
import logging
import os
import signal
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import NoReturn, TypeVar

from tilefuse.fusion import debug
from tilefuse.fusion.errors import InputError

MOST_WORKERS = 8  # each fork copies the page tables of a process that may hold a large model
PATIENCE_SECONDS = 30  # for one item: a lock that another thread held at the fork is never released

T = TypeVar("T")

is_worker = False  # such a process must not touch the card


def limit(is_for_card: bool) -> int:
    """How many workers one piece of work may have. The simulator's kernels get none by default."""
    if not hasattr(os, "sched_getaffinity") or debug.dumped_stages():
        return 0
    if chosen := os.environ.get("TILEFUSE_WORKERS"):
        if not chosen.isdecimal():
            raise InputError(f"TILEFUSE_WORKERS={chosen!r} must be a number of processes, or 0 for none.")
        return int(chosen)
    return min(MOST_WORKERS, len(os.sched_getaffinity(0))) if is_for_card else 0


def share(items: Sequence[T], work: Callable[[T], object], count: int) -> None:
    """Has `count` workers share the items, and repeats the work on each item once its worker has ended.

    Give the longest items first. Nothing is forked for one worker, or while NVRTC may hold its locks.
    """
    if any(thread.name == "nvrtc" for thread in threading.enumerate()):
        count = 0
    count = min(count, len(items))
    shares = [items[n::count] for n in range(count)] if count > 1 else [items]
    running: dict[int, int] = {}  # process ids, by share
    try:
        for n, own in enumerate(shares if count > 1 else ()):
            with contextlib.suppress(OSError):  # too little memory, or too many processes
                running[n] = _fork(own, work)
        for n in reversed(range(len(shares))):
            if n in running:
                _wait(running[n])
                del running[n]
            for item in shares[n]:
                work(item)
    finally:
        for process in running.values():
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
            _wait(process)


def _wait(process: int) -> None:
    with contextlib.suppress(ChildProcessError):  # the program ignores SIGCHLD, or collects its children
        os.waitpid(process, 0)


def _fork(items: Sequence[T], work: Callable[[T], object]) -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of a fork beside threads, which `PATIENCE_SECONDS` allows for
        return os.fork() or _serve(items, work)


def _serve(items: Sequence[T], work: Callable[[T], object]) -> NoReturn:
    """Runs none of the program's own code: no signal handler, finalizer, log handler or exit function."""
    global is_worker
    try:
        is_worker = True
        gc.disable()
        logging.disable()
        signal.set_wakeup_fd(-1)
        for number in signal.valid_signals():
            if number == signal.SIGALRM or callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
        for item in items:
            signal.alarm(PATIENCE_SECONDS)
            work(item)
    finally:
        os._exit(0)
