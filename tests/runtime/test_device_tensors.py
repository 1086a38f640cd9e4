"""Tensors that live on a card: streams, graphs, threads, memory, CuPy and DLPack."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from kernels import Exporter

import tilefuse
from tilefuse import ops

pytestmark = pytest.mark.gpu

DELAY_CYCLES = 200_000_000  # a tenth of a second: a kernel on the wrong stream would finish first


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    module.manual_seed(0)
    return module


@tilefuse.jit
def layer(x, w, scale):
    return ops.relu(x @ w.T) * scale


@tilefuse.jit
def centered(x):
    """Two reductions across each other, so that it needs several kernels and a temporary."""
    return x - ops.sum(x, dim=0, keepdim=True) - ops.sum(x, dim=1, keepdim=True)


def integers(torch, *shape):
    return torch.randint(-2, 3, shape, device="cuda").half()


def expected_layer(x, w, scale):
    return ((x.double() @ w.double().T).relu() * scale).half()


def test_rotating_buffers(torch):
    sets = [(integers(torch, 200, 64), integers(torch, 136, 64), float(i)) for i in range(8)]
    results = [layer(*arguments) for arguments in 2 * sets]
    for result, arguments in zip(results, 2 * sets, strict=True):
        assert result.is_contiguous() and torch.equal(result, expected_layer(*arguments))


def test_the_gaps_of_an_out_view_are_untouched(torch):
    x, w = integers(torch, 32, 64), integers(torch, 470, 64)
    buffer = torch.full((32, 512), 7.0, device="cuda", dtype=torch.half)
    layer(x, w, 1.0, out=buffer[:, :470])
    assert torch.equal(buffer[:, :470], expected_layer(x, w, 1.0))
    assert (buffer[:, 470:] == 7).all()


def test_the_current_stream_is_read_at_each_call(torch):
    x, w = integers(torch, 128, 64), integers(torch, 128, 64)
    layer(x, w, 1.0)
    for side in (torch.cuda.Stream(), torch.cuda.Stream()):
        fresh = integers(torch, 128, 64)
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(DELAY_CYCLES)
            x.copy_(fresh)
            result = layer(x, w, 1.0)
        side.synchronize()
        assert torch.equal(result, expected_layer(fresh, w, 1.0))


@pytest.mark.parametrize("warm", [True, False])
def test_capture_change_an_input_and_replay(torch, warm):
    x, w = integers(torch, 128, 64), integers(torch, 128, 64)
    function = tilefuse.jit(lambda x, w: centered(ops.cast(x @ w.T, tilefuse.DataType.Float) + int(warm)))
    if warm:
        function(x, w)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(x, w)
    for _ in range(2):
        function(integers(torch, 128, 64), w)  # rewrites the argument block, of which the graph has a copy
        x.copy_(integers(torch, 128, 64))
        graph.replay()
        y = x.double() @ w.double().T + warm
        assert torch.equal(result.double(), y - y.sum(0, keepdim=True) - y.sum(1, keepdim=True))


def test_threads_whose_first_cuda_call_is_ours(torch):
    sets = [(integers(torch, 128, 64), integers(torch, 128, 64), float(i)) for i in range(8)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda arguments: [layer(*arguments) for _ in range(50)], sets))
    for repeats, arguments in zip(results, sets, strict=True):
        expected = expected_layer(*arguments)
        assert all(torch.equal(result, expected) for result in repeats)


def test_host_and_card_tensors_do_not_mix(torch):
    with pytest.raises(tilefuse.InputError, match="x is on cuda:0, but w is on the CPU"):
        layer(integers(torch, 8, 8), integers(torch, 8, 8).cpu(), 1.0)


def test_cupy_on_its_current_stream():
    cupy = pytest.importorskip("cupy")
    host = np.random.default_rng(0).integers(-2, 3, (128, 64)).astype(np.float16)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.asarray(host)
        result = layer(x[::-1], x, 2.0)
        assert isinstance(result, cupy.ndarray)
        np.testing.assert_array_equal(result.get(stream), 2 * np.maximum(host[::-1] @ host.T, 0))


def test_dlpack_in_and_out_waits_for_the_producer(torch):
    x, fresh, w = (integers(torch, 128, 64) for _ in range(3))
    layer(Exporter(x), Exporter(w), 1.0)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(DELAY_CYCLES)
        x.copy_(fresh)
        result = torch.from_dlpack(layer(Exporter(x), Exporter(w), 1.0))
        assert result.is_cuda and torch.equal(result, expected_layer(fresh, w, 1.0))


def test_memory_returns_after_10000_calls_of_varying_shapes(torch):
    x, w = integers(torch, 1024, 64), integers(torch, 128, 64)
    host = x.cpu().numpy()

    def calls(count):
        for i in range(count):
            rows = 1 + i * 37 % 1000
            if i % 10 == 0:
                centered(host[:rows])
            elif i % 2:
                layer(x[:rows], w, 1.0)
            else:
                centered(x[:rows])

    def level():
        gc.collect()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[0]

    calls(1000)  # loads the kernels, which stay
    allocated, free = level()
    calls(10_000)
    assert level()[0] == allocated
    # Free memory is the whole card's, so it is only ours to judge when no other worker is running tests.
    if "PYTEST_XDIST_WORKER" not in os.environ:
        assert level()[1] >= free
