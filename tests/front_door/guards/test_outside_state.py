"""A jitted function gives what the plain function would give now."""

import argparse
import collections
import concurrent.futures
import contextvars
import copy
import dataclasses
import functools
import gc
import io
import itertools
import operator
import os
import pickle
import random
import sys
import threading
import time
import types
import warnings
import weakref

import numpy as np
import pytest

import tilefuse
from tilefuse import ops, trace_cache

jit = functools.partial(tilefuse.jit, device="sim")
ONE = np.ones(2, np.float32)
SCALE = 2
TABLE = {"scale": 2, "step": 0}
THIS = sys.modules[__name__]


def value(function, *args):
    return function(ONE, *args)[0].item()


def helper(x):
    return x * SCALE


def test_a_global_and_the_helper_that_reads_it(monkeypatch):
    direct, indirect = jit(lambda x: x * SCALE), jit(lambda x: helper(x))
    assert (value(direct), value(indirect)) == (2, 2)
    monkeypatch.setattr(THIS, "SCALE", 3)
    assert (value(direct), value(indirect)) == (3, 3)
    monkeypatch.setattr(THIS, "helper", lambda x: x + 10)
    assert value(indirect) == 11


class Slotted:
    __slots__ = ("scale",)

    def __init__(self):
        self.scale = 2


class Computed:
    base = 1

    def __init__(self):
        self._half = 1

    @property
    def scale(self):
        return 2 * self._half * self.base

    def __call__(self, x):
        return x * self.scale


class Child(Computed):
    def __call__(self, x):
        return super().__call__(x)


class Dotted(dict):
    def __getattr__(self, name):
        return self[name]


@dataclasses.dataclass
class Settings:
    scale: float = 2
    step: int = 0


def set_scale(owner):
    owner.scale = 4


def set_entry(key):
    return lambda owner: owner.__setitem__(key, 4)


def scale_of(*, scale, step):
    return scale


# How to make the state, how the function reads it, and what makes it 4 in place of 2.
STATES = {
    "namespace": (lambda: types.SimpleNamespace(scale=2), lambda s: s.scale, set_scale),
    "argparse": (lambda: argparse.Namespace(scale=2), lambda s: getattr(s, "scale", 1), set_scale),
    "absent": (argparse.Namespace, lambda s: getattr(s, "scale", 2), set_scale),
    "computed name": (Settings, lambda s: getattr(s, "".join(["sc", "ale"])), set_scale),
    "slots": (Slotted, lambda s: s.scale, set_scale),
    "asdict": (Settings, lambda s: scale_of(**dataclasses.asdict(s)), set_scale),
    "vars": (Settings, lambda s: scale_of(**vars(s)), set_scale),
    "property": (Computed, lambda s: s.scale, lambda s: setattr(s, "_half", 2)),
    "class attribute": (
        lambda: type("Own", (Computed,), {})(),
        lambda s: s.scale,
        lambda s: setattr(type(s), "base", 2),
    ),
    "call": (Child, lambda s: s(1), lambda s: setattr(s, "_half", 2)),
    "__getattr__": (lambda: Dotted(scale=2), lambda s: s.scale, set_entry("scale")),
    "dict": (lambda: {"scale": 2}, lambda s: s["scale"], set_entry("scale")),
    "get": (dict, lambda s: s.get("scale", 2), set_entry("scale")),
    "list": (lambda: [1, 1], sum, lambda s: s.append(2)),
    "set": (set, lambda s: 4 if "big" in s else 2, lambda s: s.add("big")),
    "nested": (
        lambda: [{"a": Settings()}],
        lambda s: [c.scale for d in s for c in d.values()][-1],
        lambda s: set_scale(s[0]["a"]),
    ),
    "array": (lambda: np.array([2.0]), lambda s: float(s[0]), set_entry(0)),
    "shape": (lambda: [np.zeros(2)], lambda s: s[0].shape[0], lambda s: s.__setitem__(0, np.zeros(4))),
    "partial": (
        lambda: functools.partial(scale_of, scale=2, step=0),
        lambda s: s(),
        lambda s: s.keywords.update(scale=4),
    ),
    "event": (threading.Event, lambda s: 4 if s.is_set() else 2, lambda s: s.set()),
    "user dict": (lambda: collections.UserDict(scale=2), lambda s: s["scale"], set_entry("scale")),
    "bytes": (lambda: bytearray([2]), lambda s: s[0], set_entry(0)),
    "attrgetter": (Settings, lambda s: operator.attrgetter("scale")(s), set_scale),
    "attrgetter of each": (
        lambda: [Settings()],
        lambda s: sum(map(operator.attrgetter("scale"), s)),
        lambda s: set_scale(s[0]),
    ),
    # A first copy leaves a cache in the class, which would make for one more trace.
    "copy": (lambda: copy.copy(Settings()), lambda s: copy.copy(s).scale, set_scale),
    "copy of slots": (lambda: copy.copy(Slotted()), lambda s: copy.copy(s).scale, set_scale),
    "deepcopy": (
        lambda: copy.copy(Settings([[2]])),
        lambda s: copy.deepcopy(s).scale[0][0],
        lambda s: s.scale[0].insert(0, 4),
    ),
    "equality": (
        lambda: types.SimpleNamespace(scale=2),
        lambda s: 2 if s == types.SimpleNamespace(scale=2) else 4,
        set_scale,
    ),
    "either": (Settings, lambda s: (None or s).scale, set_scale),
    "weak": (lambda: (s := Settings(), weakref.ref(s)), lambda s: s[1]().scale, lambda s: set_scale(s[0])),
    "cached": (
        lambda: (get := functools.cache(lambda: Settings()), get()),
        lambda s: s[0]().scale,
        lambda s: set_scale(s[1]),
    ),
    "context variable": (lambda: contextvars.ContextVar("scale"), lambda s: s.get(2), lambda s: s.set(4)),
}


