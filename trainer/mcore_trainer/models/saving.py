"""Writes a model in transformers' format, one shard at a time."""

from __future__ import annotations

import json
import secrets
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import torch

import mcore_compat
from mcore_compat.collectives import from_each

from ..errors import InputError
from . import fp8, lora
from .export_config import exported_companions, exported_config
from .files import together
from .model import Model
from .shards import Shard
from .source import COMPANIONS, INDEX, WEIGHTS, weight_files
from .transfer import write_shards


def save(model: Model, folder: Path, *, quantize: bool) -> None:
    """All ranks write. A model that is in the folder stays until all new files are whole."""
    if model.adapter and folder.resolve() == model.source.folder.resolve():
        raise InputError(f"{folder} holds the adapter's base model; save into another folder.")
    if (folder / lora.CONFIG).exists():
        raise InputError(
            f"{folder} holds an adapter ({lora.CONFIG}), which transformers would put on top of "
            "the model; save into another folder."
        )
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
    return None if replicas.rank() else shard.tensor.detach()


def _write_companions(model: Model, folder: Path, factors: Mapping[str, torch.Tensor]) -> None:
    source, dtype = model.source, str(model.config.params_dtype).removeprefix("torch.")
    config = exported_config(source.config_json, dtype, source.companions)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    for name, content in exported_companions(source.companions).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    if model.stored.fp8:
        model.stored.fp8.save(folder)
    if model.adapter:
        multimodal = source.text is not source.config
        model.adapter.save(factors, folder / lora.FOLDER, source.name, multimodal)


def _replace(folder: Path, staging: Path, with_tokenizer: bool) -> None:
    new = {
        path: folder / path.relative_to(staging) for path in staging.rglob("*") if path.is_file()
    }
    old = _files_of_model(folder, with_tokenizer)
    for path in new:  # safetensors makes its files private to their owner.
        shutil.copymode(staging / "config.json", path)
    for path, target in new.items():
        target.parent.mkdir(exist_ok=True)
        path.replace(target)
    for path in old - set(new.values()):
        path.unlink()
        if path.parent != folder and not any(path.parent.iterdir()):
            path.parent.rmdir()


def _files_of_model(folder: Path, with_tokenizer: bool) -> set[Path]:
    """Left in place, an earlier model's weights, adapter or template could be loaded instead."""
    names = [WEIGHTS, INDEX, "model*-of-*.safetensors", fp8.SCALES]
    names += [f"{lora.FOLDER}/{name}" for name in (lora.CONFIG, lora.WEIGHTS)]
    names += COMPANIONS if with_tokenizer else ()
    files = {path for name in names for path in folder.glob(name)}
    with suppress(InputError):  # An index may give its shards any names.
        files |= set(weight_files(folder)) & set(folder.glob("*.safetensors"))
    return files
