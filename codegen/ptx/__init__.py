"""The instructions that a kernel can call, each with its arguments and its C++ wrapper.

An instruction's fields are its compile-time modifiers. Its docstring starts with its run-time arguments.
"""

from tilefuse.codegen.ptx.assertions import Assert
from tilefuse.codegen.ptx.barriers import (
    BarrierArrive,
    BarrierArriveAt,
    BarrierComplete,
    BarrierExpect,
    BarrierInit,
    BarrierWait,
    BlockSync,
    ClusterSync,
    CountArrival,
    FenceBarrierInit,
    FenceProxyAsync,
    NamedSync,
    SetRegisters,
    WaitForPriorGrid,
    WarpSync,
)
from tilefuse.codegen.ptx.copies import (
    CpAsync,
    CpAsyncArrive,
    CpAsyncCommit,
    CpAsyncWait,
    PrefetchTensorMap,
    TmaLoad,
    TmaPrefetch,
    TmaStore,
    TmaStoreCommit,
    TmaStoreWait,
)
from tilefuse.codegen.ptx.instruction import Instruction
from tilefuse.codegen.ptx.moves import (
    CopyVector,
    LoadMatrix,
    LoadOrZero,
    Narrow,
    Send,
    ShuffleXor,
    StoreMatrix,
)
from tilefuse.codegen.ptx.tensor_cores import MmaSync, Pin, Wgmma, WgmmaCommit, WgmmaFence, WgmmaWait

__all__ = [
    "Assert",
    "BarrierArrive",
    "BarrierArriveAt",
    "BarrierComplete",
    "BarrierExpect",
    "BarrierInit",
    "BarrierWait",
    "BlockSync",
    "ClusterSync",
    "CopyVector",
    "CountArrival",
    "CpAsync",
    "CpAsyncArrive",
    "CpAsyncCommit",
    "CpAsyncWait",
    "FenceBarrierInit",
    "FenceProxyAsync",
    "Instruction",
    "LoadMatrix",
    "LoadOrZero",
    "MmaSync",
    "NamedSync",
    "Narrow",
    "Pin",
    "PrefetchTensorMap",
    "Send",
    "SetRegisters",
    "ShuffleXor",
    "StoreMatrix",
    "TmaLoad",
    "TmaPrefetch",
    "TmaStore",
    "TmaStoreCommit",
    "TmaStoreWait",
    "WaitForPriorGrid",
    "WarpSync",
    "Wgmma",
    "WgmmaCommit",
    "WgmmaFence",
    "WgmmaWait",
]
