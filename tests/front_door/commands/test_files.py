"""No command misreads a file's encoding, or destroys a file that it was not told to replace."""

import os
import random
from pathlib import Path

import numpy as np
import pytest

from tilefuse import DeviceError, Program, cli, demo
from tilefuse.commands.decoding import decode
from tilefuse.profiler import measuring
from tilefuse.view.page import Page

PROFILE = "profile --device=sim --m=8 --n=8 --k=8"
RUN = "run a.fuse --device=sim"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("a.fuse").write_text("input x: f32[4]\ny = -x\nz = x + 1\noutput y, z\n")
    return lambda line: (cli.main(line.split()), capsys.readouterr().err)


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}


def test_short_texts_are_decoded_as_they_were_written():
    words = [
        "größe",
        "é",
        "4\xa0096",
        "µs",
        "2²",
        "€",
        "“q”",
        "ÄÖÜ",
        "注意",
        "слой",
        "🙂",
        "m,n,k",
        "64",
        "#",
    ]
    words += ["coding: latin_1", "+/v8"]
    draw = random.Random(0)
    for _ in range(200):
        text = draw.choice(",;\t| \n").join(draw.choices(words, k=draw.choice([0, 1, 2, 3, 40])))
        for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252"):
            data = text.encode(encoding, errors="ignore")
            assert decode(data, "file") == data.decode(encoding)
        assert decode(f"\ufeff{text}".encode("utf-16-be"), "file") == text


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("compile a.fuse -o a.fuse", "this command reads"),
        ("compile a.fuse -o hard.fuse", "this command reads"),
        ("compile - -o a.fuse", "this command reads"),
        ("view a.fuse -o soft.fuse", "this command reads"),
        (f"{RUN} --input=x=y.npy -o .", "this command reads"),
        (f"{PROFILE} --problems=p.csv --output=hard.svg", "this command reads"),
        (f"{PROFILE} --problems=p.csv --output=hard.svg --append", "this command reads"),
        (f"{PROFILE} --problems=p.csv --plot=hard.svg", "this command reads"),
        (f"{PROFILE} --output=p.csv --plot=hard.svg", "the same file as p.csv"),
        (f"{PROFILE} --output=new.svg --plot=here/new.svg", "the same file as new.svg"),
        (f"{PROFILE} --output=new.svg --plot=dangling.svg", "the same file as new.svg"),
        (f"{PROFILE} --plot", "roofline.png exists"),
        ("view a.fuse", "a.html exists"),
        (f"{RUN} -o .", "y.npy exists"),
        ("compile a.fuse -o here", "is a folder"),
    ],
)
def test_no_command_destroys_a_file(line, words, command, monkeypatch):
    Path("p.csv").write_text("m,n,k\n8,8,8\n")
    Path("a.html").write_text("<!doctype html><title>My notes on tilefuse</title>")
    Path("roofline.png").write_bytes(b"\x89PNG of my own")
    np.save("y.npy", np.ones(4))
    os.link("a.fuse", "hard.fuse")
    os.link("p.csv", "hard.svg")
    for link, target in (("soft.fuse", "a.fuse"), ("here", "."), ("dangling.svg", "new.svg")):
        os.symlink(target, link)
    before = contents()
    with open("a.fuse") as source:
        monkeypatch.setattr("sys.stdin", source)
        status, errors = command(line)
    assert status == 1 and words in errors and "ive another --" in errors
    assert contents() == before


@pytest.mark.parametrize(
    "line", ["view a.fuse", f"{RUN} -o .", f"{PROFILE} --plot", "demo --device=sim --output=."]
)
def test_a_command_replaces_its_own_files_and_no_others(line, command, monkeypatch):
    if "--plot" in line:
        pytest.importorskip("matplotlib")
    monkeypatch.setattr(demo, "_SIMULATOR_SIZES", (16, 16, 16))
    assert command(line)[0] == 0
    names = contents().keys()
    assert command(line)[0] == 0 and contents().keys() == names
    mine = Path(max(names - {"a.fuse"}))
    mine.write_text("mine")
    assert command(line)[0] == 1 and mine.read_text() == "mine"


def test_a_named_output_is_replaced_through_its_link_and_keeps_its_mode(command):
    Path("old.cu").write_text("old")
    Path("old.cu").chmod(0o600)
    os.symlink("old.cu", "link.cu")
    assert command("compile a.fuse -o link.cu")[0] == 0
    assert "__global__" in Path("old.cu").read_text() and Path("link.cu").is_symlink()
    assert Path("old.cu").stat().st_mode & 0o777 == 0o600


def test_a_pipe_is_written_and_not_replaced(command):
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        assert command("compile a.fuse -o pipe")[0] == 0
        assert "__global__" in reader.read()


def test_a_write_that_fails_leaves_the_earlier_file(command, monkeypatch):
    def fill_the_disk(self, path):
        path.write_text("half")
        raise OSError("No space left on device")

    Path("page.html").write_text("earlier")
    before = contents()
    monkeypatch.setattr(Page, "save", fill_the_disk)
    for name in ("page.html", "new.html"):
        assert command(f"view a.fuse -o {name}")[0] == 1 and contents() == before


def test_results_that_fail_their_check_are_kept_beside_the_earlier_ones(command, monkeypatch):
    assert command(f"{RUN} -o .")[0] == 0
    before = contents()
    monkeypatch.setattr(Program, "reference", lambda self, inputs: [np.zeros(4)] * 2)
    status, errors = command(f"{RUN} --seed=1 -o .")
    (draft,) = Path().glob("y.draft-*.npy")
    assert status == 1 and draft.name in errors and before.items() <= contents().items()
    assert np.load(draft, mmap_mode="r").shape == (4,)


def test_a_sweep_that_stops_keeps_its_rows_and_the_earlier_table(command, monkeypatch):
    def verify(problem, providers):
        if problem.depth == 16:
            raise DeviceError("The card is gone.")
        return [True]

    monkeypatch.setattr(measuring, "verify", verify)
    Path("r.csv").write_text("earlier")
    for name in ("r.csv", "new.csv"):
        assert command(f"{PROFILE} --k=16 --output={name}")[0] == 1
    (draft,) = Path().glob("r.draft-*.csv")
    assert Path("r.csv").read_text() == "earlier"
    assert draft.read_text() == Path("new.csv").read_text() and draft.read_text().count("passed") == 1
