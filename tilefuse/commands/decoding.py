"""Turns the bytes of a user's file into text."""

from __future__ import annotations

import math

import charset_normalizer

from tilefuse.fusion.errors import InputError

# Latin-1 has the five bytes that Windows-1252 lacks, so a comment in any other code page does no harm.
_ENCODINGS = ["utf_16", "utf_8", "cp1252", "latin_1"]


def decode(data: bytes, name: str) -> str:
    """Decodes UTF-16 if its byte-order mark is there, or else UTF-8 if that is valid, or else Windows-1252.

    The library's statistics misjudge short files. They get a sample of one character and no threshold, which
    leaves the choice to the mark and to what is valid. Without a mark, all candidates read ASCII alike.
    """
    matches = charset_normalizer.from_bytes(
        data, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    text = str(matches.best())
    if "\0" in text or text.startswith("\xef\xbb\xbf"):  # no text, or a mark that the rest contradicts
        raise InputError(
            f"{name} is not text in UTF-8, Windows-1252, or UTF-16 with a byte-order mark. Save it as UTF-8."
        )
    return text
