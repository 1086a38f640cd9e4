"""An epilogue grows greedily, so it may end on float32 values that follow from a narrow one."""

from __future__ import annotations

from collections.abc import Mapping

from tilefuse.fusion.dtypes import DataType
from tilefuse.fusion.ir.nodes import Pointwise, View
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.scheduler.analysis.access import cone, source_of
from tilefuse.scheduler.segment.groups import Group, Store

MAX_STEPS = 32  # that a later, memory-bound kernel repeats without being slowed


def store_narrow_values(
    group: Group, stored: dict[TensorView, Store], home: Mapping[TensorView, Group]
) -> None:
    """Write the narrow values instead, if that is fewer bytes. Their readers then repeat the rest."""
    wide: dict[Store, list[TensorView]] = {}
    for store in group.stores:
        if store.output is None and store.memory is None and (origins := _origins(store.value, group, home)):
            wide[store] = origins
    new = {origin: store for store, origins in wide.items() for origin in origins if origin not in stored}
    if sum(origin.dtype.bits for origin in new) >= sum(store.value.dtype.bits for store in wide):
        return
    for store in wide:
        del stored[store.value]
        group.stores.remove(store)
    for origin, store in new.items():
        stored[origin] = Store(origin, group, reason=store.reason)
        group.stores.append(stored[origin])


def _origins(value: TensorView, group: Group, home: Mapping[TensorView, Group]) -> list[TensorView]:
    """The narrower members that a value follows from, element by element. Empty if it needs any other."""

    def is_origin(tv: TensorView) -> bool:
        return tv.dtype.bits < value.dtype.bits and tv.dtype.kind is value.dtype.kind

    steps = cone([value], lambda tv: home.get(tv) is not group or is_origin(tv))
    members = [tv for tv in steps if home.get(tv) is group]
    is_plain = all(isinstance(tv.definition, Pointwise | View) for tv in members)
    is_as_large = all(tv.extents == value.extents for tv in members)
    origins = [source_of(tv) for tv in members if is_origin(tv)]
    is_plain &= all(map(_keeps_its_range, origins))
    return origins if is_plain and is_as_large and len(members) <= MAX_STEPS else []


def _keeps_its_range(tv: TensorView) -> bool:
    """Whether storing it can at most round it. Sums that a scale has yet to shrink may not fit a float16."""
    is_cast = isinstance(tv.definition, Pointwise) and tv.definition.function == "cast"
    return is_cast or tv.dtype is DataType.BFloat16 or tv.dtype is tv.dtype.compute
