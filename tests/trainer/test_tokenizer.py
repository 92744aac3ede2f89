"""The model's tokenizer."""

import json
import shutil

import pytest

from mcore_trainer.cli import main
from mcore_trainer.config import read_config
from support.jobs import DEMO

CONFIG = DEMO / "config.yaml"


@pytest.mark.parametrize("file", ["tokenizer.json", "generation_config.json", "config.json"])
def test_a_broken_model_file_is_a_message(file, demo, tmp_path, capsys):
    model = shutil.copytree(read_config(CONFIG, demo).actor_rollout_ref.model.path, tmp_path / "m")
    (model / file).write_text("{")
    assert main(["train", str(CONFIG), *demo, f"actor_rollout_ref.model.path={model}"]) == 2
    assert "Cannot read" in capsys.readouterr().err


def test_a_critic_with_another_vocabulary_is_refused(demo, tmp_path, capsys):
    model = shutil.copytree(read_config(CONFIG, demo).actor_rollout_ref.model.path, tmp_path / "m")
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"1": 2, "2": 1}
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert main(["train", str(CONFIG), *demo, f"critic.model.path={model}"]) == 2
    assert "has another vocabulary than the actor" in capsys.readouterr().err
