"""Verify and time kernels over a sweep of problems, with the flags of cutlass_profiler."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from tilefuse.commands import outputs
from tilefuse.fusion.errors import InputError, ScheduleError
from tilefuse.options import Options, target_to_run
from tilefuse.profiler import flags, kernels, measuring, problems, providers, report
from tilefuse.profiler.conv import CONV2D, CONV3D
from tilefuse.profiler.gemm import GEMM
from tilefuse.profiler.operation import Operation, Problem
from tilefuse.profiler.providers import Ours, ProblemDefinition, Vendor
from tilefuse.runtime import cache

OPERATIONS = {operation.name: operation for operation in (GEMM, CONV2D, CONV3D)}
_PROVIDERS = {
    "tilefuse": "ours",
    "cutlass": "ours",
    "cublas": "vendor",
    "cudnn": "vendor",
}
_LEADING = ("Problem", "Provider", "OperationKind", "Operation", "Disposition", "Status")
_TRAILING = ("Bytes", "Flops", "Flops/Byte", "Runtime", "GB/s", "GFLOPs")
_DEFAULT_PLOT = Path("roofline.png")
_SIMULATOR_BYTES_PER_SECOND = 3.35e12  # an H100's, to give the plot a roof


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(name: str, parse: Any, help: str, *, is_list: bool = False, **more: Any) -> None:
        spellings = dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"])
        parser.add_argument(*spellings, type=flags.argument_type(parse, is_list=is_list), help=help, **more)

    switch: dict[str, Any] = {"nargs": "?", "const": True, "metavar": "true|false"}
    add("operation", flags.one_of(OPERATIONS), f"{', '.join(OPERATIONS)} (default: gemm)", default=GEMM)
    add("problems", Path, "a table with a problem in each row, and flags as its columns", metavar="FILE.csv")
    add("kernels", str, "run every candidate whose name matches", is_list=True, default=[], metavar="PATTERN")
    add(
        "providers",
        flags.one_of(_PROVIDERS),
        "tilefuse (default), cublas, cudnn",
        is_list=True,
        default=["ours"],
    )
    add("warmup-iterations", flags.count, "calls before timing (default: 10)", default=10, metavar="N")
    add("profiling-iterations", flags.count, "calls in a timed turn (default: 100)", default=100, metavar="N")
    add("verification-enabled", flags.boolean, "compare with NumPy (default: true)", default=True, **switch)
    add("output", Path, "write the table here, and a summary to stdout", metavar="FILE.csv")
    add("append", flags.boolean, "add to --output", default=False, **switch)
    add(
        "plot",
        Path,
        "draw a roofline (default: roofline.png)",
        nargs="?",
        const=_DEFAULT_PLOT,
        metavar="FILE",
    )
    add("device", str, "cuda, cuda:N, N or sim (default: a GPU if there is one)")
    add("arch", str, "the instructions to use, such as sm_90a or sm_80")
    added: set[str] = set()
    groups = {name: operation.flags for name, operation in OPERATIONS.items()} | {"kernel": kernels.FLAGS}
    for title, members in groups.items():
        group = parser.add_argument_group(
            f"{title} flags", "Each takes a list (64,128) or a range (64:192:64)."
        )
        for flag in members:
            if flag.name not in added:
                flag.add_to(group)
                added.add(flag.name)


def _note(text: str) -> None:
    print(f"tilefuse: {text}", file=sys.stderr)


def _sizes(problem: Problem) -> str:
    return " ".join(f"{name}={value}" for name, value in problem.columns.items() if isinstance(value, int))


class _Sweep:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._operation: Operation = arguments.operation
        device = arguments.device
        asked = Options(f"cuda:{device}" if device and device.isdecimal() else device, arguments.arch)
        self.card = card = target_to_run(asked, None).card
        self._options = Options(f"cuda:{card.ordinal}" if card else "sim", arguments.arch)
        self._torch = providers.import_torch(card) if "vendor" in arguments.providers else None
        defaults = self._operation.problem(next(flags.sweep(self._operation.flags, {})))
        self.columns = [*_LEADING, *defaults.columns, *kernels.COLUMNS, *_TRAILING]
        self._table = [problems.Row()]
        if arguments.problems:
            required = [name for name in self._operation.sizes if not getattr(arguments, name)]
            self._table = problems.read(
                arguments.problems, self._operation.flags, required, _note, self.columns
            )
        if any(row.label for row in self._table):
            self.columns.append(report.LABEL)
        self.is_complete = True  # whether each row of --problems has a result

    def rows(self) -> Iterator[dict[str, Any]]:
        number = 0
        for listed in self._table:
            place = f"{listed.place}: " if listed.place else ""
            shared = {"OperationKind": self._operation.name}
            shared |= {report.LABEL: listed.label} if listed.label else {}
            has_result = False
            for values in flags.sweep(self._operation.flags, vars(self._arguments) | listed.values):
                number += 1
                try:
                    problem = self._operation.problem(values)
                except InputError as error:
                    _note(f"{place}problem {number}: {error}")
                    continue
                try:
                    for row in self._profile(problem, place):
                        has_result = True
                        yield {"Problem": number, **shared, **row}
                except Exception:
                    if place:
                        _note(f"{place}the sweep stops at this row")
                    raise
            if place and not has_result:
                _note(f"{place}this row has no result. Correct it, or start the line with '#'.")
                self.is_complete = False

    def _providers(self, definition: ProblemDefinition, place: str) -> list[Ours | Vendor]:
        ours: dict[str, Ours] = {}
        problem, arguments = definition.problem, self._arguments
        for values in flags.sweep(kernels.FLAGS, vars(arguments)) if "ours" in arguments.providers else ():
            try:
                for params in kernels.select(values, arguments.kernels, definition.candidates):
                    provider = Ours(definition, params)
                    ours[provider.operation] = provider
            except ScheduleError as error:
                _note(f"{place}{_sizes(problem)}: {error.message}")
        if self._torch:
            vendor = Vendor(self._operation.vendor, problem, self._torch, str(self._options.device))
            if vendor.is_supported:
                return [*ours.values(), vendor]
            _note(f"{place}{_sizes(problem)}: PyTorch has no call of {vendor.name} for this problem.")
        return list(ours.values())

    def _profile(self, problem: Problem, place: str) -> Iterator[dict[str, Any]]:
        arguments, definition = self._arguments, ProblemDefinition(problem, self._options)
        if not (chosen := self._providers(definition, place)):
            return
        if self.card:
            stages = (stage for one in chosen if isinstance(one, Ours) for stage in one.job.stages)
            with cache.batch() as batch:
                for stage in stages:
                    batch.start(stage.code.source, stage.code.build_arch)
        dispositions = ["not_verified"] * len(chosen)
        if arguments.verification_enabled:
            dispositions = ["passed" if right else "failed" for right in measuring.verify(problem, chosen)]
        times = [0.0] * len(chosen)
        if self.card and arguments.profiling_iterations:
            iterations = arguments.warmup_iterations, arguments.profiling_iterations
            times = measuring.seconds(self.card, problem, chosen, *iterations)
        for provider, disposition, seconds in zip(chosen, dispositions, times, strict=True):
            row = {"Provider": provider.name, "Operation": provider.operation, "Disposition": disposition}
            work = {
                "Bytes": problem.bytes,
                "Flops": problem.flops,
                "Flops/Byte": problem.flops // problem.bytes,
            }
            yield {
                **row,
                "Status": "success",
                **problem.columns,
                **provider.columns,
                **work,
                **_rates(problem, seconds),
            }


def _rates(problem: Problem, seconds: float) -> dict[str, float]:
    """The time and the rates in CUTLASS's units: milliseconds, and gigabytes of 2**30 bytes."""
    if not seconds:
        return {}
    return {
        "Runtime": seconds * 1e3,
        "GB/s": problem.bytes / seconds / 2**30,
        "GFLOPs": problem.flops / seconds / 1e9,
    }


