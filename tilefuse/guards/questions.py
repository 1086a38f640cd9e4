"""Finds the tests in a traced function that would get another answer than in a plain call.

`is`, `type`, sets and dicts do not ask `__eq__`, so no traced value can answer them. Each function here takes
the operands of one such test, and returns the error's message if the trace would take the wrong branch.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilefuse.fusion.dtypes import DataType, from_library
from tilefuse.fusion.ir.instance_checks import stands_for
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ops.symbolic import Size
from tilefuse.guards.libraries import is_torch
from tilefuse.guards.state import UNKNOWN

_FOREIGN_NAME = re.compile(r"float|int\b|int\d|complex\d|bool|half|double|torch")
SAME_ARGUMENT = "`is` cannot tell that one tensor was passed twice. Pass it once, or pass a flag."
_TRACED = (TensorView, Size)


@dataclass(frozen=True)
class Display:
    """A tuple, list, set or dict that the code has just built, by the keys that are known."""

    keys: Sequence[Any]
    is_hashed: bool


class _DtypeText:
    """The result of `str(x.dtype)` or of `x.dtype.name`."""


def text_of(value: object) -> Any:
    return _DtypeText() if type(value) is DataType else UNKNOWN


def _is_foreign_dtype(value: object) -> bool:
    is_numpy = isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic))
    return (is_numpy or is_torch(value, "dtype")) and from_library(value) is not None


def equality(*operands: Any) -> str | None:
    for own, other in (operands, operands[::-1]):
        is_plain_class = (
            other is float or other is int or (isinstance(other, type) and hasattr(other, "__array__"))
        )
        if (
            isinstance(own, type)
            and issubclass(own, _TRACED)
            and is_plain_class
            and not issubclass(other, _TRACED)
        ):
            return f"type() of a traced value is {own.__name__}, and never {other.__name__}. Use isinstance."
        if type(own) is _DtypeText and type(other) is str and _FOREIGN_NAME.search(other):
            return (
                f"a traced tensor's dtype is a DataType, whose name is never {other!r}. Compare with a dtype."
            )
    return None


def identity(*operands: Any) -> str | None:
    for own, other in (operands, operands[::-1]):
        if type(own) is DataType and _is_foreign_dtype(other):
            return (
                f"a traced tensor's dtype is a DataType, which `is`, a set or a dict never takes for "
                f"{other}. Compare with ==, or use tilefuse.{from_library(other)!r}."
            )
    return equality(*operands)


def are_inputs(a: Any, b: Any) -> bool:
    """Whether these are two arguments, of which only each call can tell whether they are one object."""
    return a is not b and all(type(tv) is TensorView and tv.definition is None for tv in (a, b))


def lookup(container: Any, key: Any) -> str | None:
    if type(container) is _DtypeText:
        return equality(container, key)
    if type(key) not in (DataType, _DtypeText, type, *_TRACED) and not isinstance(key, type):
        return None
    if type(container) is Display:
        keys, is_hashed = container.keys, container.is_hashed
    elif isinstance(container, dict | set | frozenset | tuple | list):
        keys, is_hashed = list(container), not isinstance(container, tuple | list)
    else:
        return None
    if any(each is key for each in keys):
        return None
    if is_hashed and type(key) is TensorView and any(type(each) in (int, float) for each in keys):
        return "a float argument or a tensor has no value while it is traced, so no set or dict can find it."
    return next(filter(None, ((identity if is_hashed else equality)(key, each) for each in keys)), None)


def call(function: Any, arguments: Sequence[Any]) -> str | None:
    if len(arguments) < 2:
        return None
    value, question = arguments[:2]
    if function is isinstance and type(value) is DataType and isinstance(question, type):
        is_foreign = question is np.dtype or (question.__module__, question.__name__) == ("torch", "dtype")
        return "a traced tensor's dtype is a DataType. Compare it with ==." if is_foreign else None
    is_shape = type(value) is tuple and any(type(size) is Size for size in value)
    if function is isinstance and is_shape and getattr(question, "__module__", None) == "torch":
        return "a traced tensor's shape is a plain tuple. Test for `tuple`."
    is_probe = function is hasattr or (function is getattr and len(arguments) == 3)
    kind = stands_for(value) if is_probe and type(value) is TensorView and type(question) is str else None
    if kind is None or hasattr(kind, question) == (question in vars(value) or hasattr(TensorView, question)):
        return None
    return (
        f"a traced {kind.__name__} cannot tell whether it has `{question}`. Use isinstance, or ask outside "
        "the function and pass the answer."
    )
