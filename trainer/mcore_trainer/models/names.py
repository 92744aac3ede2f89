"""The table of weight names and layouts between mcore and transformers."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from mcore_compat import gdn_variant

Layout = Callable[[torch.Tensor, Any], Sequence[torch.Tensor | list[torch.Tensor]]]
Weights = Mapping[str, torch.Tensor]


def within(weights: Weights, prefix: str) -> Weights:
    """The weights of one submodule, by their names inside it."""
    start = f"{prefix}."
    return {name.removeprefix(start): x for name, x in weights.items() if name.startswith(start)}


class Part(NamedTuple):
    """Views of mcore tensors that, joined along their second axis, hold one transformers tensor."""

    views: list[torch.Tensor]
    shape: tuple[int, ...]

    def read(self, *, copy: bool = True) -> torch.Tensor:
        if len(self.views) > 1:
            return torch.cat(self.views, dim=1).view(self.shape)
        view = self.views[0]
        return (view.clone() if copy else view).reshape(self.shape).contiguous()

    def write(self, tensor: torch.Tensor) -> None:
        first, pieces = self.views[0], [tensor]
        if len(self.views) > 1:
            joined = tensor.view(len(first), -1, *first.shape[2:])
            pieces = list(joined.split([view.shape[1] for view in self.views], dim=1))
        for view, piece in zip(self.views, pieces, strict=True):
            view.copy_(piece.view(view.shape))


def _whole(tensor: torch.Tensor, config: Any) -> Sequence[torch.Tensor]:
    return [tensor]


def _halves(tensor: torch.Tensor, config: Any) -> Sequence[torch.Tensor]:
    return tensor.chunk(2)


def _by_group(tensor: torch.Tensor, config: Any) -> Sequence[torch.Tensor]:
    """mcore keeps together each group's query heads, their output gates if any, key and value."""
    heads = tensor.unflatten(0, (config.num_query_groups, -1, config.kv_channels))
    queries = heads[:, :-2]
    if getattr(config, "attention_output_gate", False):  # transformers has each gate by its query.
        queries = queries.unflatten(1, (2, -1)).transpose(1, 2)
    return queries, heads[:, -2], heads[:, -1]


def gdn_section_rows(config: Any) -> dict[str, int]:
    """Query, key, value and z; then GDN's b and a, or GDN2's f, e(rase) and w."""
    heads = config.linear_num_value_heads
    rows = dict.fromkeys("qkfe", config.linear_num_key_heads * config.linear_key_head_dim)
    return (
        rows | dict.fromkeys("vzw", heads * config.linear_value_head_dim) | {"b": heads, "a": heads}
    )


def _gdn_rows(*targets: str, by_key_head: bool = False) -> Layout:
    """mcore has GDN's sections in turn. A target's letters say which ones it holds."""

    def layout(tensor: torch.Tensor, config: Any) -> Sequence[torch.Tensor | list[torch.Tensor]]:
        key_heads, rows = config.linear_num_key_heads, gdn_section_rows(config)
        if not by_key_head:
            return tensor.split([sum(map(rows.__getitem__, target)) for target in targets])
        sections = iter(tensor.split([rows[letter] for letter in "".join(targets)]))
        return [[next(sections).unflatten(0, (key_heads, -1)) for _ in x] for x in targets]

    return layout


_PREFIXES = {
    r"^decoder\.layers": "model.layers",
    r"\.self_attention\.(?=in_proj|conv1d|A_log|dt_bias|out_)": ".linear_attn.",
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
_HYBRID: _Table = {
    **{name: ([name], _whole) for name in ("conv1d", "A_log", "dt_bias", "out_proj")},
    "out_norm": (["norm"], _whole),
    "shared_experts.linear_fc1": (["shared_expert.gate_proj", "shared_expert.up_proj"], _halves),
    "shared_experts.linear_fc2": (["shared_expert.down_proj"], _whole),
    "shared_experts.gate_weight": (["shared_expert_gate.weight"], _whole),
}
_QKVZ, _BA = ["in_proj_qkv", "in_proj_z"], ["in_proj_b", "in_proj_a"]
_QWEN3_5: _Table = {
    "in_proj": (_QKVZ + _BA, _gdn_rows("qkv", "z", "b", "a")),
    "in_proj_qkvz": (_QKVZ, _gdn_rows("qkv", "z")),
    "in_proj_ba": (_BA, _gdn_rows("b", "a")),
}
_OTHER_HYBRIDS: dict[str, _Table] = {
    "qwen3_next": {
        "in_proj": (["in_proj_qkvz", "in_proj_ba"], _gdn_rows("qkvz", "ba", by_key_head=True)),
        "in_proj_qkvz": (["in_proj_qkvz"], _gdn_rows("qkvz", by_key_head=True)),
        "in_proj_ba": (["in_proj_ba"], _gdn_rows("ba", by_key_head=True)),
    },
    "gdn2": {
        "in_proj": ([*_QKVZ, "in_proj_f", "in_proj_b", "in_proj_w"], _gdn_rows("qkv", *"zfew")),
    },
}


def transformers_parts(
    tensors: Mapping[str, torch.Tensor], config: Any, model_type: str
) -> dict[str, Part]:
    """Views of tensors that are named as in `named_weights`, by their transformers names.

    Loading writes through the views and saving reads them, so the two cannot disagree.
    """
    table = _COMMON | (_MLA if config.multi_latent_attention else _GQA)
    if gdn_variant(config):
        table |= _HYBRID | _OTHER_HYBRIDS.get(model_type, _QWEN3_5)
    any_row = re.compile(rf"\b({'|'.join(map(re.escape, table))})\b")
    parts = {}
    for name, tensor in tensors.items():
        for pattern, replacement in _PREFIXES.items():
            name = re.sub(pattern, replacement, name)
        if not (row := any_row.search(name)):
            raise KeyError(f"mcore's weight {name} has no transformers name.")
        targets, layout = table[row[0]]
        for target, held in zip(targets, layout(tensor.detach(), config), strict=True):
            views = held if isinstance(held, list) else [held]
            rows = sum(view.numel() for view in views) // tensor[0].numel()
            parts[name.replace(row[0], target)] = Part(views, (rows, *tensor.shape[1:]))
    return parts
