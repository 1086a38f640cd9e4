"""Finishes a reduction whose parts lie in the blocks of a cluster.

Each warp sends its parts to the same warp of every block, which waits for them on an mbarrier of its own.
So no other warp takes part. Two slots alternate: a warp can only send to a slot again after it has received
the round in between, which its peers sent when they had read that slot.
"""

from __future__ import annotations

from collections.abc import Callable

from tilefuse.codegen import ptx
from tilefuse.codegen.analysis.context import Context
from tilefuse.codegen.analysis.geometry import Digits
from tilefuse.codegen.analysis.placement import refuse
from tilefuse.codegen.kernel_ir import Assign, Body, Buffer, Call, Let, Load, Ref, Stmt, Store, Value
from tilefuse.codegen.rewrite import unrolled, when
from tilefuse.fusion.dtypes import DataType
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import ONE, ZERO, Expr, Var
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.schedule.parallel import MemoryType
from tilefuse.fusion.target.gpu import WARP_THREADS

SLOTS = 2


def across_ranks(
    tv: TensorView, lanes: Digits, ranks: Digits, fold: Callable[[Expr, Value], Stmt], context: Context
) -> Body:
    """Combines a reduction across a cluster's blocks.

    The lanes of a warp that differ only in the digits `lanes` hold the same values already.
    """
    geometry, registers = context.geometry, context.on_chip[tv].buffer
    if len(ranks) > 1 or registers.dtype.bytes not in (4, 8) or tv in geometry.produced:
        raise refuse(tv, "blocks can reduce 32-bit and 64-bit values along one ClusterRank axis, not more.")
    ((stride, blocks),) = ranks
    lane, warps = geometry.compute.lane, geometry.teams * geometry.compute.threads // WARP_THREADS
    warp = (geometry.team * geometry.compute.threads + geometry.compute.thread) // WARP_THREADS
    holder, holders = lane, WARP_THREADS
    for step, extent in sorted(lanes, reverse=True):
        holder, holders = holder // (step * extent) * step + holder % step, holders // extent
    per_warp = blocks * registers.size * holders
    inbox = Buffer(f"{tv.name}_inbox", registers.dtype, MemoryType.Shared, SLOTS * warps * per_warp)
    arrived = Buffer(f"{tv.name}_arrived", DataType.Int, MemoryType.Shared, SLOTS * warps, 8)
    turn = Var(f"{tv.name}_round", 2 * SLOTS)
    context.state += (Let(turn, ZERO, mutable=True),)
    context.setup += unrolled(
        "slot", arrived.size, lambda n: [Call(ptx.BarrierInit(), (Ref(arrived, n), ONE))]
    )

    slot, own = turn % SLOTS * warps + warp, geometry.rank // stride % blocks
    barrier = Ref(arrived, slot)

    def place(block: Expr, i: Expr) -> Expr:
        return slot * per_warp + (block * registers.size + i) * holders + holder

    def send(block: Expr, i: Expr) -> Body:
        rank = geometry.rank + (block - own) * stride
        return (
            Call(
                ptx.Send(registers.dtype.bytes), (Ref(inbox, place(own, i)), Ref(registers, i), barrier, rank)
            ),
        )

    def total(i: Expr) -> Body:
        others = unrolled("block", blocks - 1, lambda block: [fold(i, Load(inbox, place(block + 1, i)))])
        return Store(registers, i, Load(inbox, place(ZERO, i))), *others

    sends = algebra.all_of(algebra.equal(lane // step % extent, 0) for step, extent in lanes)
    expect = Call(ptx.BarrierExpect(), (barrier, algebra.expr(per_warp * registers.dtype.bytes)))
    return (
        Call(ptx.WarpSync()),
        *when(algebra.equal(lane, 0), [expect]),
        *when(
            sends, unrolled("block", blocks, lambda b: unrolled("i", registers.size, lambda i: send(b, i)))
        ),
        Call(ptx.BarrierWait(), (barrier, turn // SLOTS)),
        *unrolled("i", registers.size, total),
        Assign(turn, (turn + 1) % (2 * SLOTS)),
    )
