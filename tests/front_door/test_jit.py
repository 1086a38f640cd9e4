"""Arguments, results and options of jitted functions, and the programs that they compile to."""

import collections
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from kernels import Exporter
from numpy.testing import assert_array_equal

import tilefuse
from tilefuse import DataType, DefinitionError, InputError, TensorSpec, ops, trace_cache
from tilefuse.runtime import dlpack, nvrtc, on_simulator

X = np.arange(24, dtype=np.float32).reshape(4, 6)


def counted(function, **options):
    """The jitted function, and a list that grows with each trace."""
    traces = []

    def traced(*args, **kwargs):
        traces.append(args)
        return function(*args, **kwargs)

    return tilefuse.jit(traced, **{"device": "sim"} | options), traces


def test_positional_keyword_and_variadic_arguments(device):
    @tilefuse.jit(device=device)
    def total(first, *rest, scale=1.0, negate=False):
        result = sum(rest, first) * scale
        return -result if negate else result

    assert_array_equal(total(X), X)
    assert_array_equal(total(X, X, X, scale=0.5), 1.5 * X)
    assert_array_equal(total(negate=True, scale=2.0, first=X), -2 * X)
    assert total.__name__ == "total"


def test_sizes_and_floats_are_run_time_inputs(device):
    jitted, traces = counted(lambda x, s: x * s / x.shape[-1], device=device)
    for columns, scale in ((2, 0.5), (4, -3.0), (8, np.float32(2))):
        x = np.ones((3, columns), np.float32)
        assert_array_equal(jitted(x, scale), x * scale / columns)
    assert len(traces) == 1


def test_other_values_specialize_with_their_type():
    jitted, traces = counted(lambda x, c: x * c[0])
    x = np.arange(1, 7, dtype=np.int32)
    assert [jitted(x, (c,)).dtype for c in (1, 1.0, 1)] == [np.int32, np.float32, np.int32]
    assert [np.signbit(jitted(x, (c,))[0]) for c in (0.0, -0.0)] == [False, True]
    assert len(traces) == 4


def test_a_size_that_python_decides_on_is_guarded():
    jitted, traces = counted(lambda x: x + 1 if x.shape[0] > 4 else x - 1)
    assert [jitted(np.zeros(n, np.float32))[0] for n in (3, 8, 4, 9)] == [-1, 1, -1, 1]
    assert len(traces) == 2


def test_containers_in_and_out():
    pair = collections.namedtuple("pair", "total rest")
    jitted = tilefuse.jit(lambda xs, named: pair(xs[0] + xs[1], [named["y"], None]), device="sim")
    result = jitted([X, 2 * X], {"y": -X})
    assert_array_equal(result.total, 3 * X)
    assert_array_equal(result.rest[0], -X)
    assert result.rest[1] is None


def test_a_jitted_function_inlines_into_another_and_serves_as_a_method():
    double = tilefuse.jit(lambda x: 2 * x)

    @dataclasses.dataclass(frozen=True)
    class Shifted:
        shift: int

        @tilefuse.jit(device="sim")
        def apply(self, x):
            return double(x) + self.shift

    assert_array_equal(Shifted(3).apply(X), 2 * X + 3)
    assert_array_equal(Shifted(4).apply(X), 2 * X + 4)


def test_a_module_is_traced_for_each_mode():
    class Module:
        training = True

        @tilefuse.jit(device="sim")
        def forward(self, x):
            return x * (2 if self.training else 3)

    module = Module()
    for module.training in (True, False, True):
        assert_array_equal(module.forward(X), X * (2 if module.training else 3))


@pytest.mark.parametrize("name", ["float", "größe", "a*/b", "<lambda>", "1st"])
def test_names_stay_inside_identifiers(device, name):
    def function(**named):
        return named[name] + 1

    function.__name__ = name
    program = tilefuse.jit(function, device=device).compile(**{name: X})
    assert program.kernels[0].cubin.startswith(b"\x7fELF")
    assert_array_equal(program(**{name: X}), X + 1)


def test_a_program_shows_each_stage_and_runs_other_sizes(device):
    program = tilefuse.jit(ops.relu).compile(TensorSpec([4, 6], DataType.Float), device=device)
    (kernel,) = program.kernels
    assert kernel.name in kernel.cuda_code and kernel.name in kernel.ptx and kernel.name in kernel.kernel_ir
    assert "out" in kernel.scheduled_ir and kernel.params is None
    assert kernel.name in program.explain()
    for x in (X - 5, X.T - 5, np.arange(-50, 51, dtype=np.float32)):
        assert_array_equal(program(x), np.maximum(x, 0))
        assert_array_equal(program.reference(x), np.maximum(x, 0))


