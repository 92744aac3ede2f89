"""Streams safetensors shards into a model, one tensor at a time."""

from __future__ import annotations

import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

import mcore_compat

from ..errors import InputError, reading
from .model import Model
from .names import transformers_parts
from .source import Source

logger = logging.getLogger(__name__)

_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


def load(
    source: Source,
    dtype: torch.dtype,
    device: torch.device,
    overrides: dict[str, Any],
    *,
    critic: bool = False,
) -> Model:
    """Build the model and fill every weight. A critic's value head starts at zero."""
    shards = {shard: _names_in(shard) for shard in source.shards()}
    model = Model(source, dtype, device, overrides, critic=critic)
    weights = mcore_compat.named_weights(model)
    weights.pop("value_head.weight", None)
    parts = transformers_parts(weights, model.config)
    stored = {name for names in shards.values() for name in names}
    _refuse(source, "lacks", parts.keys() - stored)
    _refuse(source, "has unused", stored - parts.keys() - _dispensable(stored))

    for shard, names in shards.items():
        with safe_open(shard, framework="pt") as file:
            for name in parts.keys() & names:
                tensor, (view, shape) = file.get_tensor(name), parts[name]
                if tensor.shape != shape:
                    raise InputError(
                        f"{shard}: {name} has shape {tuple(tensor.shape)}, "
                        f"but config.json gives {shape}."
                    )
                view.copy_(tensor.view(view.shape))
    if _HEAD in stored and _HEAD not in parts and not critic:
        _check_tied(model, next(shard for shard, names in shards.items() if _HEAD in names))
    return model


def _names_in(shard: Path) -> list[str]:
    """Empty tensors hold no weights: transformers stores them for zero shared experts."""
    with reading(shard), safe_open(shard, framework="pt") as file:
        names = file.keys()
        return [name for name in names if all(file.get_slice(name).get_shape())]


def _dispensable(stored: set[str]) -> set[str]:
    """What transformers passes over too: stored RoPE tables and multi-token prediction layers."""
    mtp = tuple(name.removesuffix("eh_proj.weight") for name in stored if ".eh_proj.w" in name)
    if mtp:
        logger.warning("Multi-token prediction layers are not loaded or exported: %s", mtp)
    return {_HEAD} | {x for x in stored if x.startswith(mtp) or x.endswith("rotary_emb.inv_freq")}


def _refuse(source: Source, problem: str, names: Collection[str]) -> None:
    if names:
        more = f" and {len(names) - 8} more" if len(names) > 8 else ""
        raise InputError(
            f"{source.folder} {problem} weights: {', '.join(sorted(names)[:8])}{more}."
        )


def _check_tied(model: Model, shard: Path) -> None:
    with safe_open(shard, framework="pt") as file:
        if not file.get_tensor(_HEAD).to(model.output_weight).equal(model.output_weight):
            raise InputError(
                f"{shard}: {_HEAD} differs from {_EMBEDDING}, but config.json ties them. "
                "Set tie_word_embeddings to false there."
            )
