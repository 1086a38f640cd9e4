"""Products of every number type beside PyTorch's, and ResNet-50 in int8 beside cuDNN's bf16. On a GPU:

python -m benchmarks.types [--rows e4m3 int8 ...] [--layers 1 7 ...] [--tune]
"""

import argparse
import itertools
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch

import tilefuse
from benchmarks.conv import read_rows
from benchmarks.timing import copies, race, randn
from tilefuse import DataType, ops

GROUP = 128  # elements along K that share a scale
RESNET_TARGET = 1.6


@dataclass(frozen=True)
class Work:
    """`make(m, n, k)` gives the arguments of `ours`, those of `peer`, and the exact result as a function."""

    size: tuple[int, int, int]
    target: float | None
    make: Callable
    ours: Callable
    peer: Callable
    tolerance: float = 5e-3
    options: dict = field(default_factory=dict)


def integers(*shape, low=-128, high=128, dtype=torch.int8):
    return torch.randint(low, high, shape, device="cuda", dtype=dtype)


def scales(*shape):
    return torch.rand(*shape, device="cuda") + 0.5


def plain(dtype):
    def make(m, n, k):
        x, w = (torch.randn(rows, k, device="cuda", dtype=dtype) for rows in (m, n))
        wide = torch.promote_types(dtype, torch.float64)
        return (x, w), (x, w), lambda: x.to(wide) @ w.to(wide).T

    return make


def int8(m, n, k):
    x, w = integers(m, k), integers(n, k)
    return (x, w), (x, w), lambda: x.double() @ w.double().T


def e4m3(m, n, k):
    x, w = (randn(rows, k).to(torch.float8_e4m3fn) for rows in (m, n))
    inputs = x, w, scales(m, 1), scales(1, n)
    return inputs, inputs, lambda: x.double() @ w.double().T * inputs[2] * inputs[3]


