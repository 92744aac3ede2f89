"""A model's passes over a batch, in micro-batches, through mcore's schedule."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

import mcore_compat
from mcore_compat.collectives import largest
from mcore_compat.transfers import sent

from ..batch import Batch, Fields, join
from ..config.schema import Offload, Update
from ..errors import JobError
from ..models.fused import memory_saved
from ..models.model import Model
from ..models.scoring import Scoring
from ..models.sharing import shared_tokens
from ..spans import runs_within
from .offload import Offloaded, storage_id
from .state import load_state, save_state

logger = logging.getLogger(__name__)

_MOST_SKIPPED = 4
Head = Callable[[Scoring, torch.Tensor, Fields], Fields]
"""From a micro-batch, its hidden states and its fields to values for each response token."""


@dataclass
class _MicroBatch:
    """Made ready only when its turn comes, while the device still works on the one before."""

    model: Model
    batch: Batch
    rows: slice

    @cached_property
    def _own(self) -> Batch:
        return self.batch.select(self.rows)

    @cached_property
    def scoring(self) -> Scoring:
        own = self._own
        return Scoring.of(self.model, own.tokens, own.lengths, own.response_lengths, own.routes)

    @cached_property
    def fields(self) -> Fields:
        return {name: sent(x, self.model.device) for name, x in self._own.fields.items()}


def micro_batches(model: Model, batch: Batch, config: Update) -> list[slice]:
    """A repeated prompt counts as far as it takes memory again."""
    max_count = None if config.use_dynamic_bsz else config.ppo_micro_batch_size_per_gpu
    budget, shared = config.ppo_max_token_len_per_gpu * model.config.context_parallel_size, None
    if saving := memory_saved(model):
        columns = batch.tokens, batch.routes
        repeats = shared_tokens(model, batch.lengths, batch.response_lengths, *columns)
        shared = (repeats * saving).long().tolist()
    return runs_within(batch.lengths.tolist(), budget, max_count, shared)


class Learner:
    """With `total_steps` it has an optimizer; without, it only scores."""

    def __init__(
        self,
        model: Model,
        config: Update,
        offload: Offload,
        total_steps: int | None = None,
        *,
        distributed: bool = False,
    ) -> None:
        self.model = model
        self._config = config
        self._skipped = 0
        self._module: torch.nn.Module = model
        if total_steps is not None:
            optim = config.optim
            by_ratio = int(optim.lr_warmup_steps_ratio * total_steps)
            with model.adapter.alone() if model.adapter else nullcontext():
                self._module = mcore_compat.data_parallel(model, distributed=distributed)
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
        weights = [*model.parameters(), *(model.adapter.bases if model.adapter else ())]
        state, gradients = [], []
        if total_steps is not None and offload.optimizer_offload:
            shared = set(map(storage_id, weights))  # fp32 weights are their own master copies.
            held = [x for slot in self.optimizer.slots().values() for x in slot.tensors.values()]
            state = [x for x in held if storage_id(x) not in shared]
        if total_steps is not None and offload.grad_offload:
            gradients = self.optimizer.gradient_buffers
        self._weights = Offloaded(weights if offload.param_offload else ())
        self._gradients = Offloaded((), scratch=gradients)
        self._state = Offloaded(state)

    def score(self, batch: Batch, head: Head) -> Fields:
        """The head's values, on the CPU. Only the last pipeline stage has any."""
        with self._weights.present(changes=bool(self.model.adapter)):
            return self._run(batch, head, backward=False)

    def update(self, batch: Batch, head: Head) -> tuple[Fields, dict[str, float]]:
        """One optimizer step on sum(loss * weights). Returns the head's other values too."""
        with self._weights.present(), self._gradients.present():
            terms = self._run(batch, head, backward=True)
            with self._state.present():
                return terms, {"lr": self.optimizer.lr, **self._step()}

    def _step(self) -> dict[str, float]:
        """As in verl, one bad batch does not end a run."""
        try:
            norm = self.optimizer.step()
        except FloatingPointError as error:
            self._skipped += 1
            if self._skipped > _MOST_SKIPPED:
                raise JobError(f"{error} That is {self._skipped} updates in a row.") from error
            logger.warning("%s", error)
            return {"skipped_updates": 1.0}
        self._skipped = 0
        return {"grad_norm": norm, "skipped_updates": 0.0}

    def save(self, folder: Path) -> None:
        with self._weights.present(changes=False), self._state.present(changes=False):
            save_state(self.model, self.optimizer, folder)

    def load(self, folder: Path, *, weights_only: bool) -> None:
        with self._weights.present(), self._state.present():
            load_state(self.model, self.optimizer, folder, weights_only=weights_only)

    def _run(self, batch: Batch, head: Head, *, backward: bool) -> Fields:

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
        self.model.set_input_tensor(None)  # It would keep the last micro-batch.
        return {name: values.cpu() for name, values in join(results).items()} if results else {}

    def _split(self, batch: Batch) -> list[_MicroBatch]:
        model, runs = self.model, micro_batches(self.model, batch, self._config)
        # Ranks that share experts must make equally many passes, and every rank at least one.
        (count,) = largest([len(runs) or 1], mcore_compat.process_groups().ep)
        blank = _MicroBatch(model, batch.blank(), slice(None))
        return [_MicroBatch(model, batch, rows) for rows in runs] + [blank] * (count - len(runs))
