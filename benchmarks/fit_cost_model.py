"""Fits the cost model's constants on a broad random sample of shapes.

python -m benchmarks.fit_cost_model measure times.csv     # on a Hopper GPU
python -m benchmarks.fit_cost_model fit times.csv         # anywhere, with SciPy; prints the constants
"""

import argparse
import csv
import dataclasses
import itertools
import math
import multiprocessing
import random
import time
from functools import cache, partial

import numpy as np

import tilefuse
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

# Candidates timed for each shape: the model's favorites of each kind, and some of the next ones.
FAVORITES = {("cooperative", "serial"): 7, ("pingpong", "serial"): 2, ("cooperative", "stream"): 3}
OTHERS = 2
GELU_OPS = 7


def random_shape(rng, skinny=False):
    """From a few microseconds to a millisecond; M is anything, and N and K are mostly round."""

    def size(low, high, multiple):
        return multiple * math.ceil(math.exp(rng.uniform(math.log(low), math.log(high))) / multiple)

    while True:
        m = size(*rng.choice([(4, 512), (256, 32768), (1024, 16384)]), rng.choice([1, 64, 256]))
        n, k = (size(low, 20000, rng.choice([8, 64, 128, 256, 256])) for low in (rng.choice([48, 700]), 200))
        if skinny and not (m <= 512 and n * k > 4e6):
            continue
        if 2e8 < 2 * m * n * k < 5e11:
            return m, n, k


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


def precompile(job):
    matrix = TensorSpec((512, 512), DataType.BFloat16)
    program = function(*job).compile(matrix, matrix, TensorSpec((512,), DataType.BFloat16), device="sim")
    return len(program.kernels[0].cubin)


def plan(args):
    """(shape, gelu, kernel names) for each sample."""
    rng, plans = random.Random(args.seed), []
    models = [Model(candidates(problem(gelu), MatmulParams())) for gelu in (0, 1)]
    for number in range(args.shapes):
        shape, gelu = random_shape(rng, args.skinny), int(number % 8 == 7 and not args.skinny)
        order = [models[gelu].configs[n] for n in np.argsort(models[gelu].microseconds(extents(*shape)))]
        picked = []
        for kind, count in FAVORITES.items():
            picked += [c for c in order if (c.schedule, c.split_k_mode) == kind][:count]
        picked += rng.sample([c for c in order[:50] if c not in picked], OTHERS * (not gelu))
        finer = models[gelu].finely_split(extents(*shape))
        picked += (
            [finer[n] for n in np.argsort(Model(finer).microseconds(extents(*shape)))[:2]] if finer else []
        )
        plans.append((shape, gelu, [kernel_name(config) for config in picked]))
    return plans


def measure(args):
    plans = plan(args)
    with multiprocessing.get_context("spawn").Pool() as pool:
        compiling = pool.map_async(
            precompile, {(name, gelu) for _, gelu, names in plans for name in names}, 1
        )
        from benchmarks.timing import copies, race, randn

        compiling.get()
    print("compiled", flush=True)
    card = int(driver.card(0).gpu.memory_bytes_per_second), driver.card(0).gpu.l2_bytes
    deadline = time.monotonic() + args.seconds
    with open(args.file, "a", newline="", buffering=1) as file:
        for (m, n, k), gelu, names in itertools.takewhile(lambda _: time.monotonic() < deadline, plans):
            nbytes = 2 * (m * k + n * k + m * n)
            sets = [(randn(m, k), randn(n, k), randn(n), randn(m, n)) for _ in range(copies(nbytes))]
            rivals = {name: [partial(function(name, gelu), *s[:3], out=s[3]) for s in sets] for name in names}
            times = race(rivals, 2 * m * n * k, nbytes, turns=2, replays=3, warm_up=1)
            csv.writer(file).writerows(
                (m, n, k, gelu, *card, name, f"{us:.2f}") for name, us in times.items()
            )


def read_samples(path):
    with open(path) as file:
        for (m, n, k, gelu, *card), rows in itertools.groupby(
            csv.reader(file), lambda row: tuple(map(int, row[:6]))
        ):
            names, times = zip(*((row[6], float(row[7])) for row in rows), strict=True)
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
    parser.add_argument("--skinny", action="store_true", help="only shapes that memory holds up")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shapes", type=int, default=300)
    parser.add_argument("--seconds", type=float, default=180)
    arguments = parser.parse_args()
    {"measure": measure, "fit": fit}[arguments.action](arguments)
