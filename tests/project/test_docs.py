"""Every Python sample in the manual runs. A page's samples share one namespace."""

import re
import shlex
import textwrap
from pathlib import Path

import pytest

import tilefuse
from tilefuse import cli
from tilefuse.codegen.lower import PASSES
from tilefuse.scheduler.passes import pipeline

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SAMPLE = re.compile(r"^( *)```python\n(.*?)^\1```", re.DOTALL | re.MULTILINE)


@pytest.mark.filterwarnings("ignore:.*simulator")
@pytest.mark.parametrize("page", [p for p in PAGES if SAMPLE.search(p.read_text())], ids=lambda p: p.name)
def test_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {"__name__": page.stem}
    for sample in SAMPLE.finditer(text):
        padding = "\n" * text.count("\n", 0, sample.start(2))  # so that a traceback has the page's lines
        try:
            exec(compile(padding + textwrap.dedent(sample[2]), page, "exec"), namespace)
        except ModuleNotFoundError as error:
            if error.name not in ("torch", "cupy"):
                raise
            pytest.skip(f"needs {error.name}")


COMMANDS = [
    line
    for page in PAGES
    for block in re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    for line in block.splitlines()
    if line.startswith("tilefuse ")
]


@pytest.mark.parametrize("line", COMMANDS)
def test_commands_run(line, tmp_path, monkeypatch):
    """Sweeps and pages take long at these sizes and have their own tests, so only their flags are checked."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tilefuse.commands.view.run", lambda arguments: 0)
    monkeypatch.setattr("tilefuse.profiler.command.run", lambda arguments: 0)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    assert cli.main(shlex.split(line, comments=True)[1:]) == 0


def test_links_lead_to_files_and_headings():
    def headings(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}

    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in headings(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_architecture_lists_the_passes_in_order():
    listed = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    assert listed == [run_pass.__name__ for run_pass in (*pipeline.PASSES, *PASSES)]


def test_the_manual_lists_every_exported_name():
    interface, types = ((ROOT / "docs" / page).read_text() for page in ("interface.md", "types.md"))
    assert [
        name for name in (*tilefuse.__all__, *tilefuse.schedule.__all__) if f"`{name}`" not in interface
    ] == []
    assert [t for t in tilefuse.DataType if f"`{t.name}`" not in types or f"`{t.short}`" not in types] == []
