"""What all instructions have in common, and the pieces of inline assembly."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from tilefuse.fusion.dtypes import DataType


def asm_statement(code: str, inputs: str = "", outputs: str = "", *, memory: bool = True) -> str:
    sections = [outputs, inputs, '"memory"' * memory]
    while sections and not sections[-1]:
        sections.pop()
    tail = "".join(f": {section} " if section else ":" for section in sections)
    tail = f" {tail}".rstrip()
    gap = "\n              " if len(code) + len(tail) > 100 else ""
    return f'asm volatile("{code}"{gap}{tail});'


def slots(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{i}" for i in range(first, first + count)) + "}"


def wrapped(items: list[str], per_line: int, joint: str) -> str:
    return joint.join(", ".join(items[i : i + per_line]) for i in range(0, len(items), per_line))


def word_operands(constraint: str, name: str, count: int, word: str = "u32") -> str:
    return ", ".join(f'"{constraint}"((({word}*){name})[{i}])' for i in range(count))


@dataclass(frozen=True)
class Instruction:
    """A PTX instruction, whose default wrapper is `void name(parameters) { asm(code : operands) }`."""

    parameters: ClassVar[str] = ""
    code: ClassVar[str] = ""
    operands: ClassVar[str] = ""
    returns: ClassVar[str] = "void"

    @property
    def name(self) -> str:
        """The class's name in snake case, then the modifiers."""
        stem = "".join(f"_{c.lower()}" if c.isupper() else c for c in type(self).__name__)[1:]
        modifiers = (
            field if value is True else value.short if isinstance(value, DataType) else str(value)
            for field, value in vars(self).items()
            if value is not False
        )
        return "_".join([stem, *modifiers])

    def signature(self) -> str:
        return self.parameters

    def body(self) -> str:
        return asm_statement(self.code.format(**vars(self)), self.operands)
