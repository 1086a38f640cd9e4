"""The backend of `torch.compile(model, backend="tilefuse")`. Importing it imports PyTorch."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule

from tilefuse.backend import decompositions, interpolation, support
from tilefuse.backend.cleanup import assign_in_place, clean, keep_assertions
from tilefuse.backend.cuda_graphs import Recorder
from tilefuse.backend.partition import partitioned
from tilefuse.backend.region import without_collections
from tilefuse.backend.report import GraphReport, Report
from tilefuse.backend.saving import separate
from tilefuse.backend.sizes import detach_sizes
from tilefuse.fusion.errors import InputError
from tilefuse.options import NAMES, Options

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
    given = {
        "allow_tf32": torch.backends.cuda.matmul.fp32_precision == "tf32",
        **_MODES[mode],
        **(options or {}),
    }
    if unknown := [name for name in given if name not in _OPTIONS]:
        raise InputError(f"{unknown[0]!r} is not an option of the backend. Use {', '.join(_OPTIONS)}.")
    report = given.pop("report", None)
    if not isinstance(report, Report | None):
        raise InputError(f"The option report is {report!r}. Pass a tilefuse.backend.Report(), and print it.")
    if (wants_graphs := given.pop("cuda_graphs", False)) not in (True, False):
        raise InputError(f"cuda_graphs={wants_graphs!r} must be True or False.")
    chosen = Options().updated(given)
    recorder = Recorder() if wants_graphs and chosen.device != "sim" else None
    _warn_if_on_host(example_inputs, chosen)
    lower = partial(_lower, options=chosen, report=report or Report(), recorder=recorder)
    compiler = aot_autograd(
        fw_compiler=partial(lower, kind="forward"),
        bw_compiler=partial(lower, kind="backward"),
        inference_compiler=partial(lower, kind="inference"),
        partition_fn=partial(separate, device_type=support.device_type(chosen)),
        decompositions=decompositions.table(),
        keep_inference_input_mutations=recorder is None,  # a CUDA graph would write to its copy of an input
    )
    interpolation.keep_whole(module)
    keep_assertions(module)
    with without_collections():
        return compiler(module, example_inputs)


def _lower(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    kind: str,
    options: Options,
    report: Report,
    recorder: Recorder | None,
) -> Any:
    report.graphs.append(GraphReport(kind))
    clean(module)
    if kind == "inference":
        assign_in_place(module)
    detach_sizes(module, support.device_type(options))
    outer = partitioned(module, options, report.graphs[-1])
    outer.graph.set_codegen(torch.fx.graph._BoxedCodeGen())
    outer.recompile()
    run = outer.forward if recorder is None else recorder.wrap(outer.forward, module, kind)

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