def _summary(row: dict[str, Any], operation: Operation) -> str:
    sizes = " ".join(f"{name}={row[name]}" for name in operation.sizes)
    speed = f"  {row['Runtime'] * 1e3:.1f} us  {row['GFLOPs'] / 1e3:.1f} TFLOP/s" if "Runtime" in row else ""
    label = " ".join(row[report.LABEL].split()) + "  " if report.LABEL in row else ""
    return f"{label}{sizes}  {row['Disposition']}{speed}  {row['Operation']}"


def _check_outputs(arguments: argparse.Namespace) -> None:
    written = [outputs.OutputFile(arguments.output)] if arguments.output else []
    if arguments.plot:
        signature = report.PNG_SIGNATURE if arguments.plot is _DEFAULT_PLOT else None
        written.append(outputs.OutputFile(arguments.plot, "--plot", signature))
    outputs.check(written, [arguments.problems] if arguments.problems else [])


def run(arguments: argparse.Namespace) -> int:
    output, operation = arguments.output, arguments.operation
    own = {flag.name for flag in operation.flags}
    for other in OPERATIONS.values():
        if foreign := [f.name for f in other.flags if f.name not in own and getattr(arguments, f.name)]:
            raise InputError(f"{operation.name} has no --{foreign[0]}. Use --operation={other.name}.")
    if arguments.append and not output:
        raise InputError("--append needs --output=FILE.csv.")
    _check_outputs(arguments)
    roofline = report.Roofline(arguments.plot) if arguments.plot else None
    sweep, rows = _Sweep(arguments), []
    with outputs.Drafts() as drafts:
        try:
            with closing(report.Table(output, sweep.columns, drafts, append=arguments.append)) as table:
                for row in sweep.rows():
                    table.add(row)
                    rows.append(row)
                    if output:
                        print(_summary(row, operation), flush=True)
            if rows and not sweep.card:
                _note("nothing was timed, as this is the simulator.")
            if rows and roofline:
                card = sweep.card
                title = card.name if card else "Simulator, with an H100's memory"
                bandwidth = card.memory_bytes_per_second if card else _SIMULATOR_BYTES_PER_SECOND
                roofline.draw(drafts.of(arguments.plot), rows, title, bandwidth)
        except BaseException:  # an interrupted sweep keeps the rows that it has
            drafts.set_aside()
            raise
        if rows and sweep.is_complete and all(row["Disposition"] != "failed" for row in rows):
            return 0
        drafts.set_aside()
        return 1
