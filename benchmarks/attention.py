"""Attention beside cuDNN and compiled FlexAttention. Run it on a GPU.

    python -m benchmarks.attention [ROW ...] [--peers cudnn flex] [--passes forward training]
    python -m benchmarks.attention errors    # against float64, beside PyTorch's flash kernel
    python -m benchmarks.attention unseen    # random shapes, beside the kernel that PyTorch picks

Data is bf16, stored [batch, position, head, feature]. `training` is the forward and the backward pass. A
speed-up is over the fastest peer. `--through backend` times tilefuse under torch.compile, and not under jit.
"""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import itertools
import math
import multiprocessing
import random
import statistics
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import tilefuse
from benchmarks import timing
from tilefuse import ops

WINDOW, CAP = 1024, 50
PLAIN = ("full", "causal", "bias")  # what scaled_dot_product_attention can say
PASSES = ("forward", "training")
TOLERANCE = 1e-2  # the weights and the result are each rounded to bf16, and so are the scores' gradients


@dataclasses.dataclass(frozen=True)
class Row:
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    size: int
    kind: str

    def __str__(self):
        return f"{self.batch}x{self.heads}/{self.kv_heads}x{self.queries}/{self.keys}x{self.size} {self.kind}"


ROWS = {
    "full-128": Row(4, 16, 16, 4096, 4096, 128, "full"),
    "causal-128": Row(4, 16, 16, 4096, 4096, 128, "causal"),
    "llama-16k": Row(1, 32, 8, 16384, 16384, 128, "causal"),
    "gpt2": Row(16, 12, 12, 1024, 1024, 64, "causal"),
    "vit": Row(128, 12, 12, 197, 197, 64, "full"),
    "causal-256": Row(2, 8, 4, 4096, 4096, 256, "causal"),
    "window": Row(2, 16, 16, 8192, 8192, 128, "window"),
    "documents": Row(2, 16, 16, 8192, 8192, 128, "documents"),
    "softcap": Row(4, 16, 16, 4096, 4096, 128, "softcap"),
    "alibi": Row(4, 16, 16, 4096, 4096, 128, "alibi"),
    "decode-1": Row(1, 32, 8, 1, 32768, 128, "full"),
    "decode-64": Row(64, 32, 8, 1, 2048, 128, "full"),
}
# The rows of each group, and its targets for the forward pass, for its worst row, and for training.
GROUPS = {
    "plain": (list(ROWS)[:6], (1.05, 0.92, 0.87)),
    "variants": (list(ROWS)[6:10], (1.5, 1.3, 1.3)),
    "decoding": (list(ROWS)[10:], (1.0, 0.95, None)),
}


def unseen_rows(count, seed):
    rows, pick = [], random.Random(seed)
    for _ in range(count):
        kind, kv_heads = pick.choice(PLAIN), pick.choice([2, 4, 8, 12])
        heads = kv_heads * (1 if kind == "bias" else pick.choice([1, 1, 2, 4]))
        queries, keys = (round(2 ** pick.uniform(7, 12)) for _ in range(2))
        keys = queries if kind == "causal" or pick.random() < 0.5 else keys
        batch = min(64, math.ceil(2**17 / (heads * queries)))
        rows.append(Row(batch, heads, kv_heads, queries, keys, 8 * pick.randint(2, 32), kind))
    return {str(row): row for row in rows}


def operands(row, device="cuda", dtype=torch.bfloat16, peak=1):
    """The query, the key and the value. The scores' standard deviation is `peak`."""
    q = torch.randn(row.batch, row.queries, row.heads, row.size, device=device) * peak
    k, v = (torch.randn(row.batch, row.keys, row.kv_heads, row.size, device=device) for _ in range(2))
    return [x.to(dtype).transpose(1, 2) for x in (q, k, v)]


def tables(row, device="cuda"):
    """The tensor that the row's mask or score reads, if there is one."""
    if row.kind == "documents":
        return [((1.3 * torch.arange(row.keys, device=device)).sqrt() / 14).int()]
    if row.kind == "alibi":
        return [2 ** (-8 * torch.arange(1, row.heads + 1, device=device) / row.heads)]
    if row.kind == "bias":
        return [torch.randn(1, row.heads, row.queries, row.keys, device=device).bfloat16()]
    return []


