"""The public functions. They import mcore only once the device is chosen."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from .disk import absolute
from .errors import InputError
from .models.source import Source
from .runtime import current_device, initialize

if TYPE_CHECKING:
    from .models.model import Model

__all__ = ["initialize", "load_model", "log_probs", "save_model"]


def load_model(
    hub_name_or_folder: str | os.PathLike[str],
    dtype: torch.dtype = torch.float32,
    *,
    lora_rank: int = 0,
    lora_alpha: float = 16,
    target_modules: str | Sequence[str] = "all-linear",
    exclude_modules: str | Sequence[str] | None = None,
    **fields: Any,
) -> Model:
    """A transformers checkpoint as an mcore `GPTModel`. `fields` go into its transformer config."""
    if dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise InputError(f"dtype must be torch.float32, bfloat16 or float16, not {dtype!r}.")
    if not isinstance(lora_rank, int) or lora_rank < 0:
        raise InputError(f"lora_rank must be a whole number, 0 for no LoRA, not {lora_rank!r}.")
    if not lora_alpha > 0:
        raise InputError(f"lora_alpha must be above 0, not {lora_alpha!r}.")
    source = Source.find(hub_name_or_folder)
    device = current_device()
    from .models.loading import load
    from .models.lora import Lora

    lora = Lora(lora_rank, lora_alpha, target_modules, exclude_modules) if lora_rank else None
    return load(source, dtype, device, fields, lora=lora, independent=True)


def log_probs(
    model: Model, sequences: Sequence[torch.Tensor], temperature: float = 1.0
) -> list[torch.Tensor]:
    """For each 1-D tensor of tokens, the log-prob of every token but the first. Differentiable."""
    from .models import eager
    from .models.scoring import Scoring

    if not 0 < temperature < math.inf:
        raise InputError(f"temperature must be above 0 and finite, not {temperature!r}.")
    for number, sequence in enumerate(sequences):
        is_vector = isinstance(sequence, torch.Tensor) and sequence.dim() == 1
        if not is_vector or not len(sequence) or sequence.is_floating_point():
            raise InputError(f"Sequence {number} is not a non-empty 1-D tensor of token ids.")
    if not len(sequences):
        return []
    lengths = torch.tensor([len(sequence) for sequence in sequences])
    tokens = torch.cat([sequence.cpu().long() for sequence in sequences])
    scoring = Scoring.of(model, tokens, lengths, lengths - 1)
    result = eager.log_probs(model, scoring, temperature)
    return list(result.split((lengths - 1).tolist()))


def save_model(model: Model, folder: str | os.PathLike[str], *, quantize: bool = False) -> None:
    """Write a folder that transformers loads, tokenizer included. All ranks must call it.

    With `quantize`, a model from an FP8 checkpoint is rounded to that form again.
    """
    from .models.saving import save

    save(model, absolute(folder), quantize=quantize)
