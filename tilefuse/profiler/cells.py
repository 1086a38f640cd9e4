"""Reads one cell of `--problems` as a flag's values. A cell with two readings raises ValueError."""

from __future__ import annotations

import re
import unicodedata
from decimal import Decimal
from typing import Any

from tilefuse.profiler import flags
from tilefuse.profiler.flags import Flag

_GROUPED = re.compile(r"([1-9][0-9]{0,2}([,.' _\u2019])[0-9]{3}(?:\2[0-9]{3})*)(?:(?!\2)[.,]0+)?")
_DECIMAL = re.compile(r"\+?[0-9]+([.,][0-9]*)?([eE][+-]?[0-9]{1,2})?")
_LIST_OF_SIZES = re.compile(r"(16|32|64|128|256|512)(,(128|256|512))+")  # which digit groups can spell too
# The marks that keep a spreadsheet from converting a value. With nothing in them they are ditto marks.
_GUARDED = re.compile(r"""=?["']?([^"'=].*?)["']?""")


def _plain(character: str) -> str:
    """Normalizes spaces and widths alone, since NFKC as a whole would turn a raised 10 into digits."""
    category = unicodedata.category(character)
    if category == "Zs" or unicodedata.east_asian_width(character) == "F":
        return unicodedata.normalize("NFKC", character)
    return "" if category == "Cf" else character


def clean(cell: str) -> str:
    """Removes invisible characters, and the marks around a value."""
    text = "".join(map(_plain, cell)).replace("\u2212", "-").strip()
    return guarded[1].strip() if (guarded := _GUARDED.fullmatch(text)) else text


def _with_point(text: str, delimiter: str) -> str:
    if "," in text and (delimiter == "," or re.fullmatch(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}", text)):
        raise ValueError(
            f"the comma in {text!r} may or may not be a decimal mark; use a point, and a row for each value"
        )
    return text.replace(",", ".")


def _plain_size(text: str, delimiter: str) -> str:
    """Reads `4,096`, `4 096`, `4096.0` and `4.096E+03` as 4096. Anything else stays, to be refused."""
    if grouped := _GROUPED.fullmatch(text):
        digits, mark = re.sub(r"[^0-9]", "", grouped[1]), grouped[2]
        may_be_decimal = re.fullmatch(r"[0-9]+[.,][0-9]{3}", text) and not mark == delimiter == ","
        if may_be_decimal and (text.endswith("000") or delimiter == ","):
            raise ValueError(f"{text!r} may hold a decimal mark; write {digits}, or {text[:-4]}")
        if _LIST_OF_SIZES.fullmatch(text):
            raise ValueError(f"{text!r} may be a list; write {digits}, or a row for each size")
        return digits
    if _DECIMAL.fullmatch(text):
        value = Decimal(_with_point(text, delimiter))
        if value == value.to_integral_value():
            return str(int(value))
    return text


def values(flag: Flag, text: str, delimiter: str) -> list[Any]:
    if flag.parse in (flags.size, flags.count):
        text = _plain_size(text, delimiter)
    elif flag.parse is flags.number:
        text = _with_point(text, delimiter)
    return [flag.parse(text)] if "," in text else flags.values(text, flag.parse)
