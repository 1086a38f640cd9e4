"""Cubins by their source: kept in memory and on disk, and compiled on threads while the caller goes on."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextvars import ContextVar
from functools import lru_cache

from tilefuse.fusion.ir.fingerprint import digest
from tilefuse.runtime import nvrtc, progress, store
from tilefuse.runtime.nvrtc import Binary


def entry_key(source: str, arch: str) -> str:
    return digest(nvrtc.version(), nvrtc.OPTIONS, arch, source)


def load_or_compile(source: str, arch: str) -> Binary:
    key = entry_key(source, arch)
    with contextlib.suppress(KeyError, ValueError):
        found = store.KERNELS.load(key) or {}
        return Binary(found["cubin"], found["ptx"].decode(), found["log"].decode())
    compiled = nvrtc.compile_source(source, arch)
    store.KERNELS.save(key, {"cubin": compiled.cubin, "ptx": compiled.ptx, "log": compiled.log})
    return compiled


binary = lru_cache(maxsize=256)(load_or_compile)


class Batch:
    """Kernels that NVRTC is compiling, each on a thread of its own.

    NVRTC cannot be interrupted. The threads are daemons, so Ctrl-C stops the wait and the process at once.
    """

    def __init__(self) -> None:
        self.futures: dict[tuple[str, str], Future[Binary]] = {}
        self._cores = threading.Semaphore(os.cpu_count() or 1)

    def start(self, source: str, arch: str) -> Future[Binary]:
        if (source, arch) not in self.futures:
            future = self.futures[source, arch] = Future()
            threading.Thread(
                target=self._build, args=(future, source, arch), name="nvrtc", daemon=True
            ).start()
        return self.futures[source, arch]

    def _build(self, future: Future[Binary], source: str, arch: str) -> None:
        with self._cores:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(binary(source, arch))
                except Exception as error:
                    future.set_exception(error)

    def cancel(self) -> None:
        """Drops the kernels that have not been started."""
        for future in self.futures.values():
            future.cancel()


_batch: ContextVar[Batch | None] = ContextVar("batch", default=None)


@contextlib.contextmanager
def batch() -> Iterator[Batch]:
    """Waits at its end for all that was started in it, unless it lies within another batch."""
    if (outer := _batch.get()) is not None:
        yield outer
        return
    token = _batch.set(own := Batch())
    try:
        yield own
        for done, future in enumerate(own.futures.values()):
            progress.update(f"NVRTC has compiled {done} of {len(own.futures)} kernels")
            future.result()
    finally:
        _batch.reset(token)
        own.cancel()
