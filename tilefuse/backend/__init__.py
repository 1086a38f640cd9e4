"""The backend of `torch.compile(model, backend="tilefuse")`. Importing it imports PyTorch."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._guards import CompileContext, TracingContext
from torch.fx import GraphModule

from tilefuse.backend import decompositions, interpolation, support, tf32
from tilefuse.backend.cleanup import clean, drop_host_copies, keep_assertions
from tilefuse.backend.cuda_graphs import Boxed, Recorder
from tilefuse.backend.draws import gather_seeds
from tilefuse.backend.flex import take_flex_attention
from tilefuse.backend.graph_cache import Entry, Lowered, Traced
from tilefuse.backend.losses import take_linear_losses
from tilefuse.backend.mutation import assign_early
from tilefuse.backend.partition import partitioned
from tilefuse.backend.region import compile_ahead
from tilefuse.backend.report import GraphReport, Report
from tilefuse.backend.saving import separate
from tilefuse.backend.scores import find_scores, mark_remade
from tilefuse.backend.sdpa import taking_sdpa
from tilefuse.backend.sizes import detach_sizes
from tilefuse.fusion.errors import Error, InputError
from tilefuse.options import NAMES, Options
from tilefuse.runtime import cache as cubins
from tilefuse.runtime import progress
from tilefuse.runtime.garbage import without_collections

__all__ = ["Report", "compile_graph"]

_MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "reduce-overhead": {"cuda_graphs": True},
    "max-autotune": {"cuda_graphs": True, "tune": True},
    "max-autotune-no-cudagraphs": {"tune": True},
}
_OPTIONS = [*(name for name in NAMES if name != "schedule"), "cuda_graphs", "report"]


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str = "default",
    options: Mapping[str, Any] | None = None,
) -> Any:
    """What `backend="tilefuse"` names. It also serves as `backend=compile_graph`."""
    if mode not in _MODES:
        raise InputError(f"mode={mode!r} is unknown. Use one of {', '.join(map(repr, _MODES))}.")
    given = {"allow_tf32": tf32.switches(), **_MODES[mode], **(options or {})}
    if unknown := [name for name in given if name not in _OPTIONS]:
        raise InputError(f"{unknown[0]!r} is not an option of the backend. Use {', '.join(_OPTIONS)}.")
    report = given.pop("report", None)
    if not isinstance(report, Report | None):
        raise InputError(f"The option report is {report!r}. Pass a tilefuse.backend.Report(), and print it.")
    if (wants_graphs := given.pop("cuda_graphs", False)) not in (True, False):
        raise InputError(f"cuda_graphs={wants_graphs!r} must be True or False.")
    chosen = Options().updated(given)
    if "allow_tf32" not in (options or {}):
        tf32.guard_switches(module)
    recorder = Recorder() if wants_graphs and chosen.device != "sim" else None
    _warn_if_on_host(example_inputs, chosen)
    name = _name()
    reports: list[GraphReport] = []
    start = partial(_start, reports=reports, recorder=recorder)
    with without_collections(), progress.showing(name), ExitStack() as compiling:
        compiling.enter_context(cubins.batch())
        entry = Entry(name, module, example_inputs, chosen, recorder is not None)
        if is_new := (compiled := entry.load(start)) is None:
            try:
                compiled, traced = _trace(module, example_inputs, chosen, recorder, start)
            except TensorifyScalarRestartAnalysis:
                entry.save_restart()
                raise
            entry.save(traced)
        if report is not None:
            report.graphs += reports
        if not chosen.tune:  # a tuner needs real tensors, and the card to itself
            compile_ahead([region for each in reports for region in each.regions], are_new=is_new)
        with suppress(Error):  # the first call raises it again, with a reproducer
            compiling.close()
    return compiled


def _name() -> str:
    """The compiled function, and Dynamo's numbers for it and for this compile of it."""
    context = TracingContext.try_get()
    codes = context.traced_code if context else []
    return f"{codes[0].co_name if codes else 'graph'} [{CompileContext.current_compile_id()}]"


def _trace(
    module: GraphModule,
    inputs: Sequence[Any],
    options: Options,
    recorder: Recorder | None,
    start: Callable[[Lowered], Boxed],
) -> tuple[Any, Traced]:
    traced, device_type = Traced(), support.device_type(options)

    def lower(graph: GraphModule, inputs: Sequence[Any], *, kind: str) -> Boxed:
        progress.update(f"partitioning the {kind} graph")
        if kind != "backward" and (context := TracingContext.try_get()):
            traced.metadata = context.fw_metadata
            traced.metadata.bw_donated_idxs = []  # no saved tensor is overwritten, so retain_graph works
        clean(graph)
        if kind == "inference":
            gather_seeds(graph)
            for scores in find_scores(graph.graph, device_type):
                mark_remade(scores, device_type)
        drop_host_copies(graph, device_type)
        assign_early(graph, device_type)
        detach_sizes(graph, device_type)
        report, capture = GraphReport(kind), recorder.inspect(graph, kind) if recorder else None
        traced.graphs.append(Lowered(partitioned(graph, options, report), report, capture))
        return start(traced.graphs[-1])

    def partition(*args: Any, **kwargs: Any) -> Any:
        forward, traced.backward = separate(*args, device_type=device_type, **kwargs)
        return forward, traced.backward

    compiler = aot_autograd(
        fw_compiler=partial(lower, kind="forward"),
        bw_compiler=partial(lower, kind="backward"),
        inference_compiler=partial(lower, kind="inference"),
        partition_fn=partition,
        decompositions=decompositions.table(device_type),
        keep_inference_input_mutations=True,
    )
    interpolation.keep_whole(module)
    keep_assertions(module)
    take_flex_attention(module, device_type)
    take_linear_losses(module, device_type)
    progress.update("tracing with AOTAutograd")
    # Left to the first backward pass, that graph would be compiled on a thread that Ctrl-C does not reach.
    # A gradient mostly has its output's strides. AOTAutograd copies one that has others than it guessed.
    config = torch._functorch.config.patch(
        force_non_lazy_backward_lowering=True, donated_buffer=False, guess_tangent_strides_as_outputs=True
    )
    with config, taking_sdpa(module, device_type):
        return compiler(module, inputs), traced


def _start(graph: Lowered, *, reports: list[GraphReport], recorder: Recorder | None) -> Boxed:
    reports.append(graph.report)
    run = graph.module.forward
    if recorder is not None and graph.capture is not None:
        run = recorder.wrap(graph.module, graph.capture, graph.report.kind)

    def call(args: list[Any]) -> Any:
        return run(args)

    vars(call)["_boxed_call"] = True
    return call


def _warn_if_on_host(inputs: Sequence[Any], options: Options) -> None:
    places = {value.device.type for value in inputs if isinstance(value, torch.Tensor) and value.ndim}
    if places == {"cpu"} and options.device != "sim":
        warnings.warn(
            "The tensors are on the CPU, so tilefuse leaves them to PyTorch. Move the model to a CUDA GPU, "
            "or pass options={'device': 'sim'} to run it on the simulator.",
            stacklevel=1,
        )


# An installed package is found through its entry point. This is for a checkout.
if "tilefuse" not in torch.compiler.list_backends(()):
    torch._dynamo.register_backend(compile_graph, name="tilefuse")
