"""`--problems`: every row is used, or is an error with its line."""

import csv
import io

import pytest

from tilefuse import InputError, cli
from tilefuse.profiler import gemm, problems


def read(tmp_path, data):
    (tmp_path / "p.csv").write_bytes(data if isinstance(data, bytes) else data.encode())
    return problems.read(tmp_path / "p.csv", gemm.GEMM.flags, "mnk", print)


@pytest.mark.parametrize(
    "data",
    [
        "m,n,k\n4096,64,8",
        "\ufeffsep=;\r\nMy sizes;;\r\n\r\n K ; N ; M \r\n8;64,0;4.096\r\n;;\r\n",
        "name\tM\tN\tK\ngröße\t4\u00a0096\t64\t8\n".encode("utf-16"),
        "m;n;k\n4\u00a0096;64;8\n".encode("cp1252"),
        'name,m,n,k\rgröße,"4,096",64.00,8\r'.encode("cp1252"),
        '# sizes\nm,n,k,\n4.096E+03,="64",8,\n# 1,2,3\nm,n,k,\n',
        "```\nname,m,n,k\nup,4096,64,8\nTotal,4096,64,8\n```",
        "   m   n  k\n4096  64  8\n",
        "| m | n | k |\n|---|---|---|\n| 4096 | 64 | 8 |\n",
        '"Big" sizes\nm,n,k\n# a 5,"inch\n\uff14096,\u200b64,\'8\n"# and so, "" on",,\n\x1a',
    ],
)
def test_sizes_are_read_as_people_save_them(tmp_path, data):
    assert [row.values for row in read(tmp_path, data)] == [{"m": [4096], "n": [64], "k": [8]}]


@pytest.mark.parametrize(
    "data, expected",
    [
        ("m,n,k,note\n1,1,1,a\n1,1,1,sum\n2,2,2,total", [(1, "a"), (1, "sum"), (2, "total")]),
        ("name,m,n,k\na,1,1,1\nsum,1,1,1\nTotal,5,1,1", [(1, "a"), (1, "sum"), (5, "Total")]),
        ("name,m,n,k\na,1,1,1\nSubtotal,1,1,1\nb,2,2,2\nSubtotal,2,,\nTotal,3,3,3", [(1, "a"), (2, "b")]),
        ('m,n,k,note\n1,1,1,"two, short\nlines"\n2,2,2,5" disk', [(1, "two, short\nlines"), (2, '5" disk')]),
        ("name,m,n,k,group\n2¹⁰,1,1,1,'x'\n#2,2,2,2", [(1, "2¹⁰ / 'x'"), (2, "#2")]),
        ("m,n,k,count\n64,128,64,12\n16,384,64,3", [(64, "12"), (16, "3")]),
        ("m,n,k,batch\n64,128,64,2,\n16,384,64,3,", [(64, ""), (16, "")]),
    ],
)
def test_every_row_is_read_with_its_label(tmp_path, data, expected):
    assert [(*row.values["m"], row.label) for row in read(tmp_path, data)] == expected


