"""Parallel split-K: one kernel writes partial products to a workspace, and a second adds them up."""

from __future__ import annotations

from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.tensor import Strided
from tilefuse.fusion.schedule.parallel import ParallelType as P
from tilefuse.scheduler.matmul.config import Config
from tilefuse.scheduler.matmul.roles import Roles
from tilefuse.scheduler.passes.partial_reductions import with_inputs
from tilefuse.scheduler.steps import merge_all

THREADS = 128
LOADS_IN_FLIGHT = 16  # there are few results and many parts, so each thread must hide the latency itself


def split_in_two(segment: Fusion, config: Config) -> tuple[Fusion, Fusion]:
    """An unscheduled fusion whose output is the workspace, and a scheduled one whose last input it is."""
    roles = Roles(segment)
    total = roles.mma
    k_tile, k = total.split(roles.k, config.cta_tile[2])
    part, k_tile = total.split(k_tile, config.split_k, inner=False)
    partial = total.rfactor([*roles.outer_k, total.merge(k_tile, k)])
    innermost = total.axes.index(roles.sides[0 if roles.outputs[0].layout.contiguous == 0 else 1])
    order = sorted(range(len(partial.axes)), key=lambda d: (d < len(total.axes), d == innermost))
    workspace = Strided.dense(partial.extents, tuple(order))

    first, known = with_inputs(segment)
    first.add_output(first.import_tensors([partial], known)[0], workspace, "parts")

    second, known = with_inputs(segment)
    second.name, second.dependent_launch = f"sum_of_{part.extent}_parts", config.is_hopper
    known[partial] = second.add_input("parts", partial.extents, partial.dtype, workspace)
    for output in segment.outputs:
        assert output.memory is not None
        twins = dict(known)  # each output adds the parts up in its own loops
        out = second.add_output(second.import_tensors(output.operands, twins)[0], output.memory, output.name)
        block, thread = out.split(merge_all(out, out.allocation), THREADS, name="block")
        out.parallelize({block: P.Block, thread: P.Thread})
        twins[total].inline_at(out, thread)
        (parts,) = twins[total].reduction_axes
        _, load = twins[total].split(parts, min(LOADS_IN_FLIGHT, config.split_k))
        twins[total].parallelize({load: P.Unroll})
    return first, second
