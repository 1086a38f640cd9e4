"""The first pass: one loop nest from the tensors' loop domains and inlining positions."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass, field

import networkx as nx

from tilefuse.codegen.analysis.context import Context
from tilefuse.codegen.analysis.geometry import grid_axis
from tilefuse.codegen.analysis.placement import copy_kind, exchanged_by, mma_instruction, refuse, uses_wgmma
from tilefuse.codegen.kernel_ir import Allocate, Body, For, Let, Pending, Stmt
from tilefuse.codegen.rewrite import expand, when
from tilefuse.codegen.select.lookups import bind, check_rows, lookups, taken_steps
from tilefuse.codegen.select.online import check_online, online_step
from tilefuse.codegen.select.values import source
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import ZERO, Expr, Less, Var
from tilefuse.fusion.ir.nodes import CopyOp, Number, SoFar, broadcast_index, term_operands
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ir.traverse import backward_slice, beneath
from tilefuse.fusion.schedule.domain import Align, IterDomain, Merge, Split, Zigzag
from tilefuse.fusion.schedule.parallel import Grid, Loop, MemoryType, Tile, Turns
from tilefuse.fusion.schedule.tile_scheduler import Sharing


@dataclass(frozen=True, eq=False)
class Compute(Pending):
    """One element of a tensor, or one instruction's tile of it."""

    tv: TensorView
    settled: Mapping[TensorView, Number] = field(default_factory=dict)  # masks whose value is known here


@dataclass(frozen=True, eq=False)
class Rescale(Pending):
    """Multiplies an online sum's registers by its decay."""

    tv: TensorView


@dataclass(frozen=True, eq=False)
class Deferred(Pending):
    """One step's MMAs of a tensor, which are to be issued in the next step."""

    tv: TensorView
    body: Body


@dataclass(frozen=True, eq=False)
class Initialize(Pending):
    """Sets a reduction's registers to its identity."""

    tv: TensorView


@dataclass(frozen=True, eq=False)
class Combine(Pending):
    """Finishes a reduction across the threads that share it."""

    tv: TensorView


@dataclass(frozen=True, eq=False)
class Exchange(Pending):
    """Finishes reductions across the visits to a shared tile. `body` is the rest of their scope."""

    tensors: tuple[TensorView, ...]
    body: Body


@dataclass(frozen=True, eq=False)
class PredicatedTile(Pending):
    """Unrolled, predicated work on a tile in registers. Most tiles need none of its predicates."""

    body: Body


@dataclass(frozen=True, eq=False)
class Fill(Pending):
    """Everything that writes one iteration's box of a tensor in shared memory or a circular buffer."""

    tv: TensorView
    body: Body


@dataclass(frozen=True, eq=False)
class Turn(Pending):
    """An iteration of a Turns loop, which belongs to one team."""

    team: Expr
    body: Body


def build_loops(_: Body, context: Context) -> Body:
    geometry = context.geometry
    for tv in context.placement.tensors:
        _check_loops(tv, context)
        check_online(tv, context)
        check_rows(tv, context)
        _suggest_names(tv, context)
    nests: list[Stmt] = []
    for group in _groups(context.placement.tensors, 0, context):
        body = _place(group, 0, context)
        has_grid = any(grid_axis(tv) is not None or tv.window is not None for tv in group)
        nests += body if has_grid else when(algebra.less(geometry.cluster_number, 1), body)
    return tuple(nests)


def _loop_id(tv: TensorView, level: int) -> tuple[int, IterDomain | None]:
    """A key that is equal for two tensors in the same loop at this level."""
    axis = tv.loop[level] if level < len(tv.loop) else None
    if axis is None or isinstance(tv.parallel_type(axis), Tile):
        return id(tv), None
    return id(tv.owner(axis)), axis


