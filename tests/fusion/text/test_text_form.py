"""What a text means, and that a printed fusion parses back."""

import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tilefuse
from tilefuse import DataType, FusionDefinition, InputError, MatmulParams, TensorSpec, ops, parse
from tilefuse.compiler import Compiler
from tilefuse.fusion.ir.operators import OPS
from tilefuse.fusion.ops.context import op

HERE = Path(__file__).parent
LAYER = 'input x: f16[M, K]\ninput w: f16[N, K]\ny = relu(einsum("mk,nk->mn", x, w))\noutput y\n'
SPECS = [TensorSpec([64, 32], DataType.Half), TensorSpec([16, 32], DataType.Half)]


def test_a_file_of_version_1_keeps_its_meaning(device):
    fd = parse((HERE / "version_1.fuse").read_text())
    random = np.random.default_rng(0)
    x, w = (random.integers(-2, 3, shape).astype(np.float16) for shape in ((5, 8), (16, 8)))
    ids = np.array([4, 0, 0, 2, 1])
    inputs = [x, np.asfortranarray(w), ids, np.array(2, np.float32), 0.5]

    product = x.astype(np.float32) @ w.T
    z, mean = product * 0.5 - 0.5, x.astype(np.float32).mean(1, keepdims=True)
    gelu = mean / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (mean + 0.044715 * mean**3)))
    expected = [np.maximum(product, 0), np.where(z[:, :4] > -1.5, -z[:, :4], -np.inf), z[1:, 4::2, None]]
    expected += [z[ids], mean[:, 0], gelu / math.sqrt(8)]
    for found, wanted in zip(fd.execute(inputs, device=device), expected, strict=True):
        assert found.shape == wanted.shape
        np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=1e-6)
    assert str(parse(str(fd))) == str(fd)


def test_it_prints_one_call_to_a_line():
    assert str(parse(LAYER)) == (
        "version 1\ninput x: f16[M, K]\ninput w: f16[N, K]\n"
        't0 = einsum("mk,nk->mn", x, w)\ny = relu(t0)\noutput y\n'
    )


@pytest.mark.parametrize(
    "variant",
    [
        "\ufeff" + LAYER,
        LAYER.replace("\n", "\r\n"),
        LAYER.replace("\n", "\r"),
        LAYER.replace(" ", "\t"),
        LAYER.replace(" ", "\u00a0"),
        "\n\n" + LAYER.replace("\n", "  \n\t\n    "),
        '# Größe 行列 🙂 ("\n' + LAYER.replace("\n", " # é ] ' \u2028 \x0c x\n"),
        "\ufeff# first\r\nversion 1\r\n" + LAYER.rstrip(),
    ],
)
def test_how_a_file_was_saved_changes_nothing(variant):
    assert str(parse(variant)) == str(parse(LAYER))


def test_params_are_a_default_that_an_option_replaces():
    fd = parse("params stages=3, cta_tile=[64, 64, 64]\n" + LAYER)
    assert "params cta_tile=(64, 64, 64), stages=3\n" in str(fd)
    assert fd.compile(SPECS).kernels[0].params.stages == 3
    assert fd.compile(SPECS, params=MatmulParams(stages=2)).kernels[0].params.stages == 2


def test_names_reach_the_kernel_and_the_errors():
    fd = parse("input größe: f32[Rows]\ninput b: f32[Rows]\ntotal = größe + b\noutput exp(total)")
    code = fd.compile([TensorSpec([8], DataType.Float)] * 2).kernels[0].cuda_code
    assert all(name in code for name in ("grosse", "Rows", "total ="))
    with pytest.raises(InputError, match=r"b has DataType\.Half"):
        fd.compile([TensorSpec([8], DataType.Float), TensorSpec([8], DataType.Half)])


@pytest.mark.parametrize("other", [1, 5])
def test_a_name_stands_for_one_size(other):
    fd = parse("input a: f32[N]\ninput b: f32[N]\noutput a * 2, b * 2")
    fd.execute([np.ones(4, np.float32)] * 2, device="sim")
    with pytest.raises(InputError, match=f"N is {other} in b, but it was 4"):
        fd.execute([np.ones(4, np.float32), np.ones(other, np.float32)], device="sim")


def test_no_word_is_reserved():
    text = (
        "input input: f32[f16]\noutput = input * f16\nrelu = relu(output)\noutput = relu + 1\noutput output"
    )
    for fd in (parse(text), parse(str(parse(text)))):
        assert fd.execute([np.array([-1, 2], np.float32)], device="sim")[0].tolist() == [1, 5]


