"""A jitted function inside `torch.compile` is part of one graph, forward and backward."""

import pytest
from gradient_harness import assert_close, placed, randn, torch

import tilefuse
from tilefuse import DataType, ops


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def counting(graphs):
    from torch._dynamo.backends.common import aot_autograd

    def compiler(graph, _):
        graphs.append(sum("tilefuse" in str(node.target) for node in graph.graph.nodes))
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    return aot_autograd(fw_compiler=compiler)


def scaled(o, x, parts, *, scale, dim):
    y = (x * parts["gain"] * scale).softmax(dim)
    return {"y": y[1:] if x.shape[0] < 8 else y, "rest": (x.sum(), x.argmax(dim))}


def agree(model, compiled, *inputs):
    ours, theirs = compiled(*inputs), model(*inputs)
    assert_close(ours, theirs)
    if theirs.requires_grad:
        for a, b in zip(*(torch.autograd.grad(y, inputs) for y in (ours, theirs)), strict=True):
            assert_close(a, b)


def model_of(function):
    def model(x, gain):
        results = function(x.cos(), {"gain": gain}, scale=0.5, dim=1)
        return results["y"].square().sum() + results["rest"][1].sum()

    return model


def test_dynamic_sizes_share_a_graph_until_the_function_tells_them_apart(device):
    jitted, graphs = tilefuse.jit(lambda *a, **k: scaled(ops, *a, **k), device=device), []
    compiled = torch.compile(model_of(jitted), backend=counting(graphs), fullgraph=True, dynamic=True)
    for rows, count in ((4, 2), (7, 2), (9, 4)):
        inputs = [placed(x, device).requires_grad_() for x in (randn(rows, 6), randn(6))]
        agree(model_of(lambda *a, **k: scaled(torch, *a, **k)), compiled, *inputs)
        assert graphs == [1] * count


@pytest.mark.parametrize("backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("trains", [False, True])
def test_backends(backend, trains):
    device = "cuda" if backend == "inductor" else "sim"
    jitted = tilefuse.jit(lambda x, dtype: ops.avg_pool2d(x.to(dtype), 2), device=device)
    compiled = torch.compile(
        lambda x: jitted(x * x, DataType.Double).sin().sum(), backend=backend, fullgraph=True
    )
    x = placed(randn(2, 3, 4, 4), device).to(memory_format=torch.channels_last).requires_grad_(trains)
    ours, theirs = compiled(x), torch.nn.functional.avg_pool2d((x * x).double(), 2).sin().sum()
    assert_close(ours, theirs, 1e-6)
    if trains:
        assert_close(*(torch.autograd.grad(y, x)[0] for y in (ours, theirs)))


def test_out_runs_between_two_graphs():
    jitted, out = tilefuse.jit(ops.sin, device="sim"), torch.zeros(4)
    torch.compile(lambda x: jitted(x + 1, out=out), backend="aot_eager")(randn(4))
    assert_close(out, (randn(4) + 1).sin())


def test_an_object_among_the_arguments_runs_between_two_graphs():
    class Settings:
        def __init__(self, key):
            self.key = key

    jitted = tilefuse.jit(lambda x, settings: {settings.key: x + 1}, device="sim")
    compiled = torch.compile(lambda x, settings: jitted(x * 2, settings), backend="eager")
    for key in "ab":
        assert_close(compiled(randn(4), Settings(key))[key], randn(4) * 2 + 1)
