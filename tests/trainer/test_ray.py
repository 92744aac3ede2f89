"""`mcore-trainer train` through a real, private Ray."""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from peft import PeftModel
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from mcore_trainer.cli import main
from mcore_trainer.config import read_config
from mcore_trainer.run_folder import RunFolder
from support.fp8 import quantize, tensors_of
from support.jobs import (
    DEMO,
    TWO_RANKS,
    read_metrics,
    state_of,
    train,
    train_command,
    user_environment,
    with_demo_tokenizer,
)
from support.models import oracle, oracle_log_probs, random_sequences
from support.patches import on_three_releases
from support.processes import alive, assert_loopback, steps_logged, watch

TWO_ON_CPU = ["trainer.device=cpu", "trainer.n_gpus_per_node=2"]


@pytest.fixture(scope="module")
def finished(demo, tmp_path_factory):
    """The run's folder, what was watched, and what was seen in the temporary folder."""
    folder, working = (tmp_path_factory.mktemp(x) for x in ("run", "working"))
    steps = ["trainer.total_training_steps=3", "trainer.save_freq=2"]
    # A reward file that imports anything from verl imports Ray, before the job starts it.
    (folder / "reward.py").write_text((DEMO / "reward.py").read_text() + "import ray")
    reward = f"reward.custom_reward_function.path={folder}/reward.py"
    # The installed command does not import from its working folder, and neither may a worker.
    (working / "safetensors.py").write_text("raise SystemExit('the wrong module')")
    command = train_command([*demo, *TWO_ON_CPU, *steps, reward], folder)
    seen = {}
    with tempfile.TemporaryDirectory(dir="/tmp") as temporary:  # Ray's sockets need a short path.

        def look(_):
            seen["modes"] = [x.stat().st_mode & 0o777 for x in Path(temporary).glob("ray-*")]

        command.insert(1, "-P")
        watched = watch(command, lambda: steps_logged(folder) > 1, look, working, TMPDIR=temporary)
        seen["left"] = [x.name for x in Path(temporary).iterdir()]
    assert watched.code == 0
    return folder, watched, seen


def test_it_stays_on_loopback_and_leaves_no_process(finished):
    watched = finished[1]
    assert len(watched.processes) > 4
    assert_loopback(watched.addresses)
    assert not alive(watched.processes)


def test_rays_folder_is_private(finished):
    assert finished[2]["modes"] == [0o700]


def test_nothing_is_left_in_the_temporary_folder(finished):
    assert finished[2]["left"] == []


def test_the_run_folder(finished):
    folder = finished[0]
    rows = read_metrics(folder)
    assert [row["training/global_step"] for row in rows] == [0, 1, 2, 3]
    assert "val-core/reverse/acc/mean@1" in rows[0].keys() & rows[3].keys()
    assert max(row["training/rollout_log_probs_diff_max"] for row in rows[1:]) < 1e-4
    logged = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("actor/pg_loss")
    assert [x.value for x in logged] == pytest.approx([x["actor/pg_loss"] for x in rows[1:]])
    assert read_config(folder / "resolved_config.yaml").trainer.total_training_steps == 3


def test_export_gives_the_newest_model_to_transformers(finished, tmp_path, capsys):
    folder = finished[0]
    assert main(["export", str(folder), str(tmp_path / "new")]) == 0
    assert main(["export", str(folder / "global_step_2"), str(tmp_path / "old")]) == 0
    new, old = (AutoModelForCausalLM.from_pretrained(tmp_path / x) for x in ("new", "old"))
    assert not new.lm_head.weight.equal(old.lm_head.weight)
    assert AutoTokenizer.from_pretrained(tmp_path / "new").encode("12=") == [1, 2, 10]
    assert main(["export", str(folder), str(tmp_path / "old")]) == 2
    assert "is in use" in capsys.readouterr().err


def test_a_finished_run_is_left_as_it_is(finished, demo, capsys):
    folder = finished[0]
    before = read_metrics(folder)
    again = ["trainer.resume_mode=auto", "trainer.total_training_steps=3"]
    assert main([*train_command(demo, folder)[3:], *again]) == 0
    assert "Nothing is left to train" in capsys.readouterr().err
    assert read_metrics(folder) == before


def test_a_folder_in_use_is_refused(demo, tmp_path, capsys):
    with RunFolder(tmp_path).claim():
        assert main(train_command(demo, tmp_path)[3:]) == 2
    assert "Another job is writing" in capsys.readouterr().err


def test_other_layouts_equal_one_worker(demo, tmp_path):
    # With top-k 1 the rollouts do not depend on each worker's random numbers.
    same = [*demo, "actor_rollout_ref.rollout.top_k=1", "trainer.total_training_steps=2"]
    same += ["trainer.device=cpu", "data.train_batch_size=32"]
    expected = train(same, tmp_path / "one")
    split = "actor_rollout_ref.actor.megatron.pipeline_model_parallel_size=2"
    rows = train([*same, "trainer.n_gpus_per_node=4", split], tmp_path / "four")
    for name in ("critic/score/mean", "actor/pg_loss", "actor/grad_norm", "critic/grad_norm"):
        assert [x[name] for x in rows[1:]] == pytest.approx(
            [x[name] for x in expected[1:]], abs=1e-4
        )
    saved = (tmp_path / x / "global_step_2/actor/model/huggingface" for x in ("one", "four"))
    assert_close(*map(tensors_of, saved), atol=1e-4, rtol=1e-4)


