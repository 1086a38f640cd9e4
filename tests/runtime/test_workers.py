import os
import signal
import time

import pytest

from tilefuse import InputError
from tilefuse.runtime import workers


def test_workers_share_the_items_and_the_caller_does_what_one_that_fails_has_left(tmp_path):
    parent = os.getpid()

    def work(item):
        if not (path := tmp_path / str(item)).exists():
            assert item or os.getpid() == parent
            path.write_text(str(os.getpid()))

    workers.share(range(6), work, 3)
    processes = [int((tmp_path / str(item)).read_text()) for item in range(6)]
    assert processes[:3] == processes[3:] and len(set(processes)) == 3 and processes[0] == parent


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
            workers.share([0, 1], work, 2)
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
