"""`train --dry-run`, and its memory estimate against what real workers hold."""

import math

import pytest
import torch

import mcore_trainer
from mcore_trainer.cli import main
from mcore_trainer.config import read_config
from mcore_trainer.memory import Estimate, peak
from mcore_trainer.models.source import Source
from mcore_trainer.rollout.decoder import Decoder
from mcore_trainer.sizes import Size, layer_sizes
from support.jobs import DEMO, local_job, run_python
from support.models import TINY

CONFIG = str(DEMO / "config.yaml")
MEGATRON = "actor_rollout_ref.actor.megatron"


def estimate(folder, *settings):
    config, source = read_config(CONFIG, settings), Source.find(folder)
    return Estimate(config, {"actor": source, "critic": source}).items()


def by_name(items):
    return {item.name: item.bytes for item in items}


def test_it_needs_no_ray_gpu_or_weights_and_writes_nothing(demo, tmp_path):
    model = read_config(None, demo).actor_rollout_ref.model.path
    settings = [
        f"actor_rollout_ref.model.path={tmp_path}",
        f"trainer.default_local_dir={tmp_path}/a",
    ]
    printed = run_python(f"""import shutil, sys, torch
from mcore_trainer.cli import main
ignored = shutil.ignore_patterns("*.safetensors")
shutil.copytree("{model}", "{tmp_path}", ignore=ignored, dirs_exist_ok=True)
assert main(["train", "{CONFIG}", "--dry-run", *{demo + settings}]) == 0
assert "ray" not in sys.modules and not torch.cuda.is_initialized()""")
    assert "Training: 800 prompts of up to 4 tokens" in printed
    assert "reverse: 0 for an empty response, 1 for the bare ground truth" in printed
    assert "critic optimizer" in printed
    assert not (tmp_path / "a").exists()


def test_it_finds_a_broken_reward_and_a_layout_that_does_not_fit(demo, tmp_path, capsys):
    (tmp_path / "r.py").write_text("def compute_score(solution_str, **_): return int(solution_str)")
    command = ["train", "--dry-run", CONFIG, *demo]
    assert main([*command, f"custom_reward_function.path={tmp_path}/r.py"]) == 2
    assert "row 1 (response: ''), the reward function raised" in capsys.readouterr().err
    assert main([*command, f"{MEGATRON}.tensor_model_parallel_size=2"]) == 2
    assert "TP=2" in capsys.readouterr().err


@pytest.mark.parametrize("name", TINY)
def test_weights_and_cache_are_counted_as_the_model_has_them(name, checkpoint):
    model = mcore_trainer.load_model(checkpoint(name), dtype=torch.float32)
    items = by_name(estimate(checkpoint(name), f"{MEGATRON}.dtype=float32"))
    matrices = sum(x.nbytes for x in model.parameters() if x.dim() == 2)
    assert items["actor weights"] == pytest.approx(matrices, rel=0.002)
    total, decoder = sum(layer_sizes(model.source.text, 1), Size()), Decoder(model, 8)
    assert total.cache == sum(
        math.prod(x) for x, dtype in decoder.cache_rows if dtype.is_floating_point
    )
    assert total.state == sum(math.prod(x) for x, _ in decoder.state_rows)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_gradients_and_optimizer_are_counted_as_a_worker_has_them(dtype, demo):
    small = ["data.train_batch_size=4", "actor_rollout_ref.actor.ppo_mini_batch_size=4"]
    job, worker, ppo = local_job([*demo, *small, f"{MEGATRON}.dtype={dtype}"])
    ppo.step(1, job.prompts[:4])
    items = by_name(Estimate(job.config, job.sources).items())
    for role, learner in worker.learners.items():
        gradients = sum(x.main_grad.nbytes for x in learner.model.parameters())
        groups = learner.optimizer.megatron.param_groups
        stepped = sum(x.nbytes for group in groups for x in group["params"])
        held = stepped * (2 if dtype == "float32" else 3)  # Two moments, and any master copy.
        assert items[f"{role} gradients"] == pytest.approx(gradients, rel=0.02)
        assert items[f"{role} optimizer"] == pytest.approx(held, rel=0.02)


def test_each_way_to_save_memory_lowers_its_own_part(checkpoint):
    def items(*settings):
        gpus = "trainer.n_gpus_per_node=4"
        return estimate(checkpoint("mla_moe"), gpus, *(f"{MEGATRON}.{x}" for x in settings))

    def ratios(setting):
        changed = by_name(items(setting))
        return {name: changed[name] / x for name, x in by_name(items()).items()}

    assert ratios("use_distributed_optimizer=false")["actor optimizer"] == 4
    for axis in ("tensor_model", "pipeline_model", "expert_model"):
        assert 0.5 <= ratios(f"{axis}_parallel_size=2")["actor weights"] < 0.85
    assert ratios("context_parallel_size=2")["actor weights"] == 1
    assert ratios("override_transformer_config.recompute_granularity=full")["actor activations"] < 1
    offloaded = items("param_offload=true", "grad_offload=true", "optimizer_offload=true")
    assert by_name(offloaded) == by_name(items())
    assert peak(offloaded) <= peak(items()) < sum(by_name(offloaded).values())
    assert [x.only_in for x in offloaded[:3]] == [None, "actor", "actor"]  # Rollouts need weights.