@on_three_releases()
def test_steps_run_on_the_default_device(demo, tmp_path):
    rows = train([*demo, "trainer.total_training_steps=2", "data.val_files=null"], tmp_path)
    assert min(row["actor/grad_norm"] for row in rows) > 0


def test_a_fault_in_a_worker_is_a_message(demo, tmp_path):
    shutil.copy(Path(read_config(None, demo).actor_rollout_ref.model.path, "config.json"), tmp_path)
    command = train_command([*demo, f"critic.model.path={tmp_path}", *TWO_ON_CPU], tmp_path)
    too_long_for_sockets = user_environment(TMPDIR=str(tmp_path))
    done = subprocess.run(command, env=too_long_for_sockets, capture_output=True, text=True)
    assert done.returncode == 2
    assert f"{tmp_path} has neither model.safetensors" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_dead_worker_is_replaced_a_bounded_number_of_times(finished, demo, tmp_path):
    """One dies in step 3, after the checkpoint of step 2, and then in step 4 every time."""
    (reward := tmp_path / "reward.py").write_text(f"""
import psutil, runpy
score, calls = runpy.run_path("{DEMO}/reward.py")["compute_score"], 0
def compute_score(**arguments):
    global calls
    calls += 1
    if (calls - 1) / 512 in (2, 4, 5):
        host = next(x for x in psutil.Process().parent().children(True) if "::Host" in x.name())
        host.kill()
        host.wait()
    return score(**arguments)
""")
    settings = [*demo, *TWO_ON_CPU, f"custom_reward_function.path={reward}", "data.val_files=null"]
    settings += ["reward.num_workers=1", "trainer.save_freq=1", "trainer.max_restarts=1"]
    command = train_command(settings, tmp_path)
    done = subprocess.run(command, env=user_environment(), capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.count("A worker died; restart 1 of 1") == 2
    assert "trainer.max_restarts=1 allows no further restart" in done.stderr
    assert [x["training/global_step"] for x in read_metrics(tmp_path)] == [1, 2, 3]
    assert_close(*(state_of(x / "global_step_3") for x in (tmp_path, finished[0])), atol=0, rtol=0)
    logs = Path(re.search(r"Ray's logs are in (.*)", done.stderr)[1])
    assert any(logs.glob("worker-*"))
    shutil.rmtree(logs.parents[2])


def test_the_public_functions_join_the_ranks_under_torchrun(checkpoint, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"""
import sys, torch, mcore_compat, mcore_trainer
mcore_trainer.initialize(device="cpu")
assert mcore_compat.process_groups().dp.size() == 2
mcore_trainer.save_model(mcore_trainer.load_model("{checkpoint("mla")}"), "{tmp_path}/out")
mcore_trainer.load_model("{tmp_path}/out")
assert "ray" not in sys.modules
""")
    subprocess.run([*TWO_RANKS, script], check=True, env=user_environment(GLOO_SOCKET_IFNAME="lo"))


def test_lora_on_an_fp8_hybrid_from_two_workers_to_peft(demo, checkpoint, tmp_path):
    fp8, twin = quantize(checkpoint("qwen3_5_moe"), tmp_path)
    for file in Path(
        read_config(DEMO / "config.yaml", demo).actor_rollout_ref.model.path
    ).iterdir():
        if not (fp8 / file.name).exists():
            shutil.copy(file, fp8)
    model = [f"actor_rollout_ref.model.{x}" for x in (f"path={fp8}", "lora_rank=4")]
    train([*demo, *model, *TWO_ON_CPU, "trainer.total_training_steps=2"], run := tmp_path / "run")
    rounded, exact = tmp_path / "rounded", tmp_path / "exact"
    assert main(["export", "--fp8", str(run), str(rounded)]) == 0
    assert main(["export", str(run), str(exact)]) == 0
    dtypes = ({k: x.dtype for k, x in tensors_of(folder).items()} for folder in (rounded, fp8))
    assert next(dtypes) == next(dtypes)
    (tokens,) = random_sequences(12)
    adapted = PeftModel.from_pretrained(oracle(twin), rounded / "lora_adapter")
    merged, before = (oracle_log_probs(oracle(x), tokens) for x in (exact, twin))
    assert_close(oracle_log_probs(adapted, tokens), merged, atol=1e-4, rtol=1e-4)
    assert not merged.allclose(before, atol=1e-3)


@pytest.mark.slow
@pytest.mark.gpu
def test_memory_stays_flat_over_200_steps(demo, checkpoint, tmp_path):
    """Responses end at random, so the packs differ from step to step."""
    model = with_demo_tokenizer(checkpoint("qwen3_moe"), demo, tmp_path / "model")
    settings = [f"actor_rollout_ref.model.path={model}", "data.max_response_length=24"]
    settings += ["data.train_batch_size=32", "actor_rollout_ref.actor.use_kl_loss=true"]
    settings += ["trainer.total_training_steps=200", "trainer.save_freq=20", "trainer.logger=[]"]
    rows = train([*demo, *settings, "actor_rollout_ref.actor.optim.lr=1e-5"], tmp_path)
    for name in ("worker_memory", "driver_memory", "max_memory_allocated", "max_memory_reserved"):
        early, late = (max(x[f"perf/{name}_gb"] for x in rows[at : at + 50]) for at in (51, 151))
        print(f"{name}: {early:.4f} GiB in steps 51 to 100, {late:.4f} in 151 to 200")
        assert late < 1.02 * early
