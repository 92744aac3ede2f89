"""The table of weight names and layouts between mcore and transformers."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

Layout = Callable[[torch.Tensor, Any], Sequence[torch.Tensor]]


class Part(NamedTuple):
    """A view of an mcore tensor that holds one transformers tensor, and that tensor's shape."""

    view: torch.Tensor
    shape: tuple[int, ...]


def _whole(tensor: torch.Tensor, config: Any) -> Sequence[torch.Tensor]:
    return [tensor]


def _halves(tensor: torch.Tensor, config: Any) -> Sequence[torch.Tensor]:
    return tensor.chunk(2)


def _by_group(tensor: torch.Tensor, config: Any) -> Sequence[torch.Tensor]:
    """mcore keeps each group's query heads, key and value together."""
    heads = tensor.unflatten(0, (config.num_query_groups, -1, config.kv_channels))
    return heads[:, :-2], heads[:, -2], heads[:, -1]


_PREFIXES = {
    r"^decoder\.layers": "model.layers",
    r"\.self_attention\.": ".self_attn.",
    r"\.core_attention\.": ".",
    r"\.experts\.local_experts\.": ".experts.",
}
# Each row: a piece of an mcore name, what replaces it for each transformers tensor, and the layout.
_Table = dict[str, tuple[list[str], Layout]]
_COMMON: _Table = {
    "embedding.word_embeddings": (["model.embed_tokens"], _whole),
    "decoder.final_layernorm": (["model.norm"], _whole),
    "output_layer": (["lm_head"], _whole),
    "input_layernorm": (["input_layernorm"], _whole),
    "pre_mlp_layernorm": (["post_attention_layernorm"], _whole),
    "linear_proj": (["o_proj"], _whole),
    "linear_fc1": (["gate_proj", "up_proj"], _halves),
    "linear_fc2": (["down_proj"], _whole),
    "router.weight": (["gate.weight"], _whole),
    "router.expert_bias": (["gate.e_score_correction_bias"], _whole),
}
_GQA: _Table = {
    "linear_qkv": (["q_proj", "k_proj", "v_proj"], _by_group),
    "q_layernorm": (["q_norm"], _whole),
    "k_layernorm": (["k_norm"], _whole),
}
_MLA: _Table = {
    "linear_q_proj": (["q_proj"], _whole),
    "linear_q_down_proj": (["q_a_proj"], _whole),
    "q_layernorm": (["q_a_layernorm"], _whole),
    "linear_q_up_proj": (["q_b_proj"], _whole),
    "linear_kv_down_proj": (["kv_a_proj_with_mqa"], _whole),
    "kv_layernorm": (["kv_a_layernorm"], _whole),
    "linear_kv_up_proj": (["kv_b_proj"], _whole),
    "linear_wq_b": (["wq_b"], _whole),
    "linear_wk": (["wk"], _whole),
    "k_norm": (["k_norm"], _whole),
    "linear_weights_proj": (["weights_proj"], _whole),
}


def transformers_parts(tensors: Mapping[str, torch.Tensor], config: Any) -> dict[str, Part]:
    """Views of tensors that are named as in `named_weights`, by their transformers names.

    Loading writes through the views and saving reads them, so the two cannot disagree.
    """
    table = _COMMON | (_MLA if config.multi_latent_attention else _GQA)
    any_row = re.compile(rf"\b({'|'.join(map(re.escape, table))})\b")
    parts = {}
    for name, tensor in tensors.items():
        for pattern, replacement in _PREFIXES.items():
            name = re.sub(pattern, replacement, name)
        if not (row := any_row.search(name)):
            raise KeyError(f"mcore's weight {name} has no transformers name.")
        targets, layout = table[row[0]]
        for target, view in zip(targets, layout(tensor.detach(), config), strict=True):
            shape = (view.numel() // tensor[0].numel(), *tensor.shape[1:])
            parts[name.replace(row[0], target)] = Part(view, shape)
    return parts
