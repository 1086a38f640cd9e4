"""The backward pass of attention is right, repeats its bits, and needs memory linear in the length."""

import math
from functools import partial

import pytest

import tilefuse
from tilefuse import DataType, TensorSpec, ops

torch = pytest.importorskip("torch")


def causal(o, s):
    i, j = o.arange(s.shape[-2])[:, None], o.arange(s.shape[-1])
    return o.where(j <= i + 30, s, -math.inf), j - i


def softmax(o, q, k, v):
    return o.softmax(causal(o, q @ k.mT / 4)[0], -1) @ v


def by_hand(o, q, k, v):
    s = causal(o, (q @ k.mT).float() / 4 if o is ops else q @ k.mT / 4)[0]
    exponentials = o.exp(s - o.amax(s, -1, True))
    return (exponentials / o.sum(exponentials, -1, True)).to(v.dtype) @ v


def biased(o, q, k, v, bias):
    return o.softmax(q @ k.mT / 4 + bias, -1) @ v


def capped_alibi(o, q, k, v, slopes):
    s, distance = causal(o, 3 * o.tanh(q @ k.mT / 12))
    return o.softmax(s + slopes * distance * 0.02, -1).to(v.dtype) @ v


def documents(o, q, k, v):
    ids = o.arange(k.shape[-2]) // 50 + (k[0, 0, :, 0] > 100)  # which depend on data
    return o.softmax(o.where(ids[: q.shape[-2], None] == ids, q @ k.mT / 4, -math.inf), -1) @ v


# The function, the heads of the keys, and the shape of one more input at lengths of m and n.
CASES = {
    "softmax": (softmax, 2, None),
    "by hand": (by_hand, 2, None),
    "shared keys": (softmax, 1, None),
    "documents": (documents, 2, None),
    "bias": (biased, 2, lambda m, n: (2, m, n)),
    "bias of keys": (biased, 2, lambda m, n: (n,)),
    "slopes": (capped_alibi, 2, lambda m, n: (2, 1, 1)),
}


def shapes(name, m, n, size):
    _, heads, extra = CASES[name]
    return [(2, 2, m, size), (2, heads, n, size), (2, heads, n, size), *([extra(m, n)] if extra else [])]


def gradients(function, inputs, cotangent):
    inputs = [x.detach().requires_grad_() for x in inputs]
    result = function(*inputs)
    return [result.detach(), *torch.autograd.grad(result, inputs, cotangent.to(result))]


def check(name, dtype, tolerance, device, arch):
    torch.manual_seed(0)
    where, function = "cuda" if device == "cuda" else "cpu", CASES[name][0]
    inputs, cotangent = (
        [torch.randn(s).to(dtype) for s in shapes(name, 70, 140, 16)],
        torch.randn(2, 2, 70, 16),
    )
    jitted = tilefuse.jit(partial(function, ops), device=device, arch=arch)
    got = gradients(jitted, [x.to(where) for x in inputs], cotangent.to(dtype))
    expected = gradients(partial(function, torch), [x.double() for x in inputs], cotangent.to(dtype))
    for a, b in zip(got, expected, strict=True):
        assert (a.cpu() - b).norm() < tolerance * (4 if b.numel() < 3 else 1) * b.norm()
    for _ in range(20 if device == "cuda" else 0):
        again = gradients(jitted, [x.to(where) for x in inputs], cotangent.to(dtype))
        assert all(map(torch.equal, got, again))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_gradients_agree_with_float64(name, arch, device):
    check(name, torch.bfloat16, 4e-3, device, arch)


def test_float32_gradients_agree_with_float64(device):
    check("softmax", torch.float32, 1e-6, device, "sm_90a")


@pytest.mark.parametrize("name", CASES)
def test_nothing_of_the_scores_size_is_saved_or_stored(name):
    length = 16384
    inputs = [TensorSpec(shape, DataType.BFloat16) for shape in shapes(name, length, length, 64)]
    training = tilefuse.jit(partial(CASES[name][0], ops), arch="sm_90a").compile_training(*inputs)
    assert (
        sum(math.prod(spec.shape) for spec in training.saved) <= 2 * 4 * length + length
    )  # two numbers a row
    assert training.backward_bytes < 256 * length
    assert sum("_chain_" in kernel.name for kernel in training.backward.kernels) == 2 + (name == "bias")
    assert not any(
        "atom" in kernel.cuda_code for kernel in training.backward.kernels if "_chain_" in kernel.name
    )
