"""A definition traced together with its gradients, and cut into a forward and a backward fusion."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tilefuse.arguments import Argument, Scalar, TensorSpec, describe, map_leaves
from tilefuse.autograd.chains import Softmaxes
from tilefuse.compiler import InternalError
from tilefuse.dispatch import Dispatcher
from tilefuse.fusion import ops
from tilefuse.fusion.autodiff.reverse import gradients, reached
from tilefuse.fusion.autodiff.saving import saved_tensors
from tilefuse.fusion.autodiff.slicing import slice_logits
from tilefuse.fusion.dtypes import DataType, Kind
from tilefuse.fusion.errors import InputError
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import Expr, Var
from tilefuse.fusion.ir.nodes import Constant, is_assertion, rebuild
from tilefuse.fusion.ir.rewrite import Rewriter
from tilefuse.fusion.ir.tensor import Strided, TensorView
from tilefuse.fusion.ir.traverse import backward_slice
from tilefuse.fusion.ops.context import OpCall, current_fusion, running, taping
from tilefuse.guards.values import Held, is_plain
from tilefuse.options import Options
from tilefuse.program import Program
from tilefuse.reproducer import add_reproducer
from tilefuse.result_order import Order, ResultOrders
from tilefuse.runtime.views import View
from tilefuse.scheduler import plan
from tilefuse.scheduler.passes.rounding import to_round
from tilefuse.specialization import Specialization
from tilefuse.trace_cache import Traces
from tilefuse.tracing import Call, Source, Trace


class Pass(Source):
    """The part of a trace that computes `results` from `leaves`. The trace's guards must hold for its calls.

    A size that is no axis of a leaf comes as one more argument: a vector of that length, which is not read.
    """

    is_known_valid = False
    result_orders: Sequence[Order | None]

    def __init__(
        self,
        name: str,
        leaves: Sequence[TensorView],
        results: Sequence[TensorView],
        orders: Sequence[Order | None],
        options: Options,
        rounded: Collection[TensorView] = (),
        zeros: Collection[TensorView] = (),
        checks: bool = True,
    ) -> None:
        self.name, self.leaves, self.results, self.result_orders = name, leaves, results, orders
        self._rounded, self._zeros, self._checks = rounded, zeros, checks
        fusion, given = results[0].fusion, set(leaves)
        self.sizes, self._resolve = fusion.sizes, fusion.sizes.resolve
        self.scalars = {tv for tv in leaves if tv.definition is None and tv.memory is None}
        needed = set(backward_slice(results, lambda tv: tv in given or tv in zeros))
        self._tensors = [tv for tv in fusion.tensors if tv in needed and tv not in given]
        self.lengths = self._missing_sizes()
        self.dispatcher = Dispatcher(self, options)

    def _missing_sizes(self) -> list[Var]:
        used: list[Expr] = [extent for tv in self.leaves for extent in tv.extents]
        shown = set(map(self._resolve, used))

        def note(e: Expr) -> Expr:
            used.append(e)
            return e

        for tv in self._tensors:
            used += [axis.extent for axis in tv.logical]
            if tv.definition is not None:
                rebuild(tv.definition, tv.operands, note)
        found = {var for e in used for var in self._resolve(e).vars}
        return [var for var in self.sizes.hints if var in found and var not in shown]

    def shapes(self, sizes: Mapping[Var, Any]) -> list[list[Any]]:
        """The shapes of the results."""
        return [[algebra.evaluate(self._resolve(e), sizes) for e in tv.extents] for tv in self.results]

    def compile(self, sizes: Mapping[Var, int], leaves: Sequence[Any]) -> tuple[Program, int]:
        """The pass as a program, and the bytes of its temporaries."""
        lengths = [TensorSpec([sizes[var]], DataType.UInt8, [0]) for var in self.lengths]
        compiled, job = self.dispatcher.compile_job([*leaves, *lengths], {}, None)
        return Program(self.dispatcher, compiled), sum(job.temporary_bytes)

    def specs(self, sizes: Mapping[Var, int]) -> list[TensorSpec]:
        """Describes each result."""
        return [
            TensorSpec(shape, tv.dtype, View.dense(tuple(shape), tv.dtype, order).strides)
            for tv, shape, order in zip(self.results, self.shapes(sizes), self.result_orders, strict=True)
        ]

    def names(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[str]:
        return [tv.name for tv in self.leaves] + [f"{var.name}_long" for var in self.lengths]

    def __call__(self, /, *args: TensorView, **kwargs: Any) -> list[TensorView]:
        fusion = current_fusion()
        assert fusion is not None
        known = dict(zip(self.leaves, args, strict=False))
        axes = [
            *(
                (self._resolve(e), new)
                for tv, x in known.items()
                for e, new in zip(tv.extents, x.extents, strict=True)
            ),
            *((var, x.extents[0]) for var, x in zip(self.lengths, args[len(self.leaves) :], strict=True)),
        ]
        symbols = {old: new for old, new in reversed(axes) if isinstance(old, Var)}
        sizes = {var: algebra.substitute(self._resolve(var), symbols) for var in self.sizes.hints}
        for old, new in axes:
            is_equal = fusion.sizes.unify(new, algebra.substitute(old, symbols))
            assert is_equal, "a pass gets the shapes that its trace has bound"
        for var, definition in self.sizes.derived.items():  # passes look for sizes that differ by a constant
            is_shifted = len(definition.vars) == 1 and not (definition - next(iter(definition.vars))).vars
            if is_shifted and (self._resolve(var).vars | self._resolve(definition).vars) <= symbols.keys():
                fusion.sizes.unify(sizes[var], fusion.sizes.extent(algebra.substitute(definition, sizes)))
        copies = Rewriter(self.results[0].fusion, sizes, into=fusion)
        copies.known = known
        for tv in self._tensors:
            if tv in self._zeros:
                shape = [algebra.substitute(extent, sizes) for extent in tv.extents]
                known[tv] = fusion.add(Constant(0.0), shape, tv.dtype, location=tv.location)
            elif is_assertion(tv) and not self._checks:
                known[tv] = known[tv.operands[0]]
            else:
                value = copies[tv]
                with running(OpCall("cast", fusion, tv.location)):
                    known[tv] = ops.cast(value, value.dtype) if tv in self._rounded else value
        limits = self.results[0].fusion.scalar_limits
        fusion.scalar_limits += [(known[tv], limit) for tv, limit in limits if tv in known]
        return [known[tv] for tv in self.results]


def _without_data(argument: Argument) -> Any:
    if (view := argument.view) is None:
        return argument.value if isinstance(argument.value, float) else Scalar(argument.value, argument.dtype)
    return TensorSpec(view.shape, view.dtype, view.strides)


def _weakly(_: str, value: Any) -> Any:
    """A trace must not keep a method's object alive."""
    return value if is_plain(value) or isinstance(value, TensorSpec | Scalar) else Held(value)