def test_the_simulator_compiles_nothing_and_reports(monkeypatch):
    monkeypatch.setattr(nvrtc, "version", lambda: pytest.fail("NVRTC was used"))
    with on_simulator.observe(seed=1) as reports:
        assert_array_equal(tilefuse.jit(lambda x: x + 17, device="sim")(X), X + 17)
    assert len(reports) == 1


def test_an_unwritten_output_is_an_error(monkeypatch):
    monkeypatch.setattr(on_simulator, "simulate", lambda *args, **kwargs: None)
    with pytest.raises(tilefuse.SimulationError, match=r"No kernel wrote 24 of the 24 .* at \[0, 0\]"):
        tilefuse.jit(ops.relu, device="sim")(X)


def test_prepared_calls_are_bounded(monkeypatch):
    monkeypatch.setattr(trace_cache, "MAX_PREPARED_CALLS", 3)
    program = tilefuse.jit(lambda x: x + 1, device="sim").compile(X[0])
    for size in (2, 3, 4, 5, 6, 2):
        assert_array_equal(program(X[0, :size]), X[0, :size] + 1)
    assert len(program._dispatcher._prepared.table) == 3


def test_threads_share_one_trace(device):
    jitted, traces = counted(lambda x, s: x * s, device=device)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: jitted(X, float(i)), range(12)))
    assert_array_equal(results, [X * i for i in range(12)])
    assert len(traces) == 1


def test_cpu_torch_tensors_come_back_as_such(device):
    torch = pytest.importorskip("torch")
    x = torch.arange(24, dtype=torch.bfloat16).reshape(4, 6).T
    program = tilefuse.jit(lambda x: x + 1, device=device).compile(x)
    assert torch.equal(program(x), x + 1)
    assert program.reference(x).dtype == ml_dtypes.bfloat16
    for wrong in (x.to_sparse(), x.to("meta"), x.to(torch.uint16), x.cfloat().conj().imag):
        with pytest.raises(InputError, match=r"^x "):
            program(wrong)


def test_other_dlpack_inputs_give_an_array_that_exports_dlpack(device):
    jitted = tilefuse.jit(lambda x: x + 1, device=device)
    result = jitted(Exporter(X[:, ::2]))
    assert isinstance(result, dlpack.Array)
    assert_array_equal(np.from_dlpack(jitted(result)), X[:, ::2] + 2)
    with pytest.raises(InputError, match="out is read-only"):
        jitted(X, out=Exporter(np.broadcast_to(X + 1, X.shape)))


def test_dlpack_carries_bfloat16():
    torch = pytest.importorskip("torch")
    x = torch.arange(12, dtype=torch.bfloat16)
    assert torch.equal(torch.from_dlpack(tilefuse.jit(lambda x: -x, device="sim")(Exporter(x))), -x)


@pytest.mark.parametrize(
    "y, message",
    [
        (X.astype(np.uint32), "y has dtype uint32"),
        (X.astype(">f4"), "y has dtype >f4"),
        (np.ma.masked_less(X, 3), "y is a masked array"),
        ({1, 2}, "y is not a tensor or a float.*hashable"),
        (TensorSpec([4, 6], DataType.Float), "y is a TensorSpec"),
        (X[:, :5], r"x is f32\[4, 6\], y is f32\[4, 5\]"),
    ],
)
def test_a_wrong_input_is_named(y, message):
    program = tilefuse.jit(lambda x, y: x + y, device="sim").compile(X, X)
    with pytest.raises(InputError, match=message):
        program(X, y)


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda x: x + X, "Pass it in"),
        (lambda x: X, "Pass it in"),
        (lambda x: None, "returns no tensor"),
        (lambda x: (x, 3), r"the result\[1\] is a int"),
    ],
)
def test_a_wrong_function_is_explained(function, message):
    with pytest.raises(DefinitionError, match=message):
        tilefuse.jit(function, device="sim")(X)


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"device": "cpu"}, tilefuse.DeviceError, "Use 'cuda', 'cuda:N' or 'sim'"),
        ({"device": "sim", "arch": "sm_1"}, tilefuse.ScheduleError, "Choose one of sm_80"),
        ({"params": {"stages": 3}}, tilefuse.ScheduleError, "must be a tilefuse.MatmulParams"),
        ({"schedule": "pingpong"}, tilefuse.ScheduleError, "must be a function"),
        ({"fuse": "yes"}, tilefuse.ScheduleError, "'auto', 'always' or 'never'"),
        ({"stages": 3}, TypeError, "'stages' is not an option"),
    ],
)
def test_a_wrong_option_is_explained(options, error, message):
    with pytest.raises(error, match=message):
        tilefuse.jit(ops.relu, **options)(X)


@pytest.mark.parametrize(
    "arguments",
    [([-1, 4], DataType.Half), ([4], "float16"), ([4, 4], DataType.Half, [1]), (4, DataType.Half)],
)
def test_a_wrong_tensor_spec(arguments):
    with pytest.raises(InputError, match="TensorSpec"):
        TensorSpec(*arguments)
