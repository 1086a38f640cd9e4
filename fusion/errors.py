"""The errors that tilefuse raises, and how they find the user's line."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType


@dataclass(frozen=True)
class Location:
    """A line of the user's program."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


def is_users(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__", "")).partition(".")[0]
    return package not in ("tilefuse", "contextlib", "functools", "dataclasses")


_replayed: ContextVar[tuple[Location | None, str]] = ContextVar("replayed")


@contextmanager
def replaying(location: Location | None, operator: str) -> Iterator[None]:
    """Has errors name a line that another tracer recorded, and that is no longer on the stack."""
    token = _replayed.set((location, operator))
    try:
        yield
    finally:
        _replayed.reset(token)


def replayed_operator() -> str | None:
    """The name that the user knows the running op by, if it stands for another library's."""
    return _replayed.get((None, None))[1]


def user_location() -> Location | None:
    """The line that is being replayed, or else the innermost caller outside tilefuse."""
    with suppress(LookupError):
        return _replayed.get()[0]
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_users(frame):
            return Location(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None


def warn_user(message: str) -> None:
    """Warns at the user's line, however deep in tilefuse the cause lies."""
    where = user_location() or Location(__file__, 0)
    warnings.warn_explicit(message, UserWarning, where.file, where.line)


class Error(Exception):
    """The base of every error that tilefuse raises."""


class _LocatedError(Error):
    """An error whose text starts with the line that caused it."""

    def __init__(self, message: str, location: Location | None = None) -> None:
        super().__init__(message, location or user_location())

    @property
    def message(self) -> str:
        return str(self.args[0])

    @property
    def location(self) -> Location | None:
        location: Location | None = self.args[1]
        return location

    def __str__(self) -> str:
        return f"{self.location}: {self.message}" if self.location else self.message


class DefinitionError(_LocatedError):
    """The mathematics is wrong: sizes, ranks or types do not fit together."""


class ScheduleError(_LocatedError):
    """A schedule or a set of parameters cannot become a kernel."""


class InputError(Error):
    """An argument does not match what the program was defined for."""


class SimulationError(Error):
    """The simulator caught a kernel doing something that a GPU leaves undefined."""


class FailedAssertion(_LocatedError, SimulationError, InputError):
    """Data broke a condition, such as the range of an index. On a card this is a device-side assertion."""


class DeviceError(Error):
    """The GPU, its driver or NVRTC is missing, too old or has failed."""
