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
from .scheduler import Sample, Scheduler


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
        self._rows = max_sequences
        self._max_prefill_tokens = max_prefill_tokens
        on_gpu = model.device.type == "cuda"
        # Between two looks by the host. On the CPU looking is cheap, and idle rows are not.
        self._steps = 16 if on_gpu else 4
        decoder = Decoder(model, max_length)
        self._pages = self._count_pages(decoder, memory_fraction)
        weight = model.output_weight
        self.runner = Runner(
            decoder,
            [weight.new_zeros(self._pages * PAGE, *row) for row in decoder.cache_rows],
            torch.Generator(model.device).manual_seed(seed),
            rows=max_sequences,
            max_length=max_length,
            steps=self._steps,
            graphs=on_gpu and not eager,
        )

    @torch.no_grad()
    def generate(
        self, prompts: Sequence[Sequence[int]], n: int, sampling: Sampling
    ) -> list[Completion]:
        self._check(prompts, sampling)
        groups = [[Sample(prompt, sampling.max_new_tokens) for _ in range(n)] for prompt in prompts]
        scheduler = Scheduler(groups, self._pages, PAGE, self._rows, self._steps)
        while not scheduler.done:
            round_ = scheduler.plan()
            lengths = [len(tokens) for tokens, _ in round_.prefills]
            for run in runs_within(lengths, self._max_prefill_tokens):
                self.runner.prefill(round_.prefills[run])
            if round_.copies:
                self.runner.copy_pages(round_.copies)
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

    def _count_pages(self, decoder: Decoder, memory_fraction: float) -> int:
        weight = self._model.output_weight
        if weight.is_cuda:
            torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info()[0] if weight.is_cuda else psutil.virtual_memory().available
        page_bytes = PAGE * weight.element_size() * sum(map(math.prod, decoder.cache_rows))
        affordable = int(free * memory_fraction) // page_bytes
        per_sequence = -(-self._max_length // PAGE) + 1
        if affordable <= per_sequence:
            raise InputError(
                f"The KV cache has room for {affordable * PAGE} tokens, but one sequence may take "
                f"{self._max_length}. Raise actor_rollout_ref.rollout.gpu_memory_utilization, or "
                "lower data.max_response_length."
            )
        return min(affordable, self._rows * per_sequence + 1)
