"""Times the standard step's passes, ours against stock mcore's, and log-probs on their own.

Stock is mcore's own layers with Transformer Engine's fusions and no patches. Neither side takes an
optimizer step. `standard_step.py` runs this in a process of its own, and reads its figures.
"""

import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import passes
import torch
import workload
from floors import copy_bandwidth, matmul_rate, rollout_bytes, update_operations
from passes import Cost
from timing import measure, random, skipping

import mcore_compat
import mcore_trainer
from mcore_trainer.rollout.cache import row_bytes
from mcore_trainer.rollout.decoder import Decoder

STOCK_BUDGETS = {  # Tokens in a micro-batch: 32, 64 and 96 sequences.
    passes.fp32_logits: (12_288, 24_576),
    passes.fused_loss: (12_288, 24_576, 36_864),
    passes.values: (24_576, 36_864),
}


def log_prob_costs(tokens: int = 16_384) -> list[Cost]:
    """Through fp32 logits, and ours."""
    shape = workload.QWEN3_06B
    hidden, weight = random(tokens, shape.hidden_size), random(shape.vocab_size, shape.hidden_size)
    weight.data *= 0.02
    targets = torch.randint(shape.vocab_size, [tokens], device="cuda")

    def both(score: Callable[[], torch.Tensor]) -> list[torch.Tensor]:
        scores = score()
        return [scores.detach(), *torch.autograd.grad(scores.sum(), [hidden, weight])]

    fused = partial(both, lambda: mcore_compat.token_log_probs(hidden, weight, targets)[0])
    plain = partial(both, lambda: passes.log_probs_of(hidden @ weight.T, targets))
    print(
        f"Log-probs and their gradients differ by {passes.agreement(fused(), plain(), 0.01):.2%}."
    )
    return [Cost(x / 1e3, memory) for x, memory in map(measure, (plain, fused))]


def main(result: Path | None = None) -> None:
    mcore_trainer.initialize("cuda")
    figures: dict[str, object] = {"log-probs": log_prob_costs()}
    model = workload.random_model(workload.QWEN3_06B)
    responses = [workload.NEW_TOKENS] * workload.PROMPTS * workload.SAMPLES
    batch = passes.random_batch(model, workload.PROMPT_TOKENS, responses)
    bandwidth = copy_bandwidth()
    figures["rollout floor"] = rollout_bytes(model, workload.PROMPT_TOKENS, responses) / bandwidth
    repeats = (
        (workload.SAMPLES - 1) * workload.PROMPTS * workload.PROMPT_TOKENS * workload.NEW_TOKENS
    )
    saved = repeats * row_bytes(Decoder(model, 1).cache_rows)
    figures["shared floor"] = figures["rollout floor"] - saved / bandwidth
    figures["matmul floor"] = update_operations(model, batch) / matmul_rate()
    print("\n| Layers and head | Tokens per micro-batch | Scoring | Forward and backward |")
    print("|---|---|---|---|")

    def row(name: str, budget: object, scores: list[passes.Score]) -> list[Cost]:
        costs = [passes.cost(model, scores, backward) for backward in (False, True)]
        print(f"| {name} | {budget} | {costs[0]} | {costs[1]} |", flush=True)
        return costs

    figures["ours"] = row("Ours", "default", scores := list(passes.ours(model, batch)))
    actual = passes.outcome(model, scores)
    with skipping("all"):
        for head, budgets in STOCK_BUDGETS.items():
            packs = [list(passes.mcores(model, batch, x, head)) for x in budgets]
            rows = [row(f"Stock, {head.__name__}", *x) for x in zip(budgets, packs, strict=True)]
            figures[head.__name__] = [min(costs) for costs in zip(*rows, strict=True)]
            if head is not passes.values:
                agreement = passes.agreement(actual, passes.outcome(model, packs[0]))
                figures["difference"] = max(agreement, figures.get("difference", 0.0))
    print(f"\n{figures}", flush=True)
    if result:
        result.write_text(json.dumps(figures))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
