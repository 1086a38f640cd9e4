"""Cross entropy of a product never writes the logits."""

import numpy as np
import pytest
from fusing import compiled, on_both_archs, run
from kernels import ARCHS, BF16, normal

from tilefuse import DataType, ops
from tilefuse.fusion.index import algebra

M, K = 40, 24


def by_hand(x, w, t):
    logits = ops.matmul(x, w.T, out_dtype=DataType.Float)
    return ops.logsumexp(logits, 1) - ops.gather(logits, 1, t.unsqueeze(1)).squeeze(1)


LOSSES = {
    "by_hand": by_hand,
    "log_softmax": lambda x, w, t: -ops.take_along_dim(ops.log_softmax(x @ w.T, -1), t.unsqueeze(-1), -1),
    "each_row": lambda x, w, t: ops.cross_entropy(x @ w.T, t, reduction="none"),
    "capped_mean": lambda x, w, t: ops.cross_entropy(ops.linear(x, w), t, softcap=2.0, label_smoothing=0.1),
    "flattened": lambda x, w, t: ops.cross_entropy(
        (x.reshape(2, -1, K) @ w.T).reshape(M, -1), t, ignore_index=1
    ),
}


def inputs(classes):
    target = np.random.default_rng(classes).integers(0, classes, M)
    target[3], target[4], target[5] = -100, classes - 1, 1
    return normal((M, K)), normal((classes, K)), target


@on_both_archs(
    "name, classes",
    [
        ("each_row", 10),
        ("each_row", 1001),
        ("capped_mean", 1100),
        ("flattened", 900),
        ("by_hand", 900),
        ("log_softmax", 600),
    ],
)
def test_the_loss_is_right_and_no_logits_are_stored(name, classes, arch, device):
    x, w, target = inputs(classes)
    if name in ("flattened", "by_hand", "log_softmax"):
        target[3] = 0
    program = run(LOSSES[name], x, w, target, device=device, arch=arch, kernels=None)
    assert "fused: reductions of the product" in program.explain()
    assert len(program.kernels) == (classes > 800) + 2  # the last takes the mean, or only checks the targets


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("classes", [100, 1025, 1300, 50257])
def test_the_temporaries_are_under_a_twentieth_of_the_logits(classes, arch):
    rows = 8192
    given = np.empty((rows, 256), BF16), np.empty((classes, 256), BF16), np.zeros(rows, np.int64)
    ready = compiled(LOSSES["capped_mean"], *given, arch=arch)._compiled
    held = sum(algebra.evaluate(size, ready.sizes) for size in ready.launches.temporary_bytes)
    assert held < 0.05 * rows * classes * 2


BATCHED = {
    "flattened": lambda z, t: ops.cross_entropy(z.flatten(0, 1), t.flatten()),
    "classes_second": lambda z, t: ops.cross_entropy(ops.transpose(z, 1, 2), t),
    "next_token": lambda z, t: ops.cross_entropy(z[:, :-1].flatten(0, 1), t[:, 1:].flatten()),
    "padded_vocabulary": lambda z, t: ops.cross_entropy(z[..., :-20].flatten(0, 1), t.flatten()),
}


@pytest.mark.parametrize("name", BATCHED)
def test_a_batch_of_sequences_stores_no_logits_either(name, device):
    x, w, target = inputs(1100)
    given = x.reshape(4, -1, K), w, np.minimum(target, 1000).reshape(4, -1)
    ready = run(
        lambda x, w, t: BATCHED[name](x @ w.T, t), *given, device=device, kernels=None, fuse="auto"
    )._compiled
    assert max(algebra.evaluate(size, ready.sizes) for size in ready.launches.temporary_bytes) < M * 1100 / 4
