"""Write one HTML page with a .fuse file's graph, schedules and CUDA. It needs no GPU."""

from __future__ import annotations

import argparse
import webbrowser
from pathlib import Path

from tilefuse.commands import fuse_file, outputs
from tilefuse.view.page import SIGNATURE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    fuse_file.add_arguments(parser)
    parser.add_argument(
        "--output", "-o", type=Path, help="the page (default: the file's name with .html, here)"
    )
    parser.add_argument("--open", action="store_true", help="also show the page in a browser")


def run(arguments: argparse.Namespace) -> int:
    path = arguments.output or Path(
        f"{'fusion' if arguments.file == '-' else Path(arguments.file).stem}.html"
    )
    output = outputs.OutputFile(path, signature=None if arguments.output else SIGNATURE)
    outputs.check([output], [fuse_file.source(arguments)])
    page = fuse_file.FuseFile(arguments).compile().view()
    with outputs.Drafts() as drafts:
        page.save(drafts.of(path))
    print(f"Wrote {path}")
    if arguments.open:
        webbrowser.open(path.resolve().as_uri())
    return 0
