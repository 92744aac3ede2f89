"""A bf16 worker's rollout, update, save and resume, with what it saw on the way.

As a script under torchrun, it takes a layout and then pairs of a model and an output folder.
"""

import json
import sys
from pathlib import Path

import torch
from triton.runtime import Autotuner

import mcore_trainer

if __name__ == "__main__":
    mcore_trainer.initialize(**json.loads(sys.argv[1]))

from mcore_trainer.batch import Batch
from mcore_trainer.rollout.interface import Sampling

from . import layout_case
from .layout_case import ACTOR, PROMPT_LENGTHS, dealt, score, update

SAMPLES = 4
TEMPERATURE = 0.8  # As in `layout_case.SETTINGS`.
SETTINGS = [
    *("algorithm.adv_estimator=grpo", "data.max_response_length=16", f"{ACTOR}.entropy_coeff=0"),
    *(f"{ACTOR}.megatron.dtype=bfloat16", f"{ACTOR}.optim.lr=0.01"),
    # The stages then cut other micro-batches if they disagree on what a shared prompt saves.
    f"{ACTOR}.ppo_max_token_len_per_gpu=128",
    *(f"actor_rollout_ref.rollout.{x}" for x in ("n=4", "max_num_seqs=16")),
    "actor_rollout_ref.rollout.gpu_memory_utilization=0.02",
]


def skip_autotuning(set_attribute):
    """fla's kernels take their first config. On a shared card, tuning them takes many minutes."""
    stock = Autotuner.prune_configs
    set_attribute(Autotuner, "prune_configs", lambda *arguments: stock(*arguments)[:1])


def worker_of(model):
    return layout_case.worker_of(model, *SETTINGS)


def rollout(worker, step):
    generator = torch.Generator().manual_seed(step)
    prompts = [torch.randint(97, [n], generator=generator).tolist() for n in PROMPT_LENGTHS]
    sampling = Sampling(16, TEMPERATURE, stop_tokens=frozenset({1, 2, 3}))

    def generate(rows):
        return worker.generate([prompts[x] for x in rows], SAMPLES, sampling, step)

    _, made = dealt(worker, "generate", generate, len(prompts))
    worker.release_cache()
    repeated = [prompt for prompt in prompts for _ in range(SAMPLES)]
    batch = Batch.of(repeated, [x for share in made for x in share])
    count = int(batch.response_lengths.sum())
    batch.fields["advantages"] = torch.randn(count, generator=generator)
    batch.fields["weights"] = torch.full([count], 1 / count)
    return batch


def learn(worker, batch, out):
    """Scores a batch, updates on it and saves. Adam's first moment is then the gradient."""
    log_probs = score(worker, batch, "actor")["log_probs"]
    update(worker, batch, "actor")
    worker.save(out / "after")
    return log_probs


def _main():
    skip_autotuning(setattr)
    for model, out in zip(sys.argv[2::2], map(Path, sys.argv[3::2]), strict=True):
        worker = worker_of(model)
        seen = {"stack": worker.describe(), "first": rollout(worker, 1)}
        seen["log_probs"] = learn(worker, seen["first"], out)
        seen["second"] = rollout(worker, 2)
        seen["graph_replays"] = worker._rollout.runner.graph_replays
        (resumed := worker_of(model)).load(out / "after")
        seen["scores"] = [score(x, seen["second"], "actor") for x in (worker, resumed)]
        resumed.save(out / "resumed")
        if torch.distributed.get_rank() == 0:
            torch.save(seen, out / "seen.pt")


if __name__ == "__main__":
    _main()
