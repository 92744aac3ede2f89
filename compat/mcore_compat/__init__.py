"""One API over Megatron-Core 0.12 to 0.21. It changes nothing in the libraries that it covers.

Names load on first use, so importing this package loads neither torch nor mcore.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .fp8 import copy_to_quantized as copy_to_quantized
    from .gdn.inputs import gdn_kernel_inputs as gdn_kernel_inputs
    from .gdn.inputs import local_cp_parameter as local_cp_parameter
    from .gdn.layout import gdn_attribute as gdn_attribute
    from .gdn.layout import gdn_class as gdn_class
    from .gdn.layout import gdn_variant as gdn_variant
    from .kernels.log_probs import token_log_probs as token_log_probs
    from .mla import adjust_key_value_for_inference as adjust_key_value_for_inference
    from .mla import mla_query_key_value as mla_query_key_value
    from .optimizer import Optimizer as Optimizer
    from .optimizer import data_parallel as data_parallel
    from .packing import Pack as Pack
    from .packing import hidden_states as hidden_states
    from .parallel import group_kwargs as group_kwargs
    from .parallel import init_parallel as init_parallel
    from .parallel import process_groups as process_groups
    from .rope import apply_rotary_pos_emb as apply_rotary_pos_emb
    from .schedule import forward_backward as forward_backward
    from .specs import block_spec as block_spec
    from .specs import transformer_config as transformer_config
    from .versions import has_te as has_te
    from .versions import installed as installed
    from .versions import mcore_in as mcore_in
    from .versions import mcore_version as mcore_version
    from .weights import named_weights as named_weights
    from .weights import set_latent_norm_eps as set_latent_norm_eps

_EXPORTS = {
    "fp8": ["copy_to_quantized"],
    "gdn.inputs": ["gdn_kernel_inputs", "local_cp_parameter"],
    "gdn.layout": ["gdn_attribute", "gdn_class", "gdn_variant"],
    "kernels.log_probs": ["token_log_probs"],
    "mla": ["adjust_key_value_for_inference", "mla_query_key_value"],
    "optimizer": ["Optimizer", "data_parallel"],
    "packing": ["Pack", "hidden_states"],
    "parallel": ["group_kwargs", "init_parallel", "process_groups"],
    "rope": ["apply_rotary_pos_emb"],
    "schedule": ["forward_backward"],
    "specs": ["block_spec", "transformer_config"],
    "versions": ["has_te", "installed", "mcore_in", "mcore_version"],
    "weights": ["named_weights", "set_latent_norm_eps"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)
