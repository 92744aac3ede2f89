"""Saves two steps with verl's checkpoint manager and `async_save`. Each step's weights equal it."""

import sys
from types import SimpleNamespace

import torch

import mcore_trainer

mcore_trainer.initialize()

from megatron.core.models.gpt import GPTModel  # noqa: E402
from transformers import LlamaConfig  # noqa: E402
from verl.trainer.config import CheckpointConfig  # noqa: E402
from verl.utils.checkpoint.megatron_checkpoint_manager import MegatronCheckpointManager  # noqa: E402

import mcore_compat  # noqa: E402
from support.layouts import ON_GPU  # noqa: E402


def build():
    fields = {
        "num_layers": 1,
        "hidden_size": 16,
        "num_attention_heads": 2,
        "use_cpu_initialization": not ON_GPU,
    }
    config = mcore_compat.transformer_config(dtype=torch.float32, use_te=False, **fields)
    model = GPTModel(config, mcore_compat.block_spec(config), 32, 8)
    contents = {"save_contents": ["model"], "load_contents": ["model"]}
    return model, MegatronCheckpointManager(
        config=SimpleNamespace(model=SimpleNamespace(path="")),
        checkpoint_config=CheckpointConfig(async_save=True, **contents),
        transformer_config=config,
        role="actor",
        hf_config=LlamaConfig(),
        arch="LlamaForCausalLM",
        model=[model],
        param_dtype=torch.float32,
        share_embeddings_and_output_weights=False,
        use_distributed_optimizer=False,
        use_dist_checkpointing=True,
        **dict.fromkeys(
            [
                "model_config",
                "processing_class",
                "optimizer",
                "optimizer_scheduler",
            ]
        ),
    )


def load_step(run, step):
    model, manager = build()
    manager.load_checkpoint(f"{run}/global_step_{step}/actor")
    (value,) = torch.cat([x.flatten() for x in model.parameters()]).unique().tolist()
    return value


if __name__ == "__main__":
    model, manager = build()
    for step in (1, 2):
        for weight in model.parameters():
            weight.data.fill_(step)
        manager.save_checkpoint(f"{sys.argv[1]}/global_step_{step}/actor", global_step=step)
