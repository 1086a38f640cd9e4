"""Memory on a card lives as long as the kernels and graphs that use it, and no longer."""

import gc
import os
import threading
import time
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from kernels import Exporter

import tilefuse
from tilefuse import DataType, MatmulParams, ops, trace_cache
from tilefuse.runtime import launch, scratch

pytestmark = pytest.mark.gpu

DELAY_CYCLES = 600_000_000  # a third of a second, in which the host does all that could go wrong
SPIN = 'extern "C" __global__ void spin(long long n) { for (auto t = clock64(); clock64() - t < n;) {} }'
HOST = np.random.default_rng(0).integers(-1, 2, (128, 128)).astype(np.float16)
CUBE, PRODUCT = HOST @ HOST @ HOST, 16 * (HOST @ HOST.T).astype(np.float32)


@tilefuse.jit
def double(x):
    return x * 2


@tilefuse.jit
def twice(x, w):
    return (x @ w) @ w


@pytest.fixture
def split(counters):
    """A matmul with counters."""
    params = MatmulParams(split_k=4, split_k_mode="serial")
    return tilefuse.jit(lambda x, w: ops.matmul(x, w, out_dtype=DataType.Float), params=params)


@pytest.fixture
def cupy():
    module = pytest.importorskip("cupy")
    gc.collect()
    with module.cuda.using_allocator(module.cuda.MemoryPool().malloc):  # so that it reuses what a test frees
        yield module


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    return module


@pytest.fixture
def delay(cupy):
    """Keeps CuPy's current stream busy."""
    kernel = cupy.RawKernel(SPIN, "spin")
    kernel((1,), (1,), (np.int64(0),))
    return lambda: kernel((1,), (1,), (np.int64(DELAY_CYCLES),))


def eventually(condition):
    deadline = time.monotonic() + 5
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def test_a_jax_input_outlives_its_queued_kernel(cupy, delay):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX with CUDA")
    base = jax.numpy.zeros(1 << 20)
    np.asarray(double(base + 1.0))
    delay()
    result = double(base + 1.0)
    jax.block_until_ready([base + 7.0 for _ in range(8)])
    assert (np.asarray(result) == 2).all()


def test_dlpack_arrays_are_held_without_a_wait_and_then_let_go(cupy, delay):
    pool = cupy.cuda.get_allocator().__self__
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, out = cupy.ones(4096, np.float32), cupy.full(4096, 7, np.float32)
        double(Exporter(x), out=Exporter(out))  # loading a kernel may wait for the card, so load all now
        warm = double(Exporter(x))
        with cupy.cuda.Stream.null:
            delay()
        result = double(Exporter(x))
        double(Exporter(x), out=Exporter(out))
        del x, out
        others = [cupy.full(4096, 7, np.float32) for _ in range(2)]
        stream.synchronize()
        assert not cupy.cuda.Stream.null.done
        assert (np.asarray(result) == 2).all() and all((other.get() == 7).all() for other in others)
    del others, warm
    assert eventually(lambda: pool.used_bytes() == 0)


@pytest.mark.parametrize("function", [twice, lambda x, w: twice(double(x), w)], ids=["one call", "two calls"])
def test_a_cupy_graph_owns_its_memory_until_it_is_destroyed(cupy, function):
    pool = cupy.cuda.get_allocator().__self__
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.asarray(HOST)
        expected, used = function(x, x).get(), pool.used_bytes()
        stream.begin_capture()
        result = function(x, x)
        graph = stream.end_capture()
        time.sleep(0.25)  # the graph itself may be gone by now, and its executable must be enough
        others = [cupy.full_like(x, 7) for _ in range(8)]
        for _ in range(2):
            graph.launch()
        np.testing.assert_array_equal(result.get(), expected)
        assert all((other.get() == 7).all() for other in others)
    del graph, result, others
    assert eventually(lambda: pool.used_bytes() == used)


def test_a_graph_on_cupys_asynchronous_allocator_replays(cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream, cupy.cuda.using_allocator(cupy.cuda.malloc_async):
        x, out = cupy.asarray(HOST), cupy.zeros(HOST.shape, HOST.dtype)
        twice(x, x, out=cupy.empty_like(out))
        stream.begin_capture()
        twice(x, x, out=out)
        graph = stream.end_capture()
        for _ in range(2):
            graph.launch()
        np.testing.assert_array_equal(out.get(), CUBE)
        del x, out, graph


def test_another_librarys_graph_owns_a_pytorch_workspace(cupy, torch):
    if not hasattr(torch.cuda.CUDAGraph, "get_currently_capturing_graph"):
        pytest.skip("this PyTorch cannot say whose capture it is")
    stream = cupy.cuda.Stream(non_blocking=True)
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        x = torch.from_numpy(HOST).cuda()
        out = twice(x, x).zero_()
        stream.begin_capture()
        twice(x, x, out=out)
        graph = stream.end_capture()
        others = [torch.full_like(x, 7) for _ in range(8)]
        graph.launch(stream)
        np.testing.assert_array_equal(out.cpu(), CUBE)
        assert all((other.cpu() == 7).all() for other in others)


def test_pytorch_graphs_keep_their_counters_while_they_live(torch, split, counters):
    x, graphs = torch.from_numpy(np.tile(HOST, 16)).cuda(), []
    split(x, x.T)
    for _ in range(4):
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1]):  # it destroys the graph, and keeps only the executable
            result = split(x, x.T)
        graphs[-1].replay()
        np.testing.assert_array_equal(result.cpu(), PRODUCT)
    assert len(set(counters)) == 5


