"""Whole PPO steps with a worker in this process."""

import math
import shutil

import pytest
import torch
from torch.testing import assert_close

from mcore_trainer.algorithms.losses import token_weights
from mcore_trainer.batch import Batch
from support.jobs import local_job
from support.models import available, random_sequences

pytestmark = pytest.mark.mcore
ACTOR = "actor_rollout_ref.actor"
SMALL = ["data.train_batch_size=8", f"{ACTOR}.ppo_mini_batch_size=4"]
FP32 = [f"{ACTOR}.megatron.dtype=float32"]


@pytest.fixture
def job_on(demo, checkpoint, tmp_path):
    """A job on a tiny model, with the demo's tokenizer and a reward that varies."""
    demo_model = next(x.split("=")[1] for x in demo if "model.path" in x)
    reward = tmp_path / "reward.py"
    reward.write_text("def compute_score(solution_str, **_): return len(solution_str)")

    def job_on(name, *overrides):
        folder = shutil.copytree(demo_model, tmp_path / name, dirs_exist_ok=True)
        shutil.copytree(checkpoint(name), folder, dirs_exist_ok=True)
        paths = [f"actor_rollout_ref.model.path={folder}", f"custom_reward_function.path={reward}"]
        return local_job([*demo, *SMALL, "data.max_response_length=12", *paths, *overrides])

    return job_on


def weights_of(worker, role):
    return {
        name: x.detach().clone()
        for name, x in worker.learners[role].model.state_dict().items()
        if isinstance(x, torch.Tensor) and x.is_floating_point()
    }


