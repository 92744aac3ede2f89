"""The model's tokenizer."""

import json
import shutil
from contextlib import closing

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer

from mcore_trainer import load_model, save_model
from mcore_trainer.cli import main
from mcore_trainer.config import read_config
from mcore_trainer.train import Job
from support.jobs import DEMO

CONFIG = DEMO / "config.yaml"
TEXT = "Tom has 345 apples, cafe\u0301.\n\n#### 72"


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


@pytest.fixture
def byte_level():
    """As Llama 3's and DeepSeek's, it keeps several digits together and normalises nothing."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    options = {"special_tokens": ["</s>"], "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    backend.train_from_iterator([TEXT], trainers.BpeTrainer(show_progress=False, **options))
    return backend


def test_an_export_of_a_mislabelled_tokenizer_reads_rightly(byte_level, checkpoint, tmp_path):
    source = shutil.copytree(checkpoint("llama"), tmp_path / "source")
    byte_level.save(str(source / "tokenizer.json"))
    (source / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizerFast"}')
    save_model(load_model(source), tmp_path / "out")
    exported = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert exported(TEXT)["input_ids"] == byte_level.encode(TEXT).ids


def job_with(backend, settings, demo, folder, model_type="llama"):
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    row = {"data_source": "d", "prompt": TEXT, "reward_model": {"ground_truth": "72"}}
    (folder / "rows.jsonl").write_text(f"{json.dumps(row)}\n" * 128)
    files = [f"data.train_files={folder}/rows.jsonl", "data.val_files=null"]
    changes = [*files, f"actor_rollout_ref.model.path={folder}", "data.max_prompt_length=64"]
    with closing((job := Job(read_config(CONFIG, [*demo, *changes]))).rewards):
        return job


@pytest.mark.parametrize(
    ("model_type", "label"),
    [
        ("llama", "LlamaTokenizerFast"),  # DeepSeek-R1-Distill-Llama
        ("qwen3", "LlamaTokenizerFast"),  # DeepSeek-R1-0528-Qwen3
        ("qwen2", "PreTrainedTokenizerFast"),  # transformers takes Qwen2Tokenizer all the same.
        ("llama", "GemmaTokenizer"),
    ],
)
def test_the_tokens_are_those_of_tokenizer_json(model_type, label, byte_level, demo, tmp_path):
    settings = {"tokenizer_class": label, "eos_token": "</s>", "legacy": True}
    job = job_with(byte_level, settings, demo, tmp_path, model_type)
    tokens = byte_level.encode(TEXT).ids
    assert job.prompts[0].tokens == tokens
    assert job.tokenizer.decode([*tokens, 0], skip_special_tokens=True) == TEXT
    assert job.tokenizer.get_vocab() == byte_level.get_vocab()


def test_special_tokens_that_the_files_leave_out_come_from_the_class(byte_level, demo, tmp_path):
    job = job_with(byte_level, {"tokenizer_class": "LlamaTokenizerFast"}, demo, tmp_path)
    assert byte_level.token_to_id("</s>") in job.stop_tokens
    assert job.tokenizer.get_vocab() == byte_level.get_vocab()
