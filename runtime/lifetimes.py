"""Keeps memory alive until the kernels or the CUDA graph that use it have ended, without waiting for them."""

from __future__ import annotations

import atexit
import ctypes
import threading
import time
import weakref
from collections import deque
from functools import cache

from cuda.bindings import driver as cu

from tilefuse.runtime import driver

_SEMAPHORE_BYTES = 32  # sizeof(sem_t) on Linux
_EVENT_POLL_SECONDS = 0.002  # a producer that has run out of memory may be waiting for it
_GRAPH_POLL_SECONDS = 0.1  # a graph can live as long as the process


class _QueuedWork:
    """What a stream holds now."""

    def __init__(self, stream: int) -> None:
        self._event = driver.record_event(stream)
        weakref.finalize(self, cu.cuEventDestroy, self._event).atexit = False

    def has_ended(self) -> bool:
        # Any other error is a kernel's fault, after which nothing runs.
        return bool(cu.cuEventQuery(self._event)[0] != cu.CUresult.CUDA_ERROR_NOT_READY)


@cache
def _libc() -> ctypes.PyDLL:
    libc = ctypes.PyDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    return libc


class Graph:
    """A CUDA graph, which ends once its clones and executables are destroyed and their launches are over.

    The driver then runs the destructor of a user object. Ours is `sem_post`, because a Python callback could
    deadlock on the interpreter's lock, or be called after the interpreter has exited.
    """

    def __init__(self, handle: object) -> None:
        libc, user_object = _libc(), ctypes.c_void_p()
        self._semaphore = ctypes.c_void_p(libc.malloc(_SEMAPHORE_BYTES))
        libc.sem_init(self._semaphore, 0, 0)
        create = driver.entry_point("cuUserObjectCreate", 5)
        flags = int(cu.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
        if status := create(ctypes.byref(user_object), self._semaphore, libc.sem_post, 1, flags):
            raise driver.failure("cuUserObjectCreate", status)
        move = int(cu.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
        driver.call(cu.cuGraphRetainUserObject, handle, user_object.value, 1, move)
        weakref.finalize(self, _free_if_posted, self._semaphore).atexit = False

    def has_ended(self) -> bool:
        return _is_posted(self._semaphore)


def _is_posted(semaphore: ctypes.c_void_p) -> bool:
    count = ctypes.c_int()
    _libc().sem_getvalue(semaphore, ctypes.byref(count))
    return count.value > 0


def _free_if_posted(semaphore: ctypes.c_void_p) -> None:
    if _is_posted(semaphore):  # or else the driver has yet to write to it
        _libc().free(semaphore)


_GRAPHS: weakref.WeakValueDictionary[int, Graph] = weakref.WeakValueDictionary()  # by the id of their capture


def graph_of(stream: int) -> Graph:
    """The graph that this stream is being captured into."""
    status, _, capture, handle, *_ = cu.cuStreamGetCaptureInfo(stream)
    if status:
        raise driver.failure("cuStreamGetCaptureInfo", int(status))
    if (graph := _GRAPHS.get(int(capture))) is None:
        graph = _GRAPHS[int(capture)] = Graph(handle)
    return graph


class _Keeper:
    """Drops objects once their user has ended. A thread of its own does so when the program is idle."""

    def __init__(self) -> None:
        self._for_work: deque[tuple[_QueuedWork, object]] = deque()  # oldest first
        self._for_graphs: dict[Graph, list[object]] = {}
        self._dropping = threading.Lock()
        self._has_more = threading.Event()
        threading.Thread(target=self._watch, name="tilefuse-keeper", daemon=True).start()
        # Python kills the thread at exit, which must not happen inside another library's deleter.
        atexit.register(self._dropping.acquire, timeout=1)

    def keep_for_work(self, work: _QueuedWork, objects: object) -> None:
        if self._dropping.acquire(blocking=False):  # so that a busy caller cannot outrun the thread
            try:
                self._drop_for_work()
            finally:
                self._dropping.release()
        self._for_work.append((work, objects))
        self._has_more.set()

    def keep_for_graph(self, graph: Graph, objects: object) -> None:
        self._for_graphs.setdefault(graph, []).append(objects)
        self._has_more.set()

    def _drop_for_work(self) -> None:
        with driver.outside_capture():
            while self._for_work and self._for_work[0][0].has_ended():
                self._for_work.popleft()

    def _drop_for_graphs(self) -> None:
        for graph in list(self._for_graphs):
            if graph.has_ended():
                with driver.outside_capture():
                    del self._for_graphs[graph]

    def _watch(self) -> None:
        while True:
            if not self._for_work:
                self._has_more.wait(_GRAPH_POLL_SECONDS if self._for_graphs else None)
                self._has_more.clear()
            time.sleep(_EVENT_POLL_SECONDS)
            with self._dropping:
                self._drop_for_work()
                self._drop_for_graphs()


_keeper = cache(_Keeper)


def keep_until_done(objects: object, stream: int) -> None:
    """Keep the objects until the stream has run what it holds now. Its card must be current."""
    _keeper().keep_for_work(_QueuedWork(stream), objects)


def keep_with_graph(objects: object, stream: int) -> None:
    """Keep the objects as long as the graph that the stream is being captured into."""
    _keeper().keep_for_graph(graph_of(stream), objects)
