"""One pipeline stage's layers as a stack of decoding blocks."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from mcore_compat import named_weights, process_groups
from mcore_compat.collectives import joined, summed
from mcore_compat.kernels.cache_write import Placement
from mcore_compat.kernels.gdn.decoding import Runs
from mcore_compat.kernels.matmul import matmul_fp32
from mcore_compat.kernels.paged_attention import Pages, bundle_size
from mcore_compat.kernels.pointwise import rms_norm

from ..models.model import Model
from ..models.names import Weights, within
from .blocks import GQA, MLA, MLP, Experts, Prompts
from .gdn import GDN
from .indexer import Indexer

_AT_ONCE = 8192  # Tokens that go through a layer's experts together. More would gain no speed.


class _Layer(NamedTuple):
    attention_norm: torch.Tensor
    indexer: Indexer | None
    attention: GQA | MLA | GDN
    mlp_norm: torch.Tensor
    mlp: MLP | Experts


def _layer(model: Model, module: Any, weights: Weights, max_length: int, at_once: int) -> _Layer:
    of_attention, of_mlp = within(weights, "self_attention"), within(weights, "mlp")
    attention: GQA | MLA | GDN
    indexer = None
    if "conv1d.weight" in of_attention:
        attention = GDN(of_attention, model.config)
    elif model.config.multi_latent_attention:
        scale = module.self_attention.softmax_scale
        attention = MLA(of_attention, model.config, scale, model.latent_norm_eps)
        of_indexer = within(of_attention, "core_attention.indexer")
        if of_indexer and max_length > model.config.dsa_indexer_topk:
            indexer = Indexer(of_indexer, model.config, attention)
    else:
        attention = GQA(of_attention, model.config)
    is_moe = "router.weight" in of_mlp
    mlp = Experts(of_mlp, module.mlp.router, at_once) if is_moe else MLP(of_mlp)
    norms = weights["input_layernorm.weight"], weights["pre_mlp_layernorm.weight"]
    return _Layer(norms[0], indexer, attention, norms[1], mlp)


class Decoder:
    """Holds the model's parameters themselves, so every update shows at once."""

    def __init__(self, model: Model, max_length: int, max_prefill_tokens: int = _AT_ONCE) -> None:
        self._model = model
        at_once = min(max_prefill_tokens, _AT_ONCE)
        eps, centered = model.config.layernorm_epsilon, model.config.layernorm_zero_centered_gamma
        self._norm = partial(rms_norm, eps=eps, centered=centered)
        self._layers = [
            _layer(model, x, named_weights(x), max_length, at_once) for x in model.decoder.layers
        ]
        blocks = [block for x in self._layers for block in (x.indexer, x.attention) if block]
        config, self._groups = model.config, process_groups()
        rows = [x.cache_row for x in blocks if not isinstance(x, GDN)]
        self.cache_rows = [(row, config.params_dtype) for row in rows]
        """The shapes and dtypes of what is kept for each token. Routes, if any, come last."""
        per_key = config.num_attention_heads // max(config.num_query_groups, self._groups.tp.size())
        self.bundle_size = 1 if config.multi_latent_attention else bundle_size(per_key)
        """How many samples of a prompt can read its cache together.

        It decides when a graph is captured, so a stage without attention must have the same.
        """
        self.rounds_alike = model.stack.has_one_kind_of_card or self._groups.tp.size() == 1
        """Whether the tensor-parallel ranks are sure to draw the same tokens."""
        self.has_routes = bool(config.num_moe_experts)
        if self.has_routes:
            dtype = torch.uint8 if config.num_moe_experts <= 256 else torch.int16
            self.cache_rows.append(((sum(config.moe_layer_freq), config.moe_router_topk), dtype))
            before = model.decoder.layers[0].layer_number - 1
            self._first_route = sum(config.moe_layer_freq[:before])
        self.state_rows = [row for x in blocks if isinstance(x, GDN) for row in x.state_rows]
        """The same for each sequence."""

    def forward(
        self,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        slots: torch.Tensor,
        caches: list[torch.Tensor],
        context: Prompts | Pages,
        states: list[torch.Tensor],
        runs: Runs,
    ) -> torch.Tensor | None:
        """Write the tokens into their cache slots. The last stage returns their hidden states."""
        model, tp, pp = self._model, self._groups.tp, self._groups.pp
        angles, factor = model.rotary_pos_emb.angles(positions), model.rope_factor
        cos, sin = (x if factor == 1 else x * factor for x in (angles.cos(), angles.sin()))
        at = Placement(cos, sin, slots)
        residual, x = self._input(tokens), None
        cache, state, visible = iter(caches), iter(states), context
        routes: list[torch.Tensor] = []
        for layer in self._layers:
            x = self._norm(residual, layer.attention_norm, add=x)
            if layer.indexer:  # A DSA layer without one shares the last selection.
                visible = layer.indexer(x, next(cache), at, context)
            if isinstance(layer.attention, GDN):
                x = layer.attention(x, next(state), next(state), runs, context)
            else:
                x = layer.attention(x, next(cache), at, visible)
            x = self._norm(residual, layer.mlp_norm, add=summed(x, tp))
            x = summed(layer.mlp(x, routes) if isinstance(layer.mlp, Experts) else layer.mlp(x), tp)
        if routes:
            own = next(cache).narrow(1, self._first_route, len(routes))
            own[slots] = torch.stack(routes, dim=1).to(own.dtype)
        assert x is not None
        if not model.post_process:
            dist.send(residual + x, group=pp, group_dst=pp.rank() + 1)
            return None
        return self._norm(residual, model.decoder.final_layernorm.weight, add=x)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """In fp32, as the learner computes them."""
        logits = joined(matmul_fp32(hidden, self._model.output_weight.T), self._groups.tp, dim=1)
        return logits[:, : self._model.vocab_size].contiguous()

    def _input(self, tokens: torch.Tensor) -> torch.Tensor:
        model, tp, pp = self._model, self._groups.tp, self._groups.pp
        if not model.pre_process:
            shape = len(tokens), model.config.hidden_size
            received = tokens.new_empty(shape, dtype=model.config.params_dtype)
            dist.recv(received, group=pp, group_src=pp.rank() - 1)
            return received
        weight = model.embedding.word_embeddings.weight
        if tp.size() == 1:
            return weight[tokens]
        is_own = (tokens // len(weight) == tp.rank())[:, None]
        return summed(weight[tokens % len(weight)] * is_own, tp)
