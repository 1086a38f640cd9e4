"""The graph passes, in order. None changes its argument, and one with nothing to do returns it.

With TILEFUSE_VERIFY=1 the graph is checked after each pass. TILEFUSE_DUMP prints it: see
docs/architecture.md.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

from tilefuse.fusion import debug
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.verify import verify
from tilefuse.scheduler.passes.block_scales import fold_block_scales, fold_microscaled, widen_microscaled
from tilefuse.scheduler.passes.chains import form_chains
from tilefuse.scheduler.passes.concatenations import form_concatenations
from tilefuse.scheduler.passes.conjugates import sink_conjugates
from tilefuse.scheduler.passes.equal_sizes import fix_factors, unify_equal_sizes
from tilefuse.scheduler.passes.four_bits import legalize_4_bits
from tilefuse.scheduler.passes.gathers import gather_to_masked_sum
from tilefuse.scheduler.passes.grouped import form_grouped_mma
from tilefuse.scheduler.passes.long_scans import tile_long_scans
from tilefuse.scheduler.passes.long_sorts import tile_long_sorts
from tilefuse.scheduler.passes.planar_complex import complex_to_real
from tilefuse.scheduler.passes.rounding import round_shared_values
from tilefuse.scheduler.passes.simplify import simplify
from tilefuse.scheduler.passes.sized import Sized
from tilefuse.scheduler.passes.slices import push_slices_into_mma
from tilefuse.scheduler.passes.updates import updates_to_choices
from tilefuse.scheduler.plan import Options
from tilefuse.scheduler.sizes import SizeClass

Pass: TypeAlias = Callable[[Fusion, Options], "Fusion | Sized[Any]"]

# These leave only what a kernel can load, compute and store. A schedule by hand sees their result.
LEGALIZATION: tuple[Pass, ...] = (
    round_shared_values,  # a narrow float that one reader sees rounded is rounded for all
    updates_to_choices,  # the update of a slice that is not in place -> a choice for each element
    fold_microscaled,  # the scales of MXFP8 and NVFP4 move into the MmaOp, if the card can apply them
    widen_microscaled,  # the factors of an MXFP8 or NVFP4 product -> bfloat16
    legalize_4_bits,  # 4-bit numbers -> bytes
    sink_conjugates,  # conj moves past views, to the ops that use it
    fold_block_scales,  # scales of 8-bit floats move into the MmaOp
)
PASSES: tuple[Pass, ...] = (
    *LEGALIZATION,
    simplify,  # empty tensors and reductions of one term go
    tile_long_scans,  # a scan of long rows -> reduce, scan the totals, scan the tiles
    tile_long_sorts,  # a sort of long rows -> sorted tiles and merges, or a selection
    complex_to_real,  # a large complex product -> four real ones
    form_grouped_mma,  # every group's product, and a choice of one -> a grouped MmaOp
    push_slices_into_mma,  # a product that is only used in slices -> one product for each
    gather_to_masked_sum,  # a loss's gather -> a reduction that fits the epilogue
    unify_equal_sizes,  # sizes that happen to be equal become one variable, so that siblings fuse
    fix_factors,  # sizes whose product is a constant become constants, so that chains can follow them
    form_chains,  # a product, and the reductions and products of its result -> chains that recompute it
    form_concatenations,  # a choice among a cat's many pieces -> memory that each is written to
)
# The planner then runs `split_long_reductions` and `with_a_row_axis` while it searches. Extraction applies
# `sink_into_prologue` to an operand, and the matmul scheduler `flatten_epilogue`, `split_partial_reductions`,
# `split_k_in_parallel`, `scale_sums` and `separate_sums`. The chain scheduler runs `pad_columns` or
# `split_columns`, `tabulate_masks` and `make_online`.

MAX_DECISIONS = 64  # that one pass remembers the result of


def checked(name: str, fusion: Fusion) -> Fusion:
    """The result of the named pass, after the dump and the check that the environment asks for."""
    debug.dump(name, fusion.name, fusion.__str__)
    if debug.is_verifying():
        verify(fusion)
    return fusion


class Pipeline:
    """Runs the passes on one fusion. Sizes that lead to the same decisions get the same object."""

    def __init__(self, fusion: Fusion, options: Options, passes: Sequence[Pass] | None = None) -> None:
        if passes is None:
            passes, fusion = PASSES if options.schedule is None else LEGALIZATION, checked("input", fusion)
        self._sized: Sized[Any] | None = None
        for done, run in enumerate(passes, start=1):
            result = run(fusion, options)
            if isinstance(result, Sized):
                self._sized, self._name, self._rest, self._options = (
                    result,
                    run.__name__,
                    passes[done:],
                    options,
                )
                break
            fusion = checked(run.__name__, result)
        self._fusion, self._cached_after = fusion, lru_cache(MAX_DECISIONS)(self._after)

    def at(self, sizes: SizeClass) -> Fusion:
        return (
            self._fusion if self._sized is None else self._cached_after(self._sized.decide(sizes)).at(sizes)
        )

    def _after(self, decision: Hashable) -> Pipeline:
        assert self._sized is not None
        return Pipeline(checked(self._name, self._sized.apply(decision)), self._options, self._rest)
