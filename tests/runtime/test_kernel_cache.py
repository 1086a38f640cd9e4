import os
import subprocess
import sys

import pytest

import tilefuse
from tilefuse import cli
from tilefuse.runtime import cache, nvrtc, store


def entry_path(source, arch):
    return store.KERNELS.path(cache.entry_key(source, arch))


def source(value=1):
    return f'extern "C" __global__ void fill(int* p) {{ *p = {value}; }}'


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """An empty cache, and the list of sources that reach NVRTC."""
    monkeypatch.setenv("TILEFUSE_CACHE_DIR", str(tmp_path / "cache"))
    seen, compile_source = [], nvrtc.compile_source
    monkeypatch.setattr(nvrtc, "compile_source", lambda *job: seen.append(job) or compile_source(*job))
    return seen


def test_nvrtc_gives_cubin_ptx_and_the_ptxas_log():
    compiled = nvrtc.compile_source(source(), "sm_90a")
    assert compiled.cubin.startswith(b"\x7fELF")
    assert ".target sm_90a" in compiled.ptx
    assert "0 bytes spill stores" in compiled.log


def test_a_compile_error_carries_the_log():
    with pytest.raises(tilefuse.DeviceError, match='"missing" is undefined'):
        nvrtc.compile_source(source("missing"), "sm_80")


def test_an_entry_is_found_again(compiles):
    assert cache.load_or_compile(source(), "sm_80") == cache.load_or_compile(source(), "sm_80")
    assert len(compiles) == 1


def test_the_key_holds_source_architecture_options_and_version(compiles, monkeypatch):
    paths = {entry_path(*job) for job in [(source(), "sm_80"), (source(2), "sm_80"), (source(), "sm_86")]}
    monkeypatch.setattr(nvrtc, "OPTIONS", ())
    paths.add(entry_path(source(), "sm_80"))
    monkeypatch.setattr(nvrtc, "version", lambda: (13, 9))
    paths.add(entry_path(source(), "sm_80"))
    assert len(paths) == 5


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: data[:99] + bytes(8) + data[107:]],
    ids=["empty", "truncated", "overwritten"],
)
def test_a_damaged_entry_is_replaced(compiles, damage):
    good, path = cache.load_or_compile(source(), "sm_80"), entry_path(source(), "sm_80")
    path.write_bytes(damage(path.read_bytes()))
    assert [cache.load_or_compile(source(), "sm_80").cubin for _ in range(2)] == [good.cubin] * 2
    assert len(compiles) == 2


def test_a_folder_that_cannot_be_written(compiles, tmp_path):
    (tmp_path / "cache").write_text("a file is in the way, which stops even root")
    assert cache.load_or_compile(source(), "sm_80").cubin.startswith(b"\x7fELF")


def test_the_least_recently_used_entry_goes(compiles, monkeypatch):
    paths = [entry_path(source(i), "sm_80") for i in range(3)]
    for i in range(2):
        cache.load_or_compile(source(i), "sm_80")
        os.utime(paths[i], (i, i))
    monkeypatch.setattr(store, "MAX_BYTES", max(paths[0].stat().st_size, 4096) * 5 // 2)
    cache.load_or_compile(source(0), "sm_80")
    cache.load_or_compile(source(2), "sm_80")
    assert [path.exists() for path in paths] == [True, False, True]


@pytest.mark.parametrize("how", ["evict", "clear"])
def test_only_our_own_entries_are_deleted(how, compiles, monkeypatch, tmp_path):
    cache.load_or_compile(source(), "sm_80")
    entry, winners = entry_path(source(), "sm_80"), b'{"version": 1, "winners": []}'
    tuned = store.directory() / "tuning" / ("0" * 32) / "card-132sm.json"
    tuned.parent.mkdir(parents=True)
    tuned.write_bytes(winners)
    (tmp_path / "shared").mkdir()
    files = {
        entry.with_stem("mine"): entry.read_bytes(),
        entry.with_stem("draft-of-mine"): b"",
        entry.with_stem("a" * 64): b"mine",
        tuned.with_stem("spasm"): winners,
        tuned.with_stem("mine-4sm"): b'{"mine": 1}',
        tmp_path / "shared" / tuned.name: winners,
    }
    links = {
        entry.with_stem("b" * 64): entry.with_stem("mine"),
        tuned.with_stem("link-4sm"): tmp_path / "shared" / tuned.name,
        tuned.parent.with_name("1" * 32): tmp_path / "shared",
    }
    folders = [entry.with_stem("c" * 64), tuned.with_stem("folder-4sm")]
    for path, data in files.items():
        path.write_bytes(data)
    for path, target in links.items():
        path.symlink_to(target)
    for path in folders:
        path.mkdir()
    if how == "evict":
        monkeypatch.setattr(store, "MAX_BYTES", 0)
        cache.load_or_compile(source(2), "sm_80")
    else:
        assert cli.main(["cache", "--clear=all"]) == 0
    assert not entry.exists() and tuned.exists() == (how == "evict")
    assert {path: path.read_bytes() for path in files} == files
    assert all(path.exists() for path in (*links, *folders))


def test_kernels_of_a_plan_are_each_compiled_once(compiles):
    with cache.batch() as batch:
        for i in (101, 102, 101, 103):
            batch.start(source(i), "sm_80")
    assert sorted(compiles) == [(source(i), "sm_80") for i in (101, 102, 103)]


WORKER = """
import sys
import numpy as np
import tilefuse

x = np.arange(1000, dtype=np.float32)
program = tilefuse.jit(lambda x: 2 * x + 1, device=sys.argv[1]).compile(x)
assert program.kernels[0].cubin and np.array_equal(program(x), 2 * x + 1)
"""


def test_eight_processes_share_an_empty_cache(device, tmp_path):
    environment = os.environ | {"TILEFUSE_CACHE_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    workers = [subprocess.Popen([sys.executable, "-c", WORKER, device], env=environment) for _ in range(8)]
    assert [worker.wait() for worker in workers] == [0] * 8
    assert len(list((tmp_path / "kernels").iterdir())) == 1
