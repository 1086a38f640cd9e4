"""Verifies and times the providers of one problem."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tilefuse.fusion.dtypes import DataType, Kind
from tilefuse.profiler.operation import Problem
from tilefuse.profiler.providers import Ours, Vendor, random_array, view_of, widened
from tilefuse.runtime import timing
from tilefuse.runtime.driver import Card

_TURNS = 5
_TF32_STEP = 2**-10
_FP8_SUM_STEP = 2**-13  # tensor cores keep that much of a sum of 8-bit floats, for 128 terms at a time


def _epsilon(dtype: DataType) -> float:
    if dtype.kind not in (Kind.Float, Kind.Complex):
        return 0.0
    return float(ml_dtypes.finfo(dtype.numpy).eps)  # type: ignore[no-untyped-call]


def _least_error(dtype: DataType) -> float:
    """The error of rounding a small number."""
    if dtype.kind is Kind.Integer:
        return 0.5
    return float(ml_dtypes.finfo(dtype.numpy).smallest_subnormal)  # type: ignore[no-untyped-call]


def _inputs(problem: Problem) -> list[NDArray[Any]]:
    """Makes random inputs.

    Integer operands are made small and sparse if their sums would saturate, which would hide any fault.
    """
    a, b, *addend = (random_array(spec, seed) for seed, spec in enumerate(problem.inputs))
    result = problem.output.dtype
    if problem.epilogue.sums.kind is Kind.Integer and result.bits <= 16:
        for operand in (a, b):
            operand[...] = np.fmod(operand.astype(np.int16), 3)
        terms = 2 ** (result.bits - 2) / max(abs(problem.epilogue.alpha), 1 / problem.depth)
        a[np.random.default_rng(0).random(a.shape, np.float32) * problem.depth > terms] = 0
    return [a, b, *addend]


def _is_right(problem: Problem, found: NDArray[Any], expected: NDArray[Any], *, rounds_sums: bool) -> bool:
    """Whether a result is within a step of its type, plus the error of summing in the accumulator's."""
    result, operand = problem.output.dtype, problem.inputs[0].dtype
    if problem.epilogue.is_whole:
        return np.array_equal(widened(found), expected)
    step = max(_epsilon(result), _epsilon(DataType.Float) * (operand.kind is Kind.Integer))
    # Tensor cores truncate as they add, so the error grows with the depth and not with its root.
    summing = (problem.depth + 16) * max(_epsilon(spec.dtype.compute) for spec in problem.inputs)
    summing += 8 * _TF32_STEP * problem.allow_tf32
    if operand.kind is Kind.Integer:  # the sums are exact, and the epilogue works in float32
        summing += 16 * _epsilon(DataType.Float)
    elif operand.bits == 8:
        summing += 32 * _FP8_SUM_STEP
    typical = math.sqrt(np.mean(np.abs(expected) ** 2))
    slack = typical * (summing + 4 * step * rounds_sums) + _least_error(result)
    return bool(np.allclose(widened(found), expected, rtol=step, atol=slack))


def verify(problem: Problem, providers: Sequence[Ours | Vendor]) -> Iterator[bool]:
    inputs = _inputs(problem)
    expected = problem.reference(*map(widened, inputs))
    for provider in providers:
        # PyTorch lets the vendor's library round the partial sums of split-K to the result's type.
        rounds_sums = isinstance(provider, Vendor)
        yield _is_right(problem, provider.compute(inputs), expected, rounds_sums=rounds_sums)


def seconds(
    card: Card, problem: Problem, providers: Sequence[Ours | Vendor], warm_up: int, iterations: int
) -> list[float]:
    """The time of one call for each provider."""
    with timing.bench(card) as on:
        operands = timing.Operands(on, [view_of(spec) for spec in problem.inputs], [view_of(problem.output)])
        calls = operands.whole_rotations(iterations)
        rivals = [provider.rival(on, operands, calls) for provider in providers]
        turns = on.race(rivals, _TURNS, math.ceil(iterations / calls), math.ceil(warm_up / calls))
    return [statistics.median(times) for times in turns]