def _check_loops(tv: TensorView, context: Context) -> None:
    kinds = [tv.parallel_type(axis) for axis in tv.loop]
    first_tile = next((d for d, kind in enumerate(kinds) if isinstance(kind, Tile)), len(kinds))
    if first_tile < tv.depth or not all(isinstance(kind, Tile) for kind in kinds[first_tile:]):
        raise refuse(
            tv, f"{kinds[first_tile]} loops must be its innermost ones, with no tensor inlined in them."
        )
    for axis, kind in zip(tv.loop, kinds, strict=True):
        if (kind is Loop.Unroll or isinstance(kind, Tile)) and algebra.constant(axis.extent) is None:
            raise refuse(tv, f"{axis} runs as {kind}, which needs a constant extent. Split it first.")
    if tv.window is None:
        return
    is_shared = any(isinstance(step, Sharing) for step in tv.window.history)
    if (
        is_shared
        and tv.reduction_axes
        and not any(h.sharing for h in (*tv.hosts, *backward_slice(tv.operands)))
    ):
        raise refuse(tv, "its tiles are visited several times. Give it its part of each with take_share().")
    level = len(tv.window.outer)
    for reader in context.placement.readers[tv]:
        if any(_loop_id(reader, d) != _loop_id(tv, d) for d in range(level)):
            raise refuse(
                reader,
                f"it reads {tv.name} from outside the loops {list(tv.window.outer)} that hold it. "
                "Inline it in those loops too, or give it a cache_after() of its own.",
            )
        is_final = bool(tv.reduction_axes) and not isinstance(reader.definition, SoFar)
        needs_whole_box = is_final or tv.memory_type is not MemoryType.Local
        if needs_whole_box and _loop_id(reader, level) == _loop_id(tv, level):
            raise refuse(
                reader,
                f"it shares the loop {tv.loop[level]} with {tv.name}, which is unfinished there. "
                "Inline it further out.",
            )


def _suggest_names(tv: TensorView, context: Context) -> None:
    at = context.position(tv)
    for step in tv.transforms:
        if isinstance(step, Merge) and algebra.constant(step.whole.extent) is None:
            for axis in (step.whole, *step.inputs):
                context.names.setdefault(at[axis], axis.name)
            if step.group > 1:
                for e, name in step.landmarks(at).items():
                    context.names.setdefault(e, name)
        elif isinstance(step, Zigzag):
            context.names[at[step.whole]] = step.whole.name
        elif isinstance(step, Align):
            context.names.setdefault(step.lead(at), "lead")
        elif isinstance(step, Split):
            context.names.setdefault(step.outer.extent, f"{step.outer.name}_count")
            context.names.setdefault(step.inner.extent, f"{step.inner.name}_count")


def _groups(tensors: list[TensorView], level: int, context: Context) -> list[list[TensorView]]:
    """The tensors, grouped by their loop at this level, in an order that has sources before their readers."""
    members: dict[object, list[TensorView]] = {}
    for tv in tensors:
        members.setdefault(_loop_id(tv, level), []).append(tv)
    groups = list(members.values())
    if len(groups) == 1:
        return groups
    number = {tv: n for n, group in enumerate(groups) for tv in group}
    order: nx.DiGraph[int] = nx.DiGraph()
    order.add_nodes_from(range(len(groups)))
    for tv in tensors:
        sources = (number[read] for read in context.placement.sources[tv] if read in number)
        edges = ((n, number[tv]) for n in sources if n != number[tv])
        reads_old_value = isinstance(tv.definition, SoFar) and not tv.definition.includes_step
        order.add_edges_from(edge[::-1] if reads_old_value else edge for edge in edges)
    if not nx.is_directed_acyclic_graph(order):
        stuck = groups[nx.find_cycle(order)[0][0]][-1]
        raise refuse(
            stuck, "it shares loops with a tensor that must be finished first. Inline it further out."
        )

    def urgency(n: int) -> tuple[bool, bool, bool, bool, int]:
        """Ranks loads first, those from global memory above all, and then asynchronous MMAs.

        Other work then hides their latency. What waits for a deferred MMA to free its registers comes last.
        """
        placement, group = context.placement, groups[n]
        is_load = all(tv.window is not None and copy_kind(tv) for tv in group)
        is_late = any(mma.deferred_at for tv in group if not is_load for mma in placement.multipliers(tv))
        is_copied_on = is_load and any(placement.sources[tv] for tv in group)
        return not is_load, is_copied_on, not any(map(uses_wgmma, group)), is_late, n

    return [groups[n] for n in nx.lexicographical_topological_sort(order, key=urgency)]


