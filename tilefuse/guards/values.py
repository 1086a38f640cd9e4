"""Compares Python values as a trace sees them: 2 is not 2.0, 0.0 is not -0.0, and NaN is NaN."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterator
from enum import Enum
from types import MemberDescriptorType, MethodType
from typing import Any

import numpy as np

_EXACT = frozenset({type(None), bool, int, str, bytes})
_INEXACT = (float, complex, np.inexact)


class Held:
    """Stands in for a weak reference where Python allows none, or would ask the object's `__eq__`."""

    __slots__ = ("_get", "_id")

    def __init__(self, value: object) -> None:
        self._id = id(value)
        self._get: Callable[[], Any] = weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value

    def __call__(self) -> Any:
        return self._get()

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Held) and self() is other() is not None


def identity(value: object) -> Callable[[], Any]:
    """A key for this very object, which does not keep it alive. Calling the key gives the object, or None."""
    kind = type(value)
    return weakref.ref(value) if kind.__weakrefoffset__ and kind.__eq__ is object.__eq__ else Held(value)


def is_plain(value: object) -> bool:
    """Whether the value is immutable and holds no other object."""
    return type(value) in _EXACT or isinstance(value, (int, str, bytes, np.generic, *_INEXACT))


def has_identity(value: object) -> bool:
    """Whether the object equals only itself."""
    return type(value).__eq__ is object.__eq__ or isinstance(value, Enum | type)


def attributes(value: object) -> dict[str, Any]:
    """What the instance itself holds, in its dict and its slots."""
    found = {}
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if isinstance(slot, MemberDescriptorType) and hasattr(value, name):
                found[name] = slot.__get__(value)
    try:
        return found | dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return found


def constant_key(value: Any, depth: int = 8) -> Any:
    """A key that is equal for two constants only if a trace cannot tell them apart.

    An object that equals only itself is in it as its `identity`. Guards watch what such an object holds.
    """
    kind = type(value)
    if kind in _EXACT:
        return kind, value
    if isinstance(value, _INEXACT):
        return kind, repr(value)
    if isinstance(value, Enum):
        return value
    if has_identity(value) or not depth:
        return identity(value)
    if isinstance(value, MethodType):
        return identity(value.__func__), identity(value.__self__)
    parts: Any = attributes(value)
    if isinstance(value, tuple | list | frozenset | set):
        parts |= dict(enumerate(value))
    elif isinstance(value, dict):
        parts |= dict(enumerate(value.items()))
    elif hasattr(kind, "__array__") and not is_plain(value):
        return identity(value)
    elif is_plain(value) or not parts:
        return (kind, value) if isinstance(value, Hashable) else identity(value)
    return kind, tuple((name, constant_key(part, depth - 1)) for name, part in parts.items())


def identities(key: Hashable) -> Iterator[Callable[[], Any]]:
    """The objects that a key names."""
    if isinstance(key, weakref.ref | Held):
        yield key
    elif isinstance(key, tuple):
        for part in key:
            yield from identities(part)


def kinds(key: Hashable) -> Iterator[type]:
    """The classes of the values in a key, and of its enums."""
    if isinstance(key, type | Enum):
        yield key if isinstance(key, type) else type(key)
    elif isinstance(key, tuple):
        for part in key:
            yield from kinds(part)


def same(a: Any, b: Any) -> bool:
    """Whether two plain values, or two values of a library that compares them by value, are the same."""
    return type(a) is type(b) and (repr(a) == repr(b) if isinstance(a, _INEXACT) else bool(a == b))


def all_same(values: Any, known: tuple[Any, ...]) -> bool:
    now = tuple(values)
    return len(now) == len(known) and all(a is b or same(a, b) for a, b in zip(now, known, strict=True))
