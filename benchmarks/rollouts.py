"""Times the rollout engine on several shapes against its memory floor. Needs a GPU.

Weights are random, in bf16. Arguments choose cases by a part of their name.
"""

import sys
import time
from dataclasses import replace
from typing import NamedTuple

import torch
import workload
from floors import copy_bandwidth, rollout_bytes
from transformers import PreTrainedConfig

import mcore_compat
import mcore_trainer
from mcore_trainer.rollout.engine import Engine
from mcore_trainer.rollout.interface import Sampling


class Case(NamedTuple):
    name: str
    config: PreTrainedConfig
    prompts: int
    prompt_tokens: int
    sampling: Sampling = Sampling(256)


# Random weights draw one of these about every 300 tokens.
STOPS = frozenset(range(workload.QWEN3_06B.vocab_size // 300))
CASES = [
    Case("Qwen3-0.6B", workload.QWEN3_06B, 32, 128),
    Case("Qwen3-0.6B, top-p 0.9", workload.QWEN3_06B, 32, 128, Sampling(256, top_p=0.9)),
    Case("Qwen3-0.6B, few", workload.QWEN3_06B, 1, 128),
    Case("Qwen3-0.6B, few, long prompt", workload.QWEN3_06B, 1, 4000),
    Case("Qwen3-0.6B, many", workload.QWEN3_06B, 128, 100, Sampling(128)),
    Case("Qwen3-0.6B, long", workload.QWEN3_06B, 4, 128, Sampling(4096)),
    Case("Qwen3-0.6B, long-tailed", workload.QWEN3_06B, 32, 128, Sampling(2048, stop_tokens=STOPS)),
    Case("Llama-3.2-1B", workload.LLAMA_1B, 32, 500),
    Case("Qwen3-4B", workload.QWEN3_4B, 32, 128),
    Case("MLA + 64 experts, 8 layers", workload.MLA_MOE, 32, 1000),
    Case("DSA, 8 layers", workload.DSA, 32, 4000),
    Case("Qwen3.5-0.8B", workload.QWEN3_5_08B, 32, 128),
    Case("Qwen3.5-0.8B, long prompt", workload.QWEN3_5_08B, 32, 4000),
]


def row(case: Case, bandwidth: float) -> str:
    model, sequences = workload.random_model(case.config), case.prompts * workload.SAMPLES
    max_length = case.prompt_tokens + case.sampling.max_new_tokens
    engine = Engine(model, max_length=max_length, max_sequences=sequences)
    prompts = torch.randint(model.vocab_size, (case.prompts, case.prompt_tokens)).tolist()

    def warm(sampling: Sampling) -> tuple[float, list[int]]:
        for _ in range(2):
            start = time.perf_counter()
            completions = engine.generate(prompts, workload.SAMPLES, sampling, seed=0)
        return time.perf_counter() - start, [len(x.tokens) for x in completions]

    first, _ = warm(replace(case.sampling, max_new_tokens=1))
    seconds, responses = warm(case.sampling)
    floor = rollout_bytes(model, case.prompt_tokens, responses) / bandwidth
    cells = [case.name, sequences, workload.lengths(case.prompt_tokens, responses)]
    cells += [*(f"{x:.2f} s" for x in (seconds, first, floor)), f"{seconds / floor:.1f}"]
    return f"| {' | '.join(map(str, cells))} |"


def main(*names: str) -> None:
    mcore_trainer.initialize("cuda")
    bandwidth = copy_bandwidth()
    card = f"{torch.cuda.get_device_name()}, {bandwidth / 1e12:.2f} TB/s"
    print(f"{card}; {mcore_compat.installed()}\n")
    print("| Shape | Sequences | Tokens | Rollout | To the first token | Floor | Ratio |")
    print("|---|---|---|---|---|---|---|")
    for case in workload.chosen(CASES, names):
        print(row(case, bandwidth), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
