"""Times the forward and backward of a batch on several shapes. Needs a GPU.

The peer is mcore's own layers at their best micro-batch size, with Transformer Engine's fusions
and fused loss where it is installed. It has the drop-in import, without which several of these
would not run. Arguments choose cases by a part of their name.
"""

import copy
import sys
from typing import NamedTuple

import passes
import torch
import workload
from transformers import PreTrainedConfig

import mcore_compat
import mcore_trainer


class Case(NamedTuple):
    name: str
    config: PreTrainedConfig
    prompt_tokens: int
    responses: list[int]
    budgets: tuple[int, ...] = (12_288, 24_576)


LONG_TAILED = (
    (torch.linspace(0.99, 0.01, 64).log() * -400).ceil().long()[torch.arange(64) * 27 % 64]
)
CASES = [
    Case("Qwen3-0.6B", workload.QWEN3_06B, 128, [256] * 64),
    Case("Qwen3-0.6B, few", workload.QWEN3_06B, 128, [256] * 8, (12_288,)),
    Case("Qwen3-0.6B, many", workload.QWEN3_06B, 100, [128] * 1024, (24_576,)),
    Case("Qwen3-0.6B, long", workload.QWEN3_06B, 128, [4096] * 8, (12_672, 16_896)),
    Case("Qwen3-0.6B, long-tailed", workload.QWEN3_06B, 128, LONG_TAILED.tolist()),
    Case("Llama-3.2-1B", workload.LLAMA_1B, 500, [256] * 64),
    Case("Qwen3-4B", workload.QWEN3_4B, 128, [256] * 64, (6144, 12_288)),
    Case("MLA + 64 experts, 8 layers", workload.MLA_MOE, 1000, [256] * 64),
    Case("DSA, 8 layers", workload.DSA, 4000, [256] * 8, (8512, 17_024)),
    Case("Qwen3.5-0.8B", workload.QWEN3_5_08B, 128, [256] * 128),
]
HEAD = passes.fused_loss if mcore_compat.has_te() else passes.fp32_logits


def difference(case: Case) -> str:
    """On one group and two layers: through many random ones, any two roundings drift apart."""
    config = copy.deepcopy(case.config)
    config.num_hidden_layers = 2
    for name in ("layer_types", "mlp_layer_types", "indexer_types"):
        if kinds := getattr(config, name, None):
            setattr(config, name, [kinds[0], kinds[-1]])
    model = workload.random_model(config)
    batch = passes.random_batch(model, case.prompt_tokens, case.responses[: workload.SAMPLES])
    sides = passes.ours(model, batch), passes.mcores(model, batch, case.budgets[0], HEAD)
    limit = 0.1 if model.config.num_moe_experts else 0.05  # Rounding changes a few choices.
    return f"{passes.agreement(*(passes.outcome(model, list(x)) for x in sides), limit):.1%}"


def row(case: Case) -> str:
    agreement, model = difference(case), workload.random_model(case.config)
    batch = passes.random_batch(model, case.prompt_tokens, case.responses)
    sides = (passes.mcores(model, batch, budget, HEAD) for budget in case.budgets)
    peer = min(passes.cost(model, list(scores), backward=True) for scores in sides)
    ours = passes.cost(model, list(passes.ours(model, batch)), backward=True)
    cells = [case.name, len(batch), workload.lengths(case.prompt_tokens, case.responses)]
    cells += [peer, ours, f"{peer.seconds / ours.seconds:.2f}x", agreement]
    return f"| {' | '.join(map(str, cells))} |"


def main(*names: str) -> None:
    mcore_trainer.initialize("cuda")
    print(f"{torch.cuda.get_device_name()}; {mcore_compat.installed()}\n")
    print("| Shape | Sequences | Tokens | mcore's layers | Ours | Speed-up | Difference |")
    print("|---|---|---|---|---|---|---|")
    for case in workload.chosen(CASES, names):
        print(row(case), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