@pytest.mark.parametrize("make, read, change", STATES.values(), ids=STATES)
def test_state_that_a_closure_holds(make, read, change):
    state, traces = make(), []

    @jit
    def scaled(x):
        traces.append(None)
        return x * read(state)

    assert (value(scaled), value(scaled), len(traces)) == (2, 2, 1)
    change(state)
    assert (value(scaled), value(scaled), len(traces)) == (4, 4, 2)


def test_the_environment_and_a_module_imported_inside(monkeypatch):
    settings = types.ModuleType("users_settings")
    settings.offset = 0
    monkeypatch.setitem(sys.modules, "users_settings", settings)

    @jit
    def scaled(x):
        from users_settings import offset

        return x * int(os.getenv("SCALE_OF_A_TEST", "2")) + offset

    assert value(scaled) == 2
    monkeypatch.setenv("SCALE_OF_A_TEST", "3")
    assert value(scaled) == 3
    settings.offset = 10
    assert value(scaled) == 13


def test_state_that_is_not_read_may_change_and_earlier_states_are_kept(monkeypatch):
    settings, traces = Settings(), 0

    @jit
    def scaled(x):
        nonlocal traces
        traces += 1
        return x * TABLE["scale"] * settings.scale

    for step in range(6):
        monkeypatch.setitem(TABLE, "step", step)
        settings.step, settings.scale = step, step % 2
        assert value(scaled) == 2 * (step % 2)
    assert traces == 2


def test_equal_numbers_of_other_types_are_other_states(monkeypatch):
    scaled, x = jit(lambda x: x * SCALE), np.array([100], np.int8)
    assert scaled(x).tolist() == [-56]
    monkeypatch.setattr(THIS, "SCALE", 2.0)
    assert scaled(x).tolist() == [200.0]


@dataclasses.dataclass(frozen=True)
class Frozen:
    scale: object


@pytest.mark.parametrize(
    "wrap, read",
    [
        (Frozen, lambda c: c.scale),
        (lambda n: Frozen(Frozen((n,))), lambda c: c.scale.scale[0]),
        (lambda n: frozenset([n]), min),
        (lambda n: {n: None}, min),
    ],
)
def test_equal_numbers_of_other_types_are_other_arguments(wrap, read):
    traces, x = [], np.array([100], np.int8)
    scaled = jit(lambda x, c: traces.append(None) or x * read(c))
    assert [scaled(x, wrap(n)).item() for n in (2, 2.0, 2, 2.0)] == [-56, 200.0, -56, 200.0]
    assert len(traces) == 2


def test_state_that_changes_by_being_read():
    counter, generator, twin = itertools.count(1), random.Random(0), random.Random(0)
    counted, drawn = jit(lambda x: x * next(counter)), jit(lambda x: x * generator.randrange(1000))
    assert [value(counted) for _ in range(3)] == [1, 2, 3]
    assert [value(drawn) for _ in range(3)] == [twin.randrange(1000) for _ in range(3)]


@pytest.mark.parametrize("read", [lambda s: sum(vars(s).values()), lambda s: scale_of(**vars(s))])
def test_a_counter_that_is_read_with_its_neighbours(read):
    by_attribute, by_entry = Settings(scale=0), Settings(scale=0)
    entries = vars(by_entry)

    def attribute(x):
        by_attribute.scale += 1
        return x * read(by_attribute)

    def entry(x):
        entries["scale"] += 1
        return x * read(by_entry)

    for counting in map(jit, (attribute, entry)):
        assert [value(counting) for _ in range(3)] == [1, 2, 3]


