"""Metrics and generations in each logger, also when a run goes on from a checkpoint."""

import io
import json
import os
import resource
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mcore_trainer.config import read_config
from mcore_trainer.errors import InputError
from mcore_trainer.loggers import check_loggers, last_logged_step, open_loggers
from support.jobs import DEMO, offline_wandb, read_metrics

SAMPLES = [{"input": f"é{x}", "output": "# <b>\x1b[2J", "gts": b"", "score": x} for x in range(9)]


def config_with(*settings):
    return read_config(DEMO / "config.yaml", ["trainer.log_val_generations=2", *settings])


def run(folder, logger, steps, offset, resumed_at=None):
    config = config_with(f"trainer.logger={logger}", "custom_reward_function.reward_kwargs.k=hush")
    with open_loggers(folder, config, 9, resumed_at) as log:
        for step in steps:
            log(step, {"val-core/x": step + offset}, {"validation": SAMPLES})


@pytest.mark.parametrize("torn", ["", '{"training/global_st', '{"training/global_step": 1}'])
@pytest.mark.parametrize("written", [3, 5])
def test_the_file_goes_on_after_the_checkpoints_step(written, torn, tmp_path):
    run(tmp_path, "[]", range(written), 10)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write(torn)
    run(tmp_path, "[]", [3], 20, resumed_at=2)
    assert [x["val-core/x"] for x in read_metrics(tmp_path)] == [10, 11, 12, 23]
    run(tmp_path, "[]", [0], float("nan"))
    assert read_metrics(tmp_path) == [{"training/global_step": 0, "val-core/x": None}]


