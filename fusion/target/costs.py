"""The constants of the cost models. The defaults come from an H200, unless a comment says otherwise."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class FittedMmaCosts:
    """The tensor-core constants that `benchmarks/fit_cost_model.py` fits.

    Each is in microseconds, for one unit of what its comment names. 16-bit operands are the unit of MMA work.
    """

    start: float = 1.98  # kernel
    cluster_start: float = 0.0138  # doubling of a cluster
    idle_consumer: float = 0.878  # kernel whose clusters have a second consumer, but no tile for it
    stream_start: float = 0.129  # kernel with a stream
    mma: float = 0.349  # 2^20 multiply-adds on one SM, at full clock
    smem: float = 0.00563  # KiB that the tensor cores read from shared memory
    feed: float = 0.0038  # KiB that one SM receives
    step: float = 0.153  # iteration of the main loop with two boxes, at least
    latency: float = 1.25  # trip to memory, which a pipeline's stages share
    overhang: float = 0.00207  # row of a box past the tensor's edge, which TMA fills slowly
    stall: float = 0.000562  # row of a box past the edge, where memory sets the pace
    tile: float = 0.375  # tile of a block, beside its main loop
    store: float = 0.0146  # KiB that an epilogue stores or loads
    arithmetic: float = 0.0103  # 1024 operations of an epilogue
    share: float = 1.32  # exchange of partial sums
    cluster_share: float = 0.0499  # the same within a cluster
    second_kernel: float = 2.46  # kernel that adds up partial sums
    gather: float = 0.017  # KiB of partial sums that one SM moves
    l2: float = 0.0711  # MiB from the L2
    power_mma: float = 0.0159  # 2^20 multiply-adds on each SM, at the power limit
    power_smem: float = 0.00297  # KiB read from shared memory on each SM
    power_l2: float = 0.0281  # MiB from the L2
    # Pure numbers.
    memory: float = 0.642  # the time that memory takes, relative to its rated bandwidth
    power_memory: float = 0.787  # the same at the power limit
    idle: float = 0.683  # more of that time if no SM loaded; fewer SMs keep fewer bytes in flight
    held_stages: float = 1.04  # that are being multiplied, and so hide no latency
    inside_rows: float = 0.291  # the time of a row of a box, against one past the edge
    split_lines: float = 2.3  # L2 traffic of rows that straddle cache lines, relative to aligned ones
    split_stores: float = 1.31
    short_stores: float = 1.66  # the same for each halving of a store's rows
    coupling: float = 0.25  # extra time for memory traffic that all blocks of a cluster wait for
    l2_share: float = 0.456  # of the L2 that holds operands from one wave to the next
    sharpness: float = 10.9  # the p of the p-norm that stands in for the slowest of several limits


@dataclass(frozen=True)
class MeasuredMmaCosts:
    """The tensor-core constants that were each measured alone, for work that the fit does not sample."""

    l2_bytes: int = 60 << 20  # of the card that the fit ran on

    # Microseconds.
    im2col_row: float = 0.0014  # more for each row of an im2col box, however short
    prologue_op: float = 1 / (128 * 1700)  # one operation on one element, on one SM
    drain: float = 0.1  # from a step's last MMA to the first of the next, where they cannot overlap
    cluster_wait: float = 0.6  # for the other blocks of a cluster to send their parts of a row

    # Slowdowns.
    direct_load: float = 3.5  # an epilogue's own loads against its stores, for each byte
    idle_epilogues: float = 1.012  # tile after tile with one consumer, in long runs at the power limit
    spill: float = 1.2  # an epilogue beside 192 accumulators
    reread: float = 1.5  # several passes that each load one matrix, on an H100
    mma_sync: float = 1.7  # against wgmma, on one SM
    promotion: tuple[float, ...] = (1.7, 1.12)  # with one and with two warpgroups; more hide it all
    column_scales: float = 1.4  # accumulator promotion that loads a scale for each column
    short_rows: float = 1.05  # 8-bit operands in steps of half a cache line
    lockstep: float = 1.04  # blocks that hold a row together, and so wait for each other's loads
    lockstep_per_block: float = 0.0125
    lockstep_one_consumer: float = 1.1
    lockstep_direct_loads: float = 1.08

    # Amounts of other work that take as long.
    barrier_depth: float = 3.4  # float64 terms along K, for a step's barrier
    shuffle_ops: int = 4  # operations on each element of a warp's 16 rows, to reduce them across lanes
    reduction_waits: float = 0.2  # cluster waits, for a reduction that one warp cannot finish
    exchange_waits: float = 0.3  # more of those, if it passes through shared memory


@dataclass(frozen=True)
class SimtCosts:
    """The constants of products on the CUDA cores, fitted to 94 float32 kernels at nine sizes.

    They count the issue slots of a warp scheduler, which issues one instruction in a cycle.
    """

    schedulers: int = 4  # of an SM
    slots_per_microsecond: float = 1980
    load: float = 1.4  # a load from shared memory
    copy: float = 3.3  # a copy to it, with its address
    transposing_copy: float = 8  # the same along K, whose lanes touch several cache lines
    producer_copy: float = 3  # an element that the producer transposes
    step: float = 100  # the pipeline's counters and barrier
    store: float = 11  # a register of results
    start: float = 2400  # waiting for a block's first operands
    part: float = 800  # publishing a part of a split K, and waiting for the count
    part_bytes_per_slot: float = 13  # that one SM moves while all do
    add: float = 6.5  # reading one register of a part back
    stalls: float = 0.3  # the time that a lone warp waits, for each slot that it issues. More warps divide it
    consumer_stalls: float = 0.15  # the same beside a producer, where it neither copies nor meets a barrier
    # These were measured on an H100 and an H200.
    scattered_copy: float = 20  # a transposing copy whose lanes each touch a sector of their own
    prologue_op: float = 2  # an operation on an element, on its way to shared memory
    producer_prologue: float = 22  # more for each element that a producer loads in order to compute
    mixed_prologue: float = 110  # the same if an operand is not K-major, so that it also waits for cp.async
    load_latency: float = 1600  # a step in which MMA warps load through their registers, and so wait
    second_kernel: float = 1500  # that adds up the parts of a split K
    second_kernel_part: float = 60  # more for each part, which one thread loads after the other


@dataclass(frozen=True)
class Costs:
    launch_microseconds: float = 2.5  # until a kernel's first loads have arrived, and after its last stores
    share_of_bandwidth: float = 0.85  # that a memory-bound kernel reaches
    fitted: FittedMmaCosts = FittedMmaCosts()
    measured: MeasuredMmaCosts = MeasuredMmaCosts()
    simt: SimtCosts = SimtCosts()
