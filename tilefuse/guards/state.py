"""The outside state that one trace has read, as guards.

Each value that is read from a global, a closure or another such value gets a variable in the guards, and a
condition. So `CONFIG.sizes["head"]` is guarded link by link, and the other entries may change. A value
escapes when it reaches code that is not followed, and is then guarded whole. Nothing of the user's is ever
called.
"""

from __future__ import annotations

import functools
import gc
import inspect
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from enum import Enum
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from tilefuse.guards import libraries, values
from tilefuse.guards.guards import ABSENT, Guards

CONTAINERS = (dict, list, tuple, set, frozenset, deque, MappingProxyType)
UNKNOWN: Any = object()  # a value that only running code could tell
MAX_REFLECTED = 256  # objects whose every attribute is guarded. Beyond that, each call traces again.

_Cached = type(functools.cache(len))
_CODE = (FunctionType, type, ModuleType, type(len))


@dataclass(frozen=True, eq=False)
class Node:
    """A value, the variable that holds it in the guards, and how the user would write it.

    A value without a variable was made by the trace, and needs no guard.
    """

    value: Any = UNKNOWN
    variable: str | None = None
    label: str = ""


class State:
    def __init__(self) -> None:
        self._guards = Guards()
        self._children: dict[Hashable, Node] = {}  # by the variable of the owner, and the step from it
        self._objects: dict[int, Node] = {}
        self._listed: dict[str, list[Node]] = {}
        self._caches: dict[Node, int] = {}  # functions with `lru_cache`, and their misses so far
        self._done: set[Hashable] = set()
        # What the trace has changed by its own old value, unguarded: the steps to it, by their owner's id.
        self._blind: dict[int, set[Hashable]] = {}
        self._functions: dict[CodeType, list[Node]] = {}
        self._methods: dict[CodeType, list[tuple[type, type, str, FunctionType]]] = {}
        self._reflected = 0
        self.volatile: str | None = None  # names state that no guard can check

    def finish(self) -> Callable[[], str | None]:
        """A function that names the first state that has changed since the trace, or gives None."""
        for cache, misses in self._caches.items():
            if cache.value.cache_info().misses != misses:  # what it made is outside state from now on
                self.volatile = cache.label
            self.derived(cache, _cache_state)
        for table in (
            self._caches,
            self._children,
            self._objects,
            self._listed,
            self._functions,
            self._methods,
        ):
            table.clear()
        changed = self._guards.compile()
        # A function that changes what it has read must run on every call, even if that state comes back.
        cause = self.volatile or changed()
        return changed if cause is None else functools.partial(str, cause)

    def _is_new(self, *key: Hashable) -> bool:
        is_new = key not in self._done
        self._done.add(key)
        return is_new

    # Roots

    def held(self, value: object, label: str) -> Node:
        """A value that the guards keep alive."""
        return self._objects.get(id(value)) or self._note(Node(value, self._guards.constant(value), label))

    def argument(self, get: Callable[[], Any], label: str) -> Node:
        """An object that is part of the call's key, by its weak reference."""
        return self._note(Node(get(), self._guards.bind(f"{self._guards.constant(get)}()", label), label))

    def made(self, value: object) -> None:
        """Notes an object that needs no guard: the trace is constructing it, or the call's key holds it."""
        self._objects.setdefault(id(value), Node(value))
        self._note_class(type(value))

    def find(self, value: Any, label: str) -> Node:
        """The node of a value that turns up in a local variable, or as a result."""
        if (node := self._objects.get(id(value))) is not None:
            return node
        kind = type(value)
        if (
            value is UNKNOWN
            or values.is_plain(value)
            or libraries.is_ours(value)
            or not kind.__weakrefoffset__
        ):
            return Node(value)
        if isinstance(value, (*CONTAINERS, MethodType)) or hasattr(kind, "__next__"):
            return Node(value)
        # It came from code that is not followed. If it outlives the trace, then it is outside state.
        return self._note(Node(value, self._guards.bind_weakly(value, label), label))

    def _note(self, node: Node) -> Node:
        value = node.value
        if value is not ABSENT and not values.is_plain(value) and id(value) not in self._objects:
            self._objects[id(value)] = node
            self._note_class(type(value))
            if isinstance(value, type):
                self._note_class(value)
            elif isinstance(value, FunctionType):
                self._note_function(node, value.__code__)
        return node

    # Functions

    def _note_function(self, node: Node, code: CodeType) -> None:
        self._functions.setdefault(code, []).append(node)
        for inner in code.co_consts:  # these may share its closure
            if isinstance(inner, CodeType):
                self._note_function(node, inner)

    def _note_class(self, kind: type) -> None:
        """Lists its methods, since Python calls some that the code does not name."""
        if not self._is_new("class", id(kind)) or libraries.is_ours(kind):
            return
        for base in type.mro(kind) if kind is type else kind.__mro__:
            for name, member in vars(base).items():
                function = member if type(member) is FunctionType else libraries.function_of(member)
                if function is not None:
                    self._methods.setdefault(function.__code__, []).append((kind, base, name, function))

    def enter(self, code: CodeType, first: object, is_library: bool) -> None:
        """Guards which function a call runs, given its code and its first argument."""
        for kind, base, name, function in self._methods.get(code, ()):
            if (kind is type(first) or kind is first) and self._is_new("method", id(kind), id(base), name):
                label = f"{base.__name__}.{name}"
                for overrider in kind.__mro__[: kind.__mro__.index(base) + 1]:
                    if not libraries.is_library(overrider):
                        self.item(self.held(vars(overrider), label), name, label)
                self.held(function, label)
        for node in () if is_library else self._functions.get(code, ()):
            if node.value.__code__ is code and self._is_new("function", node):
                self.attribute(node, "__code__")
                for name in ("__defaults__", "__kwdefaults__"):
                    if getattr(node.value, name):
                        self.escape(self.attribute(node, name), is_deep=False)

    def cells(self, code: CodeType, name: str, value: object) -> list[Node]:
        """The cells of known functions that this code may be reading."""
        found = []
        for function in list(self._functions.get(code, ())):
            if name in (names := function.value.__code__.co_freevars):
                cell = function.value.__closure__[names.index(name)]
                if _content(cell) is value:
                    found.append(
                        self.derived(self.derived(function, _closure_cell(names.index(name))), _content, name)
                    )
        return found

    # Single values

    def _child(self, owner: Node, step: Hashable, expression: str, label: str, value: Any) -> Node:
        """Guards a value that is read from its owner, once for each owner and step."""
        if owner.variable is None:
            return self.find(value, label)
        holder, place = _place(owner.value, step)
        marks, own_marks = (self._blind.get(key, set()) for key in (holder, id(owner.value)))
        if place in marks or step in own_marks or None in marks | own_marks:
            self._guards.require("False", label, owner.variable)
        if (node := self._children.get((owner.variable, step))) is not None:
            return node if node.value is value else self.find(value, label)
        node = Node(value, self._guards.bind(expression, label, owner.variable), label)
        self._children[owner.variable, step] = node
        self._guards.require(self._condition(node), label, node.variable)
        return self._note(node)

    def _condition(self, node: Node) -> str:
        """What must hold of the value itself. It keeps alive no object that may hold a user's data."""
        value, name, constant = node.value, node.variable, self._guards.constant
        if value is ABSENT or isinstance(value, ModuleType | Enum | type | CodeType):
            return f"{name} is {constant(value)}"
        has_kind = f"type({name}) is {constant(type(value))}"
        if isinstance(value, CONTAINERS):
            first = self._objects.get(id(value))  # whose items are guarded, wherever they are read
            return (
                f"{name} is {first.variable}"
                if first and self._guards.is_lasting(first.variable)
                else has_kind
            )
        if values.is_plain(value) or libraries.compares_by_value(value):
            return f"{name} is {constant(value)} or same({name}, {constant(value)})"
        if isinstance(value, MethodType) or (
            inspect.isbuiltin(value) and libraries.owner_of(value) is not None
        ):
            return has_kind  # made anew for each read, so its parts are guarded instead
        if type(value).__weakrefoffset__:
            return f"{name} is {constant(weakref.ref(value))}() is not None"
        return f"id({name}) == {id(value)} and {has_kind}"

    def derived(self, owner: Node, function: Callable[[Any], Any], label: str | None = None) -> Node:
        expression = f"{self._guards.constant(function)}({owner.variable})"
        return self._child(owner, function, expression, label or owner.label, function(owner.value))

    def attribute(self, owner: Node, name: str, *, skips_code: bool = False) -> Node:
        """An attribute. It is ABSENT if there is none, and UNKNOWN if Python code computes it."""
        value, label = owner.value, f"{owner.label}.{name}"
        if type(value) is super and not callable(values.stored_attribute(value, name)):
            for base in type(libraries.behind_super(value)).__mro__:
                self.item(self.held(vars(base), label), name, label)
        if type(value) in weakref.ProxyTypes:
            self.volatile = label
            return Node()
        if libraries.is_array(value) and name not in libraries.ARRAY_METADATA and hasattr(type(value), name):
            return Node()
        found = values.stored_attribute(value, name)
        if found is values.COMPUTED:
            return Node()
        is_fixed = libraries.is_ours(value) and isinstance(value, ModuleType | type)
        if is_fixed or values.is_plain(value) or (skips_code and isinstance(found, _CODE)):
            return Node(found) if is_fixed or not isinstance(found, _CODE) else self.held(found, label)
        node = self._child(owner, ("attribute", name), self._lookup(owner, name, found), label, found)
        if type(found) is MethodType and libraries.is_library(found.__func__) and found.__self__ is value:
            self.held(found.__func__, label)
        if type(found) is MethodType:
            self.escape(node)
        return node

    def _lookup(self, owner: Node, name: str, found: object) -> str:
        """The quickest expression for `stored_attribute`."""
        value, variable = owner.value, owner.variable
        is_plain = values.has_plain_lookup(value)
        if found is not ABSENT and is_plain and name.isidentifier():
            return f"{variable}.{name}"
        if isinstance(value, type | threading.local) or not type(value).__dictoffset__:
            return f"stored_attribute({variable}, {name!r})"
        get = self._guards.constant(object.__getattribute__)
        if found is not ABSENT:
            return f"{get}({variable}, {name!r})"
        return f"{get}({variable}, '__dict__').get({name!r}, getattr(type({variable}), {name!r}, ABSENT))"

    def item(self, owner: Node, key: Any, label: str | None = None) -> Node:
        """An entry of a built-in container, or an element of an array. It may be ABSENT or UNKNOWN."""
        container, known = owner.value, self._guards.constant
        label = label or f"{owner.label}[{key!r:.40}]"
        if type(key) in (str, int, bool) and isinstance(container, dict | MappingProxyType):
            get: Any = dict.get if isinstance(container, dict) else MappingProxyType.get
            found = get(container, key, ABSENT)
            expression = f"{known(get)}({owner.variable}, {key!r}, ABSENT)"
            if type(container) is dict and found is not ABSENT:
                expression = f"{owner.variable}[{key!r}]"
            return self._child(owner, ("item", key), expression, label, found)
        is_sequence = type(container) in (list, tuple) or (
            type(container) is np.ndarray and container.ndim == 1
        )
        if type(key) is int and is_sequence and -len(container) <= key < len(container):
            return self._child(owner, ("item", key), f"{owner.variable}[{key}]", label, container[key])
        self.escape(owner, is_deep=False)
        return Node()

    def length(self, node: Node) -> None:
        if isinstance(node.value, CONTAINERS) or libraries.is_array(node.value):
            self.derived(node, len if type(node.value) in (*CONTAINERS, OrderedDict) else _length)
        else:
            self.escape(node)

    def compare(self, a: Node, b: Node) -> None:
        """Guards whether two containers are one."""
        if self._guards.is_lasting(a.variable) and self._guards.is_lasting(b.variable):
            self._guards.require(f"({a.variable} is {b.variable}) == {a.value is b.value}", a.label, None)

    def changes_blindly(self, owner: Node, step: Hashable = None) -> None:
        """Notes a counter or a log. It needs no guard, unless the trace goes on to read it."""
        holder, place = _place(owner.value, step)
        self._blind.setdefault(holder, set()).add(place)

    # Values that code which is not followed may use in any way

    def escape(self, node: Node, *, is_deep: bool = True) -> None:
        """Guards all that unwatched code could read of a value, or just a container's own items."""
        value = node.value
        if type(value) is super:
            self.escape(self.find(libraries.behind_super(value), "self"))
        if (
            node.variable is None
            or values.is_plain(value)
            or not self._is_new("escape", node.variable, is_deep)
        ):
            return
        if isinstance(value, CONTAINERS):
            for item in self.items(node):
                if is_deep:
                    self.escape(item)
        elif libraries.is_array(value) or libraries.has_buffer(value):
            self._open_array(node)
        elif not isinstance(value, FunctionType) or libraries.is_library(value):
            self._open_opaque(node)

    def items(self, node: Node) -> list[Node]:
        """Guards a built-in container whole. Returns those of its keys and items that are objects."""
        if node.variable is None or not isinstance(node.value, CONTAINERS):
            return []
        if node.variable not in self._listed:
            self._listed[node.variable] = self._list(node)
        return self._listed[node.variable]

    def _list(self, node: Node) -> list[Node]:
        container, guards, found = node.value, self._guards, []
        if id(container) in self._blind:
            guards.require("False", node.label, node.variable)
        kind = libraries.builtin_base(container)
        is_mapping = isinstance(container, dict | MappingProxyType)
        for way in ("keys", "values") if is_mapping else ("__iter__",):
            method = getattr(kind, way)
            items, expression = tuple(method(container)), f"{guards.constant(method)}({node.variable})"
            if all(map(values.is_plain, items)):
                guards.require(f"all_same({expression}, {guards.constant(items)})", node.label, node.variable)
                continue
            listed = Node(items, guards.bind(f"tuple({expression})", node.label, node.variable), node.label)
            self.derived(listed, len)
            keys = kind.keys(container) if way == "values" else range(len(items))
            for n, key in enumerate(keys):
                label = f"{node.label}[{key!r:.40}]" if values.is_plain(key) else f"{node.label}[...]"
                found.append(self.item(listed, n, label))
        return found

    def _open_array(self, node: Node) -> None:
        if libraries.is_array(node.value):
            for name in ("shape", "dtype"):
                self.escape(self.attribute(node, name))
        if getattr(node.value, "dtype", None) == object:  # noqa: E721
            self.escape(self.derived(node, np.ndarray.tolist))
        elif not libraries.is_torch(node.value, "Tensor"):  # reading one on a card waits: see `read_tensor`
            self.derived(node, libraries.contents)

    def read_tensor(self, tensor: object) -> None:
        """Notes that the trace reads the elements of a PyTorch tensor."""
        if (node := self._objects.get(id(tensor))) is not None:
            self.escape(node)
            self.derived(node, libraries.contents)

    def _open_opaque(self, node: Node) -> None:
        """Guards what an object written in C holds, as far as that is known."""
        value = node.value
        for name in libraries.parts_of(value):
            self.escape(self.attribute(node, name), is_deep=name != "__self__" or inspect.isbuiltin(value))
        if isinstance(value, SimpleNamespace):  # its `==` and its `repr` are written in C
            self.reflect(node)
        elif libraries.is_unpredictable(value):
            self.volatile = node.label
        elif (read := libraries.hidden_state(value)) is not None:
            self.escape(self.derived(node, read))

    def results(self, node: Node) -> list[Node]:
        """The outside objects that calling this value may return, though it is written in C."""
        if node.variable is not None and (read := libraries.hidden_state(node.value)) is not None:
            return [self.derived(node, read)]
        if type(node.value) is not _Cached or libraries.is_library(node.value.__wrapped__):
            return []
        self._caches.setdefault(node, node.value.cache_info().misses)
        label = f"{node.label}()"
        found = _cached_objects(node.value)
        return [self.held(x, label) if isinstance(x, CONTAINERS) else self.find(x, label) for x in found]

    def reflect(self, node: Node, depth: int = 3) -> None:
        """Guards every attribute, for code that computes their names."""
        value = node.value
        is_leaf = values.is_plain(value) or libraries.is_array(value) or libraries.is_ours(value)
        is_fixed = isinstance(value, _CODE) and libraries.is_library(value)
        if node.variable is None or is_leaf or is_fixed or not self._is_new("reflect", id(value)):
            return
        for item in self.items(node):
            self.reflect(item, depth)
        self._reflected += 1
        if self._reflected > MAX_REFLECTED:
            self.volatile = node.label
            return
        kinds = (value if isinstance(value, type) else type(value)).__mro__
        inherited = (name for kind in kinds if not libraries.is_library(kind) for name in vars(kind))
        for name in dict.fromkeys([*values.attributes(value), *inherited]):
            if isinstance(name, str) and not name.startswith("__"):
                child = self.attribute(node, name)
                if isinstance(child.value, CONTAINERS):
                    self.escape(child, is_deep=False)
                elif depth and child.value is not UNKNOWN and not callable(child.value):
                    self.reflect(child, depth - 1)
        self.derived(node, _count_attributes)


