"""From 0.20, the indexer rounds its head weights to bf16 by default, even in an fp32 model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...engine import Gate, Patch
from ..source import DSA, upstream

_PROJECT = "_project_indexer_weights"


def _project(stock: Callable[..., Any], self: Any, x: Any) -> Any:
    import torch

    config = self.config
    quantized = config.fp8 or config.fp4
    rounds = config.dsa_indexer_weights_proj_output_dtype == "bf16"
    if rounds and not quantized and x.dtype == config.params_dtype == torch.float32:
        return self.linear_weights_proj(x)[0]
    return stock(self, x)


PATCHES = (
    Patch(
        name="dsa_head_weights",
        kind="fix",
        target=DSA,
        gate=Gate(">=0.20", lambda module: hasattr(module.DSAIndexer, _PROJECT)),
        reason="In an fp32 model, the indexer silently rounds its head weights to bf16.",
        install=lambda module, edits: edits.wrap(module.DSAIndexer, _PROJECT, _project),
        upstream=upstream("0.21.0", DSA),
        layer="DSAIndexer",
    ),
)
