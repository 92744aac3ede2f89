"""mbridge 0.15.1, which verl builds models with under `vanilla_mbridge`, predates these changes."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace
from typing import Any

from mcore_compat.probes import takes

from ...engine import Edits, Gate, Patch
from ..temporary import temporarily
from .source import BRIDGE, PATCH, upstream
from .unwrap import ADAPTER, FSDP, wrapper_class

_WRAPPER = "FullyShardedDataParallel"
_BEFORE_IMPORT = "apply_patch_mbridge"
_UTIL = "mbridge.core.util"
_LENGTH = "max_position_embeddings"


def _wrapper_is_no_class(module: ModuleType) -> bool:
    if not (hasattr(module, _BEFORE_IMPORT) and find_spec(FSDP)):
        return False
    return not isinstance(getattr(import_module(FSDP), _WRAPPER, None), type)


def _install_import(module: ModuleType, edits: Edits) -> None:
    @cache
    def export() -> None:
        edits.set(import_module(FSDP), _WRAPPER, wrapper_class(import_module(ADAPTER)))

    def prepare(stock: Callable[[], None]) -> None:
        stock()
        export()

    edits.wrap(module, _BEFORE_IMPORT, prepare)


def _lacks_model_type(module: ModuleType) -> bool:
    return not hasattr(import_module(_UTIL).ModelType, "encoder_and_decoder")


def _install_model_type(module: ModuleType, edits: Edits) -> None:
    util = import_module(_UTIL)
    kinds = SimpleNamespace(**util.ModelType.__members__, encoder_and_decoder=object())
    edits.set(util, "ModelType", kinds)


def _length_was_renamed(module: ModuleType) -> bool:
    return not takes(import_module("megatron.core.transformer").MLATransformerConfig, _LENGTH)


def _base_config(stock: Callable[..., Any], self: Any, *args: Any, **fields: Any) -> Any:
    if _LENGTH in fields and not takes(self.TransformerConfigClass, _LENGTH):
        fields[f"original_{_LENGTH}"] = fields.pop(_LENGTH)
    config = stock(self, *args, **fields)
    if config.multi_latent_attention:
        config.hf_config = self.hf_config  # The MLA and DSA patches know a bridge's config by it.
    return config


def _install_length(module: ModuleType, edits: Edits) -> None:
    edits.wrap(import_module("mbridge.core").LLMBridge, "_build_base_config", _base_config)


def _rope_has_moved(module: ModuleType) -> bool:
    return hasattr(import_module("transformers").LlamaConfig(), "rope_parameters")


def _deepseek_config(stock: Callable[..., Any], self: Any) -> Any:
    """verl restores `rope_theta` only after this has run, and `rope_scaling` never."""
    config = copy(self.hf_config)
    rope = getattr(config, "rope_parameters", None) or {}
    if "rope_theta" in rope:
        vars(config).setdefault("rope_theta", rope["rope_theta"])
    if rope.get("rope_type") == "yarn":  # mbridge asks whether the config lists the old name.
        config.rope_parameters = vars(config)["rope_scaling"] = rope | {"type": "yarn"}
    with temporarily(self, hf_config=config):
        return stock(self)


def _install_rope(module: ModuleType, edits: Edits) -> None:
    edits.wrap(import_module("mbridge.models").DeepseekV3Bridge, "_build_config", _deepseek_config)


def _fix(
    name: str, target: str, gate: Gate, reason: str, install: Callable[[ModuleType, Edits], None]
) -> Patch:
    layer = "AutoBridge" if target == BRIDGE else _BEFORE_IMPORT
    needs = "verl", "mbridge"
    return Patch(name, "fix", target, gate, reason, install, upstream(target), needs, layer)


PATCHES = (
    _fix(
        "verl_mbridge_import",
        PATCH,
        Gate(">=0.20", _wrapper_is_no_class),
        "mbridge cannot unwrap a model, and on 0.21 fails to import.",
        _install_import,
    ),
    _fix(
        "verl_mbridge_model_type",
        BRIDGE,
        Gate(">=0.17,<0.20", _lacks_model_type),
        "mbridge raises AttributeError when it builds any model.",
        _install_model_type,
    ),
    _fix(
        "verl_mbridge_mla",
        BRIDGE,
        Gate(">=0.14", _length_was_renamed),
        "mbridge's DeepSeek config raises TypeError for a field that was renamed.",
        _install_length,
    ),
    _fix(
        "verl_mbridge_rope",
        BRIDGE,
        Gate(">=0.13", _rope_has_moved),
        "mbridge looks for DeepSeek's RoPE settings where transformers 5 no longer has them.",
        _install_rope,
    ),
)
