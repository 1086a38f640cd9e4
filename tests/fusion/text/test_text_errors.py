"""Each error of the parser gives a line, a column and a way out."""

import pytest

from tilefuse import DefinitionError, parse
from tilefuse.fusion.text import syntax

HEAD = "input x: f32[M, 4]\n"


@pytest.mark.parametrize(
    ("line", "column", "words"),
    [
        ("y = rleu(x)", 5, "rleu is not an op. Did you mean relu?"),
        ("y = max_pool_dgrd(x)", 5, "Did you mean max_pool3d?"),  # and not an internal op
        ("y = relu(X)", 10, "X is not defined. Did you mean x?"),
        ("y = cast(x, float16)", 13, "Did you mean f16?"),
        ("y = relu(x", 9, "'(' is never closed. Add ')'."),
        ("y = relu(x]", 11, "Write ')'."),
        ("y = x)", 6, "closes nothing"),
        ("y = x +", 8, "Unexpected end of the line. Expected a name"),
        ("y = x x", 7, "an operator"),
        ("y = x; z = y", 6, "A statement ends with its line."),
        ("y = x.relu()", 11, "Call an op by its name alone"),
        ("y = x.shape[0]", 7, "Use size(x, dim)."),
        ("y = x.mT", 7, "Use transpose(x, -1, -2)."),
        ("y = cast(x, DataType.Half)", 13, "such as f32"),
        ("y = gelu(x, approximate=tanh)", 25, 'write "tanh"'),
        ("x += 1", 3, "y = y + 1"),
        ("y: f32[M, 4] = x", 2, "Only an input states its type."),
        ("output y = x", 10, "`output y` on the next"),
        ("y = x << 1", 8, "bitwise_left_shift"),
        ("y = x > 0 and x < 1", 11, "logical_and"),
        ("y = x if x else 0", 7, "Use where("),
        ("y = x * 2j", 10, "complex(0, 2)"),
        ("params cta_tile=128x256x64", 20, "Write a tuple"),
        ("input s: f32[M, M // 128]", 19, "a name of its own"),
        ("input s: s8[M]", 10, "Did you mean i8?"),
        ("a, b = split(x, 2)", 8, "Give that size as a number in its `input` line."),
        ("y = gelu(x, approximate=\u201ctanh\u201d)", 25, "Use straight quotes"),
        ('y = "tanh', 5, "Close the string"),
        ('y = "\\q"', 5, "unknown escape"),
        ("y = relu(x, 1, 2)", 5, "Write relu(x)."),
        ("y = sum(x, axis=1)", 5, "Write sum(x, dim=None"),
        ("y = sum(x, dim=1, dim=0)", 19, "dim is given twice"),
        ("y = sum(dim=1, x)", 16, "follows a named one"),
        ("y = 1 + sum(x, 2)", 9, "dim 2 is out of range for 2 axes. Use -2 to 1."),
        ("y = x + zeros([3])", 7, "do not broadcast"),
        ("y = 1 / 0", 7, "Write inf or nan."),
        ("y = split(x, 2, 1)", 1, "Write `a, b = ...`."),
        ("a, b, c = split(x, 2, 1)", 1, "3 names are given 2 values"),
        ("M = x", 1, "M is a size of an input"),
        ("output M", 8, "This is a size"),
        ("ouput x", 7, "`output y`"),
        ("// a comment", 1, "A comment starts with #."),
        ("input x: f32[4]", 7, "x is defined already"),
        ("input w: float16[4]", 10, "Did you mean f16?"),
        ("input w: f16[-1]", 14, "a name or a number for each size"),
        ("input w: f16[2.5]", 14, "Give a whole number"),
        ("input w: f16[x]", 14, "x cannot be a size"),
        ("input w: f16[4], contiguous=True", 18, "Did you mean contiguity?"),
        ("input w: f16[4], stride_order=(1,)", 7, "each of 0 to 0"),
        ("input w: f16[4], stride_order=1", 7, "an integer for each axis"),
        ("input w: f16, contiguity=True", 15, "A scalar has no contiguity"),
        ("params stage=3", 1, "Did you mean stages?"),
        ("params stages=0", 1, "Give a positive integer."),
        ("params stages=M", 8, "Use constants only."),
        ("version 1", 1, "as the first statement"),
        # Python means nothing here.
        ('y = __import__("os")', 5, "is not an op"),
        ('y = eval("1")', 5, "is not an op"),
        ("y = x.__class__", 7, "The only attribute"),
        # Short lines that would take long.
        ("y = 9 ** 9 ** 9", 7, "does not fit in 64 bits"),
        ("y = " + "9" * 5000, 5, "more than 400 digits"),
        ("y = M ** 999999999", 7, "powers from 0 to 4"),
        ("y = ((((M ** 4) ** 4) ** 4) ** 4) ** 4", 29, "256 parts"),
        ("y = chunk(x, 999999999)", 5, "more than 1024 tensors"),
        ("y = unbind(zeros([999999999]))", 5, "more than 1024 tensors"),
        ("y = split(zeros([999999999]), 2)", 5, "more than 1024 tensors"),
        ("y = " + "(" * 65 + "x" + ")" * 65, 69, "deeper than the limit of 64"),
        ("y = " + "-" * 5000 + "x", 132, "deeper than the limit"),
        ("y = " + "x + " * 5000 + "x", 5, "deeper than the limit"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_error_points_at_its_cause(line, column, words):
    with pytest.raises(DefinitionError) as caught:
        parse(f"{HEAD}{line}\noutput x\n", filename="dir/layer.fuse")
    assert str(caught.value).startswith(f"layer.fuse:2:{column}: ")
    assert words in str(caught.value)
    assert len(str(caught.value)) < 500


def test_an_error_shows_its_line_inside_a_long_statement():
    with pytest.raises(DefinitionError) as caught:
        parse(f"\ufeff# é\r\n{HEAD}y = add(\r\n\tx, z,\r\n)")
    assert str(caught.value) == (
        "<text>:4:5: z is not defined. Define it on an earlier line.\n     x, z,\n        ^"
    )


def test_a_later_version_is_named_before_its_syntax_is_read():
    with pytest.raises(
        DefinitionError, match=r"2:9: .*version 2, and this tilefuse reads version 1\. Upgrade"
    ):
        parse("# new\nversion 2\n}{ ((\n")


@pytest.mark.parametrize("text", ["", "# nothing\n", HEAD])
def test_a_text_needs_an_output(text):
    with pytest.raises(DefinitionError, match="no outputs"):
        parse(text)


@pytest.mark.parametrize(
    "text", [HEAD + "#" * syntax.MAX_CHARACTERS, HEAD + "y = " + "[" * 100_000], ids=["size", "depth"]
)
def test_the_limits_are_checked_before_anything_is_parsed(text, monkeypatch):
    monkeypatch.setattr(syntax, "_parser", None)
    with pytest.raises(DefinitionError, match="limit"):
        parse(text)


def test_nesting_up_to_the_limit_is_read():
    depth = syntax.MAX_NESTING - 1
    assert str(parse(f"{HEAD}output {'relu(x=' * depth}x{')' * depth}")).count("relu") == depth


def test_bytes_are_refused():
    with pytest.raises(DefinitionError, match="takes a str, not a bytes"):
        parse(HEAD.encode())