def test_state_that_another_thread_reads():
    settings = Settings()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        scaled = jit(lambda x: x * pool.submit(lambda: settings.scale).result())
        assert [value(scaled) for settings.scale in (2, 2, 3)] == [2, 2, 3]


def test_state_that_the_function_changes_may_come_back():
    settings = Settings(scale=0)

    @jit
    def toggling(x):
        settings.scale = 1 - settings.scale
        return x * settings.scale

    assert [value(toggling) for _ in range(5)] == [1, 0, 1, 0, 1]


def test_what_only_an_untaken_branch_reads_may_change():
    settings, traces = Settings(), []
    scaled = jit(lambda x: traces.append(None) or (x * 2 if settings.scale else x * settings.step))
    for settings.step in range(3):
        assert value(scaled) == 2
    assert len(traces) == 1


def test_a_callback_of_the_collector_is_not_the_functions():
    traces, clock = [], lambda phase, info: time.perf_counter()
    scaled = jit(lambda x: traces.append([[] for _ in range(2000)]) or x * 2)
    gc.callbacks.append(clock)
    try:
        assert [value(scaled), value(scaled), len(traces)] == [2, 2, 1]
    finally:
        gc.callbacks.remove(clock)


def test_a_debugger_still_sees_the_function():
    lines, before = [], sys.gettrace()

    def debugger(frame, event, arg):
        if frame.f_code is helper.__code__:
            lines.append(event)
            return debugger

    sys.settrace(debugger)
    try:
        assert value(jit(helper)) == 2 and sys.gettrace() is debugger
    finally:
        sys.settrace(before)
    assert lines == ["call", "line", "return"]


