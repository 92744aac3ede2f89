"""Metrics and generations in each logger, also when a run goes on from a checkpoint."""

import json
import sys
import time

import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mcore_trainer.config import read_config
from mcore_trainer.errors import InputError
from mcore_trainer.loggers import check_loggers, open_loggers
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


def test_wandb_goes_on_in_the_same_run(tmp_path, monkeypatch):
    for name, value in offline_wandb(tmp_path).items():
        monkeypatch.setenv(name, value)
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
