"""A fusion: tensors in a networkx graph, with the sizes that they depend on."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import networkx as nx

from tilefuse.fusion.dtypes import DataType
from tilefuse.fusion.errors import Location
from tilefuse.fusion.index import algebra
from tilefuse.fusion.index.expr import Expr, Index, Var
from tilefuse.fusion.index.sizes import Sizes
from tilefuse.fusion.ir.nodes import Copy, CopyOp, MmaOp, Op, rebuild
from tilefuse.fusion.ir.printer import describe
from tilefuse.fusion.ir.tensor import Strided, TensorView
from tilefuse.fusion.schedule.parallel import MemoryType, Pipeline
from tilefuse.fusion.target.gpu import Gpu, typical_gpu

if TYPE_CHECKING:
    from tilefuse.fusion.ops.fitting import Limit


class Fusion:
    """The graph has a node for each TensorView and an edge from each operand to its consumer."""

    def __init__(self, name: str = "fusion", sizes: Sizes | None = None) -> None:
        self.name = name
        self.sizes = Sizes() if sizes is None else sizes
        self.graph: nx.DiGraph[TensorView] = nx.DiGraph()
        self.inputs: list[TensorView] = []
        self.outputs: list[TensorView] = []
        self.scalar_limits: list[tuple[TensorView, Limit]] = []  # what ops require of run-time scalars
        self.revision = 0  # counts the changes to the graph, for those who remember facts about it
        self._sorted: list[TensorView] | None = None
        # What a schedule adds for the kernel as a whole.
        self.gpu: Gpu = typical_gpu("sm_90a")
        self.pipelines: list[Pipeline] = []
        self.index_bits = 32
        self.min_blocks_per_sm = 1
        self.dependent_launch = False

    def add(
        self,
        definition: Op | None,
        shape: Iterable[Index],
        dtype: DataType,
        *,
        reduced: Iterable[int] = (),
        name: str | None = None,
        location: Location | None = None,
    ) -> TensorView:
        """A new tensor. `shape` includes the axes that it reduces, whose positions are `reduced`."""
        name = name or f"t{len(self.graph)}"
        tv = TensorView(self, name, tuple(shape), frozenset(reduced), dtype, location)
        self.graph.add_node(tv, serial=len(self.graph))
        self.define(tv, definition)
        return tv

    def add_input(
        self, name: str, shape: Iterable[Index], dtype: DataType, memory: Strided | None
    ) -> TensorView:
        """A tensor in global memory or, with no `memory`, a scalar that is passed by value."""
        tv = self.add(None, shape, dtype, name=name)
        if memory is not None:
            tv.memory_type, tv.memory = MemoryType.Global, memory
        self.inputs.append(tv)
        return tv

    def add_output(self, value: TensorView, memory: Strided, name: str | None = None) -> TensorView:
        """A copy of `value` in global memory. So an output is never an input, a reduction or an operand."""
        op = CopyOp(Copy.Plain, (value,))
        tv = self.add(op, value.extents, value.dtype, name=name or "out", location=value.location)
        tv.memory_type, tv.memory = MemoryType.Global, memory
        self.outputs.append(tv)
        return tv

    def define(self, tv: TensorView, definition: Op | None) -> None:
        """Give `tv` a definition in place of the one that it has."""
        self.revision, self._sorted = self.revision + 1, None
        if tv.definition is not None:
            self.graph.remove_edges_from(list(self.graph.in_edges(tv)))
        tv.definition = definition
        self.graph.add_edges_from((operand, tv) for operand in tv.operands)

    @property
    def tensors(self) -> list[TensorView]:
        """Every tensor, operands first, and otherwise in the order of definition."""
        if self._sorted is None:
            serial: dict[TensorView, int] = nx.get_node_attributes(self.graph, "serial")
            self._sorted = list(nx.lexicographical_topological_sort(self.graph, key=serial.__getitem__))
        return list(self._sorted)

    @property
    def mmas(self) -> list[TensorView]:
        """The results of the MmaOps."""
        return [tv for tv in self.tensors if isinstance(tv.definition, MmaOp)]

    def import_tensors(
        self,
        wanted: Sequence[TensorView],
        known: dict[TensorView, TensorView],
        sizes: Mapping[Var, Expr] | None = None,
    ) -> list[TensorView]:
        """Define here, unscheduled, the `wanted` tensors of another fusion and what they are computed from.

        `known` maps that fusion's tensors to ours. It must cover the inputs that are reached, and it is
        extended. `sizes` replaces size variables.
        """

        def resize(e: Expr) -> Expr:
            return algebra.substitute(e, sizes or {})

        stack = list(reversed(wanted))
        while stack:
            tv = stack[-1]
            if tv in known:
                stack.pop()
            elif missing := [operand for operand in tv.operands if operand not in known]:
                stack += reversed(missing)
            else:
                assert tv.definition is not None, f"input {tv.name} has no counterpart"
                known[tv] = self.add(
                    rebuild(
                        tv.definition, [known[operand] for operand in tv.operands], resize if sizes else None
                    ),
                    [resize(axis.extent) for axis in tv.logical],
                    tv.dtype,
                    reduced=[d for d, axis in enumerate(tv.logical) if axis.is_reduction],
                    name=tv.name,
                    location=tv.location,
                )
        return [known[tv] for tv in wanted]

    def __str__(self) -> str:
        return describe(self)
