"""Streams safetensors shards into a model, one tensor at a time."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel

from ..errors import InputError
from .files import Reader
from .fp8 import CODES, SUFFIX, BlockFP8
from .lora import Lora
from .model import Model
from .shards import Outline
from .source import Source, weight_files
from .stored import Stored, others
from .transfer import read_shards

logger = logging.getLogger(__name__)

_HEAD = "lm_head.weight"


def load(
    source: Source,
    dtype: torch.dtype,
    device: torch.device,
    overrides: dict[str, Any],
    *,
    lora: Lora | None = None,
    critic: bool = False,
    exportable: bool = True,
    independent: bool = False,
) -> Model:
    """Build the model and fill every weight. A critic's value head starts at zero."""
    build = partial(Model, source, dtype, device, critic=critic, independent=independent)
    leads = exportable and dist.get_rank() == 0  # True for one model on one rank of a job.
    if source.starts_at_random:
        logger.warning("%s has no weights, so the model starts from random ones.", source.folder)
        model = _at_random(build, source, device, overrides)
        if lora:
            model.adapt(*lora)
    else:
        files = Reader(weight_files(source.folder))
        _fill(model := build(overrides), files, lora, critic=critic, carries=leads)
    if leads and model.why_not_fused:
        logger.warning(
            "The fused layers are off because of %s. mcore's own layers run instead, and compute "
            "a prompt again for each of its samples.",
            model.why_not_fused,
        )
    return model


def _fill(model: Model, files: Reader, lora: Lora | None, *, critic: bool, carries: bool) -> None:
    """The model that `carries` also keeps what only an export needs."""
    source, device = model.source, model.device
    stored = model.stored = Stored.of(files.homes)
    names = set(files.homes)
    if getattr(source.config, "quantization_config", None):
        scales = {x.removesuffix(SUFFIX): files[x].clone() for x in names if x.endswith(SUFFIX)}
        stored.fp8 = BlockFP8((source.folder / "config.json").read_text("utf-8"), scales, {}, {})
        names = {name for name in names if not name.endswith(SUFFIX)}
    shards, carried = model.shards(), others(names)
    outline = Outline.of(shards.values())
    parts = model.parts(outline.tensors)
    passed_over = {_HEAD} | {name for name in names if name.endswith("rotary_emb.inv_freq")}
    _refuse(source, "lacks", parts.keys() - names)
    _refuse(source, "has unused", names - parts.keys() - carried - passed_over)
    for name, part in parts.items():
        if files.shapes[name] != part.shape:
            raise InputError(
                f"{files.homes[name]}: {name} has shape {files.shapes[name]}, "
                f"but config.json gives {part.shape}."
            )
    if lora:  # It may refuse its targets, and nobody should wait for the weights to learn that.
        model.adapt(*lora)
    if _HEAD in names and _HEAD not in parts and not critic:
        _check_tied(files, f"{stored.prefix}embed_tokens.weight")
    decode = partial(_real, source, stored, device)
    for shard, values in read_shards(model, shards, outline, files.__getitem__, decode):
        shard.tensor.detach().copy_(values)
    if model.adapter:
        model.adapter.rebase()
    if carries:
        for name in sorted(carried):
            kind = torch.bfloat16 if (tensor := files[name]).dtype == CODES else tensor.dtype
            stored.carried[name] = _real(source, stored, tensor.device, name, tensor).to(
                kind, copy=True
            )
        if stored.fp8:  # This rank records the form of the other ranks' tensors too.
            for name in sorted((parts.keys() | carried) - stored.fp8.scales.keys()):
                stored.fp8.record(name, files[name])


def _at_random(
    build: Callable[..., Model], source: Source, device: torch.device, fields: dict[str, Any]
) -> Model:
    """mcore's initial weights, the same for every rank and role."""
    fields = {
        "perform_initialization": True,
        "init_method_std": source.text.initializer_range,
    } | fields
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(0)
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        return build(fields)


def _real(
    source: Source,
    stored: Stored,
    device: torch.device,
    name: str,
    tensor: torch.Tensor,
    index: int | slice = slice(None),
) -> torch.Tensor:
    """FP8 is decoded on the device. Any other tensor stays mapped from its file."""
    if stored.fp8 and name in stored.fp8.scales:
        return stored.fp8.decode(name, tensor, index, device)
    if tensor.element_size() == 1:
        raise InputError(
            f"{source.folder}: {name} is {tensor.dtype}, and so needs both {name}{SUFFIX} and a "
            "quantization_config in config.json."
        )
    return tensor[index]


def _refuse(source: Source, problem: str, names: Collection[str]) -> None:
    if names:
        more = f" and {len(names) - 8} more" if len(names) > 8 else ""
        raise InputError(
            f"{source.folder} {problem} weights: {', '.join(sorted(names)[:8])}{more}."
        )


def _check_tied(files: Reader, embedding: str) -> None:
    if not files[_HEAD].to(files[embedding].dtype).equal(files[embedding]):
        raise InputError(
            f"{files.homes[_HEAD]}: {_HEAD} differs from {embedding}, but config.json ties them. "
            "Set tie_word_embeddings to false there."
        )
