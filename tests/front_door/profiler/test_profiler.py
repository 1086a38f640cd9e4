import csv
import io
import sys

import numpy as np
import pytest

from tilefuse import cli
from tilefuse.profiler import flags, gemm, measuring, report
from tilefuse.profiler.providers import Vendor

SMALL = ("--m=64", "--n=64", "--k=64")
UNVERIFIED = (*SMALL, "--verification-enabled=false")


@pytest.fixture
def profile(capsys):
    def run(*words, device="sim", status=0):
        assert cli.main(["profile", f"--device={device}", *map(str, words)]) == status
        return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))

    return run


def pick(rows, *names):
    return [tuple(row[name] for name in names) for row in rows]


def test_by_default_one_kernel_is_verified(profile, device):
    (row,) = profile("--operation=Gemm", "--m=64", "--n=32", "--k=128", device=device)
    assert pick([row], "Provider", "Disposition", "A", "B") == [
        ("tilefuse", "passed", "f16:row", "f16:column")
    ]
    assert (int(row["Bytes"]), int(row["Flops"])) == (2 * (64 * 128 + 128 * 32 + 64 * 32), 2 * 64 * 32 * 129)
    assert {bool(row[name]) for name in ("Runtime", "GB/s", "GFLOPs")} == {device == "cuda"}


@pytest.mark.parametrize(
    "words",
    [
        "--m=40 --n=24 --k=72 --A=bf16:n --B=bf16:row --C=f32:column --alpha=-2 --beta=0.5 --batch_count=2",
        "--m=64 --n=64 --k=256 --split_k_mode=serial --split_k_slices=2",
        "--m=64 --n=64 --k=256 --split_k_mode=parallel --split_k_slices=3",
        "--m=1 --n=17 --k=33",
        "--m=9 --n=17 --k=33 --A=f32",
        "--m=64 --n=64 --k=63 --arch=sm_80",
    ],
)
def test_problems_pass(profile, device, words):
    assert pick(profile(*words.split(), device=device), "Disposition") == [("passed",)]


def test_a_wrong_result_fails(profile, monkeypatch):
    monkeypatch.setattr(gemm.Gemm, "reference", lambda self, a, b: a[:, 1:] @ b[1:])
    assert pick(profile(*SMALL, status=1), "Disposition") == [("failed",)]


def test_lists_and_inclusive_ranges_are_swept(profile):
    rows = profile("--m=64:192:64", "--n=64,128", "--k=64", "--verification-enabled=false")
    assert pick(rows, "m", "n") == [(m, n) for m in ("64", "128", "192") for n in ("64", "128")]
    assert pick(rows, "Problem", "Disposition") == [(str(n), "not_verified") for n in range(1, 7)]


def test_kernel_flags_choose_the_kernel(profile):
    rows = profile(*UNVERIFIED, "--cta_m=128", "--cta_n=96", "--stages=3,4", "--cluster_m=2")
    assert pick(rows, "cta_m", "cta_n", "stages", "cluster_m") == [("128", "96", s, "2") for s in "34"]


def test_a_name_or_a_pattern_chooses_kernels(profile):
    (name,) = pick(profile(*UNVERIFIED, "--stages=3", "--swizzle_size=5"), "Operation")
    assert pick(profile(*UNVERIFIED, f"--kernels={name[0]}"), "Operation") == [name]
    rows = profile(*UNVERIFIED, "--kernels=sm90a*_64x64x64_*c1x1*serial1_")
    assert set(pick(rows, "cta_m", "cta_n", "split_k_slices")) == {("64", "64", "1")}


def test_output_is_replaced_or_appended_to(profile, tmp_path):
    path = tmp_path / "results.csv"
    for more, count in ((["--append"], 1), (["--append=true"], 2), ([], 1)):
        profile(*UNVERIFIED, f"--output={path}", *more)
        assert pick(csv.DictReader(path.read_text().splitlines()), "m") == [("64",)] * count
    assert pick(profile(f"--problems={path}"), "m", "Disposition") == [("64", "passed")]
    path.write_text("other,columns\n")
    profile(*UNVERIFIED, f"--output={path}", "--append", status=1)
    assert path.read_text() == "other,columns\n"


@pytest.mark.parametrize(
    "word, cause",
    [
        ("--bogus=1", "--bogus"),
        ("--m=abc", "'abc' is not a positive"),
        ("--m=0", "'0' is not a positive"),
        ("--m=128:64:8", "is empty"),
        ("--m=1:8:0", "'0' is not a positive"),
        ("--A=f17:row", "'f17' is not one of"),
        ("--A=f16:diagonal", "'diagonal' is not one of"),
        ("--alpha=nan", "finite"),
        ("--operation=trsm", "not one of gemm"),
        ("--providers=cublas", "needs a GPU"),
        ("--stages=99", "stages"),
        ("--kernels=nothing", "No kernel matches"),
        ("--append", "needs --output"),
        ("--problems=missing.csv", "missing.csv"),
        ("--plot=roofline.png", "needs matplotlib"),
    ],
)
def test_a_wrong_flag_or_value_gets_one_line(word, cause, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(SystemExit) as stopped:
        sys.exit(cli.main(["profile", "--device=sim", *SMALL, word]))
    output, error = capsys.readouterr()
    assert stopped.value.code and not output
    assert cause in error and error.count("\n") == 1


def test_the_roofline_is_drawn(profile, device, tmp_path):
    pytest.importorskip("matplotlib")
    profile(*UNVERIFIED, f"--plot={tmp_path / 'roofline.svg'}", device=device)
    assert "FLOP per byte" in (tmp_path / "roofline.svg").read_text()


def test_the_roofline_shows_each_provider_and_both_roofs(tmp_path):
    pytest.importorskip("matplotlib")
    rows = [{"Provider": name, "Flops": 4000, "Bytes": 10, "GFLOPs": 6e5} for name in ("tilefuse", "cuBLAS")]
    report.Roofline(tmp_path / "roofline.svg").draw(tmp_path / "roofline.svg", rows, "A card", 3e12)
    drawn = (tmp_path / "roofline.svg").read_text()
    assert all(text in drawn for text in ("tilefuse", "cuBLAS", "600 TFLOP/s", "3.00 TB/s"))


@pytest.mark.parametrize("batch_count", [1, 3])
def test_the_vendors_call_computes_the_problem(batch_count):
    given = {"m": [8], "n": [24], "k": [16], "alpha": [2], "beta": [0.5], "batch_count": [batch_count]}
    problem = gemm.Gemm(next(flags.sweep(gemm.GEMM.flags, given)))
    vendor = Vendor("cuBLAS", problem, pytest.importorskip("torch"), "cpu")
    assert vendor.is_supported and list(measuring.verify(problem, [vendor])) == [True]


@pytest.mark.gpu
def test_both_providers_are_timed(profile):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs PyTorch for CUDA")
    rows = profile("--providers=tilefuse,cublas", "--beta=0,1", device="cuda")
    assert pick(rows, "Provider", "Disposition") == [("tilefuse", "passed"), ("cuBLAS", "passed")] * 2
    assert np.isfinite([float(row["GFLOPs"]) for row in rows]).all()
