"""Every layout over NCCL, in bf16, is as near to transformers in fp32 as one rank is.

All ranks share the first card. The layouts and a job through Ray run side by side.
"""

import json
import subprocess
from contextlib import ExitStack
from functools import cache
from statistics import median

import psutil
import pytest
import torch
from torch.testing import assert_close

from support import nccl_case
from support.fp8 import tensors_of
from support.jobs import DEMO, ROOT, ranks_command, read_metrics, state_of, train_command
from support.models import oracle, oracle_log_probs, save_tiny
from support.one_card import one_card_environment
from support.patches import release_in

pytestmark = [
    pytest.mark.mcore,
    pytest.mark.te,
    pytest.mark.skipif(
        not (release_in("==0.19.*") or release_in(">=0.21")), reason="runs on 0.19 and from 0.21"
    ),
]
LAYOUTS = {
    "dp": (2, {}),
    "tp": (2, {"tp": 2}),
    "pp": (2, {"pp": 2}),
    "cp": (2, {"cp": 2}),
    "ep": (2, {"ep": 2}),
    "tp_pp": (4, {"tp": 2, "pp": 2}),
}
# With this order of layers, the second stage's first parameter is in fp32.
GDN = {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2}
GDN |= {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
MODELS = {
    "gqa": ("qwen3", {}),
    "moe": ("qwen3_moe", {}),
    "mla": ("mla_moe", {}),
    "dsa": ("dsa_glm", {"index_topk": 16}),
    "gdn": ("qwen3_5", GDN),
    "gdn_moe": ("qwen3_next", GDN),
    "gdn_stage": ("qwen3_5", GDN | {"layer_types": ["linear_attention"] * 3 + ["full_attention"]}),
}
# Expert parallelism needs experts.
CASES = {x: ["gqa", "moe", "mla", "dsa", "gdn"] for x in LAYOUTS} | {
    "ep": ["moe", "mla", "dsa", "gdn_moe"]
}
CASES["pp"].append("gdn_stage")  # Its first stage has no attention, and so no KV cache.
KILLING_REWARD = f"""
import psutil, runpy
score, calls = runpy.run_path("{DEMO}/reward.py")["compute_score"], 0
def compute_score(**arguments):
    global calls
    calls += 1
    if calls == 2 * 64 + 1:
        hosts = [x for x in psutil.Process().parent().children(True) if "::Host" in x.name()]
        hosts[-1].kill()
    return score(**arguments)
"""


def _end(process):
    if process.poll() is None:
        for child in [*process.children(recursive=True), process]:
            child.kill()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("nccl")
    for name, (tiny, changes) in MODELS.items():  # Rounded weights are the same in the oracle.
        folder = save_tiny(tiny, root / name, **changes)
        oracle(folder).bfloat16().float().save_pretrained(folder)
    return root


@pytest.fixture(scope="module")
def finish(root, demo, request):
    """Starts the selected cases. Gives a function that waits for a launch, and returns its log."""
    tests = [x for x in request.session.items if x.module is request.module]
    cases = [x.callspec.params for x in tests if hasattr(x, "callspec")]
    commands = {
        layout: [
            *ranks_command(ranks),
            *("-m", nccl_case.__name__, json.dumps(sizes | {"device": "cuda:0"})),
            *(path for x in names for path in (root / x, root / layout / x)),
        ]
        for layout, (ranks, sizes) in LAYOUTS.items()
        if (names := [x["name"] for x in cases if x["layout"] == layout])
    }
    (reward := root / "reward.py").write_text(KILLING_REWARD)
    settings = [*demo, f"reward.custom_reward_function.path={reward}", "reward.num_workers=1"]
    settings += ["data.val_files=null", "data.train_batch_size=16", "trainer.save_freq=1"]
    settings += ["actor_rollout_ref.actor.ppo_mini_batch_size=8", "trainer.n_gpus_per_node=2"]
    settings += ["actor_rollout_ref.actor.megatron.tensor_model_parallel_size=2"]
    settings += ["actor_rollout_ref.rollout.gpu_memory_utilization=0.02"]
    if len(cases) < len(tests):
        commands["ray"] = train_command([*settings, "trainer.total_training_steps=4"], root / "ray")
    two_gpus = {"CUDA_VISIBLE_DEVICES": "0,0", "RAY_OVERRIDE_RESOURCES": '{"GPU": 2}'}
    with ExitStack() as stack:
        running = {}
        for name, command in commands.items():
            environment = one_card_environment(root / name, **two_gpus if name == "ray" else {})
            log = stack.enter_context((root / f"{name}.log").open("w"))
            running[name] = psutil.Popen(
                command, cwd=ROOT / "tests", env=environment, stdout=log, stderr=subprocess.STDOUT
            )
            stack.callback(_end, running[name])

        def finish(name):
            return running[name].wait(), (root / f"{name}.log").read_text()

        yield finish


@pytest.fixture(scope="module")
def sampler_alone(root):
    """The sampler's error on one rank."""

    @cache
    def sampler_alone(name):
        batch = nccl_case.rollout(nccl_case.worker_of(root / name), 1)
        return mean_error(batch.fields["rollout_log_probs"], expected(oracle(root / name), batch))

    return sampler_alone


def expected(model, batch):
    sequences = batch.tokens.split(batch.lengths.tolist())
    pairs = zip(sequences, batch.response_lengths.tolist(), strict=True)
    return torch.cat([oracle_log_probs(model, x, nccl_case.TEMPERATURE)[-n:] for x, n in pairs])


def expected_gradients(model, log_probs, batch, folder):
    """The gradients by the names in a checkpoint, which transformers gives when it saves."""
    (-log_probs * batch.fields["advantages"]).mean().backward()
    for weight in model.parameters():
        weight.data = torch.zeros_like(weight) if weight.grad is None else weight.grad
    model.save_pretrained(folder)
    return tensors_of(folder)


def mean_error(ours, theirs):
    return float((ours - theirs).detach().abs().mean())


def gradient_errors(checkpoint, theirs):
    ours = tensors_of(checkpoint / "actor/optimizer/exp_avg")
    return {
        name: float((x - theirs[name]).norm() / theirs[name].norm()) for name, x in ours.items()
    }


@pytest.mark.parametrize(("layout", "name"), [(x, y) for x in LAYOUTS for y in CASES[x]])
def test_a_layout_is_as_near_to_transformers_as_one_rank(
    layout, name, root, finish, sampler_alone, tmp_path, record_property, monkeypatch
):
    nccl_case.skip_autotuning(monkeypatch.setattr)
    sampled_alone = sampler_alone(name)
    _, log = finish(layout)
    folder = root / layout / name
    assert (folder / "seen.pt").exists(), log[-6000:]
    seen = torch.load(folder / "seen.pt", weights_only=False)
    first, second = seen["first"], seen["second"]
    log_probs = expected(model := oracle(root / name), first)
    gradients = expected_gradients(model, log_probs, first, tmp_path / "oracle")
    learner_alone = nccl_case.learn(nccl_case.worker_of(root / name), first, tmp_path)
    ours, alone = (gradient_errors(x / "after", gradients) for x in (folder, tmp_path))
    updated = expected(oracle(folder / "after/actor/model/huggingface"), second)
    # The learner takes the sampler's experts, so its error holds their chance effect too.
    scored_alone = mean_error(learner_alone, log_probs)
    errors = {
        "sampler": (
            mean_error(first.fields["rollout_log_probs"], log_probs),
            max(sampled_alone, scored_alone),
        ),
        "learner": (mean_error(seen["log_probs"], log_probs), scored_alone),
        "median gradient": (median(ours.values()), median(alone.values())),
        "updated sampler": (
            mean_error(second.fields["rollout_log_probs"], updated),
            mean_error(seen["scores"][0]["log_probs"], updated),
        ),
    }
    record_property("errors", json.dumps(errors))

    assert seen["stack"].endswith("transformer_engine layers, CUDA graphs decoding")
    assert seen["graph_replays"] > 0
    assert all(error < 2 * of_one for error, of_one in errors.values()), errors
    assert max(sampled_alone, scored_alone) < 0.1
    assert errors["updated sampler"][0] < 0.2 * mean_error(
        expected(oracle(root / name), second), updated
    )
    assert ours.keys() == alone.keys()
    typical = errors["median gradient"][1]
    assert {k: (x, alone[k]) for k, x in ours.items() if not x < 3 * max(alone[k], typical)} == {}
    assert_close(state_of(folder / "resumed"), state_of(folder / "after"), atol=0, rtol=0)
    assert_close(*seen["scores"], atol=0, rtol=0)


def test_a_job_through_ray_restarts_after_a_rank_is_killed(root, finish):
    code, log = finish("ray")
    assert code == 0, log[-6000:]
    assert log.count("torch.bfloat16, transformer_engine layers, CUDA graphs decoding") == 2
    assert log.count("A worker died; restart 1 of 3") == 1
    assert f"Resumed the run from {root}/ray/global_step_2" in log
    rows = read_metrics(root / "ray")
    assert [row["training/global_step"] for row in rows] == [1, 2, 3, 4]
    assert min(row["actor/grad_norm"] for row in rows) > 0
    assert max(row["training/rollout_log_probs_diff_mean"] for row in rows) < 0.02
