"""Whether fusing ever costs: `fuse="auto"` against `"never"`, on seeded random fusions around large products.

python -m benchmarks.fusing [--seed N] [--count N] [NUMBER ...]

For the regions of whole models, run `python -m benchmarks.models --peers never`.
"""

import argparse
import random
import statistics
from functools import partial

import torch

import tilefuse
from benchmarks.shapes import LAYERS, log_uniform
from benchmarks.timing import card, check, copies, race, randn, side_by_side
from tilefuse import DataType, ops

MARGIN = 1.03


def narrow(x):
    return ops.cast(x, DataType.BFloat16)


# Each takes the tensor, and other inputs by name: one like it, two rows, a column and a wide one.
BEFORE = {
    "": lambda x, new: x,
    "relu": lambda x, new: ops.relu(x),
    "gelu": lambda x, new: ops.gelu(x),
    "scale": lambda x, new: x * new["row"],
    "gate": lambda x, new: ops.silu(x) * new["like"],
    "cast": lambda x, new: narrow(new["wide"]),
    "rms_norm": lambda x, new: ops.rms_norm(x, [x.shape[1]], new["row"]),
    "layer_norm": lambda x, new: ops.layer_norm(x, [x.shape[1]], new["row"], new["bias"]),
    "softmax_gradient": lambda x, new: narrow(new["wide"] - ops.exp(x - 4 - new["column"]) * new["column"]),
}
AFTER = {
    "": lambda y, new: y,
    "bias_gelu": lambda y, new: ops.gelu(y + new["row"]),
    "residual": lambda y, new: y + new["like"],
    "column_sums": lambda y, new: (y, ops.sum(y * new["like"], 0, dtype=DataType.Float)),
    "row_sums": lambda y, new: (y, ops.sum(y * y, 1, dtype=DataType.Float)),
    "layer_norm": lambda y, new: ops.layer_norm(y + new["like"], [y.shape[1]]),
    "softmax": lambda y, new: ops.softmax(y, 1),
    "logsumexp": lambda y, new: (y, ops.logsumexp(y, 1)),
}
PRODUCTS = {
    "forward": lambda x, w, other: x @ w.T,
    "siblings": lambda x, w, other: ops.silu(x @ w.T) * (x @ other.T),
    "transposed": lambda x, w, other: x @ w.T,  # as for a weight's gradient, both are contiguous across K
}


def draw(rng):
    width, hidden, *_ = rng.choice(LAYERS[:12])
    n, k = rng.choice([(width, hidden), (hidden, width), (width, width), (rng.choice([64, 128, 256]), width)])
    m = log_uniform(rng, 512, min(32768, 2e11 / (n * k)), 128)
    return (m, n, k), rng.choice(list(BEFORE)), rng.choice(list(PRODUCTS)), rng.choice(list(AFTER))


def fused(before, product, after, x, w, other, early, late):
    return AFTER[after](PRODUCTS[product](BEFORE[before](x, early), w, other), late)


def make_inputs(m, n, k, is_transposed):
    def matrix(rows, columns, is_transposed, scale=1.0):
        return randn(columns, rows, scale=scale).T if is_transposed else randn(rows, columns, scale=scale)

    def beside(width, is_transposed):
        like, row, bias = matrix(m, width, is_transposed), randn(width), randn(width)
        return {"like": like, "wide": like.float(), "row": row, "bias": bias, "column": randn(m, 1).float()}

    weights = (matrix(n, k, is_transposed, k**-0.5) for _ in range(2))
    return matrix(m, k, is_transposed), *weights, beside(k, is_transposed), beside(n, False)


def measure(args, number):
    """The time with `fuse="auto"` over that with `"never"`, and a line that tells it."""
    rng = random.Random(args.seed)
    (m, n, k), *names = [draw(rng) for _ in range(number + 1)][-1]
    sides = {fuse: tilefuse.jit(partial(fused, *names), fuse=fuse) for fuse in ("auto", "never", "always")}
    sets, nbytes = [make_inputs(m, n, k, names[1] == "transposed")], 2 * (m * k + n * k + m * n)
    kernels = {fuse: [kernel.name for kernel in f.compile(*sets[0]).kernels] for fuse, f in sides.items()}
    with card():
        results = [f(*sets[0]) for f in sides.values()]
        for got, wanted in zip(*(r if isinstance(r, tuple) else [r] for r in results[:2]), strict=True):
            check(got, wanted, 5e-2)
        sets += [make_inputs(m, n, k, names[1] == "transposed") for _ in range(copies(nbytes) - 1)]
        rivals = {fuse: [partial(f, *inputs) for inputs in sets] for fuse, f in sides.items()}
        times = race(rivals, 2 * m * n * k, nbytes, turns=5, replays=2, warm_up=1, seconds=1e-3)
    ratio = 1.0 if kernels["auto"] == kernels["never"] else times["auto"] / times["never"]
    work, listed = " ".join(filter(None, names)), " ".join(f"{fuse} {t:7.1f}" for fuse, t in times.items())
    detail = "".join(f"\n      {name}" for name in kernels["auto"]) * (ratio > MARGIN)
    return ratio, f"{number:3} {f'{m}x{n}x{k}':17} {work:40} {listed}  x{ratio:.3f}{detail}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("numbers", nargs="*", type=int, help="of the fusions to run, as they are printed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--workers", type=int, default=8, help="processes that compile side by side")
    args = parser.parse_args()
    print(
        torch.cuda.get_device_name(), "- microseconds, and auto's time over never's, or 1 for equal kernels"
    )
    ratios = []
    for ratio, line in side_by_side(partial(measure, args), args.numbers or range(args.count), args.workers):
        print(line, flush=True)
        ratios.append(ratio)
    print(
        f"geometric mean {statistics.geometric_mean(ratios):.3f}, worst {max(ratios):.3f}, "
        f"{sum(ratio > MARGIN for ratio in ratios)} of {len(ratios)} over {MARGIN}"
    )


if __name__ == "__main__":
    main()
