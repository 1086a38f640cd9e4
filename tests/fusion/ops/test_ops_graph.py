"""What ops put in the graph, and where they part from PyTorch."""

import threading

import ml_dtypes
import numpy as np
import pytest
from ops_harness import Trace, data, declare, record, replay, run

from tilefuse.fusion import ops
from tilefuse.fusion.dtypes import DataType
from tilefuse.fusion.index.sizes import Sizes
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.nodes import MmaOp, Pointwise, Reduction, View
from tilefuse.fusion.ir.operators import OPS
from tilefuse.fusion.ops.context import building, current_fusion


def test_every_public_op_is_recorded_under_its_name():
    assert all(OPS[name] is getattr(ops, name) for name in ops.__all__)


@pytest.mark.parametrize(
    ("a", "b", "axis"),
    [
        ((3, 4, 1), (1, 4, 5), 1),
        ((3, 1, 4), (1, 5, 4), 2),
        ((4, 3, 1), (4, 1, 5), 0),
        ((1, 4, 3), (5, 4, 1), 1),
    ],
)
def test_fused_multiply_sum_keeps_the_other_axes_in_order(a, b, axis):
    a, b = data(*a, dtype="float16"), data(*b, dtype="float16")
    (result,) = run(lambda o, a, b: o.fused_multiply_sum(a, b, [axis]), a, b)
    np.testing.assert_array_equal(result, (a.astype("float64") * b).sum(axis).astype("float32"), strict=True)


def test_broadcast_inserts_axes():
    (result,) = run(lambda o, x: o.broadcast(x, [True, False, True, False]), data(2, 3))
    np.testing.assert_array_equal(result, data(2, 3)[None, :, None], strict=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda o, x, w: o.linear(x.flatten(2), w.flatten(1)),
        lambda o, x, w: x.flatten(2) @ w.flatten(1).T,
        lambda o, x, w: o.einsum("btij,nij->btn", x, w),
    ],
)
def test_a_product_has_one_m_one_n_and_one_k(function):
    trace = Trace(function, [data(2, 3, 4, 5, dtype="bfloat16"), data(7, 4, 5, dtype="bfloat16")])
    (mma,) = trace.defined_by(MmaOp)
    assert [trace.sizes.hint(axis.extent) for axis in mma.logical] == [6, 7, 20]
    assert (mma.dtype, trace.fusion.outputs[0].dtype) == (DataType.Float, DataType.BFloat16)


def test_narrow_integer_products_are_int32_and_bool_products_are_bool():
    a = np.full((2, 300), 127, "int8")
    for result in run(lambda o, a: (a @ a.T, o.einsum("ik,jk->ij", a, a)), a):
        np.testing.assert_array_equal(result, np.full((2, 2), 127 * 127 * 300, "int32"), strict=True)
    mask = data(3, 2, dtype="bool")
    np.testing.assert_array_equal(run(lambda o, a: a @ a.T, mask)[0], mask @ mask.T, strict=True)


def test_values_are_rounded_only_at_casts_mma_operands_and_outputs():
    x, identity = np.full((2, 2), 256, "bfloat16"), np.eye(2, dtype="bfloat16")
    results = run(lambda o, x, i: (x + 1 - x, (x + 1).bfloat16() - x, (x + 1) @ i - x), x, identity)
    assert [float(result[0, 0]) for result in results] == [1, 0, 0]


def test_the_insides_of_a_composite_are_float32():
    trace = Trace(lambda o, x: o.layer_norm(o.softmax(x, 1), [4]), [data(3, 4, dtype="float16")])
    halves = [tv for tv in trace.defined_by(Pointwise | Reduction) if tv.dtype is not DataType.Float]
    assert [tv.definition.function for tv in halves] == ["convert", "convert"]


def test_casts_saturate():
    x = np.array([465, 1000, -1000, np.nan, 1e30], "float32")
    e4m3, i8, i64 = run(
        lambda o, x: [x.to(t) for t in (DataType.Float8_e4m3fn, DataType.Int8, DataType.Int)], x
    )
    assert e4m3.dtype == ml_dtypes.float8_e4m3fn
    np.testing.assert_array_equal(e4m3.astype("float32"), [448, 448, -448, np.nan, 448])
    assert i8.tolist() == [127, 127, -128, 0, 127] and i64.tolist() == [465, 1000, -1000, 0, 2**63 - 1]


