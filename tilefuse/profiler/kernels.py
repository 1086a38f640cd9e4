"""From the flags that describe a kernel to `MatmulParams`, and from a kernel back to those columns."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from tilefuse.fusion.errors import ScheduleError
from tilefuse.profiler import flags
from tilefuse.profiler.flags import Flag
from tilefuse.scheduler.matmul.naming import parse_kernel_name
from tilefuse.scheduler.matmul.params import SCHEDULES, SPLIT_K_MODES, MatmulParams

# The candidates within some parameters, by name and best first. Empty if there is no matrix product.
Candidates: TypeAlias = Callable[[MatmulParams], Mapping[str, MatmulParams]]

_TILE, _CLUSTER = ("cta_m", "cta_n", "cta_k"), ("cluster_m", "cluster_n")
_WARPS, _INSTRUCTION = ("warps_m", "warps_n", "warps_k"), ("inst_m", "inst_n", "inst_k")
_PLAIN = {
    "split_k_mode": "split_k_mode",
    "split_k_slices": "split_k",
    "swizzle_size": "raster",
    "stages": "stages",
    "schedule": "schedule",
}

FLAGS = (
    Flag("split_k_mode", flags.one_of(SPLIT_K_MODES), ", ".join(SPLIT_K_MODES)),
    Flag("split_k_slices", flags.size, "parts that K is split into"),
    Flag("swizzle_size", flags.size, "tile rows that share columns", aliases=("raster",)),
    *(
        Flag(name, flags.size, "a block's tile", aliases=(f"threadblock-shape::{name[-1]}",))
        for name in _TILE
    ),
    *(
        Flag(name, flags.size, "a cluster's blocks", aliases=(f"cluster-shape::{name[-1]}",))
        for name in _CLUSTER
    ),
    Flag("cluster_k", flags.one_of([1]), "always 1", aliases=("cluster-shape::k",)),
    Flag("stages", flags.size, "stages of the operands' ring", aliases=("threadblock-stages",)),
    *(
        Flag(name, flags.size, "warps, or warpgroups on Hopper", aliases=(f"warp-count::{name[-1]}",))
        for name in _WARPS
    ),
    Flag("schedule", flags.one_of(SCHEDULES), ", ".join(SCHEDULES)),
)
COLUMNS = ("op_class", *(flag.name for flag in FLAGS), *_INSTRUCTION)


def columns(name: str, params: MatmulParams) -> dict[str, Any]:
    assert params.cta_tile and params.warp_tile and params.cluster
    warps = [whole // part for whole, part in zip(params.cta_tile, params.warp_tile, strict=True)]
    found = {column: getattr(params, field) for column, field in _PLAIN.items()}
    found |= zip((*_TILE, *_CLUSTER, *_WARPS), (*params.cta_tile, *params.cluster, *warps), strict=True)
    if instruction := re.search(r"_m(\d+)n(\d+)k(\d+)_", name):
        found |= zip(_INSTRUCTION, map(int, instruction.groups()), strict=True)
    return {"op_class": "tensorop" if instruction else "simt", "cluster_k": 1, **found}


def _params(values: Mapping[str, Any]) -> MatmulParams:
    """The `MatmulParams` that the flags give. A tile or a cluster counts only if it is given in full."""
    fields = {field: values.get(column) for column, field in _PLAIN.items()}
    for field, names in (("cta_tile", _TILE), ("cluster", _CLUSTER)):
        if all(name in values for name in names):
            fields[field] = tuple(values[name] for name in names)
    if all(name in values for name in (*_TILE, *_WARPS)):
        for side, warps in zip(_TILE, _WARPS, strict=True):
            if values[side] % values[warps]:
                raise ScheduleError(f"--{warps}={values[warps]} must divide --{side}={values[side]}.")
        fields["warp_tile"] = tuple(values[side] // values[n] for side, n in zip(_TILE, _WARPS, strict=True))
    return MatmulParams(**fields)


def _within(given: Mapping[str, Any], candidates: Candidates) -> Mapping[str, MatmulParams]:
    def misses(kernel: tuple[str, MatmulParams]) -> int:
        described = columns(*kernel)
        return sum(described[name] != value for name, value in given.items())

    listed = candidates(_params(given))
    if (matching := dict(kernel for kernel in listed.items() if not misses(kernel))) or not listed:
        return matching
    # The model lists no such kernel, so the nearest one completes each shape that is given in part.
    nearest = columns(*min(listed.items(), key=misses))
    groups = [names for names in (_TILE, _CLUSTER, _WARPS) if any(name in given for name in names)]
    completed = {name: nearest[name] for names in groups + [_TILE] * (_WARPS in groups) for name in names}
    return candidates(_params({**completed, **given}))


def select(values: Mapping[str, Any], patterns: Sequence[str], candidates: Candidates) -> list[MatmulParams]:
    """The best kernel within the flags or, with patterns, every one whose name matches."""
    given = {name: value for name, value in values.items() if value is not None}
    if not given and not patterns:
        return [MatmulParams()]
    found = dict(_within(given, candidates))
    if not found:
        raise ScheduleError(
            "This problem runs as a reduction, so it has no kernels to choose among. Omit the kernel flags."
        )
    if not patterns:
        return list(found.values())[:1]
    example = next(iter(found))
    for pattern in patterns:
        try:
            named = parse_kernel_name(pattern)
        except ScheduleError:
            continue
        if given.items() <= columns(pattern, named).items():  # it need not be one that the model lists
            found |= candidates(named)
    chosen = [p for name, p in found.items() if any(fnmatch.fnmatchcase(name, f"*{x}*") for x in patterns)]
    if not chosen:
        raise ScheduleError(f"No kernel matches --kernels={','.join(patterns)}. One is named {example}.")
    return chosen
