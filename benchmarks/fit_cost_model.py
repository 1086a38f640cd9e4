"""Fits the cost model's constants on a broad random sample of shapes.

python -m benchmarks.fit_cost_model measure times.csv     # on a Hopper GPU
python -m benchmarks.fit_cost_model fit times.csv         # anywhere, with SciPy; prints the constants

With --serving, both are for the second set of constants, which products of few rows get. `measure`
appends to its file, so one fit can cover several cards.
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
from tilefuse.fusion.target.costs import SERVING_ROWS, Costs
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
# The sample's short runs and plain epilogues say little about these, so they are held near their values.
SPARSE = (
    "l2_share",
    "store",
    "arithmetic",
    "short_stores",
    "split_stores",
    "split_lines",
    "power_mma",
    "power_smem",
)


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
        replays = 10 if m * n * k > 5e10 else 2
        times = timing.race(
            rivals, 2 * m * n * k, nbytes, turns=3, replays=replays, warm_up=1, seconds=seconds
        )
        del sets, rivals
    gpu = driver.card(0).gpu
    card = int(gpu.memory_bytes_per_second), gpu.l2_bytes
    return [(m, n, k, gelu, *card, name, f"{us:.2f}") for name, us in times.items()]


def measure(args):
    from benchmarks.timing import side_by_side

    rng, deadline = random.Random(args.seed), time.time() + args.seconds
    jobs = [
        (
            (serving_shape if args.serving and number % 3 else random_shape)(rng),
            int(number % 12 == 9),
            deadline,
        )
        for number in range(args.shapes)
    ]
    with open(args.file, "a", newline="", buffering=1) as file:
        for rows in side_by_side(time_shape, jobs, args.workers):
            csv.writer(file).writerows(rows)


class Samples:
    """The times of a file, with one model for all rows of a kind, whose sizes are arrays."""

    def __init__(self, path, serving):
        with open(path) as file:
            rows = [(*map(int, row[:6]), row[6], float(row[7])) for row in csv.reader(file)]
        rows = sorted(
            (row for row in rows if row[6] != "cublas" and (row[0] <= SERVING_ROWS) == serving),
            key=self._kind,
        )
        self.times, self._models = np.array([row[7] for row in rows]), []
        self.shapes = np.unique([row[:6] for row in rows], axis=0, return_inverse=True)[1]
        for (gelu, card, *aligned), members in itertools.groupby(rows, self._kind):
            m, n, k, *_, names, _ = zip(*members, strict=True)
            configs = [Config(problem(gelu, *card), **parse_kernel_name(name).given()) for name in names]
            self._models.append((Model(configs), Extents(1, *map(np.array, (m, n, k)), 1, *aligned)))

    @staticmethod
    def _kind(row):
        sizes = extents(*row[:3])
        return row[3], row[4:6], sizes.operands_aligned, sizes.outputs_aligned

    def estimates(self, constants):
        return np.concatenate([model.microseconds(sizes, constants) for model, sizes in self._models])

    def least(self, values):
        """For each row, the least of its shape's values."""
        found = np.full(self.shapes.max() + 1, np.inf)
        np.minimum.at(found, self.shapes, values)
        return found[self.shapes]

    def mean(self, values, weights):
        return (np.bincount(self.shapes, values * weights) / np.bincount(self.shapes, weights))[self.shapes]


def fit(args):
    from scipy.optimize import least_squares

    before = Costs().serving if args.serving else Costs().fitted
    used = {name: value for name, value in dataclasses.asdict(before).items() if value}
    samples, start = Samples(args.file, args.serving), np.log(list(used.values()))
    pull = np.array([4 if name in SPARSE else 0.2 for name in used])
    behind = samples.times / samples.least(samples.times)

    def costs(logs):
        return dataclasses.replace(before, **dict(zip(used, np.exp(logs), strict=True)))

    def residuals(logs):
        error = np.log(samples.estimates(costs(logs)) / samples.times)
        weight = behind**-2  # what counts is the order of the fast candidates
        mean = samples.mean(error, weight**2)
        optimism = np.where(
            error < mean, 1.5 / np.sqrt(weight), 0.7
        )  # a kernel that looks too fast gets chosen
        return np.concatenate([weight * optimism * (error - mean), 0.15 * mean, pull * (logs - start)])

    fitted = costs(least_squares(residuals, start, loss="soft_l1", f_scale=0.08).x)
    for label, constants in (("before", before), ("after", fitted)):
        estimates = samples.estimates(constants)
        losses = behind[estimates == samples.least(estimates)] - 1
        print(f"{label}: the choice is {losses.mean():.1%} behind the best, and at worst {losses.max():.0%}")
    for name, value in dataclasses.asdict(fitted).items():
        print(f"    {name}={value:.3g},")
    return fitted


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=["measure", "fit"])
    parser.add_argument("file")
    parser.add_argument("--serving", action="store_true")
    parser.add_argument("--workers", type=int, default=16, help="processes that compile side by side")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shapes", type=int, default=300)
    parser.add_argument("--seconds", type=float, default=180)
    arguments = parser.parse_args()
    {"measure": measure, "fit": fit}[arguments.action](arguments)
