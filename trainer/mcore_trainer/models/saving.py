"""Writes a model in transformers' format, one shard at a time."""

from __future__ import annotations

import copy
import json
import shutil
import tempfile
from pathlib import Path

import torch.distributed as dist
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors.torch import save_file

from ..errors import InputError
from . import fp8, lora
from .model import Model
from .names import Part
from .source import COMPANIONS, INDEX, WEIGHTS

SHARD_BYTES = 4 * 2**30


def save(model: Model, folder: Path, *, quantize: bool) -> None:
    """The first rank writes. A model that is in the folder stays until all new files are whole."""
    if model.adapter and folder.resolve() == model.source.folder.resolve():
        raise InputError(f"{folder} holds the adapter's base model; save into another folder.")
    try:
        if dist.get_rank() == 0:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as staging:
                _write(model, Path(staging))
                if quantize:
                    fp8.quantize_folder(Path(staging))
                _replace(folder, Path(staging), model.source.has_tokenizer)
    finally:
        dist.barrier(device_ids=[model.device.index] if model.device.type == "cuda" else None)


def _write(model: Model, folder: Path) -> None:
    model.refresh()
    parts = model.parts(model.weights())
    parts |= {name: Part([x], tuple(x.shape)) for name, x in model.stored.carried.items()}
    sizes = {
        name: views[0].new_empty(shape, device="meta") for name, (views, shape) in parts.items()
    }
    plan = split_torch_state_dict_into_shards(sizes, max_shard_size=SHARD_BYTES)
    for file, names in plan.filename_to_tensors.items():
        tensors = {name: parts[name].read().cpu() for name in names}
        save_file(tensors, folder / file, metadata={"format": "pt"})
    if plan.is_sharded:
        index = {"metadata": plan.metadata, "weight_map": plan.tensor_to_filename}
        (folder / INDEX).write_text(json.dumps(index, indent=2))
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
        model.adapter.save(folder / lora.FOLDER, source.name, source.text is not source.config)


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
