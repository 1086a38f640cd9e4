"""Cuts a fusion into kernels.

Tensors are visited operands first. A reduction or a matmul starts a group, and a group grows by its members'
consumers for as long as its scheduler accepts them. Where it does not, the value goes through global memory
and the reason is kept. A tensor that depends on no group is loose: each kernel that needs it computes it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

from tilefuse.fusion.extremes import contenders, is_extreme, is_narrow
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import Gather, Pointwise, View, has_role, is_assertion
from tilefuse.fusion.ir.tensor import Strided, TensorView
from tilefuse.scheduler.analysis.access import (
    Sizes,
    cone,
    innermost_axes,
    innermost_logical_axis,
    is_transparent,
    long_axes,
    source_of,
)
from tilefuse.scheduler.analysis.online_reductions import make_private
from tilefuse.scheduler.features import Feature
from tilefuse.scheduler.passes.simplify import is_empty
from tilefuse.scheduler.plan import Options
from tilefuse.scheduler.segment.cuts import describe
from tilefuse.scheduler.segment.groups import (
    Group,
    MatmulGroup,
    ProductGroup,
    RowGroup,
    Store,
    is_matrix_product,
    is_on_tensor_cores,
)
from tilefuse.scheduler.segment.matmul_group import Loader
from tilefuse.scheduler.segment.narrowing import store_narrow_values

# Bounds on one statement. The first keeps compile time linear in the size of a fusion. The second stops
# views from multiplying the positions at which a value is evaluated, and leaves room for a 5x5 stencil.
MAX_EVALUATIONS = 256
MAX_REPEATS = 64
MAX_RECOMPUTED = 8  # operations that cost less than writing their result and reading it back


class Segmenter(Loader):
    """The groups of a fusion. They hold for any sizes at which the `probes` give the same answers."""

    def __init__(
        self,
        fusion: Fusion,
        options: Options,
        sizes: Sizes,
        splits: Mapping[TensorView, Callable[[TensorView], tuple[TensorView, Strided]]],
        refused: Mapping[tuple[TensorView, Feature], str],
    ) -> None:
        """`splits` cut the reductions that are too long for one block in two. `refused` says why a product
        must go without a feature. The fusion is modified."""
        super().__init__(fusion, sizes, refused, splits)
        self._options, self._splits = options, splits

        outputs = {n: out for n, out in enumerate(fusion.outputs) if not is_empty(out)}
        for total in splits:
            make_private(total)
        live = set(cone([out.operands[0] for out in outputs.values()], lambda tv: False))
        tensors = [tv for tv in fusion.tensors if tv in live]
        self._innermost = innermost_axes(tensors)
        for tv in tensors:
            self._visit(tv)
        self._write_outputs(outputs, {tv: place for place, tv in enumerate(tensors)})
        for group in self.groups:
            if isinstance(group, MatmulGroup):
                store_narrow_values(group, self.stored, self._home)
        self._drop_cheap_stores()
        self._round_stored_terms()
        self._move_assertions_out_of_matmuls()
        for store in self.stored.values():
            store.memory = store.memory or self._natural_layout(store.value)

    # Growing groups

    def _visit(self, tv: TensorView) -> None:
        self._after[tv] = -1
        cut: set[TensorView] = set()
        if tv in self._splits and not self._fits_an_epilogue(tv):
            self._split(tv)
        if tv not in self._partials and is_on_tensor_cores(tv, self._options):
            for scale in tv.operands[2:]:
                self._cut(scale, tv, "loads its scales from global memory", cut)
            self._home[tv], self._evaluations[tv] = self._group_for_product(tv), frozenset([(tv, 0)])
            return
        if is_matrix_product(tv):
            for operand in tv.operands:
                self._cut(operand, tv, "is a matrix product, which reads each element many times", cut)
        self._bound_evaluations(tv, cut)

        group = self._join(tv, cut)
        self._evaluations[tv] = self._evaluations_of(tv, cut)
        if group is None and tv.reduction_axes:
            group = self._sibling(tv)
        if group is None and tv.reduction_axes:
            group = (ProductGroup if is_matrix_product(tv) else RowGroup)(len(self.groups), tv)
            self.groups.append(group)
        if group is not None:
            self._home[tv] = group
            group.touched.update(self._touched(tv))
        if tv.reduction_axes:
            self._evaluations[tv] = frozenset([(tv, 0)])

    def _fits_an_epilogue(self, reduction: TensorView) -> bool:
        group = self._home.get(operand := reduction.operands[0])
        if not isinstance(group, MatmulGroup) or self._after[operand] >= group.number:
            return False
        if obstacle := group.obstacle(reduction):
            group.notes.append(f"{describe(reduction)} {obstacle}")
        return obstacle is None

    def _split(self, total: TensorView) -> None:
        partial, self._partials[partial] = self._splits[total](total)
        for tv in cone([partial], self._after.__contains__):
            if tv not in self._after:
                axis = innermost_logical_axis(tv, self._innermost)
                if long := long_axes(tv.axes):
                    self._innermost[tv] = tv.axes.index(axis if axis in long else long[-1])
                self._visit(tv)

    def _join(self, tv: TensorView, cut: set[TensorView]) -> Group | None:
        """Put `tv` in the last group that computes an operand, if it can go there. Cut the others."""
        self._after[tv] = max([self._after[tv], *(self._after[operand] for operand in tv.operands)])
        members = [operand for operand in tv.operands if operand in self._home and operand not in cut]
        if not members:
            return None
        last = max((self._home[member] for member in members), key=lambda group: group.number)
        obstacle: str | None = "also needs a result that is only complete after this kernel"
        for member in members:
            if self._home[member] is not last:
                self._cut(member, tv, "also needs the result of a later kernel", cut)
        if tv.operands[0] in self._partials:
            obstacle = "finishes a reduction that is too long for one block"
        elif self._after[tv] < last.number:
            obstacle = last.admit(tv)
        if obstacle is None:
            return last
        for member in members:
            self._cut(member, tv, obstacle, cut)
        return None

    def _sibling(self, tv: TensorView) -> Group | None:
        """A group that already walks the rows that this reduction reads, or else rows just like them."""
        is_plain = not any(isinstance(x.definition, View) and x.definition.valid for x in self._touched(tv))
        later = (group for group in self.groups[self._after[tv] + 1 :] if isinstance(group, RowGroup))
        alike = (group for group in later if is_plain and self._walk(group.space.first) == self._walk(tv))
        for group in itertools.chain(self._neighbours(tv), alike):
            if isinstance(group, RowGroup) and group.admit(tv) is None:
                return group
        return None

    def _walk(self, reduction: TensorView) -> Hashable:
        """Equal for reductions that go through memory in the same way."""
        axis = innermost_logical_axis(reduction, self._innermost)
        shape = tuple((own.extent, own.is_reduction, own is axis) for own in reduction.logical)
        return shape

    # Bounding the work of one statement

    def _bound_evaluations(self, tv: TensorView, cut: set[TensorView]) -> None:
        for operand in sorted(tv.operands, key=lambda operand: -len(self._evaluations[operand])):
            evaluations = self._evaluations_of(tv, cut)
            if len(evaluations) - len({other for other, _ in evaluations}) > MAX_REPEATS:
                self._cut(operand, tv, "would evaluate it at too many positions", cut)
            elif len(evaluations) > MAX_EVALUATIONS:
                self._cut(operand, tv, f"would make a kernel of more than {MAX_EVALUATIONS} operations", cut)
            else:
                return

    # Stores

    def _write_outputs(self, outputs: Mapping[int, TensorView], places: Mapping[TensorView, int]) -> None:
        written = {store.output for store in self.stored.values()}
        for n in sorted(outputs.keys() - written, key=lambda n: (places[outputs[n].operands[0]], n)):
            value, memory = outputs[n].operands[0], outputs[n].memory
            assert memory is not None
            if self._write_in_place_of_temporary(value, n, memory):
                continue
            group = self._home.get(value) or self._host(value, memory)
            group.stores.append(Store(value, group, n, memory))
            if self._readable.get(value) == n and value.operands and not is_transparent(value):
                self.stored.setdefault(value, group.stores[-1])

    def _write_in_place_of_temporary(self, value: TensorView, output: int, memory: Strided) -> bool:
        """A dense reshape of a temporary has the temporary's bytes, so it needs no kernel to copy them."""
        source = source_of(value, lambda tv: has_role(tv, "reshape"))
        store = self.stored.get(source)
        is_dense = memory.strides == Strided.dense(value.extents).strides and not memory.aliased
        if store is None or store.memory is not None or not is_dense:
            return False
        store.output, store.reason = output, ""
        store.memory = replace(Strided.dense(source.extents), alignment=memory.alignment)
        return True

    def _drop_cheap_stores(self) -> None:
        """Recompute, where it is read, a temporary that follows from another stored value in a few steps."""
        for value, store in reversed(list(self.stored.items())):
            if store.memory is not None or value.reduction_axes:
                continue
            steps = cone(value.operands, lambda tv: tv in self.stored or bool(tv.reduction_axes))
            leaves = [tv for tv in steps if tv in self.stored or tv.reduction_axes or tv.memory is not None]
            large = [tv for tv in leaves if len(long_axes(tv.axes)) >= len(long_axes(value.axes))]
            is_ready = all(
                self.stored[tv].group.number <= store.group.number if tv in self.stored else tv.memory
                for tv in leaves
            )
            is_plain = not any(isinstance(tv.definition, Gather) for tv in (value, *steps))
            if is_ready and is_plain and len(large) <= 1 and len(steps) - len(leaves) < MAX_RECOMPUTED:
                del self.stored[value]
                store.group.stores.remove(store)

    def _round_stored_terms(self) -> None:
        """A later kernel reads a stored value rounded. The reductions before it must see the same numbers."""
        read = {tv: store.group for tv, store in self.stored.items() if store.reason and is_narrow(tv)}
        terms = [tv for tv, group in read.items() if isinstance(group, MatmulGroup) and group.reductions]
        for extreme in filter(is_extreme, self._home):
            terms += [tv for tv in self._computed_for(extreme) if tv in read]
        for value in dict.fromkeys([*terms, *contenders(read)]):
            if not value.reduction_axes:
                self.fusion.define(value, Pointwise("cast", (value.cache_before(name=value.name),)))

    def _move_assertions_out_of_matmuls(self) -> None:
        """A matmul's kernel leaves its assertions out, so another kernel must evaluate each in full."""
        moved: dict[TensorView, None] = {}
        for group in self.groups:
            if isinstance(group, MatmulGroup):
                computed = self._computed_in(group, [store.value for store in group.stores])
                moved |= dict.fromkeys(filter(is_assertion, computed))
        for tv in moved:
            readers = {self._home.get(reader) for reader in tv.consumers if reader.reduction_axes}
            readers |= {
                self._home.get(total)
                for step in tv.consumers
                for total in step.consumers
                if isinstance(step.definition, Pointwise) and total.reduction_axes
            }
            if not any(isinstance(group, RowGroup) for group in readers):
                self.groups.append(group := Group(len(self.groups)))
                reason = "it is an assertion, which would slow the tensor cores down"
                group.stores.append(Store(tv, group, None, self._natural_layout(tv), reason))

    def _computed_for(self, member: TensorView) -> list[TensorView]:
        return self._computed_in(self._home[member], member.operands)

    def _computed_in(self, group: Group, values: Sequence[TensorView]) -> list[TensorView]:
        def is_loaded(tv: TensorView) -> bool:
            return tv in self.stored and self.stored[tv].group.number < group.number

        return [tv for tv in cone(values, is_loaded) if not is_loaded(tv)]
