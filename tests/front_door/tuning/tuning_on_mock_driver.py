"""Benchmark runs whose times the test sets. test_benchmark_runs.py runs these in a process of their own."""

import csv
import gc
import io
import json

import numpy as np
import pytest

import tilefuse
from tilefuse import DataType, TensorSpec, cli
from tilefuse.runtime import timing
from tilefuse.tuning import benchmark

SPECS = [TensorSpec((64, 64), DataType.Half)] * 2


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEFUSE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(benchmark, "MAX_CANDIDATES", 3)
    monkeypatch.setattr(benchmark, "COMPILE_DEADLINE_SECONDS", 600)
    monkeypatch.setattr(benchmark, "CHECK_DEADLINE_SECONDS", 600)
    monkeypatch.setattr(timing, "MAX_GRAPH_CALLS", 4)
    return tmp_path / "tuning"


def product(a, b):
    return a @ b.T


def names():
    return list(tilefuse.jit(product).compile(*SPECS)._dispatcher.matmuls(SPECS)[0].candidates)


def tuned():
    return tilefuse.jit(product).compile(*SPECS, tune=True).kernels[0].name


@pytest.mark.parametrize("milliseconds, place", [(0.9, 2), (0.999, 0)])
def test_a_measurably_faster_kernel_wins_and_is_stored(mock, folder, milliseconds, place):
    gc.collect()
    listed, memory = names(), set(mock.memory)
    mock.milliseconds = lambda name: milliseconds if name == listed[2] else 1.0
    assert tuned() == listed[place]
    assert set(mock.memory) == memory and not mock.graphs
    (winner,) = json.loads(next(folder.glob("*/mock-card-4sm.json")).read_text())["winners"]
    assert (winner["kernel"], winner["model_microseconds"], winner["candidates"]) == (listed[place], 1000, 3)
    mock.launches.clear()
    assert tuned() == listed[place] and not mock.launches


def test_a_fast_kernel_that_is_wrong_is_left_out(mock, capsys, monkeypatch):
    listed, results = names(), timing.Operands.results

    def only_once(self, runner):
        found = results(self, runner)
        mock.simulates = False  # so the other kernels write nothing
        return found

    monkeypatch.setattr(timing.Operands, "results", only_once)
    mock.milliseconds = lambda name: 1.0 if name == listed[0] else 0.5
    assert tuned() == listed[0]
    assert f"left out {listed[1]}: its result differs" in capsys.readouterr().err


def test_calls_rotate_over_copies(mock):
    mock.simulates = False
    tuned()
    assert len({launch.arguments[0]["address"] for launch in mock.launches}) == timing.MAX_GRAPH_CALLS


def test_each_matmul_is_tuned_on_scratch_and_the_output_is_updated_once(mock, folder, capsys):
    a, b, d, c = (
        np.random.default_rng(n).integers(-1, 2, shape).astype(np.float16)
        for n, shape in enumerate([(32, 256), (256, 64), (64, 16), (32, 16)])
    )
    expected = c + 2 * (a @ b @ d)
    params = tilefuse.MatmulParams(split_k=2)
    tilefuse.jit(lambda a, b, d, c, s: c + s * (a @ b @ d), tune=True, params=params)(a, b, d, c, 2.0, out=c)
    np.testing.assert_array_equal(c, expected)
    assert len(list(folder.glob("*/*.json"))) == 2 and "left out" not in capsys.readouterr().err


def test_a_capture_puts_tuning_off_until_the_next_call(mock, folder, capsys):
    x, function = np.ones((64, 64), np.float16), tilefuse.jit(product, tune=True)
    mock.capturing.add(0)
    function(x, x)
    assert len(mock.launches) == 1 and "being captured" in capsys.readouterr().err
    mock.capturing.clear()
    assert (function(x, x) == 64).all() and folder.exists()


def test_a_full_card_gets_the_models_choice(mock, folder, capsys):
    mock.free_bytes = 0
    assert tuned() == names()[0]
    assert "no room" in capsys.readouterr().err and not folder.exists()


def test_the_profiler_reports_in_cutlass_units(mock, capsys):
    mock.milliseconds = lambda name: 0.5
    assert cli.main(["profile", "--m=64", "--n=64", "--k=64", "--device=0"]) == 0
    (row,) = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert (row["Disposition"], row["Runtime"]) == ("passed", "0.5")
    assert float(row["GB/s"]) == pytest.approx(3 * 64 * 64 * 2 / 2**30 / 5e-4)
    assert float(row["GFLOPs"]) == pytest.approx(2 * 64 * 64 * 65 / 1e9 / 5e-4)
