"""`tilefuse.jit`: a fusion traced from a Python function."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

from tilefuse.autograd.passes import Training, compile_training
from tilefuse.compiler import InternalError
from tilefuse.dispatch import Dispatchers
from tilefuse.fusion.errors import DefinitionError
from tilefuse.guards.libraries import is_torch
from tilefuse.options import NAMES, Options
from tilefuse.program import Program
from tilefuse.reproducer import add_reproducer
from tilefuse.tracing import Source

_UNSET: Any = object()


class _Function(Source):
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function: Callable[..., Any] = function
        self.name = getattr(function, "__name__", "fusion")
        self.is_known_valid = False
        self._parameters = list(_signature(function).parameters.values())
        by_name = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
        self.keywords = frozenset(p.name for p in self._parameters if p.kind in by_name)
        takes_any = any(p.kind is p.VAR_KEYWORD for p in self._parameters)
        if takes_any and "out" in getattr(
            getattr(inspect.unwrap(function), "__code__", None), "co_consts", ()
        ):
            self.keywords |= {"out"}  # it looks that up in its **kwargs

    def names(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[str]:
        named = [p.name for p in self._parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        rest = next((p.name for p in self._parameters if p.kind is p.VAR_POSITIONAL), "args")
        return named[: len(args)] + [f"{rest}[{i}]" for i in range(len(args) - len(named))]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def _signature(function: Any) -> inspect.Signature:
    try:
        return inspect.signature(function.forward if is_torch(function, "nn.Module") else function)
    except ValueError:  # some built-in functions have none
        return inspect.Signature()


class Jitted:
    """A function that is traced and compiled for each kind of arguments that it meets."""

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        if not callable(function):
            raise DefinitionError(f"jit takes a function, not {function!r}. Options are keywords.")
        functools.update_wrapper(self, function, updated=())
        self._options, self._source = options, _Function(function)
        self._dispatchers = Dispatchers(self._source)
        self._run = self._dispatchers[options].run

    def __call__(self, /, *args: Any, out: Any = _UNSET, **kwargs: Any) -> Any:
        if out is _UNSET:
            out = None
        elif "out" in self._source.keywords:
            kwargs["out"], out = out, None
        try:
            return self._run(args, kwargs, out)
        except InternalError as error:
            add_reproducer(error, self._dispatchers[self._options], args, kwargs)
            raise

    def compile(self, /, *args: Any, **kwargs: Any) -> Program:
        """Compile for these arguments without running. Keywords that are not options go to the function."""
        dispatcher, out = self._dispatchers[self._take_options(kwargs)], self._source.take_out(kwargs)
        try:
            return Program(dispatcher, dispatcher.compile(args, kwargs, out))
        except InternalError as error:
            add_reproducer(error, dispatcher, args, kwargs)
            raise

    def compile_training(self, /, *args: Any, **kwargs: Any) -> Training:
        """Compiles the forward and the backward pass. A TensorSpec of floats requires a gradient."""
        return compile_training(self._source, self._take_options(kwargs), args, kwargs)

    def _take_options(self, kwargs: dict[str, Any]) -> Options:
        """Removes the options from `kwargs`. A name that the function has too is the function's."""
        names = [name for name in NAMES if name in kwargs and name not in self._source.keywords]
        return self._options.updated({name: kwargs.pop(name) for name in names})

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else JittedMethod(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickle by name, as a function does, if the name leads here."""
        name = vars(self).get("__qualname__", "")
        found: object = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (Jitted, (self._source.function, self._options))

    def __deepcopy__(self, memo: dict[int, Any]) -> Jitted:
        """A method or a module is copied with its object. A function is its own copy, as in Python."""
        function = copy.deepcopy(self._source.function, memo)
        if id(self) in memo:  # the object holds this, so copying it has come here again
            made: Jitted = memo[id(self)]
            return made
        return self if function is self._source.function else Jitted(function, self._options)


class JittedMethod:
    """A jitted function of a class, bound to an instance."""

    def __init__(self, function: Jitted, instance: object) -> None:
        self.__func__, self.__self__ = function, instance

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def compile(self, /, *args: Any, **kwargs: Any) -> Program:
        return self.__func__.compile(self.__self__, *args, **kwargs).bound_to(self.__self__)

    def compile_training(self, /, *args: Any, **kwargs: Any) -> Training:
        return self.__func__.compile_training(self.__self__, *args, **kwargs)

    @property
    def __wrapped__(self) -> Any:
        return self.__func__._source.function.__get__(self.__self__)

    @property
    def __name__(self) -> str:
        return self.__func__._source.name

    def __eq__(self, other: object) -> bool:
        is_method = isinstance(other, JittedMethod) and other.__func__ is self.__func__
        return is_method and getattr(other, "__self__", None) is self.__self__

    def __hash__(self) -> int:
        return hash((self.__func__, id(self.__self__)))

    def __reduce__(self) -> tuple[Any, ...]:
        return JittedMethod, (self.__func__, self.__self__)


@overload
def jit(function: Callable[..., Any], /, **options: Any) -> Jitted: ...
@overload
def jit(**options: Any) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Compile a function of tensors. Use it as `@jit`, `@jit(**options)` or `jit(function, **options)`.

    Tensors and Python floats are run-time inputs. Other arguments are part of the specialization, and so is
    the outside state that the function reads. The options are `device`, `arch`, `params`, `schedule`, `tune`,
    `fuse` and `allow_tf32`.
    """
    chosen = Options().updated(options)
    return functools.partial(Jitted, options=chosen) if function is None else Jitted(function, chosen)
