"""A compile says what it does and why, and can be interrupted."""

import io
import logging
import os
import signal
import sys
import threading

import numpy as np
import pytest

import tilefuse
from tilefuse.runtime import cache, nvrtc, progress

SCALE = 2


def test_the_logger_says_what_is_compiled_and_why(caplog, monkeypatch):
    @tilefuse.jit(device="sim")
    def scaled(x):
        return x * SCALE

    def said(x):
        caplog.clear()
        with caplog.at_level(logging.INFO, "tilefuse"):
            scaled(x)
        return caplog.text

    x = np.ones(8, np.float32)
    assert "scaled: tracing, because this is its first call" in (first := said(x))
    assert "planning for x_size0=8, because no plan" in first and "lowered 1 in" in first
    assert said(x) == ""
    assert "planning for x_size0=5, because its sizes are new" in said(x[:5])
    assert "`x` differs" in said(x.astype(np.float64))
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 3)
    assert "`SCALE` has changed" in said(x)


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.has_text = threading.Event()

    def isatty(self):
        return True

    def write(self, text):
        count = super().write(text)
        if "lowering" in text:
            self.has_text.set()
        return count


def test_a_terminal_shows_a_slow_compile_and_is_left_blank(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with progress.showing("quick"):
        progress.update("lowering")
    assert terminal.getvalue() == ""
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    with progress.showing("model"), progress.showing("region"):
        progress.update("lowering")
        assert terminal.has_text.wait(60)
    *_, shown, last, _ = terminal.getvalue().split("\r")
    assert "compiling model: lowering" in shown and last == " " * len(shown)


def test_ctrl_c_does_not_wait_for_nvrtc(monkeypatch):
    has_returned, finished = threading.Event(), []

    def endless(source, arch):
        os.kill(os.getpid(), signal.SIGINT)
        finished.append(has_returned.wait(60))
        raise tilefuse.Error("too late")

    monkeypatch.setattr(nvrtc, "compile_source", endless)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), cache.batch() as batch:
            batch.start("// never compiled", "sm_80")
        assert not finished
    finally:
        has_returned.set()
        signal.signal(signal.SIGINT, previous)
