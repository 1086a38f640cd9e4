"""The matmul scheduler: one recipe for every layout, type and architecture."""

from __future__ import annotations

from tilefuse.fusion.ir.graph import Fusion
from tilefuse.scheduler.matmul.choice import choose, microseconds, ranked
from tilefuse.scheduler.matmul.config import Config
from tilefuse.scheduler.matmul.epilogue import schedule_epilogue
from tilefuse.scheduler.matmul.mainloop import schedule_mainloop
from tilefuse.scheduler.matmul.naming import kernel_name
from tilefuse.scheduler.matmul.operands import operand_obstacle, unfolded
from tilefuse.scheduler.matmul.problem import row_length
from tilefuse.scheduler.matmul.roles import Roles, uses_tensor_cores
from tilefuse.scheduler.matmul.tiling import tile_output
from tilefuse.scheduler.passes.flatten_epilogue import flattened
from tilefuse.scheduler.passes.parallel_split_k import split_in_two
from tilefuse.scheduler.passes.partial_reductions import split_off_totals

__all__ = [
    "Config",
    "choose",
    "flattened",
    "microseconds",
    "operand_obstacle",
    "ranked",
    "row_length",
    "schedule",
    "split_in_two",
    "split_off_totals",
    "unfolded",
    "uses_tensor_cores",
]


def schedule(segment: Fusion, config: Config) -> None:
    roles = Roles(segment)
    segment.name = kernel_name(config)
    segment.dependent_launch = config.is_hopper
    tiles = tile_output(roles, config)
    schedule_mainloop(roles, tiles, config)
    schedule_epilogue(roles, tiles, config)
