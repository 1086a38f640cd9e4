"""The parts of a chain of products in its canonical form, which `passes/sweeps.py` describes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from tilefuse.fusion.dtypes import Kind
from tilefuse.fusion.ir.builder import reduced_places
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import Entry, Exit, Reduction, Scores, SoFar, WeightedSum, spans
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ir.traverse import backward_slice, beneath, forward_slice, is_view
from tilefuse.fusion.schedule.masks import find_masks
from tilefuse.scheduler.analysis.access import long_axes


def chain_members(scores: TensorView) -> list[TensorView]:
    """All that one kernel computes together with these scores, from the entries on, operands first."""
    found, stack = {scores}, [scores]
    while stack:
        tv = stack.pop()
        readers = [x for x in tv.consumers if x.memory is None and not isinstance(x.definition, Exit)]
        for other in {*readers, *(() if isinstance(tv.definition, Entry) else tv.operands)} - found:
            found.add(other)
            stack.append(other)
    return sorted(found, key=lambda tv: tv.serial)


def all_chain_members(fusion: Fusion) -> set[TensorView]:
    return {tv for mma in fusion.mmas if isinstance(mma.definition, Scores) for tv in chain_members(mma)}


class Chain:
    """The roles of the tensors in a fusion that is one chain. Its frame is [*batch, row, column]."""

    def __init__(self, fusion: Fusion) -> None:
        self.fusion = fusion
        self.tensors = tensors = backward_slice(fusion.outputs, lambda tv: isinstance(tv.definition, Entry))
        tensors.sort(key=lambda tv: tv.serial)
        self.scores = [tv for tv in tensors if isinstance(tv.definition, Scores)]
        self.sums = [tv for tv in tensors if isinstance(tv.definition, WeightedSum)]
        self.frame = self.scores[0].extents
        reductions = [tv for tv in tensors if isinstance(tv.definition, Reduction)]
        # A step's own maximum ends with the step. The others last for all of them.
        self.of_steps = [tv for tv in reductions if len(tv.logical) > len(self.frame)]
        others = (tv for tv in reductions if tv not in self.of_steps)
        self.totals = [*self.sums, *sorted(others, key=lambda tv: tv.operands[0] in self.of_steps)]
        self.entries = [tv for tv in tensors if isinstance(tv.definition, Entry)]
        self.loaded_factors = [
            (tv, slot) for tv in (*self.scores, *self.sums) for slot in (0, 1) if is_matrix(tv, slot)
        ]
        self.states = [tv for tv in tensors if isinstance(tv.definition, SoFar)]
        self.streamed = [
            d for total in self.totals[:1] for d in reduced_places(total) if d < len(self.frame) - 2
        ]
        self.streams_columns = any(total.logical[-1].is_reduction for total in self.totals)

    def matrices(self, slot: int) -> list[TensorView]:
        """The matrices of the rows (0), which stay for a whole tile, or those of the columns (1)."""
        return list(
            dict.fromkeys(self.matrix(*factor) for factor in self.loaded_factors if factor[1] == slot)
        )

    def reader_of(self, tv: TensorView, among: Sequence[TensorView] = ()) -> TensorView:
        """The first total, or else output, that reads the tensor with no reduction between them."""
        readers = set(forward_slice([tv], lambda reader: bool(reader.reduction_axes)))
        return next(filter(readers.__contains__, among or (*self.totals, *self.fusion.outputs)))

    @staticmethod
    def matrix(mma: TensorView, slot: int) -> TensorView:
        """The matrix [*batch, row or column, feature] of which a loaded factor is a broadcast."""
        return mma.operands[slot].operands[0]

    @cached_property
    def in_steps(self) -> list[TensorView]:
        """What each step evaluates, from the scores and the entries on."""
        terms = [total.operands[0] for total in self.totals] or self.fusion.outputs
        return backward_slice(terms, lambda tv: isinstance(tv.definition, Scores | Entry | SoFar))

    @cached_property
    def tiles(self) -> list[TensorView]:
        """The tensors that follow from the scores and have their size, operands first."""
        found = set(self.scores)
        for tv in self.in_steps:
            if not tv.reduction_axes and not found.isdisjoint(tv.operands) and tv.memory is None:
                found.add(tv)
        return [tv for tv in self.in_steps if tv in found]

    @cached_property
    def _side_inputs(self) -> list[TensorView]:
        return [tv for tv in self.in_steps if isinstance(tv.definition, Entry) and long_axes(tv.axes)]

    @property
    def side_tiles(self) -> list[TensorView]:
        """The float inputs with a value for each score, such as a bias, but no mask: few steps read one."""
        masks = {mask.tv for mask in find_masks(self.totals)} if self.streams_columns else set()
        loads = (
            tv for tv in self._side_inputs if beneath(tv, is_view).memory is not None and tv not in masks
        )
        return [tv for tv in loads if spans(tv, -2) and spans(tv, -1) and tv.dtype.kind is Kind.Float]

    @property
    def column_vectors(self) -> list[TensorView]:
        return [tv for tv in self._side_inputs if spans(tv, -1) and not spans(tv, -2)]

    @property
    def row_vectors(self) -> list[TensorView]:
        """The inputs that are the same in every step."""
        return [tv for tv in self._side_inputs if not any(spans(tv, d) for d in (*self.streamed, -1))]

    @cached_property
    def packable(self) -> list[int]:
        """The batch axes along which all streaming matrices are the same, as for a group of heads."""
        batch = (d for d, extent in enumerate(self.frame[:-2]) if extent != 1 and d not in self.streamed)
        return [d for d in batch if not any(spans(matrix, d) for matrix in self.matrices(1))]


def is_matrix(mma: TensorView, slot: int) -> bool:
    """Whether this factor of a chain's product is loaded, and not computed from the scores."""
    return isinstance(mma.definition, Scores) or slot == 1
