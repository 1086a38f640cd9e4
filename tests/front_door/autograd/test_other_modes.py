"""PyTorch's other ways to watch a computation cannot see kernels, and must not take results for constants."""

import pytest
from gradient_harness import torch

import tilefuse
from tilefuse import InputError, ops

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
sine = tilefuse.jit(ops.sin, device="sim")


def test_a_tangent_is_refused_and_other_calls_go_on():
    x = torch.ones(3)
    with torch.autograd.forward_ad.dual_level():
        torch.testing.assert_close(sine(x), x.sin())
        with pytest.raises(InputError, match="no forward mode"):
            sine(torch.autograd.forward_ad.make_dual(x, x))


def test_a_tracer_of_real_tensors_is_refused():
    with pytest.raises(InputError, match=r"Use torch\.compile"):
        torch.fx.experimental.proxy_tensor.make_fx(lambda x: sine(x) + 1)(torch.ones(3))
    with pytest.raises(InputError, match=r"Use torch\.compile"):
        torch.jit.trace(lambda x: sine(x) + 1, torch.ones(3))


def test_an_export_is_refused():
    class Model(torch.nn.Module):
        def forward(self, x):
            return sine(x)

    with pytest.raises(Exception, match=r"torch\.export cannot record"):
        torch.export.export(Model(), (torch.ones(3),), strict=True)


def test_a_call_that_dynamo_skips_is_not_compiled_from_within():
    add = tilefuse.jit(lambda a, b: a + b, device="sim")
    assert torch.compile(lambda x: x * float(add(1.0, 2.0)), backend="eager")(torch.ones(1)) == 3
