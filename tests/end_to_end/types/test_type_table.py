"""Runs the table of docs/types.md: every type, on every architecture, in every operation."""

import itertools
import os
import re
from pathlib import Path

import numpy as np
import pytest
import typed
from kernels import ARCHS, integers
from typed import channels_last, sums_type, values

import tilefuse
from tilefuse import MatmulParams, ops

M, N, K = 48, 32, 96
IMAGE, FILTERS, RESULT = (2, 64, 5, 4), (64, 64, 2, 3), (2, 64, 3, 2)
GEOMETRY = {"stride": 2, "padding": 1}
SPLITS = [
    MatmulParams(split_k=3, split_k_mode="serial"),
    MatmulParams(split_k=3, split_k_mode="parallel"),
    MatmulParams(split_k_mode="stream"),
]


def table():
    text = (Path(__file__).parents[3] / "docs/types.md").read_text()
    lines = text[text.index("| Operands | `arch` |") :].partition("\n\n")[0].splitlines()
    header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return [dict(zip(header, row, strict=True)) for row in rows], header[3:]


def cases():
    """A card runs every pair of types in every cell. The simulator is slow, so by default it takes the pairs
    in turn, each operation of a type on one architecture, and one cell of those that other tests cover."""
    rows, operations = table()
    for number, row in enumerate(rows):
        names, archs = row["Operands"].split(", "), row["`arch`"].split(", ")
        mixes = names[0] not in ("f16", "c64")
        pairs = [(a, b) for a, b in itertools.product(names, names) if a == b or mixes]
        for arch, (place, operation) in itertools.product(archs, enumerate(operations)):
            is_its_turn = arch == ARCHS[(place + len(names[0])) % 2] and names[0] not in ("f16", "f32", "c64")
            is_sampled = is_its_turn or (arch == archs[0] and operation == "TN")
            for nth, pair in enumerate(pairs):
                turn = number + place + nth
                case = (pair, arch, row["Instruction"], operation, row[operation], turn)
                name = "-".join([*pair, arch, operation])
                yield pytest.param("cuda", *case, id=f"cuda-{name}", marks=pytest.mark.gpu)
                if turn % len(pairs) == 0 and (is_sampled or os.environ.get("TILEFUSE_TEST_EVERY_CASE")):
                    yield pytest.param("sim", *case, id=f"sim-{name}")


def wide(array):
    return array.astype(complex if array.dtype.kind == "c" else float)


def problem(operation, first, second):
    """The product, its operands, and its exact value."""
    dtype = sums_type(first)
    if operation in ("conv", "dgrad", "wgrad"):
        shapes = {"conv": (IMAGE, FILTERS), "dgrad": (RESULT, FILTERS), "wgrad": (IMAGE, RESULT)}[operation]
        more = {"conv": [], "dgrad": [IMAGE], "wgrad": [FILTERS]}[operation]
        function = {"conv": ops.conv, "dgrad": ops.conv_dgrad, "wgrad": ops.conv_wgrad}[operation]
        a, b = (
            channels_last(values(shape, name)) for shape, name in zip(shapes, (first, second), strict=True)
        )
        exact = getattr(typed, operation)(wide(a), wide(b), *more, *GEOMETRY.values())
        return lambda a, b: function(a, b, *more, **GEOMETRY, out_dtype=dtype), a, b, exact
    k = 6144 // typed.TYPES[first].bits + 32 if operation == "split-K" else K
    a, b = values((M, k), first), values((N, k), second).T
    a = np.asfortranarray(a) if operation[0] == "N" else a
    b = np.ascontiguousarray(b) if operation[1] == "T" else b
    return lambda a, b: ops.matmul(a, b, out_dtype=dtype), a, b, wide(a) @ wide(b)


@pytest.mark.parametrize(("device", "pair", "arch", "instruction", "operation", "copies", "turn"), [*cases()])
def test_cell(device, pair, arch, instruction, operation, copies, turn):
    product, a, b, exact = problem(operation, *pair)
    addend = integers(exact.shape[-1:], sums_type(pair[0]).numpy)
    params = SPLITS[turn // 2 % len(SPLITS)] if operation == "split-K" else None
    options = {"device": device, "arch": arch, "params": params, "allow_tf32": pair[0] == "tf32"}
    program = tilefuse.jit(lambda a, b, c: 2 * product(a, b) + c, **options).compile(a, b, addend)
    np.testing.assert_array_equal(program(a, b, addend), 2 * exact + addend)

    adds_splits = any(re.search(r"_parallel\d", kernel.name) for kernel in program.kernels)
    *before, kernel = program.kernels[: -1 if adds_splits else None]
    assert str(len(before)) in copies.split("-")
    if named := re.match(r"`(.*?)` (k\d+)", instruction):
        mnemonic = (re.search(rf"and `([\w.]+)` for `{operation}`", instruction) or named)[1]
        assert re.search(rf"\b{mnemonic}[a-z_.]*\.m\d+n\d+{named[2]}\.", kernel.cuda_code)
    else:
        assert "_fma_" in kernel.name
