"""What barriers, fences and the other instructions that order threads do.

A function that waits returns False while it must be asked again, and says why in `Crew.waiting_for`.
"""

from __future__ import annotations

import numpy as np

from tilefuse.codegen import ptx
from tilefuse.runtime.simulator.clocks import AGENT, IN_FLIGHT
from tilefuse.runtime.simulator.faults import Fault
from tilefuse.runtime.simulator.lanes import Array, Integers, Lanes
from tilefuse.runtime.simulator.machine import Block, Crew, Meeting, Pointer
from tilefuse.runtime.simulator.mbarrier import Mbarrier

MBARRIER_BYTES = 8
NAMED_BARRIERS = range(1, 16)
REGISTER_COUNTS = range(24, 257, 8)  # that setmaxnreg takes


def warp_sync(crew: Crew, _: ptx.WarpSync) -> None:
    crew.require_whole_warps()
    crew.clocks.sync_warps(crew.active.warps)


def _join(crew: Crew, lanes: Lanes, key: tuple[int, str], threads: int) -> None:
    cluster, clock = crew.cluster, crew.clocks.release(lanes)
    meeting = cluster.meetings.setdefault(key, Meeting(threads, clock))
    np.maximum(meeting.clock, clock, out=meeting.clock)
    warps = lanes.warps.tolist()
    meeting.warps += warps
    arrived = 32 * len(meeting.warps)
    if threads != meeting.threads:
        raise Fault(
            f"{key[1]} is told to wait for {threads} threads here, and for {meeting.threads} elsewhere"
        )
    if arrived > threads:
        raise Fault(f"{arrived} threads reach {key[1]}, which waits for {threads}")
    if arrived < threads:
        cluster.parked.update(dict.fromkeys(warps, key))
        return
    del cluster.meetings[key]
    for warp in meeting.warps:
        cluster.parked.pop(warp, None)
    crew.clocks.meet(np.array(meeting.warps), meeting.clock)


def block_sync(crew: Crew, _: ptx.BlockSync) -> None:
    crew.require_all("block")
    _join(crew, crew.active, (crew.block.rank, "the block's barrier"), 32 * crew.clocks.warps_per_block)


def cluster_sync(crew: Crew, _: ptx.ClusterSync) -> None:
    crew.require_whole_warps()
    _join(crew, crew.active, (0, "the cluster's barrier"), 32 * len(crew.clocks.known))


def named_sync(crew: Crew, _: ptx.NamedSync, barrier: Integers, threads: Integers) -> None:
    for lanes, (number, count) in crew.active.grouped(barrier, threads):
        if lanes.strays:
            raise Fault(f"divergence: only some lanes of the warp reach barrier {number}", lanes.strays[0])
        if number not in NAMED_BARRIERS or count <= 0 or count % 32:
            raise Fault(
                f"barrier {number} of {count} threads: numbers are 1 to 15, and counts multiples of 32"
            )
        _join(crew, lanes, (crew.block.rank, f"barrier {number}"), count)


def leave_meeting(crew: Crew, *_: object) -> bool:
    cluster, active = crew.cluster, crew.active
    parked = [warp for warp in active.warps.tolist() if warp in cluster.parked]
    if parked:
        key = cluster.parked[parked[0]]
        meeting = cluster.meetings[key]
        crew.waiting_for = (
            f"{key[1]}, which {32 * len(meeting.warps)} of {meeting.threads} threads have reached"
        )
        if len(parked) < len(active.warps):
            active = active.where(np.isin((active.first + np.arange(len(active.mask))) >> 5, parked))
    crew.waiting = active if parked else None
    return not parked


def fence_barrier_init(crew: Crew, _: ptx.Instruction) -> None:
    for barrier in crew.block.mbarriers.values():
        if not barrier.fenced:
            barrier.fenced = bool(
                crew.clocks.release(crew.active)[barrier.initialized & AGENT] >= barrier.initialized
            )


def fence_proxy_async(crew: Crew, instruction: ptx.FenceProxyAsync) -> None:
    crew.clocks.fence_proxy(crew.active)
    fence_barrier_init(crew, instruction)