def _strongly(_: str, value: Any) -> Any:
    if isinstance(value, Held) and (value := value()) is None:
        raise ReferenceError
    return value


class _SlicedOptions(Options):
    """The slices' products share operands, and in one kernel they would all be held. So only chains fuse."""

    def for_planner(self, *, keeps_names: bool) -> plan.Options:
        return replace(super().for_planner(keeps_names=keeps_names), fuse="never")


class Backward:
    """The backward pass for the results that have a cotangent."""

    def __init__(self, joint: Joint, present: Sequence[int]) -> None:
        """A pass is linear in the cotangents, so whatever follows from absent ones alone is zero."""
        seeds = [joint.cotangents[n] for n in present]
        live, zeros = set(seeds), set(joint.cotangents.values()).difference(seeds)
        for tv in joint.fusion.tensors:
            if not live.isdisjoint(tv.operands):
                live.add(tv)
            elif not zeros.isdisjoint(tv.operands):
                zeros.add(tv)
        sources = set().union(*(joint.sources[n] for n in present))
        self.positions = [n for n in joint.gradients if joint.inputs[n] in sources]  # of the inputs
        results = [joint.gradients[n] for n in self.positions]
        kept = set(joint.kept)
        used = set(backward_slice(results, lambda tv: tv in kept or tv in zeros))
        self.reads = [n for n, tv in enumerate(joint.kept) if tv in used]
        # A gradient lies in memory as its input does, or PyTorch would copy it.
        orders = [memory.order if (memory := joint.inputs[n].memory) else None for n in self.positions]
        options = replace(joint.options, params=None, schedule=None)
        if joint.is_sliced:
            options = _SlicedOptions(**vars(options))
        leaves = [*seeds, *(joint.kept[n] for n in self.reads)]
        name = f"{joint.fusion.name}_backward"
        # The forward pass has made every check of the data.
        self.work = Pass(name, leaves, results, orders, options, joint.rounded, zeros, checks=False)


