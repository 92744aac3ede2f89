"""The built-in rollout engine."""

from __future__ import annotations

from collections.abc import Sequence

import psutil
import torch

from mcore_compat import process_groups
from mcore_compat.collectives import largest
from mcore_compat.kernels.paged_attention import PAGE

from ..errors import InputError
from ..models.model import Model
from ..spans import runs_within
from .cache import Cache, row_bytes
from .decoder import Decoder
from .interface import Completion, Sampling
from .runner import Runner
from .scheduler import Round, Sample, Scheduler, state_slots


class Engine:
    """Generates from a model's own parameters, so there are no weights to synchronise.

    The cache has room for `max_sequences` of `max_length` tokens, or else takes `memory_fraction`
    of the free memory. The CUDA graphs are kept from call to call; nothing cached is reused.
    As in verl, a response also ends where it and its prompt fill the model's context.
    All ranks of a split model call it together, tensor and pipeline ranks with the same arguments.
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
        self._context = model.source.context_length
        self._max_length = max_length = min(max_length, self._context)
        self._max_prefill_tokens = max_prefill_tokens
        on_gpu = model.device.type == "cuda"
        # Between two looks by the host. On the CPU looking is cheap, and idle rows are not.
        self._steps = 16 if on_gpu else 4
        decoder = Decoder(model, max_length, max_prefill_tokens)
        self._rows, self._pages = self._share_out(decoder, max_sequences, memory_fraction)
        self._cache = Cache(
            [((self._pages * PAGE, *shape), dtype) for shape, dtype in decoder.cache_rows],
            [((state_slots(self._rows), *shape), dtype) for shape, dtype in decoder.state_rows],
            model.device,
        )
        self._has_routes = decoder.has_routes
        self._generator = torch.Generator(model.device).manual_seed(seed)
        self.runner = Runner(
            decoder,
            self._cache,
            self._generator,
            rows=self._rows,
            max_length=max_length,
            steps=self._steps,
            graphs=on_gpu and not eager,
        )

    @torch.no_grad()
    def generate(
        self, prompts: Sequence[Sequence[int]], n: int, sampling: Sampling, seed: int | None = None
    ) -> list[Completion]:
        """Without a `seed`, the random numbers go on from the last call."""
        self._check(prompts, sampling)
        self._model.refresh()
        if seed is not None:
            self._generator.manual_seed(seed)
        if self._largest(self._cache.acquire()):
            self.runner.forget_graphs()
        groups = [
            [Sample(x, min(sampling.max_new_tokens, self._context - len(x))) for _ in range(n)]
            for x in prompts
        ]
        scheduler = Scheduler(groups, self._pages, PAGE, self._rows, self._steps)
        while self._round(scheduler, sampling):
            pass
        return [sample.completion for group in groups for sample in group]

    def release(self) -> None:
        """Give the cache's memory back until the next `generate`."""
        self._cache.release()

    def _round(self, scheduler: Scheduler, sampling: Sampling) -> bool:
        """Whether there was work. Ranks that share experts keep in step, if need be idle."""
        round_ = Round() if scheduler.done else scheduler.plan()
        runs = runs_within([len(x.tokens) for x in round_.prefills], self._max_prefill_tokens)
        own = [len(runs), len(round_.rows), -(round_.steps or self._max_length)]
        prefills, rows, fewest = largest(own, process_groups().ep)
        if not rows:
            return False
        runs += [slice(0)] * (prefills - len(runs))
        for run in runs:
            self.runner.prefill(round_.prefills[run])
        self.runner.copy(round_)
        results = self.runner.decode(round_.rows, rows, -fewest, sampling)
        ended = []
        for sample, (tokens, log_probs) in zip(round_.rows, results, strict=True):
            sample.completion.tokens.frombytes(tokens.tobytes())
            sample.completion.log_probs.frombytes(log_probs.tobytes())
            if not sample.remaining or sample.last_token in sampling.stop_tokens:
                ended.append(sample)
        if ended and self._has_routes:
            for sample, routes in zip(ended, self.runner.routes(ended), strict=True):
                sample.completion.routes = routes
        for sample in ended:
            scheduler.finish(sample)
        return True

    def _largest(self, number: int) -> int:
        """The ranks of a split model must all act alike."""
        return largest([number], process_groups().world)[0] if self._model.is_split else number

    def _weight_addresses(self) -> list[int]:
        return [parameter.data_ptr() for parameter in self._model.parameters()]

    def _check(self, prompts: Sequence[Sequence[int]], sampling: Sampling) -> None:
        if self._weight_addresses() != self._addresses:
            raise RuntimeError("The model's weights moved after its rollout engine was built.")
        is_capped = self._max_length == self._context
        room = self._max_length - (1 if is_capped else sampling.max_new_tokens)
        reason = f", as the model's context has {self._context}" if is_capped else ""
        for prompt in prompts:
            if not 0 < len(prompt) <= room:
                raise InputError(f"A prompt has {len(prompt)} tokens; 1 to {room} fit{reason}.")
            if min(prompt) < 0 or max(prompt) >= self._model.vocab_size:
                raise InputError("A prompt has a token outside the model's vocabulary.")

    def _share_out(self, decoder: Decoder, rows: int, memory_fraction: float) -> tuple[int, int]:
        """How many sequences run at once, and how many pages the cache has."""
        if on_gpu := self._model.device.type == "cuda":
            torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info()[0] if on_gpu else psutil.virtual_memory().available
        budget = int(free * memory_fraction)
        page_bytes = PAGE * row_bytes(decoder.cache_rows) or 1
        per_sequence = -(-self._max_length // PAGE) + 1
        if state_bytes := row_bytes(decoder.state_rows):
            # Each row gets its state, and pages for half of the longest sequence.
            per_row = state_bytes + per_sequence * page_bytes // 2
            rows = max(1, min(rows, budget // per_row - state_slots(0)))
        rows = -self._largest(-rows)
        affordable = max(0, budget - state_slots(rows) * state_bytes) // page_bytes
        affordable = -self._largest(-affordable)
        if affordable <= per_sequence:
            raise InputError(
                f"The KV cache has room for {affordable * PAGE} tokens, but one sequence may take "
                f"{self._max_length}. Raise actor_rollout_ref.rollout.gpu_memory_utilization, or "
                "lower data.max_response_length."
            )
        return rows, min(affordable, rows * per_sequence + 1)
