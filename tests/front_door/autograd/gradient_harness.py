"""Compares the gradients of a function of `(ops, *tensors)` with PyTorch's, which are taken in float64."""

from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import numpy as np
import pytest

import tilefuse
from tilefuse import ops
from tilefuse.dispatch import Dispatcher

torch = pytest.importorskip("torch")

TOLERANCE = {torch.float64: 1e-9, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
TOLERANCE[torch.complex64] = TOLERANCE[torch.float32]


class Torch:
    """PyTorch's functions in one namespace, as ours are."""

    expand, size = staticmethod(torch.Tensor.expand), staticmethod(torch.Tensor.size)

    def __getattr__(self, name):
        return getattr(torch.nn.functional, name, None) or getattr(torch, name)


def randn(*shape, dtype=torch.float32, seed=0):
    if dtype.is_complex:
        return torch.complex(randn(*shape, seed=seed), randn(*shape, seed=seed + 100)).to(dtype)
    return torch.from_numpy(np.random.default_rng([seed, *shape]).standard_normal(shape)).to(dtype)


def integers(limit, *shape):
    return torch.from_numpy(np.random.default_rng([limit, *shape]).integers(0, limit, shape))


def _evaluate(dispatcher, args, kwargs, out):
    def tensor(array):
        if array.dtype.name.startswith(("bfloat", "float8")):
            return torch.from_numpy(array.astype("float32")).to(getattr(torch, array.dtype.name))
        return torch.from_numpy(np.array(array))

    return [tensor(array) for array in dispatcher.reference(args, kwargs)]


@contextmanager
def _by_reference():
    """Both passes are cut and traced as ever, but NumPy evaluates them. That is quick enough for every op."""
    from tilefuse.autograd.passes import Pass

    run = Dispatcher.run
    with mock.patch.object(
        Dispatcher,
        "run",
        lambda self, *call: (_evaluate if isinstance(self.source, Pass) else run)(self, *call),
    ):
        yield


def placed(value, device):
    return value.cuda() if device == "cuda" and isinstance(value, torch.Tensor) else value


def _is_float(value):
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def _widened(value):
    return value.cdouble() if value.is_complex() else value.double()


def _differentiated(function, values, wanted, types=None):
    values = [v.detach().requires_grad_(n in wanted) if _is_float(v) else v for n, v in enumerate(values)]
    results = function(*values)
    results = list(results) if isinstance(results, tuple | list) else [results]
    tracked = [n for n, y in enumerate(results) if y.requires_grad]
    seeds = [
        randn(*results[n].shape, dtype=(types or results)[n].dtype, seed=n + 7).to(results[n])
        for n in tracked
    ]
    inputs = [values[n] for n in wanted]
    found = (
        torch.autograd.grad([results[n] for n in tracked], inputs, seeds, allow_unused=True)
        if tracked
        else []
    )
    return results, tracked, found


def assert_close(ours, theirs, tolerance=None):
    """Relative to the largest value, since sums cancel."""
    ours, theirs, tolerance = (
        ours.detach().cpu(),
        _widened(theirs.detach().cpu()),
        tolerance or TOLERANCE[ours.dtype],
    )
    finite = theirs[theirs.isfinite()].abs()
    scale = finite.max().item() if finite.numel() else 0
    torch.testing.assert_close(_widened(ours), theirs, rtol=tolerance, atol=tolerance * scale, equal_nan=True)


def check(function, *values, device="reference", wanted=None, theirs=None, jitted=None, **options):
    wanted = [n for n, v in enumerate(values) if _is_float(v)] if wanted is None else wanted
    jitted = jitted or tilefuse.jit(
        partial(function, ops), device=device.replace("reference", "sim"), **options
    )
    with _by_reference() if device == "reference" else nullcontext():
        results, tracked, found = _differentiated(jitted, [placed(v, device) for v in values], wanted)
    exact = [_widened(v) if _is_float(v) else v for v in values]
    expected, differentiable, gradients = _differentiated(
        theirs or partial(function, Torch()), exact, wanted, results
    )
    assert tracked == differentiable
    tolerance = max(TOLERANCE[v.dtype] for v in (*values, *results) if _is_float(v))
    for n in tracked:
        assert_close(results[n], expected[n], tolerance)
    for n, ours, gradient in zip(wanted, found, gradients, strict=False):
        assert (ours is None) == (gradient is None)
        if ours is not None:
            assert ours.dtype == values[n].dtype
            assert_close(ours, gradient, tolerance)
    return jitted