class Joint(Trace):
    """A trace with its gradients. `wanted` are the places of the run-time inputs that require one."""

    def __init__(
        self,
        options: Options,
        wanted: Sequence[int],
        source: Source,
        call: Call,
        inputs: Sequence[Argument],
        specializations: Sequence[Specialization],
    ) -> None:
        with taping() as tape:
            super().__init__(source, call, inputs, specializations, options=options)
        fusion, results = self.fusion, self.returned
        self.options, self.inputs = options, list(fusion.inputs)
        variables = {self.inputs[n] for n in wanted}
        self.sources = [reached(result, tape) & variables for result in results]
        self.cotangents = {
            n: fusion.add_input(f"grad{n}", tv.extents, tv.dtype, Strided.dense(tv.extents))
            for n, tv in enumerate(results)
            if self.sources[n]
        }
        seeds = [(results[n], cotangent) for n, cotangent in self.cotangents.items()]
        planning = options.for_planner(keeps_names=True)
        softmaxes = Softmaxes(fusion, results, planning)
        found = gradients(fusion, tape, seeds, set().union(*self.sources), softmaxes.idle_shifts)
        if softmaxes.spaces:
            both = Softmaxes(fusion, [*results, *found.values()], planning)
            both.reassociate()
            both.merge_sums()
        sliced: list[set[TensorView]] = []
        saved: list[TensorView] = []
        self._saved_at: Callable[[Mapping[Var, int]], list[TensorView]] | None = None
        if found and options.schedule is None:  # a schedule by hand is for the fusion as it was written
            sliced = slice_logits(fusion, tape, results, found)
            self._saved_at = partial(saved_tensors, fusion, results, list(found.values()), softmaxes.tiles)
            saved = self._saved_at(fusion.sizes.hints)
        self._saved = saved
        # Rounding is decided for both passes at once, so that they agree on each value that both compute.
        written = {*results, *saved, *found.values()}
        self.is_sliced, self.rounded = (
            bool(sliced),
            to_round(backward_slice([*results, *saved, *found.values()]), written).union(*sliced),
        )
        self.gradients = {n: found[tv] for n, tv in enumerate(self.inputs) if tv in found}
        outputs = [*results, *(tv for tv in saved if tv not in set(results))]
        used = set(backward_slice(found.values(), lambda tv: tv in set(saved)))
        # Where backward's operands are, among the inputs and then the outputs of the forward pass.
        values = [*self.inputs, *outputs]
        places = {tv: n for n, tv in reversed(list(enumerate(values)))}
        self.kept = [*(tv for tv in self.inputs if tv in used), *saved]
        self.kept_places = [places[tv] for tv in self.kept]
        # Results are arrays of the first argument's library, and one that requires a gradient is PyTorch's.
        self.leading = sorted(range(len(self.inputs)), key=lambda n: n not in wanted[:1])
        views = {tv: a.view for tv, a in zip(self.inputs, inputs, strict=True) if a.view}
        leaves, orders = [self.inputs[n] for n in self.leading], ResultOrders(outputs)(views)
        self.forward = Pass(fusion.name, leaves, outputs, orders, options, self.rounded)
        self.pack = self.packer()
        specs = iter([_without_data(argument) for argument in inputs])
        example = call.with_inputs(lambda *_: next(specs))
        self._source, self._example = source, map_leaves((example.args, example.kwargs), "", _weakly)
        self._backwards: dict[tuple[int, ...], Backward] = {}

    def bind(self, inputs: Sequence[Argument]) -> dict[Var, int] | None:
        """Refuses sizes at which other tensors would be saved, so that earlier calls decide no bits."""
        sizes = super().bind(inputs)
        if sizes is None or self._saved_at is None or self.fusion.sizes.hints.items() <= sizes.items():
            return sizes
        return sizes if set(self._saved_at(sizes)) == set(self._saved) else None

    def add_reproducer(self, error: InternalError) -> None:
        """A backward pass has no text form, so this gives the definition that it came from."""
        names = ", ".join(self.inputs[n].name for n in self.gradients)
        note = f"The fault is in the backward pass. To repeat it, execute this with gradients for {names}."
        with suppress(ReferenceError):
            args, kwargs = map_leaves(self._example, "", _strongly)
            add_reproducer(error, Dispatcher(self._source, self.options), args, kwargs, note)

    def backward(self, present: tuple[int, ...]) -> Backward:
        if present not in self._backwards:
            self._backwards[present] = Backward(self, present)
        return self._backwards[present]


@dataclass(frozen=True)
class Training:
    """The two passes of a call, to be read. The forward one returns the results and then what is `saved`."""

    forward: Program
    backward: Program
    saved: list[TensorSpec]  # apart from inputs and results
    backward_bytes: int  # what the backward pass needs between its kernels


def compile_training(
    source: Source, options: Options, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Training:
    given: list[Argument] = []
    Call(args, kwargs, source.names(args, kwargs)).with_inputs(
        lambda name, value: given.append(describe(name, value))
    )
    wanted = [
        n
        for n, a in enumerate(given)
        if a.view and getattr(a.value, "requires_grad", a.dtype.kind in (Kind.Float, Kind.Complex))
    ]
    joint, inputs, sizes = Traces(source, partial(Joint, options, wanted)).find(args, kwargs)
    if not joint.cotangents:
        raise InputError(f"No result of {source.name} depends on a tensor that requires a gradient.")
    specs = [_without_data(argument) for argument in inputs]
    outputs, backward = joint.forward.specs(sizes), joint.backward(tuple(joint.cotangents))
    kept = [[*specs, *outputs][joint.kept_places[n]] for n in backward.reads]
    forward, _ = joint.forward.compile(sizes, [specs[n] for n in joint.leading])
    program, temporary_bytes = backward.work.compile(sizes, [*(outputs[n] for n in joint.cotangents), *kept])
    return Training(forward, program, outputs[len(joint.returned) :], temporary_bytes)
