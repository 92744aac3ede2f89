"""The built-in rollout engine."""

from __future__ import annotations

import math
from collections.abc import Sequence

import psutil
import torch

from mcore_compat.kernels.paged_attention import PAGE

from ..errors import InputError
from ..models.model import Model
from ..spans import runs_within
from .decoder import Decoder
from .interface import Completion, Sampling
from .runner import Runner
from .scheduler import Sample, Scheduler, state_slots


class Engine:
    """Generates from a model's own parameters, so there are no weights to synchronise.

    The cache has room for `max_sequences` of `max_length` tokens, or else takes `memory_fraction`
    of the free memory. It and the CUDA graphs are kept from call to call; nothing cached is reused.
    """

    def __init__(
        self,
        model: Model,
        *,
        max_length: int,
        max_sequences: int = 256,
        max_prefill_tokens: int = 8192,
        memory_fraction: float = 0.5,
        eager: bool = False,
        seed: int = 0,
    ) -> None:
        self._model = model
        self._addresses = self._weight_addresses()
        self._max_length = max_length
        self._max_prefill_tokens = max_prefill_tokens
        on_gpu = model.device.type == "cuda"
        # Between two looks by the host. On the CPU looking is cheap, and idle rows are not.
        self._steps = 16 if on_gpu else 4
        decoder = Decoder(model, max_length)
        self._rows, self._pages = self._share_out(decoder, max_sequences, memory_fraction)
        weight, slots = model.output_weight, state_slots(self._rows)
        self.runner = Runner(
            decoder,
            [weight.new_zeros(self._pages * PAGE, *row) for row in decoder.cache_rows],
            [weight.new_zeros(slots, *row, dtype=dtype) for row, dtype in decoder.state_rows],
            torch.Generator(model.device).manual_seed(seed),
            rows=self._rows,
            max_length=max_length,
            steps=self._steps,
            graphs=on_gpu and not eager,
        )

    @torch.no_grad()
    def generate(
        self, prompts: Sequence[Sequence[int]], n: int, sampling: Sampling
    ) -> list[Completion]:
        self._check(prompts, sampling)
        self._model.refresh()
        groups = [[Sample(prompt, sampling.max_new_tokens) for _ in range(n)] for prompt in prompts]
        scheduler = Scheduler(groups, self._pages, PAGE, self._rows, self._steps)
        while not scheduler.done:
            round_ = scheduler.plan()
            lengths = [len(prefill.tokens) for prefill in round_.prefills]
            for run in runs_within(lengths, self._max_prefill_tokens):
                self.runner.prefill(round_.prefills[run])
            self.runner.copy(round_)
            results = self.runner.decode(round_.rows, round_.steps, sampling)
            for sample, (tokens, log_probs) in zip(round_.rows, results, strict=True):
                sample.completion.tokens += tokens
                sample.completion.log_probs += log_probs
                if not sample.remaining or tokens[-1] in sampling.stop_tokens:
                    scheduler.finish(sample)
        return [sample.completion for group in groups for sample in group]

    def _weight_addresses(self) -> list[int]:
        return [parameter.data_ptr() for parameter in self._model.parameters()]

    def _check(self, prompts: Sequence[Sequence[int]], sampling: Sampling) -> None:
        if self._weight_addresses() != self._addresses:
            raise RuntimeError("The model's weights moved after its rollout engine was built.")
        room = self._max_length - sampling.max_new_tokens
        for prompt in prompts:
            if not 0 < len(prompt) <= room:
                raise InputError(f"A prompt has {len(prompt)} tokens; 1 to {room} fit.")
            if min(prompt) < 0 or max(prompt) >= self._model.vocab_size:
                raise InputError("A prompt has a token outside the model's vocabulary.")

    def _share_out(self, decoder: Decoder, rows: int, memory_fraction: float) -> tuple[int, int]:
        """How many sequences run at once, and how many pages the cache has."""
        weight = self._model.output_weight
        if weight.is_cuda:
            torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info()[0] if weight.is_cuda else psutil.virtual_memory().available
        budget = int(free * memory_fraction)
        page_bytes = PAGE * weight.element_size() * sum(map(math.prod, decoder.cache_rows)) or 1
        per_sequence = -(-self._max_length // PAGE) + 1
        if state_bytes := sum(math.prod(row) * dtype.itemsize for row, dtype in decoder.state_rows):
            # Each row gets its state, and pages for half of the longest sequence.
            per_row = state_bytes + per_sequence * page_bytes // 2
            rows = max(1, min(rows, budget // per_row - state_slots(0)))
        affordable = max(0, budget - state_slots(rows) * state_bytes) // page_bytes
        if affordable <= per_sequence:
            raise InputError(
                f"The KV cache has room for {affordable * PAGE} tokens, but one sequence may take "
                f"{self._max_length}. Raise actor_rollout_ref.rollout.gpu_memory_utilization, or "
                "lower data.max_response_length."
            )
        return rows, min(affordable, rows * per_sequence + 1)