def _starting_at(group: list[TensorView], level: int) -> list[TensorView]:
    return [tv for tv in group if tv.window is not None and len(tv.window.outer) == level]


def _nest(tensors: list[TensorView], level: int, context: Context) -> Body:
    body: Body = ()
    for group in reversed(_groups(tensors, level, context)):
        body = _place(group, level, context, body)
    return body


def _place(group: list[TensorView], level: int, context: Context, rest: Body = ()) -> Body:
    """One group's loop, with what must stand before and after it for the tensors that are stored here."""
    tv, axis = group[0], _loop_id(group[0], level)[1]
    body = (Compute(tv),) if axis is None else _loop(tv.owner(axis), axis, group, context)
    if len(group) == 1 and axis is not None and _folds_a_ragged_vector(tv, axis):
        parts = algebra.conjuncts(context.is_valid(tv, context.position(tv), tv.reducing))
        context.implied[tv, axis] = has_terms = algebra.all_of(p for p in parts if axis.var not in p.vars)
        body = when(has_terms, [PredicatedTile(body)])
    if level:
        body = _in_step(group, tv.loop[level - 1], body)
    if shared := tuple(stored for stored in _starting_at(group, level) if exchanged_by(stored)):
        rest = (Exchange(shared, rest),)
    for stored in _starting_at(group, level):
        if len(group) == 1 and (_folds_a_tile(stored) or context.placement.is_prologue(stored)):
            body = (PredicatedTile(body),)
        if stored.memory_type is MemoryType.Shared or stored.pipeline is not None:
            body = (Fill(stored, body),)
        if stored.reduction_axes and stored.memory_type is MemoryType.Local:
            body = (Initialize(stored), *body)
            rest = (Combine(stored), *rest)
        if stored.memory_type is MemoryType.Local:
            body = (Allocate(context.on_chip[stored].buffer), *body)
    return body + rest


def _in_step(group: list[TensorView], outer: IterDomain, nest: Body) -> Body:
    """A group's loops, with what the loop just outside them asks for."""
    steps = taken_steps(group[0].owner(outer), outer)
    if steps is not None and any(_reads_any(tv, steps.settled) for tv in group):
        whole = expand(nest, lambda s: [Compute(s.tv, steps.settled) if isinstance(s, Compute) else s])
        nest = when(algebra.less(0, steps.is_whole), whole, nest)
    for tv in (tv for tv in group if tv.deferred_at is outer):
        if len(group) > 1:
            raise refuse(tv, f"it is deferred, so nothing can be inlined in its loops inside {outer}.")
        nest = (Deferred(tv, nest),)
    return *(Rescale(tv) for tv in group if online_step(tv) is outer), *nest


def _reads_any(tv: TensorView, tensors: Container[TensorView]) -> bool:
    """Whether the tensor's own statements evaluate one of these."""
    evaluated = backward_slice(tv.operands, lambda operand: operand.window is not None)
    return any(operand in tensors for operand in evaluated)


def _folds_a_tile(tv: TensorView) -> bool:
    is_unrolled = all(tv.parallel_type(axis) is not Loop.Serial for axis in tv.reduced_loops)
    sources = backward_slice(tv.operands) if is_unrolled and tv.reduction_axes else ()
    return any(mma_instruction(source) for source in sources)


def _folds_a_ragged_vector(tv: TensorView, axis: IterDomain) -> bool:
    """Whether the loop adds up one vector of an aligned row. Only those at the row's ends need predicates."""
    is_vector = axis is tv.loop[-1] and axis in tv.reducing and tv.parallel_type(axis) is Loop.Unroll
    return is_vector and any(isinstance(step, Align) for step in tv.transforms)


