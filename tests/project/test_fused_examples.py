import runpy
from pathlib import Path

import pytest

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("fused_*.py"))


@pytest.mark.filterwarnings("ignore::UserWarning")  # that it runs on the simulator
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_fuses_and_checks_its_results(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    printed = capsys.readouterr().out
    assert "fused: " in printed
    assert "relative error" in printed
