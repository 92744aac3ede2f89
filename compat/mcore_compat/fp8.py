"""FP8 training through Transformer Engine, which is imported only where FP8 is on."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any

import torch
from megatron.core import enums, fp8_utils

from .versions import mcore_version

TOKEN_MULTIPLE = 128
"""Weight gradients are quantized along the tokens, in blocks that divide this for every recipe."""


def check_fp8(config: Any, use_te: bool) -> None:
    """Refuse now what mcore would ignore, or refuse only at the first forward pass."""
    if not use_te:
        raise ValueError("FP8 training needs Transformer Engine, a GPU and bfloat16.")
    if config.fp8_recipe not in list(enums.Fp8Recipe):
        raise ValueError(f"megatron-core {mcore_version()} has no {config.fp8_recipe} FP8 recipe.")


def without_fp8(config: Any, *, building: bool = False) -> AbstractContextManager[Any]:
    """Layers that are built, or run, inside keep the config's `params_dtype`."""
    if not config.fp8:
        return nullcontext()
    te = import_module("transformer_engine.pytorch")
    return (te.fp8_model_init if building else te.fp8_autocast)(enabled=False)


@torch.no_grad()
def copy_to_quantized(parameters: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """Give each parameter, quantized or not, the values of its source, which may be flat."""
    pairs = list(zip(parameters, sources, strict=True))
    if hasattr(fp8_utils, "copy_tensors_to_quantized_params"):
        fp8_utils.copy_tensors_to_quantized_params(list(parameters), list(sources))
        return
    for parameter, source in pairs:
        if hasattr(fp8_utils, "copy_tensor_to_quantized_param"):
            fp8_utils.copy_tensor_to_quantized_param(parameter, source)
        else:
            parameter.copy_(source.view(parameter.shape))
