"""Winners on disk: a folder for each problem, with a JSON file for each card. docs/tuning.md has the format.

A file is published by renaming, so readers never see half of one and writers need no lock.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tilefuse.fusion.errors import ScheduleError
from tilefuse.fusion.index import algebra
from tilefuse.fusion.ir.printer import definition
from tilefuse.runtime import cache
from tilefuse.runtime.driver import Card
from tilefuse.scheduler.analysis.specialize import copy_fusion
from tilefuse.scheduler.matmul.params import MatmulParams
from tilefuse.scheduler.plan import MatmulSegment

VERSION = 1
_NAME = re.compile(r"[0-9a-f]{32}/[a-z0-9-]+-[0-9]+sm\.json")

_unsaved: dict[Path, dict[str, Any]] = {}  # winners that could not be written, so that none is tuned twice


def describe(segment: MatmulSegment, fixed: MatmulParams | None) -> dict[str, Any]:
    """All that the winner depends on but the card, and none of the user's names."""
    fusion = copy_fusion(segment.fusion, {var: algebra.expr(size) for var, size in segment.sizes.items()})
    lines = []
    for n, tv in enumerate(fusion.tensors):
        tv.name = f"t{n}"
        place = f", strides {list(tv.memory.strides)}, aligned to {tv.memory.alignment}" if tv.memory else ""
        lines.append(f"{tv.name}: {tv.dtype.short}{list(tv.extents)} = {definition(tv)}{place}")
    return {"arch": fusion.gpu.arch, "fixed": fixed.given() if fixed else {}, "tensors": lines}


def _read(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or damaged."""
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return document if isinstance(document, dict) else {}


def _winners(document: dict[str, Any]) -> list[Any]:
    winners = document.get("winners")
    return winners if document.get("version") == VERSION and isinstance(winners, list) else []


def files() -> list[Path]:
    """The files that the tuner wrote, known by name and by content, and not those behind a link."""
    root, found = cache.directory() / "tuning", []
    for path in root.glob("*/*.json"):
        is_plain = path.is_file() and not path.is_symlink() and not path.parent.is_symlink()
        if is_plain and _NAME.fullmatch(path.relative_to(root).as_posix()):
            with contextlib.suppress(FileNotFoundError):  # another process is clearing
                if {"version", "winners"} <= _read(path).keys() or not path.stat().st_size:
                    found.append(path)
    return found


class Record:
    """The winners of one problem."""

    def __init__(self, problem: dict[str, Any]) -> None:
        self._problem = problem
        digest = hashlib.sha256(json.dumps(problem, sort_keys=True).encode()).hexdigest()
        self.folder = cache.directory() / "tuning" / digest[:32]

    def path(self, card: Card) -> Path:
        name = re.sub(r"[^a-z0-9]+", "-", card.name.lower())
        return self.folder / f"{name}-{card.gpu.sm_count}sm.json"

    def winners(self, card: Card | None) -> Iterator[MatmulParams]:
        """Newest first. Without a card, those of any card."""
        paths = []
        with contextlib.suppress(OSError):
            paths = [self.path(card)] if card else sorted(self.folder.glob("*.json"))
        for path in paths:
            unsaved = [_unsaved[path]] if path in _unsaved else []
            for winner in (*unsaved, *_winners(_read(path))):
                try:
                    params = MatmulParams(**winner["params"])
                except (TypeError, KeyError, ScheduleError):  # damaged, or another release's parameters
                    continue
                yield params

    def add(self, card: Card, winner: dict[str, Any]) -> str | None:
        """Put a winner before those that are there. Returns the reason if it could not be written."""
        path = self.path(card)
        old = _read(path)
        reason = None
        if isinstance(version := old.get("version"), int) and version > VERSION:
            reason = f"{path} has the newer format {version}"
        elif os.path.islink(path):
            reason = f"{path} is a link"
        elif os.path.exists(path) and not os.access(path, os.R_OK):
            reason = f"{path} cannot be read"
        if reason:
            _unsaved[path] = winner
            return reason
        document = {
            "version": VERSION,
            "card": {"name": card.name, "sm_count": card.gpu.sm_count},
            "problem": self._problem,
            "winners": [winner, *_winners(old)],
        }
        draft = path.with_name(f"{uuid.uuid4().hex}.draft")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")
            draft.replace(path)
        except OSError as error:
            with contextlib.suppress(OSError):
                draft.unlink()
            _unsaved[path] = winner
            return f"{self.folder} cannot be written ({error.strerror})"
        return None
