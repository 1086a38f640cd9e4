"""Moves assertions to the end of the kernel."""

from __future__ import annotations

from tilefuse.codegen import ptx
from tilefuse.codegen.analysis.context import Context
from tilefuse.codegen.kernel_ir import Apply, Assign, Body, Call, Let, Literal, Stmt, Temp
from tilefuse.codegen.rewrite import map_bodies
from tilefuse.fusion.dtypes import DataType


def defer_assertions(body: Body, _: Context) -> Body:
    """Has each thread note whether its checks held, and report once.

    A call between two loads would keep the second from starting early. The loads are predicated anyway.
    """
    flags: dict[ptx.Assert, Temp] = {}

    def visit(body: Body) -> Body:
        return tuple(noted(stmt) for stmt in body)

    def noted(stmt: Stmt) -> Stmt:
        if not (isinstance(stmt, Call) and isinstance(stmt.instruction, ptx.Assert)):
            return map_bodies(stmt, visit)
        flag = flags.setdefault(stmt.instruction, Temp("checks_hold", DataType.Bool))
        both = Apply("bitwise_and", (flag, *stmt.args), DataType.Bool)  # type: ignore[arg-type]
        return Assign(flag, both, origin=stmt.origin)

    noting = visit(body)
    starts = (Let(flag, Literal(True, DataType.Bool), mutable=True) for flag in flags.values())
    return (*starts, *noting, *(Call(check, (flag,)) for check, flag in flags.items())) if flags else body
