"""Finds in a function's bytecode the chains of attributes and constant keys that it may read."""

from __future__ import annotations

import dis
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from itertools import takewhile
from types import CodeType
from typing import Any, TypeAlias

_SKIPPED = {"NOP", "EXTENDED_ARG", "PUSH_NULL", "PRECALL", "KW_NAMES", "NOT_TAKEN"}
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_PROBES = ("getattr", "hasattr")


@dataclass(frozen=True)
class Attribute:
    name: str


@dataclass(frozen=True)
class Item:
    key: Any


@dataclass(frozen=True)
class Get:
    """`.get(key)`, with or without a constant default."""

    key: Any


Step: TypeAlias = Attribute | Item | Get


class Root(Enum):
    Global = "a global or a builtin"
    Closure = "a variable of an enclosing function"
    Import = "a module that the function imports"
    Unknown = "a local variable, or the result of an expression"


@dataclass(frozen=True)
class Read:
    """`root.a["b"].c`. The function may do anything with the value at the end."""

    root: Root
    name: str
    steps: tuple[Step, ...]
    may_be_absent: bool = False  # the first step is asked for by getattr or hasattr
    is_compared: bool = False  # by == or the like
    identity_line: int | None = None  # where it meets `.dtype` or `type(...)` in `is`, a set or a dict


@dataclass(frozen=True)
class Reads:
    reads: tuple[Read, ...]
    reflects: bool  # it gets attributes by names that are not constants


@lru_cache(maxsize=1024)
def reads_of(code: CodeType) -> Reads:
    """What the code and the functions that it defines read, on any branch."""
    found: list[Read] = []
    reflects = False
    for inner, closure in _nested(code, frozenset(code.co_freevars)):
        instructions = [i for i in dis.get_instructions(inner) if i.opname not in _SKIPPED]
        found += _chains(instructions, closure)
        for name in _probed_names(instructions):
            reflects |= name is None
            found += [Read(Root.Unknown, "", (Attribute(name),), may_be_absent=True)] if name else []
        if any(i.opname == "MATCH_CLASS" for i in instructions):
            reflects = True
    return Reads(tuple(dict.fromkeys(found)), reflects)


def _nested(code: CodeType, closure: frozenset[str]) -> Iterator[tuple[CodeType, frozenset[str]]]:
    """Each piece of code, with those of its free variables that the outermost one's closure holds."""
    yield code, closure
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant, closure.intersection(constant.co_freevars))


def _chains(code: Sequence[dis.Instruction], closure: frozenset[str]) -> Iterator[Read]:
    at = 0
    while at < len(code):
        first, start = code[at], at
        if first.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            root, name = Root.Global, first.argval
        elif first.opname in ("LOAD_DEREF", "LOAD_CLASSDEREF") and first.argval in closure:
            root, name = Root.Closure, first.argval
        elif first.opname == "IMPORT_NAME":
            root, name = Root.Import, "." * code[at - 2].argval + first.argval
        elif first.opname in _ATTRIBUTES:
            root, name = Root.Unknown, ""
        else:
            at += 1
            continue
        steps: list[Step] = [Attribute(first.argval)] if root is Root.Unknown else []
        at += 1
        while root is not Root.Import and (found := _step(code[at : at + 4])):
            steps.append(found[0])
            at += found[1]
        if not _only_writes(code[at : at + 7]):
            same_line = [i for i in code[max(0, start - 8) : at + 8] if _line(i) == _line(first)]
            yield Read(
                root,
                name,
                tuple(steps),
                is_compared=any(i.opname in ("COMPARE_OP", "CONTAINS_OP") for i in same_line),
                identity_line=_line(first) if _tests_identity(code, start, at) else None,
            )


def _line(instruction: dis.Instruction) -> int | None:
    return instruction.positions.lineno if instruction.positions else None


def _is_subscript(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_SUBSCR" or instruction.argrepr == "[]"


def _step(code: Sequence[dis.Instruction]) -> tuple[Step, int] | None:
    """The step that these instructions start with, and how many it takes."""
    match [*takewhile(lambda i: not i.is_jump_target, code)]:
        case [get, key, *rest] if get.argval == "get" and key.opname == "LOAD_CONST" and _ends_a_call(rest):
            return Get(key.argval), 2
        case [first, *_] if first.opname in _ATTRIBUTES:
            return Attribute(first.argval), 1
        case [key, get, *_] if key.opname in _CONSTANTS and _is_subscript(get):
            return (Item(key.argval), 2) if isinstance(key.argval, str | int) else None
    return None


def _ends_a_call(code: Sequence[dis.Instruction]) -> bool:
    """Whether a call follows, at once or after a constant."""
    return [i.opname for i in code if i.opname not in _CONSTANTS][:1] == ["CALL"]


def _only_writes(code: Sequence[dis.Instruction]) -> bool:
    """Whether what follows a chain is `.a = ...`, `[0] = ...`, `+= 1` or `[0] += 1`.

    Such a counter changes no result unless something else reads it.
    """
    names = [
        "constant" if i.opname in _CONSTANTS else "update" if i.argrepr in ("+=", "-=") else i.opname
        for i in code
    ]
    if names[:3] == ["constant", "COPY", "COPY"] and names[4:6] == ["constant", "update"]:
        return True
    if names[:2] == ["constant", "update"]:
        return names[2] in ("STORE_GLOBAL", "STORE_DEREF", "SWAP")
    return names[:1] == ["STORE_ATTR"] or names[:2] == ["constant", "STORE_SUBSCR"]


def _tests_identity(code: Sequence[dis.Instruction], start: int, end: int) -> bool:
    """Whether `code[start:end]` meets a `.dtype` or a `type(...)` in a way that asks no `__eq__`."""

    def is_kind(at: int) -> bool:
        """Whether the expression that ends at this instruction is one of the two."""
        called = code[max(0, at - 2)]
        is_type = code[at].opname == "CALL" and (called.opname, called.argval) == ("LOAD_GLOBAL", "type")
        return is_type or (code[at].opname == "LOAD_ATTR" and code[at].argval == "dtype")

    if start and is_kind(start - 1):
        is_type = code[start - 1].opname == "CALL"
        after = (i.opname for i in code[end:] if not i.opname.startswith("LOAD_"))
        following = next(after, "")
        is_container = code[end].opname == "CONTAINS_OP"
        return is_type or is_container or following in ("IS_OP", "BUILD_SET")
    # `torch.half is x.dtype`, or `table.get(x.dtype)`
    is_first = end + 2 < len(code) and code[end].opname.startswith("LOAD_") and is_kind(end + 1)
    return is_first and (code[end + 2].opname == "IS_OP" or code[end - 1].argval == "get")


def _probed_names(code: Sequence[dis.Instruction]) -> Iterator[str | None]:
    """The name in each call of getattr or hasattr, or None where it is not a constant."""
    for at, first in enumerate(code):
        if first.opname == "LOAD_GLOBAL" and first.argval in _PROBES:
            rest = [i for i in code[at + 2 : at + 10] if i.opname not in _ATTRIBUTES]
            name, after = rest[0], rest[1:]
            default = takewhile(lambda i: i.opname != "CALL", after)
            is_whole = all(i.opname.startswith("LOAD_") for i in default)
            is_constant = name.opname == "LOAD_CONST" and isinstance(name.argval, str)
            yield name.argval if is_constant and is_whole else None