def masked_scores(o, kind, scores, i, j, table=None):
    """In PyTorch or in our ops. `i` is a column of the queries' positions, and `j` a row of the keys'."""
    if kind in ("full", "bias"):
        return scores if table is None else scores + table
    if kind == "softcap":
        scores = CAP * o.tanh(scores / CAP)
    if kind == "alibi":
        scores = scores + table[:, None, None] * (j - i)
    is_seen = j <= i
    if kind == "window":
        is_seen = is_seen & (i - j < WINDOW)
    if kind == "documents":
        is_seen = is_seen & (table[:, None] == table[None, :])
    return o.where(is_seen, scores, -math.inf)


def by_sdpa(o, row, q, k, v, *bias):
    how = dict(is_causal=row.kind == "causal", enable_gqa=row.heads != row.kv_heads)
    return o.scaled_dot_product_attention(q, k, v, *bias, **how)


def by_ops(row, q, k, v, *table):
    if row.kind in PLAIN:
        return by_sdpa(ops, row, q, k, v, *table)
    scores = ops.matmul(q, k.mT, out_dtype=tilefuse.DataType.Float) * row.size**-0.5
    i, j = ops.arange(q.shape[2])[:, None], ops.arange(k.shape[2])[None, :]
    return ops.softmax(masked_scores(ops, row.kind, scores, i, j, *table), -1).to(v.dtype) @ v


def by_flex(row, device, table=None):
    """A function of the query, the key and the value. The block mask is made beforehand."""
    score_mod = {
        "softcap": lambda s, b, h, i, j: CAP * torch.tanh(s / CAP),
        "alibi": lambda s, b, h, i, j: s + table[h] * (j - i),
    }.get(row.kind)
    mask_mod = {
        "full": None,
        "window": lambda b, h, i, j: (j <= i) & (i - j < WINDOW),
        "documents": lambda b, h, i, j: (j <= i) & (table[i] == table[j]),
    }.get(row.kind, lambda b, h, i, j: j <= i)
    blocks = mask_mod and create_block_mask(mask_mod, None, None, row.queries, row.keys, device)
    is_grouped = row.heads != row.kv_heads
    return lambda q, k, v: flex_attention(q, k, v, score_mod, blocks, enable_gqa=is_grouped)


