"""Random fusions around products on tensor cores: prologues, siblings, reductions and norms."""

import math
import random

from random_fusions import Builder

from tilefuse import FusionDefinition

LENGTHS = [2, 5, 8, 16, 24, 33, 40, 64, 72, 130, 136, 264, 520]


def script(seeds, real_sizes=False):
    with FusionDefinition() as fd:
        builder = _AroundProducts(fd, seeds[0], real_sizes)
        for n, seed in enumerate(seeds[1:]):
            builder.step(random.Random(f"{seed} {n} {seeds[0]}"))
        fd.add_output(builder.values["x0"])
        return builder.finish(
            random.Random(str(seeds)), fuse=["always"] * (1 if real_sizes else 4) + ["auto"]
        )


class _AroundProducts(Builder):
    def first_input(self):
        self.dtype, self.wildness = self.rng.choice(["Half", "BFloat16"]), self.rng.choice([0, 0, 0.15])
        self.factors = []  # the left operand and the width of each product so far
        rows = self.rng.choice([[self.size(64)], [self.size(64)], [self.rng.choice([2, 3]), self.size(200)]])
        depth = self.size(math.prod(rows)) if self.real_sizes else self.rng.choice([8, 24, 37, 64, 72])
        return self.input([*rows, depth])

    def size(self, beside=1):
        if self.real_sizes:
            return max(2, super().size(beside))
        return self.rng.choice([n for n in LENGTHS if n * beside <= 36_000] or [2])

    def kinds(self):
        if not self.factors:
            return [self.linear] * 3 + [self.grouped, self.binary, self.unary, self.normalize]
        after = [self.reduce, self.normalize, self.sibling, self.binary] * 2
        return [*after, self.unary, self.view, self.halves, self.loss, self.distance, self.linear, self.other]

    def weight(self, n, k):
        w = self.input([n, k], self.dtype)
        if self.chance(0.15):
            q, scale = self.input([n, k], "Int8"), self.input([n, 1], self.dtype)
            return f"(ops.cast({q}, DataType.{self.dtype}) * {scale})"
        return w

    def linear(self, x, shape, d):
        x, n = f"ops.cast({x}, DataType.{self.dtype})", self.size(math.prod(shape[:-1]))
        self.factors.append((x, n, shape[-1]))
        w = self.weight(n, shape[-1])
        return self.rng.choice(
            [
                f"{x} @ {w}.T",
                f"ops.linear({x}, {w}, {self.input([n])})",
                f"({w} @ {x}.mT).mT",
                f"ops.matmul({x}, {w}.T, out_dtype=DataType.Float)",
            ]
        )

    def grouped(self, x, shape, d):
        count, rows = self.rng.choice([1, 2, 5]), math.prod(shape[:-1])
        w, offsets = (
            self.input([count, shape[-1], self.size(max(rows, 300))], self.dtype),
            self.input([count], "Int32", rows),
        )
        self.factors.append((f"ops.cast({x}, DataType.{self.dtype})", 8, shape[-1]))
        return f"ops.grouped_mm({self.factors[-1][0]}.flatten(0, -2), {w}, {offsets})"

    def sibling(self, x, shape, d):
        left, n, k = self.rng.choice(self.factors)
        return self.rng.choice(["{}", f"{x} * ({{}})", f"{x} - ({{}})"]).format(
            f"{left} @ {self.weight(n, k)}.T"
        )

    def halves(self, x, shape, d):
        half = shape[d] // 2
        return f"ops.narrow({x}, {d}, 0, {half}) * ops.narrow({x}, {d}, {half}, {half})"

    def distance(self, x, shape, d):
        """A sum of the form that an online variance or softmax has, with any value as its shift."""
        operands = [x, self.partner(shape)]
        self.rng.shuffle(operands)
        terms = self.rng.choice(["({} - {}) ** 2", "ops.exp({} - {})"]).format(*operands)
        return f"ops.sum({terms}, {d})"

    def loss(self, x, shape, d):
        rows = f"{x}.flatten(0, -2)" if len(shape) > 1 else f"{x}[None]"
        target = self.input([math.prod(shape[:-1])], "Int", shape[-1])
        picked = f"ops.gather(ops.log_softmax({rows}, 1), 1, {target}[:, None])"
        return self.rng.choice([f"ops.cross_entropy({rows}, {target}, reduction='none')", picked])
