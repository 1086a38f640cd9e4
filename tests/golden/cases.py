"""The fusions whose plans and CUDA are recorded: those of the benchmarks, and random ones."""

import csv
import random
from functools import partial
from pathlib import Path

import random_epilogues
import random_fusions
import random_networks

import tilefuse
from tilefuse import DataType, TensorSpec, ops

WORKLOADS = Path(__file__).parents[2] / "benchmarks" / "workloads"
E4M3, INT8 = DataType.Float8_e4m3fn, DataType.Int8


def bf16(*shape):
    return TensorSpec(shape, DataType.BFloat16)


def f32(*shape):
    return TensorSpec(shape, DataType.Float)


def ids(*shape):
    return TensorSpec(shape, DataType.Int)


def image(n, c, h, w, dtype=DataType.BFloat16):
    return TensorSpec([n, c, h, w], dtype, [h * w * c, 1, w * c, c])


def block(x, gain, wq, wk, wv, wo, gate, up, down):
    normal = ops.rms_norm(x, x.shape[-1:], gain, 1e-5)
    x = x + ((normal @ wq.T) * ops.sigmoid(normal @ wk.T) + normal @ wv.T) @ wo.T
    normal = ops.layer_norm(x, x.shape[-1:], gain)
    return x + (ops.silu(normal @ gate.T) * (normal @ up.T)) @ down.T


def attention(q, k, v):
    return ops.softmax(q @ k.mT * 0.125, -1) @ v


def dequantized(x, w, scale):
    return x @ (w.to(x.dtype).unflatten(1, [-1, 128]) * scale[..., None]).flatten(1).T


def with_column_sums(dy, w, before):
    d = (dy @ w) * ops.sigmoid(before)
    return d, ops.sum(d, 0, dtype=DataType.Float)


X, W = bf16(8192, 768), bf16(3072, 768)
BLOCK = [X, bf16(768), *[bf16(768, 768)] * 4, W, W, bf16(768, 3072)]

# These have a file each in this folder.
GOLDEN = {
    "linear_gelu": (lambda x, w, b: ops.gelu(ops.linear(x, w, b), approximate="tanh"), X, W, bf16(3072)),
    "swiglu": (lambda x, g, u: ops.silu(x @ g.T) * (x @ u.T), X, W, W),
    "unaligned_matmul": (lambda x, w: x @ w, bf16(1000, 333), bf16(333, 512)),
    "loss": (lambda x, w, t: ops.cross_entropy(x @ w.T, t), X, bf16(50304, 768), ids(8192)),
    "convolution": (lambda x, w: ops.conv(x, w, padding=1), image(64, 64, 56, 56), image(64, 64, 3, 3)),
    "max_pool": (lambda x: ops.max_pool2d(ops.relu(x), 3, 2, 1), image(64, 64, 112, 112)),
    "layer_norm": (lambda x, w, b: ops.layer_norm(x, x.shape[-1:], w, b), X, bf16(768), bf16(768)),
    "column_sum": (lambda x: ops.sum(x, 0), bf16(65536, 512)),
    "transpose": (lambda x: x.T, X),
}
NAMED = GOLDEN | {
    "block": (block, *BLOCK),
    "decoding_block": (block, bf16(16, 768), *BLOCK[1:]),
    "attention": (attention, *[bf16(8, 12, 1024, 64)] * 3),
    "residual_norm": (lambda x, w, r: ops.layer_norm(x @ w.T + r, [768]), X, bf16(768, 768), X),
    "norm_linear": (lambda x, w, g: ops.rms_norm(x, [768], g, 1e-6) @ w.T, X, bf16(2304, 768), bf16(768)),
    "column_sums": (with_column_sums, X, bf16(768, 3072), bf16(8192, 3072)),
    "gate_in_one_matrix": (lambda x, w: ops.mul(*(x @ w.T).chunk(2, 1)), X, W),
    "grouped": (ops.grouped_mm, X, bf16(8, 768, 3072), TensorSpec([8], DataType.Int32)),
    "int8_weights": (dequantized, bf16(16, 4096), TensorSpec([4096, 4096], INT8), bf16(4096, 32)),
    "int4_weights": (dequantized, bf16(16, 4096), TensorSpec([4096, 4096], DataType.Int4), bf16(4096, 32)),
    "int4_vector": (dequantized, bf16(1, 4096), TensorSpec([4096, 4096], DataType.Int4), bf16(4096, 32)),
    "int4_product": (lambda a, b: a @ b.T, *[TensorSpec([2048, 2048], DataType.Int4)] * 2),
    "int8_product": (lambda a, b: a @ b.T, *[TensorSpec([4096, 4096], INT8)] * 2),
    "float32_product": (lambda a, b: a @ b.T, f32(4096, 4096), f32(4096, 4096)),
    "float64_product": (lambda a, b: a @ b, *[TensorSpec([2048, 2048], DataType.Double)] * 2),
    "complex_product": (lambda a, b: a @ b.mH, *[TensorSpec([1024, 1024], DataType.ComplexDouble)] * 2),
    "long_sum": (lambda x, w: x.T @ w, bf16(500000, 64), bf16(500000, 64)),
    "softmax": (lambda x: ops.softmax(x, -1), bf16(16384, 8192)),
    "long_softmax": (lambda x: ops.softmax(x, -1), bf16(4, 1000000)),
    "depthwise": (
        lambda x, w: ops.conv(x, w, padding=1, groups=96),
        image(64, 96, 56, 56),
        bf16(96, 1, 3, 3),
    ),
    **{
        f"scaled_{name}": (
            lambda a, b, sa, sb: ops.scaled_mm(a, b.T, sa, sb, out_dtype=DataType.BFloat16),
            *[TensorSpec([4096, 4096], E4M3)] * 2,
            *scales,
        )
        for name, scales in {
            "rows": (f32(4096, 1), f32(1, 4096)),
            "blocks": (f32(4096, 32), f32(32, 32)),
        }.items()
    },
}
TRAINED = ("block", "loss", "convolution", "max_pool", "layer_norm", "attention", "grouped", "depthwise")


