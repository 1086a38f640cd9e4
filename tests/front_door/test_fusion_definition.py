import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tilefuse import DataType, DefinitionError, FusionDefinition, InputError, TensorSpec

X = np.arange(35, dtype=np.float32).reshape(5, 7)


def negation(shape=(-1, -1), **declared):
    with FusionDefinition() as fd:
        fd.add_output(-fd.define_tensor(shape, **declared))
    return fd


@pytest.fixture
def scaled_sum():
    with FusionDefinition() as fd:
        a, b = fd.define_tensor([-1, -1]), fd.define_tensor([-1, -1])
        scale = fd.define_scalar()
        fd.add_output(fd.ops.mul(a + b, scale) + fd.define_scalar(1.5))
    return fd


def test_one_definition_serves_other_sizes_and_broadcasts(scaled_sum, device):
    for a, b, scale in ((X, X, 2.0), (X.T, X.T[:1], 3), (X[:2], X[:2, :1], np.float32(-1))):
        (result,) = scaled_sum.execute([a, b, scale], device=device)
        assert_array_equal(result, (a + b) * scale + 1.5)


def test_a_program_takes_its_inputs_in_a_list_or_one_by_one(scaled_sum, device):
    spec, out = TensorSpec([5, 7], DataType.Float), np.empty_like(X)
    program = scaled_sum.compile([spec, spec, 1.0], device=device)
    assert_array_equal(program([X, X, 1.0]), [2 * X + 1.5])
    assert program(X, X, 2.0, out=out)[0] is out
    assert_array_equal([out], program.reference(X, X, 2.0))


def test_integer_scalars_are_run_time_inputs(device):
    with FusionDefinition() as fd:
        fd.add_output(fd.define_tensor([-1], dtype=DataType.Int) + fd.define_scalar(dtype=DataType.Int))
    for shift in (3, 2**60 + 1):
        assert_array_equal(fd.execute([np.arange(5), shift], device=device), [np.arange(5) + shift])
    for wrong in (0.5, 2**63):
        with pytest.raises(InputError, match=r"inputs\[1\] is"):
            fd.execute([np.arange(5), wrong], device=device)


@pytest.mark.parametrize(
    "declared, x",
    [
        ({"contiguity": True}, X.T),
        ({"contiguity": [False, True]}, X[:, :4]),
        ({"contiguity": [True, True], "stride_order": [0, 1]}, X.T),
        ({"shape": [5, 1], "contiguity": [False, None], "stride_order": [1, 0]}, X[:, 2:3]),
    ],
)
def test_inputs_that_match_their_declaration(declared, x):
    assert_array_equal(negation(**declared).execute([x], device="sim"), [-x])


@pytest.mark.parametrize(
    "declared, x, message",
    [
        ({"dtype": DataType.Half}, X, "has DataType.Float, but it was defined with DataType.Half"),
        ({"shape": [-1]}, X, r"has shape \[5, 7\], but it was defined with \[-1\]"),
        ({"shape": [-1, 8]}, X, r"defined with \[-1, 8\]"),
        ({"shape": [1, -1]}, X, r"defined with \[1, -1\]"),
        ({"contiguity": True}, X[:, :4], "stride 0 must be 4"),
        ({"stride_order": [1, 0]}, X.T, r"strides \[1, 7\], but it was defined with stride_order=\[1, 0\]"),
        ({}, 2.0, "is a float, but it was defined as a tensor"),
        ({}, [[1.0]], "is a list, but it was defined as a tensor"),
    ],
)
def test_what_is_declared_is_checked(declared, x, message):
    with pytest.raises(InputError, match=rf"inputs\[0\] .*{message}"):
        negation(**declared).execute([x], device="sim")


def test_inputs_that_do_not_fit_together(scaled_sum):
    with pytest.raises(InputError, match=r"inputs\[0\] is f32\[5, 7\], inputs\[1\] is f32\[7, 5\]"):
        scaled_sum.execute([X, X.T, 1.0], device="sim")
    with pytest.raises(InputError, match="has 3 input"):
        scaled_sum.execute([X, X], device="sim")
    with pytest.raises(InputError, match="Pass a list"):
        scaled_sum.execute(X, device="sim")


@pytest.mark.parametrize(
    "declared",
    [{"shape": [-2]}, {"shape": 4}, {"dtype": np.float32}, {"contiguity": [True]}, {"stride_order": [1, 1]}],
)
def test_a_wrong_declaration_names_its_line(declared):
    with pytest.raises(DefinitionError, match=r"test_fusion_definition.py:\d+: define_tensor"):
        negation(**declared)


def test_a_definition_has_one_block_and_an_output():
    with FusionDefinition() as fd:
        fd.define_tensor([-1])
        with pytest.raises(DefinitionError, match="not finished"):
            fd.execute([X[0]])
    with pytest.raises(DefinitionError, match="no outputs"):
        fd.execute([X[0]])
    with pytest.raises(DefinitionError, match="inside the `with"):
        fd.define_tensor([-1])
    with pytest.raises(DefinitionError, match="one `with` block"), fd:
        pass
