"""Packs in which a group's prompt is there only once."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F

from mcore_compat import Pack
from mcore_compat.kernels.flash import Segments
from mcore_compat.transfers import sent

from ..spans import last_of_each, repeated_starts, spans

# Transformer Engine's attention cannot share a prompt, but is the faster on sequences this long:
# by more than a prompt saves that is so small a part of them.
_LONG, _SMALL_PART = 2048, 0.15


def _has_te(model: Any) -> bool:
    return model.config.transformer_impl != "local"


def shared_tokens(
    model: Any, lengths: torch.Tensor, counts: torch.Tensor, *columns: torch.Tensor | None
) -> torch.Tensor:
    """How many tokens each sequence takes from the one before, if its last `counts` are scored.

    The prompt's last token predicts the first that is scored, so each sample keeps it.
    """
    prompts = lengths - counts - 1
    alone = (lengths > _LONG) & (prompts < _SMALL_PART * lengths) & _has_te(model)
    return prompts * (repeated_starts(lengths, prompts, *columns) & ~alone)


class _Spread(torch.autograd.Function):
    """Indexing would sum the gradients by atomics: in half precision, and in no set order."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, sharing: Sharing) -> torch.Tensor:
        ctx.copies = sharing.copies
        return x.index_select(0, sharing.sources)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        rows, starts = ctx.copies
        sums = F.embedding_bag(rows, grad.flatten(1), starts, mode="sum")
        return sums.unflatten(1, grad.shape[1:]), None


@dataclass(frozen=True)
class Sharing:
    """How a pack that lacks repeated prompts stands for the `whole` one."""

    whole: Any
    """The `PackedSeqParams` of that."""
    kept: torch.Tensor
    """Its rows that the pack has."""
    sources: torch.Tensor
    """For each of its rows, the pack's."""
    segments: Segments
    angles: torch.Tensor
    """Of RoPE, for the pack's rows and both halves of a head."""
    suits_te: bool

    @classmethod
    def of(cls, model: Any, lengths: torch.Tensor, shared: torch.Tensor) -> Sharing:
        """Sequence i takes its first `shared[i]` tokens from the last one that takes none."""
        own, leads = lengths - shared, shared == 0
        stops = own.cumsum(0)
        starts = stops - own
        prefixes, lent = starts.where(leads, 0).cummax(0).values, shared.roll(-1) * leads
        pieces = (torch.stack(x, dim=1).flatten() for x in ((prefixes, starts), (shared, own)))
        whole = Pack.of(spans(*pieces), lengths.tolist(), model.device)
        kept = sent(last_of_each(lengths, own), model.device)

        group_stops = stops[leads.roll(-1)][leads.cumsum(0) - 1]
        prompts = torch.stack([starts, starts + lent, starts, starts, group_stops], dim=1)
        rests = torch.stack([starts + lent, stops, prefixes, prefixes + shared + lent, stops], 1)
        table = torch.cat([prompts[lent > 0], rests])  # The keys with the most queries start first.
        segments = Segments(sent(table.int(), model.device), int(table[:, :2].diff().max()))

        angles = model.rotary_pos_emb.angles(whole.positions[kept])
        suits_te = _has_te(model) and whole.params.max_seqlen_q > _LONG and not shared.any()
        return cls(whole.params, kept, whole.tokens, segments, angles.repeat(1, 2), suits_te)

    @cached_property
    def turns(self) -> torch.Tensor:
        """The cosines of one half's angles, and then their sines."""
        half, _ = self.angles.chunk(2, dim=1)
        return torch.cat([half.cos(), half.sin()], dim=1)

    @cached_property
    def copies(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The whole's rows in the order of their sources, and where those of each source start."""
        sources, rows = self.sources.sort(stable=True)
        return rows, torch.searchsorted(sources, torch.arange(len(self.kept), device=rows.device))

    def spread(self, x: torch.Tensor) -> torch.Tensor:
        """From the pack's rows to the whole's."""
        return x if len(x) == len(self.sources) else _Spread.apply(x, self)

    def narrow(self, x: torch.Tensor) -> torch.Tensor:
        """From the whole's rows to the pack's."""
        return x if len(x) == len(self.kept) else x.index_select(0, self.kept)