@pytest.mark.parametrize(
    "damage",
    [b"\n", b" \r\n", b"# a note\n", b"{}\n", b"[1]\n", b"\xff\n", b"\0\0\0", b'{"training/glo'],
)
def test_a_damaged_file_loses_no_row(damage, tmp_path):
    run(tmp_path, "[]", range(4), 10)
    first, *rest = (path := tmp_path / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    path.write_bytes(first + damage + b"".join(rest))
    assert last_logged_step(tmp_path) == 3
    run(tmp_path, "[]", [3], 20, resumed_at=2)
    assert [x["val-core/x"] for x in read_metrics(tmp_path)] == [10, 11, 12, 23]
    if damage.strip() and damage.endswith(b"\n"):
        assert (tmp_path / "metrics.damaged.txt").read_bytes() == damage


def test_a_file_that_an_editor_saved_loses_no_row(tmp_path):
    run(tmp_path, "[]", range(3), 10)
    path = tmp_path / "metrics.jsonl"
    path.write_text(path.read_text().strip(), encoding="utf-8-sig", newline="\r\n")
    with open_loggers(tmp_path, config_with("trainer.logger=[]"), 9, 2) as log:
        shutil.copy(path, tmp_path / "saved").replace(path)
        log(3, {"val-core/x": 23})
    assert [x["val-core/x"] for x in read_metrics(tmp_path)] == [10, 11, 12, 23]


def dumps_in(folder):
    return {x.name: json.loads(x.read_text())["output"] for x in folder.iterdir()}


def test_no_dump_is_overwritten(tmp_path):
    config = config_with("trainer.logger=[]", f"trainer.rollout_data_dir={tmp_path}/dumps")
    for text, resumed_at in {"first": None, "afresh": None, "resumed\ud800\0": 1}.items():
        with open_loggers(tmp_path, config, 9, resumed_at) as log:
            log(2, {}, {"rollout": [{"output": text}]})
    assert dumps_in(tmp_path / "dumps") == {
        "2.earlier_1.jsonl": "first",
        "2.earlier_2.jsonl": "afresh",
        "2.jsonl": "resumed\ud800\0",
    }


def test_both_dumps_may_share_a_folder(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "dumps")
    (tmp_path / "dumps").mkdir()
    places = f"rollout_data_dir={tmp_path}/dumps", f"validation_data_dir={tmp_path}/link"
    config = config_with("trainer.logger=[]", *(f"trainer.{x}" for x in places))
    with open_loggers(tmp_path, config, 9) as log:
        log(1, {}, {x: [SAMPLES[0] | {"output": x}] for x in ("rollout", "validation")})
    assert dumps_in(tmp_path / "dumps") == {
        "1.jsonl": "rollout",
        "1.validation.jsonl": "validation",
    }


@contextmanager
def full_disk(size):
    """No file of this process can grow beyond `size`."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def failures(caplog):
    """The logs that were reported."""
    return sorted(x.args[0] for x in caplog.records if x.name == "mcore_trainer.loggers")


def test_a_full_disk_is_reported_once_and_loses_no_row(tmp_path, caplog):
    config = config_with("trainer.logger=[]", f"trainer.rollout_data_dir={tmp_path}/dumps")
    with open_loggers(tmp_path, config, 9) as log:
        with full_disk(50):
            for step in range(4):
                log(step, {"x": step}, {"rollout": SAMPLES})
        log(4, {"x": 4}, {"rollout": SAMPLES[:1]})
    assert failures(caplog) == ["metrics.jsonl", "the rollout dump"]
    assert [x["x"] for x in read_metrics(tmp_path)] == [0, 1, 2, 3, 4]
    assert list(dumps_in(tmp_path / "dumps")) == ["4.jsonl"]


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_removed_folders_end_no_job(tmp_path, caplog):
    config = config_with("trainer.logger=tensorboard", f"trainer.rollout_data_dir={tmp_path}/dumps")
    with open_loggers(tmp_path, config, 9) as log:
        for name in ("dumps", "tensorboard"):
            shutil.rmtree(tmp_path / name)
        for step in range(3):
            log(step, {"x": step}, {"rollout": SAMPLES[:1]})
    assert failures(caplog) == ["the tensorboard log"]
    assert len(read_metrics(tmp_path)) == len(dumps_in(tmp_path / "dumps")) == 3


def test_a_closed_console_ends_no_job(tmp_path, caplog, monkeypatch):
    reading, writing = os.pipe()
    with io.TextIOWrapper(io.FileIO(writing, "w"), write_through=True) as pipe:
        monkeypatch.setattr(sys, "stdout", pipe)
        monkeypatch.setattr(sys, "stderr", pipe)
        with open_loggers(tmp_path, config_with("trainer.logger=console"), 9) as log:
            os.close(reading)
            for step in range(3):
                log(step, {"val-core/x": step})
        monkeypatch.undo()
    assert failures(caplog) == ["the console log"]
    assert len(read_metrics(tmp_path)) == 3


def test_a_log_that_cannot_reopen_ends_no_resumed_job(tmp_path, caplog):
    for name in ("dumps", "tensorboard"):
        (tmp_path / name).touch()
    config = config_with("trainer.logger=tensorboard", f"trainer.rollout_data_dir={tmp_path}/dumps")
    with pytest.raises(KeyError, match="own"), open_loggers(tmp_path, config, 9, 2) as log:
        log(3, {}, {"rollout": SAMPLES})
        raise KeyError("the job's own error")
    assert failures(caplog) == ["the rollout dump", "the tensorboard log"]
    assert last_logged_step(tmp_path) == 3


def test_tensorboard_goes_on_in_the_same_run(tmp_path):
    run(tmp_path, "tensorboard", range(5), 10)
    run(tmp_path, "tensorboard", [3], 20, resumed_at=2)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [x.value for x in events.Scalars("val-core/x")] == [10, 11, 12, 23]
    (text,) = events.Tensors("val/generations/text_summary")[0].tensor_proto.string_val
    assert text.decode().count("\n    output: # <b>") == 2


def test_the_console_follows_the_same_prompts_and_escapes_their_text(tmp_path, capsys):
    run(tmp_path, "console", [3, 4], 0, resumed_at=2)
    printed = capsys.readouterr()
    lines = [line.partition(": ")[2] for line in printed.out.splitlines()]
    assert lines == [*lines[:2], "val-core/x = 3.000", *lines[:2], "val-core/x = 4.000"]
    assert r"'# <b>\x1b[2J'" in lines[0]
    assert "4/9" in printed.err


@pytest.fixture
def offline(tmp_path, monkeypatch):
    for name, value in offline_wandb(tmp_path).items():
        monkeypatch.setenv(name, value)


def test_no_secret_reaches_wandb(tmp_path, monkeypatch, offline):
    """Neither from the command line, nor from a config file in git's working tree."""
    monkeypatch.setattr(sys, "argv", argv := ["mcore-trainer", "train", "reward_kwargs.k=hush"])
    monkeypatch.setenv("WANDB_SAVE_CODE", "true")
    (tmp_path / "code").mkdir()
    monkeypatch.chdir(tmp_path / "code")
    script = """git init -q && touch c.yaml && git add . &&
        git -c user.name=a -c user.email=a@b commit -qm a && echo 'k: hush' > c.yaml"""
    subprocess.run(script, shell=True, check=True)
    run(tmp_path, "wandb", [0], 0)
    files = [x for x in tmp_path.rglob("*") if x.is_file() and x.name != "c.yaml"]
    assert any(x.suffix == ".wandb" for x in files)
    assert not [x for x in files if b"hush" in x.read_bytes()]
    assert sys.argv == argv


@pytest.mark.timeout(200)
def test_the_death_of_wandbs_helper_ends_no_job(tmp_path, caplog, offline):
    before = set(psutil.Process().children())
    with open_loggers(tmp_path, config_with("trainer.logger=wandb"), 9) as log:
        (helper,) = set(psutil.Process().children()) - before
        helper.kill()
        for step in range(3):
            log(step, {"x": step})
    assert failures(caplog) == ["the wandb log"]
    assert len(read_metrics(tmp_path)) == 3


def test_wandb_goes_on_in_the_same_run(tmp_path, offline):
    before = set(psutil.Process().children())
    run(tmp_path, "wandb", [0, 1, 2], 1000.5)
    time.sleep(1)  # W&B names its folder by the run and the second.
    run(tmp_path, "wandb", [2], 2000.5, resumed_at=1)
    assert set(psutil.Process().children()) <= before
    first = (tmp_path / "wandb_run_id.txt").read_text()
    records = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {path.name for path in records} == {f"run-{first}.wandb"}
    logged = b"".join(path.read_bytes() for path in records)
    assert all(x in logged for x in (b"1000.5", b"1002.5", b"2002.5", b"train_batch_size"))
    assert b"hush" not in logged
    table = json.loads(next(tmp_path.glob("wandb/offline-run-*/**/*.table.json")).read_text())
    assert (table["columns"], len(table["data"])) == (["input", "output", "score"], 2)
    run(tmp_path, "wandb", [0], 0)
    assert (tmp_path / "wandb_run_id.txt").read_text() != first


def test_a_logger_that_cannot_work_is_a_message(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    config = config_with(f"trainer.rollout_data_dir={tmp_path}/file")
    with pytest.raises(InputError, match=r"trainer\.rollout_data_dir: .*exists"):
        open_loggers(tmp_path, config, 1).__enter__()
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(InputError, match="wandb is not installed"):
        check_loggers(config_with("trainer.logger=wandb"))
