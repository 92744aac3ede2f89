"""GDN's convolution and recurrence over packs, in plain PyTorch and fp32. Differentiable."""

from __future__ import annotations

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

# A decay per channel makes a chunk's token pairs as wide as a key.
_CHUNK, _CHANNEL_CHUNK = 64, 16


def l2norm(x: torch.Tensor, eps: float = 1e-6) -> torch.Tensor:
    wide = x.float()
    return (wide * (wide.square().sum(-1, keepdim=True) + eps).rsqrt()).to(x.dtype)


def causal_conv(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, boundaries: torch.Tensor
) -> torch.Tensor:
    """Each channel of `[tokens, channels]` under its row of `weight`, within each sequence."""
    rows = torch.arange(len(x), device=x.device, dtype=boundaries.dtype)
    positions = rows - boundaries[torch.searchsorted(boundaries, rows, right=True) - 1]
    weight = weight.float().flip(1)
    total = x * weight[:, 0] if bias is None else x * weight[:, 0] + bias
    for back in range(1, min(weight.shape[1], len(x))):
        earlier = x.roll(back, 0).masked_fill((positions < back)[:, None], 0)
        total = total.addcmul(earlier, weight[:, back])
    return total


def _layout(boundaries: list[int], size: int) -> tuple[torch.Tensor, list[int], list[int]]:
    """Put all first chunks first, longest sequence leading, then all second ones, and so on.

    Gives each token's row, the number of chunks of each rank, and the sequences in that order.
    """
    lengths = [end - start for start, end in pairwise(boundaries)]
    order = sorted(range(len(lengths)), key=lambda i: -lengths[i])
    length, place = torch.tensor(lengths), torch.tensor(order).argsort()
    counts = (length > torch.arange(0, max(lengths), size)[:, None]).sum(1)
    sequence = torch.repeat_interleave(length)
    position = torch.arange(boundaries[-1]) - torch.tensor(boundaries)[sequence]
    chunk = (counts.cumsum(0) - counts)[position // size] + place[sequence]
    return chunk * size + position % size, counts.tolist(), order


def _pairs(rows: torch.Tensor, key: torch.Tensor, decay: torch.Tensor) -> torch.Tensor:
    """Each row times each key up to its own, decayed over the tokens between."""
    size = decay.shape[-2]
    later = torch.ones(size, size, dtype=torch.bool, device=key.device).triu(1)[..., None]
    # Summing each span anew keeps one huge decay from swamping the small ones after it.
    spans = decay[..., None, :].masked_fill(~later.transpose(0, 1), 0).cumsum(-3)
    kept = spans.masked_fill(later, -torch.inf).exp()
    if decay.shape[-1] == 1:
        return rows @ key.mT * kept.squeeze(-1)
    return torch.einsum("r...id,...ijd->r...ij", rows, kept * key[..., None, :, :])


def delta_rule(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    decay: torch.Tensor,
    erase: torch.Tensor,
    write: torch.Tensor,
    boundaries: torch.Tensor,
    initial: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The outputs, and each sequence's last state. Inputs are `[tokens, heads, width or 1]`."""
    size = _CHUNK if decay.shape[-1] == 1 else _CHANNEL_CHUNK
    size = min(size, max(int(boundaries.diff().max()), 1))
    rows, counts, order = _layout(boundaries.tolist(), size)
    rows = rows.to(query.device)

    def in_chunks(x: torch.Tensor) -> torch.Tensor:
        padded = x.new_zeros(sum(counts) * size, *x.shape[1:], dtype=torch.float32)
        return padded.index_copy(0, rows, x.float()).unflatten(0, (-1, size)).transpose(1, 2)

    query, key, value, decay, erase, write = map(
        in_chunks, (query, key, value, decay, erase, write)
    )
    erased = erase * key
    seen, overwritten = checkpoint(
        *(_pairs, torch.stack([query, erased]), key, decay),
        use_reentrant=False,
        preserve_rng_state=False,
    )
    since_start = decay.cumsum(-2).exp()
    until_end = F.pad(decay[..., 1:, :], (0, 0, 0, 1)).flip(-2).cumsum(-2).flip(-2).exp()
    # What each token adds to the state is `added - read @ state`, for the state before its chunk.
    added, read = torch.linalg.solve_triangular(
        overwritten,
        torch.cat([write * value, erased * since_start], dim=-1),
        upper=False,
        unitriangular=True,
    ).split([value.shape[-1], key.shape[-1]], dim=-1)

    shape = len(order), key.shape[1], key.shape[-1], value.shape[-1]
    state = key.new_zeros(shape) if initial is None else initial[order].float()
    terms = (
        added,
        read,
        query * since_start,
        seen,
        (key * until_end).mT,
        since_start[..., -1:, :].mT,
    )
    outputs, ended = [], []
    for add, reads, asks, sees, keys, keeps in zip(*(x.split(counts) for x in terms), strict=True):
        state, finished = state[: len(add)], state[len(add) :]
        update = add - reads @ state
        outputs.append(asks @ state + sees @ update)
        state = keeps * state + keys @ update
        ended.append(finished)
    output = torch.cat(outputs).transpose(1, 2).flatten(0, 1).index_select(0, rows)
    return output, torch.cat([state, *reversed(ended)])[torch.tensor(order).argsort()]
