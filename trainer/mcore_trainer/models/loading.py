"""Streams safetensors shards into a model, one tensor at a time."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import safe_open

import mcore_compat

from ..errors import InputError, reading
from .fp8 import CODES, SUFFIX, BlockFP8
from .model import Model
from .source import Source
from .stored import Stored, others

logger = logging.getLogger(__name__)

_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


def load(
    source: Source,
    dtype: torch.dtype,
    device: torch.device,
    overrides: dict[str, Any],
    *,
    critic: bool = False,
    exportable: bool = True,
) -> Model:
    """Build the model and fill every weight. A critic's value head starts at zero."""
    if source.starts_at_random:
        logger.warning("%s has no weights, so the model starts from random ones.", source.folder)
        return _at_random(source, dtype, device, overrides, critic)
    homes = {name: shard for shard in source.shards() for name in _names_in(shard)}
    model = Model(source, dtype, device, overrides, critic=critic)
    stored = model.stored = Stored.of(homes)
    if getattr(source.config, "quantization_config", None):
        scales = {
            x.removesuffix(SUFFIX): t.clone() for x, t in _read(homes, filter(_is_scale, homes))
        }
        stored.fp8 = BlockFP8((source.folder / "config.json").read_text("utf-8"), scales, {}, {})
        homes = {name: shard for name, shard in homes.items() if not _is_scale(name)}
    parts, carried = model.parts(model.weights()), others(homes)
    passed_over = {_HEAD} | {name for name in homes if name.endswith("rotary_emb.inv_freq")}
    _refuse(source, "lacks", parts.keys() - homes.keys())
    _refuse(source, "has unused", homes.keys() - parts.keys() - carried - passed_over)

    for name, tensor in _read(homes, parts):
        if tensor.shape != parts[name].shape:
            raise InputError(
                f"{homes[name]}: {name} has shape {tuple(tensor.shape)}, "
                f"but config.json gives {parts[name].shape}."
            )
        parts[name].write(_real(source, stored, name, tensor.to(device)))
    if exportable and dist.get_rank() == 0:
        for name, tensor in _read(homes, carried):
            kind = torch.bfloat16 if tensor.dtype == CODES else tensor.dtype
            stored.carried[name] = _real(source, stored, name, tensor).to(kind, copy=True)
    if _HEAD in homes and _HEAD not in parts and not critic:
        _check_tied(model, homes[_HEAD])
    return model


def _at_random(
    source: Source, dtype: torch.dtype, device: torch.device, fields: dict[str, Any], critic: bool
) -> Model:
    """mcore's initial weights, the same for every rank and role."""
    fields = {
        "perform_initialization": True,
        "init_method_std": source.text.initializer_range,
    } | fields
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(0)
        mcore_compat.init_parallel(seed=0)
        return Model(source, dtype, device, fields, critic=critic)


def _is_scale(name: str) -> bool:
    return name.endswith(SUFFIX)


def _read(homes: dict[str, Path], names: Iterable[str]) -> Iterator[tuple[str, torch.Tensor]]:
    for shard, group in groupby(sorted(names, key=homes.__getitem__), key=homes.__getitem__):
        with safe_open(shard, framework="pt") as file:
            yield from ((name, file.get_tensor(name)) for name in group)


def _real(source: Source, stored: Stored, name: str, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.element_size() == 1 and not (stored.fp8 and name in stored.fp8.scales):
        raise InputError(
            f"{source.folder}: {name} is {tensor.dtype}, and so needs both {name}{SUFFIX} and a "
            "quantization_config in config.json."
        )
    return stored.fp8.decode(name, tensor) if stored.fp8 else tensor


def _names_in(shard: Path) -> list[str]:
    """Empty tensors hold no weights: transformers stores them for zero shared experts."""
    with reading(shard), safe_open(shard, framework="pt") as file:
        names = file.keys()
        return [name for name in names if all(file.get_slice(name).get_shape())]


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
