"""A fingerprint covers every field of every node, and no name."""

import dataclasses

import pytest

import tilefuse
from tilefuse import DataType, TensorSpec, ops
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import Var
from tilefuse.fusion.ir.fingerprint import fingerprint
from tilefuse.fusion.ir.rewrite import copy_fusion

SQUARE = TensorSpec((16, 16), DataType.Half)


def traced(function, *specs):
    jitted = tilefuse.jit(function, device="sim")
    return jitted._dispatchers[jitted._options]._bind(specs or [SQUARE], {}, None).trace.variant().fusion


def test_names_and_the_traced_sizes_do_not_count():
    first = fingerprint(traced(lambda x: ops.relu(x @ x.T)))
    second = fingerprint(traced(lambda y: ops.relu(y @ y.T), TensorSpec((24, 32), DataType.Half)))
    assert first.digest == second.digest and first.names != second.names


def test_any_difference_counts():
    functions = [
        *(lambda x, n=n: x * n for n in (0.0, -0.0, 2, 3)),
        *(lambda x, d=d: x.sum(d) for d in (0, 1)),
        *(lambda x, n=n: ops.pad(x, (1, 0), value=n) for n in (0, 1)),
        lambda x: ops.pad(x, (0, 1)),
        lambda x: x.T,
        lambda x: x.float(),
        lambda x: (x, x),
    ]
    fusions = [*map(traced, functions), traced(functions[0], TensorSpec((16, 16), DataType.Half, (1, 16)))]
    assert len({fingerprint(fusion).digest for fusion in fusions}) == len(fusions)


@pytest.mark.parametrize("flag", ["is_dequantized", "is_packed", "fast_accumulate"])
def test_each_field_of_a_product_counts(flag):
    fusion = traced(lambda x: x @ x)
    other = copy_fusion(fusion)
    other.mmas[0].definition = dataclasses.replace(other.mmas[0].definition, **{flag: True})
    assert fingerprint(other).digest != fingerprint(fusion).digest


def test_a_refined_size_is_another_expression_with_the_same_value():
    size = Var("size", lo=2)
    aligned = size.refined(divisor=8)
    assert aligned != size and aligned % 8 == 0 and size % 8 != 0
    assert algebra.evaluate(aligned // 8, {size: 24}) == 3