def compiled(function, *inputs, **options):
    return [tilefuse.jit(function, device="sim", **options).compile(*inputs)]


def _trained(function, *inputs, **options):
    training = tilefuse.jit(function, device="sim", **options).compile_training(*inputs)
    return [training.forward, training.backward]


def _random(generator, seed, real_sizes):
    rng = random.Random(seed)
    text = generator.script([rng.getrandbits(32) for _ in range(rng.randint(3, 9))], real_sizes=real_sizes)
    function, inputs, out, options = random_fusions.load(text)
    return [tilefuse.jit(function, device="sim", **options).compile(*inputs, out=out)]


def _rows(name):
    with (WORKLOADS / name).open() as file:
        return list(csv.DictReader(file))


def _matmul(row):
    m, n, k = (int(row[side]) for side in "mnk")
    a = TensorSpec([m, k], DataType.BFloat16, [k, 1] if row["layout"][0] == "T" else [1, m])
    return compiled(
        ops.matmul, a, TensorSpec([k, n], DataType.BFloat16, [n, 1] if row["layout"][1] == "T" else [1, k])
    )


def _layer(row):
    n, h, w, c, k, r, s, pad, stride = (int(row[name]) for name in [*"nhwckrs", "pad", "stride"])
    return _trained(
        lambda x, w: ops.conv(x, w, stride=stride, padding=pad), image(n, c, h, w), image(k, c, r, s)
    )


def every_case():
    """By name, a function that gives the case's programs."""
    cases = {}
    for arch in ("sm_90a", "sm_80"):
        cases |= {f"{name}-{arch}": partial(compiled, *case, arch=arch) for name, case in NAMED.items()}
    cases |= {f"{name}-training": partial(_trained, *NAMED[name]) for name in TRAINED}
    cases |= {f"matmul-{row['name']}": partial(_matmul, row) for row in _rows("gemm.csv")}
    cases |= {f"resnet50-{row['layer']}": partial(_layer, row) for row in _rows("resnet50.csv")[::2]}
    for generator in (random_fusions, random_epilogues, random_networks):
        for seed in range(60):
            cases[f"{generator.__name__}-{seed}"] = partial(_random, generator, seed, seed % 2 == 0)
    return cases
