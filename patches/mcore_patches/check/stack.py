"""What this process has really loaded and run, as opposed to what is installed."""

from __future__ import annotations

import re
from importlib import import_module
from typing import Any

import torch

import mcore_compat

# By the autograd function that a kernel leaves in the graph.
_BACK_ENDS = {
    r"transformer_engine\..*FusedAttn": "cuDNN, through Transformer Engine",
    r"flash_attn.*FlashAttn": "flash-attn",
    r"fla\.ops\.gated_delta_rule": "fla's GDN kernels",
    r"fla\.ops\.kda": "fla's KDA kernels",
    r"mcore_compat\.kernels\.(flash|dsa\.\w+_triton)": "mcore-compat's Triton kernels",
}


def te_cudnn() -> str | None:
    """The cuDNN that Transformer Engine loaded: the system's where there is one, not torch's."""
    if not mcore_compat.has_te():
        return None
    return ".".join(map(str, import_module("transformer_engine.pytorch.utils").get_cudnn_version()))


def versions() -> dict[str, str]:
    """The device, and each library that the layers can use on it."""
    found = mcore_compat.installed()
    names = ["megatron-core", "torch"]
    if on_gpu := torch.cuda.is_available():
        names += ["triton", "transformer-engine", "flash-attn", "fla-core"]
    stack = {"device": torch.cuda.get_device_name() if on_gpu else "CPU"}
    stack |= {name: found[name] or "not installed" for name in names}
    if cudnn := te_cudnn():
        stack["cuDNN loaded by TE"] = cudnn
    return stack


def back_end(output: torch.Tensor) -> str:
    """Whose kernels computed the attention or the recurrence behind this tensor."""
    nodes: set[Any] = set()
    waiting = [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    functions = [node._forward_cls for node in nodes if hasattr(node, "_forward_cls")]
    names = [f"{function.__module__}.{function.__name__}" for function in functions]
    found = (x for pattern, x in _BACK_ENDS.items() if any(re.match(pattern, y) for y in names))
    return ", ".join(found) or "PyTorch"
