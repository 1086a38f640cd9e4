"""Picks a kernel for a segment and its sizes: enumerate, filter, score."""

from __future__ import annotations

import bisect
import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from tilefuse.fusion.errors import ScheduleError
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import Expr, Var
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import is_ranged
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.target.atoms import MmaAtom
from tilefuse.fusion.target.gpu import SECTOR_BYTES
from tilefuse.scheduler.analysis.access import volume
from tilefuse.scheduler.analysis.contraction import unfolded
from tilefuse.scheduler.matmul.candidates import candidates
from tilefuse.scheduler.matmul.config import Config
from tilefuse.scheduler.matmul.cost import LINE_BYTES, Extents, Model
from tilefuse.scheduler.matmul.describe import LONGEST_ROW, problem_of
from tilefuse.scheduler.matmul.operands import loaded_view
from tilefuse.scheduler.matmul.params import MatmulParams
from tilefuse.scheduler.matmul.problem import Problem
from tilefuse.scheduler.matmul.roles import Roles
from tilefuse.scheduler.matmul.simt_cost import SimtModel
from tilefuse.scheduler.matmul.tailored import can_tailor, tailored

# How much faster a kernel must look to be chosen over a versatile one. Less is within the model's error, and
# each new kernel has to be compiled.
WORTH_A_COMPILE = 1.08
TAILORING = 1.02  # the same where the number of kernels is bounded in any case
# The most rows of each class. They are closest where a tile that is too tall leaves tensor cores idle.
ROW_CLASSES = (0, 64, 128, 192, 256, 288, 320, 384, 512, 576, 640, 768, 896, 1024)


def _pitches_bytes(tensors: tuple[TensorView, ...]) -> list[Expr]:
    views = filter(None, map(loaded_view, tensors))
    return [stride * view.base.dtype.bytes for view in views for stride in view.strides if stride != 1]


def _repeats(operand: TensorView, size: Callable[..., int]) -> float:
    """How many times an unfolded image holds each element of the memory behind it."""
    view = loaded_view(operand)
    return (
        max(1.0, size(*operand.extents) / size(*view.base.extents))
        if view and unfolded(operand) is not None
        else 1.0
    )


class _Chooser:
    """The part of a ranking that does not depend on the sizes."""

    def __init__(self, segment: Fusion, atom: MmaAtom, params: MatmulParams) -> None:
        self.roles = roles = Roles(segment, atom)
        if roles.resident is not None and roles.sides[roles.resident].extent.hi > LONGEST_ROW:
            raise ScheduleError(f"A cluster holds rows of at most {LONGEST_ROW}. Use fuse='never'.")
        self.model = _model(problem_of(roles), params)
        kinds = ((c.joint_tile, c.schedule, c.cluster, c.split_k_mode) for c in self.model.configs)
        self.is_versatile = np.array([kind in self.model.problem.tiles.versatile for kind in kinds])
        self.has_variable_rows = bool(volume(roles.side_axes[0]).vars)
        self.operand_pitches = _pitches_bytes(tuple(roles.loaded))
        self.output_pitches = _pitches_bytes(tuple(output.tv for output in roles.outputs))

    def extents(self, sizes: Mapping[Var, int]) -> Extents:
        def size(*factors: Expr) -> int:
            return math.prod(algebra.evaluate(factor, sizes) for factor in factors)

        roles = self.roles
        walked = size(*(axis.extent for axis in roles.outer_k))
        return Extents(
            size(*(axis.extent for axis in roles.batch)),
            size(volume(roles.side_axes[0])),
            size(volume(roles.side_axes[1])),
            -(-size(volume(roles.k_axes)) // (size(roles.mma.extents[0]) if is_ranged(roles.mma) else 1)),
            walked if roles.offsets is None else 1,
            all(size(pitch) % LINE_BYTES == 0 for pitch in self.operand_pitches),
            all(size(pitch) % SECTOR_BYTES == 0 for pitch in self.output_pitches),
            tuple(_repeats(operand, size) for operand in roles.loaded),
            1 if roles.offsets is None else walked,
        )


@lru_cache(maxsize=256)
def _model(problem: Problem, params: MatmulParams) -> Model | SimtModel:
    return _model_of(candidates(problem, params))


def _model_of(configs: tuple[Config, ...]) -> Model | SimtModel:
    return (SimtModel if configs[0].atom.is_simt else Model)(configs)


_extra_model = lru_cache(maxsize=64)(_model_of)


class Ranking:
    """Ranks the kernels for one segment."""

    def __init__(self, segment: Fusion, atom: MmaAtom) -> None:
        self._chooser = lru_cache(maxsize=64)(partial(_Chooser, segment, atom))

    def scored(self, sizes: Mapping[Var, int], params: MatmulParams | None) -> list[tuple[Config, float]]:
        """The candidates with their estimated times, best first."""
        params = params or MatmulParams()
        return _scored(self._chooser(params), sizes, params)

    def varied(self, sizes: Mapping[Var, int], params: MatmulParams | None) -> list[Config]:
        """The candidates, best first, but with those that are nearly alike moved back."""
        seen: Counter[object] = Counter()

        def alike_before(config: Config) -> int:
            seen[config.cta_tile, config.schedule] += 1
            return (seen[config.cta_tile, config.schedule] - 1) // 3

        return sorted((config for config, _ in self.scored(sizes, params)), key=alike_before)


def _scored(chooser: _Chooser, sizes: Mapping[Var, int], params: MatmulParams) -> list[tuple[Config, float]]:
    extents, model = chooser.extents(sizes), chooser.model
    may_tailor = params == MatmulParams() and can_tailor(model.problem)
    # A kernel that is cut to a number of rows serves that number's whole class, unless it is a constant.
    alike = _class_of(extents) if may_tailor and chooser.has_variable_rows else [extents]
    if not model.problem.operands.layouts[0].k_major:  # a weight's gradient, whose rows are a round number
        alike = alike[-1:]
    fits_rows = not chooser.has_variable_rows or extents.m <= ROW_CLASSES[-1]
    more = model.finely_split(alike[-1]) if params.split_k is None and params.split_k_mode is None else []
    more += tailored(model.problem, alike[-1], fills=fits_rows) if may_tailor else []
    models = [model, *([_extra_model(tuple(more))] if more else [])]
    is_versatile = np.concatenate([chooser.is_versatile, np.full(len(more), False)])
    handicap = np.where(is_versatile, 1, TAILORING if may_tailor and fits_rows else WORTH_A_COMPILE)
    handicap = handicap * np.where(np.concatenate([each.is_wasteful(extents) for each in models]), 1000, 1)
    times = {e: np.concatenate([each.microseconds(e) for each in models]) for e in {extents, *alike}}
    scores, configs = np.mean([np.log(times[e] * handicap) for e in alike], 0), [*model.configs, *more]
    return [(configs[n], times[extents][n]) for n in np.argsort(scores, kind="stable")]


def _class_of(extents: Extents) -> list[Extents]:
    """Samples of the sizes that share a kernel with these. The largest is last, and counts twice."""
    if extents.m > ROW_CLASSES[-1]:
        return [extents]
    place = bisect.bisect_left(ROW_CLASSES, extents.m)
    low, high = ROW_CLASSES[place - 1 : place + 1]
    return [replace(extents, m=m) for m in ((3 * low + high) // 4 + 1, (low + high) // 2, high, high)]
