"""What is known of the libraries whose code is not followed: the standard one, and the array libraries."""

from __future__ import annotations

import contextvars
import io
import os
import random
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

_PACKAGES = sys.stdlib_module_names | {"tilefuse", "numpy", "ml_dtypes", "torch", "cupy", "jax", "_pytest"}
_UNPREDICTABLE = re.compile(
    r"time\.(time|perf_counter|monotonic|process_time)(_ns)?|_?datetime\.(now|utcnow|today)"
    r"|(posix|os)\.urandom|uuid\.uuid\d|secrets\..*|builtins\.input|_?io\.open|pathlib.*\.read_\w+"
    r"|numpy\.load\w*|torch.*\.(load|rand\w*|normal|bernoulli|multinomial)"
)
_REFLECTION = re.compile(
    r"builtins\.(vars|dir|eval)|dataclasses\.(asdict|astuple|replace)|copy\.\w*copy|operator\.attrgetter"
)
_TORCH_MODES = re.compile(r"is_\w+_enabled|get_default_(dtype|device)|get_float32_matmul_precision")
# Methods of containers that tell their caller nothing.
WRITERS = frozenset({"append", "appendleft", "extend", "insert", "add", "update", "clear", "discard"})
ARRAY_METADATA = frozenset({"shape", "ndim", "dtype"})


def _module_name(value: object) -> str:
    if isinstance(value, FunctionType):  # a wrapper takes the `__module__` of what it wraps
        return str(value.__globals__.get("__name__"))
    if isinstance(value, ModuleType):
        return value.__name__
    return str(value.__module__ if isinstance(value, type) else type(value).__module__)


def is_library(value: object) -> bool:
    """Whether this function, module, class or instance's class is a library's, and not the user's."""
    name = _module_name(value)
    if name.partition(".")[0] not in _PACKAGES:
        return False
    # A user's own `profile.py` or `tests` package may have a library's name.
    file = getattr(sys.modules.get(name), "__file__", None)
    is_standard = name.partition(".")[0] in sys.stdlib_module_names
    return not (is_standard and file) or file.startswith(os.path.dirname(os.__file__))


def is_ours(value: object) -> bool:
    return _module_name(value).partition(".")[0] == "tilefuse"


def _full_name(function: object) -> str:
    owner = getattr(function, "__self__", None)
    module = getattr(function, "__module__", None) or getattr(owner, "__module__", None)
    return f"{module}.{getattr(function, '__name__', '')}"


def is_unpredictable(value: object) -> bool:
    """Whether using it may give another result each time: a clock, a file, an iterator."""
    if hasattr(type(value), "__next__"):
        return not (isinstance(value, io.IOBase) and (value.closed or not value.readable()))
    return callable(value) and _UNPREDICTABLE.fullmatch(_full_name(value)) is not None


def reflects(function: object) -> bool:
    """Whether it reads attributes that the calling code does not name."""
    return callable(function) and _REFLECTION.fullmatch(_full_name(function)) is not None


def hidden_state(value: object) -> Callable[[], Any] | None:
    """A function that gives the state which this value reads, if that is in no attribute."""
    if value is os.getenv:
        return lambda: os.environ
    if isinstance(value, contextvars.ContextVar):
        return lambda: value.get(None)
    is_torch = callable(value) and _full_name(value).startswith("torch.")
    is_mode = is_torch and _TORCH_MODES.fullmatch(getattr(value, "__name__", ""))
    return value if is_mode and callable(value) else None


def generator_state(value: object) -> Callable[[], object] | None:
    """A function that gives the state of a generator of random numbers, if this is one."""
    if isinstance(value, random.SystemRandom):
        return object
    if isinstance(value, random.Random):
        return value.getstate
    if isinstance(value, np.random.RandomState):
        return lambda: repr(value.get_state()[1:]) + value.get_state()[1].tobytes().hex()  # type: ignore[index]
    if isinstance(value, np.random.Generator):
        return lambda: repr(value.bit_generator.state)
    return None


def is_torch(value: object, name: str) -> bool:
    """Whether the value is a `torch.Tensor` or a `torch.nn.Module`, by the part after `torch.`."""
    kind: Any = sys.modules.get("torch")
    for part in name.split("."):
        kind = getattr(kind, part, None)
    return kind is not None and issubclass(type(value), kind)


def contents(array: Any) -> bytes:
    """The elements of a PyTorch tensor, or of an array that NumPy or CuPy can copy to the host."""
    if is_torch(array, "Tensor"):
        array = array.detach().cpu().resolve_conj().reshape(-1).contiguous().view(sys.modules["torch"].uint8)
    return np.asarray(array.get() if hasattr(array, "__cuda_array_interface__") else array).tobytes()


@contextmanager
def noting_tensor_reads(note: Callable[[Any], None]) -> Iterator[None]:
    """Calls `note` with each PyTorch tensor whose elements are about to be read."""
    torch = sys.modules["torch"]

    def intercept(mode: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(getattr(function, "__self__", function), "__name__", "")
        if name not in ARRAY_METADATA | {"size", "dim", "numel", "device", "__len__"}:
            for leaf in torch.utils._pytree.tree_leaves((args, kwargs)):
                if isinstance(leaf, torch.Tensor):
                    note(leaf)
        return function(*args, **(kwargs or {}))

    with type("NotingReads", (torch.overrides.TorchFunctionMode,), {"__torch_function__": intercept})():
        yield
