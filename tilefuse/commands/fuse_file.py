"""What the commands that take a `.fuse` file share: their flags, reading it, and choosing its sizes."""

from __future__ import annotations

import argparse
import math
import re
import sys
from pathlib import Path
from typing import IO, Any

from tilefuse.arguments import TensorSpec
from tilefuse.commands.decoding import decode
from tilefuse.definition import parse
from tilefuse.fusion.dtypes import Kind
from tilefuse.fusion.errors import InputError
from tilefuse.fusion.text.listing import Input
from tilefuse.fusion.text.parser import suggestion
from tilefuse.fusion.text.syntax import MAX_CHARACTERS
from tilefuse.program import Program

_COMPILED_ELEMENTS = 4096 * 4096  # enough to fill a card, so that the kernel is a typical one
_LEAST_SIDE = 16  # of an image or a batch, however large its given sizes are
_BYTES_PER_CHARACTER = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="a .fuse file, or - for standard input")
    parser.add_argument(
        "--sizes",
        type=_sizes,
        action="extend",
        default=[],
        metavar="M=512,...",
        help="the symbolic sizes (default: one power of two, which is printed)",
    )
    parser.add_argument("--arch", help="the instructions to use, such as sm_90a or sm_80")
    parser.add_argument(
        "--fuse",
        choices=("auto", "always", "never"),
        default="auto",
        help="whether a matmul's kernel takes on gates, prologues and reductions (default: where it pays)",
    )
    parser.add_argument("--allow-tf32", action="store_true", help="let float32 products round their operands")
    parser.add_argument(
        "--allow-tf32-in", dest="allow_tf32", choices=("matmul", "conv"), help="only in those"
    )


def _sizes(text: str) -> list[tuple[str, int]]:
    found = [re.fullmatch(r"\s*(\w+)\s*=\s*([0-9]{1,18})\s*", part) for part in text.split(",")]
    if not all(found):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list such as M=512,K=64")
    return [(match[1], int(match[2])) for match in found if match]


def _read(name: str) -> str:
    limit = _BYTES_PER_CHARACTER * (MAX_CHARACTERS + 2)  # enough for the parser to see that it is too long
    if name == "-":
        data = sys.stdin.buffer.read(limit)
    else:
        with Path(name).open("rb") as file:
            data = file.read(limit)
    return decode(data, "Standard input" if name == "-" else name)


def source(arguments: argparse.Namespace) -> Path | IO[str]:
    """What is read, for `outputs.check`. Standard input may be a file too."""
    return sys.stdin if arguments.file == "-" else Path(arguments.file)


class FuseFile:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.fd = parse(_read(arguments.file), filename=None if arguments.file == "-" else arguments.file)
        self.listing = self.fd._listing
        self.options = {"arch": arguments.arch, "fuse": arguments.fuse, "allow_tf32": arguments.allow_tf32}
        self.sizes: dict[str, int] = dict(arguments.sizes)
        shapes = (listed.shape or () for listed in self.listing.inputs)
        self._names = list(dict.fromkeys(s for shape in shapes for s in shape if isinstance(s, str)))
        for name in self.sizes:
            if name not in self._names:
                advice = suggestion(name, self._names, f"Its sizes are: {', '.join(self._names) or 'none'}.")
                raise InputError(f"{arguments.file} has no size {name}. {advice}")

    def choose_sizes(self, elements: int) -> None:
        """Chooses a value for each size.

        Those that no flag gives get one power of two, which keeps each input near `elements`.
        """
        missing = [name for name in self._names if name not in self.sizes]
        size = math.isqrt(elements)
        for shape in (listed.shape or () for listed in self.listing.inputs):
            rank = sum(extent in missing for extent in shape)
            known = math.prod(self.sizes.get(e, 1) if isinstance(e, str) else e for e in shape)
            while size > 2 and size**rank > elements:
                size //= 2
            while rank and len(shape) > 2 and size > _LEAST_SIDE and size**rank * known > elements:
                size //= 2
        self.sizes |= dict.fromkeys(missing, size)
        if missing:
            chosen = ",".join(f"{name}={size}" for name in missing)
            print(f"tilefuse: using --sizes={chosen}", file=sys.stderr)

    def spec(self, listed: Input) -> TensorSpec:
        """The input as a dense TensorSpec, in the declared stride order."""
        shape = [self.sizes[size] if isinstance(size, str) else size for size in listed.shape or ()]
        places = listed.options.get("stride_order") or range(len(shape))[::-1]
        strides = [math.prod(n for n, p in zip(shape, places, strict=True) if p < place) for place in places]
        return TensorSpec(shape, listed.dtype, strides)

    def compile(self) -> Program:
        self.choose_sizes(_COMPILED_ELEMENTS)
        inputs: list[Any] = [
            (True if listed.dtype.kind is Kind.Bool else 1) if listed.shape is None else self.spec(listed)
            for listed in self.listing.inputs
        ]
        return self.fd.compile(inputs, **self.options)
