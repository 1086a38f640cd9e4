"""PyTorch's forms of the ops, the memory order of their results, and their errors."""

import re

import numpy as np
import pytest
from conv_harness import KINDS, Conv, channels_last, is_channels_last, to_torch, torch
from kernels import F16, assert_exact, integers

import tilefuse
from tilefuse import DataType, DefinitionError, FusionDefinition, TensorSpec, ops

F = torch.nn.functional

FORMS = [
    ("conv1d", (2, 8, 9), (8, 8, 4), {"padding": "same", "dilation": 3}),
    ("conv2d", (8, 6, 5), (8, 4, 3, 2), {"padding": (1, 2), "groups": 2}),
    ("conv3d", (1, 8, 4, 5, 3), (8, 8, 2, 3, 1), {"padding": "valid", "stride": (1, 2, 1)}),
    ("conv_transpose1d", (8, 5), (8, 8, 3), {"stride": 3, "output_padding": 2, "dilation": 2}),
    ("conv_transpose2d", (2, 16, 4, 3), (16, 4, 4, 3), {"stride": 2, "padding": 1, "groups": 2}),
    ("conv_transpose2d", (2, 8, 4, 3), (8, 1, 4, 4), {"stride": 2, "padding": 1, "groups": 8}),
    (
        "conv_transpose3d",
        (1, 8, 2, 3, 2),
        (8, 8, 2, 2, 3),
        {"stride": (2, 1, 2), "output_padding": (1, 0, 1)},
    ),
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("name", "image", "filters", "arguments"), FORMS, ids=[form[0] for form in FORMS])
def test_pytorchs_forms(device, name, image, filters, arguments):
    inputs = (integers(image, F16), integers(filters, F16), integers((8,), F16))
    result = tilefuse.jit(lambda *inputs: getattr(ops, name)(*inputs, **arguments), device=device)(*inputs)
    assert_exact(result, getattr(F, name)(*map(to_torch, inputs), **arguments).numpy())


def test_a_fusion_definition_with_symbolic_sizes(device):
    with FusionDefinition() as fd:
        x, w = (fd.define_tensor([-1] * 4, dtype=DataType.Half) for _ in range(2))
        y = fd.ops.conv2d(x, w, stride=2, padding=1)
        fd.add_output(fd.ops.max_pool2d(y, 2, ceil_mode=True))
        fd.add_output(fd.ops.conv_dgrad(y, w, x.shape, 2, 1))
        fd.add_output(fd.ops.conv_wgrad(x, y, w.shape, 2, 1))
    conv = Conv(2, 8, 16, (6, 5), (3, 2), stride=2, padding=1)
    x, w = conv.operands("fprop", F16)
    pooled, dx, dw = fd.execute([x, w], device=device)
    y = conv.expected("fprop", x, w)
    assert_exact(pooled, F.max_pool2d(to_torch(y), 2, ceil_mode=True).numpy())
    assert_exact(dx, conv.expected("dgrad", y, w))
    assert_exact(dw, conv.expected("wgrad", x, y))
    assert all(map(is_channels_last, (pooled, dx, dw)))


@pytest.mark.parametrize("kind", KINDS)
def test_the_first_operand_decides_the_order(kind):
    conv = Conv(2, 3, 4, (4, 5), (2, 2))
    for orders in [(channels_last, np.ascontiguousarray), (np.ascontiguousarray, channels_last)]:
        operands = conv.operands(kind, np.float32, orders)
        result = conv.compile(kind, operands, device="sim")(*operands)
        assert is_channels_last(result) == (orders[0] is channels_last) != result.flags.c_contiguous


@pytest.mark.parametrize("shape", [(1, 3, 4, 5), (2, 1, 4, 5), (2, 3, 1, 1), (2, 1, 4, 1), (2, 1, 1, 1)])
def test_axes_of_size_one_are_judged_as_in_pytorch(shape):
    layer = tilefuse.jit(lambda x, w: ops.relu(ops.conv2d(x, w, padding=1)), device="sim")
    for memory_format in (torch.contiguous_format, torch.channels_last):
        x, w = torch.empty(shape, memory_format=memory_format).fill_(1), torch.ones(4, shape[1], 2, 2)
        got, expected = layer(x, w), F.conv2d(x, w, padding=1)
        assert got.stride() == expected.stride() and torch.equal(got, expected)


def test_only_what_follows_a_pool_or_a_convolution_keeps_the_order():
    @tilefuse.jit
    def outputs(x, nhwc):
        y = ops.max_pool2d(x * 2, 2)
        kept = [ops.avg_pool2d(y + 1, 2) * 3, ops.max_pool2d(nhwc.permute(0, 3, 1, 2), 2)]
        return kept, [x * 2, y.transpose(2, 3), ops.sum(y, 0, keepdim=True)], ops.max_pool2d(x[0], 2)

    x = channels_last(integers((2, 4, 8, 8), np.float32))
    kept, others, unbatched = outputs.compile(x, np.moveaxis(x, 1, -1), device="sim")(
        x, np.moveaxis(x, 1, -1)
    )
    assert all(map(is_channels_last, kept)) and is_channels_last(unbatched[None])
    assert all(array.flags.c_contiguous for array in others)


