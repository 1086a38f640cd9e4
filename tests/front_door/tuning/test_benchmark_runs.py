import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler")
def test_contests_on_a_mock_driver(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    flags = [
        "-q",
        "--tb=short",
        "-p",
        "mock_driver",
        "-p",
        "no:cacheprovider",
        "--basetemp",
        tmp_path / "run",
    ]
    command = [sys.executable, "-m", "pytest", *flags, HERE / "tuning_on_mock_driver.py"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