def e4m3_in_blocks(m, n, k):
    """The scales lie in memory as the peer requires."""
    x, w, *_ = e4m3(m, n, k)[0]
    of_x, of_w = scales(k // GROUP, m).T, scales(n // GROUP, k // GROUP)

    def exact():
        weights = w.double() * of_w.repeat_interleave(GROUP, 0).repeat_interleave(GROUP, 1)
        return (x.double() * of_x.repeat_interleave(GROUP, 1)) @ weights.T

    return (x, w, of_x, of_w.T), (x, w, of_x, of_w.T), exact


def int4_weights(m, n, k, *, peer_is_packed, in_words):
    x, w, scale = randn(m, k), integers(n, k, low=-8, high=8), (scales(n, k // GROUP) / 64).bfloat16()
    weights = w.bfloat16() * scale.repeat_interleave(GROUP, 1)
    theirs = x, weights
    if peer_is_packed:
        biased = (w + 8).to(torch.uint8)
        tiles = torch._convert_weight_to_int4pack(biased[:, ::2] << 4 | biased[:, 1::2], 8)
        theirs = x, tiles, GROUP, torch.stack([scale.T, torch.zeros_like(scale.T)], -1).contiguous()
    packed = tilefuse.jit(ops.pack_words)(tilefuse.pack(w)) if in_words else tilefuse.pack(w)
    return (x, packed, scale), theirs, lambda: x.double() @ weights.double().T


def product(x, w):
    return x @ w.T


def with_tf32(x, w):
    torch.backends.cuda.matmul.allow_tf32 = True
    result = x @ w.T
    torch.backends.cuda.matmul.allow_tf32 = False
    return result


def scaled(*, fast):
    """Our function and the peer's."""

    def ours(x, w, *scales):
        return ops.scaled_mm(x, w.T, *scales, out_dtype=DataType.BFloat16, use_fast_accum=fast)

    def peer(x, w, *scales):
        return torch._scaled_mm(x, w.T, *scales, out_dtype=torch.bfloat16, use_fast_accum=fast)

    return ours, peer


def dequantized(x, w, scale):
    w = ops.unpack_words(w, x.dtype) if w.dtype is DataType.Int32 else ops.cast(w, x.dtype)
    groups = w.reshape(w.shape[0], -1, GROUP)
    return x @ (groups * scale[:, :, None]).reshape(w.shape).T


LARGE, MEDIUM = (8192,) * 3, (4096,) * 3
ROWS = {
    "e4m3": Work(LARGE, 1.0, e4m3, *scaled(fast=False)),
    "e4m3-fast": Work(LARGE, None, e4m3, *scaled(fast=True), 1e-2),
    "e4m3-blocks": Work(LARGE, 1.0, e4m3_in_blocks, *scaled(fast=False)),
    "int8": Work(LARGE, 1.25, int8, product, lambda x, w: torch._int_mm(x, w.T), 0),
    "tf32": Work(MEDIUM, 0.95, plain(torch.float32), product, with_tf32, 2e-3, {"allow_tf32": True}),
    "float32": Work(MEDIUM, 0.9, plain(torch.float32), product, product, 1e-5),
    "float64": Work(MEDIUM, 0.9, plain(torch.float64), product, product, 1e-13),
    "complex64": Work(MEDIUM, 0.85, plain(torch.complex64), product, product, 1e-5),
}
for form, rows in itertools.product(("words", "bytes"), (1, 16)):
    ROWS[f"int4-{form}-{rows}"] = Work(
        (rows, 14336, 4096),
        (1.4 if rows == 1 else 2.4) if form == "words" else None,
        partial(int4_weights, peer_is_packed=rows == 1, in_words=form == "words"),
        dequantized,
        torch._weight_int4pack_mm if rows == 1 else product,
    )


def check_against(got, exact, tolerance):
    """In the precision of the exact result, so that a tolerance of 0 means equality."""
    error = ((got.to(exact.dtype) - exact).norm() / exact.norm()).item()
    if not error <= tolerance:
        raise SystemExit(f"wrong result: the relative L2 error is {error:.2e}")


def kernel_names(function, inputs):
    return " + ".join(kernel.name for kernel in function.compile(*inputs).kernels)


def time_row(name, args):
    work = ROWS[name]
    m, n, k = work.size
    sets = [work.make(m, n, k)]
    nbytes = sum((x.data if isinstance(x, tilefuse.Packed) else x).nbytes for x in sets[0][0])
    sets += [work.make(m, n, k) for _ in range(copies(nbytes) - 1)]
    ours = tilefuse.jit(work.ours, arch=args.arch, tune=args.tune, **work.options)
    inputs, theirs, exact = sets[0]
    check_against(ours(*inputs), exact(), work.tolerance)
    check_against(work.peer(*theirs), exact(), work.tolerance)
    rivals = {
        "ours": [partial(ours, *s[0]) for s in sets],
        "peer": [partial(work.peer, *s[1]) for s in sets],
    }
    times = race(rivals, 2 * m * n * k, nbytes, turns=args.turns, replays=args.replays)
    print(
        f"{name:16} {m}x{n}x{k} peer {times['peer']:7.1f} ours {times['ours']:7.1f} "
        f"x{times['peer'] / times['ours']:.3f} (target {work.target}) {kernel_names(ours, inputs)}",
        flush=True,
    )


def requantized(row, x, w, scale, bias):
    sums = ops.conv2d(x, w, None, row.stride, row.pad)
    return ops.cast(ops.round(sums * scale[:, None, None] + bias[:, None, None]), DataType.Int8)


def quantized_operands(row):
    """With scales that leave a few results in a thousand saturated."""
    scale = scales(row.k) * 40 / (74**2 * (row.c * row.r * row.s) ** 0.5)
    return (*row.operands(integers), scale, scales(row.k))


def check_layer(row, got, x, w, scale, bias):
    """The first and the last images, against float64. Only a sum close to a tie may round the other way."""
    for images in (slice(2), slice(-2, None)):
        sums = torch.conv2d(x[images].double(), w.double(), None, row.stride, row.pad)
        exact = (sums * scale[:, None, None] + bias[:, None, None]).clamp(-128, 127)
        if not (got[images] - exact).abs().max() < 0.5001:
            raise SystemExit("wrong result")


def time_layer(row, args):
    """cuDNN's time in bf16, with no epilogue, over ours in int8 with a requantizing one."""
    sets = [quantized_operands(row) for _ in range(copies(row.nbytes // 2))]
    theirs = [row.operands(randn) for _ in range(copies(row.nbytes))]
    ours = tilefuse.jit(lambda *inputs: requantized(row, *inputs), arch=args.arch, tune=args.tune)
    check_layer(row, ours(*sets[0]), *sets[0])
    rivals = {"ours": [partial(ours, *s) for s in sets], "peer": [partial(row.eager(), *s) for s in theirs]}
    times = race(rivals, row.flops, row.nbytes, turns=args.turns, replays=args.replays)
    ratio = times["peer"] / times["ours"]
    print(
        f"layer {row.layer:>2} bf16 cuDNN {times['peer']:6.1f} int8 ours {times['ours']:6.1f} x{ratio:.3f}",
        kernel_names(ours, sets[0]),
        flush=True,
    )
    return ratio


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    layers = [*map(str, range(1, 20))]
    parser.add_argument("--rows", nargs="*", choices=ROWS, default=list(ROWS))
    parser.add_argument("--layers", nargs="*", choices=layers, default=layers)
    parser.add_argument("--arch")
    parser.add_argument("--tune", action="store_true", help="time the tuner's choice")
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--replays", type=int, default=5, help="of 2 ms or one call each, in a turn")
    args = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    print(torch.cuda.get_device_name(), "- microseconds, and the peer's time over ours")
    failed = []
    for name in args.rows:
        try:
            time_row(name, args)
        except (SystemExit, tilefuse.Error) as error:  # the other rows are still worth timing
            print(f"{name:16} FAILED: {error}", flush=True)
            failed.append(name)
    if args.layers:
        mean = statistics.geometric_mean(time_layer(row, args) for row in read_rows(["fprop"], args.layers))
        print(f"geometric mean of {len(args.layers)} layers x{mean:.3f} (target {RESNET_TARGET})")
    if failed:
        raise SystemExit(f"{', '.join(failed)} failed")


if __name__ == "__main__":
    main()
