"""Fits the cost model's constants on a broad random sample of shapes.

python -m benchmarks.fit_cost_model measure times.csv     # on a Hopper GPU
python -m benchmarks.fit_cost_model fit times.csv         # anywhere, with SciPy; prints the constants
"""

import argparse
import csv
import dataclasses
import itertools
import random
import time
from functools import cache, partial

import numpy as np

import tilefuse
from benchmarks.shapes import random_shape, serving_shape
from tilefuse import DataType, MatmulParams, TensorSpec, ops
from tilefuse.fusion.target.costs import FittedMmaCosts
from tilefuse.fusion.target.gpu import typical_gpu
from tilefuse.runtime import driver
from tilefuse.scheduler.matmul.candidates import candidates
from tilefuse.scheduler.matmul.config import Config
from tilefuse.scheduler.matmul.cost import Extents, Model
from tilefuse.scheduler.matmul.naming import kernel_name, parse_kernel_name
from tilefuse.scheduler.matmul.operands import OperandLayout
from tilefuse.scheduler.matmul.problem import Epilogue, Load, Mainloop, Operands, Problem
from tilefuse.scheduler.matmul.roles import OutputLayout
from tilefuse.scheduler.matmul.tailored import tailored

# Candidates timed for each shape: the model's favorites of each kind, and some of the next ones.
FAVORITES = {
    ("cooperative", "serial", True): 4,
    ("pingpong", "serial", True): 2,
    ("cooperative", "stream", True): 2,
    ("cooperative", "parallel", False): 1,
    ("cooperative", "serial", False): 5,
    ("cooperative", "cluster", False): 5,
}  # by schedule, split and whether they come from the table of tiles
OTHERS = 3
GELU_OPS = 7


def problem(gelu, bandwidth=3.35e12, l2_bytes=50 << 20):
    gpu = dataclasses.replace(typical_gpu("sm_90a"), memory_bytes_per_second=bandwidth, l2_bytes=l2_bytes)
    types, layout = (DataType.BFloat16, DataType.BFloat16), OperandLayout()
    operands = Operands(types, (layout, layout), (Load(0, layout, 16), Load(1, layout, 16)))
    epilogue = Epilogue((OutputLayout(DataType.BFloat16, 1, 8, True),), GELU_OPS * gelu)
    return Problem(gpu, operands, Mainloop(gpu.mma_atoms(*types)[-1]), epilogue)


def extents(m, n, k):
    return Extents(1, m, n, k, 1, k % 64 == 0, n % 16 == 0)


@cache
def function(name, gelu):
    def layer(x, w, bias):
        return ops.gelu(x @ w.T + bias, approximate="tanh") if gelu else x @ w.T

    return tilefuse.jit(layer, params=parse_kernel_name(name))


def picks(shape, gelu, rng):
    """The names of the kernels to time."""
    table, sizes = _table(gelu), extents(*shape)
    configs = [*table.configs, *table.finely_split(sizes), *tailored(table.problem, sizes)]
    order = np.argsort(Model(configs).microseconds(sizes)).tolist()
    picked = []
    for kind, count in FAVORITES.items():
        kinds = ((n, configs[n].schedule, configs[n].split_k_mode, n < len(table.configs)) for n in order)
        picked += [n for n, *own in kinds if tuple(own) == kind][:count]
    picked += rng.sample([n for n in order[:50] if n not in picked], OTHERS)
    return list(dict.fromkeys(kernel_name(configs[n]) for n in picked))


@cache
def _table(gelu):
    return Model(candidates(problem(gelu), MatmulParams()))


def time_shape(job):
    """A row of the file for each kernel, and one for cuBLAS."""
    import torch

    from benchmarks import timing

    (m, n, k), gelu, deadline = job
    if time.time() > deadline:
        return []
    names, nbytes = picks((m, n, k), gelu, random.Random(m * n * k)), 2 * (m * k + n * k + m * n)
    shapes = (m, k), (n, k), (n,), (m, n)
    for name in names:
        function(name, gelu).compile(*(TensorSpec(shape, DataType.BFloat16) for shape in shapes[:3]))
    with timing.card():
        sets = [[timing.randn(*shape) for shape in shapes] for _ in range(timing.copies(nbytes))]
        rivals = {name: [partial(function(name, gelu), *s[:3], out=s[3]) for s in sets] for name in names}
        rivals["cublas"] = [partial(torch.mm, x, w.T, out=out) for x, w, _, out in sets]
        # A long product must run long enough to meet the power limit.
        seconds = min(2e-3, 2e-4 + 20 * m * n * k / 700e12)
        times = timing.race(rivals, 2 * m * n * k, nbytes, turns=3, replays=2, warm_up=1, seconds=seconds)
        del sets, rivals
    gpu = driver.card(0).gpu
    card = int(gpu.memory_bytes_per_second), gpu.l2_bytes
    return [(m, n, k, gelu, *card, name, f"{us:.2f}") for name, us in times.items()]


def measure(args):
    from benchmarks.timing import side_by_side

    rng, deadline = random.Random(args.seed), time.time() + args.seconds
    jobs = [
        ((serving_shape if number % 3 else random_shape)(rng), int(number % 12 == 9), deadline)
        for number in range(args.shapes)
    ]
    with open(args.file, "a", newline="", buffering=1) as file:
        for rows in side_by_side(time_shape, jobs, args.workers):
            csv.writer(file).writerows(rows)


def read_samples(path):
    with open(path) as file:
        for (m, n, k, gelu, *card), rows in itertools.groupby(
            csv.reader(file), lambda row: tuple(map(int, row[:6]))
        ):
            names, times = zip(*((row[6], float(row[7])) for row in rows if row[6] != "cublas"), strict=True)
            configs = [Config(problem(gelu, *card), **parse_kernel_name(name).given()) for name in names]
            yield Model(configs), extents(m, n, k), np.array(times)


def fit(args):
    from scipy.optimize import least_squares

    samples = list(read_samples(args.file))
    start = np.log(dataclasses.astuple(FittedMmaCosts()))

    def residuals(logs):
        constants, parts = FittedMmaCosts(*np.exp(logs)), [0.1 * (logs - start)]
        for model, shape, times in samples:
            error = np.log(model.microseconds(shape, constants) / times)
            weight = (times.min() / times) ** 2  # what counts is the order of the fast candidates
            mean = np.average(error, weights=weight)
            optimism = np.where(error < mean, 1.5, 0.7)  # a kernel that looks too fast gets chosen
            parts += [weight * optimism * (error - mean), [0.5 * mean]]
        return np.concatenate(parts)

    fitted = FittedMmaCosts(
        *np.exp(least_squares(residuals, start, loss="soft_l1", f_scale=0.04, max_nfev=30).x)
    )
    for label, constants in (("before", FittedMmaCosts()), ("after", fitted)):
        losses = [
            times[model.microseconds(shape, constants).argmin()] / times.min()
            for model, shape, times in samples
        ]
        print(
            f"{label}: the choice is {np.mean(losses) - 1:.1%} behind the best, "
            f"and at worst {max(losses) - 1:.0%}"
        )
    for name, value in dataclasses.asdict(fitted).items():
        print(f"{name} = {value:.3g}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=["measure", "fit"])
    parser.add_argument("file")
    parser.add_argument("--workers", type=int, default=16, help="processes that compile side by side")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shapes", type=int, default=300)
    parser.add_argument("--seconds", type=float, default=180)
    arguments = parser.parse_args()
    {"measure": measure, "fit": fit}[arguments.action](arguments)
