"""What `define_tensor` and `define_scalar` declare, and checking an actual input against it."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from tilefuse.arguments import Argument, Scalar
from tilefuse.fusion.dtypes import DataType, Kind
from tilefuse.fusion.errors import DefinitionError, InputError
from tilefuse.fusion.ops.promotion import DECLARED_NUMBERS
from tilefuse.runtime.views import View
from tilefuse.specialization import Layout


@dataclass(frozen=True)
class ScalarDeclaration:
    dtype: DataType

    def accept(self, name: str, value: Any) -> Scalar:
        number = value.item() if isinstance(value, np.generic) else value
        kinds = {
            Kind.Bool: bool,
            Kind.Integer: int,
            Kind.Float: int | float,
            Kind.Complex: int | float | complex,
        }
        if not isinstance(number, kinds[self.dtype.kind]):
            raise InputError(f"{name} is a {type(value).__name__}, but it is a scalar of {self.dtype!r}.")
        if self.dtype.kind is Kind.Integer:
            limits = ml_dtypes.iinfo(self.dtype.numpy)  # type: ignore[no-untyped-call]
            if not limits.min <= number <= limits.max:
                raise InputError(
                    f"{name} is {number}, and {self.dtype!r} holds {limits.min} to {limits.max}."
                )
        with np.errstate(over="ignore"):
            held = self.dtype.numpy.type(number).item()
        return Scalar(DECLARED_NUMBERS.get(self.dtype, type(held))(held), self.dtype)


@dataclass(frozen=True)
class TensorDeclaration:
    shape: tuple[int, ...]
    dtype: DataType
    contiguity: tuple[bool | None, ...] | None  # in memory order, outermost first
    stride_order: tuple[int, ...] | None  # for each axis, its place from the innermost

    @staticmethod
    def of(
        shape: Sequence[int],
        contiguity: bool | Sequence[bool | None] | None,
        dtype: DataType,
        stride_order: Sequence[int] | None,
    ) -> TensorDeclaration:
        if not isinstance(shape, Sequence) or not all(
            isinstance(n, numbers.Integral) and n >= -1 for n in shape
        ):
            raise DefinitionError(f"define_tensor: shape is {shape!r}. List sizes, with -1 for any size.")
        rank = len(shape)
        flags = (contiguity,) * rank if isinstance(contiguity, bool) else contiguity
        if flags is not None and not (
            isinstance(flags, Sequence)
            and len(flags) == rank
            and all(isinstance(f, bool | None) for f in flags)
        ):
            raise DefinitionError(
                f"define_tensor: contiguity is {contiguity!r}. Give a bool, or a list of {rank} flags."
            )
        order = tuple(stride_order) if stride_order else None
        if order is not None and (len(order) != rank or set(order) != set(range(rank))):
            raise DefinitionError(
                f"define_tensor: stride_order is {list(order)}. It must hold each of 0 to {rank - 1} once."
            )
        return TensorDeclaration(
            tuple(map(int, shape)), dtype, None if flags is None else tuple(flags), order
        )

    def check(self, argument: Argument) -> View:
        name, view = argument.name, argument.view
        if view is None:
            raise InputError(
                f"{name} is a scalar, but it was defined as a tensor of shape {list(self.shape)}."
            )
        if view.dtype is not self.dtype:
            raise InputError(f"{name} has {view.dtype!r}, but it was defined with {self.dtype!r}.")
        if len(view.shape) != len(self.shape) or any(
            declared not in (-1, size) for declared, size in zip(self.shape, view.shape, strict=True)
        ):
            raise InputError(
                f"{name} has shape {list(view.shape)}, but it was defined with {list(self.shape)}."
            )
        if view.count:
            self._check_strides(name, view.stored)
        return view

    def _check_strides(self, name: str, view: View) -> None:
        found = (
            f"{name} has shape {list(view.shape)} and strides {list(view.strides)}, but it was defined with"
        )
        order = Layout.of(view).order
        if (places := self.stride_order) is not None:
            order = tuple(sorted(range(len(places)), key=lambda d: -places[d]))
            steps = [abs(view.strides[d]) for d in order if view.shape[d] > 1 and view.strides[d]]
            if steps != sorted(steps, reverse=True):
                raise InputError(f"{found} stride_order={list(places)}.")
        if self.contiguity is None:
            return
        expected = 1
        for d, contiguous in reversed(list(zip(order, self.contiguity, strict=True))):
            size, stride = view.shape[d], view.strides[d]
            if size > 1 and contiguous and stride != expected:
                raise InputError(
                    f"{found} contiguity={list(self.contiguity)}: stride {d} must be {expected}."
                )
            if size > 1 and stride:
                expected = size * stride
