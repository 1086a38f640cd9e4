"""How every command writes files: one check of where they go, and drafts that replace them on success."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
import sys
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

from tilefuse.fusion.errors import InputError

_HEAD_BYTES = 4096  # every signature lies within them


@dataclass(frozen=True)
class OutputFile:
    """A file that a command writes.

    If the command chose its name, and not the user, `signature` matches the start of the files that the
    command writes. No other file is replaced there.
    """

    path: Path
    flag: str = "--output"
    signature: re.Pattern[bytes] | None = None


def _identity(file: Path | IO[Any]) -> object:
    """What is equal for every path, symbolic link, hard link and open stream of one file."""
    try:
        status = file.stat() if isinstance(file, Path) else os.fstat(file.fileno())
    except OSError:
        return os.path.realpath(file) if isinstance(file, Path) else file
    return status.st_dev, status.st_ino


def _is_signed(path: Path, signature: re.Pattern[bytes]) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return signature.match(file.read(_HEAD_BYTES)) is not None


def check(outputs: Iterable[OutputFile], inputs: Iterable[Path | IO[Any]] = ()) -> None:
    """Refuses an output that is an input, another output, or someone's file under a name that we chose."""
    taken = {_identity(file): "one of the files that this command reads" for file in inputs}
    for output in outputs:
        path, identity = output.path, _identity(output.path)
        if path.is_dir():
            raise InputError(f"{path} is a folder. Give another {output.flag}.")
        if identity in taken and not path.is_char_device():  # a terminal or /dev/null holds nothing
            raise InputError(f"{path} is {taken[identity]}. Give another {output.flag}.")
        taken[identity] = f"the same file as {path}, which {output.flag} writes"
        if output.signature and os.path.lexists(path) and not _is_signed(path, output.signature):
            raise InputError(
                f"{path} exists, and tilefuse does not know it as its own. "
                f"Move it, or give another {output.flag}."
            )
        if path.exists() and not os.access(path, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))


class Drafts:
    """The files of one command. They replace earlier ones when the block ends, and go if it raises."""

    def __init__(self) -> None:
        self._targets: dict[Path, Path] = {}  # of each draft

    def of(self, path: Path) -> Path:
        """Where to write what `path` is to hold. A new file is its own draft, and so is a stream."""
        is_stream = _identity(path) in (_identity(sys.stdout), _identity(sys.stderr))
        if path.exists() and (is_stream or not path.is_file()):
            return path
        draft = target = Path(os.path.realpath(path))
        if target.exists():
            draft = target.with_stem(f"{target.stem}.draft-{uuid.uuid4().hex[:8]}")
        draft.touch(exist_ok=False)
        self._targets[draft] = target
        shutil.copymode(target, draft)
        return draft

    def set_aside(self) -> None:
        """Keeps the drafts of a command that failed, beside the earlier files and not in their place."""
        for draft, target in self._targets.items():
            if draft != target:
                print(f"tilefuse: {target} stays as it was, and the new one is {draft.name}", file=sys.stderr)
        self._targets.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        for draft, target in self._targets.items():
            if failure is None:
                draft.replace(target)
            else:
                with contextlib.suppress(OSError):
                    draft.unlink()
