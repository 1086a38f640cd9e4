"""Writes the backend's graphs, guards and AOTAutograd's records as JSON, and reads them back.

Reading builds only what is listed here. PyTorch generates Python source from a graph and from those records,
and SymPy evaluates a string that it is given, so no stored text reaches any of them: nodes get new names,
keywords must be identifiers, and the records hold no strings at all.
"""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Iterable, Sequence
from enum import Enum
from typing import Any

import sympy
import torch
from torch._C import _functionalization
from torch._functorch._aot_autograd import descriptors, schemas
from torch._functorch._aot_autograd.functional_utils import ViewMetaSequence
from torch._ops import OpOverload
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate, map_arg
from torch.utils._sympy import functions as size_functions

from tilefuse.arguments import TensorSpec
from tilefuse.backend.cuda_graphs import Capture
from tilefuse.backend.graph_key import NAMESPACES, PLAIN, TORCH_CONSTANTS, UncacheableError, tensor_bytes
from tilefuse.backend.region import Definition, Input, Region, Result
from tilefuse.backend.steps import Earlier, Step
from tilefuse.codegen import serial
from tilefuse.fusion.dtypes import DataType
from tilefuse.fusion.errors import Location
from tilefuse.options import Options


def _named(members: Iterable[Any]) -> dict[str, Any]:
    return {f"{each.__module__}.{each.__name__}": each for each in members}


def _classes(module: Any, base: type = object) -> list[Any]:
    return [each for each in vars(module).values() if isinstance(each, type) and issubclass(each, base)]


_OPERATORS = "getitem add sub mul truediv floordiv mod pow neg pos abs eq ne lt le gt ge and_ or_ not_"
_SYMBOLIC = "sym_float sym_int sym_ite sym_max sym_min sym_not sym_sum"
_FUNCTIONS = _named(
    getattr(module, name)
    for module, names in ((operator, _OPERATORS), (math, "ceil floor sqrt trunc"), (torch, _SYMBOLIC))
    for name in names.split()
)
_CONSTANTS = {
    **_FUNCTIONS,
    **_named([type(None), bool, int, float, torch.SymInt, torch.SymFloat, torch.SymBool]),
    **_named([torch.Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor]),
    **{str(each): each for each in vars(torch).values() if isinstance(each, TORCH_CONSTANTS)},
    **{str(each): each for kind in (DataType, schemas.OutputType, schemas.MutationType) for each in kind},
    **{str(each): each for each in _functionalization.InverseReturnMode.__members__.values()},
}
_CONSTANT_NAMES = {id(value): name for name, value in _CONSTANTS.items()}
_OWN_RECORDS = _named([Capture, Definition, Earlier, Input, Location, Result, Step, TensorSpec])
_TORCH_RECORDS = _named(
    [
        *(schemas.ViewAndMutationMeta, schemas.InputAliasInfo, schemas.OutputAliasInfo),
        *(schemas.PlainTensorMeta, schemas.MemoryFormatMeta, ViewMetaSequence),
        *_classes(descriptors, descriptors.AOTInput),
        *_classes(descriptors, descriptors.AOTOutput),
    ]
)
_VIEWS = _named(_classes(_functionalization, _functionalization.ViewMeta))
_FORMULAS = _named(
    [
        *(sympy.Add, sympy.Mul, sympy.Pow, sympy.Mod, sympy.Max, sympy.Min, sympy.And, sympy.Or, sympy.Not),
        *(sympy.Eq, sympy.Ne, sympy.Lt, sympy.Le, sympy.Gt, sympy.Ge),
        *_classes(size_functions, sympy.Basic),
    ]
)
_COLLECTIONS = {"list": list, "set": set, "size": torch.Size}
_UNREAD = ("compile_id_str", "tangent_source_stack_traces", "metadata")  # only messages and checks use these


