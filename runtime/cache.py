"""Compiled kernels, kept in memory and on disk.

An entry is one zip file, whose checksums expose a truncated or damaged one. It is published by renaming, so
readers never see half of it, and writers need no lock. A folder that cannot be written only costs time.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
import uuid
import zipfile
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path

from tilefuse.runtime import nvrtc
from tilefuse.runtime.nvrtc import Binary

MAX_BYTES = 512 << 20  # about 10,000 matmul kernels
# Looking through a full cache takes as long as a compile, so entries take turns by their hash: one in 32.
_BYTES_FOR_EACH_TURN = 16 << 20
_FORMAT = 1
_SUFFIX = ".kernel"
_NAME = re.compile(r"([0-9a-f]{64}|draft-[0-9a-f]{32})" + re.escape(_SUFFIX))
_START = re.compile(rb"PK\x03\x04.{26}cubin|\Z", re.DOTALL)  # a crash may leave an entry empty


def directory() -> Path:
    if chosen := os.environ.get("TILEFUSE_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "tilefuse"


def entry_path(source: str, arch: str) -> Path:
    identity = repr((_FORMAT, nvrtc.version(), nvrtc.OPTIONS, arch, source))
    return directory() / "kernels" / (hashlib.sha256(identity.encode()).hexdigest() + _SUFFIX)


def _load(path: Path) -> Binary | None:
    try:
        with zipfile.ZipFile(path) as entry:
            found = Binary(entry.read("cubin"), entry.read("ptx").decode(), entry.read("log").decode())
    except (OSError, EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # eviction goes by last use
    return found


def _store(path: Path, compiled: Binary) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"draft-{uuid.uuid4().hex}{_SUFFIX}")  # if a crash leaves it, eviction takes it
    try:
        with zipfile.ZipFile(draft, "x", zipfile.ZIP_DEFLATED) as entry:
            entry.writestr("cubin", compiled.cubin)
            entry.writestr("ptx", compiled.ptx)
            entry.writestr("log", compiled.log)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def entries() -> dict[Path, os.stat_result]:
    """The files that this cache wrote, known by name and by content. The folder may hold a user's too."""
    found = {}
    for path in (directory() / "kernels").glob(f"*{_SUFFIX}"):
        with contextlib.suppress(OSError):  # another process is evicting, or the file is not ours to read
            status = path.lstat()
            if _NAME.fullmatch(path.name) and stat.S_ISREG(status.st_mode):
                with path.open("rb", buffering=0) as file:
                    if _START.match(file.read(64)):
                        found[path] = status
    return found


def _evict() -> None:
    by_age = sorted((status.st_mtime_ns, status.st_size, path) for path, status in entries().items())
    excess = sum(size for _, size, _ in by_age) - MAX_BYTES
    for _, size, path in by_age:
        if excess <= 0:
            break
        path.unlink(missing_ok=True)
        excess -= size


def load_or_compile(source: str, arch: str) -> Binary:
    path = entry_path(source, arch)
    if (compiled := _load(path)) is None:
        compiled = nvrtc.compile_source(source, arch)
        with contextlib.suppress(OSError):
            _store(path, compiled)
            if int(path.stem, 16) % max(1, MAX_BYTES // _BYTES_FOR_EACH_TURN) == 0:
                _evict()
    return compiled


binary = lru_cache(maxsize=256)(load_or_compile)


def in_parallel(jobs: Iterable[tuple[str, str]]) -> None:
    """Bring each (source, arch) into the cache. The threads end with the call, so a later fork is safe."""
    distinct = list(dict.fromkeys(jobs))
    with ThreadPoolExecutor(max(1, min(len(distinct), os.cpu_count() or 1))) as pool:
        list(pool.map(lambda job: binary(*job), distinct))
