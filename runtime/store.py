"""The cache folder: where it is, how a file gets into it, and how it stays bounded.

An entry is one zip file, whose checksums expose a truncated or damaged one. It is published by renaming, so
readers never see half of it, and writers need no lock. A folder that cannot be written only costs time.
"""

from __future__ import annotations

import contextlib
import io
import os
import re
import stat
import uuid
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

MAX_BYTES = 512 << 20  # about 10,000 matmul kernels
# Looking through a full cache takes as long as a compile. So an entry's key draws lots, by its size, and that
# happens about once for each such share of the bound that is written.
_SHARE_BETWEEN_EVICTIONS = 32
_BLOCK_BYTES = 4096  # the least that a file takes on disk


def directory() -> Path:
    if chosen := os.environ.get("TILEFUSE_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "tilefuse"


def publish(path: Path, content: bytes, draft_suffix: str) -> None:
    """Writes a file whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"draft-{uuid.uuid4().hex}{draft_suffix}")
    try:
        with draft.open("xb") as file:
            file.write(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@dataclass(frozen=True)
class Shelf:
    """One kind of entry, in a folder of its own. A key is a SHA-256 digest."""

    folder: str
    suffix: str
    first_member: str  # by which an entry is told from a user's file

    def path(self, key: str) -> Path:
        return directory() / self.folder / (key + self.suffix)

    def load(self, key: str) -> dict[str, bytes] | None:
        """The entry's members, or None if it is missing or damaged."""
        path = self.path(key)
        try:
            with zipfile.ZipFile(path) as entry:
                members = {name: entry.read(name) for name in entry.namelist()}
        except (OSError, EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # eviction goes by last use
        return members

    def save(self, key: str, members: Mapping[str, bytes | str]) -> None:
        assert next(iter(members)) == self.first_member
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as entry:
            for name, member in members.items():
                entry.writestr(name, member)
        with contextlib.suppress(OSError):
            publish(
                self.path(key), content.getvalue(), self.suffix
            )  # eviction takes a draft that a crash leaves
            odds = MAX_BYTES // _SHARE_BETWEEN_EVICTIONS // max(_BLOCK_BYTES, content.tell())
            if int(key, 16) % max(1, odds) == 0:
                _evict()

    def entries(self) -> dict[Path, os.stat_result]:
        """The files that this shelf wrote, known by name and by content. The folder may hold a user's too."""
        name = re.compile(r"([0-9a-f]{64}|draft-[0-9a-f]{32})" + re.escape(self.suffix))
        start = re.compile(
            rb"PK\x03\x04.{26}%b|\Z" % self.first_member.encode(), re.DOTALL
        )  # a crash may empty one
        found = {}
        for path in (directory() / self.folder).glob(f"*{self.suffix}"):
            with contextlib.suppress(OSError):  # another process is evicting, or the file is not ours to read
                status = path.lstat()
                if name.fullmatch(path.name) and stat.S_ISREG(status.st_mode):
                    with path.open("rb", buffering=0) as file:
                        if start.match(file.read(64)):
                            found[path] = status
        return found


KERNELS = Shelf("kernels", ".kernel", "cubin")
PLANS = Shelf("plans", ".plan", "data.json")  # plans, lowered kernels and the backend's graphs


def entries() -> dict[Path, os.stat_result]:
    return KERNELS.entries() | PLANS.entries()


def _evict() -> None:
    by_age = sorted(
        (found.st_mtime_ns, max(found.st_size, _BLOCK_BYTES), path) for path, found in entries().items()
    )
    excess = sum(size for _, size, _ in by_age) - MAX_BYTES
    for _, size, path in by_age:
        if excess <= 0:
            break
        path.unlink(missing_ok=True)
        excess -= size
