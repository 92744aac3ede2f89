"""The configs of an export. Nothing here imports mcore or transformers.

A config that has passed through transformers has only the spellings of that release, and older
readers take their defaults for what they miss. So an export edits the source's own JSON.
"""

from __future__ import annotations

import copy
import json
from collections.abc import Collection, Mapping
from typing import Any

Json = dict[str, Any]


def exported_config(source_config_json: Json, dtype: str, files: Collection[str] = ()) -> Json:
    """The source's config, for weights in `dtype` (such as "bfloat16") that lie beside `files`."""
    config = without_absent_code(copy.deepcopy(source_config_json), files)
    if not config.keys() & {"dtype", "torch_dtype"}:
        config["torch_dtype"] = dtype  # Every release of transformers reads this spelling.
    for part in (config, config.get("text_config") or {}):
        part.pop("quantization_config", None)
        part.update(dict.fromkeys(part.keys() & {"dtype", "torch_dtype"}, dtype))
    return config


def without_absent_code(config: Json, files: Collection[str]) -> Json:
    """With an `auto_map` that names a missing file, a reader that trusts remote code would fail."""
    classes = map(str, (config.get("auto_map") or {}).values())
    local = [name for name in classes if "--" not in name]  # The others name a hub repository.
    if all(f"{name.partition('.')[0]}.py" in files for name in local):
        return config
    return {key: value for key, value in config.items() if key != "auto_map"}


def exported_companions(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """The source's tokenizer and generation files, with a misleading tokenizer class replaced.

    transformers 5 reads a byte-level tokenizer that is labelled as Llama's rightly only under
    certain names on the hub, and an export has another name.
    """
    if not files.keys() >= {"tokenizer.json", "tokenizer_config.json"}:
        return dict(files)
    config = json.loads(files["tokenizer_config.json"])
    if config.get("tokenizer_class") not in ("LlamaTokenizer", "LlamaTokenizerFast"):
        return dict(files)
    if (json.loads(files["tokenizer.json"]).get("decoder") or {}).get("type") != "ByteLevel":
        return dict(files)
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    return {**files, "tokenizer_config.json": json.dumps(config, indent=2).encode()}


def with_transformers_4_keys(config: Json) -> Json:
    """A config as transformers 5 writes it, with the keys that transformers 4 reads beside its own.

    It is for a checkpoint that lacks the source's JSON. Any other config is returned as it is.
    """
    if "rope_parameters" not in config:
        return config
    scaling = dict(config["rope_parameters"])
    older = {x: scaling.pop(x) for x in ("rope_theta", "partial_rotary_factor") if x in scaling}
    is_plain = scaling.keys() <= {"rope_type", "type"}
    older["rope_scaling"] = None if is_plain else scaling
    renamed = {"dtype": "torch_dtype", "num_local_experts": "num_experts"}
    older |= {old: config[new] for new, old in renamed.items() if new in config}
    return older | config
