"""The mcore model of a checkpoint's architecture."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core.models.gpt import GPTModel

import mcore_compat

from ..errors import InputError
from .families import config_fields, latent_norm_eps
from .fused import FusedForward, why_not_fused
from .lora import Adapter, Targets
from .names import Part, transformers_parts
from .rotary import Rotary, frequencies, scale_rotated
from .routing import Router
from .shards import Shard, locate
from .source import Source
from .stack import Stack
from .stages import FIRST, LAST, check_stages
from .stored import Stored

_ADDED = re.compile(r"^value_head\.|\.lora_[AB]$")
_KEPT_IN_FP32 = ("A_log", "dt_bias", "out_norm.weight")  # Qwen3.5 stores two of them so.
_OTHER_SPLITS = (
    "pipeline_model_parallel_layout",
    "account_for_embedding_in_pipeline_split",
    "account_for_loss_in_pipeline_split",
)


class Model(GPTModel):
    """A `GPTModel` with unset weights. A critic has a `value_head` and no output weight.

    All ranks build it together, unless it is `independent` of them and they do not split it.
    """

    def __init__(
        self,
        source: Source,
        dtype: torch.dtype,
        device: torch.device,
        overrides: dict[str, Any],
        *,
        critic: bool = False,
        independent: bool = False,
    ) -> None:
        hf = source.text
        fields = config_fields(hf)
        latent = "kv_lora_rank" in fields
        width = fields["qk_pos_emb_head_dim" if latent else "kv_channels"]
        inv_freq, factor = frequencies(hf, width)
        partial = 2 * len(inv_freq) < width
        if not latent and not partial and factor != 1:  # On queries and keys, so twice on scores.
            fields["softmax_scale"] = factor**2 * width**-0.5
        groups = mcore_compat.process_groups()
        check_stages(hf, groups.pp.size(), overrides.get(FIRST), overrides.get(LAST))
        is_split = max(x.size() for x in (groups.model, groups.cp, groups.ep)) > 1
        peers = groups.model if independent and not is_split else groups.world
        stack = Stack.common(device, dtype, peers)

        def config_without(names: Collection[str]) -> Any:
            kept = {k: v for k, v in overrides.items() if k not in (*names, "fused_layers")}
            return _config(dtype, device, stack, fields | kept)

        tied = hf.tie_word_embeddings or source.config.tie_word_embeddings
        with _refusals():
            config = config_without(())
            why_not = why_not_fused(config, overrides, config_without)
            super().__init__(
                config=config,
                transformer_layer_spec=mcore_compat.block_spec(config),
                vocab_size=hf.vocab_size + -hf.vocab_size % groups.tp.size(),
                pre_process=groups.pp.rank() == 0,
                post_process=groups.pp.rank() == groups.pp.size() - 1,
                max_sequence_length=hf.max_position_embeddings,
                share_embeddings_and_output_weights=tied and not critic,
                position_embedding_type="rope",
                **mcore_compat.group_kwargs(GPTModel),
            )
        self.vocab_size = hf.vocab_size
        self.device = device
        self.is_split = is_split
        self.stack = stack
        self.source = source
        self.stored = Stored()
        self.adapter: Adapter | None = None
        self.latent_norm_eps = latent_norm_eps(hf)
        self.rope_factor = factor if latent or partial else 1.0
        self.rotary_pos_emb = Rotary(inv_freq.to(device), factor if latent else None)
        for layer in self.decoder.layers:
            if latent:
                layer.self_attention.rotary_pos_emb = self.rotary_pos_emb
                mcore_compat.set_latent_norm_eps(layer.self_attention, self.latent_norm_eps)
            core = getattr(layer.self_attention, "core_attention", None)
            if partial and factor != 1 and hasattr(layer.self_attention, "q_layernorm"):
                scale_rotated(layer.self_attention, 2 * len(inv_freq), factor)
            if indexer := getattr(core, "indexer", None):
                indexer.rotary_pos_emb = self.rotary_pos_emb
                # Without a loss of its own it gets no gradient, and weight decay would erode it.
                indexer.requires_grad_(bool(config.dsa_indexer_loss_coeff))
            if hasattr(layer.mlp, "router"):
                Router.adopt(layer, hf)
        if critic and self.post_process:
            del self.output_layer
            self.value_head = torch.nn.Linear(hf.hidden_size, 1, bias=False)
            torch.nn.init.zeros_(self.value_head.weight)
        self.to(device)
        for name, parameter in self.named_parameters():  # The router's bias, a buffer, stays fp32.
            parameter.data = parameter.data.to(
                torch.float32 if name.endswith(_KEPT_IN_FP32) else dtype
            )
        wants_fused = overrides.get("fused_layers", True)
        self.why_not_fused = why_not if wants_fused else None
        self.is_fused = wants_fused and not why_not
        for layer in self.decoder.layers if self.is_fused else ():
            layer.forward = FusedForward(self, layer)
        # The gradient norm counts a weight on every rank only if it is marked as split, which mcore
        # does as part of random initialisation.
        for shard in self.shards().values():
            shard.tensor.tensor_model_parallel = bool(shard.spans)  # type: ignore[attr-defined]

    def weights(self) -> dict[str, torch.Tensor]:
        """The tensors that checkpoints hold, by `named_weights`' names."""
        ours = "value_head.", "adapter."
        return {k: v for k, v in mcore_compat.named_weights(self).items() if not k.startswith(ours)}

    def shards(self) -> dict[str, Shard]:
        """This rank's `weights`, by their names in the whole model."""
        return locate(self, self.weights())

    def trained_shards(self) -> dict[str, Shard]:
        """What an optimizer changes: a value head, and an adapter or else the weights."""
        own = {k: v for k, v in self.named_parameters() if k.startswith("value_head.")}
        own |= self.adapter.factors() if self.adapter else {}
        weights = {} if self.adapter else self.shards()
        trained = {name: shard for name, shard in weights.items() if shard.tensor.requires_grad}
        return trained | {name: Shard.whole(name, tensor) for name, tensor in own.items()}

    def parts(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, Part]:
        """Views of whole tensors, named as shards are, by the names that the source gives them."""
        ours = {k: Part([v], tuple(v.shape)) for k, v in tensors.items() if _ADDED.search(k)}
        theirs = {name: tensor for name, tensor in tensors.items() if name not in ours}
        named = transformers_parts(theirs, self.config, self.source.config.model_type)
        return self.stored.rename(named) | ours

    def adapt(self, rank: int, alpha: float, targets: Targets, excluded: Targets | None) -> None:
        """From now on, train only a LoRA adapter, and a critic's value head."""
        for weight in self.weights().values():
            weight.requires_grad_(False)
        self.adapter = Adapter(self.shards(), self.parts, rank, alpha, targets, excluded or ())
        self.register_forward_pre_hook(lambda model, _: model.refresh())
        # Recompute passes gradients back only through layers whose input asks for one.
        if self.pre_process:
            self.embedding.register_forward_hook(
                lambda _, __, x: x.requires_grad_(torch.is_grad_enabled())
            )

    def refresh(self) -> None:
        """Call before reading the weights: they may lag behind the adapter."""
        if self.adapter:
            self.adapter.merge()

    @property
    def output_weight(self) -> torch.Tensor:
        """The last stage's rows of the `[vocabulary, hidden]` matrix of the output layer."""
        tied = self.share_embeddings_and_output_weights
        return self.shared_embedding_or_output_weight() if tied else self.output_layer.weight


