"""Whole matmuls: right when they are synchronized, and caught when any one piece is missing."""

import pytest
from handmade_matmuls import ampere, check, hopper

from tilefuse.fusion.errors import SimulationError


@pytest.mark.parametrize("seed", [None, 1, 2])
@pytest.mark.parametrize("cluster", [1, 2])
def test_hopper_with_ragged_edges(cluster, seed):
    check(hopper, 100, 136, 264, seed, cluster=cluster)


def test_hopper_report():
    report = check(hopper, 256, 256, 256)
    assert report.instructions["Wgmma"] == 4 * 8 * 16  # blocks, warps, steps of 16
    assert report.instructions["TmaLoad"] == 4 * 2 * 4
    assert report.global_bytes_read == {"a": 2 * 256 * 256 * 2, "b": 2 * 256 * 256 * 2}
    assert report.global_bytes_written == {"c": 256 * 256 * 2}
    assert not report.bank_conflicts


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize(
    ("without", "message"),
    [
        ("empty wait", r"race on s[ab]|arrivals on mbarrier full"),
        ("expected bytes", r"race on s[ab]|deadlock"),
        ("full wait", r"unwritten shared memory at s[ab]|race on s[ab]"),
        ("release", r"(?s)deadlock.*waits for mbarrier empty\[0\], whose phase 0 lacks 16 of 16 arrivals"),
        ("drain", r"exits while block \d can still arrive on its mbarrier empty"),
        ("wgmma fence", r"missing wgmma fence.* acc"),
        ("wait before release", r"race on s[ab].*after the read by a wgmma"),
        ("last wgmma wait", r"missing wgmma wait: acc\[0\]"),
        ("store wait", r"race on staged.*unfinished asynchronous copy"),
        ("sync after store wait", r"race on staged.*after the read by lane 0"),
        ("proxy fence", r"missing proxy fence: staged"),
        ("sync before store", r"race on staged.*after the write by warp"),
        ("last store wait", r"exits while a TMA store still reads staged"),
        ("init fence", r"missing fence.*FenceBarrierInit"),
        ("first sync", r"uninitialized mbarrier"),
        ("prior grid", r"access to [abc] before WaitForPriorGrid"),
        ("register release", r"(?s)deadlock.*waits for registers.*budget is 64512"),
    ],
)
def test_broken_hopper(without, message, seed):
    with pytest.raises(SimulationError, match=message):
        check(hopper, 256, 128, 256, seed, cluster=2, without=without)


def test_ampere():
    report = check(ampere, 256, 256, 256)
    assert report.instructions["MmaSync"] == 16 * 32 * 16
    assert not report.bank_conflicts


def test_ldmatrix_without_a_swizzle_conflicts_eight_ways():
    report = check(ampere, 128, 128, 64, without="swizzle")
    matrices = 4 * report.instructions["LoadMatrix"]
    assert report.load_conflicts == {"sa": 7 * matrices // 2, "sb": 7 * matrices // 2}
    assert not report.store_conflicts


@pytest.mark.parametrize(
    ("without", "message"),
    [
        ("zeroing", r"unwritten register acc\[0\]"),
        ("enough waiting", r"race on sa.*unfinished asynchronous copy"),
        ("barrier", r"(?s)race on sa.*block 0, warp 0, at `load_matrix_4\(&ra\[0\], &sa\["),
    ],
)
def test_broken_ampere(without, message):
    with pytest.raises(SimulationError, match=message):
        check(ampere, 128, 128, 256, without=without)
