"""What a user gets when the compiler itself fails: the fusion as text, with the command that compiles it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tilefuse import arguments
from tilefuse.arguments import Argument, TensorSpec
from tilefuse.compiler import InternalError
from tilefuse.dispatch import Dispatcher
from tilefuse.fusion.errors import DefinitionError
from tilefuse.fusion.ir.instance_checks import showing
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ops.context import building, map_leaves
from tilefuse.fusion.text.listing import Input, Listing
from tilefuse.fusion.text.printer import write
from tilefuse.options import Options
from tilefuse.specialization import Layout
from tilefuse.tracing import Call, Classes, Source, identifier


class ListedSource(Source):
    """A definition that has its text form already."""

    listing: Listing


def add_reproducer(
    error: InternalError,
    dispatcher: Dispatcher,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    note: str = "",
) -> None:
    """Ends the message with a `.fuse` file for the call that had these arguments."""
    source, options = dispatcher.source, dispatcher.options
    call = Call(args, kwargs, source.names(args, kwargs))
    inputs: list[Argument] = []
    call.with_inputs(lambda name, value: inputs.append(arguments.describe(name, value)))
    try:
        listing = source.listing if isinstance(source, ListedSource) else _trace_either(source, call)
        text = write(listing, options.params.given() if options.params else {})
    except DefinitionError:  # the fault that matters is the first one
        return
    comments = [_command(listing, inputs, options, error.arch), *filter(None, [note, *map(_layout, inputs)])]
    heading = "".join(f"# {comment}\n" for comment in comments)
    error.args = (f"{error} Save this as bug.fuse to repeat it:\n\n{heading}{text}",)


def _trace_either(source: Source, call: Call) -> Listing:
    try:
        return trace(source, call, is_symbolic=True)
    except DefinitionError:  # Python asked for a size
        return trace(source, call, is_symbolic=False)


def trace(source: Source, call: Call, *, is_symbolic: bool) -> Listing:
    """Calls a function once more, to note its op calls."""
    listing, inputs = Listing(), []

    def declare(name: str, value: Any) -> TensorView:
        argument, word = arguments.describe(name, value), re.sub(r"^(?=\d)", "_", identifier(name))
        inputs.append(argument)
        if argument.view is None:
            return listing.add_input(Input(word, argument.dtype, None))
        actual, order = argument.view.shape, Layout.of(argument.view).order
        # Sizes that are equal share a name, because the function may need them to be.
        shape = tuple(f"n{size}" if is_symbolic and size > 1 else size for size in actual)
        places = tuple(len(order) - 1 - order.index(d) for d in range(len(order)))
        options = {} if list(order) == sorted(order) else {"stride_order": places}
        return listing.add_input(Input(word, argument.dtype, shape, options))

    traced = call.with_inputs(declare)
    with building(listing.fusion, listing.recording), showing(Classes(inputs)):
        returned = source(*traced.args, **traced.kwargs)
    map_leaves(lambda value: None if value is None else listing.recording.add_output(value), returned)
    return listing


def _command(listing: Listing, inputs: Sequence[Argument], options: Options, arch: str) -> str:
    sizes = {
        f"{name}={size}": None
        for declared, argument in zip(listing.inputs, inputs, strict=True)
        if argument.view is not None
        for name, size in zip(declared.shape or (), argument.view.shape, strict=True)
        if isinstance(name, str)
    }
    flags = [f"--arch={arch}", *[f"--sizes={','.join(sizes)}"] * bool(sizes)]
    flags += [f"--fuse={options.fuse}"] * (options.fuse != "auto")
    if options.allow_tf32:
        flags.append(
            "--allow-tf32" if options.allow_tf32 is True else f"--allow-tf32-in={options.allow_tf32}"
        )
    return f"tilefuse compile bug.fuse {' '.join(flags)}"


def _layout(argument: Argument) -> str | None:
    """The commands make dense inputs, so any other layout is for the reader to know."""
    view = argument.view
    if view is None or (view.strides == TensorSpec(view.shape, view.dtype).strides and view.alignment >= 16):
        return None
    return f"{identifier(argument.name)} had strides {list(view.strides)}, aligned to {view.alignment} bytes."
