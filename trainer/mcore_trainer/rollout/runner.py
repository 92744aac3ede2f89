"""The device's side of a rollout: the cache, prefills, and decoding under CUDA graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import groupby, islice

import numpy as np
import torch

from mcore_compat import Pack, process_groups
from mcore_compat.collectives import largest, summed
from mcore_compat.kernels.gdn.decoding import Runs
from mcore_compat.kernels.paged_attention import PAGE, Bundles, Pages
from mcore_compat.kernels.sampling import draw, lowest_kept
from mcore_compat.transfers import sent

from .blocks import Prompts
from .cache import Cache, make_room
from .decoder import Decoder
from .interface import Sampling
from .scheduler import STRETCH, Prefill, Round, Sample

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


def _bundles(samples: Sequence[Sample], size: int) -> tuple[list[int], list[tuple[int, int]]]:
    """As `Bundles` has them. Neighbours with one first page have one prompt."""
    shared: list[int] = []
    rows = []
    for _, siblings in groupby(samples, key=lambda x: x.pages[0]):
        while bundle := list(islice(siblings, size)):
            tokens = len(bundle[0].prompt) - 1 if len(bundle) > 1 else 0
            if tokens:
                rows.append((len(shared), len(bundle)))
            shared += [tokens] * len(bundle)
    return shared, rows


class Runner:
    """A row that finishes goes idle on the device, so the host looks only every `steps`."""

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
        self._look = steps
        self._counted = torch.get_device_module(self._device).Event()
        self._steppers: dict[tuple[int, Sampling, int], Callable[[], object]] = {}
        self._stops: dict[frozenset[int], torch.Tensor] = {}
        self.forget_graphs()
        self.graph_replays = 0
        rows, steps = _bucket(rows), STRETCH * steps
        # Graphs read and write these in place.
        with self._device:
            self._inputs = torch.zeros(rows, dtype=torch.long)
            self._going = torch.zeros(rows, dtype=torch.bool)
            # For each step and row: its position, slot in the cache, length, and slot in `states`.
            self._plan = torch.zeros(steps, 4, rows, dtype=torch.long)
            self._boundaries = torch.arange(rows + 1)
            self._table = torch.zeros(rows, max_length // PAGE + 1, dtype=torch.int32)
            self._shared = torch.zeros(rows, dtype=torch.int32)
            self._bundles = torch.zeros(rows, 2, dtype=torch.int32)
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
        context = Prompts(pack.params.cu_seqlens_q, lengths)
        runs = Runs(context.boundaries, sent(torch.tensor(held), self._device), pack.positions)
        slots = sent(_slots(pages, lengths), self._device)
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
        self, samples: Sequence[Sample], rows: int, steps: int, sampling: Sampling
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Up to `steps` new tokens for each sample, and their log-probs. Further `rows` idle."""
        rows = _bucket(rows)
        step = self._stepper(rows, sampling, self._bundle(samples, rows))
        self._lay_out(samples, rows, steps)
        done = self._repeat(step, rows, steps)
        self.graph_replays += done * self._use_graphs
        outputs = self._tokens, self._log_probs, self._plan[:, 2] > 0
        tokens, log_probs, made = (x[:done, : len(samples)].T.cpu() for x in outputs)
        stops = torch.isin(tokens, tokens.new_tensor([*sampling.stop_tokens]))
        made &= stops.cumsum(dim=1) == stops
        if not log_probs[made].isfinite().all():
            raise FloatingPointError("The model's logits are not finite; check its weights.")
        results = zip(tokens.numpy(), log_probs.numpy(), made.sum(dim=1).tolist(), strict=True)
        return [(new[:length], scores[:length]) for new, scores, length in results]

    def _bundle(self, samples: Sequence[Sample], rows: int) -> int:
        """Returns how many bundles the graph needs room for."""
        shared, bundles = _bundles(samples, self._decoder.bundle_size)
        (count,) = largest([len(bundles)], self._groups.ep)
        if count := count and _bucket(count):
            self._shared[:rows] = torch.tensor(shared + [0] * (rows - len(shared)))
            self._bundles[:count] = torch.tensor(bundles + [(0, 0)] * (count - len(bundles)))
        return count

    def _lay_out(self, samples: Sequence[Sample], rows: int, steps: int) -> None:
        state = [(x.last_token, x.cached, x.remaining, x.state) for x in samples]
        state += [(0, 0, 0, 0)] * (rows - len(state))
        self._inputs[:rows], cached, remaining, held = torch.tensor(state, device=self._device).T
        self._table[:rows] = _page_table([x.pages for x in samples], rows, self._table.shape[1])
        turns = torch.arange(steps, device=self._device)[:, None]
        positions = (cached + turns) * (due := turns < remaining)
        slots = self._table[:rows].T.gather(0, positions // PAGE).long() * PAGE + positions % PAGE
        plan = positions, slots, positions + 1, held.expand_as(slots)
        self._plan[:steps, :, :rows] = torch.stack(plan, dim=1) * due[:, None]
        self._going.fill_(True)
        self._turn.zero_()
        self._uniform.uniform_(generator=self._generator)

    def _repeat(self, step: Callable[[], object], rows: int, steps: int) -> int:
        """Stops early once a smaller graph would do. Returns the number of steps made."""
        for turn in range(steps):
            if not turn or turn % self._look:
                step()
                continue
            count = (self._plan[turn, 2, :rows] * self._going[:rows]).count_nonzero()
            count = count.to("cpu", non_blocking=True)
            self._counted.record()
            step()  # So the device has work while the host looks.
            self._counted.synchronize()
            (running,) = largest([int(count)], self._groups.ep)
            if not running or _bucket(running) < rows:
                return turn + 1
        return steps

    def _stepper(self, rows: int, sampling: Sampling, bundles: int) -> Callable[[], object]:
        if (key := (rows, sampling, bundles)) not in self._steppers:
            stops = torch.tensor([*sampling.stop_tokens], dtype=torch.long, device=self._device)
            # A graph does not keep its inputs alive.
            step = partial(self._step, *key, self._stops.setdefault(sampling.stop_tokens, stops))
            self._steppers[key] = self._capture(step) if self._use_graphs else step
        return self._steppers[key]

    def _capture(self, step: Callable[[], object]) -> Callable[[], object]:
        self._going.zero_()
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

    def _step(self, rows: int, sampling: Sampling, bundles: int, stops: torch.Tensor) -> None:
        tokens, going, table = self._inputs[:rows], self._going[:rows], self._table[:rows]
        plan = self._plan.index_select(0, self._turn)[0, :, :rows]
        positions, slots, lengths, held = plan * going
        longest_prompt = table.shape[1] * PAGE - sampling.max_new_tokens
        bundled = Bundles(self._shared[:rows], self._bundles[:bundles], longest_prompt)
        context = Pages(table, lengths, PAGE, bundled if bundles else None)
        runs = Runs(self._boundaries[: rows + 1], held, positions)
        hidden = self._decoder.forward(
            tokens, positions, slots, self._caches, context, self._states, runs
        )
        alike = self._decoder.rounds_alike
        logits = None if hidden is None else self._decoder.logits(hidden)
        if logits is None or (self._groups.tp.rank() and not alike):
            drawn, log_probs = torch.zeros_like(tokens), self._log_probs.new_zeros(rows)
        else:
            drawn, log_probs = self._draw(logits, sampling)
        told = self._groups.pp if alike else self._groups.model
        drawn, log_probs = (summed(x, told) for x in (drawn, log_probs))
        self._tokens[:, :rows].index_copy_(0, self._turn, drawn[None])
        self._log_probs[:, :rows].index_copy_(0, self._turn, log_probs[None])
        self._turn += 1
        tokens.copy_(drawn)
        if len(stops):
            going &= (drawn[:, None] != stops).all(dim=1)

    def _draw(self, logits: torch.Tensor, sampling: Sampling) -> tuple[torch.Tensor, torch.Tensor]:
        uniform = self._uniform.index_select(0, self._turn)[0, : len(logits)]
        temperature, top_k = sampling.temperature, sampling.top_k
        if temperature == 0:
            temperature, top_k, uniform = 1.0, 1, uniform * 0
        floor = lowest_kept(logits, temperature, top_k, sampling.top_p)
        return draw(logits, temperature, floor, uniform)
