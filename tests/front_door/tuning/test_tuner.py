import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import tilefuse
from tilefuse import DataType, MatmulParams, TensorSpec, ops
from tilefuse.runtime import cache
from tilefuse.tuning import benchmark, store
from tilefuse.tuning.checking import agree

CARD = SimpleNamespace(name="Some card", gpu=SimpleNamespace(sm_count=132))
SPECS = [TensorSpec((128, 64), DataType.Half)] * 2
WINNER = {"cta_tile": [64, 64, 64], "stages": 3}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEFUSE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def product(a, b):
    return a @ b.T


def record(function=product, specs=SPECS, fixed=None):
    program = tilefuse.jit(function).compile(*specs, device="sim", params=fixed)
    (segment,) = program._dispatcher.matmuls(specs)
    return store.Record(store.describe(segment, fixed))


def winners(known):
    return [params for params, _ in known.winners(CARD)]


def tuned():
    return tilefuse.jit(product).compile(*SPECS, device="sim", tune=True).kernels[0].params


def integers(*shape, seed=0):
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(np.float16)


def test_a_tuned_call_updates_in_place_once(device, capsys):
    a, b, c = integers(128, 128), integers(128, 128, seed=1), integers(128, 128, seed=2)
    expected = c + a @ b
    tilefuse.jit(lambda a, b, c: c + a @ b, tune=True, device=device)(a, b, c, out=c)
    np.testing.assert_array_equal(c, expected)
    said = capsys.readouterr().err
    assert ("nothing was timed" in said) == (device == "sim") and "left out" not in said


def test_the_simulator_takes_the_models_choice_and_stores_nothing(folder, capsys):
    assert tuned() == tilefuse.jit(product).compile(*SPECS, device="sim").kernels[0].params
    assert "nothing was timed" in capsys.readouterr().err and not (folder / "tuning").exists()


def test_the_simulator_takes_a_stored_winner(capsys):
    assert record().add(CARD, {"params": WINNER}) is None
    assert (tuned().cta_tile, tuned().stages) == ((64, 64, 64), 3)
    assert "a stored winner" in capsys.readouterr().err


def test_a_problem_is_its_structure_layouts_sizes_and_fixed_parameters_but_not_its_names():
    assert record(lambda x, weight: x @ weight.T).folder == record().folder
    others = [
        record(),
        record(lambda a, b: ops.relu(a @ b.T)),
        record(lambda a, b: a @ b.T * 2),
        record(lambda a, b: a @ b.T * 3),
        record(specs=[TensorSpec((256, 64), DataType.Half)] * 2),
        record(specs=[TensorSpec((128, 64), DataType.BFloat16)] * 2),
        record(specs=[TensorSpec((128, 64), DataType.Half, (1, 128))] * 2),
        record(specs=[TensorSpec((128, 64), DataType.Half, (72, 1))] * 2),
        record(fixed=MatmulParams(stages=3)),
    ]
    assert len({other.folder for other in others}) == len(others)


FP8 = [*[TensorSpec((128, 128), DataType.Float8_e4m3fn)] * 2, TensorSpec((), DataType.Float)]
IMAGE = TensorSpec((2, 16, 8, 8), DataType.Half, (1024, 1, 128, 16))
FILTERS = TensorSpec((16, 16, 3, 3), DataType.Half, (144, 1, 48, 16))


@pytest.mark.parametrize(
    "name, function, specs",
    [
        ("f7fdac31", product, SPECS),
        ("f7566b37", lambda a, b: ops.gelu(ops.linear(a, b, b[:, 0])), SPECS),
        ("15fcb6aa", lambda a, b: ops.cross_entropy(a @ b.T, b[:, 0].long()), SPECS),
        ("66716e5e", lambda x, w: ops.conv2d(x, w, padding=1), [IMAGE, FILTERS]),
        ("bfb70f52", lambda a, b, scale: ops.scaled_mm(a, b.T, scale, scale), FP8),
    ],
)
def test_winners_of_the_first_release_are_used(folder, name, function, specs):
    shutil.copytree(Path(__file__).parent / "version_1", folder / "tuning")
    (path,) = (folder / "tuning").glob(f"{name}*/*.json")
    program = tilefuse.jit(function).compile(*specs, device="sim", tune=True)
    stored = MatmulParams(**json.loads(path.read_text())["winners"][0]["params"])
    assert stored in [kernel.params for kernel in program.kernels]
    assert stored not in [
        kernel.params for kernel in tilefuse.jit(function).compile(*specs, device="sim").kernels
    ]


def test_fast_accumulation_is_a_problem_of_its_own():
    exact, fast = (
        record(lambda a, b, s, fast=fast: ops.scaled_mm(a, b.T, s, s, use_fast_accum=fast), FP8)
        for fast in (False, True)
    )
    assert fast.add(CARD, {"params": WINNER}) is None
    assert winners(fast) and not winners(exact)