def attention_of(side, row, table, device="cuda"):
    """A side's function of the query, the key and the value."""
    options = {} if device == "cuda" else {"device": "sim"}
    if side == "jit":
        jitted = tilefuse.jit(partial(by_ops, row), **options)
        return lambda *qkv: jitted(*qkv, *table)
    if side == "flex":
        return torch.compile(by_flex(row, device, *table), dynamic=False)

    def plain(q, k, v):
        return by_sdpa(F, row, q, k, v, *table)

    if side == "backend":
        from tilefuse.backend import compile_graph

        function = plain if row.kind in PLAIN else by_flex(row, device, *table)
        return torch.compile(function, backend=compile_graph, dynamic=False, options=options)
    if side == "sdpa":
        return plain

    def by_one_kernel(*qkv):
        with sdpa_kernel({"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}[side]):
            return plain(*qkv)

    return by_one_kernel


def step(function, qkv, cotangent=None):
    """The result, and with a cotangent also the three gradients."""
    if cotangent is None:
        return [function(*qkv)]
    leaves = [x.detach().requires_grad_() for x in qkv]
    result = function(*leaves)
    return [result.detach(), *torch.autograd.grad(result, leaves, cotangent)]


def exact(row, qkv, table, cotangent, dtype=torch.float32):
    """What `step` should give. It takes one head of the keys at a time, so that the scores fit in memory."""
    group, parts = row.heads // row.kv_heads, []
    i, j = (torch.arange(length, device=qkv[0].device) for length in (row.queries, row.keys))

    def attend(heads, q, k, v):
        own = [t[heads] if row.kind == "alibi" else t[:, heads] if row.kind == "bias" else t for t in table]
        scores = masked_scores(torch, row.kind, q @ k.mT * row.size**-0.5, i[:, None], j[None, :], *own)
        return scores.softmax(-1) @ v

    for n in range(row.kv_heads):
        heads = slice(n * group, (n + 1) * group)
        wide = [qkv[0][:, heads].to(dtype), *(x[:, n : n + 1].to(dtype) for x in qkv[1:])]
        seed = None if cotangent is None else cotangent[:, heads].to(dtype)
        parts.append(step(partial(attend, heads), wide, seed))
    return [torch.cat(each, 1) for each in zip(*parts, strict=True)]


def passes_of(row, passes):
    return [name for name in passes if name == "forward" or row.queries > 1]


def sides_of(row, ours, peers):
    kinds = {"cudnn": PLAIN, "sdpa": PLAIN, "flex": {each.kind for each in ROWS.values()}}
    return [ours, *(peer for peer in peers if row.kind in kinds[peer])]


def compile_once(side, row, name):
    """Fills the disk caches. A failure shows again, with its message, when the row is measured."""
    torch.compiler.reset()
    qkv = operands(row)
    with contextlib.suppress(Exception):
        step(attention_of(side, row, tables(row)), qkv, qkv[0] if name == "training" else None)
    torch.cuda.empty_cache()


def compile_side_by_side(rows, sides, passes, workers):
    slow = [side for side in ("flex", "backend", "jit") if side in sides]
    jobs = [(side, row, name) for side in slow for row in rows for name in passes_of(row, passes)]
    if workers > 1 and len(jobs) > 2:
        context = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(min(workers, len(jobs)), context) as pool:
            concurrent.futures.wait([pool.submit(compile_once, *job) for job in jobs])


def measure(row, sides, is_training, turns, device="cuda"):
    """Microseconds a call for each side that can run the row. The first side is ours."""
    torch.compiler.reset()
    torch.manual_seed(0)
    table, sets = tables(row, device), [operands(row, device)]
    nbytes = sum(x.nbytes for x in (*sets[0], sets[0][0], *table))
    sets += [operands(row, device) for _ in range(timing.copies(nbytes) - 1)]
    cotangent = torch.randn_like(sets[0][0]) if is_training else None
    expected, rivals = exact(row, sets[0], table, cotangent), {}
    for side in sides:
        function = attention_of(side, row, table, device)
        try:
            results = step(function, sets[0], cotangent)
        except RuntimeError as error:
            if side == sides[0]:
                raise
            print(f"  {side} cannot run it: {str(error).splitlines()[0][:100]}")
            continue
        for got, wanted in zip(results, expected, strict=True):
            timing.check(got, wanted, TOLERANCE)
        rivals[side] = [partial(step, function, qkv, cotangent) for qkv in sets]
    flops = 4 * row.batch * row.heads * row.queries * row.keys * row.size * (3.5 if is_training else 1)
    return timing.race(rivals, flops, nbytes, turns=turns, replays=3)


def print_times(rows, args):
    """Returns the speed-ups by pass and by row, and how many measurements failed."""
    compile_side_by_side(rows.values(), [args.through, *args.peers], args.passes, args.workers)
    width, failures = max(map(len, rows)), 0
    speedups = {name: {} for name in args.passes}
    print(f"{'us':{width + 9}} {'tilefuse':>9}", *(f"{peer:>9}" for peer in args.peers), " speed-up")
    for label, row in rows.items():
        for name in passes_of(row, args.passes):
            sides = sides_of(row, args.through, args.peers)
            try:
                times = measure(row, sides, name == "training", args.turns)
            except (tilefuse.Error, RuntimeError, SystemExit) as error:
                print(f"{label:{width}} {name:8} FAILED: {error}", flush=True)
                failures += 1
                continue
            cells = [f"{times[s]:9.1f}" if s in times else " " * 9 for s in (args.through, *args.peers)]
            if theirs := [times[peer] for peer in args.peers if peer in times]:
                speedups[name][label] = min(theirs) / times[args.through]
                cells.append(f"{speedups[name][label]:9.2f}")
            print(f"{label:{width}} {name:8}", *cells, flush=True)
    return speedups, failures


def print_means(group, labels, speedups, targets=(None, None, None)):
    forward, training = ([v for k, v in speedups.get(name, {}).items() if k in labels] for name in PASSES)
    figures = [
        ("forward", statistics.geometric_mean, forward),
        ("forward, the worst row", min, forward),
        ("training", statistics.geometric_mean, training),
    ]
    for (name, summary, values), target in zip(figures, targets, strict=True):
        if values:
            aim = f" (target {target})" if target else ""
            print(f"{group}, {name}: {summary(values):.3f} over {len(values)} of {len(labels)} rows{aim}")


def print_errors(ours, rows, device="cuda"):
    print(f"{'relative L2 error, and its ratio to flash':52}", *(f"{n:>14}" for n in ("O", "dQ", "dK", "dV")))
    worst = 0
    for row, dtype, peak in itertools.product(rows, (torch.bfloat16, torch.float16), (1, 8)):
        torch.compiler.reset()
        torch.manual_seed(0)
        qkv = operands(row, device, dtype, peak)
        cotangent = torch.randn_like(qkv[0])
        expected = exact(row, qkv, [], cotangent, torch.float64)
        mine, theirs = (
            [((got - e).norm() / e.norm()).item() for got, e in zip(results, expected, strict=True)]
            for results in (step(attention_of(s, row, [], device), qkv, cotangent) for s in (ours, "flash"))
        )
        ratios = [math.inf if math.isnan(a) else a / b for a, b in zip(mine, theirs, strict=True)]
        label = f"{row} {str(dtype).removeprefix('torch.')} {'peaked' if peak > 1 else 'unit'}"
        print(f"{label:52}", *(f"{a:9.2e} {r:4.2f}" for a, r in zip(mine, ratios, strict=True)), flush=True)
        worst = max(worst, *ratios)
    print(f"the largest ratio: {worst:.2f} (target 1.2)")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="ROW", help=", ".join([*ROWS, "errors", "unseen"]))
    parser.add_argument("--peers", nargs="*", choices=("cudnn", "flex", "sdpa"), help="none: tilefuse alone")
    parser.add_argument("--passes", nargs="+", choices=PASSES, default=PASSES)
    parser.add_argument("--through", choices=("jit", "backend"), default="jit")
    parser.add_argument("--workers", type=int, default=12, help="processes that compile before the timing")
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--count", type=int, default=16, help="of unseen shapes")
    parser.add_argument("--seed", type=int, default=0, help="of unseen shapes")
    args = parser.parse_args()
    if unknown := set(args.names) - {*ROWS, "errors", "unseen"}:
        parser.error(f"{unknown.pop()} is not one of {', '.join(ROWS)}, errors, unseen")
    if not torch.cuda.is_available():
        parser.error("it needs a CUDA GPU")
    versions = f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    print(f"{torch.cuda.get_device_name()}, {versions}")
    peers, failures = args.peers, 0
    if rows := {name: ROWS[name] for name in args.names or ROWS if name in ROWS}:
        args.peers = ["cudnn", "flex"] if peers is None else peers
        speedups, failures = print_times(rows, args)
        for group, (labels, targets) in GROUPS.items():
            print_means(group, labels, speedups, targets)
    if "unseen" in args.names:
        rows, args.peers = unseen_rows(args.count, args.seed), ["sdpa"] if peers is None else peers
        speedups, more = print_times(rows, args)
        print_means("unseen", rows, speedups)
        failures += more
    if "errors" in args.names:
        print_errors(
            args.through, [Row(2, 8, 8, 1000, 1000, 64, "full"), Row(1, 8, 2, 4096, 4096, 128, "causal")]
        )
    if failures:
        raise SystemExit(f"{failures} measurement(s) failed")


if __name__ == "__main__":
    main()