class Codec:
    """For one of Dynamo's graphs. Its source lines and symbols are stored by reference."""

    def __init__(self, lines: Sequence[Location | None], symbols: Iterable[Any], options: Options) -> None:
        self._lines, self._options = lines, options
        self._line_numbers = {line: n for n, line in enumerate(lines)}
        self._symbols = {symbol.name: symbol for symbol in symbols}
        self._definitions: dict[Definition, Definition] = {}  # so that equal layers are written once

    def dumps(self, value: object) -> str:
        return serial.dumps(value, parts=self._parts)

    def loads(self, text: bytes) -> Any:
        """Raises `ValueError` for text that `dumps` did not write."""
        try:
            return serial.loads(text, build=self._build)
        except (RuntimeError, AssertionError) as error:
            raise ValueError(f"not a serialized graph: {error!r}") from None

    def _parts(self, value: Any) -> tuple[str, Iterable[Any]]:
        if id(value) in _CONSTANT_NAMES or isinstance(value, _functionalization.InverseReturnMode):
            return "constant", [_CONSTANT_NAMES.get(id(value), str(value))]
        match value:
            case torch.Size() | list() | set():
                return next(name for name, kind in _COLLECTIONS.items() if isinstance(value, kind)), value
            case tuple() | dict() | float() | complex():
                return serial.parts_of(value)
            case torch.device():
                return "device", [str(value)]
            case OpOverload() if value.namespace in NAMESPACES:
                return "operator", str(value).split(".")
            case torch.Tensor():
                return "tensor", (tensor_bytes(value).hex(), value.dtype, value.shape, value.device)
            case Location() if value in self._line_numbers:
                return "line", [self._line_numbers[value]]
            case Region():
                definition = self._definitions.setdefault(value.definition, value.definition)
                return "region", (value.number, definition, value.device, value.examples)
            case GraphModule():
                return "graph", _listing(value)
            case sympy.Symbol() if value.name in self._symbols:
                return "symbol", [value.name]
            case sympy.Rational():
                return "rational", (int(value.p), int(value.q))
            case sympy.Float():
                return "real", [float(value)]
        name = f"{type(value).__module__}.{type(value).__name__}"
        if name in _OWN_RECORDS:
            return name, [getattr(value, field.name) for field in dataclasses.fields(value)]
        if name in _TORCH_RECORDS:
            return name, [{key: None if key in _UNREAD else item for key, item in vars(value).items()}]
        if name in _VIEWS or name in _FORMULAS:
            return name, value.as_tuple() if name in _VIEWS else value.args
        raise UncacheableError(f"its traced form holds {getattr(value, '__name__', 'a ' + name)}")

    def _build(self, kind: str, items: list[Any]) -> Any:
        match kind, items:
            case "constant", [str(name)]:
                return _CONSTANTS[name]
            case "tuple" | "dict" | "float" | "complex", _:
                return serial.built(kind, items)
            case "device", [str(name)]:
                return torch.device(name)
            case "operator", [namespace, name, overload] if namespace in NAMESPACES:
                packet = getattr(getattr(torch.ops, namespace), name)
                if isinstance(found := getattr(packet, overload), OpOverload):
                    return found
            case "tensor", [digits, dtype, shape, device]:
                data = torch.tensor(list(bytes.fromhex(digits)), dtype=torch.uint8, device=device)
                return data.view(dtype).view(shape).clone()
            case "line", [number]:
                return self._lines[number]
            case "region", [int(number), definition, torch.device() as device, examples]:
                return Region(number, definition, self._options, device, examples)
            case "graph", [is_boxed, *nodes]:
                return _module(is_boxed, nodes)
            case "symbol", [name]:
                return self._symbols[name]
            case "rational", [int(numerator), int(denominator)]:
                return sympy.Rational(numerator, denominator)
            case "real", [float(number)]:
                return sympy.Float(number)
            case _ if kind in _COLLECTIONS:
                return _COLLECTIONS[kind](items)
            case _ if kind in _OWN_RECORDS:
                return _OWN_RECORDS[kind](*items)
            case _, [dict(fields)] if kind in _TORCH_RECORDS and _holds_no_text([*fields.values()]):
                record = object.__new__(_TORCH_RECORDS[kind])
                vars(record).update(fields)
                return record
            case _ if kind in _VIEWS and _holds_no_text(items):
                return _VIEWS[kind](tuple(items))
            case _ if kind in _FORMULAS and all(isinstance(item, sympy.Basic) for item in items):
                return _FORMULAS[kind](*items)
        raise ValueError(f"not a serialized graph: it holds an invalid {kind!r}")


def _holds_no_text(value: Any) -> bool:
    if isinstance(value, tuple | list | set | dict):
        return all(map(_holds_no_text, value.items() if isinstance(value, dict) else value))
    is_record = type(value) in _TORCH_RECORDS.values() or isinstance(value, _functionalization.ViewMeta)
    is_constant = isinstance(value, (Enum, type, _functionalization.InverseReturnMode, *TORCH_CONSTANTS))
    return is_record or is_constant or value is None or type(value) in (bool, int, float)


def _listing(module: GraphModule) -> list[Any]:
    """Whether the graph takes its inputs as one list, and then each node's kind, target and arguments."""
    places = {node: Earlier(n) for n, node in enumerate(module.graph.nodes)}
    listing: list[Any] = [isinstance(module.graph._codegen, torch.fx.graph._BoxedCodeGen)]
    for node in places:
        target = operator.attrgetter(node.target)(module) if node.op == "get_attr" else node.target
        args, kwargs = map_arg((node.args, node.kwargs), places.__getitem__)
        listing.append((node.op, None if isinstance(target, str) else target, args, kwargs))
    return listing


def _module(is_boxed: bool, listing: Sequence[Any]) -> GraphModule:
    graph, constants = Graph(), {}
    nodes: list[Node] = []

    def argument(value: Any) -> Any:
        if type(value) is Earlier:
            return nodes[value.position]
        if type(value) not in PLAIN and not isinstance(value, TORCH_CONSTANTS):
            raise ValueError(f"not a serialized graph: an argument is a {type(value).__name__}")
        return value

    for kind, target, args, kwargs in listing:
        name = f"value{len(nodes)}"
        args, kwargs = map_aggregate((tuple(args), dict(kwargs)), argument)
        if kind == "placeholder":
            nodes.append(graph.placeholder(name))
        elif kind == "get_attr" and type(target) is torch.Tensor:
            constants[name] = target
            nodes.append(graph.create_node("get_attr", name))
        elif kind == "output":
            nodes.append(graph.output(*args[:1]))
        elif _is_callable(target) and all(map(str.isidentifier, kwargs)):
            nodes.append(graph.create_node("call_function", target, args, kwargs, name))
        else:
            raise ValueError("not a serialized graph: a node is invalid")
    if is_boxed:
        graph.set_codegen(torch.fx.graph._BoxedCodeGen())
    return GraphModule(constants, graph)


def _is_callable(target: Any) -> bool:
    return isinstance(target, OpOverload | Region) or any(target is each for each in _FUNCTIONS.values())
