"""Times the standard step's scoring and its forward and backward, ours against stock mcore's.

Stock is mcore's own layers with Transformer Engine's fusions, no patches, and fp32 logits, at its
best micro-batch size. Neither side takes an optimizer step. Needs a GPU and Transformer Engine.
"""

import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import workload
from rollouts import copy_bandwidth, floor_bytes
from timing import difference, measure, random, skipping

import mcore_compat
import mcore_trainer
from mcore_trainer.models.model import Model
from mcore_trainer.models.scoring import Scoring

LENGTH = workload.PROMPT_TOKENS + workload.NEW_TOKENS
STOCK_SIZES, OUR_SIZES = (32, 64), (16, 24, 32, 64)
Score = Callable[[Model, torch.Tensor], Callable[[], torch.Tensor]]


def ours(model: Model, samples: torch.Tensor) -> Callable[[], torch.Tensor]:
    lengths = torch.full([len(samples)], LENGTH)
    scoring = Scoring.of(model, samples.flatten(), lengths, lengths - workload.PROMPT_TOKENS)
    return lambda: scoring.log_probs(model, scoring.forward(model), 1.0)[0]


def stock(model: Model, samples: torch.Tensor) -> Callable[[], torch.Tensor]:
    pack = mcore_compat.Pack.of(samples.flatten(), [LENGTH] * len(samples), "cuda")

    def score() -> torch.Tensor:
        logits = model(pack.tokens[None], pack.positions[None], None, packed_seq_params=pack.params)
        scores = log_probs_of(logits[0], pack.tokens.roll(-1))
        return scores.view(-1, LENGTH)[:, workload.PROMPT_TOKENS - 1 : -1].flatten()

    return score


def log_probs_of(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return -torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none")


def run(model: Model, packs: list[Callable[[], torch.Tensor]], backward: bool) -> torch.Tensor:
    model.zero_grad()
    results = []
    for score in packs:
        with torch.set_grad_enabled(backward):
            results.append((scores := score()).detach())
        if backward:
            scores.sum().backward()
    return torch.cat(results)


def best(
    score: Score, model: Model, samples: torch.Tensor, sizes: tuple[int, ...]
) -> tuple[dict[str, float], list[torch.Tensor]]:
    """The least seconds of each pass; and the log-probs with some gradients, on the CPU."""
    seconds: dict[str, float] = {}
    for size in sizes:
        packs, cells = [score(model, part) for part in samples.split(size)], []
        for name, backward in {"scoring": False, "update": True}.items():
            model.zero_grad()
            torch.cuda.empty_cache()  # Stock's larger size fills 80 GB.
            milliseconds, memory = measure(partial(run, model, packs, backward), 0)
            seconds[name] = min(seconds.get(name, torch.inf), milliseconds / 1e3)
            cells.append(f"{milliseconds / 1e3:.2f} s, {memory:.1f} GiB")
        print(f"| {score.__name__} | {size} | {' | '.join(cells)} |", flush=True)
    results = [run(model, packs, True), *(x.grad for x in model.decoder.layers[0].parameters())]
    return seconds, [x.float().cpu() for x in results]


def log_prob_row(tokens: int = 16_384) -> str:
    shape = workload.QWEN3_06B
    hidden, weight = random(tokens, shape.hidden_size), random(shape.vocab_size, shape.hidden_size)
    weight.data *= 0.02
    targets = torch.randint(shape.vocab_size, [tokens], device="cuda")

    def both(score: Callable[[], torch.Tensor]) -> list[torch.Tensor]:
        scores = score()
        return [scores.detach(), *torch.autograd.grad(scores.sum(), [hidden, weight])]

    fused = partial(both, lambda: mcore_compat.token_log_probs(hidden, weight, targets)[0])
    plain = partial(both, lambda: log_probs_of(hidden @ weight.T, targets))
    cells = [f"{x:.1f} ms, {memory:.1f} GiB" for x, memory in map(measure, (plain, fused))]
    return f"| {' | '.join(cells)} | {difference(fused(), plain()):.2%} |"


def main(result: Path | None = None) -> None:
    mcore_trainer.initialize("cuda")
    print(torch.cuda.get_device_name(), mcore_compat.installed())
    print(f"\n| fp32 logits | Our log-probs | Difference |\n{log_prob_row()}")
    shape, count = workload.QWEN3_06B, workload.PROMPTS * workload.SAMPLES
    prompts = torch.randint(shape.vocab_size, (workload.PROMPTS, workload.PROMPT_TOKENS))
    responses = torch.randint(shape.vocab_size, (count, workload.NEW_TOKENS))
    samples = torch.cat([prompts.repeat_interleave(workload.SAMPLES, dim=0), responses], dim=1)
    print("\n| Layers | Sequences per micro-batch | Scoring | Forward and backward |")
    model = workload.random_model(shape)
    our_seconds, actual = best(ours, model, samples, OUR_SIZES)
    model.zero_grad()
    with skipping("all"):  # A pack without a `Sharing` takes mcore's layers.
        seconds, expected = best(stock, model, samples, STOCK_SIZES)
    floor = (
        floor_bytes(model, count, workload.PROMPT_TOKENS, workload.NEW_TOKENS) / copy_bandwidth()
    )
    bound = floor + sum(seconds.values())
    print(f"\nForward and backward: {seconds['update'] / our_seconds['update']:.2f}x stock.")
    print(
        f"Log-probs and the first layer's gradients differ by {difference(actual, expected):.2%}."
    )
    print(f"The rollout's floor is {floor:.2f} s, and so the stock bound {bound:.2f} s.")
    if result:
        result.write_text(json.dumps(bound))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
