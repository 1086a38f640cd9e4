"""Which tensors get loops and storage, and who reads whom."""

from __future__ import annotations

from tilefuse.fusion.errors import ScheduleError
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import (
    Copy,
    CopyOp,
    MmaOp,
    Patch,
    SparseMma,
    atom_types,
    is_grouped,
    is_ranged,
    mma_of,
    term_operands,
)
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ir.traverse import backward_slice
from tilefuse.fusion.schedule.domain import IterDomain
from tilefuse.fusion.schedule.parallel import MemoryType, Paired, Role, Tile
from tilefuse.fusion.schedule.tile_scheduler import Sharing
from tilefuse.fusion.target.atoms import WGMMA, MmaAtom

_ON_CHIP = MemoryType.Shared, MemoryType.Tensor


def refuse(tv: TensorView, problem: str) -> ScheduleError:
    return ScheduleError(f"{tv.name}: {problem}")


def copy_kind(tv: TensorView) -> Copy | None:
    return tv.definition.how if isinstance(tv.definition, CopyOp) else None


def tile_axes(tv: TensorView) -> list[IterDomain]:
    """The loops that one instruction covers."""
    return [axis for axis in tv.own_loops if isinstance(tv.parallel_type(axis), Tile)]


def tile_kind(tv: TensorView) -> Tile | None:
    kinds = {kind for axis in tv.own_loops if isinstance(kind := tv.parallel_type(axis), Tile)}
    if len(kinds) > 1:
        raise refuse(
            tv, f"its loops mix {' and '.join(sorted(map(str, kinds)))}. One instruction covers them all."
        )
    return next(iter(kinds), None)


def mma_axes(tv: TensorView) -> tuple[IterDomain, IterDomain, IterDomain]:
    """The instruction's m, n and k."""
    axes, reducing = tile_axes(tv), tv.reducing
    if not isinstance(tv.definition, MmaOp) or [axis in reducing for axis in axes] != [False, False, True]:
        raise refuse(tv, f"Mma takes the m, n and k axes of an MmaOp, in that order, not {axes}.")
    return axes[0], axes[1], axes[2]


def mma_instruction(tv: TensorView) -> MmaAtom | None:
    """The tensor-core instruction that computes this tensor, if one does."""
    if tile_kind(tv) is not Tile.Mma:
        return None
    shape = [axis.extent for axis in mma_axes(tv)]
    a, b, *scales = atom_types(tv)
    if (mma_of(tv).has_scales and not scales) or mma_of(tv).has_groups:
        raise refuse(tv, "tensor cores cannot apply its scales. Call rfactor() on a step along K.")
    known = tv.fusion.gpu.mma_atoms(a, b, *scales)
    for instruction in known:
        if shape == [instruction.m, instruction.n, instruction.k]:
            return instruction
    shapes = [instruction.shape for instruction in known]
    choices = ", ".join(shapes if len(shapes) < 5 else [*shapes[:3], "...", shapes[-1]]) or "none"
    raise refuse(
        tv, f"{tv.fusion.gpu.arch} has no MMA of shape {shape} for {a.short} x {b.short}. It has {choices}."
    )


def uses_wgmma(tv: TensorView) -> bool:
    instruction = mma_instruction(tv)
    return instruction is not None and instruction.kind == WGMMA


def exchanged_by(tv: TensorView) -> Sharing | None:
    """How visits to a tile add up this tensor's registers. A sum in tensor memory leaves that to its copy."""
    if copy_kind(tv) is Copy.TensorLoad:
        return tv.operands[0].sharing
    return None if tv.memory_type is MemoryType.Tensor else tv.sharing


def is_paired(tv: TensorView) -> bool:
    return any(isinstance(kind, Paired) for kind in tv.parallel.values())


