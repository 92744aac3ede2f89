"""PPO steps of verl's own Megatron engine, with mbridge and Transformer Engine, and without Ray.

The arguments are a checkpoint, an attention back end, and the JSON file to write.
"""

import json
import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import verl  # noqa: F401

assert "mcore_patches.verl_plugin" in sys.modules, "verl has not loaded the plug-in."

from megatron.core.package_info import __version__  # noqa: E402
from tensordict import TensorDict  # noqa: E402
from verl.trainer.config import CheckpointConfig  # noqa: E402
from verl.utils import tensordict_utils  # noqa: E402
from verl.workers import config  # noqa: E402
from verl.workers.engine.megatron import MegatronEngineWithLMHead  # noqa: E402
from verl.workers.utils.losses import ppo_loss  # noqa: E402
from verl.workers.utils.padding import left_right_2_no_padding, no_padding_2_padding  # noqa: E402

import mcore_patches  # noqa: E402
from support.models import VOCABULARY, oracle, oracle_log_probs  # noqa: E402

PROMPTS, RESPONSES = torch.tensor([5, 17, 30, 9]), torch.tensor([41, 8, 70, 23])
ADVANTAGES = torch.tensor([1.0, -0.5, 0.7, 1.3])
STEPS = 3


def build(folder, backend):
    engine = MegatronEngineWithLMHead(
        config.HFModelConfig(path=str(folder)),
        config.McoreEngineConfig(
            vanilla_mbridge=True, override_transformer_config={"attention_backend": backend}
        ),
        config.McoreOptimizerConfig(lr=2e-4, total_training_steps=STEPS, lr_decay_style="constant"),
        CheckpointConfig(),
    )
    engine.initialize()
    return engine


def rollouts():
    """A batch as verl's trainer sends it, which makes two packs, and its sequences."""
    start = int(PROMPTS.max())
    places = torch.arange(start + RESPONSES.max())
    mask = (places >= start - PROMPTS[:, None]) & (places < start + RESPONSES[:, None])
    tokens = torch.randint(VOCABULARY, mask.shape, generator=torch.Generator().manual_seed(0))
    fields = {
        "input_ids": tokens,
        "prompts": tokens[:, :start],
        "responses": tokens[:, start:],
        "attention_mask": mask.long(),
        "response_mask": mask[:, start:].long(),
        "position_ids": (mask.cumsum(1) - 1).clamp(min=0),
        "advantages": mask[:, start:] * ADVANTAGES[:, None],
    }
    batch = left_right_2_no_padding(TensorDict(fields, batch_size=len(tokens)))
    tensordict_utils.assign_non_tensor(
        batch,
        temperature=1.0,
        global_batch_size=len(tokens),
        use_dynamic_bsz=False,
        micro_batch_size_per_gpu=2,
    )
    return batch, [row[real] for row, real in zip(tokens, mask, strict=True)]


def reference(folder, sequences):
    """transformers' log-probs of the responses, and its gradient norm at the first step."""
    model = oracle(folder)
    scores = [oracle_log_probs(model, x)[-n:] for x, n in zip(sequences, RESPONSES, strict=True)]
    (torch.stack([x.sum() for x in scores]) @ ADVANTAGES / RESPONSES.sum()).backward()
    norm = torch.cat([x.grad.flatten() for x in model.parameters()]).norm()
    return {"log_probs": torch.cat(scores).tolist(), "grad_norm": norm.item()}


def train(folder, backend):
    engine, (batch, sequences) = build(folder, backend), rollouts()
    with engine.eval_mode():
        scores = engine.infer_batch(batch)["model_output"]["log_probs"]
    batch["old_log_probs"] = old = no_padding_2_padding(scores.cpu(), batch).float()
    # A token that rounding moved across the clip would change the gradient by a leap.
    unclipped = {"clip_ratio_low": 1.0, "clip_ratio_high": 9.0}
    actor = config.ActorConfig(
        strategy="megatron", rollout_n=1, ppo_micro_batch_size_per_gpu=2, **unclipped
    )
    with engine.train_mode():
        steps = [engine.train_batch(batch, partial(ppo_loss, actor)) for _ in range(STEPS)]
    states = {x.name: x.state for x in mcore_patches.status()}
    assert "failed" not in states.values(), states
    assert states["verl_recompute"] == states["verl_mbridge_mla"] == "applied", states
    return {
        "mcore": __version__,
        "losses": [sum(x["loss"]) for x in steps],
        "grad_norms": [float(x["metrics"]["grad_norm"]) for x in steps],
        "applied": [name for name, state in states.items() if state == "applied"],
        "log_probs": old[batch["response_mask"].bool()].tolist(),
        "transformers": reference(folder, sequences),
    }


if __name__ == "__main__":
    torch.cuda.set_device(0)
    dist.init_process_group("cpu:gloo,cuda:nccl", store=dist.HashStore(), rank=0, world_size=1)
    result = train(Path(sys.argv[1]), sys.argv[2])
    Path(sys.argv[3]).write_text(json.dumps(result))
    print(json.dumps({name: result[name] for name in ("mcore", "losses", "grad_norms")}))
    dist.destroy_process_group()
