"""Results as CSV, and as a roofline."""

from __future__ import annotations

import csv
import importlib
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from tilefuse.commands.outputs import Drafts
from tilefuse.fusion.errors import InputError

LABEL = "Label"
PNG_SIGNATURE = re.compile(rb"\x89PNG.*tEXtSoftware\0tilefuse", re.DOTALL)


class Table:
    """Writes each row at once, so that an interrupted sweep keeps what it has. No row makes no file."""

    def __init__(self, path: Path | None, columns: Sequence[str], drafts: Drafts, *, append: bool) -> None:
        self._path, self._columns, self._drafts, self._append = path, list(columns), drafts, append
        self._file: TextIO | None = None
        self._old = ""
        if path and append and path.is_file():
            self._old = path.read_text(encoding="utf-8-sig", errors="replace")
        if self._old:
            header = self._old.splitlines()[0].replace('"', "").split(",")
            if header not in (self._columns, [*columns, LABEL]):
                cause = (
                    f"no column {LABEL} for" if [*header, LABEL] == self._columns else "other columns than"
                )
                raise InputError(f"{path} has {cause} these results. Choose another --output.")
            self._columns = header

    def _open(self) -> TextIO:
        file = sys.stdout
        if self._path:
            path = self._path if self._append else self._drafts.of(self._path)
            file = path.open("a", encoding="utf-8", newline="")
        if not self._old:
            csv.writer(file, lineterminator="\n").writerow(self._columns)
        elif not self._old.endswith("\n"):
            file.write("\n")
        return file

    def add(self, row: Mapping[str, Any]) -> None:
        self._file = self._file or self._open()
        writer = csv.DictWriter(self._file, self._columns, lineterminator="\n")
        writer.writerow({name: f"{v:.7g}" if isinstance(v, float) else v for name, v in row.items()})
        self._file.flush()

    def close(self) -> None:
        if self._path and self._file:
            self._file.close()


class Roofline:
    """A roofline plot. It is made before the sweep, so that a missing library or a wrong path fails early."""

    def __init__(self, path: Path) -> None:
        try:
            self._figure = importlib.import_module("matplotlib.figure").Figure(figsize=(8, 5), layout="tight")
        except ImportError:
            raise InputError("--plot needs matplotlib: pip install matplotlib.") from None
        if path.suffix[1:].lower() not in self._figure.canvas.get_supported_filetypes():
            raise InputError(f"--plot={path} has no known format. End it in .png, .svg or .pdf.")
        if not path.parent.is_dir():
            raise InputError(f"--plot={path}: there is no folder {path.parent}.")
        self._format = path.suffix[1:].lower()

    def draw(
        self, path: Path, rows: Sequence[Mapping[str, Any]], title: str, bytes_per_second: float
    ) -> None:
        """Draws the plot.

        The slanted roof is the card's memory, and the flat one the best rate among the rows.
        """
        axes = self._figure.subplots()
        intensities = [row["Flops"] / row["Bytes"] for row in rows]
        for provider in dict.fromkeys(row["Provider"] for row in rows):
            own = [row for row in rows if row["Provider"] == provider]
            points = [(row["Flops"] / row["Bytes"], row["GFLOPs"] / 1e3) for row in own if "GFLOPs" in row]
            if points:
                axes.scatter(*zip(*points, strict=True), label=provider, alpha=0.7, zorder=3)
        left, right, slope = min(intensities) / 2, max(intensities) * 2, bytes_per_second / 1e12
        if best := max(row.get("GFLOPs", 0) for row in rows) / 1e3:
            left, right = min(left, best / slope / 2), max(right, best / slope * 2)
            axes.plot([best / slope, right], [best, best], "k--", label=f"best measured, {best:.3g} TFLOP/s")
        else:
            axes.vlines(intensities, left * slope, [x * slope for x in intensities], label="not timed")
        ridge = best / slope or right
        axes.plot([left, ridge], [left * slope, ridge * slope], "k", label=f"memory, {slope:.2f} TB/s")
        axes.set(xscale="log", yscale="log", xlabel="FLOP per byte", ylabel="TFLOP/s", title=title)
        axes.grid(alpha=0.3)
        axes.legend()
        signed = {"metadata": {"Software": "tilefuse"}} if self._format == "png" else {}
        self._figure.savefig(path, format=self._format, **signed)
