"""Writes a model in transformers' format, one shard at a time."""

from __future__ import annotations

import copy
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path

import torch

import mcore_compat
from mcore_compat.collectives import from_each

from ..errors import InputError
from . import fp8, lora
from .files import together
from .model import Model
from .shards import Shard
from .source import COMPANIONS, INDEX, WEIGHTS
from .transfer import write_shards


def save(model: Model, folder: Path, *, quantize: bool) -> None:
    """All ranks write. A model that is in the folder stays until all new files are whole."""
    if model.adapter and folder.resolve() == model.source.folder.resolve():
        raise InputError(f"{folder} holds the adapter's base model; save into another folder.")
    world = mcore_compat.process_groups().world
    staging = folder / f".saving-{from_each(secrets.token_hex(4), world)[0]}"
    model.refresh()
    try:
        write_shards(model, model.shards(), _of_first_replica, staging, extra=model.stored.carried)
        factors = model.adapter.gathered() if model.adapter else {}
        with together():
            if world.rank() == 0:
                _write_companions(model, staging, factors)
                if quantize:
                    fp8.quantize_folder(staging)
                _replace(folder, staging, model.source.has_tokenizer)
    finally:
        if world.rank() == 0:
            shutil.rmtree(staging, ignore_errors=True)


def _of_first_replica(shard: Shard) -> torch.Tensor | None:
    groups = mcore_compat.process_groups()
    replicas = groups.expert_replicas if shard.is_expert else groups.replicas
    return None if replicas.rank() else shard.tensor.detach().clone()


def _write_companions(model: Model, folder: Path, factors: Mapping[str, torch.Tensor]) -> None:
    config = copy.deepcopy(model.source.config)
    config.dtype = config.get_text_config().dtype = model.config.params_dtype
    vars(config).pop("auto_map", None)  # It points to code that is not exported.
    vars(config).pop("quantization_config", None)
    config.save_pretrained(folder)
    for name, content in model.source.companions.items():
        (folder / name).write_bytes(content)
    if model.stored.fp8:
        model.stored.fp8.save(folder)
    if model.adapter:
        source = model.source
        multimodal = source.text is not source.config
        model.adapter.save(factors, folder / lora.FOLDER, source.name, multimodal)


def _replace(folder: Path, staging: Path, with_tokenizer: bool) -> None:
    new = {
        path: folder / path.relative_to(staging) for path in staging.rglob("*") if path.is_file()
    }
    for path in new:  # safetensors makes its files private to their owner.
        shutil.copymode(staging / "config.json", path)
    for path, target in new.items():
        target.parent.mkdir(exist_ok=True)
        path.replace(target)
    # Left in place, an earlier model's weight files or chat template could be loaded instead.
    names = [WEIGHTS, INDEX, "model-*-of-*.safetensors", fp8.SCALES]
    names += COMPANIONS if with_tokenizer else ()
    for old in {path for name in names for path in folder.glob(name)} - set(new.values()):
        old.unlink()
