import os
import signal
import time

import pytest

from tilefuse import InputError
from tilefuse.runtime import workers


def test_workers_share_the_items_and_one_that_fails_only_leaves_its_work_undone(tmp_path):
    def work(item):
        (tmp_path / str(item)).write_text(f"{1 // item} {os.getpid()}")

    found = {}
    workers.prefetch(range(6), work, lambda n: found.update({n: (tmp_path / str(n)).exists()}), 3)
    assert found == {n: n % 3 != 0 for n in range(6)}
    processes = {int(path.read_text().split()[1]) for path in tmp_path.iterdir()}
    assert len(processes - {os.getpid()}) == 2


def test_ctrl_c_ends_the_wait_and_the_workers():
    reading, writing = os.pipe()
    parent = os.getpid()

    def work(item):
        if item:
            time.sleep(0.1)
            os.kill(parent, signal.SIGINT)
        signal.pause()

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            workers.prefetch([0, 1], work, pytest.fail, 2)
    finally:
        signal.signal(signal.SIGINT, before)
    os.close(writing)
    os.set_blocking(reading, False)
    assert os.read(reading, 1) == b""  # no worker holds the other end any more
    os.close(reading)


def test_the_number_of_workers_can_be_chosen(monkeypatch):
    monkeypatch.setenv("TILEFUSE_WORKERS", "0")
    assert workers.limit(is_for_card=True) == 0
    monkeypatch.setenv("TILEFUSE_WORKERS", "all")
    with pytest.raises(InputError, match="must be a number of processes"):
        workers.limit(is_for_card=True)
