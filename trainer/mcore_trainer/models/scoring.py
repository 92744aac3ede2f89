"""The learner's forward pass over a pack: log-probs or values of the tokens that are scored."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from mcore_compat import Pack, hidden_states, token_log_probs

from ..errors import InputError
from ..spans import last_of_each
from .model import Model


@dataclass(frozen=True)
class Scoring:
    """A pack, and the positions in it of the tokens to score."""

    pack: Pack
    scored: torch.Tensor

    @classmethod
    def of(
        cls, model: Model, tokens: torch.Tensor, lengths: torch.Tensor, counts: torch.Tensor
    ) -> Scoring:
        """Score the last `counts[i]` tokens of each sequence. The tensors are on the CPU."""
        if len(outside := tokens[(tokens < 0) | (tokens >= model.vocab_size)]):
            raise InputError(f"Token {outside[0]} is outside the vocabulary of {model.vocab_size}.")
        pack = Pack.of(tokens, lengths.tolist(), model.device)
        return cls(pack, last_of_each(lengths, counts).to(model.device))

    def forward(self, module: torch.nn.Module) -> torch.Tensor:
        """Run the model, or its DDP wrapper."""
        return hidden_states(module, self.pack)

    def log_probs(
        self, model: Model, hidden: torch.Tensor, temperature: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each scored token's log-prob, and the entropy that it was drawn with."""
        targets = self.pack.tokens[self.scored]
        return token_log_probs(self._before(hidden), model.output_weight, targets, temperature)

    def values(self, model: Model, hidden: torch.Tensor) -> torch.Tensor:
        """The value of the state in which each scored token was chosen."""
        return self._before(hidden).float() @ model.value_head.weight[0].float()

    def _before(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden.index_select(0, self.scored - 1)
