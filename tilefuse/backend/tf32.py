"""PyTorch's switches for tf32: one for matmuls, and cuDNN's for convolutions."""

from __future__ import annotations

from functools import reduce

import torch
from torch._dynamo import symbolic_convert
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch.fx import GraphModule


def switches() -> bool | str:
    """Where eager mode would use tf32. Without cuDNN, its convolutions are matmuls."""
    in_matmuls, cudnn = torch.backends.cuda.matmul.fp32_precision == "tf32", torch.backends.cudnn
    in_convolutions = cudnn.conv.fp32_precision == "tf32" if cudnn.enabled else in_matmuls
    return in_matmuls if in_matmuls == in_convolutions else "matmul" if in_matmuls else "conv"


def guard_switches(module: GraphModule) -> None:
    """Has Dynamo compile again if cuDNN's switch changes. By itself it watches only the other one."""
    graphs = (each.graph for each in module.modules() if isinstance(each, GraphModule))
    translator = getattr(symbolic_convert.tls, "current_tx", None)
    if translator is not None and any("conv" in str(node.target) for graph in graphs for node in graph.nodes):
        for path in ("backends.cudnn.enabled", "backends.cudnn.conv.fp32_precision"):
            source = reduce(AttrSource, path.split("."), translator.import_source("torch"))
            install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))