def test_a_definition_from_python_parses_back_to_the_same_kernels():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, 1, 6], contiguity=[True, None, True], stride_order=[2, 1, 0])
        scale = fd.define_scalar(dtype=DataType.Float)
        assert x.shape[2] > 2  # an answer that Python got is in the calls that follow
        first, _, last = ops.split(x[:, 0], 2, dim=1)
        rows = x.shape[0]
        fd.add_output(
            ops.clamp(first * scale, -0.0, math.inf) / (-rows * 2) + last[1 - rows :: 1][:1] * rows**2
        )
        fd.add_output(x)
    again = parse(str(fd))
    assert str(again) == str(fd)
    inputs = [TensorSpec([7, 1, 6], DataType.Float), 1.0]
    ours, theirs = ([kernel.cuda_code for kernel in f.compile(inputs).kernels] for f in (fd, again))
    assert ours == theirs


def test_a_new_op_needs_no_change_to_the_text_form():
    seen = []

    @op
    def brand_new(x, window, *, mode, flip, dtype):
        seen.append((window, mode, flip, dtype))
        return x + 1, (x * 2, None)

    try:
        with FusionDefinition() as fd:
            x, window = fd.define_tensor([4]), ((1, -2), [3], (), slice(1, None), 1 - 2j, 1e-300)
            fd.add_output(brand_new(x, window, mode='a"\\#\n(é', flip=True, dtype=DataType.Int4)[1][0])
        assert str(parse(str(fd))) == str(fd)
    finally:
        del OPS["brand_new"]
    assert repr(seen[0]) == repr(seen[1])


def test_printing_needs_no_lark():
    script = (
        "import sys, tilefuse, tilefuse.cli\n"
        "with tilefuse.FusionDefinition() as fd: fd.add_output(-fd.define_tensor([2]))\n"
        "assert 'neg(' in str(fd) and 'lark' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=HERE.parents[2], check=True)


def break_the_compiler(monkeypatch):
    monkeypatch.setattr(Compiler, "_lower", lambda self, fusion: {}["lost"])


def reproducer_of(action):
    with pytest.raises(tilefuse.Error, match=r"bug in tilefuse: KeyError\('lost'\)") as caught:
        action()
    assert isinstance(caught.value.__cause__, KeyError)
    return str(caught.value).partition("\n\n")[2]


def test_an_internal_error_prints_the_definition(monkeypatch):
    break_the_compiler(monkeypatch)
    text = reproducer_of(lambda: parse(LAYER).compile(SPECS, arch="sm_80", params=MatmulParams(stages=2)))
    assert text.startswith("# tilefuse compile bug.fuse --arch=sm_80 --sizes=M=64,K=32,N=16\n")
    assert str(parse(text)) == str(parse("params stages=2\n" + LAYER))


def test_a_schedule_that_the_user_had_no_part_in_fails_as_an_internal_error(monkeypatch):
    def refuse(self, fusion):
        raise tilefuse.ScheduleError("No room.")

    monkeypatch.setattr(Compiler, "_lower", refuse)
    with pytest.raises(tilefuse.Error, match=r"bug in tilefuse: No room\. Save this as bug\.fuse"):
        parse(LAYER).compile(SPECS, arch="sm_80")
    with pytest.raises(tilefuse.ScheduleError, match=r"No room\.$"):
        parse(LAYER).compile(SPECS, arch="sm_80", params=MatmulParams(stages=2))


@pytest.mark.parametrize("asks_for_a_size", [False, True])
def test_an_internal_error_prints_a_traced_function(asks_for_a_size, monkeypatch):
    def function(x, scale):
        return {"y": x * scale + (int(x.shape[0]) if asks_for_a_size else x.shape[0])}

    program = tilefuse.jit(function, device="sim").compile(np.ones((2, 2), np.float16), 1.0)
    x = np.arange(6, dtype=np.float32).reshape(2, 3).T
    with monkeypatch.context() as patch:
        break_the_compiler(patch)
        text = reproducer_of(lambda: program(x, 2.0))
    assert f"input x: f32[{'3, 2' if asks_for_a_size else 'n3, n2'}], stride_order=(0, 1)" in text
    np.testing.assert_array_equal(parse(text).execute([x, 2.0], device="sim")[0], x * 2 + 3)


def test_a_fault_in_a_users_schedule_is_not_called_ours():
    with pytest.raises(ZeroDivisionError):
        parse(LAYER).compile(SPECS, schedule=lambda fusion: 1 / 0)


def test_an_integer_past_64_bits_parses_back_as_the_float_that_it_means():
    with FusionDefinition() as fd:
        fd.add_output(fd.define_tensor([-1]) * 10**30)
    assert "mul(inputs_0, 1e+30)" in str(parse(str(fd)))
