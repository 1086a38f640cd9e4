"""Gradients at kinks and bounds, against eager PyTorch in the same dtype."""

from functools import partial

import pytest
from gradient_harness import Torch, placed, torch

import tilefuse
from tilefuse import ops


def gradients(function, *inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    function(*leaves).sum().backward()
    return [x.grad for x in leaves]


def activations(o, x):
    functions = [
        lambda x: o.hardtanh(x, -0.7, 0.7),
        lambda x: o.hardtanh(x, -0.3, 0.3),
        lambda x: o.softplus(x, 2, 1.4),
        lambda x: o.leaky_relu(x, 0.3),
        lambda x: o.elu(x, 0.5),
        *(o.relu, o.relu6, o.hardsigmoid, o.hardswish, o.abs),
    ]
    return o.stack([function(x[n]) for n, function in enumerate(functions)])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_activations_at_and_beside_their_kinks(dtype, device):
    kinks = torch.tensor([0, 0.3, 0.7, 3, 6], dtype=dtype)
    points = torch.cat([kinks, kinks.nextafter(kinks + 1)[1:], kinks.nextafter(kinks - 1)[1:]])
    x = placed(torch.cat([points, -points]).repeat(10, 1), device)
    ours = gradients(tilefuse.jit(partial(activations, ops), device=device), x)
    torch.testing.assert_close(ours, gradients(partial(activations, Torch()), x), atol=1e-2, rtol=0)


def test_clamp_gives_its_input_the_gradient_at_a_bound(device):
    """PyTorch did so until 2.13."""
    x = placed(torch.tensor([-0.8, -0.7, 0, 0.7, 0.8], dtype=torch.bfloat16), device)
    (by_x,) = gradients(tilefuse.jit(lambda x: ops.clamp(x, -0.7, 0.7), device=device), x)
    assert by_x.tolist() == [0, 1, 1, 1, 0]
    found = gradients(tilefuse.jit(ops.clamp, device=device), x, x[1], x[3])
    assert [g.tolist() for g in found] == [[0, 1, 1, 1, 0], 1, 1]


def test_a_max_pool_chooses_the_last_nan_and_the_first_maximum(device):
    def pool(o, x):
        return o.max_pool2d(x, 3, 2, 1)

    x = torch.randint(3, (1, 2, 7, 7), generator=torch.Generator().manual_seed(0)).float()
    x[0, 0][x[0, 0] == 0] = torch.nan
    x = placed(x, device)
    ours = gradients(tilefuse.jit(partial(pool, ops), device=device), x)
    torch.testing.assert_close(ours, gradients(partial(pool, Torch()), x))


def test_a_learned_factor_has_a_gradient_at_zero(device):
    x, zero = (placed(value, device) for value in (torch.ones(2, 2), torch.zeros(())))
    function = tilefuse.jit(lambda x, a, b: ops.addmm(x, x, x, alpha=a, beta=b), device=device)
    assert [g.item() for g in gradients(function, x, zero, zero)[1:]] == [8, 4]


def test_a_run_time_scalar_must_fit_in_training_too(device):
    fill = tilefuse.jit(lambda x, value: x.masked_fill(x > 0, -value), device=device)
    x = placed(torch.tensor([1, -1]).half(), device)
    assert gradients(lambda x: fill(x, 5.0), x)[0].tolist() == [0, 1]
    with pytest.raises(tilefuse.InputError, match="does not fit Half"):
        gradients(lambda x: fill(x, 1e9), x)
