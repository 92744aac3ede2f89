"""The attention methods whose results differ between releases."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any, NamedTuple

import torch


class MLATensors(NamedTuple):
    """Packed input gives tensors that start `[tokens, ...]`; other input `[length, batch, ...]`."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    q_compressed: torch.Tensor
    kv_compressed: torch.Tensor


class InferenceTensors(NamedTuple):
    """`block_table` is None unless the context batches dynamically."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    rotary_pos_emb: Any
    attn_mask_type: Any
    block_table: torch.Tensor | None = None


def mla_query_key_value(attention: Any, hidden_states: torch.Tensor, **kwargs: Any) -> MLATensors:
    """`MLASelfAttention.get_query_key_value_tensors`, with the five results of 0.16 and later.

    The compressed tensors are the inputs of the up projections. Releases that return three values
    compute them too, so they are picked up on the way.
    """
    direct = attention.config.q_lora_rank is None
    query_projection = attention.linear_q_proj if direct else attention.linear_q_up_proj
    projections = [query_projection, attention.linear_kv_up_proj]
    inputs: dict[torch.nn.Module, torch.Tensor] = {}

    def remember(module: torch.nn.Module, args: tuple[torch.Tensor, ...]) -> None:
        inputs[module] = args[0]

    with ExitStack() as hooks:
        for projection in projections:
            hooks.enter_context(projection.register_forward_pre_hook(remember))
        tensors = attention.get_query_key_value_tensors(hidden_states, **kwargs)
    if len(tensors) == 3:
        compressed = [inputs[projection] for projection in projections]
        packed = kwargs.get("packed_seq_params") is not None
        tensors = (*tensors, *(x.flatten(0, -2) if packed else x for x in compressed))
    return MLATensors(*tensors)


def adjust_key_value_for_inference(
    attention: Any,
    inference_context: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    rotary_pos_emb: Any = None,
    **kwargs: Any,
) -> InferenceTensors:
    """`Attention._adjust_key_value_for_inference`, with the six results of 0.13 and later.

    Further arguments go by keyword, because their order changes between releases.
    """
    tensors = attention._adjust_key_value_for_inference(
        inference_context, query, key, value, rotary_pos_emb, **kwargs
    )
    return InferenceTensors(*tensors)
