"""What the trainer asks of a rollout engine."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np


@dataclass(frozen=True)
class Sampling:
    """Temperature 0 is greedy. `top_k <= 0` and `top_p = 1` keep every token."""

    max_new_tokens: int
    temperature: float = 1.0
    top_k: int = -1
    top_p: float = 1.0
    stop_tokens: frozenset[int] = frozenset()


@dataclass
class Completion:
    """The new tokens, a stop token included.

    Their log-probs are log-softmax(logits / temperature) over the full vocabulary, whatever top-k
    and top-p cut off. Greedy decoding records them at temperature 1.
    """

    tokens: array[int] = field(default_factory=lambda: array("q"))
    log_probs: array[float] = field(default_factory=lambda: array("f"))
    routes: np.ndarray | None = field(default=None, compare=False)
    """In a MoE model, the experts of the prompt's tokens and the new: `[tokens, layers, top-k]`."""


class Rollout(Protocol):
    def generate(
        self, prompts: Sequence[Sequence[int]], n: int, sampling: Sampling, seed: int | None = None
    ) -> list[Completion]:
        """`n` completions of the first prompt, then `n` of the second, and so on."""
        ...

    def release(self) -> None:
        """Give back the memory that is needed only during `generate`."""
        ...
