"""Splits the lines of `--problems` into records, by the strict rules of CSV."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilefuse.profiler.cells import clean

# Not a numbered row, a spreadsheet's error, or a cell too narrow for its number. A code fence is one.
_COMMENT = re.compile(r"#(?![0-9]|#*$|N/A|[A-Z/0]+[!?])|```")


@dataclass(frozen=True)
class CsvRecord:
    line: int  # the first, counted from 1
    last_line: int
    written: list[str]
    cells: list[str]  # the same, cleaned


class QuoteError(Exception):
    def __init__(self, line: int, reason: csv.Error) -> None:
        super().__init__(str(reason))
        self.line = line


def at(lines: Sequence[str], line: int, delimiter: str) -> CsvRecord:
    """The record that starts on this line. A comment or a rule has no cells."""
    start = lines[line - 1]
    if _COMMENT.match((start if delimiter == " " else start.partition(delimiter)[0]).strip()):
        return CsvRecord(line, line, [], [])  # unparsed, as a quote in a comment opens nothing
    rest = (lines[index] for index in range(line - 1, len(lines)))
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        written = next(reader)
    except csv.Error as error:
        raise QuoteError(line, error) from None
    cells = [clean(cell) for cell in written]
    is_blank = not any(cell.strip("-:") for cell in cells)
    if is_blank or (reader.line_num == 1 and _COMMENT.match(cells[0]) and not any(cells[1:])):
        written, cells = [], []
    return CsvRecord(line, line + reader.line_num - 1, written, cells)


def each_line(lines: Sequence[str], delimiter: str) -> Iterator[CsvRecord]:
    """The record that would start on each line. A title need not be valid CSV."""
    for line in range(1, len(lines) + 1):
        try:
            yield at(lines, line, delimiter)
        except QuoteError:
            written = lines[line - 1].split(delimiter)
            yield CsvRecord(line, line, written, [clean(cell) for cell in written])


def starting(lines: Sequence[str], line: int, delimiter: str) -> Iterator[CsvRecord]:
    """The records with cells, from this line on."""
    while line <= len(lines):
        record = at(lines, line, delimiter)
        if record.cells:
            yield record
        line = record.last_line + 1
