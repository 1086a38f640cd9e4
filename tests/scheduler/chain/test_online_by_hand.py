"""Online reductions and the primitives of attention, in schedules by hand."""

import numpy as np
import pytest
from kernels import normal, wide

import tilefuse
from examples import tutorial_attention
from tilefuse import ScheduleError, ops
from tilefuse.runtime.on_simulator import observe
from tilefuse.schedule import ParallelType as P
from tilefuse.schedule import as_chain, make_online, pad_columns, skip_masked

STEP = 64


def one_pass(fusion, hoists_states=False):
    """A block for each row, which it reads once, a step at a time."""
    fusion = make_online(fusion, STEP)
    (x,), (out,) = fusion.inputs, fusion.outputs
    (row,) = out.loop
    out.parallelize({row: P.Block})
    reductions = [tv for tv in fusion.tensors if tv.reduction_axes]
    of_steps = [tv for tv in reductions if len(tv.logical) == 3]
    totals = [tv for tv in reductions if tv not in of_steps]
    first = next(tv for tv in totals if tv.reduction_axes[0].extent == x.extents[1])
    for tv in totals:
        tv.inline_at(out, row)
    step, thread = first.split(first.reduction_axes[0], STEP)
    first.parallelize({thread: P.Thread})
    for tv in (tv for tv in totals if tv is not first):
        tv.transform_like(first, {tv.reduction_axes[0]: step})
        tv.inline_at(first, step)
    for tv in of_steps:
        tv.inline_at(tv.consumers[0], step)
        tv.parallelize({tv.reduction_axes[0]: P.Thread})
    for tv in (tv for tv in fusion.tensors if tv.name.startswith(("old_", "new_"))):
        tv.inline_at(first, thread if hoists_states else step)
    x.cache_after().inline_at(first, step)
    return fusion


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (lambda x: ops.logsumexp(x, 1), lambda x: np.log(np.exp(x - 1000).sum(1)) + 1000),
        (lambda x: ops.var(x, 1), lambda x: x.var(1, ddof=1)),
    ],
    ids=["logsumexp", "variance"],
)
def test_an_online_reduction_reads_its_row_once(function, reference, device):
    x = normal((3, 500), np.float32, scale=4) + np.linspace(960, 1000, 500, dtype=np.float32)
    jitted = tilefuse.jit(function, device=device, schedule=one_pass)
    with observe() as reports:
        got = jitted(x)
    np.testing.assert_allclose(got, reference(wide(x)), rtol=2e-5)
    assert all(report.global_bytes_read["x"] == x.nbytes for report in reports)
    x[0, 100], x[1, 200], x[2, 300] = np.inf, -np.inf, np.nan
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(jitted(x), reference(wide(x)), rtol=2e-5)


def test_a_state_must_be_read_in_the_loop_over_its_steps():
    function = tilefuse.jit(lambda x: ops.logsumexp(x, 1), device="sim", schedule=lambda f: one_pass(f, True))
    with pytest.raises(ScheduleError, match="it is a state of pivot"):
        function(normal((3, 500), np.float32))


def with_values_in_flight(fusion):
    fusion = tutorial_attention.schedule(fusion)
    object.__setattr__(fusion.pipelines[2], "in_flight", 1)
    return fusion


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (lambda f: pad_columns(f, 128), "takes the result of as_chain"),
        (lambda f: make_online(f, 0), "an integer from 1"),
        (lambda f: skip_masked(f.mmas[1:], f.mmas[1].reduction_axes[0]), "the first is inlined"),
        (lambda f: f.mmas[1].defer(f.mmas[1].axes[0]), "takes a reduction loop of an MmaOp"),
        (with_values_in_flight, "a circular buffer of their own"),
    ],
)
def test_a_misused_primitive_says_what_it_takes(schedule, message):
    q = normal((2, 40, 64))
    with pytest.raises(ScheduleError, match=message):
        tutorial_attention.attention.compile(q, q, q, schedule=schedule, device="sim", arch="sm_90a")


def test_as_chain_refuses_a_fusion_that_is_not_one():
    with pytest.raises(ScheduleError, match="is not a result of one chain"):
        tilefuse.jit(lambda x: x @ x.T, device="sim", schedule=as_chain)(normal((40, 16)))
