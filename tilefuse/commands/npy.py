"""Reads the inputs of `tilefuse run` from .npy files, and writes its results to them."""

from __future__ import annotations

import re
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilefuse.fusion.dtypes import DataType, Kind
from tilefuse.fusion.errors import InputError
from tilefuse.fusion.text.listing import Input

# The kinds of NumPy's dtypes that an input of each kind takes.
_CONVERTIBLE = {Kind.Bool: "b", Kind.Integer: "biu", Kind.Float: "biuf", Kind.Complex: "biufc"}
# The format has no field for its writer. So our headers' padding ends in tabs, which are blank to a reader.
_HEADER_END = b"\t\t\t\n"
SIGNATURE = re.compile(rb"\x93NUMPY[^\n]*" + _HEADER_END)


def load(listed: Input, path: str) -> NDArray[Any]:
    wanted = listed.dtype.numpy
    try:
        with Path(path).open("rb") as file:
            array: NDArray[Any] = np.lib.format.read_array(file, allow_pickle=False)
    except (ValueError, EOFError, TypeError) as error:
        raise InputError(
            f"{path} is not a .npy file of numbers ({error}). Use numpy.save, with float32 for 8-bit floats."
        ) from None
    if array.dtype == np.dtype("V1"):
        raise InputError(
            f"{path} does not say which 8-bit float or 4-bit integer its bytes are. "
            "Save the array as float32 or int8, which hold such values exactly."
        )
    if array.dtype == np.dtype("V2"):  # .npy has no name for bfloat16, the only such type of two bytes
        array = array.view(DataType.BFloat16.numpy)
        array = array if array.dtype == wanted else array.astype(np.float32)
    if array.dtype == wanted:
        return array
    if array.dtype.kind in _CONVERTIBLE[listed.dtype.kind]:
        with np.errstate(all="ignore"):
            converted = array.astype(wanted)
            fits = all(np.array_equal(test(converted), test(array)) for test in (np.isfinite, np.isnan))
        if fits and (
            listed.dtype.kind is not Kind.Integer or np.array_equal(converted.astype(np.int64), array)
        ):
            print(f"tilefuse: {path} is converted from {array.dtype} to {wanted}", file=sys.stderr)
            return converted
    raise InputError(
        f"{path} holds {array.dtype} values that {listed.name}: {listed.dtype.short} cannot hold."
    )


def save(path: Path, array: NDArray[Any], dtype: DataType) -> None:
    """Writes a file that SIGNATURE matches. Types that .npy has no name for are widened, with no loss."""
    if dtype.numpy.type.__module__ != "numpy":
        array = array.astype(np.float32 if dtype.kind is Kind.Float else np.int8)
    with path.open("w+b") as file:
        np.save(file, array)
        file.seek(0)
        file.seek(len(file.readline()) - len(_HEADER_END))
        file.write(_HEADER_END)
