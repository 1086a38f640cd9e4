"""Finds the trace that serves a call, or makes one, and keeps their number bounded."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeAlias, TypeVar

from tilefuse.arguments import Argument, describe, read
from tilefuse.fusion.errors import DefinitionError, InputError, warn_user
from tilefuse.fusion.index.expr import Var
from tilefuse.guards.values import identities, is_weak
from tilefuse.guards.watcher import Watcher
from tilefuse.runtime.progress import logger
from tilefuse.specialization import Specialization
from tilefuse.tracing import Call, Source, Trace, mismatch

MAX_TRACES = 256  # of one function, for each set of living objects among its arguments
MAX_PREPARED_CALLS = 4096  # a few KiB of host memory each; enough for every token count of a server
_TRACES_BEFORE_A_WARNING = 8

T = TypeVar("T", bound=Trace)
P = TypeVar("P")
Key: TypeAlias = tuple[tuple[str, Hashable], ...]  # each argument's name, and what a trace knows of it


class Traces(Generic[T]):
    """The traces of one definition. `forget` is told of each that is dropped."""

    def __init__(
        self,
        source: Source,
        make: Callable[[Source, Call, Sequence[Argument], Sequence[Specialization]], T],
        forget: Callable[[T], None] = lambda trace: None,
    ) -> None:
        self._source, self._make, self._forget = source, make, forget
        self._lock = threading.RLock()
        self._known: dict[Key, list[T]] = {}  # newest first
        self._by_objects: dict[tuple[Any, ...], dict[T, Key]] = {}  # oldest first
        self._latest: Key = ()
        self._dropped = 0
        self._causes: Counter[str] = Counter()

    @property
    def is_churning(self) -> bool:
        """Whether traces come and go without end, so that their kernels must not stay on the card."""
        return self._dropped > MAX_TRACES // 4

    def find(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[T, list[Argument], dict[Var, int]]:
        """Returns a trace that serves the call, with the call's run-time inputs and their sizes."""
        call = Call(args, kwargs, self._source.names(args, kwargs))
        inputs: list[Argument] = []
        specializations = []

        def specialize(name: str, value: Any) -> object:
            inputs.append(describe(name, value))
            specializations.append(self._source.specialize(len(inputs) - 1, inputs[-1]))
            return specializations[-1]

        key = _key(call.with_inputs(specialize))
        with self._lock:
            try:
                for trace in self._known.get(key, ()):
                    if not trace.is_stale() and (sizes := trace.bind(inputs)) is not None:
                        return trace, inputs, sizes
            except DefinitionError as error:
                raise mismatch(error, inputs) from None
            self._count_cause(key)
            logger.info("%s: tracing, because %s", self._source.name, self._reason(key))
            trace = self._trace(key, call, inputs, specializations)
            sizes = trace.bind(inputs)
            assert sizes is not None, "a trace holds for the sizes that it was made with"
            self._source.is_known_valid = True
            self._add(key, trace)
            return trace, inputs, sizes

    def _trace(self, key: Key, call: Call, inputs: list[Argument], known: list[Specialization]) -> T:
        if self._source.function is None:
            return self._make(self._source, call, inputs, known)
        watcher = Watcher(self._source.function, key, (call.args, call.kwargs))
        trace = self._make(self._source, replace(call, watching=watcher.watching), inputs, known)
        trace.is_stale = watcher.state.finish()
        return trace

    def _add(self, key: Key, trace: T) -> None:
        self._known.setdefault(key, []).insert(0, trace)
        group = self._by_objects.setdefault(tuple(filter(is_weak, identities(key))), {})
        group[trace], self._latest = key, key
        dropped = [(oldest, group.pop(oldest)) for oldest in list(group)[:-MAX_TRACES]]
        for objects in [objects for objects in self._by_objects if any(get() is None for get in objects)]:
            dropped += self._by_objects.pop(objects).items()
        self._dropped += len(dropped)
        for old, old_key in dropped:
            self._known[old_key].remove(old)
            if not self._known[old_key]:
                del self._known[old_key]
            self._forget(old)

    def _reason(self, key: Key) -> str:
        """Why no trace serves the call."""
        if earlier := self._known.get(key):
            state = earlier[0].is_stale()
            return f"`{state}` has changed" if state else "the sizes break what its earlier traces assumed"
        before = dict(self._latest)
        if changed := [f"`{name}`" for name, now in key if name and before and before.get(name) != now]:
            return f"{', '.join(changed)} differs from the last trace's in value, dtype, rank or layout"
        return "the number of arguments is new" if before else "this is its first call"

    def _count_cause(self, key: Key) -> None:
        """Warns once for each argument or state that keeps causing new traces."""
        for cause in self._causes_of(key):
            self._causes[cause] += 1
            if self._causes[cause] == _TRACES_BEFORE_A_WARNING:
                warn_user(f"{self._source.name} is compiled again and again, because {cause}")

    def _causes_of(self, key: Key) -> list[str]:
        if self._source.function is None:
            return []
        if earlier := self._known.get(key):
            state = earlier[0].is_stale()
            advice = "Pass a value that varies as an argument: a float or a 0-d tensor."
            return [f"`{state}` changes from call to call. {advice}"] if state else []
        before = dict(self._latest)
        return [
            f"the argument `{name}` changes, and it is part of the specialization. Pass a number that "
            "varies as a float or a 0-d tensor, take a size from a tensor's shape, and make an object "
            "or a function once, outside the loop."
            for name, now in key
            if name in before and _constants(before[name]) != _constants(now)
            if not _are_living_objects(before[name])
        ]


def _constants(part: Any) -> list[Any]:
    return [item for item in part if not isinstance(item, Specialization)]


def _are_living_objects(part: Hashable) -> bool:
    """Whether an argument is one of several lasting objects, such as the layers of a model."""
    objects = list(identities(part))
    return bool(objects) and all(get() is not None for get in objects)


def _key(call: Call) -> Key:
    parts = []
    for name, value in (*zip(call.names, call.args, strict=True), *call.kwargs.items()):
        try:
            parts.append((name, read([value], {})[0]))
        except TypeError as error:
            raise InputError(
                f"{name} is not a tensor or a float, so it is part of the specialization and must be "
                f"hashable ({error})."
            ) from None
    return (*parts, ("", (len(call.args),)))


def remember(table: dict[Any, Any], key: object, value: object, limit: int) -> None:
    """Adds an entry, for which the oldest makes room. Tracking use instead would slow every warm call."""
    if key not in table and len(table) >= limit:
        del table[next(iter(table))]
    table[key] = value


class PreparedCalls(Generic[P]):
    """What warm calls run, by the key of their arguments. Each key has one for each state that it has met."""

    def __init__(self) -> None:
        self.table: dict[Hashable, tuple[tuple[Trace, P], ...]] = {}

    def get(self, key: Hashable) -> P | None:
        for trace, prepared in self.table.get(key, ()):
            if not trace.is_stale():
                return prepared
        return None

    def add(self, key: Hashable, trace: Trace, prepared: P) -> None:
        remember(self.table, key, ((trace, prepared), *self.table.get(key, ())), MAX_PREPARED_CALLS)

    def forget(self, trace: Trace) -> None:
        for key, entries in list(self.table.items()):
            if kept := tuple(entry for entry in entries if entry[0] is not trace):
                self.table[key] = kept
            else:
                del self.table[key]
