"""Saving and resuming runs, and the faults that end one. Only the slow tests start Ray."""

import json
import random
import resource
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
from torch.testing import assert_close

from mcore_patches.audit import releases
from mcore_trainer.cli import main
from mcore_trainer.errors import InputError, JobError
from mcore_trainer.run_folder import RunFolder
from support import layout_case
from support.jobs import (
    ROOT,
    local_job,
    ranks_command,
    read_metrics,
    state_of,
    train,
    train_command,
    user_environment,
    with_demo_tokenizer,
)
from support.runs import ACTOR, EXACT, SETTINGS, assert_same_end, cut, results, steps_in

OFFLOADS = "param", "grad", "optimizer"


@pytest.mark.parametrize("step", [1, 3, 4], ids=["in warm-up", "epoch's end", "mid-epoch"])
def test_a_resumed_run_ends_as_the_unbroken_one(step, unbroken, cut_at, run_in):
    folder = run_in(cut_at(step))
    assert_same_end(folder, unbroken)
    assert not [*folder.glob(".unfinished-*"), *folder.glob("earlier_*")]


@pytest.mark.mcore
@pytest.mark.parametrize("kind", ["bfloat16", "lora"])
def test_master_weights_and_adapters_resume(kind, run_in, demo, checkpoint, tmp_path):
    model = with_demo_tokenizer(checkpoint("qwen3_moe"), demo, tmp_path / "model")
    settings = [f"actor_rollout_ref.model.path={model}", f"{ACTOR}.megatron.dtype=bfloat16"]
    settings += [f"actor_rollout_ref.model.lora_rank={2 * (kind == 'lora')}"]
    settings += [f"{x}.megatron.{y}_offload=true" for x in (ACTOR, "critic") for y in OFFLOADS]
    whole = run_in(tmp_path / "whole", *settings)
    assert_same_end(run_in(cut(whole, tmp_path / "cut", 3), *settings), whole)


def test_offloaded_tensors_leave_the_device_and_change_nothing(demo):
    def step(offload):
        keys = [f"{x}.megatron.{y}_offload" for x in (ACTOR, "critic") for y in OFFLOADS]
        job, worker, ppo = local_job([*demo, *SETTINGS, *(f"{x}={offload}" for x in keys)])
        metrics = [ppo.step(number, job.prompts[:8]) for number in (2, 3)][-1]
        _, ref, critic = worker.learners.values()
        slots = worker.learners["actor"].optimizer.slots().values()
        held = [*ref.model.parameters(), *critic.model.parameters()]
        held += [*critic.optimizer.gradient_buffers, *(x.tensors["exp_avg"] for x in slots)]
        assert {x.untyped_storage().nbytes() == 0 for x in held} == {offload}
        return {name: x for name, x in metrics.items() if not name.startswith("timing_s")}

    assert step(True) == pytest.approx(step(False), rel=1e-3, abs=1e-6)


def test_an_earlier_checkpoint_can_be_chosen_and_later_ones_are_kept(unbroken, run_in, tmp_path):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    chosen = "trainer.resume_mode=resume_path", f"trainer.resume_from_path={folder}/global_step_3"
    assert_same_end(run_in(folder, *chosen), unbroken)
    assert steps_in(folder / "earlier_1") == [4, 5]
    assert results(folder / "earlier_1") == results(unbroken)
    elsewhere = run_in(tmp_path / "elsewhere", *chosen)
    assert results(elsewhere) == results(unbroken)[3:]


def test_starting_afresh_overwrites_nothing(unbroken, run_in, tmp_path):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    run_in(folder, "trainer.resume_mode=disable", "trainer.total_training_steps=1")
    assert steps_in(folder) == [1]
    assert_same_end(folder / "earlier_1", unbroken)


def test_changed_settings_and_data_are_reported(cut_at, run_in, caplog):
    run_in(cut_at(4), f"{ACTOR}.optim.lr=0.5", "data.train_max_samples=25")
    assert f"{ACTOR}.optim.lr: 0.001 -> 0.5" in caplog.text
    assert "the prompts' checksum" in caplog.text