def test_a_pytorch_graph_reuses_workspace_and_takes_other_libraries(cupy, torch):
    x, w = torch.from_numpy(HOST).cuda(), cupy.asarray(HOST)
    out, graph = twice(x, w).zero_(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        allocated = torch.cuda.memory_allocated()
        twice(x, w, out=out)
        assert torch.cuda.memory_allocated() == allocated
    graph.replay()
    np.testing.assert_array_equal(out.cpu(), CUBE)


@pytest.mark.parametrize("is_exported", [True, False])
@pytest.mark.parametrize("non_blocking", [True, False])
def test_a_result_is_freed_during_a_capture(cupy, delay, is_exported, non_blocking):
    x = cupy.ones(1 << 20, np.float32)
    result, copy, doubled = double(Exporter(x)), cupy.zeros_like(x), cupy.zeros_like(x)
    double(x, out=cupy.empty_like(x))
    cupy.copyto(copy, doubled)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as consumer:
        if is_exported:
            shared = cupy.from_dlpack(result)
            delay()
            cupy.copyto(copy, shared)
            del shared
    alive = weakref.ref(result)
    with cupy.cuda.Stream(non_blocking=non_blocking) as stream:
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        double(x, out=doubled)
        del result
        graph = stream.end_capture()
        assert alive() is None and consumer.done
        graph.launch()
        assert (doubled.get() == 2).all() and (copy.get() == 2 * is_exported).all()


@pytest.fixture
def counters(monkeypatch):
    """The address of the counters of each call, from an arena that starts empty."""
    arena, addresses = scratch.ZeroedArena(), []

    def get(*args):
        addresses.append(arena.get(*args))
        return addresses[-1]

    monkeypatch.setattr(scratch, "arena", lambda card: SimpleNamespace(get=get))
    return addresses


@pytest.fixture
def product(cupy, split, counters):
    """Runs a matmul with counters on the current stream."""
    x = cupy.asarray(np.tile(HOST, 16))
    split(x, x.T).get()
    counters.clear()
    return lambda: split(x, x.T)


def is_right(product):
    return np.array_equal(product.get(), PRODUCT)


def test_each_threads_stream_has_its_own_counters(cupy, product, counters):
    checks = []

    def work():
        with cupy.cuda.Stream.ptds:
            checks.append(is_right(product()))

    for _ in range(4):  # a thread that has ended leaves its id to the next
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    assert checks == [True] * 4 and len(set(counters)) == 4


def test_streams_without_end_share_no_counters_and_take_bounded_memory(cupy, product, counters):
    for _ in range(300):  # each is destroyed before the next, which may get its handle
        with cupy.cuda.Stream(non_blocking=True):
            assert is_right(product())
    kept = [address for address in counters if address is not None]
    assert len(set(kept)) == len(kept) < 300


def test_the_counters_of_destroyed_graphs_are_used_again(cupy, product, counters):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        for _ in range(50):
            stream.begin_capture()
            result = product()
            graph = stream.end_capture()
            graph.launch()
            assert is_right(result)
            time.sleep(0.01)  # the driver reports a destroyed graph later, from a thread of its own
    assert len(set(counters)) < 25


@pytest.mark.filterwarnings("ignore:.*compiled again and again")
def test_kernels_of_dropped_traces_are_unloaded_unless_a_graph_holds_them(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(trace_cache, "MAX_TRACES", 2)
    unloaded, unload = [], launch.cu.cuModuleUnload
    monkeypatch.setattr(launch.cu, "cuModuleUnload", lambda module: unloaded.append(module) or unload(module))
    shifted, x, graph = (
        tilefuse.jit(lambda x, n: x + n),
        torch.zeros(8, device="cuda"),
        torch.cuda.CUDAGraph(),
    )
    for n in range(12):
        assert shifted(x, n)[0] == n
        if n == 5:
            with torch.cuda.graph(graph):
                captured = shifted(x, n)
        gc.collect()
    graph.replay()
    assert captured[0] == 5 and 3 <= len(unloaded) <= 7
