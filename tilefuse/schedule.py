"""What a hand schedule needs beside the methods of TensorView. See docs/scheduling.md."""

from tilefuse.fusion.index.algebra import minimum
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import Copy
from tilefuse.fusion.schedule.domain import IterDomain
from tilefuse.fusion.schedule.halo import cache_with_halo
from tilefuse.fusion.schedule.parallel import MemoryType, ParallelType, Role
from tilefuse.fusion.schedule.primitives import circular_buffer, recompute
from tilefuse.fusion.target.gpu import resident_clusters
from tilefuse.fusion.target.layouts import fragment

__all__ = [
    "Copy",
    "Fusion",
    "IterDomain",
    "MemoryType",
    "ParallelType",
    "Role",
    "cache_with_halo",
    "circular_buffer",
    "fragment",
    "minimum",
    "recompute",
    "resident_clusters",
]
