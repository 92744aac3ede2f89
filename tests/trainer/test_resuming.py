"""A resume goes on with the right model, from the right checkpoint, and keeps what it reads."""

import json
import shutil
from collections import Counter

import pytest
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from mcore_trainer.config import read_config
from mcore_trainer.errors import InputError
from mcore_trainer.run_folder import RunFolder
from support.jobs import ROOT, read_metrics, state_of
from support.runs import ACTOR, EXACT, LocalWorkers, assert_same_end, results, run_job, steps_in

MODEL = "actor_rollout_ref.model.path"
FROM_PATH = "trainer.resume_mode=resume_path"


@pytest.fixture
def model_copy(demo, tmp_path):
    return shutil.copytree(read_config(None, demo).actor_rollout_ref.model.path, tmp_path / "model")


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A copy of the stored run of format 2, as the working folder."""
    monkeypatch.chdir(folder := shutil.copytree(ROOT / "tests/stored/format_2", tmp_path / "x"))
    return folder


def change_one_weight(model):
    tensors = {name: x.clone() for name, x in load_file(model / "model.safetensors").items()}
    tensors["model.norm.weight"][-1] += 0.01
    save_file(tensors, model / "model.safetensors")


def zero_half(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


@pytest.mark.parametrize("key", [MODEL, "critic.model.path"])
def test_another_model_of_the_same_shape_is_refused(key, model_copy, cut_at, run_in, unbroken):
    change_one_weight(model_copy)
    with pytest.raises(InputError, match=f"{key}: {model_copy} does not hold the weights"):
        run_in(folder := cut_at(4), f"{key}={model_copy}")
    assert results(folder) == results(unbroken)


def test_a_finished_run_is_not_taken_for_another_models(model_copy, run_in, unbroken):
    change_one_weight(model_copy)
    with pytest.raises(InputError, match="does not hold the weights"):
        run_in(unbroken, f"{MODEL}={model_copy}")


def test_the_same_weights_in_other_files_are_the_same_model(model_copy, cut_at, run_in, unbroken):
    tensors = load_file(whole := model_copy / "model.safetensors")
    homes = {name: f"model-{number % 2}.safetensors" for number, name in enumerate(tensors)}
    for file in set(homes.values()):
        save_file({k: v for k, v in tensors.items() if homes[k] == file}, model_copy / file)
    (model_copy / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    whole.unlink()
    assert_same_end(run_in(cut_at(4), f"{MODEL}={model_copy}"), unbroken)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("actor/weights/model.safetensors", zero_half),
        ("critic/optimizer/exp_avg/model.safetensors", zero_half),
        ("actor/model/huggingface/model.safetensors", zero_half),
        ("actor/counts.json", lambda x: x.write_text("{}")),
        (
            "checkpoint.json",
            lambda x: x.write_text(x.read_text().replace('taken": 8', 'taken": 0')),
        ),
    ],
)
def test_a_damaged_checkpoint_is_refused(name, damage, cut_at, run_in):
    damage((folder := cut_at(4)) / "global_step_4" / name)
    with pytest.raises(InputError, match=f"damaged: .*{name}"):
        run_in(folder)


def test_changed_truths_reward_code_and_arguments_are_listed_without_secrets(
    run_in, tmp_path, caplog
):
    def run(steps, truth, helper, *arguments):
        row = {"prompt": "12=", "data_source": "x", "reward_model": {"ground_truth": truth}}
        (tmp_path / "rows.jsonl").write_text(8 * f"{json.dumps(row)}\n")
        (tmp_path / "lib/helper.py").write_text(helper)
        run_in(
            tmp_path / "run",
            *(f"data.train_files={tmp_path}/rows.jsonl", f"trainer.total_training_steps={steps}"),
            f"reward.custom_reward_function.path={tmp_path}/reward.py",
            *(f"+reward.custom_reward_function.reward_kwargs.{x}" for x in arguments),
        )

    code = "def compute_score(**_): return 1\n"
    code += "def unused():\n from . import absent\n from lib.helper import x"
    (tmp_path / "lib").mkdir()
    (tmp_path / "reward.py").write_text(code)
    run(1, "a", "", "bonus=1", "judge=sk-first")
    run(2, "b", "x = 1", "bonus=2", "judge=sk-second")
    listed = caplog.text.partition("Changed since")[2]
    assert all(x in listed for x in ("ground truths", "function's code", "'bonus': 2", "judge"))
    assert "the prompts' checksum" not in listed
    files = b"".join(x.read_bytes() for x in (tmp_path / "run").rglob("*") if x.is_file())
    assert b"sk-first" not in files + caplog.text.encode()
    assert b"sk-second" not in files + caplog.text.encode()


@pytest.mark.parametrize("table", ["{1:0.1,5:0.5,10:1.0}", "{1:0.1,default:1.0}"])
def test_numbers_as_keys_of_a_setting_resume_unchanged(table, stored, caplog):
    setting = f"+reward.custom_reward_function.reward_kwargs.bonus={table}"
    for steps in (3, 4):
        caplog.clear()
        run = run_job("config.yaml", [setting, f"trainer.total_training_steps={steps}"])
    assert steps_in(run) == [2, 3, 4]
    assert "reward_kwargs" not in caplog.text


def test_progress_from_a_path_outlasts_a_plain_resume_and_a_broken_pointer(stored):
    command = [FROM_PATH, "trainer.resume_from_path=run/global_step_2"]
    for steps, settings in ((3, command), (4, []), (5, command)):
        run = run_job("config.yaml", [*settings, f"trainer.total_training_steps={steps}"])
    (run / "global_step_5").rename(run / "best")
    with pytest.raises(InputError, match="names step 5"):
        run_job("config.yaml", [*command, "trainer.total_training_steps=6"])
    assert steps_in(run) == [2, 3, 4]
    assert not any(run.glob("earlier_*"))


def test_a_path_with_no_step_left_is_refused(stored):
    settings = ["trainer.resume_from_path=run", "trainer.default_local_dir=new"]
    with pytest.raises(InputError, match="is at step 2, and the job ends at step 2"):
        run_job("config.yaml", settings)


def test_the_runs_own_folder_as_the_path_protects_no_checkpoint(stored):
    settings = ["trainer.resume_from_path=run", "trainer.max_actor_ckpt_to_keep=1"]
    assert steps_in(run_job("config.yaml", [*settings, "trainer.total_training_steps=3"])) == [3]


def test_a_path_alone_resumes_or_is_refused(unbroken, run_in, cut_at, tmp_path):
    path = f"trainer.resume_from_path={unbroken}/global_step_4"
    assert results(run_in(tmp_path / "new", path)) == results(unbroken)[4:]
    with pytest.raises(InputError, match="resume_mode is disable"):
        run_in(tmp_path / "other", path, "trainer.resume_mode=disable")
    with pytest.raises(InputError, match=r"could resume from .*global_step_2 or from"):
        run_in(cut_at(2), path)


@pytest.mark.parametrize("origin", ["inside", "outside", "deleted"])
def test_the_same_command_goes_on_and_keeps_its_input(origin, run_in, cut_at, unbroken, tmp_path):
    source = cut_at(3)
    folder = source if origin == "inside" else tmp_path / "run"
    command = [FROM_PATH, f"trainer.resume_from_path={source}/global_step_3"]
    command += ["trainer.max_actor_ckpt_to_keep=1"]
    run_in(folder, *command, "trainer.total_training_steps=4")
    if origin == "deleted":
        shutil.rmtree(source)
    run_in(folder, *command)
    assert steps_in(folder) == ([3, 5] if origin == "inside" else [5])
    assert [row["training/global_step"] for row in read_metrics(folder)][-2:] == [4, 5]
    assert not any(folder.glob("earlier_*"))


def test_a_model_inside_the_run_is_neither_moved_nor_deleted(unbroken, run_in, tmp_path):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    (link := tmp_path / "best").symlink_to(folder / "global_step_5/actor/model/huggingface")
    command = f"{MODEL}={link}", "trainer.resume_mode=disable", "trainer.max_actor_ckpt_to_keep=1"
    with pytest.raises(InputError, match=f"{MODEL} lies in .*global_step_5"):
        run_in(folder, *command)
    run_in(folder, *command, "trainer.total_training_steps=2")
    assert steps_in(folder) == [2, 5]
    assert_close(*(state_of(x / "global_step_5") for x in (folder, unbroken)), **EXACT)


def test_the_pointer_names_a_whole_checkpoint_after_a_renamed_one(cut_at, run_in, unbroken):
    class Failing(LocalWorkers):
        def generate(self, *_, **__):
            raise KeyboardInterrupt

    best = ((folder := cut_at(3)) / "global_step_2").rename(folder / "global_step_2_best")
    command = FROM_PATH, f"trainer.resume_from_path={best}"
    with pytest.raises(KeyboardInterrupt):
        run_in(folder, *command, workers=Failing)
    assert RunFolder(folder).newest().progress.step == 2
    assert_same_end(run_in(folder, "trainer.max_actor_ckpt_to_keep=1"), unbroken)
    assert {x.name for x in folder.glob("*_step_*")} == {"global_step_2_best", "global_step_5"}
    assert_close(state_of(best), state_of(unbroken / "global_step_2"), **EXACT)


def test_every_row_is_taken_after_the_batch_size_doubles(run_in, tmp_path):
    seen = Counter()

    class Counting(LocalWorkers):
        def generate(self, prompts, *arguments):
            seen.update(map(tuple, prompts))
            return super().generate(prompts, *arguments)

    settings = ["data.train_max_samples=40", "data.val_files=null", "trainer.total_epochs=1"]
    for size, steps in ((4, 7), (8, "null")):
        sizes = f"data.train_batch_size={size}", f"trainer.total_training_steps={steps}"
        run_in(tmp_path, *settings, *sizes, "trainer.save_freq=-1", workers=Counting)
    assert list(seen.values()) == [1] * 40


def test_a_checkpoint_of_format_2_resumes_whole(stored, tmp_path, caplog):
    class Copying(LocalWorkers):
        def load(self, *arguments):
            super().load(*arguments)
            self.save(tmp_path / "loaded")

    old = stored / "run/global_step_2"
    manifest = json.loads((old / "checkpoint.json").read_text())
    run = run_job("config.yaml", ["trainer.total_training_steps=4"], Copying)
    assert_close(state_of(tmp_path / "loaded"), state_of(old), **EXACT)
    third, fourth = read_metrics(run)[2:]
    assert third["actor/reward_kl_penalty_coeff"] == manifest["ppo"]["kl_coefficient"] != 0.001
    assert (third["training/epoch"], fourth["training/epoch"]) == (0, 1)
    counts = json.loads((run / "global_step_4/critic/counts.json").read_text())
    assert counts == {"updates": 8, "schedule": 4}
    assert f"{ACTOR}." not in caplog.text.partition("Changed since")[2]


def test_format_2_is_refused_with_another_model_or_without_its_counts(stored):
    manifest = stored / "run/global_step_2/checkpoint.json"
    manifest.write_text(manifest.read_text().replace("/tmp/format_2", str(stored)))
    change_one_weight(other := shutil.copytree(stored / "model", stored / "other"))
    with pytest.raises(InputError, match="does not hold the weights"):
        run_job("config.yaml", ["trainer.total_training_steps=3", f"{MODEL}={other}"])
    (manifest.parent / "actor/counts.json").write_text("{}")
    with pytest.raises(InputError, match=r"Cannot read .*counts\.json"):
        run_job("config.yaml", ["trainer.total_training_steps=3"])
