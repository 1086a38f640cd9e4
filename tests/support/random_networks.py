"""Random fusions around convolutions and pools, in every type that the tensor cores or CUDA cores take."""

import random

from random_fusions import Builder

from tilefuse import FusionDefinition

TYPES = ["Half", "BFloat16"] * 3 + ["Int8", "Float8_e4m3fn", "Float", "Double"]
CHANNELS = [1, 3, 8, 8, 16, 16, 24, 32, 64, 72]
SIDES = [1, 2, 4, 5, 7, 8, 12]
REAL_CHANNELS = [1, 3, 24, 64, 64, 96, 128, 256, 320, 512, 2048]
REAL_SIDES = [1, 7, 14, 28, 56, 64, 112, 224]


def script(seeds, real_sizes=False):
    with FusionDefinition() as fd:
        builder = _AroundWindows(fd, seeds[0], real_sizes)
        for n, seed in enumerate(seeds[1:]):
            builder.step(random.Random(f"{seed} {n} {seeds[0]}"))
        fd.add_output(builder.values["x0"])
        return builder.finish(random.Random(str(seeds)), fuse=["always", "always", "auto"])


class _AroundWindows(Builder):
    def first_input(self):
        self.dtype, self.wildness = self.rng.choice(TYPES), self.rng.choice([0, 0, 0.1])
        self.channels = REAL_CHANNELS if self.real_sizes else CHANNELS
        sides = self.rng.choices(REAL_SIDES if self.real_sizes else SIDES, k=self.rng.choice([1, 2, 2, 2, 3]))
        batch = self.rng.choice([1, 32, 256] if self.real_sizes else [1, 2, 3])
        return self.input([batch, self.rng.choice(self.channels), *sides])

    def layout(self, rank, *, is_output=False):
        odd = super().layout(rank, is_output=is_output)
        return odd or f", order={[0, *range(2, rank), 1]}" * (rank > 2 and self.chance(0.8))

    def kinds(self):
        after = [self.statistics, self.per_channel, self.binary, self.pool, self.unary, self.view]
        return [self.convolution] * (3 if self.lines else 12) + [*after, self.part, self.product]

    def convolution(self, x, shape, d):
        if not 3 <= len(shape) <= 5:
            return f"{x} * 2"
        batch, channels, *sides = shape
        groups = self.rng.choice([n for n in (1, 1, 1, 2, channels) if n and channels % n == 0])
        others = groups * self.rng.choice([1, 1, 2] if groups == channels else self.channels)
        taps, stride, dilation = ([self.rng.choice(options) for _ in sides] for options in _GEOMETRIES)
        padding = [self.rng.choice([0, n // 2]) for n in taps]
        reach = [(n - 1) * step + 1 - 2 * pad for n, step, pad in zip(taps, dilation, padding, strict=True)]
        x, rest = f"ops.cast({x}, DataType.{self.dtype})", f"{stride}, {padding}, {dilation}, {groups}"
        filters = [others, channels // groups, *taps]
        match self.rng.randrange(4):
            case 0:
                image = [max(1, (n - 1) * s + r) for n, s, r in zip(sides, stride, reach, strict=True)]
                w = self.input([channels, others // groups, *taps], self.dtype)
                return f"ops.conv_dgrad({x}, {w}, {[batch, others, *image]}, {rest})"
            case 1:
                result = [max(1, (n - r) // s + 1) for n, s, r in zip(sides, stride, reach, strict=True)]
                dy = self.input([batch, others, *result], self.dtype)
                return f"ops.conv_wgrad({x}, {dy}, {filters}, {rest})"
        return f"ops.conv({x}, {self.input(filters, self.dtype)}, None, {rest})"

    def pool(self, x, shape, d):
        size, stride = self.rng.choice([2, 3]), self.rng.choice([1, 2])
        name = f"{self.rng.choice(['max', 'avg'])}_pool{min(3, max(1, len(shape) - 2))}d"
        return f"ops.{name}({x}, {size}, {stride}, {self.rng.randint(0, 1)}, ceil_mode={self.chance(0.3)})"

    def per_channel(self, x, shape, d):
        return f"{x} {self.rng.choice('*+')} {self.input([*shape[1:2], *[1] * (len(shape) - 2)], 'Float')}"

    def statistics(self, x, shape, d):
        dims = self.rng.choice([[0, *range(2, len(shape))]] * 2 + [[1], list(range(2, len(shape)))])
        name = self.rng.choice(["sum", "mean", "var", "amax"])
        return self.rng.choice(["{}", f"{x} - {{}}"]).format(f"ops.{name}({x}, {dims}, keepdim=True)")


_GEOMETRIES = [1, 1, 2, 3, 3], [1, 1, 2], [1, 1, 1, 2]  # taps, strides and dilations
