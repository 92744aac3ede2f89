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

import mcore_compat

from .model import Model
from .names import transformers_parts
from .source import COMPANIONS, INDEX, WEIGHTS

SHARD_BYTES = 4 * 2**30


def save(model: Model, folder: Path) -> None:
    """The first rank writes. A model that is in the folder stays until all new files are whole."""
    try:
        if dist.get_rank() == 0:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as staging:
                _write(model, Path(staging))
                _replace(folder, Path(staging), model.source.has_tokenizer)
    finally:
        dist.barrier(device_ids=[model.device.index] if model.device.type == "cuda" else None)


def _write(model: Model, folder: Path) -> None:
    parts = transformers_parts(mcore_compat.named_weights(model), model.config)
    sizes = {name: view.new_empty(shape, device="meta") for name, (view, shape) in parts.items()}
    plan = split_torch_state_dict_into_shards(sizes, max_shard_size=SHARD_BYTES)
    for file, names in plan.filename_to_tensors.items():
        tensors = {x: parts[x].view.to("cpu", copy=True).reshape(parts[x].shape) for x in names}
        save_file(tensors, folder / file, metadata={"format": "pt"})
    if plan.is_sharded:
        index = {"metadata": plan.metadata, "weight_map": plan.tensor_to_filename}
        (folder / INDEX).write_text(json.dumps(index, indent=2))
    config = copy.deepcopy(model.source.config)
    config.dtype = model.config.params_dtype
    vars(config).pop("auto_map", None)  # It points to code that is not exported.
    config.save_pretrained(folder)
    for name, content in model.source.companions.items():
        (folder / name).write_bytes(content)


def _replace(folder: Path, staging: Path, with_tokenizer: bool) -> None:
    for shard in staging.glob("*.safetensors"):  # safetensors makes them private to their owner.
        shutil.copymode(staging / "config.json", shard)
    new = {path.replace(folder / path.name) for path in list(staging.iterdir())}
    # Left in place, an earlier model's weight files or chat template could be loaded instead.
    names = [WEIGHTS, INDEX, "model-*-of-*.safetensors", *(COMPANIONS if with_tokenizer else ())]
    for old in {path for name in names for path in folder.glob(name)} - new:
        old.unlink()