def test_dlpack_results_keep_the_order():
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

        def __dlpack__(self): ...

    x = channels_last(integers((2, 4, 4, 6), np.float32))
    result = tilefuse.jit(lambda x: ops.max_pool2d(x, 2), device="sim")(Foreign(x))
    for array in (np.from_dlpack(result), np.asarray(result)):
        assert is_channels_last(array)
        assert_exact(array, F.max_pool2d(to_torch(x), 2).numpy())


X, W, DY = (2, 6, 8, 8), (4, 6, 3, 3), (2, 4, 6, 6)
ERRORS = [
    (ops.conv, [X, (4, 6, 3)], {}, "the input [2, 6, 8, 8] and the filters [4, 6, 3] must be [N, C, ...]"),
    (ops.conv, [X, (4, 5, 3, 3)], {}, "on axis 1, the input has 6 channels, but the filters take 5."),
    (ops.conv, [X, W], {"groups": 2}, "has 6 channels, but the filters take 12 (6 in each of 2 groups)"),
    (ops.conv, [X, (4, 2, 3, 3)], {"groups": 3}, "on axis 0, 4 filters do not divide into 3 groups"),
    (ops.conv, [X, W], {"groups": 0}, "groups must be a positive integer, but it is 0"),
    (ops.conv, [X, W], {"stride": 0}, "stride must be an integer of 1 or more, or 2 of them, but it is 0"),
    (ops.conv, [X, W], {"dilation": (1, 1, 1)}, "dilation must be an integer of 1 or more, or 2 of them"),
    (ops.conv, [X, W], {"dilation": (1, 4)}, "on spatial axis 1, the filter spans 9 and the padded input 8"),
    (ops.conv, [X, (4, 6, 0, 3)], {}, "on spatial axis 0, the filter spans 0 and the padded input 8"),
    (ops.conv, [X, W], {"padding": "full"}, "padding must be an integer, 2 integers or (lower, upper) pairs"),
    (ops.conv, [X, W], {"padding": "same", "stride": 2}, 'padding="same" needs a stride of 1, not [2, 2]'),
    (ops.conv, [X, W, (5,)], {}, "on axis 0, the bias has 5 elements, but the result has 4 channels"),
    (ops.conv, [X, W, (4, 1)], {}, "the bias must have one axis, but its shape is [4, 1]"),
    (ops.conv1d, [X, W], {}, "the input must have 2 or 3 axes, but its shape is [2, 6, 8, 8]"),
    (
        ops.conv_dgrad,
        [DY, W],
        {"input_shape": (2, 6, 8, 9)},
        "on axis 3, dy has 6 elements, but the result has 7",
    ),
    (
        ops.conv_wgrad,
        [X, DY[1:]],
        {"weight_shape": W},
        "dy is [4, 6, 6], but the convolution's result is [2, 4, 6, 6]",
    ),
    (ops.conv_transpose2d, [X, W], {}, "on axis 1, the input has 6 channels, but the filters take 4"),
    (ops.conv_transpose2d, [DY, W], {"output_padding": 1}, "output_padding 1 must be less than the stride 1"),
    (ops.conv_transpose2d, [DY, W], {"padding": 4}, "axis 0, a padding of 4 leaves nothing of 8 elements"),
    (
        ops.max_pool,
        [(4, 4)],
        {"kernel_size": 2},
        "the input [4, 4] must be [N, C, ...], with 1, 2 or 3 spatial",
    ),
    (
        ops.max_pool2d,
        [X],
        {"kernel_size": (2, 9)},
        "on spatial axis 1, the filter spans 9 and the padded input 8",
    ),
    (
        ops.max_pool2d,
        [X],
        {"kernel_size": 3, "padding": 2},
        "[2, 2] must be from 0 to half of the window's 3",
    ),
    (ops.avg_pool2d, [X], {"kernel_size": 2, "divisor_override": 0}, "must be an integer other than 0"),
    (
        ops.adaptive_avg_pool2d,
        [X],
        {"output_size": (4, 3)},
        "axis 1, the output size 3 must divide the input's 8",
    ),
]


@pytest.mark.parametrize(("op", "shapes", "arguments", "message"), ERRORS, ids=[e[3][:40] for e in ERRORS])
def test_errors(op, shapes, arguments, message):
    specs = [TensorSpec(shape, DataType.Half) for shape in shapes]
    with pytest.raises(DefinitionError, match=re.escape(message)):
        tilefuse.jit(lambda *inputs: op(*inputs, **arguments)).compile(*specs, device="sim")


@pytest.mark.parametrize("name", ["conv1d", "conv_transpose1d"])
def test_a_declared_image_under_a_filter_of_symbolic_size(device, name):
    x, w = integers((2, 8, 9), F16), integers((8, 8, 3), F16)
    y = getattr(F, name)(to_torch(x), to_torch(w)).numpy().astype(F16)
    with FusionDefinition() as fd:
        image, filters, residual = (
            fd.define_tensor(shape, dtype=DataType.Half) for shape in (x.shape, [-1] * 3, y.shape)
        )
        fd.add_output(getattr(ops, name)(image, filters) + residual)
    assert_exact(fd.execute([x, w, y], device=device)[0], 2 * y)
