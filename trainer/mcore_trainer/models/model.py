"""The mcore model of a checkpoint's architecture."""

from __future__ import annotations

from typing import Any

import torch
from megatron.core.models.gpt import GPTModel

import mcore_compat

from ..errors import InputError
from .families import config_fields
from .rotary import Rotary, frequencies
from .routing import DeepSeekRouter
from .source import Source

_LATENT_NORM_EPS = 1e-6  # DeepSeek's two latent norms do not follow `rms_norm_eps`.


class Model(GPTModel):
    """A `GPTModel` with unset weights. A critic has a `value_head` and no output weight."""

    def __init__(
        self,
        source: Source,
        dtype: torch.dtype,
        device: torch.device,
        overrides: dict[str, Any],
        *,
        critic: bool = False,
    ) -> None:
        hf = source.config
        fields = config_fields(hf)
        latent = "kv_lora_rank" in fields
        width = fields["qk_pos_emb_head_dim" if latent else "kv_channels"]
        inv_freq, factor = frequencies(hf, width)
        if not latent and factor != 1:  # It scales whole queries and keys, so the scores twice.
            fields["softmax_scale"] = factor**2 * width**-0.5
        config = _config(dtype, device, fields | overrides)
        super().__init__(
            config=config,
            transformer_layer_spec=mcore_compat.block_spec(config),
            vocab_size=hf.vocab_size,
            max_sequence_length=hf.max_position_embeddings,
            share_embeddings_and_output_weights=critic or hf.tie_word_embeddings,
            position_embedding_type="rope",
            **mcore_compat.group_kwargs(GPTModel),
        )
        self.source = source
        self.latent_norm_eps = _LATENT_NORM_EPS
        self.rotary_pos_emb = Rotary(inv_freq.to(device), factor if latent else None)
        for layer in self.decoder.layers:
            if latent:
                layer.self_attention.rotary_pos_emb = self.rotary_pos_emb
                mcore_compat.set_latent_norm_eps(layer.self_attention, self.latent_norm_eps)
            if indexer := getattr(layer.self_attention.core_attention, "indexer", None):
                indexer.rotary_pos_emb = self.rotary_pos_emb
                # Without a loss of its own it gets no gradient, and weight decay would erode it.
                indexer.requires_grad_(bool(config.dsa_indexer_loss_coeff))
            if hasattr(layer.mlp, "router"):
                DeepSeekRouter.adopt(layer.mlp.router, hf)
        if critic:
            self.value_head = torch.nn.Linear(hf.hidden_size, 1, bias=False)
            torch.nn.init.zeros_(self.value_head.weight)
        self.to(device)
        for parameter in self.parameters():  # Not the buffers: the router's bias stays fp32.
            parameter.data = parameter.data.to(dtype)

    @property
    def output_weight(self) -> torch.Tensor:
        """The `[vocabulary, hidden]` matrix of the output layer."""
        tied = self.share_embeddings_and_output_weights
        return self.embedding.word_embeddings.weight if tied else self.output_layer.weight

    @property
    def device(self) -> torch.device:
        return self.output_weight.device


def _config(dtype: torch.dtype, device: torch.device, fields: dict[str, Any]) -> Any:
    sizes = {axis: group.size() for axis, group in mcore_compat.process_groups()._asdict().items()}
    if split := [f"{axis}={size}" for axis, size in sizes.items() if size > 1 and axis != "dp"]:
        raise InputError(f"Models run with data parallelism only, not with {', '.join(split)}.")
    # Transformer Engine would round fp32 products to TF32.
    fast = device.type == "cuda" and dtype != torch.float32
    use_te = fields.pop("use_te", fast and mcore_compat.has_te())
    defaults = {
        "perform_initialization": False,
        "use_cpu_initialization": device.type == "cpu",
        "bias_activation_fusion": fast,
    }
    try:
        return mcore_compat.transformer_config(dtype=dtype, use_te=use_te, **defaults | fields)
    except ValueError as error:
        raise InputError(str(error)) from error
