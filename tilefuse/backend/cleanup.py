"""Simplifies the nodes of a traced graph that change no value."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node

from tilefuse.backend.editing import erase, insert
from tilefuse.backend.values import (
    is_host_scalar,
    is_reshape,
    is_row_major,
    is_same,
    shape_of,
    tensors_of,
    value_of,
)

aten = torch.ops.aten

_ASSERTIONS = (torch._assert_async, aten._assert_async, aten._assert_async.default)


def keep_assertions(module: GraphModule) -> None:
    """Gives each assertion of Dynamo's graph a message, since AOTAutograd drops one that has none."""
    for part in module.modules():
        if isinstance(part, GraphModule):
            for node in part.graph.nodes:
                if node.target in _ASSERTIONS and len(operands := [*node.args, *node.kwargs.values()]) == 1:
                    node.target, node.kwargs = aten._assert_async.msg, {}
                    node.args = (*operands, "its tensor is zero")
                    part.recompile()


def clean(module: GraphModule) -> None:
    """Otherwise the value behind one would be written to memory, or saved for the backward pass."""
    for node in list(module.graph.nodes):
        if node.target is aten._assert_tensor_metadata.default:  # tracing has checked it
            module.graph.erase_node(node)
        elif _is_strided_reshape(node):
            node.target, node.args, node.kwargs = aten.view.default, node.args[:2], {}
        elif _is_alias(node) and all(user.op != "output" for user in node.users):
            node.replace_all_uses_with(node.args[0])
            module.graph.erase_node(node)
        elif node.target is aten.index.Tensor and (axes := _counted_axes(node)) is not None:
            node.replace_all_uses_with(
                insert(node, partial(_placed, axes, value_of(node).ndim), node.args[0])
            )
            erase(node)
        elif is_reshape(node) and (cast := _cast_between_reshapes(node)):
            inner = cast.args[0]
            cast.replace_input_with(inner, inner.args[0])
            cast.meta["val"] = value_of(node)
            node.replace_all_uses_with(cast)
            module.graph.erase_node(node)
            if not inner.users:
                module.graph.erase_node(inner)


def drop_host_copies(module: GraphModule, device_type: str) -> None:
    """`x[:, 0] = 1` is traced with a copy of a constant on the CPU, which a kernel takes as a number."""
    for node in module.graph.find_nodes(op="call_function", target=aten.lift_fresh_copy.default):
        if is_host_scalar(node, device_type) and all(map(_is_on_a_card, node.users)):
            node.replace_all_uses_with(node.args[0])
            module.graph.erase_node(node)


def _is_on_a_card(node: Node) -> bool:
    return any(tensor.device.type != "cpu" for tensor in tensors_of(node)) and node.op != "output"


def _cast_between_reshapes(node: Node) -> Node | None:
    """A cast that `node` reshapes back. A reduction's kernel takes on a cast, but cannot follow a reshape."""
    cast = node.args[0]
    if cast.target is not aten._to_copy.default or len(cast.users) > 1 or not is_reshape(cast.args[0]):
        return None
    before, after = value_of(cast.args[0].args[0]), value_of(node)
    is_back = before.ndim == after.ndim and all(map(is_same, before.shape, after.shape))
    is_plain = "memory_format" not in cast.kwargs and all(map(is_row_major, (before, value_of(cast))))
    return cast if is_back and is_plain and all(user.op != "output" for user in node.users) else None


def _counted_axes(node: Node) -> list[int | None] | None:
    """For `x[i, j]` where each index counts through its axis of `x`, the result's axes that they span.

    Masks are written so. A gather would hide the positions from the scheduler, and check each of them.
    """
    x, indices, rank = value_of(node.args[0]), node.args[1], value_of(node).ndim
    if len(indices) != x.ndim or None in indices or None in shape_of(value_of(node)):
        return None
    axes: list[int | None] = []
    for index, size in zip(indices, x.shape, strict=True):
        shape = value_of(index).shape
        spanned = [d for d, length in enumerate(shape, rank - len(shape)) if not is_same(length, 1)]
        if len(spanned) > 1 or not _is_arange(index) or not is_same(value_of(index).numel(), size):
            return None
        axes.append(spanned[0] if spanned else None)
    long = [axis for axis in axes if axis is not None]
    return axes if long == sorted(set(long)) and is_row_major(value_of(node)) else None


def _is_arange(node: Node) -> bool:
    """Whether it holds 0, 1, 2 and so on, in any shape."""
    while (
        is_reshape(node)
        or node.target is aten.unsqueeze.default
        or (node.target is aten.add.Tensor and node.args[1] == 0)
    ):
        node = node.args[0]
    return node.target is aten.arange.default or (node.target is aten.arange.start and node.args[0] == 0)


def _placed(axes: list[int | None], rank: int, x: Any) -> Any:
    if None in axes:
        x = aten.squeeze.dims(x, [d for d, axis in enumerate(axes) if axis is None])
    for axis in range(rank):
        x = x if axis in axes else aten.unsqueeze.default(x, axis)
    return aten.clone.default(x, memory_format=torch.contiguous_format)


def _is_alias(node: Node) -> bool:
    return node.target in (aten.alias.default, aten.alias_copy.default, aten.detach.default)


def _is_strided_reshape(node: Node) -> bool:
    """PyTorch's decompositions use `as_strided` to merge axes, and to restride those of size 1."""
    if node.target is not aten.as_strided.default:
        return False
    old, new = value_of(node.args[0]), value_of(node)
    runs = _runs(old), _runs(new)
    pairs = zip((old.storage_offset(), *runs[0]), (new.storage_offset(), *runs[1]), strict=False)
    return len(runs[0]) == len(runs[1]) and all(is_same(*pair) for pair in pairs)


def _runs(tensor: torch.Tensor) -> list[int]:
    """The length and the stride of each run of axes that could be merged, one after the other."""
    runs: list[int] = []
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        if is_same(size, 1):
            continue
        if runs and is_same(runs[-1], size * stride):
            runs[-2:] = runs[-2] * size, stride
        else:
            runs += size, stride
    return runs
