"""Where a model's files are. Nothing here imports mcore or runs code from a checkpoint."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError

from ..disk import absolute
from ..errors import InputError, reading
from .families import FAMILIES, config_fields

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
COMPANIONS = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.*.json",
    "tiktoken.model",
    "*.tiktoken",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
"""Patterns of the files that readers take from a model's folder, beside its config and weights."""
_CODE = "*.py"


def _read_json(path: Path) -> Any:
    with reading(path):
        return dict(json.loads(path.read_bytes()))


def _folder(name: str | os.PathLike[str], patterns: list[str]) -> Path:
    if (folder := absolute(name)).is_dir():
        return folder
    try:
        return Path(snapshot_download(str(name), allow_patterns=patterns))
    except (OSError, HFValidationError) as error:
        raise InputError(f"{name} is neither a folder nor a model on the hub: {error}") from error


def weight_files(folder: Path) -> list[Path]:
    """As in transformers, a single file comes before an index."""
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    if not (folder / INDEX).is_file():
        raise InputError(f"{folder} has neither {WEIGHTS} nor {INDEX}.")
    index = _read_json(folder / INDEX)
    with reading(f"the weight_map of {folder / INDEX}"):
        return [folder / name for name in sorted(set(index["weight_map"].values()))]


def _companions(folder: Path) -> dict[str, bytes]:
    """The checkpoint's code is one of them if a config names it. It is copied, and never run."""
    names_code = any(b'"auto_map"' in path.read_bytes() for path in folder.glob("*config.json"))
    paths = (x for pattern in (*COMPANIONS, *[_CODE] * names_code) for x in folder.glob(pattern))
    return {str(x.relative_to(folder)): x.read_bytes() for x in paths if x.is_file()}


def _config_class(model_type: str) -> Any:
    from transformers import AutoConfig

    if model_type != "gdn2":
        return AutoConfig
    from .gdn2 import GDN2Config

    return GDN2Config


def _check_quantization(config: Any) -> None:
    found = getattr(config, "quantization_config", None)
    if found and (found.get("quant_method") != "fp8" or not found.get("weight_block_size")):
        raise InputError(
            f"{config.name_or_path}: quantization_config={found} is not supported (supported: "
            'quant_method "fp8" with a weight_block_size).'
        )


@dataclass(frozen=True)
class Source:
    """A checkpoint of a supported architecture, on this machine."""

    folder: Path
    config: Any
    companions: dict[str, bytes]
    """The tokenizer and generation files, which an export carries over."""
    name: str = ""
    """On the hub, or else the folder's."""
    config_json: dict[str, Any] = field(default_factory=dict)
    """The content of config.json, in the source's own spellings."""

    @classmethod
    def find(cls, name: str | os.PathLike[str], *, weights: bool = True) -> Source:
        """Open a folder, or download from the hub: the weights only once the config has passed."""
        folder = _folder(name, ["config.json", *COMPANIONS])
        config_json = _read_json(folder / "config.json")
        model_type = config_json.get("model_type")
        if model_type not in FAMILIES:
            raise InputError(
                f"{name}: the architecture {model_type!r} is not supported "
                f"(supported: {', '.join(FAMILIES)})."
            )
        with reading(folder / "config.json"):
            config = _config_class(model_type).from_pretrained(folder, trust_remote_code=False)
        config.name_or_path = config.get_text_config().name_or_path = str(folder)
        config_fields(config.get_text_config())
        _check_quantization(config)
        if weights:
            folder = _folder(name, ["config.json", *COMPANIONS, _CODE, "model*.safetensors", INDEX])
        with reading(folder):
            return cls(folder, config, _companions(folder), str(name), config_json)

    @property
    def text(self) -> Any:
        """The config of the language model, which a multimodal one holds inside."""
        return self.config.get_text_config()

    @property
    def context_length(self) -> int:
        """The most tokens that a prompt and its response may have together.

        Qwen's way to turn YaRN on leaves `max_position_embeddings` at the unextended length.
        """
        rope, length = self.text.rope_parameters, self.text.max_position_embeddings
        if rope["rope_type"] != "yarn":
            return length
        return max(length, int(rope["original_max_position_embeddings"] * (rope["factor"] or 1)))

    @property
    def starts_at_random(self) -> bool:
        """GDN2 has no published weights, so a folder without any asks for new ones."""
        kinds = {".safetensors", ".bin", ".pt"}
        weights = [x for x in self.folder.iterdir() if x.suffix in kinds or x.name == INDEX]
        return self.config.model_type == "gdn2" and not weights

    @property
    def has_tokenizer(self) -> bool:
        return bool(self.companions.keys() & {"tokenizer.json", "tokenizer.model", "vocab.json"})

    def stop_tokens(self) -> set[int]:
        """The tokens that end a response, by the model's config and its generation config."""
        path = self.folder / "generation_config.json"
        generation = _read_json(path) if path.is_file() else {}
        tokens: set[int] = set()
        for ids in (self.text.eos_token_id, generation.get("eos_token_id")):
            tokens.update([] if ids is None else [ids] if isinstance(ids, int) else ids)
        return tokens