def _config(dtype: torch.dtype, device: torch.device, stack: Stack, fields: dict[str, Any]) -> Any:
    groups = mcore_compat.process_groups()
    if groups.ep.size() > 1 and not fields.get("num_moe_experts"):
        fields = fields | {"expert_model_parallel_size": 1}  # A dense critic beside a MoE actor.
    # Transformer Engine would round fp32 products to TF32.
    fast = device.type == "cuda" and dtype != torch.float32
    use_te = fields.pop("use_te", fast and stack.has_te)
    defaults: dict[str, Any] = {
        "perform_initialization": False,
        "use_cpu_initialization": device.type == "cpu",
        "bias_activation_fusion": fast,
        "sequence_parallel": groups.tp.size() > 1,
    }
    if fields.get("fp8"):
        defaults |= {
            "fp8_recipe": "blockwise",
            "linear_decoupled_in_proj": fields.get("experimental_attention_variant") == "gdn",
            # Outside mcore's schedules, nothing would renew the cache of FP8 weights.
            "disable_parameter_transpose_cache": True,
        }
    if "dsa_indexer_topk_freq" in fields and any(map(fields.get, _OTHER_SPLITS)):
        raise InputError(f"Layers that share DSA indices are split only by {FIRST} and {LAST}.")
    if fields.get("fp8_param"):
        raise InputError("fp8_param is not supported: rollouts and exports read bfloat16 weights.")
    return mcore_compat.transformer_config(dtype=dtype, use_te=use_te, **defaults | fields)


@contextmanager
def _refusals() -> Iterator[None]:
    """mcore refuses settings and layouts that do not fit a model with either of these errors."""
    try:
        yield
    except (ValueError, AssertionError) as error:
        groups = mcore_compat.process_groups()
        sizes = {axis: getattr(groups, axis).size() for axis in ("tp", "pp", "cp", "ep")}
        layout = ", ".join(f"{axis}={size}" for axis, size in sizes.items() if size > 1)
        prefix = f"Cannot build the model with {layout}: " if layout else ""
        raise InputError(f"{prefix}{error}") from error
