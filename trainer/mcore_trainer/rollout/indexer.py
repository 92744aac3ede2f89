"""DSA's indexer for decoding: it caches a small key per token, and narrows attention's context."""

from __future__ import annotations

from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F

from mcore_compat.kernels.cache_write import Placement, rotate_starts
from mcore_compat.kernels.dsa.selection import Index, best_keys, select_keys
from mcore_compat.kernels.dsa.spans import Spans
from mcore_compat.kernels.linear import linear
from mcore_compat.kernels.paged_attention import Pages

from ..models.names import Weights
from .blocks import MLA, Prompts

_MASKED_UP_TO = 4  # Times top-k. In prompts up to this long, masking keys beats gathering latents.


class Indexer:
    def __init__(self, weights: Weights, config: Any, attention: MLA) -> None:
        self.weights = weights
        self.attention = attention
        self.eps = config.dsa_indexer_k_norm_epsilon
        self.pairs = config.dsa_indexer_rope_interleaved
        self.topk = config.dsa_indexer_topk
        self.width = config.dsa_indexer_head_dim
        self.cache_row = (self.width,)

    def __call__(
        self, x: torch.Tensor, cache: torch.Tensor, at: Placement, context: Prompts | Pages
    ) -> Prompts | Pages:
        """What each token attends to: its top-k keys, or the whole short prompt."""
        w = self.weights
        norm = w["k_norm.weight"], w["k_norm.bias"]
        key = F.layer_norm(linear(x, w["linear_wk.weight"]), [self.width], *norm, self.eps)
        cache[at.slots] = key = self._rope(key, at).squeeze(1)
        if isinstance(context, Prompts) and context.max_length <= self.topk:
            return context
        query = self._rope(linear(self.attention.compress_query(x), w["linear_wq_b.weight"]), at)
        # The factors change no ranking, but they round the weights as the learner's do.
        weights = linear(x, w["linear_weights_proj.weight"])
        weights = weights * query.shape[1] ** -0.5 * self.width**-0.5
        if isinstance(context, Prompts):
            spans = Spans.causal(torch.tensor([0, *accumulate(context.lengths)]), len(x))
            selection = select_keys(Index(query, weights, key), spans, self.topk)
            if context.max_length <= _MASKED_UP_TO * self.topk:
                return context._replace(selection=selection)
            slots, spans = at.slots[selection], spans.to(x.device)
        else:
            spans = Spans(torch.zeros_like(context.lengths), context.lengths)
            held = context.slots()
            window = slice(0, held.shape[1])
            chosen = best_keys(Index(query, weights, cache), spans, window, self.topk, held)
            slots = held.gather(1, chosen.long().clamp_(min=0))
        return Pages(slots, (spans.ends - spans.starts).clamp_(max=self.topk), 1)

    def _rope(self, x: torch.Tensor, at: Placement) -> torch.Tensor:
        """`[tokens, heads, width]`, with the start of each head rotated."""
        rotate_starts(heads := x.unflatten(1, (-1, self.width)), at, self.pairs)
        return heads