def _place(owner: object, step: Hashable) -> tuple[int, Hashable]:
    """The id of what holds a value, and the step to it. An attribute is an item of its owner's dict."""
    if isinstance(step, tuple) and step[0] == "attribute":
        own = values.own_dict(owner)
        if type(own) is dict and step[1] in own:
            return id(own), ("item", step[1])
    return id(owner), step


@functools.cache
def _closure_cell(n: int) -> Callable[[Any], Any]:
    return lambda function: function.__closure__[n]


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable is not bound yet
        return ABSENT


def _length(value: Any) -> object:
    return (
        libraries.builtin_base(value).__len__(value)
        if isinstance(value, CONTAINERS)
        else str(value.shape[:1])
    )


def _count_attributes(value: object) -> int:
    return len(values.attributes(value))


def _cached_objects(function: Any) -> list[Any]:
    """The keys and results that an `lru_cache` holds, directly or, if it is unbounded, in a dict."""
    held = [x for x in gc.get_referents(function) if x is not vars(function) and not callable(x)]
    if function.cache_info().maxsize is not None:
        return held
    return [x for table in held if type(table) is dict for x in table.values()]


def _cache_state(function: Any) -> object:
    """A value that changes when the cache is cleared or gains an entry."""
    return hash(frozenset(map(id, _cached_objects(function))))