def test_the_data_goes_on_where_it_was_with_another_batch_size(cut_at, run_in):
    folder = run_in(cut_at(2), "data.train_batch_size=4")
    assert [row["training/epoch"] for row in read_metrics(folder)[1:]] == [0, 0, 0, 0, 1]


def test_a_step_that_was_saved_but_not_logged_gets_its_row(cut_at, run_in, unbroken):
    rows = (metrics := (folder := cut_at(4)) / "metrics.jsonl").read_text().splitlines(True)
    metrics.write_text("".join(rows[:4]) + rows[4][:20])
    assert_same_end(run_in(folder), unbroken)


def test_a_checkpoint_may_be_a_link(cut_at, run_in, unbroken, tmp_path):
    newest = (folder := cut_at(3)) / "global_step_3"
    newest.symlink_to(newest.rename(tmp_path / "larger_disk"))
    assert_same_end(run_in(folder), unbroken)
    assert steps_in(folder) == [1, 2, 3, 4, 5]


def test_a_damaged_optimizer_offers_a_weights_only_resume(cut_at, run_in, unbroken):
    folder = cut_at(4)
    (folder / "global_step_4/critic/optimizer/exp_avg_sq/model.safetensors").write_bytes(b"torn")
    with pytest.raises(InputError, match=r"exp_avg_sq.*trainer\.resume_weights_only=true"):
        run_in(folder)
    assert results(folder) == results(unbroken)
    run_in(folder, "trainer.resume_weights_only=true")
    ours, theirs = (results(x)[-1] for x in (folder, unbroken))
    assert [ours[x] for x in ("actor/entropy", "actor/lr")] == [
        theirs[x] for x in ("actor/entropy", "actor/lr")
    ]
    assert json.loads((folder / "global_step_5/actor/counts.json").read_text())["updates"] == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("actor_rollout_ref.model.lora_rank=2", "but absent in this job. To start a new run"),
        ("trainer.resume_from_path=/", "holds no checkpoint of this trainer"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(change, message, cut_at, run_in):
    folder = cut_at(2)
    with pytest.raises(InputError, match=message):
        run_in(
            folder, "trainer.resume_mode=resume_path", f"trainer.resume_from_path={folder}", change
        )


@pytest.mark.parametrize(("number", "message"), [(1, "has format 1"), (4, "has format 4; upgrade")])
def test_other_formats_are_refused(number, message, cut_at, run_in, tmp_path, capsys):
    manifest = (folder := cut_at(1)) / "global_step_1/checkpoint.json"
    manifest.write_text(json.dumps({"format": number, "step": 1}))
    assert main(["export", str(folder), str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err
    with pytest.raises(InputError, match=message):
        run_in(folder)


def test_old_checkpoints_go_only_when_the_new_one_is_whole(cut_at, run_in, unbroken):
    folder, keep = cut_at(3), "trainer.max_actor_ckpt_to_keep=1"
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))  # As good as a full disk.
    try:
        with pytest.raises(JobError, match=r"(?s)save step 4.*too large.*checkpoints are intact"):
            run_in(folder, keep)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert steps_in(folder) == [1, 2, 3]
    assert not any(folder.glob(".unfinished-*"))
    assert_same_end(run_in(folder, keep), unbroken)
    assert steps_in(folder) == [5]


@pytest.mark.parametrize(("calls", "saved"), [(64, 2), (80, 2), (110, 3)], ids=["val", "3", "4"])
def test_a_failing_reward_costs_no_finished_step(calls, saved, run_in, tmp_path):
    (reward := tmp_path / "reward.py").write_text(
        f"calls = iter(range({calls}))\ndef compute_score(**_): return next(calls) % 2"
    )
    settings = f"reward.custom_reward_function.path={reward}", "trainer.val_before_train=false"
    with pytest.raises(InputError, match="StopIteration"):
        run_in(tmp_path, *settings, "trainer.save_freq=-1")
    assert steps_in(tmp_path) == [saved] == [RunFolder(tmp_path).newest().progress.step]


def test_gradients_that_are_not_finite_never_reach_the_weights(demo):
    job, worker, ppo = local_job([*demo, *SETTINGS])
    actor = worker.learners["actor"].model
    before = {name: x.clone() for name, x in actor.weights().items()}
    actor.decoder.final_layernorm.weight.register_hook(lambda grad: grad * torch.inf)
    assert [ppo.step(x, job.prompts[:8])["actor/skipped_updates"] for x in (2, 3)] == [1, 1]
    with pytest.raises(JobError, match=r"not finite; no update was made\. That is 5 updates"):
        ppo.step(4, job.prompts[:8])
    assert_close(actor.weights(), before, **EXACT)


@pytest.mark.parametrize(
    ("role", "setting"),
    [
        ("rollout", "rollout.gpu_memory_utilization"),
        ("actor", f"{ACTOR}.ppo_max_token_len_per_gpu"),
        ("critic", "critic.ppo_max_token_len_per_gpu"),
    ],
)
def test_out_of_memory_names_the_setting(role, setting, demo, device):
    def exhaust(*_):
        if device.type == "cuda":
            torch.empty(2**40, device=device)
        raise torch.OutOfMemoryError

    job, worker, ppo = local_job([*demo, *SETTINGS])
    if role == "rollout":
        worker._rollout.runner.prefill = exhaust
    else:
        worker.learners[role].model.register_forward_pre_hook(exhaust)
    with pytest.raises(JobError, match=f"Out of GPU memory in .*Lower [a-z_.]*{setting}"):
        ppo.step(2, job.prompts[:8])


@pytest.mark.slow
@pytest.mark.timeout(3000)
def test_twenty_kills_change_nothing(demo, tmp_path):
    """Every second kill waits for a save to be under way."""
    settings = [*demo, *SETTINGS, "trainer.device=cpu", "trainer.n_gpus_per_node=2"]
    settings += ["trainer.total_training_steps=80", "trainer.total_epochs=99"]
    settings += ["trainer.max_actor_ckpt_to_keep=2"]
    train(settings, whole := tmp_path / "whole")
    folder, chance, in_saves = tmp_path / "killed", random.Random(0), 0
    for kill in range(20):
        started = time.time()
        job = psutil.Popen(train_command(settings, folder), env=user_environment())
        marker = folder / "workers.json"
        while not marker.exists() or marker.stat().st_mtime < started:
            assert job.poll() is None
            time.sleep(0.01)
        time.sleep(chance.uniform(0, 1.2))
        while kill % 2 and not any(folder.glob(".unfinished-*/actor")):
            time.sleep(0.002)
        processes = [job, *job.children(recursive=True)]
        job.send_signal(signal.SIGKILL)
        assert job.wait() == -signal.SIGKILL
        in_saves += any(folder.glob(".unfinished-*"))
        for process in psutil.wait_procs(processes, timeout=kill % 3)[1]:
            process.kill()
    assert in_saves >= 5
    train(settings, folder)
    assert_same_end(folder, whole, 80)


@pytest.mark.slow
def test_a_checkpoint_moves_to_another_release_and_layout(checkpoint, tmp_path):
    def step(release, layout, start, out):
        folder = releases.install("megatron-core", release, ROOT / ".cache")
        case = ["step", str(checkpoint("mla_moe")), [], start and str(start), str(out)]
        (cases := tmp_path / "cases.json").write_text(json.dumps([case]))
        launch = ranks_command(2) if layout else [sys.executable]
        command = [
            *launch,
            "-m",
            layout_case.__name__,
            json.dumps(layout | {"device": "cpu"}),
            cases,
        ]
        environment = user_environment(PYTHONPATH=str(folder), GLOO_SOCKET_IFNAME="lo")
        subprocess.run(command, check=True, cwd=ROOT / "tests", env=environment)
        return torch.load(out / "seen.pt")

    step("0.12.3", {"tp": 2}, None, tmp_path / "first")
    old = step("0.12.3", {"tp": 2}, tmp_path / "first/after", tmp_path / "old")
    new = step("0.21.0", {"pp": 2}, tmp_path / "first/after", tmp_path / "new")
    assert_close(new, old, atol=1e-4, rtol=1e-4)
    assert_close(state_of(tmp_path / "new/before"), state_of(tmp_path / "first/after"), **EXACT)
