"""Has `flex_attention` traced as its mathematics, with its mods evaluated on broadcast positions.

This rewrites Dynamo's graph, so autograd differentiates a score_mod and the tensors that it captures.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.flex_attention import flex_attention
from torch.fx import GraphModule, Interpreter, Node, traceback
from torch.utils import _pytree as pytree

from tilefuse.backend.attention import LEFT_BECAUSE, attend, in_groups
from tilefuse.backend.left import bodies_left_whole, op_name
from tilefuse.backend.sdpa import operands_obstacle
from tilefuse.backend.values import memory_order

_NO_BLOCKS = 2**30  # the block size of the BlockMask that stands for none
_UNTAGGED_POINTWISE = """
    absolute bfloat16 bool clip contiguous detach double float floor_divide full_like half int long
    masked_fill new_full new_ones new_zeros ones_like softplus to type_as where zeros_like
"""
_BINARY = "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift"
_IN_PLACE = {getattr(operator, f"i{name.rstrip('_')}"): getattr(operator, name) for name in _BINARY.split()}
_OPERATORS = f"{_BINARY} eq ne lt le gt ge neg abs invert"
_OPERATOR_METHODS = {f"__{side}{name.rstrip('_')}__" for name in _OPERATORS.split() for side in ("", "r")}
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


def take_flex_attention(module: GraphModule, device_type: str) -> None:
    left = {body for _, body in bodies_left_whole(module)}
    for part in module.modules():
        if isinstance(part, GraphModule) and part not in left:
            for node in part.graph.find_nodes(op="call_function", target=flex_attention):
                gives_statistics = any(item.args[1] != 0 and item.users for item in node.users)
                node.target = _replacement(memory_order(_example(node)[0]), gives_statistics, device_type)
                part.recompile()


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def _replacement(order: Sequence[int], gives_statistics: bool, device_type: str) -> Callable[..., Any]:
    def traced_flex_attention(*args: Any) -> Any:
        query, key, value, score_mod, block_mask, scale, options, score_tensors, mask_tensors = args
        place = query.device.type
        if torch.is_autocast_enabled(place) and query.dtype is not torch.float64:
            query, key, value = (x.to(torch.get_autocast_dtype(place)) for x in (query, key, value))
        reason = (
            operands_obstacle([query, key, value], device_type)
            or ("its operands differ in dtype" if not query.dtype == key.dtype == value.dtype else None)
            or _mod_obstacle("score_mod", score_mod, 5)
            or _mod_obstacle("mask_mod", block_mask[-1], 4)
        )
        if gives_statistics and options.get("BACKEND") == "FLASH":
            reason = "with BACKEND='FLASH', the base of its logarithms differs between versions of PyTorch"
        if reason:
            reason += ", and PyTorch's unfused form reads no block lists" * _has_block_lists(block_mask)
            with traceback.annotate({LEFT_BECAUSE: reason}):
                return flex_attention(*args)
        groups = int(key.shape[1]) if key.shape[1] != query.shape[1] else None
        grid = _Grid([*query.shape[:3], key.shape[2]], groups, query.device)

        def modify(scores: Tensor) -> Tensor:
            modified = _Mod(score_mod, grid).run(scores, *grid.positions, *score_tensors)
            modified = modified.to(scores.dtype).expand_as(scores)
            mask = _mask(grid, block_mask, mask_tensors)
            return modified if mask is None else torch.where(mask, modified, -math.inf)

        with torch.autocast(place, enabled=False):
            out, *statistics = attend((query, key, value), float(scale), modify, groups, order)
        return out, *(x * math.log2(math.e) for x in statistics)  # the operator's are to the base 2

    return traced_flex_attention


class _Grid:
    """The scores' axes: batch, head, query and key."""

    def __init__(self, lengths: Sequence[int], groups: int | None, device: torch.device) -> None:
        self.lengths, self.groups = lengths, groups
        self.positions = [
            self.placed(torch.arange(length, dtype=torch.int32, device=device), [axis])
            for axis, length in enumerate(lengths)
        ]

    def placed(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        """A view of `x` that broadcasts against the scores, with its dims on these axes."""
        x = x.permute(sorted(range(x.ndim), key=axes.__getitem__))
        for axis in range(len(self.lengths)):
            x = x if axis in axes else x.unsqueeze(axis)
        return in_groups(x, self.groups)

    def lookup(self, table: Tensor, indices: Sequence[Any]) -> Tensor:
        """`table[indices]`. Bare positions give a view, which needs no check and no scatter backward."""
        for dim, index in reversed(list(enumerate(indices))):
            table = table if isinstance(index, Tensor) else table.select(dim, index)
        indices = [index for index in indices if isinstance(index, Tensor)]
        axes = [
            axis for index in indices for axis, position in enumerate(self.positions) if index is position
        ]
        is_bare = len(set(axes)) == len(indices)
        if not is_bare or any(
            size < self.lengths[axis] for size, axis in zip(table.shape, axes, strict=True)
        ):
            return table[tuple(indices)]
        return self.placed(table[tuple(slice(self.lengths[axis]) for axis in axes)], axes)


def _mask(grid: _Grid, block_mask: Sequence[Any], captured: Sequence[Any]) -> Tensor | None:
    """A listed block is partial, and masked by mask_mod, or full. All others are empty.

    The lists are data, so nothing proves that they say no more than mask_mod, unless there are none.
    """
    counts, columns, full_counts, full_columns = block_mask[2:6]
    *block, mask_mod = block_mask[-3:]
    mask: Any = None if _is_always_true(mask_mod) else _Mod(mask_mod, grid).run(*grid.positions, *captured)
    block = [*map(int, block)]
    if not _has_block_lists(block_mask):
        return mask
    listed = _block_table(grid, counts, columns, block)
    if full_counts is not None:
        full = _block_table(grid, full_counts, full_columns, block)
        listed, mask = listed | full, None if mask is None else mask | _by_element(grid, full, block)
    return _by_element(grid, listed, block) if mask is None else _by_element(grid, listed, block) & mask


def _has_block_lists(block_mask: Sequence[Any]) -> bool:
    return any(int(size) != _NO_BLOCKS for size in block_mask[-3:-1])


def _is_always_true(mask_mod: GraphModule) -> bool:
    result = pytree.tree_leaves(mask_mod.graph.output_node().args)[0]
    return result.target == "new_ones" and len(result.users) == 1


def _block_table(grid: _Grid, counts: Tensor, columns: Tensor, block: Sequence[int]) -> Tensor:
    """Whether each block is among the first `counts` entries of its row's list, as [B, H, rows, columns]."""
    entries = torch.arange(columns.shape[-1], dtype=torch.int32, device=columns.device)
    wanted = torch.arange(
        (grid.lengths[3] + block[1] - 1) // block[1], dtype=torch.int32, device=columns.device
    )
    is_hit = (columns[..., None, :] == wanted[:, None]) & (entries < counts[..., None, None])
    table = is_hit.any(-1)[(None,) * (4 - columns.ndim)]
    for dim in (0, 1):
        if table.shape[dim] != 1 and table.shape[dim] != grid.lengths[dim]:  # as in PyTorch, the lists repeat
            table = table.index_select(dim, grid.positions[dim].flatten() % table.shape[dim])
    return table


def _by_element(grid: _Grid, table: Tensor, block: Sequence[int]) -> Tensor:
    batch, heads, rows, columns = table.shape
    copies = table[:, :, :, None, :, None].expand(batch, heads, rows, block[0], columns, block[1])
    elements = copies.reshape(batch, heads, rows * block[0], columns * block[1])
    return in_groups(elements[:, :, : grid.lengths[2], : grid.lengths[3]], grid.groups)


def _varying(mod: GraphModule, count: int) -> dict[Node, None]:
    """The nodes that depend on the first `count` arguments, which are the score and the positions."""
    found = dict.fromkeys(mod.graph.find_nodes(op="placeholder")[:count])
    for node in mod.graph.nodes:
        if node.op != "output" and any(operand in found for operand in node.all_input_nodes):
            found[node] = None
    return found


def _mod_obstacle(name: str, mod: GraphModule, count: int) -> str | None:
    """A mod is written for one score. On tensors it means the same if all its steps are on scalars."""
    varying = _varying(mod, count)
    for node in list(varying)[count:]:
        if node.target is operator.getitem:
            table, indices = node.args[0], pytree.tree_leaves(node.args[1])
            is_scalar = [_is_scalar(index) and not _is_bool(index) for index in indices]
            is_valid = torch.is_tensor(_example(table)) and all(is_scalar)
        else:
            is_valid = _is_pointwise(node) and all(map(_is_scalar, (node, *node.all_input_nodes)))
        if not is_valid:
            return f"its {name} calls {op_name(node.target)}, and not as a pointwise op on scalars"
    return None


def _is_scalar(value: Any) -> bool:
    example = _example(value)
    return not example.ndim if isinstance(example, Tensor) else isinstance(example, _NUMBERS)


def _is_bool(value: Any) -> bool:
    return isinstance(value, bool) or getattr(_example(value), "dtype", None) is torch.bool


def _is_pointwise(node: Node) -> bool:
    name = op_name(node.target).removeprefix("aten.")
    is_operator = getattr(node.target, "__module__", None) == "_operator"
    if is_operator or name in _OPERATOR_METHODS or name in _UNTAGGED_POINTWISE.split():
        return True
    if name in ("max", "min"):
        return len(node.all_input_nodes) == 2
    packet = None if name.endswith("_") else getattr(torch.ops.aten, name, None)
    return packet is not None and any(
        torch.Tag.pointwise in getattr(packet, n).tags for n in packet.overloads()
    )


@dataclass(frozen=True)
class _Row:
    """A tensor with some of its indices, as in the middle of `bias[h][i][j]`."""

    table: Tensor
    indices: tuple[Any, ...]


class _Mod(Interpreter):  # type: ignore[misc]
    """Runs a score_mod or a mask_mod for all positions at once."""

    def __init__(self, mod: GraphModule, grid: _Grid) -> None:
        super().__init__(mod)
        self._grid = grid

    def run(self, *args: Any) -> Any:
        count = next(n for n, arg in enumerate(args) if arg is self._grid.positions[-1]) + 1
        self._varying = _varying(self.module, count)
        return pytree.tree_leaves(super().run(*args))[0]

    def run_node(self, node: Node) -> Any:
        if node.op == "placeholder" or node not in self._varying:
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        with self._set_current_node(node):
            if node.target is operator.getitem:
                row = args[0] if isinstance(args[0], _Row) else _Row(args[0], ())
                row = _Row(row.table, (*row.indices, *pytree.tree_leaves(args[1])))
                return row if len(row.indices) < row.table.ndim else self._grid.lookup(row.table, row.indices)
            args, kwargs = pytree.tree_map_only(Tensor, self._with_axes, (args, kwargs))
            result = getattr(self, node.op)(_IN_PLACE.get(node.target, node.target), args, kwargs)
            if node.target in _IN_PLACE and isinstance(args[0], Tensor):
                result = self.env[node.args[0]] = result.to(args[0].dtype)
            return result

    def _with_axes(self, x: Tensor) -> Tensor:
        """Lets a scalar's dtype count in promotion, as it does when all operands are scalars."""
        is_wide = not x.ndim and x.itemsize == 8 and x.device == self._grid.positions[0].device
        return x.unsqueeze(0) if is_wide else x
