"""Traced and partitioned graphs on disk, so that a later process skips AOTAutograd.

An entry holds the graphs that PyTorch runs, with their regions, the records from which AOTAutograd builds its
runtime wrappers, and the guards that tracing added. The regions' plans have entries of their own.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import sympy
import torch
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import TensorifyState
from torch._functorch._aot_autograd.aot_autograd_result import GenericAOTAutogradResult
from torch._functorch._aot_autograd.schemas import AOTConfig, MutationType
from torch._functorch.aot_autograd import AOT_COUNTER
from torch._guards import TracingContext
from torch.fx import GraphModule

from tilefuse.backend.cuda_graphs import Boxed, Capture
from tilefuse.backend.graph_key import UncacheableError, graph_key, shares_memory
from tilefuse.backend.graph_serial import Codec
from tilefuse.backend.report import GraphReport
from tilefuse.backend.steps import location_of
from tilefuse.options import Options
from tilefuse.runtime import store
from tilefuse.runtime.progress import logger


@dataclass(frozen=True)
class Lowered:
    """An inference, forward or backward graph in which calls of regions stand for all that was taken."""

    module: GraphModule
    report: GraphReport
    capture: Capture | None


@dataclass
class Traced:
    """What AOTAutograd has made of one of Dynamo's graphs."""

    graphs: list[Lowered] = field(default_factory=list)  # for inference, or forward and backward
    metadata: Any = None  # its ViewAndMutationMeta: which inputs change, which outputs are views, and so on
    backward: GraphModule | None = None  # in ATen's operators, which compiled autograd asks for


class Entry:
    """The place in the cache of a graph that Dynamo is compiling. Make it before the graph is changed."""

    def __init__(
        self, name: str, module: GraphModule, inputs: Sequence[Any], options: Options, has_cuda_graphs: bool
    ) -> None:
        self._name, self._inputs = name, inputs
        self._key: str | None = None
        try:
            if TracingContext.try_get() is None or TracingContext.get().fake_mode.shape_env is None:
                raise UncacheableError("it does not come from torch.compile")
            parts = [part for part in module.modules() if isinstance(part, GraphModule)]
            lines = [location_of(node) for part in parts for node in part.graph.nodes]
            self._key = graph_key(module, inputs, lines, (options, has_cuda_graphs))
        except UncacheableError as reason:
            logger.info("%s: tracing, and it cannot be cached, because %s", name, reason)
            return
        self._shapes = TracingContext.get().fake_mode.shape_env
        self._codec = Codec(lines, self._shapes.backed_var_to_val, options)
        self._known_facts = set(self._facts())

    def load(self, start: Callable[[Lowered], Boxed]) -> Callable[..., Any] | None:
        """What AOTAutograd would return. `start` makes a graph ready to run."""
        if self._key is None:
            return None
        try:
            members = store.PLANS.load(self._key) or {}
            floats, guards, metadata, listed = self._codec.loads(members["data.json"])
            graphs = [_lowered(*parts) for parts in listed]
            if not all(isinstance(g, sympy.Basic) and self._shapes.evaluate_expr(g) for g in guards):
                raise ValueError("a guard does not hold")
        except (KeyError, ValueError, TypeError):
            logger.info("%s: tracing, because no graph is cached for its code, inputs and modes", self._name)
            return None
        if floats:
            TensorifyState.force_specializations.update(floats)
            raise TensorifyScalarRestartAnalysis
        logger.info("%s: loaded its traced graph from disk", self._name)
        calls = [start(graph) for graph in graphs]
        return _wrapped(calls, graphs[-1], metadata, lambda: self._codec.loads(members["backward.json"]))

    def save(self, traced: Traced) -> None:
        if self._key is None:
            return
        guards = [fact for fact in self._facts() if fact not in self._known_facts]
        graphs = [
            (g.module, g.capture, g.report.kind, dict(g.report.taken), dict(g.report.left), g.report.regions)
            for g in traced.graphs
        ]
        mutates = any(x.mutation_type is not MutationType.NOT_MUTATED for x in traced.metadata.input_info)
        try:
            if mutates and shares_memory(self._inputs):  # AOTAutograd has more wrappers and guards for that
                raise UncacheableError("it changes an input, and some inputs share memory")
            if traced.metadata.is_rng_op_functionalized or traced.metadata.tokens:
                raise UncacheableError("it threads the state of a generator or of an effect")
            members = {
                "data.json": self._codec.dumps(([], guards, traced.metadata, graphs)),
                "backward.json": self._codec.dumps(traced.backward),
            }
        except UncacheableError as reason:
            logger.info("%s: it cannot be cached, because %s", self._name, reason)
        else:
            store.PLANS.save(self._key, members)

    def save_restart(self) -> None:
        """Notes that tracing has had Dynamo start again, with some floats as constants."""
        if self._key is not None:
            floats = sorted(TensorifyState.force_specializations)
            store.PLANS.save(self._key, {"data.json": self._codec.dumps((floats, [], None, []))})

    def _facts(self) -> list[Any]:
        """All that is assumed of the dynamic sizes. Dynamo turns it into guards."""
        shapes, known = self._shapes, self._shapes.backed_var_to_val
        facts = [guard.expr for guard in shapes.guards]
        facts += [sympy.Eq(*pair, evaluate=False) for pair in shapes.replacements.items() if pair[0] in known]
        for symbol in known:
            if (bounds := shapes.var_to_range.get(symbol)) is not None:
                facts += [symbol >= bounds.lower] if bounds.lower.is_Integer else []
                facts += [symbol <= bounds.upper] if bounds.upper.is_Integer else []
        return [fact for fact in facts if fact is not sympy.true]


