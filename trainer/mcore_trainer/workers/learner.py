"""A model's passes over a batch, in micro-batches, through mcore's schedule."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import torch

import mcore_compat

from ..batch import Batch, Fields, join
from ..config.schema import Update
from ..models.model import Model
from ..models.scoring import Scoring
from ..spans import runs_within

Head = Callable[[Scoring, torch.Tensor, Fields], Fields]
"""From a micro-batch, its hidden states and its fields to values for each response token."""


class _MicroBatch(NamedTuple):
    scoring: Scoring
    fields: Fields


class Learner:
    """With `total_steps` it has an optimizer; without, it only scores."""

    def __init__(self, model: Model, config: Update, total_steps: int | None = None) -> None:
        self.model = model
        self._config = config
        self._module: torch.nn.Module = model
        if total_steps is not None:
            optim = config.optim
            by_ratio = int(optim.lr_warmup_steps_ratio * total_steps)
            with model.adapter.alone() if model.adapter else nullcontext():
                self._module = mcore_compat.data_parallel(model)
                self.optimizer = mcore_compat.Optimizer(
                    self._module,
                    lr=optim.lr,
                    weight_decay=optim.weight_decay,
                    betas=optim.betas,
                    clip_grad=optim.clip_grad,
                    warmup_steps=optim.lr_warmup_steps if optim.lr_warmup_steps > 0 else by_ratio,
                    total_steps=total_steps,
                    decay_style=optim.lr_decay_style,
                    min_lr=optim.min_lr,
                )

    def run(self, batch: Batch, head: Head, *, backward: bool = False) -> Fields:
        """The head's values, on the CPU. `backward` adds the gradient of sum(loss * weights)."""

        def finish(hidden: torch.Tensor, part: _MicroBatch) -> tuple[torch.Tensor | None, Fields]:
            outputs = head(part.scoring, hidden, part.fields)
            loss = outputs.pop("loss") @ part.fields["weights"] if backward else None
            return loss, {name: values.detach() for name, values in outputs.items()}

        self._module.train(backward)
        results = mcore_compat.forward_backward(
            self._module,
            self._split(batch),
            lambda module, part: part.scoring.forward(module),
            finish,
            forward_only=not backward,
        )
        return {name: values.cpu() for name, values in join(results).items()}

    def _split(self, batch: Batch) -> list[_MicroBatch]:
        config, model = self._config, self.model
        max_count = None if config.use_dynamic_bsz else config.ppo_micro_batch_size_per_gpu
        runs = runs_within(batch.lengths.tolist(), config.ppo_max_token_len_per_gpu, max_count)
        return [
            _MicroBatch(
                Scoring.of(model, part.tokens, part.lengths, part.response_lengths),
                {name: values.to(model.device) for name, values in part.fields.items()},
            )
            for part in map(batch.select, runs)
        ]
