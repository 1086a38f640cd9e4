"""Selects `ldmatrix` and `stmatrix`.

They move up to four 8x8 matrices of 16-bit pieces. Lane 4 * q + p holds four bytes of row q of each matrix
or, transposed, two elements of column q. Any register layout that fits one of these patterns can use them.
"""

from __future__ import annotations

from tilefuse.codegen import ptx
from tilefuse.codegen.analysis.context import Context
from tilefuse.codegen.analysis.placement import copy_kind, refuse
from tilefuse.codegen.kernel_ir import Body, Call, Ref
from tilefuse.codegen.rewrite import when
from tilefuse.codegen.select.elementwise import destination, gather_tile, tile_position, tile_size
from tilefuse.codegen.select.values import locate, source
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import TRUE, ZERO, Var
from tilefuse.fusion.ir.nodes import Copy
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.schedule.parallel import MemoryType
from tilefuse.fusion.target.gpu import VECTOR_BYTES, WARP_THREADS


def move_matrices(tv: TensorView, context: Context) -> Body:
    is_load = copy_kind(tv) is Copy.LdMatrix
    warp_role = context.geometry.warp_role(tv)
    buffer, registers, stores = destination(tv, context.position(tv, tile_position(tv, ZERO)), context)
    run = max(1, 4 // buffer.dtype.bytes)
    count = tile_size(tv) // run
    if tile_size(tv) not in (run, 2 * run, 4 * run) or buffer.dtype.bytes > 4:
        raise refuse(
            tv, f"its Matrix loops must cover 4, 8 or 16 bytes, not {tile_size(tv) * buffer.dtype.bytes}."
        )

    quad, in_quad, matrix, in_run = Var("q", 8), Var("p", 4), Var("j", count), Var("e", run)
    thread = warp_role.thread // WARP_THREADS * WARP_THREADS + quad * 4 + in_quad
    at = context.position(tv, tile_position(tv, matrix % count * run + in_run % run), thread)
    if is_load:
        found = source(tv.operands[0], [at[axis] for axis in tv.axes])
        kinds = (found and found.tv.memory_type, tv.memory_type)
        if found is None or found.valid != TRUE or kinds != (MemoryType.Shared, MemoryType.Local):
            raise refuse(tv, "ldmatrix copies from shared memory to registers.")
        shared, offset, _ = locate(found, tv, at, context)
    else:
        if tv.memory_type is not MemoryType.Shared:
            raise refuse(tv, "stmatrix copies from registers to shared memory.")
        shared, offset, _ = destination(tv, at, context)

    row = warp_role.lane % 8
    by_rows = algebra.substitute(offset, {in_quad: ZERO, in_run: ZERO})
    by_columns = algebra.substitute(offset, {quad: ZERO})
    if offset - by_rows == in_quad * run + in_run % run:
        transpose, start = False, algebra.substitute(by_rows, {quad: row})
    elif offset - by_columns == quad and run == 2:
        transpose, start = True, algebra.substitute(by_columns, {in_quad: row // 2, in_run: row % 2})
    else:
        raise refuse(
            tv, "its lanes do not hold 8x8 matrices of the shared tile. distribute() it as a fragment."
        )
    start = algebra.substitute(start, {matrix: warp_role.lane // 8 % count})
    if start.divisor * shared.dtype.bytes % VECTOR_BYTES:
        raise refuse(tv, f"the rows of {shared.name} must be aligned to {VECTOR_BYTES} bytes.")
    if is_load:
        return (Call(ptx.LoadMatrix(count, transpose), (Ref(buffer, registers), Ref(shared, start))),)
    statements, packed = gather_tile(tv, shared.dtype, context)
    return when(
        stores, [*statements, Call(ptx.StoreMatrix(count, transpose), (Ref(shared, start), Ref(packed)))]
    )