def test_an_integer_divided_by_zero_is_zero():
    def function(o, a, b):
        return a // b, a % b, o.fmod(a, b), o.div(a, b, rounding_mode="trunc")

    results = run(function, np.array([1, -7, 5]), np.array([-2, 3, 0]))
    assert [result.tolist() for result in results] == [[-1, -3, 0], [-1, 2, 0], [1, -1, 0], [0, -2, 0]]


def test_reshape_maps_untouched_axes_to_themselves():
    trace = Trace(lambda o, x: x.reshape(x.shape[0], x.shape[1], 3, -1), [data(2, 5, 12)])
    index = trace.defined_by(View)[0].definition.index
    b, t, head, i = index.axes
    assert index.results == (b, t, head * i.limit + i)
    assert trace([data(7, 9, 24)]) is not None and trace([data(2, 5, 13)]) is None


def test_equal_products_of_different_sizes_meet_in_one_expression():
    trace = Trace(lambda o, a, b: a.flatten() + b.flatten(), [data(2, 6), data(3, 4)])
    a, b = data(5, 4), data(2, 10)
    np.testing.assert_allclose(trace([a, b])[0], a.ravel() + b.ravel())
    assert trace([a, data(2, 9)]) is None


def test_a_size_stays_symbolic_until_python_asks_for_its_value():
    symbolic = Trace(lambda o, x: x / x.shape[0], [data(4)])
    np.testing.assert_allclose(symbolic([data(8)])[0], data(8) / 8)
    assert Trace(lambda o, x: x / int(x.shape[0]), [data(4)])([data(8)]) is None
    branching = Trace(lambda o, x: x if x.shape[0] > 3 else -x, [data(4)])
    assert branching([data(8)]) is not None and branching([data(3)]) is None


def test_substitutions_are_resolved_and_derived_sizes_are_checked():
    sizes = Sizes()
    a, b, c = (sizes.symbol(name, 6) for name in "abc")
    shorter = sizes.extent(c - 2)
    assert sizes.unify(b, c) and sizes.unify(a, b) and not sizes.unify(a, 7)
    assert sizes.substitution == {b: a, c: a} and sizes.extent(a - 2) == shorter
    assert sizes.complete({a: 9, b: 9, c: 9})[shorter] == 7
    assert sizes.complete({a: 3, b: 3, c: 3}) is None and sizes.complete({a: 9, b: 9, c: 8}) is None


def test_a_recording_replays_for_sizes_of_one_and_zero():
    recording = record(lambda o, x, y: o.relu(x + y).sum(0) + x.shape[0], [data(3, 4), data(3, 4)])
    assert [call.name for call in recording.calls] == ["add", "relu", "sum", "size", "size", "add"]
    for x, y in ((data(1, 4), data(5, 1)), (data(0, 2), data(0, 2))):
        np.testing.assert_allclose(
            replay(recording, x, y)[0], np.maximum(x + y, 0).sum(0) + len(x), rtol=1e-6
        )


def test_an_op_with_nothing_to_do_is_not_confused_with_its_operand_in_a_replay():
    recording = record(lambda o, x: (x.squeeze(), x), [data(3, 4)])
    assert [result.shape for result in replay(recording, data(1, 4))] == [(4,), (1, 4)]


def test_replayed_tensors_keep_the_line_that_defined_them():
    recording = record(lambda o, x: o.silu(x), [data(3)])
    (result,) = recording.replay(declare(Fusion(), [data(3)]))
    assert result.location == recording.calls[0].location and result.location.file == __file__


def test_equality_is_identity_outside_a_definition():
    fusion = Trace(lambda o, x: -x, [data(3)]).fusion
    assert fusion.tensors.index(fusion.outputs[0]) == 2


def test_each_thread_builds_its_own_fusion():
    seen = []
    with building(Fusion()):
        thread = threading.Thread(target=lambda: seen.append(current_fusion()))
        thread.start()
        thread.join()
    assert seen == [None]


def test_a_long_chain_needs_no_recursion():
    def chain(o, x):
        for _ in range(1200):
            x = x + 1
        return x

    assert run(chain, np.zeros(2, "int32"))[0].tolist() == [1200, 1200]
