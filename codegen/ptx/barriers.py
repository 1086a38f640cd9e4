"""Barriers, fences and the other instructions that order work."""

from __future__ import annotations

from dataclasses import dataclass

from tilefuse.codegen.ptx.instruction import Instruction, asm_statement


@dataclass(frozen=True)
class WarpSync(Instruction):
    """Synchronizes a warp."""

    def body(self) -> str:
        return "__syncwarp();"


@dataclass(frozen=True)
class BlockSync(Instruction):
    """Synchronizes all threads of the block, on barrier 0."""

    def body(self) -> str:
        return "__syncthreads();"


@dataclass(frozen=True)
class NamedSync(Instruction):
    """Synchronizes on a named barrier, numbered 1 to 15. Takes (barrier, threads)."""

    parameters = "int barrier, int threads"
    code = "bar.sync %0, %1;"
    operands = '"r"(barrier), "r"(threads)'


@dataclass(frozen=True)
class ClusterSync(Instruction):
    """Synchronizes all threads of the cluster, with release and acquire."""

    code = "barrier.cluster.arrive; barrier.cluster.wait;"


@dataclass(frozen=True)
class FenceProxyAsync(Instruction):
    """Orders ordinary accesses to shared memory before those of TMA and wgmma."""

    code = "fence.proxy.async.shared::cta;"


@dataclass(frozen=True)
class FenceBarrierInit(Instruction):
    """Publishes initialized mbarriers to TMA and to the cluster."""

    code = "fence.mbarrier_init.release.cluster;"


@dataclass(frozen=True)
class BarrierInit(Instruction):
    """Initializes an mbarrier. Takes (mbarrier, arrivals)."""

    parameters = "i64* bar, int arrivals"
    code = "mbarrier.init.shared::cta.b64 [%0], %1;"
    operands = '"r"(smem_address(bar)), "r"(arrivals)'


@dataclass(frozen=True)
class BarrierArrive(Instruction):
    """Arrives on an mbarrier. Takes (mbarrier)."""

    parameters = "i64* bar"
    code = "mbarrier.arrive.shared::cta.b64 _, [%0];"
    operands = '"r"(smem_address(bar))'


@dataclass(frozen=True)
class BarrierArriveAt(Instruction):
    """Arrives on another block's mbarrier, to free a slot. It publishes no data. Takes (mbarrier, rank)."""

    parameters = "i64* bar, int rank"
    code = "{{.reg .b32 r; mapa.shared::cluster.u32 r, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [r];}}"
    operands = '"r"(smem_address(bar)), "r"(rank)'


@dataclass(frozen=True)
class BarrierExpect(Instruction):
    """Arrives, and makes the phase wait for more bytes. Takes (mbarrier, bytes)."""

    parameters = "i64* bar, int bytes"
    code = "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
    operands = '"r"(smem_address(bar)), "r"(bytes)'


@dataclass(frozen=True)
class BarrierComplete(Instruction):
    """Counts bytes as landed that no copy will bring. Takes (mbarrier, bytes)."""

    parameters = "i64* bar, int bytes"
    code = "mbarrier.complete_tx.relaxed.cluster.shared::cluster.b64 [%0], %1;"
    operands = '"r"(smem_address(bar)), "r"(bytes)'


@dataclass(frozen=True)
class BarrierWait(Instruction):
    """Waits until the current phase's parity differs from `parity`. Takes (mbarrier, parity)."""

    parameters = "i64* bar, int parity"
    code = "{{.reg .pred p; L: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra L;}}"
    operands = '"r"(smem_address(bar)), "r"(parity)'


@dataclass(frozen=True)
class SetRegisters(Instruction):
    """Changes a whole warpgroup's registers by `setmaxnreg`. `change` is "inc" or "dec"."""

    change: str
    count: int
    code = "setmaxnreg.{change}.sync.aligned.u32 {count};"


@dataclass(frozen=True)
class WaitForPriorGrid(Instruction):
    """Waits for the kernel ahead. Under dependent launch, no thread may touch global memory sooner."""

    code = "griddepcontrol.wait; griddepcontrol.launch_dependents;"


@dataclass(frozen=True)
class CountArrival(Instruction):
    """Adds 1 to a global Int32, or resets it to 0 if it holds `last`. Takes (counter, last), gives the old.

    It releases and acquires for the whole GPU.
    """

    parameters = "i32* counter, int last"
    returns = "int"

    def body(self) -> str:
        code = "atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
        return (
            "int old;\n  " + asm_statement(code, '"l"(counter), "r"(last)', '"=r"(old)') + "\n  return old;"
        )
