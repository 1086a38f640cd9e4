"""Compiles a few functions, and prints a digest of their results and how many graphs AOTAutograd traced."""

import hashlib

import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters

from tilefuse.backend import Report, compile_graph


def training(compiled):
    """With a changed input, random numbers, a second backward pass and an input that gets no gradient."""
    norm, weight = torch.nn.BatchNorm1d(4), torch.randn(4, requires_grad=True)
    scaled = weight.exp()
    y = compiled(lambda x, unused: F.dropout(norm(x) + unused.detach()))(torch.randn(3, 4), scaled)
    y.sum().backward(retain_graph=True)
    y.sum().backward()
    scaled.sum().backward()
    return y, norm.weight.grad, norm.running_mean, weight.grad


def views(compiled):
    def function(x):
        y = x * torch.tensor([-0.0, float("inf")])
        return x[1:].t(), y, y[0]

    x = torch.randn(3, 2)
    with torch.no_grad():
        of_input, y, row = compiled(function)(x)
    x += 1
    y += 1
    return of_input, row


def dynamic(compiled):
    """Tracing makes a constant of the float, and assumes that the slice is the whole or is not."""
    fast = compiled(lambda x, p: x[:6].cumsum(0).renorm(p, 0, 1.0), dynamic=True)
    results = []
    for rows in (4, 5, 9):
        x = torch.randn(rows, 2, requires_grad=True)
        results += [y := fast(x, 2.5), *torch.autograd.grad(y[:, 0].sum(), x)]
    return results


def run(cases=(training, views, dynamic)):
    torch.compiler.reset()
    torch.manual_seed(0)
    report, before = Report(), counters["aot_autograd"]["total"]
    options = {"device": "sim", "report": report}

    def compiled(function, **more):
        return torch.compile(function, backend=compile_graph, options=options, **more)

    results = [(x.shape, x.detach().numpy().tobytes()) for case in cases for x in case(compiled)]
    return hashlib.sha256(f"{results}{report}".encode()).hexdigest(), counters["aot_autograd"][
        "total"
    ] - before


if __name__ == "__main__":
    print(*run())
