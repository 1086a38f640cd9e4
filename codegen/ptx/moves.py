"""Instructions that move or convert registers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from tilefuse.codegen.ptx.instruction import Instruction, asm_statement, slots, word_operands
from tilefuse.fusion.dtypes import DataType, Kind


@dataclass(frozen=True)
class LoadMatrix(Instruction):
    """Loads 1, 2 or 4 matrices by `ldmatrix`.

    Takes (registers, shared). Lane 8 * j + r points at row r of matrix j.
    """

    count: int
    transpose: bool = False
    parameters = "void* to, const void* row"

    def body(self) -> str:
        code = f"ldmatrix.sync.aligned.m8n8.x{self.count}{'.trans' * self.transpose}.shared.b16"
        code += f" {slots(0, self.count)}, [%{self.count}];"
        return asm_statement(code, '"r"(smem_address(row))', word_operands("=r", "to", self.count))


@dataclass(frozen=True)
class StoreMatrix(Instruction):
    """Stores matrices by `stmatrix`, the reverse of `LoadMatrix`. Takes (shared, registers)."""

    count: int
    transpose: bool = False
    parameters = "void* row, const void* from"

    def body(self) -> str:
        code = f"stmatrix.sync.aligned.m8n8.x{self.count}{'.trans' * self.transpose}.shared.b16"
        code += f" [%0], {slots(1, self.count)};"
        return asm_statement(code, '"r"(smem_address(row)), ' + word_operands("r", "from", self.count))


@dataclass(frozen=True)
class CopyVector(Instruction):
    """Copies 2, 4, 8 or 16 bytes in any memory, by one aligned access on each side. Takes (to, from)."""

    bytes: int
    parameters = "void* to, const void* from"

    def body(self) -> str:
        word = {2: "u16", 4: "u32", 8: "uint2", 16: "uint4"}[self.bytes]
        return f"*({word}*)to = *(const {word}*)from;"


@dataclass(frozen=True)
class LoadOrZero(Instruction):
    """Loads 4, 8 or 16 bytes, or gives zeros where not valid. Takes (registers, global, valid).

    Given a branch instead, the compiler unpacks each vector inside it, and so waits for one load at a time.
    """

    bytes: int
    parameters = "void* to, const void* from, bool valid"

    def body(self) -> str:
        count = self.bytes // 4
        words = [f"%{i}" for i in range(count)]
        zeros = " ".join(f"mov.b32 {word}, 0;" for word in words)
        load = f"ld.global{f'.v{count}' * (count > 1)}.b32 {{{', '.join(words)}}}, [%{count}];"
        code = f"{{ .reg .pred p; setp.ne.b32 p, %{count + 1}, 0; {zeros} @p {load} }}"
        outputs = ", ".join(f'"=&r"(((u32*)to)[{i}])' for i in range(count))
        return asm_statement(code, '"l"(from), "r"((u32)valid)', outputs, memory=False)


@dataclass(frozen=True)
class Narrow(Instruction):
    """Casts an even `count` of values to one of `TYPES`, in pairs. Takes (registers, float32 registers)."""

    dtype: DataType
    count: int
    TYPES: ClassVar[frozenset[DataType]] = frozenset(
        dtype for dtype in DataType if dtype.bits == 8 or (dtype.bits == 16 and dtype.kind is Kind.Float)
    ) - {DataType.Bool}

    def signature(self) -> str:
        return f"{self.dtype.short}* to, const f32* from"

    def body(self) -> str:
        name = self.dtype.short
        if self.dtype.bits == 16:
            convert = f'asm("cvt.rn.{name}x2.f32 %0, %1, %2;" : "=r"(((u32*)to)[i])'
            convert += ' : "f"(from[2 * i + 1]), "f"(from[2 * i]));'
        else:
            convert = f"((u16*)to)[i] = to_{name}x2(from[2 * i], from[2 * i + 1]);"
        return f"#pragma unroll\n  for (int i = 0; i < {self.count // 2}; ++i)\n    {convert}"


@dataclass(frozen=True)
class ShuffleXor(Instruction):
    """Gives the value of lane `lane ^ mask`. Takes (value, mask). The whole warp takes part."""

    dtype: DataType

    @property
    def returns(self) -> str:  # type: ignore[override]
        return self.dtype.short

    def signature(self) -> str:
        return f"{self.dtype.short} value, int mask"

    def body(self) -> str:
        return "return __shfl_xor_sync(~0u, value, mask);"


@dataclass(frozen=True)
class Send(Instruction):
    """Writes 4, 8 or 16 bytes to another block's shared memory, and counts them on that block's mbarrier.

    Takes (to, from, mbarrier, rank).
    """

    bytes: int
    parameters = "void* to, const void* from, i64* bar, int rank"

    def body(self) -> str:
        count = self.bytes // 4
        kind, words = (f"v{count}.b32", slots(3, count)) if count > 1 else ("b32", "%3")
        return (
            'asm volatile("{.reg .b32 a, b; mapa.shared::cluster.u32 a, %0, %2; '
            'mapa.shared::cluster.u32 b, %1, %2;"\n'
            f'             "st.async.shared::cluster.mbarrier::complete_tx::bytes.{kind} '
            f'[a], {words}, [b];}}"\n'
            '             :: "r"(smem_address(to)), "r"(smem_address(bar)), "r"(rank),\n'
            f'                {word_operands("r", "from", count)} : "memory");'
        )
