"""Shorthand for writing kernel IR by hand and simulating it."""

import numpy as np

from tilefuse.codegen import kernel_ir as ir
from tilefuse.fusion.dtypes import DataType
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import Var
from tilefuse.fusion.schedule.parallel import MemoryType
from tilefuse.runtime.simulator import HostMemory, simulate

THREAD, BLOCK = Var("thread", 1024), Var("block")
LANE, WARP = THREAD % 32, THREAD // 32
F16, F32, I32 = DataType.Half, DataType.Float, DataType.Int32


def in_global(name, dtype=F32, **options):
    return ir.Buffer(name, dtype, MemoryType.Global, **options)


def in_shared(name, size, dtype=F32):
    return ir.Buffer(name, dtype, MemoryType.Shared, size)


def in_registers(name, size, dtype=F32):
    return ir.Buffer(name, dtype, MemoryType.Local, size)


def mbarriers(name, count=1):
    return in_shared(name, count, DataType.Int)


def flat(statements):
    """Takes nested lists, and drops the None that stands for a statement left out."""
    if isinstance(statements, list | tuple):
        return tuple(inner for outer in statements for inner in flat(outer))
    return () if statements is None else (statements,)


def ref(buffer, index=0):
    return ir.Ref(buffer, algebra.expr(index))


def load(buffer, index=0):
    return ir.Load(buffer, algebra.expr(index))


def store(buffer, index, value):
    if isinstance(value, int | float):
        value = ir.Literal(value, buffer.dtype)
    return ir.Store(buffer, algebra.expr(index), value)


def call(instruction, *args, result=None):
    return ir.Call(instruction, tuple(algebra.expr(a) if isinstance(a, int) else a for a in args), result)


def when(condition, *body, otherwise=()):
    return ir.If(condition, flat(body), flat(otherwise))


def only(index, value, *body):
    return when(algebra.equal(index, value), *body)


def loop(var, stop, *body, start=0, step=1):
    return ir.For(var, algebra.expr(stop), flat(body), start=algebra.expr(start), step=algebra.expr(step))


def tensor_map(buffer, shape, box, swizzle=0, strides=None, offset=0, im2col=None):
    strides = strides or [int(np.prod(shape[:axis])) for axis in range(len(shape))]
    shape, strides = (tuple(map(algebra.expr, values)) for values in (shape, strides))
    return ir.TensorMap(
        f"{buffer.name}_map", buffer, algebra.expr(offset), shape, strides, box, swizzle, im2col
    )


def kernel(*body, threads=32, blocks=1, shared=(), parameters=(), arch="sm_90a", **options):
    offsets, end = {}, 0
    for buffer in shared:
        offsets[buffer] = end + -end % 1024
        end = offsets[buffer] + buffer.size * buffer.dtype.bytes
    body = flat([ir.Let(THREAD, ir.Special.Thread), ir.Let(BLOCK, ir.Special.Block), body])
    options = {"shared": offsets, "smem_bytes": end, **options}
    return ir.Kernel("handmade", arch, tuple(parameters), body, algebra.expr(blocks), threads, **options)


def aligned(values, dtype=None):
    """A copy at a multiple of 256 bytes."""
    values = np.asarray(values, dtype)
    raw = np.empty(values.nbytes + 256, np.uint8)
    start = -raw.ctypes.data % 256
    copy = raw[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


def zeros(shape, dtype=np.float32):
    return aligned(np.zeros(shape, dtype))


def small_integers(shape, dtype, seed=0):
    return aligned(np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype))


def run(kernel, arrays=None, values=None, seed=None):
    memories = {
        buffer: array if isinstance(array, HostMemory) else HostMemory(array.reshape(-1).view(np.uint8), 0)
        for buffer, array in (arrays or {}).items()
    }
    return simulate(kernel, memories, values or {}, seed=seed)