@pytest.mark.parametrize(
    "name",
    [
        "llama",
        "qwen2",
        "qwen3",
        "mla_direct_query",
        "mla_moe",
        *available("dsa_glm", "qwen3_next", "gdn2"),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_ppo_steps_move_actor_and_critic_but_not_the_reference(name, dtype, job_on):
    job, worker, ppo = job_on(
        name,
        *(f"{ACTOR}.{x}" for x in ("use_kl_loss=true", "ppo_epochs=2", "shuffle=true")),
        f"{ACTOR}.megatron.dtype={dtype}",
        "algorithm.use_kl_in_reward=true",
        "algorithm.kl_ctrl.type=adaptive",
        "actor_rollout_ref.rollout.temperature=0.6",
    )
    before = {role: weights_of(worker, role) for role in worker.learners}
    lengths = torch.tensor([9, 15])
    unrouted = Batch(torch.cat(random_sequences(*lengths)), lengths, lengths - 2)
    assert_close(*(worker.score(unrouted, x) for x in ("actor", "ref")), atol=1e-6, rtol=0)
    first, second = (ppo.step(number, job.prompts[:8]) for number in (1, 2))
    assert all(map(math.isfinite, second.values()))
    # In bf16, the sampler's experts, which the actor replays, are not always the reference's.
    if dtype == "float32" or not worker.learners["actor"].model.config.num_moe_experts:
        assert first["actor/reward_kl_penalty"] == pytest.approx(0, abs=1e-6)
    assert second["actor/kl_loss"] > 0
    assert second["actor/reward_kl_penalty_coeff"] < first["actor/reward_kl_penalty_coeff"]
    assert second["critic/rewards/mean"] != second["critic/score/mean"]
    if dtype == "float32":
        assert max(x["training/rollout_log_probs_diff_max"] for x in (first, second)) < 1e-4
    for role, weights in before.items():
        moved = {key for key, x in weights_of(worker, role).items() if not x.equal(weights[key])}
        assert bool(moved) == (role != "ref")
        assert not any("expert_bias" in key or "indexer" in key for key in moved)


@pytest.mark.parametrize("name", available("mla_moe", "qwen3_5"))
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_lora_trains_only_adapters_and_rollouts_follow(name, dtype, job_on):
    lora = [f"{x}.model.lora_rank=2" for x in ("actor_rollout_ref", "critic")]
    settings = [f"{ACTOR}.{x}" for x in ("use_kl_loss=true", f"megatron.dtype={dtype}")]
    job, worker, ppo = job_on(name, *lora, *settings, "critic.model.target_modules=[o_proj]")
    before = {role: weights_of(worker, role) for role in worker.learners}
    steps = [ppo.step(number, job.prompts[:8]) for number in (1, 2)]
    assert steps[1]["actor/kl_loss"] > 0
    if dtype == "float32":
        assert steps[1]["training/rollout_log_probs_diff_max"] < 1e-4
    for role in ("actor", "critic"):
        learner = worker.learners[role]
        groups = learner.optimizer.megatron.param_groups
        head = 64 * (role == "critic")
        size = sum(x.numel() for x in learner.model.adapter.parameters()) + head
        assert sum(x.numel() for group in groups for x in group["params"]) == size
        moved = {
            key for key, x in weights_of(worker, role).items() if not x.equal(before[role][key])
        }
        assert any("linear_proj" in key for key in moved)
        assert not any(word in key for key in moved for word in ("norm", "embedding", "router"))


@pytest.mark.parametrize("name", ["qwen3", "mla_moe"])
@pytest.mark.parametrize("role", ["actor", "critic"])
def test_gradients_do_not_depend_on_the_micro_batch_split(name, role, job_on, monkeypatch):
    lengths, responses = torch.tensor([9, 4, 15, 7, 11]), torch.tensor([5, 1, 11, 3, 2])
    fields = {x: torch.randn(22) for x in ("advantages", "old_log_probs", "values", "returns")}
    fields["old_log_probs"] -= 5
    fields["weights"] = token_weights(responses, "seq-mean-token-mean", 1)
    batch = Batch(torch.cat(random_sequences(*lengths)), lengths, responses, fields)
    section, head = ACTOR if role == "actor" else "critic", torch.randn(1, 64)

    def gradients(split):
        _, worker, _ = job_on(name, *FP32, f"{section}.{split}")
        learner, packs = worker.learners[role], []
        if role == "critic":
            learner.model.value_head.weight.data.copy_(head)
        learner.model.decoder.register_forward_hook(lambda *args: packs.append(None))
        monkeypatch.setattr(learner.optimizer, "step", lambda: 0.0)
        worker.update(batch, role)
        return len(packs), [x.main_grad for x in learner.model.parameters()]

    splits = ["ppo_max_token_len_per_gpu=99", "ppo_max_token_len_per_gpu=14"]
    counts, grads = zip(*map(gradients, [*splits, "ppo_micro_batch_size_per_gpu=2"]), strict=True)
    assert counts == (1, 4, 3)
    assert grads[0][0].abs().max() > 1e-3
    for other in grads[1:]:
        assert_close(other, grads[0], atol=1e-4, rtol=1e-4)


def test_skipping_the_scoring_pass_changes_nothing(job_on, monkeypatch):
    def step():
        grpo = ["algorithm.adv_estimator=grpo", f"{ACTOR}.ppo_mini_batch_size=8"]
        job, worker, ppo = job_on("qwen3", *FP32, *grpo)
        assert set(worker.learners) == {"actor"}
        return ppo, ppo.step(1, job.prompts[:8])

    ppo, skipped = step()
    monkeypatch.setattr(type(ppo), "_update_gives_old_log_probs", False)
    _, scored = step()
    assert scored.keys() - skipped.keys() == {"timing_s/old_log_prob"}
    results = {name: x for name, x in skipped.items() if not name.startswith("timing_s")}
    assert results == pytest.approx({name: scored[name] for name in results}, abs=1e-5, rel=1e-4)
    assert results["actor/grad_norm"] > 0


def test_the_critics_update_gives_the_values_that_scoring_would(job_on, monkeypatch):
    def second_step():
        settings = ["ppo_mini_batch_size=8", "ppo_max_token_len_per_gpu=90", "optim.lr=0.01"]
        settings = [*(f"critic.{x}" for x in settings), "algorithm.gamma=0.9", "algorithm.lam=0.8"]
        job, _, ppo = job_on("llama", *FP32, *settings, "algorithm.use_kl_in_reward=true")
        return ppo, [ppo.step(number, job.prompts[:8]) for number in (1, 2)][1]

    ppo, skipped = second_step()
    monkeypatch.setattr(type(ppo), "_is_scoring_pass", lambda *_: False)
    _, scored = second_step()
    assert scored.keys() - skipped.keys() == {"timing_s/values"}
    results = {name: x for name, x in skipped.items() if not name.startswith("timing_s")}
    assert results == pytest.approx({name: scored[name] for name in results}, abs=1e-5, rel=1e-4)
    assert results["critic/values/max"] - results["critic/values/min"] > 0.1


def test_the_actor_waits_for_the_critics_warm_up(job_on):
    job, _, ppo = job_on("llama", "trainer.critic_warmup=2", f"{ACTOR}.ppo_mini_batch_size=8")
    steps = [ppo.step(number, job.prompts[:8]) for number in (1, 2)]
    assert ["actor/pg_loss" in x for x in steps] == [False, True]
    assert all("critic/vf_loss" in x for x in steps)


def test_validation_samples_when_it_has_a_temperature(job_on):
    def spread(temperature):
        settings = [f"actor_rollout_ref.rollout.val_kwargs.{x}" for x in (temperature, "n=4")]
        job, _, ppo = job_on("llama", *settings)
        return ppo.validate(job.held_out)["val-aux/reverse/acc/std@4"]

    assert spread("temperature=0") == 0 < spread("temperature=1")
