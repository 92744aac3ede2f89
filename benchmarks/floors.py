"""The least work of a rollout and of an update, and the card's measured rates."""

from collections.abc import Sequence

import torch
from triton.testing import do_bench

from mcore_trainer.batch import Batch
from mcore_trainer.models.model import Model
from mcore_trainer.models.sharing import shared_tokens
from mcore_trainer.rollout.cache import row_bytes
from mcore_trainer.rollout.decoder import Decoder


def copy_bandwidth() -> float:
    source, target = torch.randn(2, 2**28, device="cuda")
    return 2 * source.nbytes / do_bench(lambda: target.copy_(source), return_mode="median") * 1e3


def matmul_rate(size: int = 8192) -> float:
    left, right = torch.randn(2, size, size, device="cuda", dtype=torch.bfloat16)
    return 2 * size**3 / do_bench(lambda: left @ right.T, return_mode="median") * 1e3


def rollout_bytes(model: Model, prompt_tokens: int, responses: Sequence[int]) -> float:
    """All weights once in each step, and every sequence's cache once for each of its new tokens.

    Of a DSA cache that is the indexer's keys and top-k latents. A GDN state is read and written.
    """
    contexts = torch.cat([prompt_tokens + torch.arange(new) for new in responses])
    attended = contexts.clamp(max=getattr(model.source.config, "index_topk", contexts.max()))
    decoder = Decoder(model, prompt_tokens + max(responses))
    cache = sum(  # An indexer's rows have no head axis, and are all read.
        row_bytes([row]) * int((contexts if len(row[0]) == 1 else attended).sum())
        for row in decoder.cache_rows[: -1 if decoder.has_routes else None]
    )
    states = 2 * row_bytes(decoder.state_rows) * len(contexts)
    return max(responses) * sum(weight.nbytes for weight in model.parameters()) + cache + states


def update_operations(model: Model, batch: Batch) -> float:
    """Of a dense model's matrix products, attention aside, with each prompt run once."""
    shared = shared_tokens(model, batch.lengths, batch.response_lengths, batch.tokens)
    layers = sum(weight.numel() for weight in model.decoder.parameters())
    output = model.output_weight.numel() * int(batch.response_lengths.sum())
    return 6 * (layers * int((batch.lengths - shared).sum()) + output)