class Layer:
    def __init__(self, temperature=2):
        self.temperature, self.weights, self.calls = temperature, np.ones(1000), 0
        self.fast = jit(self.body)

    def body(self, x):
        return x * self.temperature * (self.weights.shape[0] // 1000)

    @jit
    def method(self, x):
        return self.body(x)

    @jit
    def counting(self, x):
        self.calls += 1
        return x * self.calls


def test_attributes_of_self():
    layer = Layer()
    program = layer.method.compile(ONE)
    assert (value(layer.method), value(layer.fast), value(program)) == (2, 2, 2)
    layer.temperature = 3
    assert (value(layer.method), value(layer.fast), value(program), value(Layer(5).method)) == (3, 3, 3, 5)
    assert [value(layer.counting) for _ in range(3)] == [1, 2, 3]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_are_their_own(duplicate):
    layer = Layer()
    assert value(layer.fast) == 2
    twin, fast, method = duplicate(layer), duplicate(layer.fast), duplicate(layer.method)
    twin.temperature, layer.temperature = 3, 4
    assert [value(f) for f in (twin.fast, twin.method, layer.fast, fast, method)] == [3, 3, 4, 2, 2]
    assert value(duplicate(jit(helper))) == 2
    assert duplicate(Layer.method) is Layer.method


def test_objects_are_freed():
    layers = [Layer() for _ in range(3)]
    assert all(value(layer.method) + value(layer.fast) == 4 for layer in layers)
    references = [weakref.ref(held) for layer in layers for held in (layer, layer.weights)]
    del layers
    gc.collect()
    assert not any(reference() is not None for reference in references)


def test_an_argument_that_keeps_changing(monkeypatch):
    monkeypatch.setattr(trace_cache, "MAX_TRACES", 4)
    fusions = []
    shifted = jit(lambda x, step: fusions.append(weakref.ref(x.fusion)) or x + step)
    with pytest.warns(UserWarning, match="the argument `step` changes.*a float or a 0-d tensor") as caught:
        assert [value(shifted, step) for step in range(12)] == list(range(1, 13))
    gc.collect()
    assert len(caught) == 1 and caught[0].filename == __file__
    assert sum(fusion() is not None for fusion in fusions) == 4


def test_state_that_keeps_changing_is_named():
    settings = Settings()
    scaled = jit(lambda x: x * settings.scale)
    with pytest.warns(UserWarning, match="`settings.scale` changes"):
        for settings.scale in range(10):
            assert value(scaled) == settings.scale


def test_layers_of_one_class_cause_no_warning():
    layers = [Layer(n) for n in range(10)]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert [value(layer.method) for layer in layers] == list(range(10))


def test_a_nested_jitted_function(monkeypatch):
    inner = jit(helper)
    outer = jit(lambda x: ops.neg(inner(x)))
    assert value(outer) == -2
    monkeypatch.setattr(THIS, "SCALE", 3)
    assert value(outer) == -3


torch = pytest.importorskip("torch")


class Halving(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(1.0))
        self.steps, self.fast = 0, jit(self.forward)

    def forward(self, x):
        return (x / 2 if self.training else x) * self.gain.item()


def test_a_module_as_it_is_now():
    model = torch.nn.Sequential(Halving(), torch.nn.Identity())
    whole, x = jit(model), torch.ones(2)
    assert (whole(x)[0], model[0].fast(x)[0]) == (0.5, 0.5)
    file = io.BytesIO()
    torch.save(model, file)
    twins = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    model.eval()
    assert [f(x)[0] for f in (whole, model[0].fast, *(twin[0].fast for twin in twins))] == [1, 1, 0.5, 0.5]
    model[0].gain.data.fill_(3)
    assert whole(x)[0] == 3
    model[1].register_forward_hook(lambda module, inputs, y: -y)
    assert whole(x)[0] == -3
    model.append(Halving())
    assert whole(x)[0] == -1.5


def test_gradients_follow_the_state_and_free_the_object():
    layer = Layer()
    for layer.temperature in (2, 3):
        x = torch.ones(2, requires_grad=True)
        layer.method(x).sum().backward()
        assert x.grad[0] == layer.temperature
    reference = weakref.ref(layer)
    del layer
    gc.collect()
    assert reference() is None


def test_attributes_of_a_parameter():
    p = torch.nn.Parameter(torch.ones(2))
    scaled = jit(lambda x: x * getattr(p, "scale", 1) * (1 if p.grad is None else 10))
    assert value(scaled) == 1
    assert [value(scaled) for p.scale in (2, 3)] == [2, 3]
    p.grad = torch.ones(2)
    assert value(scaled) == 30


def test_the_modes_of_pytorch():
    traces = []

    @jit
    def scaled(x):
        traces.append(None)
        is_half = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.float16
        with torch.autocast("cpu", enabled=False):
            return x * (1 + is_half + 10 * torch.are_deterministic_algorithms_enabled())

    assert (value(scaled), value(scaled), len(traces)) == (1, 1, 1)
    for dtype, wanted in ((torch.bfloat16, 1), (torch.float16, 2)):
        with torch.autocast("cpu", dtype):
            assert value(scaled) == wanted
    torch.use_deterministic_algorithms(True)
    try:
        assert value(scaled) == 11
    finally:
        torch.use_deterministic_algorithms(False)


def test_state_inside_torch_compile(monkeypatch):
    scaled, counter = jit(helper), itertools.count(1)
    model = torch.compile(lambda x: scaled(x) + 1, backend="aot_eager", fullgraph=True)
    assert model(torch.ones(2))[0] == 3
    monkeypatch.setattr(THIS, "SCALE", 3)
    assert model(torch.ones(2))[0] == 4
    counted = jit(lambda x: x * next(counter))
    model = torch.compile(lambda x: counted(x) + 1, backend="aot_eager")
    first = model(torch.ones(2))[0]
    assert model(torch.ones(2))[0] == first + 1


def test_a_scheduler_and_an_optimizer_beside_the_function():
    model, traces = Halving(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=8)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    scaled = jit(lambda x: traces.append(None) or x * scheduler.get_last_lr()[0])
    seen = []
    for _ in range(4):
        x = torch.ones(2, requires_grad=True)
        scaled(x).sum().backward()
        seen.append(x.grad[0].item())
        optimizer.step()
        scheduler.step()
    assert seen == [8, 8, 4, 4] and len(traces) == 2


def test_outside_state_is_guarded_in_a_closure_that_the_trace_makes():
    def adding(values, counter):
        return lambda x: x + values[0] + (next(counter) if values[1] else 0)

    values, counter, x = [1.0, False], itertools.count(), np.zeros(4, np.float32)
    function = jit(lambda x: adding(values, counter)(x))
    results = [function(x)[0]]
    values[0] = 2.0
    results.append(function(x)[0])
    values[1] = True
    assert [*results, function(x)[0], function(x)[0]] == [1, 2, 2, 3]


def test_an_attribute_that_a_method_reads_in_a_lambda_is_guarded():
    class Model:
        def forward(self, x):
            def scaled(y):
                return y * self.scale

            return scaled(x)

    model, results = Model(), []
    function = jit(lambda x: model.forward(x))
    for model.scale in (1.0, 2.0, 3.0):
        results.append(function(np.ones(4, np.float32))[0])
    assert results == [1, 2, 3]


def test_a_list_is_guarded_in_the_packed_arguments_of_a_closure():
    def adding(*arguments):
        return lambda x: x + arguments[1](arguments[0])

    values, results = [], []
    function = jit(lambda x: adding(values, sum)(x))
    for _ in range(3):
        values.append(1.0)
        results.append(function(np.zeros(4, np.float32))[0])
    assert results == [1, 2, 3]
