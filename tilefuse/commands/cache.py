"""Show what the disk cache holds, or clear it."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterable
from pathlib import Path

from tilefuse.runtime import cache
from tilefuse.tuning import store

_PARTS: dict[str, Callable[[], Iterable[Path]]] = {"kernels": cache.entries, "tuning": store.files}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--clear",
        nargs="?",
        const="kernels",
        choices=(*_PARTS, "all"),
        help="delete the compiled kernels (the default), the tuner's results, or both",
    )


def summary() -> dict[str, str]:
    kernels = cache.entries()
    mebibytes = sum(status.st_size for status in kernels.values()) / 2**20
    return {
        "cache": str(cache.directory()),
        "kernels": f"{len(kernels)}, in {mebibytes:.1f} of at most {cache.MAX_BYTES >> 20} MiB",
        "tuned": f"{len(store.files())} problem(s)",
    }


def print_table(rows: dict[str, str]) -> None:
    for name, text in rows.items():
        print(f"{name:<10}{text}")


def run(arguments: argparse.Namespace) -> int:
    if arguments.clear:
        paths = [path for part in _PARTS if arguments.clear in (part, "all") for path in _PARTS[part]()]
        for path in paths:
            path.unlink(missing_ok=True)
        print(f"Deleted {len(paths)} file(s).")
    print_table(summary())
    return 0
