"""Two ways in which the indexer's loss silently depends on how a batch is laid out."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ...engine import Gate, Patch
from ..arguments import Call
from ..source import DSA, upstream

_SCHEDULES = "megatron.core.pipeline_parallel.schedules"
_MASKING = f"{DSA}_masking"
_VALID_ROWS = "extract_query_valid_rows_from_packed_seq_params"


def _scale_loss(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    import torch

    call = Call(stock, *args, **kwargs)
    if getattr(config := call["config"], "experimental_attention_variant", None) == "dsa":
        scale = torch.ones(1, device=torch.cuda.current_device())
        if config.grad_scale_func is not None:
            scale = config.grad_scale_func(scale)
        if not config.calculate_per_token_loss:
            scale = scale / call["num_microbatches"]
        sys.modules[DSA].DSAIndexerLossAutoScaler.set_loss_scale(scale.squeeze())
    return stock(*args, **kwargs)


def _leaves_loss_unscaled(module: ModuleType) -> bool:
    from megatron.core.transformer.transformer_config import TransformerConfig

    has_dsa = hasattr(TransformerConfig, "dsa_indexer_topk")
    return has_dsa and not hasattr(module, "_get_experimental_attention_variant_loss_scale_func")


def _valid_rows(stock: Callable[..., Any], params: Any, *, sq: int, **kwargs: Any) -> Any:
    from megatron.core.parallel_state import get_context_parallel_world_size

    from mcore_compat.rows import real_tokens

    rows = stock(params, sq=sq, **kwargs)
    split = get_context_parallel_world_size() > 1 or getattr(params, "cp_group", None) is not None
    if rows is None and not split and (rows := real_tokens(params, sq)) is not None:
        return rows[None]
    return rows


PATCHES = (
    Patch(
        name="dsa_loss_scale",
        kind="fix",
        target=_SCHEDULES,
        gate=Gate(">=0.16,<0.19", _leaves_loss_unscaled),
        reason="The indexer's gradient silently grows with the number of micro-batches.",
        install=lambda module, edits: edits.wrap(module, "forward_step_calc_loss", _scale_loss),
        upstream=upstream("0.18.2", _SCHEDULES),
    ),
    Patch(
        name="dsa_loss_padding",
        kind="fix",
        target=_MASKING,
        gate=Gate(">=0.19", lambda module: hasattr(module, _VALID_ROWS)),
        reason="A pack's alignment padding silently counts in the indexer's loss.",
        install=lambda module, edits: edits.wrap(module, _VALID_ROWS, _valid_rows),
        upstream=upstream("0.19.0", _MASKING),
    ),
)
