import csv
import io

import pytest

from tilefuse.cli import main
from tilefuse.profiler.providers import Ours

GEMM = ["--m=24", "--n=16", "--k=160"]
CONV = ["--operation=conv2d", "--h=3", "--w=3", "--c=128"]


def profile(capsys, *flags):
    status = main(["profile", *flags])
    out, err = capsys.readouterr()
    return status, list(csv.DictReader(io.StringIO(out))), err


@pytest.mark.parametrize(
    ("flags", "kernel"),
    [
        ([*GEMM, "--A=s8", "--B=u8", "--alpha=2", "--beta=-1"], "gemm_i8_u8_i32_i32_"),
        ([*GEMM, "--A=e4m3", "--B=e5m2", "--D=e4m3"], "gemm_e4m3_e5m2_f32_e4m3_"),
        ([*GEMM, "--A=tf32"], "gemm_tf32_tf32_f32_f32_"),
        ([*GEMM, "--A=cf32", "--layout=HC"], "c64"),
        ([*CONV, "--Activation=s4:nc64hw64", "--Output=s4", "--arch=sm_80"], "conv_i4x2_i4x2_i32_"),
    ],
)
def test_types_are_verified(capsys, device, flags, kernel):
    status, (row,), _ = profile(capsys, *flags, f"--device={device}", "--profiling-iterations=1")
    assert (status, row["Disposition"]) == (0, "passed") and kernel in row["Operation"]


def test_saturation_does_not_hide_a_lost_term(capsys, monkeypatch):
    def without_a_step(self, inputs, compute=Ours.compute):
        inputs[0][:, -32:] = 0
        return compute(self, inputs)

    monkeypatch.setattr(Ours, "compute", without_a_step)
    status, (row,), _ = profile(capsys, *GEMM, "--A=u4", "--D=u4", "--device=sim")
    assert (status, row["Disposition"]) == (1, "failed")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--A=s8", "--B=e4m3"], "Use --B=s8"),
        (["--A=cf32", "--D=f32"], "Use --C=cf32"),
        (
            ["--operation=conv2d", "--c=48", "--Activation=s8:nc32hw32"],
            "whole blocks of channels, but has 48",
        ),
    ],
)
def test_types_that_do_not_go_together(capsys, flags, message):
    status, rows, err = profile(capsys, *flags, "--device=sim")
    assert (status, rows) == (1, []) and message in err
