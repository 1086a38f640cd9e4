"""Follows a function's reads through live objects, and guards each value that it reaches.

A chain such as `CONFIG.sizes["head"]` is guarded link by link, so the other entries may change. The value at
its end escapes: the code may pass it anywhere. An escaped container is guarded whole, an escaped function is
followed in turn, and an escaped object meets every chain whose root is unknown, such as `self.scale`.
Nothing of the user's is called, so a property is followed as a function is.
"""

from __future__ import annotations

import builtins
import functools
import importlib.util
import inspect
import re
import sys
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from enum import Enum
from types import FunctionType, MethodType, ModuleType
from typing import Any

from tilefuse.fusion.dtypes import from_library
from tilefuse.fusion.errors import DefinitionError, Location
from tilefuse.guards import libraries, values
from tilefuse.guards.bytecode import Attribute, Item, Read, Root, Step, reads_of
from tilefuse.guards.guards import ABSENT, Guards

_CONTAINERS = (dict, list, tuple, set, frozenset, deque)
# A trace does not run these for an object that it only reads.
_UNCALLED = re.compile(r"__(repr|del|hash|(set|del)(attr|item)|[gs]etstate|reduce(_ex)?|(deep)?copy)__")
_CONSTRUCTORS = frozenset({"__new__", "__init__", "__post_init__"})
_MODULE_STATE = ("forward", "training", "_modules", "_forward_hooks", "_forward_pre_hooks")


@dataclass(frozen=True)
class _Node:
    """A value, the variable that holds it in the guards, and how the user would write it."""

    value: Any
    variable: str
    label: str


