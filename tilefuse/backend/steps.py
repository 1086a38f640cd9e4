"""One call of a graph, detached from that graph so that equal calls compare equal."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from tilefuse.backend import lowerings
from tilefuse.backend.values import DTYPES, value_of
from tilefuse.fusion import ops
from tilefuse.fusion.dtypes import DataType
from tilefuse.fusion.errors import Location, replaying
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ops.context import map_leaves

_FRAME = re.compile(r'^\s*File "(.+)", line (\d+)', re.MULTILINE)
TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


@dataclass(frozen=True)
class Earlier:
    """An argument that is the value at this position of a list."""

    position: int


@dataclass(frozen=True)
class Step:
    text: str  # to compare steps by: 1, 1.0 and True are equal numbers, but they promote differently
    location: Location | None
    operator: str  # that the model called, which may have been taken apart into this one and others
    target: Any = field(compare=False)
    arguments: Any = field(compare=False)
    dtypes: Any = field(compare=False)  # of the result, or of each result

    @staticmethod
    def of(node: Node, position: Callable[[Node], int]) -> Step:
        def detach(value: Any) -> Any:
            if isinstance(value, Node):
                return Earlier(position(value))
            return DTYPES.get(value, value) if isinstance(value, torch.dtype) else value

        dtypes = pytree.tree_map(lambda value: DTYPES.get(getattr(value, "dtype", None)), value_of(node))
        keywords = {name: value for name, value in node.kwargs.items() if name not in lowerings.PLACEMENT}
        if lowerings.find(node, lowerings.FACTORIES):
            keywords["dtype"] = dtypes
        arguments = map_leaves(detach, (node.args, keywords))
        text = f"{node.target}{arguments} -> {dtypes}"
        return Step(text, location_of(node), _operator(node), node.target, arguments, dtypes)

    def __call__(self, values: Sequence[Any]) -> Any:
        with replaying(self.location, self.operator):
            return self._lower(values)

    def _lower(self, values: Sequence[Any]) -> Any:
        args, kwargs = map_leaves(
            lambda a: values[a.position] if isinstance(a, Earlier) else a, self.arguments
        )
        lowering = lowerings.of(self.target)
        assert lowering is not None
        result = lowering(*args, **kwargs)
        if self.dtypes is DataType.Double and getattr(result, "dtype", None) is DataType.Float:
            # Integers became float32 here, and PyTorch's default dtype is float64.
            result = lowering(*(_typed(arg, DataType.Double) for arg in args), **kwargs)
        if isinstance(result, tuple):
            return tuple(_typed(*pair) for pair in zip(result, self.dtypes, strict=True))
        return _typed(result, self.dtypes)


def _operator(node: Node) -> str:
    name = str(node.meta.get("original_aten", node.target)).removeprefix("aten.")
    return name.partition(".")[0].removesuffix("_forward")


def location_of(node: Node) -> Location | None:
    """The model's innermost line, or PyTorch's if the model is made of its layers alone."""
    return _innermost(node.stack_trace or "")


@lru_cache(maxsize=4096)
def _innermost(stack_trace: str) -> Location | None:
    frames = [Location(file, int(line)) for file, line in _FRAME.findall(stack_trace)]
    own = [frame for frame in frames if not frame.file.startswith(TORCH_FOLDER)]
    return next(reversed(own or frames), None)


def _typed(result: Any, dtype: Any) -> Any:
    """The traced graph has the last word on types."""
    is_cast = isinstance(result, TensorView) and dtype is not None and dtype != result.dtype
    return ops.cast(result, dtype) if is_cast else result