class Placement:
    """Finds the tensors that have loops: outputs and inlined ones.

    Others are computed where they are used.
    """

    def __init__(self, fusion: Fusion) -> None:
        tensors, outputs, live = fusion.tensors, set(fusion.outputs), set(backward_slice(fusion.outputs))
        self.tensors = [tv for tv in tensors if tv in live and (tv in outputs or tv.window is not None)]
        self.sources: dict[TensorView, list[TensorView]] = {}  # the placed tensors that each one reads
        self.readers: dict[TensorView, list[TensorView]] = {tv: [] for tv in self.tensors}
        for tv in filter(live.__contains__, tensors):
            _check(tv, tv in self.readers)
            reached = ([x] if x in self.readers else self.sources[x] for x in tv.operands)
            self.sources[tv] = list(dict.fromkeys(source for group in reached for source in group))
        for tv in self.tensors:
            for source in self.sources[tv]:
                self.readers[source].append(tv)

    def is_prologue(self, tv: TensorView) -> bool:
        """Whether it is computed into the registers that a wgmma reads."""
        is_computed = tv.memory_type is MemoryType.Local and copy_kind(tv) is None
        return is_computed and any(map(uses_wgmma, self.multipliers(tv)))

    def multipliers(self, tv: TensorView) -> list[TensorView]:
        """The tensor-core products that read the tensor as a factor."""
        products = (reader for reader in self.readers[tv] if mma_instruction(reader) is not None)
        return [
            mma
            for mma in products
            if any(x is tv or (x not in self.readers and tv in self.sources[x]) for x in term_operands(mma))
        ]


def _check_tensor_memory(tv: TensorView) -> None:
    instruction, is_there = mma_instruction(tv), tv.memory_type is MemoryType.Tensor
    is_product = instruction is not None and instruction.in_tensor_memory
    if is_there != (is_product or copy_kind(tv) is Copy.TensorCopy):
        raise refuse(
            tv,
            "MemoryType.Tensor is for the result of a tcgen05 MMA, whose m is 128, and for a Copy.TensorCopy "
            "of its scales. Both must lie there, and need an arch such as 'sm_100a'.",
        )
    if is_product and isinstance(tv.definition, SparseMma):
        raise refuse(tv, "it must mend its sums of NaN in registers. Use mma.sync.")
    if is_product and (tv.pipeline is None or tv.pipeline.producer != Role(warps=1)):
        raise refuse(tv, "a warp of its own issues its MMAs. Put it in a circular_buffer with Role(warps=1).")
    if is_product and any(copy_kind(reader) is not Copy.TensorLoad for reader in tv.consumers):
        raise refuse(tv, "only a copy reads tensor memory. Give it a cache_after(Copy.TensorLoad).")


def _check(tv: TensorView, is_placed: bool) -> None:
    if tv.dtype.is_packed:
        raise refuse(tv, f"no kernel can hold {tv.dtype.name} elements. Use int8.")
    _check_tensor_memory(tv)
    if tv.reduction_axes and tv.memory_type not in (MemoryType.Local, MemoryType.Tensor):
        raise refuse(tv, "a reduction accumulates in registers. Put its cache_after() in shared memory.")
    if type(tv.definition) is Patch:
        raise refuse(tv, "writing into part of a tensor may take several kernels. Leave schedule= out.")
    if is_grouped(tv):
        raise refuse(tv, "it would sum all groups. Call take_group() on it.")
    if is_ranged(tv):
        raise refuse(tv, "it would sum the rows of all groups. Call split_range() on it.")
    if tv.definition is None:
        return
    needs_loops = tv.reduction_axes or tv.transforms or tv.parallel or tv.memory_type in _ON_CHIP
    if not is_placed and (needs_loops or copy_kind(tv) not in (None, Copy.Plain)):
        raise refuse(tv, "it needs loops of its own, but has no place. Call inline_at() on it.")
    expected = dict.fromkeys([Copy.Tma, Copy.TensorCopy], Tile.Bulk)
    expected |= dict.fromkeys([Copy.LdMatrix, Copy.StMatrix, Copy.TensorLoad], Tile.Matrix)
    how, kind = copy_kind(tv), tile_kind(tv)
    if how in expected and kind is not expected[how]:
        raise refuse(tv, f"a copy by {how.value} needs its innermost loops parallelized as {expected[how]}.")
    if how not in expected and kind in expected.values():
        raise refuse(
            tv, f"{kind} loops belong to a copy by TMA, ldmatrix or stmatrix. See cache_after(Copy...)."
        )
    features = tv.fusion.gpu.features
    if (how is Copy.Tma and not features.has_tma) or (how is Copy.StMatrix and not features.has_stmatrix):
        raise refuse(tv, f"{tv.fusion.gpu.arch} has no {how.value}. Use arch='sm_90a', or a plain copy.")
