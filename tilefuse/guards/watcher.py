"""Watches a function run, instruction by instruction, to find the outside state that it reads.

Python does not show a frame's operand stack, so each frame gets a shadow of it. Only the instructions that
load, look up and call are modelled. Any other one empties the shadow, and all that was on it escapes.
"""

from __future__ import annotations

import builtins
import dis
import itertools
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from tilefuse.arguments import is_tensor, map_leaves
from tilefuse.fusion.errors import DefinitionError, Location
from tilefuse.fusion.ops import context
from tilefuse.guards import libraries, questions, values
from tilefuse.guards.guards import ABSENT
from tilefuse.guards.state import CONTAINERS, UNKNOWN, Node, State
from tilefuse.runtime.garbage import without_collections

_IGNORED = frozenset(
    {"NOP", "RESUME", "PUSH_NULL", "PRECALL", "KW_NAMES", "NOT_TAKEN", "TO_BOOL", "JUMP_FORWARD"}
)
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_DUAL = ("BINARY_OP", "COMPARE_OP")
_NOTHING = Node()


@dataclass(frozen=True, eq=False)
class _Method(Node):
    """A method that is written in C, before its call shows how much of its owner it reads."""

    owner: Node = _NOTHING
    name: str = ""

    @property
    def only_writes(self) -> bool:
        return isinstance(self.owner.value, CONTAINERS) and self.name in libraries.WRITERS


@lru_cache(maxsize=1024)
def _instructions(code: CodeType) -> dict[int, tuple[dis.Instruction, bool]]:
    """Each instruction by its offset, and whether what it loads is only counted on, as in `n += 1`."""
    listed = list(dis.get_instructions(code))
    real = [each for each in listed if each.opname != "EXTENDED_ARG"]
    table = {}
    for each, step, update in zip(real, [*real[1:], real[-1]], [*real[2:], real[-1], real[-1]], strict=False):
        table[each.offset] = each, step.opname in _CONSTANTS and update.argrepr in ("+=", "-=")
    for each, following in reversed(list(itertools.pairwise(listed))):
        if each.opname == "EXTENDED_ARG":  # some versions report only this prefix, and others both
            table[each.offset] = table[following.offset]
    return table


class Watcher:
    """Finds the state that `function` reads, given the name and the `constant_key` of each argument."""

    def __init__(
        self, function: Callable[..., Any], arguments: Sequence[tuple[str, Hashable]], given: object
    ) -> None:
        """`given` holds the arguments themselves."""
        self.state = state = State()
        self.frames: dict[FrameType, _Frame] = {}
        self.seen: set[CodeType] = set()  # the code of functions that the trace may have defined
        self.counted: set[tuple[str, str]] = set()  # closures' variables that the trace counts up, by file
        self._outer: Any = None
        self._trace = self._on_call  # one object, since Python does not hold it while it runs
        tensors: list[int] = []
        map_leaves(given, "", lambda _, value: tensors.append(id(value)) if is_tensor(value) else None)
        self.repeats_a_tensor = len(set(tensors)) < len(tensors)
        state.escape(state.held(function, getattr(function, "__name__", "self")))
        for name, key in arguments:
            for get in values.identities(key):
                state.argument(get, name)
        for value in values.keyed_by_value(given):
            state.made(value)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """A debugger or a coverage tool keeps getting its events meanwhile."""
        self._outer, trace = sys.gettrace(), self._trace
        sys._getframe().f_trace_opcodes = True  # Python 3.12 reports no instructions unless some frame asked
        drawn = libraries.torch_generator_state()
        # A collection would run callbacks and finalizers, whose reads are not the function's.
        with libraries.noting_tensor_reads(self.state.read_tensor), without_collections():
            token = context.watcher.set(trace if self._outer is None else None)
            sys.settrace(trace)
            try:
                yield
            finally:
                if sys.gettrace() in (trace, None):
                    was_lost = sys.gettrace() is None
                    sys.settrace(self._outer)
                else:
                    was_lost = True
                self.frames.clear()
                context.watcher.reset(token)
        del self._trace
        if drawn != libraries.torch_generator_state():
            self.state.volatile = "PyTorch's generator of random numbers"
        if was_lost:
            self.state.volatile = "whatever ran under the debugger"

    def _on_call(self, frame: FrameType, event: str, arg: object) -> Any:
        outer = None
        if self._outer is not None:
            outer = self._outer(frame, event, arg)
            sys.settrace(self._trace)  # coverage's tracer installs itself when it is called
        caller = self.frames.get(frame.f_back)  # type: ignore[arg-type]
        kind = libraries.kind_of_module(frame.f_globals.get("__name__"), frame.f_code.co_filename)
        if kind is libraries.Code.Ignored and caller is None:
            return outer
        shadow = _Frame(self, frame, caller, outer, kind)
        is_followed = shadow.enter()
        if not is_followed and caller is None:
            return outer
        frame.f_trace, frame.f_trace_lines = shadow.on_event, outer is not None
        if is_followed:
            self.frames[frame], frame.f_trace_opcodes = shadow, True
        return shadow.on_event


