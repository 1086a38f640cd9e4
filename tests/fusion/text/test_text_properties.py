"""Random fusions parse back, and damaged text gives a fusion or a DefinitionError."""

import re
from pathlib import Path

import numpy as np
import random_fusions
from hypothesis import given, settings
from hypothesis import strategies as st

from tilefuse import DataType, DefinitionError, FusionDefinition, TensorSpec, ops, parse
from tilefuse.fusion.text.parser import callable_ops

DTYPES = {dtype.numpy: dtype for dtype in DataType}
SAMPLE = (Path(__file__).parent / "version_1.fuse").read_text()
PIECES = re.findall(r'#.*|"[^"]*"|\w+|\s+|.', SAMPLE)
VALUES = [
    "x",
    "m",
    "i",
    "s",
    "M",
    "0",
    "1",
    "-1",
    "3",
    "2.5",
    "nan",
    "True",
    "None",
    '"a"',
    "f16",
    "...",
    ":",
]
VALUES += ["()", "(0, 1)", "(x, x)", "(M, -1)", "((1, 1), (0, 2))", "complex(1, 1)", "18446744073709551615"]


def define(function, inputs, is_symbolic):
    with FusionDefinition() as fd:
        values = [
            fd.define_tensor([-1 if is_symbolic and n > 1 else n for n in a.shape], dtype=DTYPES[a.dtype])
            if isinstance(a, np.ndarray)
            else fd.define_scalar()
            for a in inputs
        ]
        for result in function(*values):
            fd.add_output(result)
    return fd


def traced(fd, inputs):
    """The primitive ops that the definition becomes for these inputs."""
    source = fd._source
    bound = fd._dispatcher(inputs, {})._bind(source.adapt([inputs], {}), {}, None)
    return str(bound.trace.variant().fusion)


def test_every_op_parses_back_and_is_in_the_manual():
    fd = parse((Path(__file__).parent / "every_op.fuse").read_text())
    printed, manual = str(fd), (Path(__file__).parents[3] / "docs/ops.md").read_text()
    assert [name for name in ops.__all__ if f" {name}(" not in printed] == [], "call it in every_op.fuse"
    assert [name for name in ops.__all__ if f"`{name}`" not in manual] == [], "list it in docs/ops.md"
    again = parse(printed)
    assert str(again) == printed
    inputs = [
        0.5 if x.shape is None else TensorSpec([5 if n == "M" else n for n in x.shape], x.dtype)
        for x in fd._listing.inputs
    ]
    assert traced(again, inputs) == traced(fd, inputs)


@settings(max_examples=60)
@given(st.lists(st.integers(0, 2**32), min_size=2, max_size=10), st.booleans())
def test_a_random_fusion_parses_back_to_the_same_graph(seeds, is_symbolic):
    function, inputs, _, _ = random_fusions.load(random_fusions.script(seeds))
    try:
        fd = define(function, inputs, is_symbolic)
        graph = traced(fd, inputs)
    except DefinitionError:  # it needs to know a size
        fd = define(function, inputs, False)
        graph = traced(fd, inputs)
    again = parse(str(fd))
    assert str(again) == str(fd)
    assert traced(again, inputs) == graph


def parses_or_is_refused(text):
    try:
        fd = parse(text)
    except DefinitionError as error:
        assert re.match(r"<text>:[1-9]\d*:[1-9]\d*: ", str(error))
    else:
        assert str(parse(str(fd))) == str(fd)


REPLACEMENTS = st.sampled_from(["", *PIECES, *VALUES]) | st.text(max_size=3)


@settings(max_examples=200)
@given(st.lists(st.tuples(st.integers(0, len(PIECES) - 1), REPLACEMENTS), min_size=1, max_size=3))
def test_a_damaged_file_gives_a_fusion_or_a_definition_error(edits):
    parses_or_is_refused("".join(dict(edits).get(n, piece) for n, piece in enumerate(PIECES)))


@settings(max_examples=200)
@given(
    st.text() | st.lists(REPLACEMENTS).map("".join) | st.integers(0, len(SAMPLE)).map(lambda n: SAMPLE[:n])
)
def test_any_text_gives_a_fusion_or_a_definition_error(text):
    parses_or_is_refused(text)


@settings(max_examples=500)
@given(st.sampled_from(callable_ops()), st.lists(st.sampled_from(VALUES), max_size=3), st.sampled_from("xmi"))
def test_an_op_with_any_arguments_gives_a_fusion_or_a_definition_error(name, arguments, first):
    head = "input x: f32[M, 4]\ninput m: f16[2, 4, 4, 4]\ninput i: i32[4]\ninput s: f32\n"
    parses_or_is_refused(f"{head}y = {name}({', '.join([first, *arguments])})\noutput x")
