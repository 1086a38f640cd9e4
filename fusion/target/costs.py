"""The constants of the cost models. The defaults come from an H200, unless a comment says otherwise."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class FittedMmaCosts:
    """The tensor-core constants that `benchmarks/fit_cost_model.py` fits.

    Each is in microseconds, for one unit of what its comment names. 16-bit operands are the unit of MMA work.
    The defaults are for large products, which run at the power limit. A term at 0 is left out of their fit.
    """

    start: float = 2.29  # kernel
    cluster_start: float = 0.0949  # doubling of a cluster
    idle_consumer: float = 0.878  # kernel whose clusters have a second consumer, but no tile for it
    stream_start: float = 0.0895  # kernel with a stream
    mma: float = 0.355  # 2^20 multiply-adds on one SM, at full clock
    smem: float = 0.00623  # KiB that the tensor cores read from shared memory
    feed: float = 0.00416  # KiB that one SM receives
    step: float = 0.13  # iteration of the main loop with two boxes, at least
    depth: float = 0  # more for each cache line of its depth, since its MMAs wait for each other
    latency: float = 1.59  # trip to memory, which a pipeline's stages share
    overhang: float = 0.0022  # row of a box past the tensor's edge, which TMA fills slowly
    stall: float = 0.00039  # row of a box past the edge, where memory sets the pace
    tile: float = 0.291  # tile of a block, beside its main loop
    store: float = 0.0153  # KiB that an epilogue stores or loads
    arithmetic: float = 0.00999  # 1024 operations of an epilogue
    share: float = 1.75  # exchange of partial sums
    cluster_share: float = 0.0499  # the same within a cluster
    second_kernel: float = 3.27  # kernel that adds up partial sums
    parts: float = 0.143  # MiB of those sums, written and read again
    gather: float = 0.0132  # KiB of partial sums that one SM moves
    l2: float = 0.0714  # MiB from the L2
    power_mma: float = 0.0161  # 2^20 multiply-adds on each SM, at the power limit
    power_smem: float = 0.00351  # KiB read from shared memory on each SM
    power_l2: float = 0.0154  # MiB from the L2
    # Pure numbers.
    memory: float = 0.795  # the time that memory takes, relative to its rated bandwidth
    power_memory: float = 0.964  # the same at the power limit
    idle: float = 0.442  # more of that time if no SM loaded; fewer SMs keep fewer bytes in flight
    idle_tail: float = 0.01  # the same for the last of several waves
    rivals: float = 0  # the same if several tiles ask for the same columns of B
    rival_clusters: float = 0  # the slowdown for each doubling of those tiles, if they are clusters
    odd_columns: float = 1.02  # the slowdown of a wgmma whose width is an odd multiple of 8
    multicast: float = 1.0  # the slowdown of blocks that share their loads
    skipped_rows: float = 1.0  # of `overhang`, where TMA skips them. A ragged tile also unbalances long runs
    held_stages: float = 0.01  # that are being multiplied, and so hide no latency
    inside_rows: float = 0.25  # the time of a row of a box, against one past the edge
    split_lines: float = 2.35  # L2 traffic of rows that straddle cache lines, relative to aligned ones
    split_stores: float = 1.31
    short_stores: float = 1.5  # the same for each halving of a store's rows
    coupling: float = 0.214  # extra time for memory traffic that all blocks of a cluster wait for
    l2_share: float = 0.424  # of the L2 that holds operands from one wave to the next
    sharpness: float = 13.5  # the p of the p-norm that stands in for the slowest of several limits

    def scaled(self, cycle_ratio: float, speedup: float) -> FittedMmaCosts:
        """The constants for a card with a longer cycle, and an instruction that does more in each.

        The power limit is known only for an H200. It is taken to allow as much more as the instruction does.
        """
        in_cycles = ("smem", "feed", "step", "depth", "overhang", "tile", "store", "arithmetic", "gather")
        return replace(
            self,
            **{name: getattr(self, name) * cycle_ratio for name in in_cycles},
            mma=self.mma * cycle_ratio / speedup,
            power_mma=self.power_mma / speedup,
            power_smem=self.power_smem / speedup,
            memory=max(1, self.memory),
        )


# A second fit, for a server's products, on an H100 and an H200 together. Their loads and their waits set the
# pace, and seldom the power.
SERVING_ROWS = 1024
_SERVING = FittedMmaCosts(
    start=1.74,
    cluster_start=0.0068,
    idle_consumer=0.107,
    stream_start=0.86,
    mma=0.296,
    smem=0.00413,
    feed=0.00408,
    step=0.0674,
    depth=0.0765,
    latency=0.914,
    overhang=0.00206,
    stall=0.000588,
    tile=0.542,
    store=0.00853,
    arithmetic=0.0103,
    share=0.116,
    cluster_share=0.00428,
    second_kernel=1.23,
    parts=0.534,
    gather=0.0348,
    l2=0.076,
    power_mma=0.0159,
    power_smem=0.00275,
    power_l2=0.0188,
    memory=1.13,
    power_memory=0.146,
    idle=0.35,
    idle_tail=0.458,
    rivals=0.128,
    rival_clusters=0.0437,
    odd_columns=1.04,
    multicast=1.02,
    skipped_rows=0.00103,
    held_stages=1.3,
    inside_rows=0.293,
    split_lines=1.81,
    split_stores=1.32,
    short_stores=1.78,
    coupling=0.33,
    l2_share=0.459,
    sharpness=5.46,
)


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
    slots_per_microsecond: float = 1980  # at an H100's clock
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
    serving: FittedMmaCosts = _SERVING
    measured: MeasuredMmaCosts = MeasuredMmaCosts()
    simt: SimtCosts = SimtCosts()
