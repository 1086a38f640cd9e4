"""Turns groups into fusions of their own, and gives the values between them a place in memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import Expr
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import is_assertion
from tilefuse.fusion.ir.tensor import Strided, TensorView
from tilefuse.scheduler.analysis.access import cone
from tilefuse.scheduler.analysis.aliasing import can_overwrite
from tilefuse.scheduler.analysis.layouts import allocated_bytes
from tilefuse.scheduler.analysis.specialize import copy_fusion
from tilefuse.scheduler.features import Feature
from tilefuse.scheduler.memory_bound.pointwise import Elementwise
from tilefuse.scheduler.passes.simplify import replace_uses
from tilefuse.scheduler.plan import Input, Output, Slot, Temporary
from tilefuse.scheduler.segment.groups import Group, MatmulGroup, Store


@dataclass(frozen=True, eq=False)
class Segment:
    """One kernel's mathematics, not yet scheduled."""

    fusion: Fusion
    kind: type[Group]
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    notes: tuple[str, ...] = ()  # why it does not take on more
    cuts: tuple[tuple[Slot, str], ...] = ()  # why each value that a later kernel reads is stored
    features: tuple[Feature, ...] = ()
    products: tuple[TensorView, ...] = ()  # in the whole fusion


@dataclass(frozen=True)
class _Draft:
    fusion: Fusion
    group: Group
    sources: list[Store | Input]  # one for each of fusion.inputs


def extract(
    whole: Fusion, groups: Sequence[Group], stored: Mapping[TensorView, Store]
) -> tuple[list[Segment], tuple[Expr, ...]]:
    """The segments in the order in which they run, and the bytes of each temporary."""
    drafts = [_draft(whole, group, stored) for group in groups if group.stores]
    drafts = _protect_old_values(whole, drafts, stored)
    places, sizes = _allocate(drafts)

    def slot(source: Store | Input) -> Slot:
        if isinstance(source, Input):
            return source
        return places[source] if source.output is None else Output(source.output)

    segments = []
    for draft in drafts:
        group, stores = draft.group, draft.group.stores
        cuts = tuple((slot(s), f"{s.value.name} is stored because {s.reason}") for s in stores if s.reason)
        inputs, outputs = tuple(map(slot, draft.sources)), tuple(map(slot, stores))
        segment = Segment(draft.fusion, type(group), inputs, outputs, tuple(group.notes), cuts)
        if isinstance(group, MatmulGroup):
            segment = replace(segment, features=group.features, products=tuple(group.products))
        segments.append(segment)
    return segments, sizes


def _draft(whole: Fusion, group: Group, stored: Mapping[TensorView, Store]) -> _Draft:
    def is_given(tv: TensorView) -> bool:
        return tv.definition is None or (tv in stored and stored[tv].group.number < group.number)

    fusion = Fusion(whole.name, whole.sizes)
    fusion.gpu = whole.gpu
    known: dict[TensorView, TensorView] = {}
    sources: list[Store | Input] = []
    given = [tv for tv in cone([store.value for store in group.stores], is_given) if is_given(tv)]
    for tv in sorted(given, key=lambda tv: whole.graph.nodes[tv]["serial"]):
        is_input = tv.definition is None
        position = next(n for n, each in enumerate(whole.inputs) if each is tv) if is_input else None
        sources.append(stored[tv] if position is None else Input(position))
        known[tv] = fusion.add_input(
            tv.name, tv.extents, tv.dtype, tv.memory if is_input else stored[tv].memory
        )
    for store in group.stores:
        assert store.memory is not None
        (value,) = fusion.import_tensors([store.value], known)
        name = f"{value.name}_out" if store.output is None else whole.outputs[store.output].name
        fusion.add_output(value, store.memory, name)
    if isinstance(group, MatmulGroup) and (assertions := [*filter(is_assertion, fusion.tensors)]):
        for tv in assertions:  # the segmenter has given each to another kernel
            replace_uses(tv, tv.operands[0])
        fusion = copy_fusion(fusion)
    return _Draft(fusion, group, sources)


def _is_aliased(tv: TensorView) -> bool:
    return tv.memory is not None and tv.memory.aliased


def _reads_before_writing(draft: _Draft) -> bool:
    """Whether each old value is read by the thread that overwrites it, before that thread stores anything."""
    fusion = draft.fusion
    old = [tv for tv in fusion.inputs if _is_aliased(tv)]
    if not all(can_overwrite(fusion, tv, out) for tv in old for out in fusion.outputs):
        return False
    if not old or len(fusion.outputs) == 1:
        return True
    return type(draft.group) is Group and Elementwise(fusion).loads_everything_first()


def _protect_old_values(
    whole: Fusion, drafts: list[_Draft], stored: Mapping[TensorView, Store]
) -> list[_Draft]:
    """Where an output could overwrite values that are still needed, hold it back and copy it at the end."""
    kept, copies = [], []
    last_reader = max((n for n, d in enumerate(drafts) if any(map(_is_aliased, d.fusion.inputs))), default=0)
    for place, draft in enumerate(drafts):
        group = draft.group
        for n, out in enumerate(draft.fusion.outputs):
            if not _is_aliased(out) or (place >= last_reader and _reads_before_writing(draft)):
                continue
            final = group.stores[n]
            assert final.memory is not None
            dense = Strided.dense(out.extents, final.memory.order)
            reason = f"{out.name} overwrites an input whose old values are still needed"
            group.stores[n] = held = Store(final.value, group, None, dense, reason)
            copies.append(_copy(whole, held, out, final))
        kept.append(_draft(whole, group, stored) if copies else draft)
    return [*kept, *copies]


def _copy(whole: Fusion, held: Store, out: TensorView, final: Store) -> _Draft:
    assert out.memory is not None
    fusion = Fusion(whole.name, whole.sizes)
    fusion.gpu = whole.gpu
    fusion.add_output(
        fusion.add_input(held.value.name, out.extents, out.dtype, held.memory), out.memory, out.name
    )
    return _Draft(fusion, Group(-1, [final]), [held])


def _allocate(drafts: Sequence[_Draft]) -> tuple[dict[Store, Temporary], tuple[Expr, ...]]:
    """A temporary takes over the buffer of one that has been read for the last time."""
    last_use = {store: n for n, draft in enumerate(drafts) for store in draft.group.stores}
    last_use |= {s: n for n, draft in enumerate(drafts) for s in draft.sources if isinstance(s, Store)}
    places: dict[Store, Temporary] = {}
    buffers: list[dict[Expr, None]] = []  # the sizes that each must hold
    busy_until: list[int] = []
    for n, draft in enumerate(drafts):
        for store in draft.group.stores:
            if store.output is not None:
                continue
            size = allocated_bytes(store.value, store.memory)
            idle = [b for b, end in enumerate(busy_until) if end < n]
            buffer = next((b for b in idle if size in buffers[b]), idle[0] if idle else len(buffers))
            if buffer == len(buffers):
                buffers.append({})
                busy_until.append(n)
            buffers[buffer][size], busy_until[buffer] = None, last_use[store]
            places[store] = Temporary(buffer)
    return places, tuple(reduce(algebra.maximum, sizes) for sizes in buffers)