@pytest.mark.parametrize(
    "data, cause",
    [
        ("m;n;k\n1.000;2;3", "line 2, column m: '1.000' may hold a decimal mark"),
        ("m,n,k\n1,024,2,3", "line 2: there are 4 cells"),
        ("m,n,k\n1.5,2,3", "'1.5' is not a positive whole number"),
        ("m,n,k\n\n1,,3", "line 3: n is empty"),
        ("m,n,k,M\n1,2,3,4", "two columns for m"),
        ("m,n,k\n#REF!,2,3\n1,2,3", "line 2, column m"),
        ("m,n,k\n", "no problems"),
        ("1,2,3", "no header that names m, n, k"),
        (b"PK\x03\x04", "Save it as CSV"),
        ("m,n,k\n1,2,3".encode("utf-16-le"), "Save it as UTF-8"),
        (b"\xef\xbb\xbfbatch,m,n,k,name\n2,1,2,3,\xe9", "Save it as UTF-8"),
        ('m,n,k,note\n1,1,1,a\n2,2,2,"\n3,3,3,"\n', "line 3: a quote opens a cell that runs to line 4"),
        ('name,m,n,k\na,1,1,1\n",2,2,2\n",3,3,3\n', "line 3: a quote opens"),
        ('m,n,k,"note\n1,1,1,a"\n2,2,2,b\n', "line 1: a quote opens"),
        ('m,n,k,note\n1,1,1,"open\n2,2,2,b\n', "line 2: a quote is not closed"),
        ('m,n,k\n"1"2,1,1\n', "line 2: a quote is not closed"),
        ('m,n,k,batch\n1,1,1,4\n2,2,2,""""\n', "line 3, column batch_count"),
        ("m,n,k,batch\n1,1,1,4\n2,2,2,''\n", "line 3, column batch_count"),
        ("m,n,k\n2¹⁰,1,1", "line 2, column m: '2¹⁰' is not"),
        ("m,n,k,alpha\n1,1,1,10²", "line 2, column alpha"),
        ('m,n,k\n"64,128",1,1', "line 2, column m: '64,128' may be a list"),
        ('m,n,k,beta\n1,1,1,"0,1"', "line 2, column beta: the comma"),
        ("m,n,k,note\n4,096,64,64", "line 2: '4,096' may be one cell or two"),
        ("m,n,k,note\n16,384,64,64", "line 2: '16,384' may be one"),
        ("m,n,k,why\n8,8,8,small\n64,64,16,384", "line 3: '16,384' may be one"),
        ("m,n,k,batch\n8,8,8,2\n16,384,64,64,", "line 3: '16,384' may be one"),
        ("m,n,k,alpha,note\n8,8,8,0,5", "line 2: '0,5' may be one"),
        ("m n k note\n4 096 64 64", "line 2: '4 096' may be one"),
        ("name m n k note\nlayer 1 64 64 64", "line 2: 'layer 1' may be one"),
        ("m n k batch alpha\n8 8 8       2", "line 2: there are 4 cells"),
        ("1,1,1\nm,n,k\n2,2,2", "line 1: this looks like a problem"),
        ("m,n,k\n1,1,1\nTotal,2,2", "line 3, column m"),
    ],
)
def test_a_doubtful_file_is_refused_with_its_line(tmp_path, data, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, data)


@pytest.fixture
def profile(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*words):
        return cli.main(
            ["profile", "--device=sim", "--verification-enabled=false", *words]
        ), *capsys.readouterr()

    return run


def test_labels_reach_the_table_and_the_summary_and_survive_a_second_run(profile, tmp_path):
    (tmp_path / "p.csv").write_bytes('name,m,n,k\n"größe, 1",8,8,8\n'.encode("cp1252"))
    status, summary, _ = profile("--problems=p.csv", "--output=r.csv")
    assert status == 0 and summary.startswith("größe, 1  m=8")
    assert profile("--m=8", "--n=8", "--k=8", "--output=r.csv", "--append")[0] == 0
    status, table, _ = profile("--problems=r.csv")
    assert [row["Label"] for row in csv.DictReader(io.StringIO(table))] == ["größe, 1", ""]


def test_a_label_that_the_terminal_cannot_show_is_escaped(profile, tmp_path, monkeypatch):
    (tmp_path / "p.csv").write_text("name,m,n,k\né,8,8,8", encoding="utf-8")
    terminal = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr("sys.stdout", terminal)
    assert profile("--problems=p.csv")[0] == 0 and terminal.buffer.getvalue().endswith(b",\\xe9\n")


def test_a_row_that_cannot_run_fails_the_sweep_with_its_line(profile, tmp_path):
    (tmp_path / "p.csv").write_text("m,n,k,A,B\n8,8,8,f16,s8\n8,8,8,,\n")
    status, table, errors = profile("--problems=p.csv")
    assert status == 1 and table.count("\n") == 2
    assert "p.csv, line 2: problem 1: --A=f16:row cannot be multiplied" in errors