@pytest.mark.parametrize("stale", [{"cta_tile": [512, 512, 64]}, {"unheard_of": 1}, {"stages": "x"}, None])
def test_a_winner_that_is_not_legal_is_passed_over_and_kept(stale):
    known = record()
    known.add(CARD, {"params": WINNER})
    known.add(CARD, {"params": stale})
    assert tuned().stages == 3
    assert [w["params"] for w in json.loads(known.path(CARD).read_text())["winners"]] == [stale, WINNER]


@pytest.mark.parametrize("damage", [b"", b'{"version": 1, "winn', b"[]", b"\xff\xfe\0", b'{"winners": 3}'])
def test_a_damaged_file_is_replaced(damage):
    known = record()
    known.folder.mkdir(parents=True)
    known.path(CARD).write_bytes(damage)
    assert not winners(known)
    known.add(CARD, {"params": WINNER})
    assert winners(known) == [MatmulParams(**WINNER)]


def test_a_newer_format_is_neither_read_nor_overwritten():
    known, newer = record(), json.dumps({"version": 2, "winners": [{"params": {"stages": 2}}]})
    known.folder.mkdir(parents=True)
    known.path(CARD).write_text(newer)
    assert "newer format 2" in known.add(CARD, {"params": WINNER})
    assert known.path(CARD).read_text() == newer
    assert winners(known) == [MatmulParams(**WINNER)]


def test_a_link_is_not_replaced(tmp_path):
    known = record()
    known.folder.mkdir(parents=True)
    known.path(CARD).symlink_to(tmp_path / "shared.json")
    assert "is a link" in known.add(CARD, {"params": WINNER}) and known.path(CARD).is_symlink()
    assert winners(known) == [MatmulParams(**WINNER)]


def test_a_folder_that_cannot_be_written_keeps_the_winner_in_memory(folder):
    folder.write_text("a file is in the way")
    assert "cannot be written" in record().add(CARD, {"params": WINNER})
    assert winners(record()) == [MatmulParams(**WINNER)]


def test_concurrent_writers_leave_one_whole_file():
    known = record()
    with ThreadPoolExecutor(8) as pool:
        assert not any(pool.map(lambda _: known.add(CARD, {"params": WINNER}), range(32)))
    assert list(known.folder.iterdir()) == [known.path(CARD)]
    assert winners(known)[0] == MatmulParams(**WINNER)


def test_the_caches_size_bound_spares_winners(monkeypatch):
    record().add(CARD, {"params": WINNER})
    monkeypatch.setattr("tilefuse.runtime.store.MAX_BYTES", 0)
    cache.load_or_compile('extern "C" __global__ void nothing() {}', "sm_90a")
    assert tuned().stages == 3


@pytest.mark.parametrize(
    "rival, wins",
    [([0.9] * 4, True), ([0.999] * 4, False), ([0.5, 0.5, 1.1, 1.1], False), ([0.9, 0.9, 0.9, 5], True)],
)
def test_only_a_clear_and_steady_gain_beats_the_model(rival, wins):
    assert benchmark.pick([[1.0] * 4, rival]) == wins


def test_results_agree_up_to_rounding():
    expected = np.random.default_rng(0).standard_normal(1 << 16).astype(ml_dtypes.bfloat16)
    expected[:2] = np.nan, np.inf
    rounded, wrong, unwritten = expected.copy(), expected.copy(), expected.copy()
    rounded.view(np.uint16)[2::3] += 1
    wrong[64:128] = 0
    unwritten.view(np.uint16)[77] = 0xFFFF
    assert [agree(x, expected) for x in (expected, rounded, wrong, unwritten)] == [True, True, False, False]


def test_options_that_cannot_be_tuned_are_refused():
    with pytest.raises(tilefuse.ScheduleError, match="nothing to choose"):
        tilefuse.jit(product, tune=True, schedule=print)
    with pytest.raises(tilefuse.ScheduleError, match="True or False"):
        tilefuse.jit(product, tune="no")


@pytest.mark.gpu
@pytest.mark.parametrize("m, n, k", [(16, 1024, 2048), (4096, 4096, 4096)])
def test_a_card_tunes_without_data_and_only_once(m, n, k, folder, capsys):
    specs = TensorSpec((m, k), DataType.BFloat16), TensorSpec((n, k), DataType.BFloat16)
    first = tilefuse.jit(product).compile(*specs, tune=True).kernels[0]
    assert "left out" not in capsys.readouterr().err
    (path,) = folder.glob("tuning/*/*.json")
    (winner,) = json.loads(path.read_text())["winners"]
    assert winner["kernel"] == first.name and winner["candidates"] > 1
    assert tilefuse.jit(product).compile(*specs, tune=True).kernels[0].name == first.name
    assert not capsys.readouterr().err


@pytest.mark.gpu
def test_tuning_waits_for_the_end_of_a_capture(folder):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch for CUDA")
    a = torch.from_numpy(integers(256, 256)).cuda()
    function, graph = tilefuse.jit(product, tune=True), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = function(a, a)
    graph.replay()
    assert not (folder / "tuning").exists()
    assert torch.equal(captured, a @ a.T) and torch.equal(function(a, a), captured)
    assert (folder / "tuning").exists()
