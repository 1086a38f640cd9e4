"""How long first calls take, with empty caches and with warm ones.

    python -m benchmarks.startup [ROW ...] [--jobs N]

A row is a workload of benchmarks/models.py, which is timed beside Inductor's default mode, or one of mlp,
layers, lengths, cat and gradient. Each first call has a new process, which has imported PyTorch and
`transformers` and has built its model. A model's first call includes the compiler's own imports.
"""

import argparse
import concurrent.futures
import logging
import multiprocessing
import random
import statistics
import tempfile
import time
import traceback

import torch
import torch.nn.functional as F

from benchmarks import models, timing

# Forked from a server that has made these imports and has not touched the card.
PROCESSES = multiprocessing.get_context("forkserver")
FAMILIES = ("gpt2", "vit", "resnet", "qwen3", "qwen3_moe", "roberta")
PRELOADED = ["benchmarks.models", *(f"transformers.models.{name}.modeling_{name}" for name in FAMILIES)]


def in_process(folder, function, *arguments):
    pool = concurrent.futures.ProcessPoolExecutor(1, PROCESSES, models.keep_caches_in, [folder])
    with pool:
        return pool.submit(function, *arguments).result()


def cold(function, *arguments):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        return in_process(folder, function, *arguments)


def cold_and_warm(function, *arguments):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        return [in_process(folder, function, *arguments) for _ in range(2)]


def timed(call):
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = call()
    torch.cuda.synchronize()
    return time.perf_counter() - start, result


class Log(logging.Handler):
    """Counts what tilefuse says that it does."""

    def __init__(self):
        super().__init__()
        self.lines = []
        logging.getLogger("tilefuse").addHandler(self)
        logging.getLogger("tilefuse").setLevel(logging.DEBUG)

    def emit(self, record):
        self.lines.append(record.getMessage())

    def count(self, *phrases):
        return sum(phrase in line for line in self.lines for phrase in phrases)


def first_call(workload, side):
    model, inputs = models.prepare(workload)
    seconds, got = timed(lambda: models.evaluate(models.compiled_by(side, model), inputs))
    if side == "tilefuse":
        models.checker(workload, model, inputs)(side, got)
    return seconds


def model_row(workload):
    ours, theirs = (cold_and_warm(first_call, workload, side) for side in ("tilefuse", "default"))
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    cells = zip(("cold", "warm"), ours, theirs, ratios, strict=True)
    return "; ".join(f"{name} {a:5.1f} s, Inductor {b:5.1f} s, {r:.2f}" for name, a, b, r in cells), ratios


def jitted_call(function, *inputs, tolerance=3e-2):
    """Seconds for a first call, and the kernels that it lowers. `function` takes its library of ops first."""
    import tilefuse

    log, jitted = Log(), tilefuse.jit(lambda *args: function(tilefuse.ops, *args))
    seconds, got = timed(lambda: jitted(*inputs))
    wide = torch.utils._pytree.tree_map(torch.Tensor.float, inputs)
    timing.check(got, function(TorchOps, *wide), tolerance)
    return seconds, log.count(": lowered ")


class TorchOps:
    cat, gelu, rsqrt, softmax, tanh = map(staticmethod, (torch.cat, F.gelu, torch.rsqrt, F.softmax, F.tanh))


def weights(*shapes):
    return [timing.randn(*shape, scale=0.5 * shape[1] ** -0.5) for shape in shapes]


def mlp_stack(ops, x, layers):
    for up, down in layers:
        x = x + ops.gelu(x @ up.T) @ down.T
    return x


def mlp_call():
    layers = [weights((4096, 1024), (1024, 4096)) for _ in range(12)]
    return jitted_call(mlp_stack, timing.randn(4096, 1024), layers)[0]


def mlp_row():
    first, second = cold_and_warm(mlp_call)
    return f"first process {first:.2f} s, second {second:.3f} s, {second / first:.3f} (target under 0.1)"


def transformer(ops, x, layers):
    def norm(x):
        return x * ops.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6)

    for *projections, out, up, down in layers:
        normed = norm(x)
        q, k, v = ((normed @ w.T).reshape(-1, 16, 64).transpose(0, 1) for w in projections)
        mixed = ops.softmax(q @ k.transpose(1, 2) / 8, -1) @ v
        x = x + mixed.transpose(0, 1).reshape(-1, 1024) @ out.T
        x = x + ops.gelu(norm(x) @ up.T) @ down.T
    return x


def layers_call(count):
    layers = [weights(*[(1024, 1024)] * 4, (4096, 1024), (1024, 4096)) for _ in range(count)]
    return jitted_call(transformer, timing.randn(1024, 1024), layers)


