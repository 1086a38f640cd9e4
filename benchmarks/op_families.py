"""Ordinary ops, with shapes that a seeded generator draws from the families of real models."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.shapes import LAYERS, log_uniform

# Channels and sides of the stages of ResNet, ConvNeXt, MobileNet, a UNet and an image decoder.
STAGES = [
    *[(64, 56), (128, 28), (256, 14), (512, 7), (256, 56), (1024, 14)],
    *[(96, 56), (192, 28), (384, 14), (768, 7)],
    *[(32, 112), (144, 56), (24, 56), (576, 14)],
    *[(320, 64), (640, 32), (1280, 16), (128, 256), (64, 128)],
]
WORDS = [1000, 30522, 32000, 50257, 128256, 151936]


@dataclass
class Input:
    shape: tuple
    high: int | None = None  # it holds integers under this bound
    is_channels_last: bool = False
    is_trained: bool = True
    scale: float = 1.0

    def make(self, dtype, device):
        if self.high is not None:
            return torch.randint(self.high, self.shape, device=device)
        x = (torch.randn(self.shape, device=device) * self.scale).to(dtype)
        return x.movedim(1, -1).contiguous().movedim(-1, 1) if self.is_channels_last else x

    def __str__(self):
        return "x".join(map(str, self.shape)) + "(cl)" * self.is_channels_last


@dataclass
class Case:
    name: str
    function: Callable
    inputs: list
    dtype: torch.dtype = torch.bfloat16
    has_backward: bool = False

    def __str__(self):
        inputs = " ".join(map(str, self.inputs[:2])) + f" of {len(self.inputs)}" * (len(self.inputs) > 3)
        return f"{self.name} {inputs} {str(self.dtype)[6:]}" + " +grad" * self.has_backward


def weight(*shape, like=None):
    terms = torch.Size(shape[1:]).numel()
    return Input(shape, is_channels_last=bool(like and like.is_channels_last), scale=terms**-0.5)


def tokens(rng, width=None):
    width = width or rng.choice(LAYERS)[0]
    length = rng.choice([77, 128, 197, 512, 1024, 1500, 2048])
    return Input((max(1, log_uniform(rng, 2**19, 2**26) // (length * width)), length, width))


def images(rng, stage=None):
    channels, side = stage or rng.choice(STAGES)
    batch = max(1, min(256, log_uniform(rng, 2**21, 2**26) // (channels * side * side)))
    return Input((batch, channels, side, side), is_channels_last=rng.random() < 0.5)


def one_of(rng, **choices):
    return rng.choice(list(choices.items()))


def linear(rng):
    width, hidden, *_ = rng.choice(LAYERS[:8])
    k, n = rng.choice([(width, hidden), (hidden, width), (width, width), (width, 1000), (width, 2)])
    return Case("linear", F.linear, [tokens(rng, k), weight(n, k), Input((n,))])


def batched_product(rng):
    m, k = rng.choice([(32, 32), (49, 32), (27, 128), (197, 64), (512, 64), (1024, 128), (16, 16), (64, 64)])
    batch = max(1, log_uniform(rng, 2**21, 2**25) // (m * max(m, k)))
    if rng.random() < 0.5:
        return Case("bmm", torch.bmm, [Input((batch, m, m)), Input((batch, m, k))])
    return Case("bmm.mT", lambda a, b: a @ b.mT, [Input((batch, m, k)), Input((batch, m, k))])


def convolution(rng):
    x = images(rng)
    c, (taps, stride) = x.shape[1], rng.choice([(1, 1), (3, 1), (3, 1), (3, 2), (1, 2), (2, 2)])
    w = weight(rng.choice([c, c, 2 * c, max(8, c // 4)]), c, taps, taps, like=x)
    return Case(f"conv/{stride}", partial(F.conv2d, stride=stride, padding=(taps - 1) // 2), [x, w])


def outer_convolution(rng):
    """A network's first or last."""
    if rng.random() < 0.3:
        x = images(rng, rng.choice([(128, 256), (320, 64), (64, 128)]))
        w = weight(rng.choice([1, 3, 4]), x.shape[1], 3, 3, like=x)
        return Case("conv/1", partial(F.conv2d, padding=1), [x, w])
    filters, taps, stride = rng.choice([(64, 7, 2), (32, 3, 2), (96, 4, 4), (768, 16, 16), (64, 3, 1)])
    x = Input((rng.choice([16, 32, 64]), 3, 224, 224), None, rng.random() < 0.5, is_trained=False)
    function = partial(F.conv2d, stride=stride, padding=taps // 2 * (taps % 2))
    return Case(f"conv/{stride}", function, [x, weight(filters, 3, taps, taps, like=x)])


def grouped_convolution(rng):
    x = images(rng, rng.choice([stage for stage in STAGES if stage[0] % 32 == 0]))
    c = x.shape[1]
    groups, taps = rng.choice([(32, 3), (c // 16, 3), (c, 3), (c, 5), (c, 7)])
    function = partial(F.conv2d, padding=taps // 2, groups=groups)
    return Case("conv", function, [x, weight(c, c // groups, taps, taps, like=x)])


def other_convolution(rng):
    x, batch = images(rng, rng.choice(STAGES[1:4])), rng.choice([4, 8, 16])
    c, clip = x.shape[1], Input((batch, 64, 8, 28, 28), is_channels_last=x.is_channels_last)
    name, (function, *inputs) = one_of(
        rng,
        transposed=(partial(F.conv_transpose2d, stride=2, padding=1), x, weight(c, c // 2, 4, 4, like=x)),
        speech=(partial(F.conv1d, padding=1), Input((batch, 80, 3000)), weight(512, 80, 3)),
        causal=(partial(F.conv1d, padding=3, groups=1536), Input((batch, 1536, 1024)), weight(1536, 1, 4)),
        video=(partial(F.conv3d, padding=1), clip, weight(64, 64, 3, 3, 3, like=clip)),
    )
    return Case(f"conv.{name}", function, inputs)


def row_norm(rng):
    x = tokens(rng, rng.choice([None, None, 64, 96, 128, 320]))
    width = x.shape[-1:]
    if rng.random() < 0.5:
        return Case("rms_norm", lambda x, w: F.rms_norm(x, width, w, 1e-6), [x, Input(width)])
    return Case("layer_norm", lambda x, w, b: F.layer_norm(x, width, w, b), [x, Input(width), Input(width)])


def image_norm(rng):
    x = images(rng)
    name, function = one_of(
        rng,
        batch_norm=lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
        group_norm=lambda x, w, b: F.group_norm(x, 32 if x.shape[1] % 32 == 0 else 8, w, b),
        instance_norm=lambda x, w, b: F.instance_norm(x, weight=w, bias=b),
    )
    return Case(name, function, [x, Input(x.shape[1:2]), Input(x.shape[1:2])])


def softmax(rng):
    name, function = one_of(rng, softmax=F.softmax, log_softmax=F.log_softmax)
    if rng.random() < 0.25:
        return Case(f"{name}.1", partial(function, dim=1), [images(rng, (rng.choice([19, 21, 150]), 128))])
    return Case(
        name, partial(function, dim=-1), [tokens(rng, rng.choice([8, 49, 64, 197, 1024, *WORDS[:4]]))]
    )


def loss(rng):
    words = rng.choice(WORDS)
    rows = log_uniform(rng, 2**22, 2**27) // words
    if rng.random() < 0.6:
        return Case("cross_entropy", F.cross_entropy, [Input((rows, words)), Input((rows,), words)])
    name, function = one_of(rng, mse=F.mse_loss, l1=F.smooth_l1_loss, bce=F.binary_cross_entropy_with_logits)
    x = images(rng)
    return Case(name, function, [x, Input(x.shape, None, x.is_channels_last, is_trained=False)])


def activation(rng):
    name, function = one_of(
        rng,
        gelu=F.gelu,
        gelu_tanh=partial(F.gelu, approximate="tanh"),
        silu=F.silu,
        relu=F.relu,
        tanh=torch.tanh,
        hardswish=F.hardswish,
        softplus=F.softplus,
        mish=F.mish,
        sin=torch.sin,
    )
    return Case(name, function, [rng.choice([tokens, images])(rng)])


def arithmetic(rng):
    x = rng.choice([tokens, images])(rng)
    name, function = one_of(rng, add=torch.add, mul=torch.mul, maximum=torch.maximum)
    other = tuple(size if rng.random() < 0.6 else 1 for size in x.shape)
    return Case(name, function, [x, Input(other, None, x.is_channels_last)])


def reduction(rng):
    x = rng.choice([tokens, images, partial(tokens, width=rng.choice([2, 3, 4, 10, 27]))])(rng)
    dims = rng.choice([(-1,), (-1,), (1,), (0,), (-2, -1), tuple(range(len(x.shape)))])
    dims = dims if x.shape[dims[0]] > 1 else (-1,)
    name, function = one_of(
        rng, sum=torch.sum, mean=torch.mean, amax=torch.amax, var=torch.var, norm=torch.linalg.vector_norm
    )
    if len(dims) == 1 and rng.random() < 0.2:
        x.is_trained = False
        return Case(f"argmax{list(dims)}", partial(torch.argmax, dim=dims[0]), [x])
    return Case(f"{name}{list(dims)}", partial(function, dim=dims), [x])


def resampling(rng):
    name, function = one_of(
        rng,
        max_pool3=partial(F.max_pool2d, kernel_size=3, stride=2, padding=1),
        max_pool2=partial(F.max_pool2d, kernel_size=2),
        avg_pool2=partial(F.avg_pool2d, kernel_size=2),
        avg_pool3=partial(F.avg_pool2d, kernel_size=3, stride=1, padding=1),
        global_pool=partial(F.adaptive_avg_pool2d, output_size=1),
        adaptive_pool=partial(F.adaptive_avg_pool2d, output_size=6),
        nearest=partial(F.interpolate, scale_factor=2),
        bilinear=partial(F.interpolate, scale_factor=2, mode="bilinear"),
        pixel_shuffle=partial(F.pixel_shuffle, upscale_factor=2),
    )
    return Case(name, function, [images(rng)])


def image_copy(rng):
    name, function = one_of(
        rng,
        pad=partial(F.pad, pad=(1, 1, 1, 1)),
        reflect=partial(F.pad, pad=(3, 3, 3, 3), mode="reflect"),
        roll=partial(torch.roll, shifts=(-3, -3), dims=(2, 3)),
        flip=partial(torch.flip, dims=(3,)),
        to_tokens=lambda x: x.flatten(2).mT.clone(memory_format=torch.contiguous_format),
        subsample=lambda x: x[:, :, ::2, ::2].clone(),
    )
    return Case(name, function, [images(rng)])


def token_copy(rng):
    name, function = one_of(
        rng,
        to_heads=lambda x: x.unflatten(-1, (-1, 64)).transpose(1, 2).contiguous(),
        transpose=lambda x: x.mT.contiguous(),
        repeat=lambda x: x.repeat_interleave(4, 1),
        cast=lambda x: x.half() if x.dtype is torch.float32 else x.float(),
        tril=torch.tril,
    )
    return Case(name, function, [tokens(rng)])


def joining(rng):
    count, x = rng.choice([2, 2, 3, 4, 8, 13, 26, 48]), rng.choice([tokens, images])(rng)
    dim = rng.choice([0, 1, len(x.shape) - 1])
    shape = tuple(max(1, size // count) if d == dim else size for d, size in enumerate(x.shape))
    name, function = rng.choice([("cat", torch.cat), ("cat", torch.cat), ("stack", torch.stack)])
    return Case(
        f"{name}[{dim}]", lambda *xs: function(xs, dim), [Input(shape, None, x.is_channels_last)] * count
    )


def lookup(rng):
    """Forward only, since the gradient is a scatter."""
    words, x = rng.choice(WORDS[:4]), tokens(rng, rng.choice([64, 768, 2048]))
    if rng.random() < 0.6:
        table = Input((words, x.shape[-1]), is_trained=False)
        return Case("embedding", F.embedding, [Input(x.shape[:2], words), table])
    x.is_trained = False
    return Case("gather", lambda x, i: x.gather(-1, i), [x, Input((*x.shape[:2], 8), x.shape[-1])])


def attention(rng):
    heads, size, is_causal = (
        rng.choice([8, 12, 16, 32]),
        rng.choice([40, 64, 64, 80, 128]),
        rng.random() < 0.5,
    )
    batch, length, _ = tokens(rng, heads * size).shape
    function = partial(F.scaled_dot_product_attention, is_causal=is_causal)
    return Case("attention" + ".causal" * is_causal, function, [Input((batch, heads, length, size))] * 3)


FAMILIES = [
    *[linear, linear, batched_product, attention],
    *[convolution, convolution, outer_convolution, grouped_convolution, other_convolution],
    *[row_norm, image_norm, softmax, loss, activation, arithmetic, reduction, reduction],
    *[resampling, image_copy, token_copy, joining, lookup],
]


def draw(rng, count):
    for n in range(count):
        case = FAMILIES[n % len(FAMILIES)](rng)
        case.dtype = rng.choice([torch.bfloat16, torch.bfloat16, torch.float16, torch.float32, torch.float32])
        case.has_backward = rng.random() < 0.45 and any(x.is_trained and not x.high for x in case.inputs)
        yield case


def weak_spots():
    """Ops that once ran far under eager mode's speed."""

    def conv(shape, filters, groups=1, dtype=torch.bfloat16):
        x = Input(shape, is_channels_last=dtype is torch.bfloat16)
        w = weight(filters, shape[1] // groups, 3, 3, like=x)
        return Case("conv", partial(F.conv2d, padding=1, groups=groups), [x, w], dtype)

    return [
        Case("cat[1]", lambda *xs: torch.cat(xs, 1), [Input((16384, 64))] * 26),
        Case("sum[-1]", partial(torch.sum, dim=-1), [Input((10_000_000, 3))], torch.float32),
        conv((64, 128, 56, 56), 128, dtype=torch.float32),
        conv((128, 256, 28, 28), 256, groups=32),
        conv((4, 128, 512, 512), 3),
        conv((8, 16, 512, 512), 16),
        Case("bmm", torch.bmm, [Input((8192, 32, 32))] * 2),
    ]