class _Frame:
    def __init__(
        self, watcher: Watcher, frame: FrameType, caller: _Frame | None, outer: Any, kind: libraries.Code
    ) -> None:
        self._watcher, self._state, self._frame, self._kind = watcher, watcher.state, frame, kind
        self._caller, self._outer = caller, outer
        self._is_library = kind is not libraries.Code.Users
        self._stack: list[Node] = []
        self._recent: dict[int, Node] = {}  # what the value that the shadow does not know may be
        self._awaits_result = False  # whether the top of the stack is what a Python function is returning
        self._reflects = False  # whether the frame hands objects to something that reads attributes by name
        self._last = -1

    def enter(self) -> bool:
        """Whether to follow this frame. A library's is followed if the user's code or state leads to it."""
        code, state = self._frame.f_code, self._state
        if self._kind is libraries.Code.Ignored:
            return False
        first = self._frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        if self._is_library and self._caller is None and not libraries.is_torch(first, "nn.Module"):
            return False
        self._table = _instructions(code)
        self._watcher.seen.update(inner for inner in code.co_consts if isinstance(inner, CodeType))
        if code.co_name == "__init__":
            state.made(first)
        if self._is_library and (name := libraries.unpredictable_call(self._frame)):
            state.volatile = name
        state.enter(code, first, self._is_library)
        return True

    def on_event(self, frame: FrameType, event: str, arg: Any) -> Any:
        if event == "opcode":
            instruction, only_counts = self._table[frame.f_lasti]
            if instruction.offset != self._last:
                self._last, self._awaits_result = instruction.offset, False
                if instruction.opname not in _IGNORED:
                    self._step(instruction, only_counts)
            return self.on_event
        if self._outer is not None:
            self._outer = self._outer(frame, event, arg)
        if event == "exception":
            self._flush()
        elif event == "return":
            self._watcher.frames.pop(frame, None)
            if self._caller is not None:
                self._caller.receive(arg)
            frame.f_trace = None  # or the two would keep each other alive, and the callers' arguments too
            return None
        return self.on_event

    def receive(self, result: object) -> None:
        node = self._remember(self._state.find(result, "a result"))
        if self._awaits_result and self._stack:
            self._stack[-1] = node

    # The shadow stack

    def _pop(self, count: int) -> list[Node]:
        found = self._stack[len(self._stack) - min(count, len(self._stack)) :]
        del self._stack[len(self._stack) - len(found) :]
        return [_NOTHING] * (count - len(found)) + found

    def _remember(self, node: Node) -> Node:
        if node.variable is not None and not values.is_plain(node.value):
            self._recent[id(node.value)] = node
        return node

    def _escape(self, nodes: Sequence[Node], *, is_deep: bool = True) -> None:
        for node in nodes:
            if isinstance(node, _Method) and node.only_writes:
                self._state.changes_blindly(node.owner)
                continue
            node = node.owner if isinstance(node, _Method) else node
            self._state.escape(self._remember(node), is_deep=is_deep)
            self._recent |= {
                id(result.value): result for result in (*self._state.results(node), *self._state.items(node))
            }
        if any(libraries.reflects(node.value) for node in nodes):
            self._reflects = True
        if self._reflects:
            for node in nodes:
                self._state.reflect(node)

    def _flush(self) -> None:
        self._escape(self._pop(len(self._stack)))

    def _step(self, each: dis.Instruction, only_counts: bool) -> None:
        name, stack, count = each.opname, self._stack, each.arg or 0
        if name in _CONSTANTS:
            stack.append(Node(each.argval))
        elif name.startswith("LOAD_FAST") and name != "LOAD_FAST_AND_CLEAR":
            stack += map(self._local, each.argval if isinstance(each.argval, tuple) else [each.argval])
        elif name == "STORE_FAST_LOAD_FAST":
            (stored, loaded), (top,) = each.argval, self._pop(1)
            stack.append(top if stored == loaded else self._local(loaded))
        elif name == "LOAD_DEREF":
            stack.append(self._free(each.argval, only_counts))
        elif name in ("LOAD_GLOBAL", "LOAD_NAME"):
            stack.append(self._global(each.argval, only_counts))
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            stack.append(self._attribute(self._pop(1)[0], each.argval, only_counts))
        elif name == "LOAD_SUPER_ATTR":
            _, kind, instance = (node.value for node in self._pop(3))
            is_known = isinstance(kind, type) and instance is not UNKNOWN
            stack.append(
                self._attribute(Node(super(kind, instance)) if is_known else _NOTHING, each.argval, False)
            )
        elif name == "BINARY_SUBSCR" or each.argrepr == "[]":
            owner, key = self._pop(2)
            stack.append(self._item(owner, key, only_counts))
        elif name in ("CALL", "CALL_KW"):
            function, *arguments = self._pop(1 + count + (name == "CALL_KW"))
            stack.append(self._call(function, arguments[:count]))
        elif name in ("IS_OP", "CONTAINS_OP", *_DUAL):
            stack.append(self._binary(name, *self._pop(2)))
        elif name in ("BUILD_TUPLE", "BUILD_LIST", "BUILD_SET", "BUILD_MAP"):
            items = self._pop(count * (1 + (name == "BUILD_MAP")))
            self._escape(items)
            keys = [item.value for item in items[:: 1 + (name == "BUILD_MAP")]]
            stack.append(Node(questions.Display(keys, is_hashed=name in ("BUILD_SET", "BUILD_MAP"))))
        elif name == "COPY":
            stack.append(stack[-count] if count <= len(stack) else _NOTHING)
        elif name == "SWAP" and count <= len(stack):
            stack[-1], stack[-count] = stack[-count], stack[-1]
        elif name == "IMPORT_NAME":
            self._flush()
            self._import(each.argval)
        elif name == "IMPORT_FROM":
            stack.append(self._attribute(stack[-1] if stack else _NOTHING, each.argval, False))
        else:
            self._consume(name)

    def _consume(self, name: str) -> None:
        """An instruction that pushes nothing that the shadow can know."""
        if name in ("STORE_FAST", "STORE_DEREF", "POP_TOP", "RETURN_VALUE", "YIELD_VALUE") or name.endswith(
            "_NONE"
        ):
            self._escape([node for node in self._pop(1) if isinstance(node, _Method)])
        elif name in ("STORE_ATTR", "STORE_SUBSCR"):
            self._escape(self._pop(2 + (name == "STORE_SUBSCR"))[:1], is_deep=False)
        elif name.endswith(("IF_TRUE", "IF_FALSE", "_OR_POP", "UNARY_NOT")):
            (node,) = self._pop(1)
            self._test_truth(node)
            if not name.startswith("POP_JUMP"):
                self._flush()
        elif name in ("GET_ITER", "UNPACK_SEQUENCE"):
            self._escape(self._pop(1), is_deep=False)
            self._flush()
        else:
            self._reflects |= name == "MATCH_CLASS"
            self._flush()

    def _test_truth(self, node: Node) -> None:
        if isinstance(node.value, CONTAINERS):
            self._state.length(self._remember(node))
        else:
            self._escape([node])

    # Loads

    def _local(self, name: str) -> Node:
        return self._state.find(self._frame.f_locals.get(name, UNKNOWN), name)

    def _free(self, name: str, only_counts: bool) -> Node:
        code, state, node = self._frame.f_code, self._state, self._local(name)
        if name not in code.co_freevars or name == "__class__":
            return node
        if only_counts:
            self._watcher.counted.add((code.co_filename, name))
            return _NOTHING
        cells = state.cells(code, name, node.value)
        is_lost = not cells and code not in self._watcher.seen and not self._is_library
        if is_lost or (cells and (code.co_filename, name) in self._watcher.counted):
            state.volatile = name
        return cells[0] if cells else node

    def _global(self, name: str, only_counts: bool) -> Node:
        scope, state = self._frame.f_globals, self._state
        if name not in scope and hasattr(builtins, name):
            return state.held(getattr(builtins, name), name)
        if self._is_library and isinstance(scope.get(name), FunctionType | type | ModuleType):
            return state.held(scope[name], name)
        if only_counts:
            state.changes_blindly(Node(scope), ("item", name))
            return _NOTHING
        return state.item(state.held(scope, "globals()"), name, name)

    def _import(self, name: str) -> None:
        """Makes the imported module known, so that what is read from it is guarded."""
        package = self._frame.f_globals.get("__package__") or ""
        modules = self._state.held(sys.modules, "sys.modules")
        packages = (
            [".".join(package.split(".")[:n]) for n in range(1, package.count(".") + 2)] if package else []
        )
        for full in dict.fromkeys(
            [name, name.partition(".")[0], *(f"{each}.{name}".rstrip(".") for each in packages)]
        ):
            if not self._is_library and (full in sys.modules or full == name):
                self._remember(self._state.item(modules, full, full))

    def _attribute(self, owner: Node, name: str, only_counts: bool) -> Node:
        state, value = self._state, owner.value
        if value is UNKNOWN or value is ABSENT:
            for other in list(self._recent.values()):
                if values.stored_attribute(other.value, name) is not ABSENT and not name.startswith("__"):
                    self._escape([self._attribute(other, name, only_counts)])
            self._awaits_result = False
            return _NOTHING
        if only_counts:
            state.changes_blindly(owner, ("attribute", name))
            return _NOTHING
        if name in libraries.REDUCERS:
            self._reflects = True
            state.reflect(owner)
        if name == "name" and questions.text_of(value) is not UNKNOWN:
            return Node(questions.text_of(value))
        if type(value) is questions.Display or libraries.is_c_method(value, name):
            return _Method(owner=owner, name=name)
        node = state.attribute(owner, name, skips_code=self._is_library)
        self._awaits_result = node.value is UNKNOWN or node.value is ABSENT
        if self._awaits_result and (isinstance(value, CONTAINERS) or libraries.is_array(value)):
            self._escape([owner])  # as for a dict whose `__getattr__` is its `get`
        return _NOTHING if self._awaits_result else node

    def _item(self, owner: Node, key: Node, only_counts: bool) -> Node:
        self._ask(questions.lookup, owner.value, key.value)
        self._escape([key])
        if isinstance(getattr(type(owner.value), "__getitem__", None), FunctionType):
            self._awaits_result = True
            return _NOTHING
        if only_counts and type(key.value) in (str, int):
            self._state.changes_blindly(owner, ("item", key.value))
            return _NOTHING
        if owner.value is UNKNOWN:
            self._escape(
                [node for node in self._recent.values() if isinstance(node.value, CONTAINERS)], is_deep=False
            )
        node = self._state.item(owner, key.value)
        if node.value is UNKNOWN:
            self._recent |= {id(item.value): item for item in self._state.items(owner)}
        return _NOTHING if node.value is ABSENT else node

    # Operations

    def _ask(self, question: Callable[..., Any], *operands: Any) -> None:
        if not self._is_library and (refusal := question(*operands)):
            raise DefinitionError(refusal, Location(self._frame.f_code.co_filename, self._frame.f_lineno))

    def _binary(self, name: str, left: Node, right: Node) -> Node:
        if name == "CONTAINS_OP":
            self._ask(questions.lookup, right.value, left.value)
            if isinstance(right.value, dict) and type(left.value) in (str, int):
                self._state.item(right, left.value)
                return _NOTHING
        elif name != "BINARY_OP":
            self._ask(questions.identity if name == "IS_OP" else questions.equality, left.value, right.value)
        if name != "IS_OP":
            self._escape([left, right])
        elif questions.are_inputs(left.value, right.value):
            self._state.volatile = f"{left.label} is {right.label}"
            self._ask(lambda: self._watcher.repeats_a_tensor and questions.SAME_ARGUMENT)
        elif isinstance(left.value, CONTAINERS) and isinstance(right.value, CONTAINERS):
            self._state.compare(left, right)
        return _NOTHING

    def _call(self, function: Node, arguments: list[Node]) -> Node:
        target, given = function.value, [argument.value for argument in arguments]
        if isinstance(function, _Method):
            return self._call_method(function, arguments)
        self._ask(questions.call, target, given)
        if libraries.is_followed(target):
            self._escape([node for node in arguments if isinstance(node, _Method)])
            self._awaits_result = True
        elif target is type and len(arguments) == 1 and given[0] is not UNKNOWN:
            return self._state.derived(arguments[0], type)
        elif target is len and arguments:
            self._state.length(arguments[0])
        elif target is super and not arguments and "__class__" in self._frame.f_code.co_freevars:
            return self._super()
        elif target is globals:
            return self._state.held(self._frame.f_globals, "globals()")
        elif (target is getattr or target is hasattr) and len(given) > 1 and type(given[1]) is str:
            found = self._attribute(arguments[0], given[1], False)
            self._escape([*arguments[2:], *[found] * isinstance(found, _Method)])
            self._awaits_result &= target is getattr
            return found if target is getattr and not isinstance(found, _Method) else _NOTHING
        elif target is str and len(given) == 1:
            self._escape(arguments)
            return Node(questions.text_of(given[0]))
        elif not any(target is inspector for inspector in (isinstance, callable, id, print)):
            self._reflects |= (
                target is not UNKNOWN and not libraries.is_library(target) and not isinstance(target, type)
            )
            self._escape([function, *arguments])
            self._awaits_result = isinstance(target, FunctionType | MethodType)
        return _NOTHING

    def _super(self) -> Node:
        known, code = self._frame.f_locals, self._frame.f_code
        return Node(super(known["__class__"], known[code.co_varnames[0]])) if code.co_argcount else _NOTHING

    def _call_method(self, method: _Method, arguments: list[Node]) -> Node:
        state, owner, name, value = self._state, method.owner, method.name, method.owner.value
        key = arguments[0].value if arguments else UNKNOWN
        if name == "__getattribute__" and type(key) is str:
            return self._attribute(
                state.find(libraries.behind_super(value), "self") if type(value) is super else owner,
                key,
                False,
            )
        if method.only_writes:
            state.changes_blindly(owner)
        elif isinstance(value, dict | questions.Display) and name == "get":
            self._ask(questions.lookup, value, key)
            self._escape([self._remember(state.item(owner, key)), *arguments[1:]], is_deep=False)
            self._recent |= {id(item.value): item for item in state.items(owner)} if key is UNKNOWN else {}
            return _NOTHING
        else:
            self._reflects |= (
                isinstance(value, str) and name == "format" and libraries.names_attributes(value)
            )
            self._reflects |= not isinstance(value, CONTAINERS) and not libraries.is_library(
                value
            )  # an extension
            self._escape([owner], is_deep=name not in ("items", "keys", "values"))
        self._escape(arguments)
        return _NOTHING