def _loop(owner: TensorView, axis: IterDomain, group: list[TensorView], context: Context) -> Body:
    kind, geometry = owner.parallel_type(axis), context.geometry
    stop = _trip_count(owner, axis, group, context) if isinstance(kind, Loop | Turns) else axis.extent
    context.trip_counts[axis] = stop
    body = _nest(group, owner.loop.index(axis) + 1, context)
    found = lookups(owner, axis, context)
    match kind:
        case Loop():
            steps = taken_steps(owner, axis)
            counted = bind(steps.before_loop, owner, context) if steps else ()
            return *counted, For(axis.var, stop, found + body, unroll=kind is Loop.Unroll)
        case Turns(teams):
            return (For(axis.var, stop, (*found, Turn(axis.index % teams, body))),)
        case Grid():
            bound = (Let(axis.var, geometry.cluster_number), *found, *body)
            return when(algebra.less(geometry.cluster_number, axis.extent), bound)
    return body


def _trip_count(owner: TensorView, axis: IterDomain, group: list[TensorView], context: Context) -> Expr:
    """The axis's extent, less any last iterations that are overhang for the whole cluster."""
    at = context.position(owner)
    stop = algebra.substitute(axis.extent, {other.var: value for other, value in at.items()})
    fills_box = owner.window is not None and axis not in owner.reducing  # whose overhang may be read
    if owner.parallel_type(axis) is Loop.Unroll or fills_box:
        return stop
    outer = owner.loop[: owner.loop.index(axis)]
    uniform = {a.var for a in outer if isinstance(owner.parallel_type(a), Loop | Grid | Turns)} | {axis.var}
    varying = {var for loop in owner.loop for var in at[loop].vars} - uniform
    implied: list[Expr] = []
    for step in owner.transforms:
        valid = step.valid(at)
        if not isinstance(valid, Less) or not varying.isdisjoint(valid.vars):
            continue
        affine = algebra.linear(valid.a - valid.b, [axis.var])
        if affine is not None and (step_size := affine[1][axis.var]).lo > 0:
            needed = algebra.ceildiv(-affine[0], step_size)
            is_outermost = isinstance(step, Split) and step.outer is axis and not implied
            stop = needed if is_outermost else algebra.minimum(stop, needed)
            implied.append(valid)
    context.implied[owner, axis] = algebra.all_of(implied)
    sums = (tv for tv in group if axis in tv.reducing)
    if axis in owner.reducing and all(map(mma_instruction, sums)):
        stop = _without_zero_steps(owner, axis, stop, varying, context)
    if implied and axis in owner.reducing:
        context.may_be_empty.add(owner)
    return stop


def _without_zero_steps(
    mma: TensorView, axis: IterDomain, stop: Expr, varying: set[Var], context: Context
) -> Expr:
    """End an MMA's loop where an operand turns into padding for good, as after the last tap of a phase."""
    reducing = mma.reducing
    inner: dict[IterDomain, Expr] = {a: ZERO for a in mma.loop[mma.loop.index(axis) + 1 :] if a in reducing}
    first, anywhere = context.position(mma, inner), context.position(mma)
    for operand in term_operands(mma):
        operand = beneath(operand, lambda tv: isinstance(tv.definition, CopyOp))
        found = source(operand, broadcast_index(operand, [anywhere[a] for a in mma.logical]))
        for valid in algebra.conjuncts(found.valid) if found else ():
            if valid.vars and valid.vars.isdisjoint({axis.var, *varying}):  # as in a phase without taps
                stop = algebra.select(valid, stop, 0)
                context.may_be_empty.add(mma)
        found = source(operand, broadcast_index(operand, [first[a] for a in mma.logical]))
        for valid in algebra.conjuncts(found.valid) if found else ():
            if not isinstance(valid, Less) or not varying.isdisjoint(valid.vars):
                continue
            affine = algebra.linear(valid.a - valid.b, [axis.var])
            if affine is not None and affine[1][axis.var].lo > 0:
                stop = algebra.minimum(
                    stop, algebra.maximum(0, algebra.ceildiv(-affine[0], affine[1][axis.var]))
                )
                context.may_be_empty.add(mma)
    return stop
