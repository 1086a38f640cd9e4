"""Backward passes as kernels: what they save, how they are laid out, and how they meet PyTorch's autograd."""

import gc
import weakref

import pytest
from gradient_harness import assert_close, check, integers, placed, randn, torch

import tilefuse
from tilefuse import DataType, FusionDefinition, TensorSpec, ops
from tilefuse.fusion.autodiff import slicing
from tilefuse.schedule import ParallelType

BF16 = torch.bfloat16


def leaf(*shape, device="sim", **how):
    return placed(randn(*shape, **how), device).requires_grad_()


def block(o, x, gain, w, b):
    return x + o.gelu(o.linear(o.rms_norm(x, (64,), gain, 1e-5), w * 0.125, b), approximate="tanh")


def test_a_saved_minimum_is_one_of_the_elements(device):
    distances = tilefuse.jit(lambda x: ((s := x * 1.7) - s.amin(1, True)).sqrt(), device=device)
    assert not distances(leaf(16, 8, dtype=BF16, device=device)).amin(1).any()


def test_a_block_on_tensor_cores(device):
    values = [
        randn(*shape, dtype=BF16, seed=n) for n, shape in enumerate([(2, 20, 64), (64,), (64, 64), (64,)])
    ]
    check(block, *values, device=device)


def test_a_convolution_and_a_pool_keep_the_memory_order(device):
    def stem(o, x, w, b):
        return o.max_pool2d(o.conv2d(x, w, b, 1, 1).relu(), 3, 2, 1)

    # Whole numbers, so that the same element of each window is the largest in every precision.
    x, w = (
        randn(*shape).round().half().to(memory_format=torch.channels_last)
        for shape in [(2, 8, 6, 5), (8, 8, 3, 3)]
    )
    jitted = check(stem, x, w, randn(8).round().half(), device=device)
    x, w, b = (placed(t, device).requires_grad_() for t in (x, w, randn(8).half()))
    y = jitted(x, w, b)
    dx, dw, _ = torch.autograd.grad(y, (x, w, b), torch.ones_like(y))
    assert (dx.stride(), dw.stride()) == (x.stride(), w.stride())


def test_an_embedding_with_repeated_indices(device):
    check(
        lambda o, i, w: o.embedding(i, w), integers(80, 2, 40) // 7, randn(80, 8, dtype=BF16), device=device
    )


def test_an_extreme_of_values_that_were_never_rounded(device):
    x = leaf(4, 32, dtype=BF16, device=device)
    y = tilefuse.jit(lambda x: (x * 1.37 + x.sum()).amax(1), device=device)(x)
    (gradient,) = torch.autograd.grad(y.sum(), x)
    assert_close(gradient.float().sum(), torch.tensor(4 * (1.37 + 128)), 1e-2)


@pytest.mark.parametrize("fuse", ["auto", "never"])
@pytest.mark.parametrize(
    "loss, row_sum",
    [
        (lambda z, labels: ops.logsumexp(z, 1).sum(), 1),
        (lambda z, labels: ops.cross_entropy(z, labels, reduction="sum"), 0),
    ],
    ids=["logsumexp", "cross_entropy"],
)
def test_sharp_probabilities_add_up_to_one(loss, row_sum, fuse, device):
    """The learned scale has the backward pass compute the logits again."""

    def function(x, w, scale, shift, labels):
        return loss((x @ w.T) * scale + shift, labels)

    x, w = (leaf(n, 16, dtype=BF16, device=device) for n in (32, 24))
    scale = placed(torch.tensor(17.0, dtype=BF16), device).requires_grad_()
    shift = placed(torch.zeros(32, 1, dtype=BF16), device).requires_grad_()
    labels = placed(integers(24, 32), device)
    tilefuse.jit(function, device=device, fuse=fuse)(x, w, scale, shift, labels).backward()
    assert (shift.grad.float() - row_sum).abs().max() < 0.01


def head(o, x, w, b, labels):
    return o.cross_entropy(
        o.linear(x, w, b)[:, :-1].float().flatten(0, 1), labels[:, 1:].flatten(), label_smoothing=0.1
    )


@pytest.mark.parametrize("classes", [513, 600])
def test_the_loss_in_slices(classes, device, monkeypatch):
    monkeypatch.setattr(slicing, "MIN_ELEMENTS", 1000)
    labels = integers(classes, 2, 9).index_fill(1, torch.tensor([3]), -100)
    values = [
        randn(2, 9, 16, dtype=BF16),
        randn(classes, 16, dtype=BF16) / 4,
        randn(classes, dtype=BF16),
        labels,
    ]
    check(head, *values, device=device if classes == 513 or device == "cuda" else "reference")


@pytest.mark.parametrize("returns_logits", [False, True])
def test_a_confident_prediction_has_no_gradient(returns_logits, device, monkeypatch):
    """Were the logits rounded in one pass alone, the probabilities would be off by several percent."""

    @tilefuse.jit(device=device, fuse="never")
    def function(x, w, labels):
        logits = x @ w.T
        return ops.cross_entropy(logits, labels), logits if returns_logits else None

    monkeypatch.setattr(slicing, "MIN_ELEMENTS", 1000)
    w = placed(randn(512, 64, dtype=BF16), device)
    x = (w[:16] * 1.7).requires_grad_()
    loss, logits = function(x, w, placed(torch.arange(16), device))
    loss.backward()
    assert x.grad.abs().max() < 1e-4
    assert logits is None or logits.dtype == BF16


