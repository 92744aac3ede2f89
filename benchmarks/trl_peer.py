"""The standard step in TRL's GRPOTrainer. `standard_step.py` runs it in a process of its own."""

import json
import sys
import time
from pathlib import Path

import torch
import workload
from datasets import Dataset
from reward import compute_score
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *args: object, **kwargs: object) -> None:
        torch.cuda.synchronize()
        self.start = time.perf_counter()

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self.start)


def reward(completions: list[str], completion_ids: list[list[int]], **_: object) -> list[float]:
    lengths = [len(ids) for ids in completion_ids]
    if lengths != [workload.NEW_TOKENS] * (workload.PROMPTS * workload.SAMPLES):
        raise RuntimeError(f"This is not the standard step: response lengths {lengths}")
    return [compute_score(text) for text in completions]


def main(result: Path, folder: Path, steps: int, micro_batch: int) -> None:
    lines = (folder / "prompts.jsonl").read_text().splitlines()
    config = GRPOConfig(
        output_dir=str(folder / "trl"),
        max_steps=1 + steps,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=workload.PROMPTS * workload.SAMPLES // micro_batch,
        num_generations=workload.SAMPLES,
        max_completion_length=workload.NEW_TOKENS,
        generation_kwargs={"min_new_tokens": workload.NEW_TOKENS},
        beta=0.0,
        bf16=True,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
    )
    clock = Clock()
    GRPOTrainer(
        model=AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.bfloat16),
        processing_class=AutoTokenizer.from_pretrained(folder / "model", padding_side="left"),
        reward_funcs=reward,
        args=config,
        train_dataset=Dataset.from_list([{"prompt": json.loads(x)["prompt"]} for x in lines]),
        callbacks=[clock],
    ).train()
    print(f"\nTRL, micro-batches of {micro_batch}: {clock.seconds[1:]}", flush=True)
    result.write_text(json.dumps(clock.seconds[1:]))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
