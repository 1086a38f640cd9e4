"""Show the cards, the driver, NVRTC and the cache that tilefuse would use."""

from __future__ import annotations

import argparse
import platform

import tilefuse
from tilefuse.commands import cache
from tilefuse.fusion.errors import DeviceError
from tilefuse.runtime import driver, nvrtc


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds nothing, as the command has no flags."""


def _card(ordinal: int) -> str:
    card = driver.card(ordinal)
    gpu = card.gpu
    text = (
        f"{card.name}, {gpu.arch}, {gpu.sm_count} SMs, {gpu.smem_bytes_per_block // 1024} KiB of shared "
        f"memory for a block, {gpu.l2_bytes >> 20} MiB of L2"
    )
    try:
        card.check_runs(gpu.arch)
    except DeviceError as error:
        return f"{text}. {error}"
    return text


def _cards() -> dict[str, str]:
    count = driver.card_count()
    if not count:
        return {"card": "none: kernels run on the simulator", "driver": "none that has a card"}
    cards = {f"cuda:{ordinal}": _card(ordinal) for ordinal in range(count)}
    return cards | {"driver": f"for CUDA {driver.version() // 1000}.{driver.version() % 1000 // 10}"}


def run(arguments: argparse.Namespace) -> int:
    """Prints the rows.

    What is broken is reported in its row, since this is the command that one runs then.
    """
    rows = {"tilefuse": f"{tilefuse.__version__}, on Python {platform.python_version()}"}
    try:
        rows |= _cards()
    except DeviceError as error:
        rows["driver"] = str(error)
    try:
        rows["NVRTC"] = ".".join(map(str, nvrtc.version()))
    except DeviceError as error:
        rows["NVRTC"] = str(error)
    cache.print_table(rows | cache.summary())
    return 0
