"""Write one HTML page with a .fuse file's graph, schedules and CUDA. It needs no GPU."""

from __future__ import annotations

import argparse
import webbrowser
from pathlib import Path

from tilefuse.commands import fuse_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    fuse_file.add_arguments(parser)
    parser.add_argument(
        "--output", "-o", type=Path, help="the page (default: the file's name with .html, here)"
    )
    parser.add_argument("--open", action="store_true", help="also show the page in a browser")


def run(arguments: argparse.Namespace) -> int:
    page = fuse_file.FuseFile(arguments).compile().view()
    path = arguments.output or Path(
        f"{'fusion' if arguments.file == '-' else Path(arguments.file).stem}.html"
    )
    fuse_file.refuse_to_overwrite(path, arguments.file)
    page.save(path)
    print(f"Wrote {path}")
    if arguments.open:
        webbrowser.open(path.resolve().as_uri())
    return 0
