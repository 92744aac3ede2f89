"""What a `forward` of one's own needs from a GDN layer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ..probes import takes
from .layout import gdn_attribute


def local_cp_parameter(
    parameter: torch.Tensor, dim: int, cp_group: Any, sections: Sequence[int] | None = None
) -> torch.Tensor:
    """This context-parallel rank's heads of a parameter, out of each of its `sections`."""
    stock = gdn_attribute("get_parameter_local_cp", "get_parameter_local_cp_headwise")
    if stock is not None:
        return stock(parameter, dim, cp_group, sections)
    if cp_group.size() > 1:
        raise ValueError("GDN under context parallelism needs megatron-core 0.18 or later.")
    return parameter


def gdn_kernel_inputs(
    layer: Any, qkv: torch.Tensor, gate: torch.Tensor, *features: torch.Tensor
) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    """The recurrence's keywords, and the output gate, from `[batch, tokens, ...]` tensors.

    `qkv` has been through the convolution. `features` are GDN's beta and alpha, or GDN2's f, b, w.
    """
    group, shape = layer.pg_collection.cp, qkv.shape[:2]
    a_log, dt_bias = (local_cp_parameter(x, 0, group) for x in (layer.A_log, layer.dt_bias))
    newer = getattr(layer, "_prepare_input_for_gated_delta_rule", None)
    helper: Any = newer or getattr(layer, "_prepare_qkv_for_gated_delta_rule", None)
    if helper is None:
        heads, (beta, alpha) = _heads(layer, qkv), features
    else:
        size = {"cp_size_headwise": group.size()} if takes(helper, "cp_size_headwise") else {}
        if takes(helper, "A_log_local_cp"):
            inputs = helper(qkv, gate, a_log, dt_bias, *shape, *features, **size)
            return inputs, inputs.pop("gate")
        rest = (*shape, *features) if newer else (*features, *shape)
        *heads, gate, beta, alpha = helper(qkv, gate, *rest, **size)
    gates = {"g": -a_log.exp() * F.softplus(alpha.float() + dt_bias), "beta": beta.sigmoid()}
    return dict(zip("qkv", heads, strict=True)) | gates, gate


def _heads(layer: Any, qkv: torch.Tensor) -> list[torch.Tensor]:
    """0.16 and 0.17 have no helper."""
    keys, value = qkv.tensor_split([2 * layer.qk_dim // layer.tp_size], dim=-1)
    keys = keys.unflatten(-1, (-1, layer.key_head_dim))
    if layer.use_qk_l2norm:
        keys = gdn_attribute("l2norm")(keys.contiguous())
    keys = keys.repeat_interleave(layer.num_value_heads // layer.num_key_heads, dim=2)
    heads = *keys.chunk(2, dim=2), value.unflatten(-1, (-1, layer.value_head_dim))
    return [x.contiguous() for x in heads]