def layers_row():
    (few, few_kernels), (many, many_kernels) = cold(layers_call, 2), cold(layers_call, 32)
    return (
        f"2 lower {few_kernels} kernels in {few:.2f} s, 32 lower {many_kernels} in {many:.2f} s, "
        f"{many / few:.1f} (target as many, and under 4)"
    )


def cat_call(count):
    return jitted_call(lambda ops, parts: ops.cat(parts), [timing.randn(64, 256) for _ in range(count)])[0]


def chain(ops, x, w, count):
    for n in range(count // 4):
        x = x + ops.tanh(x * w) * (0.01 + n * 1e-5)
    return x


def gradient_call(count):
    import tilefuse

    x, w = (torch.randn(1024, 1024, device="cuda", requires_grad=True) for _ in range(2))
    jitted = tilefuse.jit(lambda x, w: chain(tilefuse.ops, x, w, count))
    seconds, got = timed(lambda: torch.autograd.grad(jitted(x, w).sum(), (x, w)))
    timing.check(
        torch.stack(got), torch.stack(torch.autograd.grad(chain(TorchOps, x, w, count).sum(), (x, w)))
    )
    return seconds


def growth_row(call):
    small, large = cold(call, 100), cold(call, 1000)
    return f"100 take {small:.2f} s, 1,000 take {large:.2f} s, {large / small:.1f} (target 12 at most)"


def lengths_row():
    from tilefuse.dispatch import Dispatcher
    from tilefuse.runtime import tensor_maps

    spent = [0.0]

    def clocked(method):
        def call(*args):
            start = time.perf_counter()
            try:
                return method(*args)
            finally:
                spent[0] += time.perf_counter() - start

        return call

    # All that tilefuse does for a call whose sizes are new.
    Dispatcher._bind, Dispatcher._prepare = clocked(Dispatcher._bind), clocked(Dispatcher._prepare)
    tensor_maps.encode = clocked(tensor_maps.encode)
    with torch.device("cuda"):
        model, _ = models.qwen3((2, 64), is_training=True, layers=2)
    fast, log, compiles, plans = models.compiled_by("tilefuse", model), Log(), [], []
    for length in random.Random(0).sample(range(64, 513), 50):
        with torch.device("cuda"):
            inputs = models.tokens(model.model, (2, length), True)
        log.lines, spent[0] = [], 0.0
        seconds, got = timed(lambda inputs=inputs: models.evaluate(fast, inputs))
        if log.count(": planning", ": tracing"):
            compiles.append(seconds)
        else:
            plans.append(1e3 * spent[0])
    models.checker("lengths", model, inputs)("tilefuse", got)
    return (
        f"{len(compiles)} of 50 compile, for {sum(compiles):.0f} s (target 8 at most); the others plan in "
        f"{statistics.median(plans):.1f} ms in the median, and {max(plans):.1f} at most (target under 20)"
    )


ROWS = {
    "lengths": lambda: cold(lengths_row),
    "gradient": lambda: growth_row(gradient_call),
    "cat": lambda: growth_row(cat_call),
    "layers": layers_row,
    "mlp": mlp_row,
}


def run(row):
    """Prints the row. A model's returns its cold and its warm time over Inductor's."""
    try:
        text, ratios = (ROWS[row](), ()) if row in ROWS else model_row(row)
    except (Exception, SystemExit):  # the other rows go on
        text, ratios = f"failed\n{traceback.format_exc()}", None
    print(f"{row:17} {text}", flush=True)
    return ratios


def main():
    known = [*ROWS, *models.WORKLOADS]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(known))
    parser.add_argument("--jobs", type=int, default=1, help="how many rows run at once, and share the cores")
    args = parser.parse_args()
    if unknown := set(args.rows) - set(known):
        parser.error(f"{unknown.pop()} is not one of {', '.join(known)}")
    PROCESSES.set_forkserver_preload(PRELOADED)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, {args.jobs} row(s) at a time")
    with concurrent.futures.ThreadPoolExecutor(args.jobs) as threads:
        results = list(threads.map(run, args.rows or known))
    columns = zip(*filter(None, results), strict=True)
    for name, ratios, targets in zip(("cold", "warm"), columns, ("0.6 and 1.0", "1.0 and 1.5"), strict=False):
        mean = statistics.geometric_mean(ratios)
        print(
            f"{name}, over Inductor's: {mean:.2f} in the mean, {max(ratios):.2f} at most (targets {targets})"
        )
    if None in results:
        raise SystemExit("A row has failed.")


if __name__ == "__main__":
    main()
