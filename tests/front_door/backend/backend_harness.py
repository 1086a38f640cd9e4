"""Runs a model or a function both compiled and eagerly."""

import importlib
import os

import pytest


def require(name):
    if os.environ.get("TILEFUSE_REQUIRE_MODELS"):
        return importlib.import_module(name)
    return pytest.importorskip(name)


torch = require("torch")
backend = importlib.import_module("tilefuse.backend")


def place(device):
    return "cpu" if device == "sim" else device


def compiled(function, device, dynamic=None, **options):
    """The compiled function, and its report."""
    torch.compiler.reset()
    report = backend.Report()
    options |= {"device": device, "report": report}
    return torch.compile(function, backend="tilefuse", dynamic=dynamic, options=options), report


def left(report):
    return {name.removeprefix("aten."): why for graph in report.graphs for name, why in graph.left}


def kernels(report):
    return [kernel.name for graph in report.graphs for p in graph.programs for kernel in p.kernels]


def with_gradients(function, *inputs):
    """The results, and the gradients of a weighted sum of them."""
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    results = function(*leaves)
    results = list(results) if isinstance(results, tuple | list) else [results]
    weighted = [
        (y * torch.arange(y.numel(), device=y.device).view(y.shape).cos()).sum()
        for y in results
        if y.requires_grad
    ]
    sum(weighted).backward()
    return results + [x.grad for x in leaves if x.grad is not None]
