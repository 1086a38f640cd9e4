"""The device-side assertion."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from typing import ClassVar

from tilefuse.codegen.ptx.instruction import Instruction
from tilefuse.fusion.ir.nodes import Assertion


@dataclass(frozen=True)
class Assert(Instruction):
    """Takes (holds), and unless that holds, has the driver print the message and fail every later call.

    This is a function call, and ptxas serializes the wgmmas of a kernel that has one.
    """

    assertion: Assertion
    parameters: ClassVar[str] = "bool holds"

    @property
    def name(self) -> str:
        return f"check_{hashlib.sha256(self.assertion.encode()).hexdigest()[:6]}"

    def body(self) -> str:
        where = self.assertion.location
        file, line = (where.file, where.line) if where else ("", 0)
        message, file = (
            json.dumps(text.encode("ascii", "replace").decode().replace("??", "?"))
            for text in (self.assertion.message, file.rpartition("/")[2])
        )
        return f'if (!holds) __assertfail({message},\n      {file}, {line}, "tilefuse", 1);'
