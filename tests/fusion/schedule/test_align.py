"""`align` walks rows of any length in whole vectors, and changes no result."""

import numpy as np
import pytest
from kernels import assert_exact, integers

import tilefuse
from tilefuse import ScheduleError, ops

X = integers((5, 19), np.float32, limit=9)


def compiled(function, steps, device="sim"):
    def schedule(fusion):
        (total,) = (tv for tv in fusion.tensors if tv.reduction_axes)
        steps(total, fusion.outputs[0])

    return tilefuse.jit(function, schedule=schedule, device=device).compile(X)


def inline(total, out):
    total.inline_at(out, out.loop[0])


def align(total, out, width=4):
    total.split(total.align(total.loop[-1], total.loop[0], width), 4)


@pytest.mark.parametrize(("first", "second"), [(inline, align), (align, inline)])
def test_a_reduction_is_aligned_before_or_after_it_is_inlined(device, first, second):
    program = compiled(lambda x: x.sum(-1), lambda *tvs: (first(*tvs), second(*tvs)), device)
    assert_exact(program(X), X.sum(-1))


@pytest.mark.parametrize(
    ("function", "steps", "message"),
    [
        (lambda x: ops.cumsum(x, -1), align, "scans and sorts start at a row's first element"),
        (lambda x: x @ x.T, align, "products, scans and sorts"),
        (lambda x: x.sum(-1), lambda *tvs: align(*tvs, width=0), "to 0: the width must be"),
        (lambda x: x.sum(), align, r"Pass one of the loops \[\]"),
        (lambda x: x.sum(-1), lambda tv, out: (align(tv, out), tv.rfactor(tv.loop[-1:])), "before align"),
    ],
)
def test_what_cannot_be_aligned(function, steps, message):
    with pytest.raises(ScheduleError, match=message):
        compiled(function, steps)
