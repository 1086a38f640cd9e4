"""The environment variables that show and check the stages of a compile."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable


def dumped_stages() -> list[str]:
    return os.environ.get("TILEFUSE_DUMP", "").replace(",", " ").split()


def dump(stage: str, subject: str, text: Callable[[], str]) -> None:
    """Prints the program after a stage, if TILEFUSE_DUMP names that stage or is `all`."""
    if not {stage, "all"}.isdisjoint(dumped_stages()):
        print(f"==== {subject} after {stage}\n{text()}", file=sys.stderr)


def is_verifying() -> bool:
    return os.environ.get("TILEFUSE_VERIFY", "0") not in ("", "0")
