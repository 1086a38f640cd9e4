"""What the host does: checks a launch, binds its arguments, and runs its clusters."""

from __future__ import annotations

import random
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilefuse.codegen.kernel_ir import Buffer, Kernel, Temp, TensorMap
from tilefuse.codegen.passes.grid import grid_shape
from tilefuse.fusion.errors import SimulationError
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import Expr, Var
from tilefuse.fusion.ir.nodes import Number
from tilefuse.fusion.schedule.parallel import MemoryType
from tilefuse.fusion.target import gpu
from tilefuse.runtime.simulator import scalars
from tilefuse.runtime.simulator.clocks import TICK
from tilefuse.runtime.simulator.execution import run_cluster
from tilefuse.runtime.simulator.faults import Fault, require_int32
from tilefuse.runtime.simulator.global_memory import GlobalBuffer, GridOrder, HostMemory, track_overlaps
from tilefuse.runtime.simulator.machine import Cluster, LaunchState
from tilefuse.runtime.simulator.program import StepList
from tilefuse.runtime.simulator.report import Report
from tilefuse.runtime.simulator.shared_memory import CHUNK_BYTES

MAX_GRID_BLOCKS = gpu.MAX_GRID_BLOCKS
ALLOCATION_ALIGNMENT_BYTES = 256  # as the driver's

_programs: weakref.WeakKeyDictionary[Kernel, StepList] = weakref.WeakKeyDictionary()


def simulate(
    kernel: Kernel,
    buffers: Mapping[Buffer, HostMemory],
    values: Mapping[Var | Temp, Number],
    *,
    seed: int | None = None,
) -> Report:
    """Runs a kernel on host memory.

    `values` holds the program's sizes, `gpu.RESIDENT_CLUSTERS` and the scalar parameters. Without a seed,
    asynchronous work lands as late as the kernel's waits allow. With one, it lands at random moments, and
    warpgroups and clusters run in a random order.
    """
    try:
        # Threads that a branch has turned off compute on garbage, and a GPU traps on no arithmetic anyway.
        with np.errstate(all="ignore"):
            return _run(kernel, buffers, values, None if seed is None else random.Random(seed))
    except Fault as fault:
        raise SimulationError(f"{kernel.name}: {fault}") from None


def _run(
    kernel: Kernel,
    buffers: Mapping[Buffer, HostMemory],
    values: Mapping[Var | Temp, Any],
    rng: random.Random | None,
) -> Report:
    sizes = {name: int(value) for name, value in values.items() if isinstance(name, Var)}
    for name, definition in kernel.derived.items():
        sizes[name] = _evaluate(definition, sizes)
    blocks, rows = grid_shape(kernel, _evaluate(kernel.blocks, sizes))
    _check_limits(kernel, blocks, rows)
    if kernel not in _programs:
        _programs[kernel] = StepList(kernel)
    program = _programs[kernel]
    if blocks == 0:
        return Report()

    scratch = {
        s.buffer: _allocate(_evaluate(s.size, sizes) * s.buffer.dtype.bytes, s.zeroed) for s in kernel.scratch
    }
    launch = _bind_memory(kernel, program, {**buffers, **scratch}, sizes)
    slots = _bind_scalars(kernel, program, values, sizes)
    clusters = list(range(rows * blocks // kernel.cluster))
    if rng is not None:
        rng.shuffle(clusters)
    time = TICK
    for index in clusters:
        cluster = Cluster(launch, index, time)
        launch.order.begin(cluster.clocks, f"{'cluster' if kernel.cluster > 1 else 'block'} {index}")
        run_cluster(cluster, program, slots, rng)
        time = cluster.clocks.tick()
    for s in kernel.scratch:
        if s.zeroed and scratch[s.buffer].data.any():
            element = scratch[s.buffer].data.nonzero()[0][0] // s.buffer.dtype.bytes
            raise Fault(
                f"{s.buffer.name}[{element}] is not zero again at the end, as the next launch needs it"
            )
    return launch.report


def _evaluate(e: Expr, sizes: Mapping[Var, int]) -> int:
    e = algebra.expr(e)
    if missing := sorted(var.name for var in e.vars if var.origin not in sizes and var.definition is None):
        raise Fault(f"no value was given for {', '.join(missing)}")
    return int(algebra.evaluate(e, sizes))


def _check_limits(kernel: Kernel, blocks: int, rows: int) -> None:
    card = gpu.typical_gpu(kernel.arch)
    largest_cluster = gpu.MAX_CLUSTER_BLOCKS if card.capability >= 90 else 1
    for what, count, low, high in (
        ("threads in a block", kernel.threads, 1, gpu.MAX_BLOCK_THREADS),
        ("bytes of shared memory", kernel.smem_bytes, 0, card.smem_bytes_per_block),
        ("blocks in a cluster", kernel.cluster, 1, largest_cluster),
        ("blocks in the grid", blocks, 0, MAX_GRID_BLOCKS),
        ("rows in the grid", rows, 1, gpu.MAX_GRID_ROWS),
    ):
        if not low <= count <= high:
            raise Fault(f"the launch has {count} {what}, and {kernel.arch} allows {low} to {high}")
    if blocks % kernel.cluster:
        raise Fault(f"a grid of {blocks} blocks is not a whole number of clusters of {kernel.cluster}")
    for buffer, offset in kernel.shared.items():
        end = offset + buffer.size * buffer.dtype.bytes
        if offset < 0 or end > kernel.smem_bytes:
            raise Fault(
                f"out of bounds: {buffer.name} takes shared bytes {offset} to {end} of {kernel.smem_bytes}"
            )


def _allocate(size: int, zeroed: bool) -> HostMemory:
    padded = np.full(size + ALLOCATION_ALIGNMENT_BYTES, 0 if zeroed else 0xFF, np.uint8)
    start = -padded.ctypes.data % ALLOCATION_ALIGNMENT_BYTES
    return HostMemory(padded[start : start + size], 0, None if zeroed else np.zeros(size, np.bool_))


def _bind_memory(
    kernel: Kernel, program: StepList, memories: Mapping[Buffer, HostMemory], sizes: dict[Var, int]
) -> LaunchState:
    order, report, narrowest = GridOrder(), Report(), program.scope.narrowest
    bound = {buffer: GlobalBuffer(buffer, memory, order, report) for buffer, memory in memories.items()}
    track_overlaps(bound, narrowest, program.scope.written)
    widths = (width for buffer, width in narrowest.items() if buffer.memory is MemoryType.Shared)
    mbarriers = sum(buffer.size for buffer in program.mbarriers)
    launch = LaunchState(kernel, bound, sizes, order, report, min(widths, default=CHUNK_BYTES), mbarriers)
    for parameter in kernel.parameters:
        if isinstance(parameter, TensorMap):
            launch.tensor_map(parameter)  # the driver refuses a bad map even if no copy uses it
    return launch


def _bind_scalars(
    kernel: Kernel, program: StepList, values: Mapping[Var | Temp, Any], sizes: Mapping[Var, int]
) -> list[Any]:
    slots: list[Any] = [None] * program.scope.slot_count
    for parameter, slot in program.parameters.items():
        if isinstance(parameter, Var):
            slots[slot] = _evaluate(parameter, sizes)
            if kernel.index_bits == 32:
                require_int32(slots[slot], parameter.name)
        elif parameter in values:
            slots[slot] = scalars.constant(values[parameter], parameter.dtype)
        else:
            raise Fault(f"no value was given for {parameter.name}")
    return slots