class Reach:
    """The state that `function` may read, given the name and the `constant_key` of each argument."""

    def __init__(self, function: Callable[..., Any], arguments: Sequence[tuple[str, Hashable]]) -> None:
        self._guards = Guards()
        self._nodes: dict[tuple[str, Any], _Node] = {}  # by the variable of the owner, and the step from it
        self._escaped: dict[int, _Node] = {}
        self._objects: list[_Node] = []  # those of the escaped that have attributes
        self._chains: dict[Read, None] = {}  # whose root is unknown
        self._work: deque[Callable[[], None]] = deque()
        self._tensors: dict[int, _Node] = {}
        self._generators: list[tuple[Callable[[], object], object, str]] = []
        self._identity_tests: list[tuple[Any, Location]] = []
        self._reflects = self._misses_attributes = False
        self._escape(self._held(function, getattr(function, "__name__", "self")))
        for name, key in arguments:
            for get in values.identities(key):
                self._escape(_Node(get(), self._guards.bind(f"{self._guards.constant(get)}()", name), name))
            for kind in values.kinds(key):
                if not libraries.is_library(kind):
                    self._escape(self._held(kind, kind.__name__), constructs=False)
        while self._work:
            self._work.popleft()()
        self._refuse_identity_tests()

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """For the run of the function, which shows whether it reads tensors' elements or draws numbers."""
        with libraries.noting_tensor_reads(self._read_tensor) if self._tensors else nullcontext():
            yield
        for state, before, label in self._generators:
            if state() != before:
                self._guards.require("False", label)

    def compile(self) -> Callable[[], str | None]:
        return self._guards.compile()

    # Single values

    def _held(self, value: object, label: str) -> _Node:
        return _Node(value, self._guards.constant(value), label)

    def _child(self, owner: str, step: object, expression: str, label: str, get: Callable[[], Any]) -> _Node:
        """Reads a value and guards it, once for each owner and step."""
        if (node := self._nodes.get((owner, step))) is None:
            value = get()
            node = self._nodes[owner, step] = _Node(value, self._guards.bind(expression, label), label)
            self._guards.require(self._condition(node, is_kept=get() is value), label)
        return node

    def _condition(self, node: _Node, *, is_kept: bool) -> str:
        """What must hold of the value itself. It keeps alive no object that may hold a user's data."""
        value, name, constant = node.value, node.variable, self._guards.constant
        if value is ABSENT or isinstance(value, ModuleType | Enum | type):
            return f"{name} is {constant(value)}"
        has_kind = f"type({name}) is {constant(type(value))}"
        if isinstance(value, (*_CONTAINERS, MethodType)):
            return has_kind
        is_opaque = libraries.is_library(value) and not values.attributes(value) and not _is_array(value)
        if values.is_plain(value) or (is_opaque and not values.has_identity(value) and not callable(value)):
            known = constant(value)
            return f"{name} is {known} or same({name}, {known})"
        if not is_kept:
            return has_kind
        if type(value).__weakrefoffset__:
            return f"{name} is {constant(weakref.ref(value))}() is not None"
        if not values.attributes(value):
            return f"{name} is {constant(value)}"
        return f"id({name}) == {id(value)} and {has_kind}"

    def _attribute(self, owner: _Node, name: str, *, may_be_absent: bool = False) -> _Node:
        expression = f"getattr({owner.variable}, {name!r}, ABSENT)"
        if not may_be_absent and name.isidentifier():
            expression = f"{owner.variable}.{name}"
        get = functools.partial(getattr, owner.value, name, ABSENT)
        return self._child(owner.variable, Attribute(name), expression, f"{owner.label}.{name}", get)

    def _entry(self, owner: _Node, key: object, label: str) -> _Node:
        """An entry of a dict, which may be absent."""
        known = self._guards.constant(key)
        expression = (
            f"{owner.variable}[{known}]" if key in owner.value else f"{owner.variable}.get({known}, ABSENT)"
        )
        return self._child(owner.variable, Item(key), expression, label, lambda: owner.value.get(key, ABSENT))

    def _derived(self, owner: _Node, function: Callable[[Any], Any], label: str) -> _Node:
        expression = f"{self._guards.constant(function)}({owner.variable})"
        return self._child(owner.variable, function, expression, label, lambda: function(owner.value))

    # Chains

    def _follow(self, node: _Node, read: Read, steps: Sequence[Step], where: Location | None = None) -> None:
        for n, step in enumerate(steps):
            value, may_be_absent = node.value, read.may_be_absent or self._misses_attributes
            if libraries.is_ours(value) and isinstance(value, ModuleType | type):
                return
            if isinstance(step, Attribute) and step.name in libraries.WRITERS and type(value) in _CONTAINERS:
                return
            following = self._step(node, step, may_be_absent)
            if following is None:
                rest = steps[n + 1 :]
                first = next((i for i, later in enumerate(rest) if isinstance(later, Attribute)), len(rest))
                self._meet(Read(Root.Unknown, "", tuple(rest[first:]), is_compared=read.is_compared))
                if not isinstance(step, Item):
                    self._meet(
                        Read(Root.Unknown, "", (step if isinstance(step, Attribute) else Attribute("get"),))
                    )
                break
            node = following
        if where is not None:
            self._identity_tests.append((node.value, where))
        if read.is_compared and not libraries.is_library(node.value):
            self._follow_method(node, "__eq__")
        self._escape(node)

    def _step(self, node: _Node, step: Step, may_be_absent: bool) -> _Node | None:
        """The next value of a chain. None if it takes running the user's code, or says too little."""
        value = node.value
        if not isinstance(step, Attribute):
            label = f"{node.label}[{step.key!r}]"
            if type(value) is dict:
                return self._entry(node, step.key, label)
            if type(value) in (list, tuple) and isinstance(step.key, int) and abs(step.key) < len(value):
                expression = f"{node.variable}[{step.key}]"
                return self._child(node.variable, step, expression, label, lambda: value[step.key])
            return None
        if _is_array(value):
            return self._attribute(node, step.name) if step.name in libraries.ARRAY_METADATA else None
        if value is ABSENT or values.is_plain(value) or type(value) in _CONTAINERS:
            return None
        found = inspect.getattr_static(value, step.name, ABSENT)
        if isinstance(found, property | functools.cached_property) and not isinstance(value, type):
            getter = found.fget if isinstance(found, property) else found.func
            if not libraries.is_library(getter):
                self._follow_method(node, step.name)
                return None
        has_hook = found is ABSENT and _has_own_method(value, "__getattr__")
        is_descriptor = hasattr(type(found), "__get__") and not libraries.is_library(type(found))
        if is_descriptor:
            self._follow_method(node, step.name)
        if has_hook or is_descriptor:
            return None
        try:
            is_there = hasattr(value, step.name)
        except Exception:  # the function would fail there too, so it is not what the chain means
            return None
        return (
            self._attribute(node, step.name, may_be_absent=not is_there)
            if is_there or may_be_absent
            else None
        )

    def _meet(self, read: Read) -> None:
        """Adds a chain whose root may be any object that escapes."""
        if read.steps and read not in self._chains:
            self._chains[read] = None
            self._work.extend(functools.partial(self._try, node, read) for node in self._objects)

    def _try(self, node: _Node, read: Read) -> None:
        step = read.steps[0]
        assert isinstance(step, Attribute)
        is_module = isinstance(node.value, ModuleType)
        if is_module and step.name not in vars(node.value):  # asking may import, or warn
            return
        if step.name == "__dict__":
            self._reflect()
        elif not step.name.startswith("__") or step.name == "__class__":
            self._follow(node, read, read.steps)
        # `super().method` is another class's.
        for kind in () if is_module else type(node.value).__mro__[1:]:
            if isinstance(vars(kind).get(step.name), FunctionType | property) and not libraries.is_library(
                kind
            ):
                self._escape(self._member(kind, step.name))

    # Values that the code may use in any way

    def _escape(self, node: _Node, *, constructs: bool = True) -> None:
        if id(node.value) not in self._escaped and node.value is not ABSENT:
            self._escaped[id(node.value)] = node
            self._work.append(functools.partial(self._open, node, constructs))
        elif isinstance(node.value, _CONTAINERS) and (first := self._escaped[id(node.value)]) is not node:
            self._guards.require(
                f"{node.variable} is {first.variable}", node.label
            )  # whose items are guarded

    def _open(self, node: _Node, constructs: bool) -> None:
        value = node.value
        if values.is_plain(value) and libraries.is_library(type(value)):
            return
        if _is_array(value):
            self._open_array(node)
            return
        if isinstance(value, (*_CONTAINERS, Mapping, Set)) or libraries.is_torch(value, "Size"):
            self._open_container(node)
            if type(value) in _CONTAINERS:
                return
        if isinstance(value, FunctionType) and not libraries.is_library(value):
            self._open_function(node)
        if libraries.is_library(value):
            self._open_library_object(node)
        if libraries.is_torch(value, "nn.Module"):
            for name in _MODULE_STATE:
                self._escape(self._attribute(node, name))
        if inspect.getattr_static(value, "__wrapped__", None) is not None and not isinstance(value, type):
            self._escape(self._attribute(node, "__wrapped__"))
        if libraries.is_ours(value) or (libraries.is_library(value) and callable(value) and _is_code(value)):
            return
        self._open_special_methods(node, constructs)
        self._objects.append(node)
        self._work.extend(functools.partial(self._try, node, read) for read in self._chains)
        if self._reflects:
            self._open_attributes(node)

    def _open_array(self, node: _Node) -> None:
        for name in ("shape", "dtype"):
            self._escape(self._attribute(node, name))
        if libraries.is_torch(node.value, "Tensor"):  # reading one on a card waits, so only if the trace does
            self._tensors[id(node.value)] = node
        else:
            self._derived(node, libraries.contents, node.label)

    def _read_tensor(self, tensor: object) -> None:
        if node := self._tensors.pop(id(tensor), None):
            self._derived(node, libraries.contents, node.label)

    def _open_container(self, node: _Node) -> None:
        container, guards = node.value, self._guards
        base = next((kind for kind in _CONTAINERS if isinstance(container, kind)), None)
        if base is None and not libraries.is_library(container):  # its methods are followed instead
            return
        kind = guards.constant(type(container) if libraries.is_library(container) else base)
        is_mapping = isinstance(container, Mapping)
        for way in ("keys", "values") if is_mapping else ("__iter__",):
            method = getattr(type(container) if libraries.is_library(container) else base, way)
            items, expression = tuple(method(container)), f"{kind}.{way}({node.variable})"
            if all(values.is_plain(item) and libraries.is_library(type(item)) for item in items):
                guards.require(f"all_same({expression}, {guards.constant(items)})", node.label)
                continue
            listed = guards.bind(f"tuple({expression})", node.label)
            guards.require(f"len({listed}) == {len(items)}", node.label)
            keys = tuple(container) if way == "values" else range(len(items))
            for n, key in enumerate(keys):
                get = functools.partial(items.__getitem__, n)
                self._escape(self._child(listed, n, f"{listed}[{n}]", f"{node.label}[{key!r:.40}]", get))

    def _open_function(self, node: _Node) -> None:
        function, guards = node.value, self._guards
        code = function.__code__
        guards.require(f"{node.variable}.__code__ is {guards.constant(code)}", node.label)
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._escape(self._attribute(node, name))
        scope = self._held(function.__globals__, "globals()")
        scope = self._nodes.setdefault(("globals", id(scope.value)), scope)
        found = reads_of(code)
        if found.reflects:
            self._reflect()
        for read in found.reads:
            if read.root is Root.Unknown:
                self._meet(read)
                continue
            for root in self._roots(node, scope, read):
                line = read.identity_line
                self._follow(
                    root, read, read.steps, None if line is None else Location(code.co_filename, line)
                )

    def _roots(self, function: _Node, scope: _Node, read: Read) -> Iterator[_Node]:
        name = read.name
        if read.root is Root.Closure:
            n = function.value.__code__.co_freevars.index(name)
            expression = f"{self._guards.constant(_cell)}({function.variable}, {n})"
            yield self._child(function.variable, n, expression, name, lambda: _cell(function.value, n))
        elif read.root is Root.Import:
            name = importlib.util.resolve_name(name, scope.value.get("__package__") or "__main__")
            modules = self._held(sys.modules, "sys.modules")
            for module in dict.fromkeys((name, name.partition(".")[0])):
                yield self._entry(modules, module, module)
        elif name in scope.value or not hasattr(builtins, name):
            yield self._entry(scope, name, name)
        elif name == "globals":
            yield scope
        else:
            self._misses_attributes |= name == "AttributeError"
            yield self._held(getattr(builtins, name), name)

    def _open_library_object(self, node: _Node) -> None:
        value = node.value
        parts: tuple[str, ...] = ()
        if isinstance(value, MethodType | staticmethod | classmethod):
            parts = ("__func__", "__self__") if isinstance(value, MethodType) else ("__func__",)
        elif isinstance(value, functools.partial | functools.partialmethod):
            parts = ("func", "args", "keywords")
        elif isinstance(value, property | functools.cached_property):
            parts = ("fget",) if isinstance(value, property) else ("func",)
        elif inspect.isroutine(value) and not isinstance(getattr(value, "__self__", None), ModuleType | None):
            parts = ("__self__",)
        for name in parts:
            self._escape(self._attribute(node, name))
        if libraries.is_unpredictable(value):
            self._guards.require("False", node.label)
        if libraries.reflects(value):
            self._reflect()
        if (state := libraries.generator_state(value)) is not None:
            self._generators.append((state, state(), node.label))
        if (read := libraries.hidden_state(value)) is not None:
            self._escape(
                self._child(node.variable, "()", f"{self._guards.constant(read)}()", node.label, read)
            )

    def _open_special_methods(self, node: _Node, constructs: bool) -> None:
        """Follows the methods that Python calls with no name in the code, such as `__call__`."""
        is_class = isinstance(node.value, type)
        skipped = frozenset() if is_class and constructs else _CONSTRUCTORS
        for kind in (node.value if is_class else type(node.value)).__mro__:
            for name, method in () if libraries.is_library(kind) else list(vars(kind).items()):
                is_special = name.startswith("__") and isinstance(method, FunctionType | staticmethod)
                is_generated = is_special and name == "__eq__" and method.__code__.co_filename == "<string>"
                if is_special and not (name in skipped or _UNCALLED.fullmatch(name) or is_generated):
                    self._escape(self._member(kind, name))

    def _follow_method(self, node: _Node, name: str) -> None:
        """Follows a method, a property or a descriptor of the value's class, and calls none."""
        for kind in type(node.value).__mro__:
            if name in vars(kind) and not libraries.is_library(kind):
                self._escape(self._member(kind, name))
                if isinstance(vars(kind)[name], functools.cached_property):
                    self._escape(self._entry(self._attribute(node, "__dict__"), name, f"{node.label}.{name}"))

    def _member(self, kind: type, name: str) -> _Node:
        members = vars(kind)
        expression = f"{self._guards.constant(members)}[{name!r}]"
        return self._child(
            "class", (kind, name), expression, f"{kind.__name__}.{name}", lambda: members[name]
        )

    def _reflect(self) -> None:
        if not self._reflects:
            self._reflects = True
            self._work.extend(functools.partial(self._open_attributes, node) for node in self._objects)

    def _open_attributes(self, node: _Node) -> None:
        """Guards every attribute, for code that computes their names."""
        value = node.value
        if isinstance(value, ModuleType | type | FunctionType) and libraries.is_library(value):
            return
        kinds = (value if isinstance(value, type) else type(value)).__mro__
        inherited = (name for kind in kinds if not libraries.is_library(kind) for name in vars(kind))
        own = values.attributes(value)
        for name in dict.fromkeys([*own, *inherited]):
            if not name.startswith("__"):
                self._follow(node, Read(Root.Unknown, "", ()), [Attribute(name)])
        if not isinstance(value, ModuleType):
            self._derived(node, _count_attributes, node.label)

    def _refuse_identity_tests(self) -> None:
        """`is`, sets and dicts do not ask `__eq__`, so the traced function would take the wrong branch."""
        has_own_dtype = any("dtype" in values.attributes(node.value) for node in self._objects)
        for value, where in self._identity_tests:
            keys = list(value) if isinstance(value, dict | set | frozenset) else [value]
            foreign = [key for key in keys if not isinstance(key, str) and from_library(key) is not None]
            if value is float or (isinstance(value, type) and hasattr(value, "__array__") and not foreign):
                raise DefinitionError(
                    f"type() of a tensor or a float is TensorView while it is traced, and never "
                    f"{value.__name__}. Use isinstance.",
                    where,
                )
            if foreign and not has_own_dtype and not all(key in (int, bool) for key in foreign):
                raise DefinitionError(
                    f"a traced tensor's dtype is a DataType, which `is`, a set or a dict never takes for "
                    f"{foreign[0]}. Compare with ==, or use tilefuse.{from_library(foreign[0])!r}.",
                    where,
                )


def _is_array(value: object) -> bool:
    has_data = any(hasattr(type(value), name) for name in ("__array__", "__cuda_array_interface__"))
    return has_data and hasattr(type(value), "shape") and not values.is_plain(value)


def _is_code(value: object) -> bool:
    return inspect.isroutine(value) or isinstance(value, type)


def _has_own_method(value: object, name: str) -> bool:
    method = inspect.getattr_static(type(value), name, None)
    return method is not None and not libraries.is_library(method)


def _cell(function: FunctionType, n: int) -> Any:
    try:
        return function.__closure__[n].cell_contents  # type: ignore[index]
    except ValueError:  # the variable is not bound yet
        return ABSENT


def _count_attributes(value: object) -> int:
    return len(values.attributes(value))