def _lowered(module: GraphModule, capture: Capture | None, kind: str, *counts: Any) -> Lowered:
    taken, left, regions = counts
    return Lowered(module, GraphReport(kind, Counter(taken), Counter(left), regions), capture)


def _wrapped(
    calls: list[Boxed], last: Lowered, metadata: Any, read_backward: Callable[[], GraphModule]
) -> Callable[..., Any]:
    """Puts AOTAutograd's runtime wrappers around the graphs, by the path that its own cache takes."""

    def loadable(call: Boxed, **more: Any) -> Any:
        return SimpleNamespace(load=lambda inputs: call, post_compile=lambda call, config: call, **more)

    fields: dict[str, Any] = dict.fromkeys(each.name for each in dataclasses.fields(GenericAOTAutogradResult))
    fields.update(compiled_fw=loadable(calls[0]), runtime_metadata=metadata)
    fields.update(dispatch_wrappers=[], indices_of_inps_to_detach=[])
    if last.report.kind == "backward":
        gradients = last.module.graph.output_node().args[0]
        fields.update(
            compiled_bw=loadable(
                torch._dynamo.disable(calls[1]),
                backward_state_indices=[],
                num_symints_saved_for_bw_=metadata.num_symints_saved_for_bw,
            ),
            serialized_bw_module=SimpleNamespace(deserialize=read_backward),
            indices_of_inps_to_detach=[
                n for n, x in enumerate(metadata.input_info) if gradients[n] is None and _can_detach(x)
            ],
        )
    config = AOTConfig(None, None, None, {}, 0, next(AOT_COUNTER), metadata.keep_input_mutations)
    run = GenericAOTAutogradResult(**fields).wrap_post_compile([], config, {})
    forward: Callable[..., Any] = torch._dynamo.disable(lambda *args: run([*args]))
    return forward


def _can_detach(x: Any) -> bool:
    """AOTAutograd detaches such an input if it gets no gradient, so that its own graph is not run."""
    is_repointed = x.mutation_type is MutationType.MUTATED_IN_GRAPH and x.mutates_storage_metadata
    return x.requires_grad and not x.is_leaf and not is_repointed
