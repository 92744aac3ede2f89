"""The learner's forward pass over a pack: log-probs or values of the tokens that are scored."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from mcore_compat import Pack, hidden_states, process_groups, token_log_probs
from mcore_compat.collectives import summed
from mcore_compat.transfers import sent

from ..errors import InputError
from ..spans import last_of_each
from .model import Model
from .sharing import Sharing, shared_tokens


@dataclass(frozen=True)
class Scoring:
    """This rank's share of a pack, of whose tokens `count` are scored on all ranks together."""

    pack: Pack
    count: int
    rows: torch.Tensor
    """The rows of the share that predict a scored token."""
    targets: torch.Tensor
    places: torch.Tensor
    """Of those tokens, among all that are scored."""

    @classmethod
    def of(
        cls,
        model: Model,
        tokens: torch.Tensor,
        lengths: torch.Tensor,
        counts: torch.Tensor,
        routes: torch.Tensor | None = None,
    ) -> Scoring:
        """Score the last `counts[i]` tokens of each sequence. The tensors are on the CPU.

        `routes` holds the experts that each token must take: `[tokens, MoE layers, top-k]`.
        """
        if len(outside := tokens[(tokens < 0) | (tokens >= model.vocab_size)]):
            raise InputError(f"Token {outside[0]} is outside the vocabulary of {model.vocab_size}.")
        sharing = None
        if model.is_fused:
            shared = shared_tokens(model, lengths, counts, tokens, routes)
            sharing = Sharing.of(model, lengths, shared)
            kept = last_of_each(lengths, lengths - shared)
            tokens, lengths = tokens[kept], lengths - shared
            routes = None if routes is None else routes[kept]
        pack = Pack.share(tokens, lengths.tolist(), model.device, model.config)
        pack.params.sharing = sharing
        assert pack.origins is not None
        if routes is not None:
            group = process_groups().tp
            own = pack.origins.chunk(group.size())[group.rank()]
            pack.params.routes = sent(routes[own], model.device)
        scored = last_of_each(lengths, counts)
        places = torch.full([len(tokens)], -1)  # Padding reads the last, which predicts nothing.
        places[scored - 1] = torch.arange(len(scored))
        (rows,) = (places[pack.origins] >= 0).nonzero(as_tuple=True)
        places = places[pack.origins[rows]]
        indices = torch.stack([rows, tokens[scored[places]], places])
        return cls(pack, len(scored), *sent(indices, model.device))

    def forward(self, module: torch.nn.Module) -> torch.Tensor:
        """Run the model, or its DDP wrapper."""
        return hidden_states(module, self.pack)

    def log_probs(
        self, model: Model, hidden: torch.Tensor, temperature: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each scored token's log-prob, and the entropy that it was drawn with."""
        log_probs, entropy = token_log_probs(
            *(hidden.index_select(0, self.rows), model.output_weight, self.targets, temperature),
            group=process_groups().tp,
            vocab_size=model.vocab_size,
        )
        return self._of_all(log_probs), self._of_all(entropy)

    def values(self, model: Model, hidden: torch.Tensor) -> torch.Tensor:
        """The value of the state in which each scored token was chosen."""
        states = hidden.index_select(0, self.rows)
        return self._of_all(states.float() @ model.value_head.weight[0].float())

    def _of_all(self, own: torch.Tensor) -> torch.Tensor:
        """With the values of the other context-parallel ranks, as constants."""
        if (group := process_groups().cp).size() == 1:
            return own
        values = own.new_zeros(self.count).index_copy(0, self.places, own)
        return values + (summed(values.detach().clone(), group) - values.detach())
