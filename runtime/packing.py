"""4-bit integers, two in a byte. The conversions use only what NumPy, PyTorch and CuPy arrays share."""

from __future__ import annotations

import operator
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilefuse.fusion.casts import integer_range
from tilefuse.fusion.dtypes import DataType
from tilefuse.fusion.errors import InputError
from tilefuse.runtime.views import View


@dataclass(frozen=True, init=False, eq=False)
class Packed:
    """A tensor of 4-bit integers that lives in `data`, an array of uint8 from any library.

    Along `dim`, byte j holds element 2j in its low half and element 2j + 1 in its high half. `size` is the
    number of elements along `dim`, which only an odd one needs. The spare half is then ignored in an input,
    and zeroed in an output.
    """

    data: Any
    dtype: DataType
    dim: int
    shape: tuple[int, ...]

    def __init__(
        self, data: Any, dtype: DataType = DataType.Int4, dim: int = -1, size: int | None = None
    ) -> None:
        _require_packed(dtype)
        shape = list(_shape_of(data))
        dim = _axis(dim, len(shape))
        if shape:
            whole = 2 * shape[dim]
            if size is not None and not (hasattr(size, "__index__") and max(0, whole - 1) <= size <= whole):
                raise InputError(
                    f"size is {size!r}, but {shape[dim]} bytes along dim {dim} hold {whole} elements, "
                    "or one fewer."
                )
            shape[dim] = whole if size is None else operator.index(size)
        for name, value in (("data", data), ("dtype", dtype), ("dim", dim), ("shape", tuple(shape))):
            object.__setattr__(self, name, value)


def pack(values: Any, dtype: DataType | None = None, dim: int = -1) -> Packed:
    """Packs an array of integers where it lies. `dtype` is Int4, unless they are `ml_dtypes.uint4`."""
    shape = _shape_of(values)
    dim, library = _axis(dim, len(shape)), _library(values)
    if library is np and values.dtype in (DataType.Int4.numpy, DataType.UInt4.numpy):
        dtype = dtype or (DataType.Int4 if values.dtype == DataType.Int4.numpy else DataType.UInt4)
        values = values.astype(np.int8)
    dtype = _require_packed(dtype or DataType.Int4)
    if "int" not in str(values.dtype):
        raise InputError(f"pack takes integers, not {values.dtype}. Round and convert them first.")
    limits = integer_range(dtype)
    for extreme in () if 0 in shape else (int(values.min()), int(values.max())):
        if extreme not in limits:
            raise InputError(f"{dtype!r} holds {limits[0]} to {limits[-1]}, but a value is {extreme}.")
    halves = _converted(values & 15, library, "uint8")
    if not shape:
        return Packed(halves, dtype)
    data, high = _converted(halves[_every_other(dim, 0)], library, "uint8"), halves[_every_other(dim, 1)]
    data[(slice(None),) * dim + (slice(shape[dim] // 2),)] |= high << 4
    return Packed(data, dtype, dim, shape[dim])


def unpack(packed: Packed) -> Any:
    """The elements: in NumPy as `ml_dtypes.int4` or `uint4`, and in PyTorch or CuPy as int8 or uint8."""
    if not isinstance(packed, Packed):
        raise InputError(f"unpack takes a Packed, not a {type(packed).__name__}. Wrap the bytes in one.")
    library = _library(packed.data, np)
    data = np.asarray(packed.data) if library is np else packed.data
    if "int8" not in str(data.dtype):
        raise InputError(f"A Packed must hold uint8, not {data.dtype}.")
    data = _converted(data, library, packed.dtype.stored.numpy.name)
    place = {"device": data.device} if library.__name__ == "torch" else {}
    values = library.empty(packed.shape, dtype=data.dtype, **place)
    values[_every_other(packed.dim, 0) if packed.shape else ...] = data << 4 >> 4
    if packed.shape:
        pairs = (slice(None),) * packed.dim + (slice(packed.shape[packed.dim] // 2),)
        values[_every_other(packed.dim, 1)] = data[pairs] >> 4
    return values.astype(packed.dtype.numpy) if library is np else values


def around(data: Any, view: View) -> Packed:
    """The tensor of this view in these bytes, without the checks that would slow a warm call."""
    packed = object.__new__(Packed)
    vars(packed).update(data=data, dtype=view.dtype, dim=view.packed_axis or 0, shape=view.shape)
    return packed


def _every_other(dim: int, start: int) -> tuple[slice, ...]:
    return (slice(None),) * dim + (slice(start, None, 2),)


def _converted(array: Any, library: Any, name: str) -> Any:
    """A dense copy in another type, with its axes in the same order in memory."""
    if library.__name__ == "torch":
        return array.to(getattr(library, name), copy=True)
    return library.array(array, dtype=name)


def _library(array: Any, default: Any = None) -> Any:
    for name, kind in (("numpy", "ndarray"), ("torch", "Tensor"), ("cupy", "ndarray")):
        if isinstance(array, getattr(sys.modules.get(name), kind, ())):
            return sys.modules[name]
    if default is None:
        raise InputError(f"pack takes a NumPy, PyTorch or CuPy array, not a {type(array).__name__}.")
    return default


def _require_packed(dtype: object) -> DataType:
    if not (isinstance(dtype, DataType) and dtype.is_packed):
        raise InputError(f"Only DataType.Int4 and DataType.UInt4 are packed, not {dtype!r}.")
    return dtype


def _shape_of(array: Any) -> tuple[int, ...]:
    if not hasattr(array, "shape"):
        raise InputError(f"Packed integers need an array with a shape, not a {type(array).__name__}.")
    return tuple(array.shape)


def _axis(dim: object, rank: int) -> int:
    rank = max(1, rank)
    if not isinstance(dim, int) or not -rank <= dim < rank:
        raise InputError(f"dim is {dim!r}. Use {-rank} to {rank - 1}.")
    return dim % rank
