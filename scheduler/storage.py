"""The rewrites that leave only types which a kernel can load, compute in and store."""

from __future__ import annotations

from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.target.gpu import Gpu
from tilefuse.scheduler.passes.block_scales import with_scaled_sums
from tilefuse.scheduler.passes.conjugates import with_late_conjugates
from tilefuse.scheduler.passes.int4 import without_nibbles


def storable(fusion: Fusion, gpu: Gpu) -> Fusion:
    """A fusion that reads and writes the same memory, input for input and output for output."""
    return with_scaled_sums(with_late_conjugates(without_nibbles(fusion, gpu)))
