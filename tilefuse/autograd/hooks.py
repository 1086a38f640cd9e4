"""Hands a call over to autograd or to `torch.compile`, if PyTorch has to know of it.

Importing this module does not import PyTorch. The modules that do are imported by the first call that needs
them.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tilefuse.dispatch import Dispatcher
from tilefuse.fusion.errors import InputError


def _intercept(
    dispatcher: Dispatcher, torch: Any, args: Sequence[Any], kwargs: Mapping[str, Any], out: Any
) -> Any:
    if torch.compiler.is_dynamo_compiling():
        from tilefuse.autograd import compiled

        return compiled.call(dispatcher.serial, args, kwargs, out)
    native = torch._C
    if native._dynamo.eval_frame.get_eval_frame_callback():
        # Dynamo skipped this frame, which holds no tensor, and would compile the ones below it.
        from tilefuse.autograd import compiled

        return compiled.outside_graph(dispatcher.serial, args, kwargs, out)
    is_traced = native._is_tracing() or native._len_torch_dispatch_stack()
    if is_traced or torch.autograd.forward_ad._current_level >= 0:
        _refuse_what_torch_would_miss(torch, (args, kwargs))
    if torch.is_grad_enabled() and _requires_grad((args, kwargs, out) if kwargs or out is not None else args):
        if (differentiable := dispatcher.differentiable) is None:
            from tilefuse.autograd.eager import Differentiable

            differentiable = Differentiable.of(dispatcher)
        return differentiable.run(args, kwargs, out)
    return NotImplemented


def _requires_grad(values: Iterable[Any]) -> bool:
    for value in values:
        flag = getattr(value, "requires_grad", None)
        if flag is None and isinstance(value, (tuple, list, dict)):
            flag = _requires_grad(value.values() if isinstance(value, dict) else value)
        if flag is True:
            return True
    return False


def _refuse_what_torch_would_miss(torch: Any, inputs: Any) -> None:
    """Raises under PyTorch's tracers and forward mode, which would take our results for constants."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    tensors = [x for x in torch.utils._pytree.tree_leaves(inputs) if isinstance(x, torch.Tensor)]
    if tensors and (torch._C._is_tracing() or get_proxy_mode() is not None):
        raise InputError("torch.jit.trace and make_fx cannot record tilefuse's kernels. Use torch.compile.")
    if any(torch.autograd.forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise InputError("An input has a tangent, but tilefuse has no forward mode. Use backward().")


Dispatcher.intercept = _intercept
