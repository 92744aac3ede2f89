"""The device's side of a rollout: the cache, prefills, and decoding under CUDA graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import groupby

import numpy as np
import torch

from mcore_compat import Pack, process_groups
from mcore_compat.collectives import largest, summed
from mcore_compat.kernels.gdn.decoding import Runs
from mcore_compat.kernels.paged_attention import PAGE, Pages
from mcore_compat.kernels.sampling import draw, lowest_kept

from .blocks import Prompts
from .cache import Cache, make_room
from .decoder import Decoder
from .interface import Sampling
from .scheduler import Prefill, Round, Sample

_NO_TOKEN = -1
_capture_stream = cache(torch.cuda.Stream)  # Each stream gets a cuBLAS workspace.


def _bucket(rows: int) -> int:
    """Batch sizes that get a graph: powers of two, then multiples of 64."""
    return 1 << (rows - 1).bit_length() if rows <= 64 else -(-rows // 64) * 64


def _page_table(pages: Sequence[list[int]], rows: int, width: int) -> torch.Tensor:
    table = np.zeros((rows, width), dtype=np.int32)
    for row, held in zip(table, pages, strict=False):
        row[: len(held)] = held
    return torch.from_numpy(table)


def _slots(pages: Sequence[list[int]], lengths: Sequence[int]) -> torch.Tensor:
    """Where the first `lengths[i]` tokens of each sequence are cached."""
    table = _page_table(pages, len(pages), max(map(len, pages))).long()
    slots = (table[..., None] * PAGE + torch.arange(PAGE)).flatten(1)
    return slots[torch.arange(slots.shape[1]) < torch.tensor(lengths)[:, None]]


def _bundles(samples: Sequence[Sample], rows: int, size: int) -> torch.Tensor:
    """As `Pages.shared` has them. Neighbours with one first page have one prompt."""
    table, row = np.tile(np.array([0, 1], np.int32), (rows, 1)), 0
    for _, siblings in groupby(samples, key=lambda x: x.pages[0]):
        leader, *others = siblings
        count, slots = 1 + len(others), len(leader.prompt) - 1
        table[row : row + count] = slots, 0
        table[row : row + count : size, 1] = np.minimum(np.arange(count, 0, -size), size)
        row += count
    return torch.from_numpy(table)


class Runner:
    """A row that finishes goes idle on the device, so the host looks only once per round."""

    def __init__(
        self,
        decoder: Decoder,
        cache: Cache,
        generator: torch.Generator,
        *,
        rows: int,
        max_length: int,
        steps: int,
        graphs: bool,
    ) -> None:
        self._decoder = decoder
        self._caches = cache.tokens
        self._states = cache.sequences
        self._groups = process_groups()
        self._generator = generator
        self._device = generator.device
        self._use_graphs = graphs
        self._steppers: dict[tuple[int, Sampling, bool], Callable[[], object]] = {}
        self._stops: dict[frozenset[int], torch.Tensor] = {}
        self.forget_graphs()
        self.graph_replays = 0
        rows = _bucket(rows)
        # Graphs read and write these in place.
        with self._device:
            # For each row: its token, position, tokens left, and slot in `states`.
            self._rows = torch.zeros(4, rows, dtype=torch.long)
            self._boundaries = torch.arange(rows + 1)
            self._table = torch.zeros(rows, max_length // PAGE + 1, dtype=torch.int32)
            self._shared = torch.zeros(rows, 2, dtype=torch.int32)
            self._turn = torch.zeros(1, dtype=torch.long)
            self._uniform = torch.zeros(steps, rows)
            self._tokens = torch.zeros(steps, rows, dtype=torch.long)
            self._log_probs = torch.zeros(steps, rows)

    def forget_graphs(self) -> None:
        self._steppers.clear()
        self._pool = torch.cuda.graph_pool_handle() if self._use_graphs else None

    def prefill(self, prefills: Sequence[Prefill]) -> None:
        """Run token sequences as one pack, each into its own pages."""
        count = sum(len(x.tokens) for x in prefills)
        if spare := largest([count], self._groups.ep)[0] - count:
            prefills = [*prefills, Prefill([0] * spare, [0] * -(-spare // PAGE), 0)]
        sequences, pages, held = zip(*prefills, strict=True)
        lengths = [len(sequence) for sequence in sequences]
        pack = Pack.of(torch.from_numpy(np.concatenate(sequences)), lengths, self._device)
        context = Prompts(pack.params.cu_seqlens_q, max(lengths))
        runs = Runs(context.boundaries, torch.tensor(held).to(self._device), pack.positions)
        slots = _slots(pages, lengths).to(self._device)
        self._decoder.forward(
            pack.tokens, pack.positions, slots, self._caches, context, self._states, runs
        )

    def copy(self, round_: Round) -> None:
        pages = [cache.unflatten(0, (-1, PAGE)) for cache in self._caches]
        for stores, copies in ((pages, round_.copies), (self._states, round_.state_copies)):
            if stores and copies:
                sources, targets = torch.tensor(copies, device=self._device).T
                for store in stores:
                    store[targets] = store[sources]

    def routes(self, samples: Sequence[Sample]) -> list[np.ndarray]:
        """The experts of each token. The last was never run, so it repeats the one before."""
        lengths = [x.cached for x in samples]
        routes = self._caches[-1][_slots([x.pages for x in samples], lengths).to(self._device)]
        summed(routes.view(torch.uint8), self._groups.pp)  # Each stage has filled in its layers.
        return [torch.cat([x, x[-1:]]).numpy() for x in routes.cpu().split(lengths)]

    def decode(
        self, round_: Round, rows: int, steps: int, sampling: Sampling, grouped: bool
    ) -> list[tuple[list[int], list[float]]]:
        """The round's new tokens, with their log-probs. Any further `rows` and `steps` idle."""
        samples, count, rows = round_.rows, len(round_.rows), _bucket(rows)
        if bundled := grouped and self._decoder.bundle_size > 1:
            self._shared[:rows] = _bundles(samples, rows, self._decoder.bundle_size)
        step = self._stepper(rows, sampling, bundled)
        state = [(x.last_token, x.cached, min(x.remaining, round_.steps), x.state) for x in samples]
        self._rows[:, :rows] = torch.tensor(state + [(0, 0, 0, 0)] * (rows - count)).T
        self._table[:rows] = _page_table([x.pages for x in samples], rows, self._table.shape[1])
        self._turn.zero_()
        self._uniform.uniform_(generator=self._generator)
        for _ in range(steps):
            step()
        self.graph_replays += steps * self._use_graphs
        tokens, log_probs = (x[:steps, :count].T.cpu() for x in (self._tokens, self._log_probs))
        made = tokens != _NO_TOKEN
        if not log_probs[made].isfinite().all():
            raise FloatingPointError("The model's logits are not finite; check its weights.")
        results = zip(tokens.tolist(), log_probs.tolist(), made.sum(dim=1).tolist(), strict=True)
        return [(new[:length], scores[:length]) for new, scores, length in results]

    def _stepper(self, rows: int, sampling: Sampling, bundled: bool) -> Callable[[], object]:
        if (key := (rows, sampling, bundled)) not in self._steppers:
            stops = torch.tensor([*sampling.stop_tokens], dtype=torch.long, device=self._device)
            # A graph does not keep its inputs alive.
            step = partial(self._step, *key, self._stops.setdefault(sampling.stop_tokens, stops))
            self._steppers[key] = self._capture(step) if self._use_graphs else step
        return self._steppers[key]

    def _capture(self, step: Callable[[], object]) -> Callable[[], object]:
        self._rows.zero_()
        self._turn.zero_()
        step()  # Compiles the kernels, with every row idle.
        torch.cuda.synchronize()
        # `torch.cuda.graph` empties torch's cache. The update would then allocate anew where our
        # released cache was, so that would move, and every rollout would have to capture again.
        graph = torch.cuda.CUDAGraph()
        make_room()
        with torch.cuda.stream(_capture_stream(self._device)):
            # NCCL's watchdog thread may touch CUDA meanwhile.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
        return graph.replay

    def _step(self, rows: int, sampling: Sampling, bundled: bool, stops: torch.Tensor) -> None:
        tokens, positions, left, held = self._rows[:, :rows]
        table, active = self._table[:rows], left > 0
        page = table.gather(1, positions[:, None] // PAGE).squeeze(1).long()
        slots = (page * PAGE + positions % PAGE) * active
        shared = self._shared[:rows] if bundled else None
        longest_prompt = table.shape[1] * PAGE - sampling.max_new_tokens
        context = Pages(table, (positions + 1) * active, PAGE, shared, longest_prompt)
        runs = (
            Runs(self._boundaries[: rows + 1], held * active, positions) if self._states else None
        )
        hidden = self._decoder.forward(
            tokens, positions, slots, self._caches, context, self._states, runs
        )
        if hidden is None:
            drawn, log_probs = torch.zeros_like(tokens), self._log_probs.new_zeros(rows)
        else:
            drawn, log_probs = self._draw(self._decoder.logits(hidden), sampling)
        drawn, log_probs = (summed(x, self._groups.pp) for x in (drawn, log_probs))
        self._tokens[:, :rows].index_copy_(0, self._turn, drawn.where(active, _NO_TOKEN)[None])
        self._log_probs[:, :rows].index_copy_(0, self._turn, log_probs[None])
        self._turn += 1
        tokens.copy_(drawn)
        positions += active
        left -= 1
        left *= (drawn[:, None] != stops).all(dim=1)

    def _draw(self, logits: torch.Tensor, sampling: Sampling) -> tuple[torch.Tensor, torch.Tensor]:
        uniform = self._uniform.index_select(0, self._turn)[0, : len(logits)]
        temperature, top_k = sampling.temperature, sampling.top_k
        if temperature == 0:
            temperature, top_k, uniform = 1.0, 1, uniform * 0
        floor = lowest_kept(logits, temperature, top_k, sampling.top_p)
        return draw(logits, temperature, floor, uniform)
