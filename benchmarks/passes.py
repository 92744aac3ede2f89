"""A batch's scoring pass, and its forward and backward, on our layers and on mcore's."""

import gc
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
import workload
from timing import difference, measure

import mcore_compat
from mcore_trainer.batch import Batch
from mcore_trainer.config.schema import Actor
from mcore_trainer.models.model import Model
from mcore_trainer.models.scoring import Scoring
from mcore_trainer.spans import last_of_each, runs_within
from mcore_trainer.workers.learner import micro_batches

Score = Callable[[], torch.Tensor]
"""One micro-batch's forward pass, to a number for each response token."""
Head = Callable[[Model, mcore_compat.Pack], torch.Tensor]


def random_batch(model: Model, prompt_tokens: int, responses: Sequence[int]) -> Batch:
    prompts = torch.randint(model.vocab_size, (len(responses) // workload.SAMPLES, prompt_tokens))
    pairs = zip(prompts.repeat_interleave(workload.SAMPLES, dim=0), responses, strict=True)
    tokens = torch.cat([y for x, new in pairs for y in (x, torch.randint(model.vocab_size, [new]))])
    return Batch(tokens, torch.tensor(responses) + prompt_tokens, torch.tensor(responses))


def ours(model: Model, batch: Batch) -> Iterator[Score]:
    """In the trainer's default micro-batches."""

    def score(scoring: Scoring) -> torch.Tensor:
        return scoring.log_probs(model, scoring.forward(model), 1.0)[0]

    for part in map(batch.select, micro_batches(model, batch, Actor())):
        yield partial(score, Scoring.of(model, part.tokens, part.lengths, part.response_lengths))


def mcores(model: Model, batch: Batch, budget: int, head: Head) -> Iterator[Score]:
    """A pack without a `Sharing` takes mcore's layers."""

    def score(pack: mcore_compat.Pack, rows: torch.Tensor) -> torch.Tensor:
        return head(model, pack).index_select(0, rows)

    for part in map(batch.select, runs_within(batch.lengths.tolist(), budget)):
        pack = mcore_compat.Pack.of(part.tokens, part.lengths.tolist(), "cuda")
        yield partial(score, pack, last_of_each(part.lengths, part.response_lengths).cuda() - 1)


def _logits(model: Model, pack: mcore_compat.Pack) -> torch.Tensor:
    return model(pack.tokens[None], pack.positions[None], None, packed_seq_params=pack.params)


def log_probs_of(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return -torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none")


def fp32_logits(model: Model, pack: mcore_compat.Pack) -> torch.Tensor:
    return log_probs_of(_logits(model, pack).squeeze(0), pack.tokens.roll(-1))


def fused_loss(model: Model, pack: mcore_compat.Pack) -> torch.Tensor:
    """What mcore calls under `cross_entropy_fusion_impl="te"`. It gives no entropy."""
    from transformer_engine.pytorch import parallel_cross_entropy

    targets = pack.tokens.roll(-1)[None]
    return -parallel_cross_entropy(_logits(model, pack), targets, overwrite_input=True).squeeze(0)


def values(model: Model, pack: mcore_compat.Pack) -> torch.Tensor:
    """A critic's head, with one row of the output layer for its weight."""
    return mcore_compat.hidden_states(model, pack).float() @ model.output_weight[0].detach().float()


def run(model: Model, scores: Sequence[Score], backward: bool) -> torch.Tensor:
    model.zero_grad()
    results = []
    for score in scores:
        with torch.set_grad_enabled(backward):
            results.append((numbers := score()).detach())
        if backward:
            numbers.sum().backward()
    return torch.cat(results)


class Cost(NamedTuple):
    seconds: float
    memory: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.memory:.1f} GiB"


def cost(model: Model, scores: Sequence[Score], backward: bool) -> Cost:
    """Infinite if the card's memory is too small."""
    model.zero_grad()
    gc.collect()  # Else earlier models would count towards the memory.
    torch.cuda.empty_cache()
    try:
        milliseconds, memory = measure(partial(run, model, scores, backward), 0)
    except torch.OutOfMemoryError:
        return Cost(torch.inf, torch.inf)
    return Cost(milliseconds / 1e3, memory)


def outcome(model: Model, scores: Sequence[Score]) -> list[torch.Tensor]:
    """The log-probs, and the first layer's gradients as one vector."""
    numbers = run(model, scores, backward=True)
    grads = [x.grad.flatten() for x in model.decoder.layers[0].parameters() if x.grad is not None]
    return [numbers.cpu(), torch.cat(grads).float().cpu()]


def agreement(
    actual: list[torch.Tensor], expected: list[torch.Tensor], limit: float = 0.05
) -> float:
    if not (distance := difference(actual, expected)) < limit:
        raise RuntimeError(f"The two sides' results differ by {distance:.1%}.")
    return distance
