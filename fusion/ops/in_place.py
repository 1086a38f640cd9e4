"""Python's augmented assignments, such as `y += 1`, which in PyTorch change the memory of `y`.

A fusion changes nothing in place. The result is a new tensor, so the statement means the same as long as the
old value is never read again under another name or through a view. Reading it is an error.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from tilefuse.fusion.errors import DefinitionError, user_location
from tilefuse.fusion.ir.instance_checks import stands_for
from tilefuse.fusion.ir.operators import AUGMENTED, OPS
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ops.context import overwritten, storage_of
from tilefuse.fusion.ops.promotion import is_weak

SIGNS = {
    "add": "+=",
    "sub": "-=",
    "mul": "*=",
    "div": "/=",
    "floor_divide": "//=",
    "remainder": "%=",
    "pow": "**=",
    "matmul": "@=",
    "bitwise_and": "&=",
    "bitwise_or": "|=",
    "bitwise_xor": "^=",
    "bitwise_left_shift": "<<=",
    "bitwise_right_shift": ">>=",
}


def _update(name: str, target: TensorView, other: Any) -> TensorView:
    """Returns `target += other`, or the like for another op, with the dtype and the shape of `target`."""
    sign = SIGNS[name]
    result: TensorView = OPS[name](target, other)
    if is_weak(target) or (name == "matmul" and stands_for(target) is not np.ndarray):
        return result  # a Python number is immutable, and only NumPy multiplies matrices in place
    storage, plain = storage_of(target), f"`y = y {sign[:-1]} ...`"
    if storage.definition is None:
        raise DefinitionError(
            f"{sign} would change the input {storage.name} in place, which a fusion cannot do. Write {plain} "
            "for a new tensor. To update the input, return that tensor and pass the input as its `out=`."
        )
    if result.dtype.kind.value > target.dtype.kind.value:
        raise DefinitionError(
            f"{sign} cannot put {result.dtype.name} into {target.dtype.name}. Write {plain}."
        )
    sizes = target.fusion.sizes
    if result.ndim != target.ndim or not all(
        sizes.unify(old, new) for old, new in zip(target.extents, result.extents, strict=True)
    ):
        raise DefinitionError(f"{sign} cannot change the shape of {target!r}. Write {plain}.")
    if result.dtype is not target.dtype or storage_of(result) is storage:
        result = OPS["cast"](result, target.dtype)
    if storage_of(result) is not storage:  # or else nothing has changed
        overwritten().setdefault(storage, []).append((target, f"{sign} at {user_location()}"))
    return result


AUGMENTED.update({name: partial(_update, name) for name in SIGNS})
