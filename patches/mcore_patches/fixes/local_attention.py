"""mcore's attention without Transformer Engine refuses packs, MLA and context parallelism."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import ModuleType
from typing import Any

from mcore_compat.probes import defined_in, takes

from ..engine import Edits, Gate, Patch
from .arguments import Call
from .source import upstream
from .temporary import temporarily

_TARGET = "megatron.core.transformer.dot_product_attention"


def _init_with_widths(
    init: Callable[..., None],
    self: Any,
    *args: Any,
    k_channels: int | None = None,
    v_channels: int | None = None,
    **kwargs: Any,
) -> None:
    if k_channels is not None and kwargs.get("softmax_scale") is None:
        kwargs["softmax_scale"] = k_channels**-0.5
    init(self, *args, **kwargs)
    if v_channels is not None:
        self.hidden_size_per_partition = v_channels * self.num_attention_heads_per_partition


def _forward(
    forward: Callable[..., Any],
    self: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    attn_mask_type: Any = None,
    attention_bias: Any = None,
    packed_seq_params: Any = None,
    **options: Any,
) -> Any:
    if packed_seq_params is None:
        mask = attention_mask, attn_mask_type, attention_bias
        return forward(self, query, key, value, *mask, **options)
    from megatron.core.tensor_parallel import get_cuda_rng_tracker

    from mcore_compat.rows import Rows

    params = packed_seq_params
    causal = "causal" in (attn_mask_type or self.attn_mask_type).name
    _refuse_unsupported(self, params, attention_bias, causal, options)
    dropout = self.attention_dropout.p if self.training else 0.0
    own_seed = dropout > 0 and not self.config.sequence_parallel
    # With layer scaling, the softmax module multiplies a factor back in.
    scale = self.softmax_scale * (self.scale_mask_softmax.scale or 1)
    with get_cuda_rng_tracker().fork() if own_seed else nullcontext():
        rows = Rows(query, params)
        output = rows.attend(query, key, value, scale=scale, causal=causal, dropout=dropout)
    return output.flatten(1)


def _refuse_unsupported(
    attention: Any, params: Any, bias: Any, causal: bool, options: dict[str, Any]
) -> None:
    def differ(a: Any, b: Any) -> bool:
        return a is not b and a is not None and b is not None and not a.equal(b)

    unsupported = {
        f"qkv_format={params.qkv_format!r}": params.qkv_format != "thd",
        **{f"the argument {name}": value is not None for name, value in options.items()},
        "an attention bias": bias is not None,
        "a sliding window": getattr(attention.scale_mask_softmax, "window_size", None),
        "logit soft-capping": getattr(attention, "softcap", None),
        "a softmax offset": getattr(attention, "softmax_offset", None) is not None,
        "separate key boundaries": differ(params.cu_seqlens_q, params.cu_seqlens_kv),
        "padding without a causal mask": (
            not causal and differ(params.cu_seqlens_q, params.cu_seqlens_q_padded)
        ),
    }
    if found := [feature for feature, present in unsupported.items() if present]:
        raise NotImplementedError(f"Packed attention with {found[0]} needs Transformer Engine.")


def _init_split(
    init: Callable[..., None], self: Any, config: Any, *args: Any, **kwargs: Any
) -> None:
    ranks, heads = config.context_parallel_size, config.num_attention_heads
    if heads % (ranks * config.tensor_model_parallel_size):
        raise ValueError(
            f"Without Transformer Engine, the {heads} attention heads must divide among the "
            "tensor- and context-parallel ranks."
        )
    with temporarily(config, context_parallel_size=1):
        init(self, config, *args, **kwargs)


def _forward_split(forward: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    if self.config.context_parallel_size == 1:
        return forward(self, *args, **kwargs)
    from mcore_compat.context_parallel import attend_by_heads
    from mcore_compat.parallel import process_groups
    from mcore_compat.rows import Rows, is_packed, padded_boundaries

    call = Call(forward, self, *args, **kwargs)
    if not is_packed(params := call["packed_seq_params"]):
        raise NotImplementedError("Context parallelism without packs needs Transformer Engine.")
    return attend_by_heads(
        lambda query, key, value: call.run(query=query, key=key, value=value),
        tuple(Rows.of(call[name]) for name in ("query", "key", "value")),
        padded_boundaries(params),
        process_groups().cp,
    )


def _asserts(text: str, module: ModuleType) -> bool:
    """The source decides, because `python -O` drops the assertion but not the fault.

    Another library's `forward`, such as MindSpeed's, has its own way with packs and ranks.
    """
    layer = module.DotProductAttention
    return defined_in(inspect.unwrap(layer.forward), module) and text in inspect.getsource(layer)


def _install_split(module: ModuleType, edits: Edits) -> None:
    edits.wrap(module.DotProductAttention, "__init__", _init_split)
    edits.wrap(module.DotProductAttention, "forward", _forward_split)


def _install_widths(module: ModuleType, edits: Edits) -> None:
    edits.wrap(module.DotProductAttention, "__init__", _init_with_widths)


def _install_packs(module: ModuleType, edits: Edits) -> None:
    edits.wrap(module.DotProductAttention, "forward", _forward)


PATCHES = (
    Patch(
        name="local_attention_packed",
        kind="fix",
        target=_TARGET,
        gate=Gate(">=0.12", partial(_asserts, "assert packed_seq_params is None")),
        reason="Attention without Transformer Engine refuses packed sequences.",
        install=_install_packs,
        upstream=upstream("0.18.2", _TARGET),
        layer="DotProductAttention",
    ),
    Patch(
        name="local_attention_mla",
        kind="fix",
        target=_TARGET,
        gate=Gate(">=0.12", lambda module: not takes(module.DotProductAttention, "k_channels")),
        reason="Attention without Transformer Engine rejects the head widths that MLA passes.",
        install=_install_widths,
        upstream=upstream("0.18.2", _TARGET),
        layer="DotProductAttention",
    ),
    Patch(
        name="local_attention_cp",
        kind="fix",
        target=_TARGET,
        gate=Gate(">=0.12", partial(_asserts, "Context parallelism is only supported by")),
        reason="Attention without Transformer Engine refuses context parallelism.",
        install=_install_split,
        upstream=upstream("0.18.2", _TARGET),
        layer="DotProductAttention",
    ),
)