def test_a_language_models_backward_pass_holds_a_slice_of_the_logits(monkeypatch):
    monkeypatch.setattr(slicing, "SLICES", 3)  # compiles sooner
    tokens, classes, width = 8192, 50304, 64
    loss = tilefuse.jit(lambda x, w, labels: ops.cross_entropy(x @ w.T, labels))
    specs = [TensorSpec(shape, DataType.BFloat16) for shape in ([tokens, width], [classes, width])]
    training = loss.compile_training(*specs, TensorSpec([tokens], DataType.Int))
    assert all(len(spec.shape) < 2 for spec in training.saved)
    assert training.backward_bytes < tokens * classes * 2 * 0.36


def test_only_what_is_wanted_is_computed_and_saved():
    layer = tilefuse.jit(lambda x, w, b: ops.gelu(x @ w.T + b))
    x, w, b = randn(48, 32, dtype=BF16), randn(64, 32, dtype=BF16), randn(64, dtype=BF16)
    training = layer.compile_training(x.requires_grad_(), w, b)
    assert training.saved == [TensorSpec([48, 64], DataType.BFloat16)]
    assert len(training.forward.kernels) == 1
    assert sum("gemm" in kernel.name for kernel in training.backward.kernels) == 1
    assert tilefuse.jit(lambda x: (x * x + 1).log().tanh()).compile_training(x).saved == []
    with pytest.raises(tilefuse.InputError, match="depends on a tensor that requires a gradient"):
        layer.compile_training(x.detach(), w, b)


def test_an_unused_result_adds_nothing_and_not_zero_times_infinity(device):
    x, y = (placed(torch.tensor([0.0, 4.0]), device).requires_grad_() for _ in range(2))
    results = tilefuse.jit(
        lambda x, y: {"twice": x * 2, "root": (x + y).sqrt(), "none": None}, device=device
    )(x, y)
    results["twice"].sum().backward(retain_graph=True)
    assert (x.grad.tolist(), y.grad) == ([2, 2], None)
    results["root"][1].backward()
    assert_close(y.grad[1], torch.tensor(0.5 / 8**0.5))


def test_keywords_containers_floats_and_frozen_arrays():
    @tilefuse.jit(device="sim")
    def function(frozen, parts, *, scale):
        return frozen * parts["a"] * parts["b"][0] * scale

    a, b, frozen = leaf(5), leaf(5, seed=1), randn(5, seed=2)
    for scale in (2.0, -3.0):
        found = torch.autograd.grad(function(frozen.numpy(), {"a": a, "b": [b]}, scale=scale).sum(), (a, b))
        assert_close(torch.stack(found), torch.stack([b, a]) * frozen * scale)


def test_programs_and_definitions_are_differentiable_too():
    with FusionDefinition() as fd:
        fd.add_output(fd.define_tensor([-1]).sin() * fd.define_scalar(dtype=DataType.Int))
    x = leaf(5)
    assert_close(torch.autograd.grad(fd.execute([x, 3], device="sim")[0].sum(), x)[0], 3 * x.cos())
    program = tilefuse.jit(ops.sin).compile(x, device="sim")
    assert_close(torch.autograd.grad(program(x).sum(), x)[0], x.cos())


def test_a_schedule_by_hand_is_for_the_forward_pass():
    def by_hand(fusion):
        (out,) = fusion.outputs
        block, thread = out.split(out.merge(*out.loop), 32)
        out.parallelize({block: ParallelType.Block, thread: ParallelType.Thread})

    check(lambda o, x, b: (x + b).exp().sin(), randn(4, 6), randn(6), device="sim", schedule=by_hand)


def test_the_function_runs_once_and_its_saved_values_are_freed():
    calls = []

    @tilefuse.jit(device="sim")
    def function(x):
        calls.append(x)
        return x.sin()

    x = leaf(4) * 1
    alive, total = weakref.ref(x), function(x).sum()
    del x
    total.backward()
    gc.collect()
    function(leaf(9)).sum().backward()
    assert (alive(), len(calls)) == (None, 1)
    with torch.no_grad():
        assert not function(leaf(4)).requires_grad


def test_a_saved_tensor_that_was_overwritten_is_refused():
    sine, x, other = tilefuse.jit(ops.sin, device="sim"), leaf(4) * 1, randn(4, seed=1)
    y = sine(x)
    with torch.no_grad():
        sine(other, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_what_is_not_differentiable_says_so():
    sine, x = tilefuse.jit(ops.sin, device="sim"), leaf(4)
    for value, out in ((x, torch.empty(4)), (x.detach(), x)):
        with pytest.raises(tilefuse.InputError, match=r"out=.*torch\.no_grad"):
            sine(value, out=out)
    with pytest.raises(tilefuse.InputError, match="create_graph"):
        torch.autograd.grad(sine(x).sum(), x, create_graph=True)


def test_a_fault_in_compiling_the_backward_pass_prints_the_definition(monkeypatch):
    y = tilefuse.jit(lambda x, scale: x.sin() * scale, device="sim")(leaf(4), 2.0)
    monkeypatch.setattr("tilefuse.compiler.lower", lambda *_: 1 / 0)
    with pytest.raises(tilefuse.Error, match=r"in the backward pass.* gradients for x") as caught:
        y.sum().backward()
    assert "sin(x)" in str(tilefuse.parse(str(caught.value).partition("\n\n")[2]))
