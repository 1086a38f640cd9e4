"""Kernels that share tiles keep their scratch apart, and wait for nobody."""

import pytest

import tilefuse
from tilefuse import MatmulParams

torch = pytest.importorskip("torch")

SPLITS = [{"split_k": 5}, {"split_k": 5, "split_k_mode": "parallel"}, {"split_k_mode": "stream"}]
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.parametrize("split", SPLITS, ids=["serial", "parallel", "stream"]),
    pytest.mark.parametrize("arch", ["sm_90a", "sm_80"]),
]


def problems(arch, split):
    """A function, and two sets of (a, b, the exact product)."""
    function = tilefuse.jit(
        lambda a, b: a @ b.T, arch=arch, params=MatmulParams(cta_tile=(64, 64, 64), **split)
    )
    generator = torch.Generator("cuda").manual_seed(0)
    pairs = [
        torch.randint(-1, 2, (2, 192, 8192), device="cuda", generator=generator).half() for _ in range(2)
    ]
    return function, [(a, b, (a.double() @ b.double().T).half()) for a, b in pairs]


def test_two_streams_beside_a_kernel_that_fills_the_card(arch, split):
    function, sets = problems(arch, split)
    large = torch.ones(8192, 8192, device="cuda", dtype=torch.float16)
    function(*sets[0][:2])
    streams, results = [torch.cuda.Stream() for _ in sets], []
    torch.cuda.synchronize()
    for _ in range(20):
        large @ large
        for stream, (a, b, expected) in zip(streams, sets, strict=True):
            with torch.cuda.stream(stream):
                results.append((function(a, b), expected))
    torch.cuda.synchronize()
    assert all(torch.equal(got, expected) for got, expected in results)


def test_two_graphs_replayed_at_once(arch, split):
    function, sets = problems(arch, split)
    function(*sets[0][:2])
    graphs, results = [torch.cuda.CUDAGraph() for _ in sets], []
    for graph, (a, b, expected) in zip(graphs, sets, strict=True):
        with torch.cuda.graph(graph):
            results += [(function(a, b), expected) for _ in range(10)]
    streams = [torch.cuda.Stream() for _ in graphs]
    for _ in range(20):
        for stream, graph in zip(streams, graphs, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    assert all(torch.equal(got, expected) for got, expected in results)
