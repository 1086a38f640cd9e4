"""Traces a function of `(ops, *tensors)` and evaluates it with the reference."""

import numpy as np

from tilefuse.fusion import ops, reference
from tilefuse.fusion.dtypes import DataType
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.sizes import is_product
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import Gather, MmaOp, Pointwise, Reduction, View, is_assertion
from tilefuse.fusion.ir.rewrite import Rewriter
from tilefuse.fusion.ir.scalars import COMPARISONS, CONVERSIONS, FUNCTIONS
from tilefuse.fusion.ir.tensor import Strided
from tilefuse.fusion.ops.context import building
from tilefuse.fusion.ops.recording import Recording

DTYPES = {dtype.numpy: dtype for dtype in DataType}


def declare(fusion, values, hinted=True):
    """An input for each array or Python number. Sizes 0 and 1 are constants, and the others symbols."""
    for i, value in enumerate(values):
        shape = tuple(
            algebra.expr(n) if n < 2 else fusion.sizes.symbol(f"n{i}{d}", n if hinted else None)
            for d, n in enumerate(np.shape(value))
        )
        memory = Strided.dense(shape) if isinstance(value, np.ndarray) else None
        fusion.add_input(f"x{i}", shape, DTYPES[np.asarray(value).dtype], memory)
    return fusion.inputs


def as_list(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def record(function, values):
    fusion, recording = Fusion(), Recording()
    with building(fusion, recording):
        for tv in declare(fusion, values, hinted=False):
            recording.add_input(tv)
        for tv in as_list(function(ops, *fusion.inputs)):
            recording.add_output(tv)
    return recording


class Trace:
    """A function traced for `values`, and copied with its equal sizes made one."""

    def __init__(self, function, values):
        self.traced = Fusion()
        self.sizes = self.traced.sizes
        with building(self.traced):
            results = as_list(function(ops, *declare(self.traced, values)))
        new = Rewriter(self.traced, self.sizes.substitution)
        self.fusion = new.fusion
        for tv in self.traced.inputs:
            new.add_input(tv)
        for tv in [new[result] for result in results]:
            self.fusion.add_output(tv, Strided.dense(tv.extents))
        for tv in self.fusion.tensors:
            check_contract(tv)

    def __call__(self, values):
        """The outputs, or None if the trace does not serve these inputs."""
        symbols = {}
        for tv, value in zip(self.traced.inputs, values, strict=True):
            for extent, n in zip(tv.extents, np.shape(value), strict=True):
                if algebra.constant(extent) is None:
                    symbols[extent] = n
                elif extent != n:
                    return None
        sizes = self.sizes.complete(symbols)
        return None if sizes is None else reference.evaluate(self.fusion, values, sizes)

    def defined_by(self, primitive):
        return [tv for tv in self.fusion.tensors if isinstance(tv.definition, primitive)]


def run(function, *values):
    return Trace(function, values)(values)


def replay(recording, *values):
    return run(lambda _, *inputs: recording.replay(inputs), *values)


def check_contract(tv):
    """What lowering relies on."""
    definition, shape = tv.definition, [axis.extent for axis in tv.logical]
    assert all(extent == 0 or is_product(extent) for extent in shape), tv
    if isinstance(definition, View | Gather | Pointwise | Reduction | MmaOp):
        assert not any(extent == 0 for operand in tv.operands for extent in operand.extents), tv
    if isinstance(definition, Gather | Pointwise | Reduction | MmaOp):
        for slot, operand in enumerate(tv.operands):
            free = definition.dim if isinstance(definition, Gather) and slot == 0 else None
            assert operand.ndim in (0, len(shape)), tv
            assert all(d == free or n == 1 or n == shape[d] for d, n in enumerate(operand.extents)), tv
    if isinstance(definition, Pointwise) and definition.function not in CONVERSIONS and not is_assertion(tv):
        assert definition.function in FUNCTIONS
        types = {operand.dtype.compute for operand in tv.operands[definition.function == "where" :]}
        assert len(types if definition.function in COMPARISONS else types | {tv.dtype.compute}) == 1, tv
    if isinstance(definition, Reduction):
        assert tv.dtype is tv.operands[0].dtype.compute and any(a.extent != 1 for a in tv.reduction_axes)
    if isinstance(definition, MmaOp):
        a, b = tv.operands
        assert a.dtype is b.dtype and isinstance(a.definition, View) and isinstance(b.definition, View)


def data(*shape, dtype="float32", seed=0):
    """Seeded values of both signs. They are small and whole for an integer type."""
    rng = np.random.default_rng([seed, *shape])
    values = rng.standard_normal(shape) * 2
    if dtype == "bool":
        return np.asarray(values > 0)
    if "int" in dtype:
        return np.asarray(np.round(values * 2).astype(np.int64).astype(dtype))
    return np.asarray(values).astype(dtype)