def barrier_init(crew: Crew, _: ptx.BarrierInit, pointer: Pointer, arrivals: Integers) -> None:
    block, clocks, buffer = crew.block, crew.clocks, pointer.buffer
    for lanes, (element, count) in crew.active.grouped(pointer.element, arrivals):
        address = block.shared.address(buffer) + element * buffer.dtype.bytes
        name = f"{buffer.name}[{element}]"
        if not 0 <= element < buffer.size:
            raise Fault(f"out of bounds: mbarrier {name}, of {buffer.size}")
        if address % MBARRIER_BYTES:
            raise Fault(f"misaligned: mbarrier {name} is at shared address {address}")
        if address in block.mbarriers or lanes.count > 1:
            raise Fault(f"mbarrier {name} is initialized more than once")
        agent = (
            clocks.first_barrier_agent + block.rank * crew.launch.mbarriers_per_block + len(block.mbarriers)
        )
        stamp = clocks.tick() + int(lanes.threads[0])
        block.mbarriers[address] = Mbarrier(name, count, agent, stamp, clocks.blank())
        # From now on, any ordinary access to its bytes is a race.
        cell = block.shared.cell_bytes
        block.shared.writes[address // cell : -(-(address + MBARRIER_BYTES) // cell)] = IN_FLIGHT + stamp


def find_mbarrier(crew: Crew, lanes: Lanes, block: Block, pointer: Pointer, element: int) -> Mbarrier:
    buffer = pointer.buffer
    if not 0 <= element < buffer.size:
        raise Fault(f"out of bounds: mbarrier {buffer.name}[{element}], of {buffer.size}")
    barrier = block.mbarriers.get(block.shared.address(buffer) + element * buffer.dtype.bytes)
    if barrier is None or not crew.clocks.knows(lanes, barrier.initialized):
        raise Fault(
            f"uninitialized mbarrier: nothing orders this after the init of {buffer.name}[{element}] "
            f"in block {block.index}",
            int(lanes.threads[0]),
        )
    return barrier


def barrier_arrive(crew: Crew, _: ptx.Instruction, pointer: Pointer, expected_bytes: Integers = 0) -> None:
    for lanes, (element, count) in crew.active.grouped(pointer.element, expected_bytes):
        barrier = find_mbarrier(crew, lanes, crew.block, pointer, element)
        barrier.arrive(lanes.count, crew.clocks.release(lanes), count * lanes.count)


def cp_async_arrive(crew: Crew, _: ptx.CpAsyncArrive, pointer: Pointer) -> None:
    """The copies become visible to those who wait on the barrier, and not to the threads that made them."""
    for lanes, (element,) in crew.active.grouped(pointer.element):
        barrier = find_mbarrier(crew, lanes, crew.block, pointer, element)
        stamp = crew.block.cp_asyncs.hand_over(lanes, barrier.agent)
        barrier.publish(stamp)
        barrier.arrive(lanes.count, crew.clocks.blank())


def barrier_arrive_at(crew: Crew, _: ptx.BarrierArriveAt, pointer: Pointer, ranks: Integers) -> None:
    blocks = crew.cluster.blocks
    for lanes, (element, rank) in crew.active.grouped(pointer.element, ranks):
        if not 0 <= rank < len(blocks):
            raise Fault(f"out of bounds: {pointer.buffer.name} of rank {rank}, in a cluster of {len(blocks)}")
        barrier = find_mbarrier(crew, lanes, blocks[rank], pointer, element)
        now = crew.clocks.tick()
        barrier.arrive(lanes.count, crew.clocks.release(lanes))
        if blocks[rank] is not crew.block:
            visit = f"block {crew.block.index} can still arrive on its mbarrier {barrier.name}"
            blocks[rank].visits.update({thread: (now, visit) for thread in lanes.threads.tolist()})


def barrier_wait(crew: Crew, _: ptx.BarrierWait, pointer: Pointer, parities: Integers) -> bool:
    waiting = crew.waiting or crew.active
    for lanes, (element, parity) in waiting.grouped(pointer.element, parities) if waiting.count else ():
        barrier = find_mbarrier(crew, lanes, crew.block, pointer, element)
        if parity not in (0, 1):
            raise Fault(f"a wait on mbarrier {barrier.name} has parity {parity}, which is neither 0 nor 1")
        if barrier.phase % 2 == parity:
            crew.waiting_for = barrier
        else:
            crew.clocks.acquire(lanes, barrier.completed)
            waiting = waiting.where(~lanes.mask)
    crew.waiting = waiting if waiting.count else None
    return crew.waiting is None


def set_registers(crew: Crew, instruction: ptx.SetRegisters) -> bool:
    """Runs `setmaxnreg`. An increase waits until other warps have given up enough."""
    crew.require_warpgroup()
    block, count = crew.block, instruction.count
    if count not in REGISTER_COUNTS:
        raise Fault(f"setmaxnreg takes a multiple of 8 from 24 to 256, not {count}")
    after = block.registers_per_thread.copy()
    after[crew.thread_index[::32] // 32] = count
    total = 32 * int(after.sum())
    if instruction.change == "dec" and (after > block.registers_per_thread).any():
        raise Fault(f"setmaxnreg.dec asks for {count} registers, which is more than the warp has")
    if total > block.register_budget:
        crew.waiting_for = (
            f"registers: the block would hold {total}, and its budget is {block.register_budget}"
        )
        return False
    block.registers_per_thread = after
    return True


def wait_for_prior_grid(crew: Crew, _: ptx.WaitForPriorGrid) -> None:
    crew.cluster.before_prior_grid[crew.active.threads] = False


def count_arrival(crew: Crew, _: ptx.CountArrival, counter: Pointer, last: Integers) -> Array:
    active = crew.active
    memory, olds = crew.global_buffer(counter.buffer, active), []
    for thread, element, limit in zip(
        active.threads, active.pick(counter.element), active.pick(last), strict=True
    ):
        olds.append(
            memory.increment(int(element) * counter.buffer.dtype.bytes, int(limit), active.only(thread))
        )
    return active.spread(np.array(olds, np.int64))
