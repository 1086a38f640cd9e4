import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler")
@pytest.mark.parametrize(
    "selection",
    [
        ["checks_on_mock_driver.py"],
        ["../front_door/test_outputs.py", "-m", "gpu"],
        ["../scheduler/segment/test_batches.py", "-m", "gpu"],
    ],
    ids=["launches", "copies", "batches"],
)
def test_launch_path_on_a_mock_driver(selection, tmp_path):
    file, *flags = selection
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "mock_driver",
        "-p",
        "no:cacheprovider",
        HERE / file,
    ]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    done = subprocess.run(
        [*command, *flags, "--basetemp", tmp_path / "run"], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout
