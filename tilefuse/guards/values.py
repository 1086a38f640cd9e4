"""Compares Python values as a trace sees them: 2 is not 2.0, 0.0 is not -0.0, and NaN is NaN."""

from __future__ import annotations

import inspect
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from enum import Enum
from types import FunctionType, MemberDescriptorType, MethodType
from typing import Any

import numpy as np

ABSENT: Any = object()
COMPUTED: Any = object()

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


def is_weak(key: Callable[[], Any]) -> bool:
    """Whether an `identity` lets its object die."""
    return not isinstance(key, Held) or isinstance(key._get, weakref.ref)


def is_plain(value: object) -> bool:
    """Whether the value is immutable and holds no other object."""
    return type(value) in _EXACT or issubclass(type(value), (int, str, bytes, np.generic, *_INEXACT))


def has_identity(value: object) -> bool:
    """Whether the object equals only itself."""
    return type(value).__eq__ is object.__eq__ or isinstance(value, Enum | type)


def attributes(value: object) -> dict[str, Any]:
    """What the instance itself holds, in its dict and its slots."""
    found = {}
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if isinstance(slot, MemberDescriptorType):
                with suppress(AttributeError):  # it is empty
                    found[name] = slot.__get__(value)
    return found | dict(own_dict(value))


def has_plain_lookup(value: object) -> bool:
    """Whether finding an attribute that exists runs no `__getattribute__` written in Python."""
    return not isinstance(type(value).__getattribute__, FunctionType)


def stored_attribute(value: Any, name: str) -> Any:
    """The attribute, ABSENT, or COMPUTED if it takes Python code to tell. No such code is run."""
    found = inspect.getattr_static(value, name, ABSENT)
    if type(value) is super or isinstance(value, threading.local):  # their own lookup is written in C
        owner = value.__self_class__ if type(value) is super else type(value)  # type: ignore[attr-defined]
        is_computed = isinstance(inspect.getattr_static(owner, name, None), property)
        return COMPUTED if is_computed else getattr(value, name, ABSENT)
    get = getattr(type(found), "__get__", None)
    if found is ABSENT or get is None or (not isinstance(value, type) and own_dict(value).get(name) is found):
        return found
    is_own_property = isinstance(found, property) and isinstance(value, type) and hasattr(type(value), name)
    if isinstance(get, FunctionType) or (
        isinstance(found, property) and (is_own_property or not isinstance(value, type))
    ):
        return COMPUTED
    try:
        return (type if isinstance(value, type) else object).__getattribute__(value, name)
    except Exception:  # an empty slot, or a getter in C that fails as it will for the function
        return ABSENT


def own_dict(value: object) -> dict[str, Any]:
    try:
        found: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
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


def keyed_by_value(value: Any, depth: int = 10) -> Iterator[Any]:
    """The objects in an argument whose every part is in its `constant_key`."""
    if is_plain(value) or has_identity(value) or hasattr(type(value), "__array__") or not depth:
        return
    if not isinstance(value, MethodType):
        yield value
        items = (
            value.items()
            if isinstance(value, dict)
            else value
            if isinstance(value, tuple | list | frozenset | set)
            else ()
        )
        for part in (*attributes(value).values(), *items):
            yield from keyed_by_value(part, depth - 1)


def identities(key: Hashable) -> Iterator[Callable[[], Any]]:
    """The objects that a key names."""
    if isinstance(key, weakref.ref | Held):
        yield key
    elif isinstance(key, tuple):
        for part in key:
            yield from identities(part)


def same(a: Any, b: Any) -> bool:
    """Whether two plain values, or two values of a library that compares them by value, are the same."""
    return type(a) is type(b) and (repr(a) == repr(b) if isinstance(a, _INEXACT) else bool(a == b))


def all_same(values: Any, known: tuple[Any, ...]) -> bool:
    now = tuple(values)
    return len(now) == len(known) and all(a is b or same(a, b) for a, b in zip(now, known, strict=True))
