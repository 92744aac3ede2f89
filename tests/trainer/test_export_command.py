"""`mcore-trainer export` gives the trained model, or says why it cannot."""

import json
import shutil
import stat

import pytest
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM

from mcore_trainer.cli import main
from support.fp8 import quantize, tensors_of
from support.jobs import ROOT, with_demo_tokenizer
from support.runs import ACTOR, EXACT

STORED = ROOT / "tests/stored/format_2"
ACTOR_MODEL = "actor/model/huggingface"


def export(*arguments):
    return main(["export", *map(str, arguments)])


@pytest.mark.parametrize("kind", ["truncated", "zeroed", "missing", "truncated, format 2"])
def test_damage_is_refused(kind, cut_at, tmp_path, capsys):
    run = shutil.copytree(STORED / "run", tmp_path / "run") if "2" in kind else cut_at(2)
    model = run / "global_step_2" / ACTOR_MODEL
    path = model / ("tokenizer.json" if kind == "missing" else "model.safetensors")
    content = path.read_bytes()
    path.unlink()
    if kind != "missing":
        path.write_bytes(content[:-64] + b"\0" * 64 * (kind == "zeroed"))
    assert export(run, tmp_path / "out") == 2
    assert str(path) in capsys.readouterr().err
    assert not any(tmp_path.glob("out/*"))


@pytest.mark.parametrize("target", [".", "../link", "../dangling"])
def test_a_read_only_run_exports_into_any_empty_folder(target, cut_at, tmp_path, monkeypatch):
    run = cut_at(2)
    for path in run.rglob("*"):
        path.chmod(0o555 if path.is_dir() else 0o444)
    (out := tmp_path / "out").mkdir()
    (tmp_path / "link").symlink_to(out)
    (tmp_path / "dangling").symlink_to(tmp_path / "new")
    monkeypatch.chdir(out)
    assert export(run, target) == 0
    exported, model = type(out)(target), run / "global_step_2" / ACTOR_MODEL
    assert {x.name for x in exported.iterdir()} == {x.name for x in model.iterdir()}
    assert all(x.stat().st_mode & stat.S_IWUSR for x in (exported, *exported.iterdir()))
    assert_close(tensors_of(exported), tensors_of(model), **EXACT)
    assert export(run, target) == 2


def test_format_2_exports_for_old_and_new_readers(tmp_path):
    out = tmp_path / "out"
    assert export(STORED / "run", out) == 0
    assert_close(tensors_of(out), tensors_of(STORED / "run/global_step_2/actor/weights"), **EXACT)
    loaded = AutoModelForCausalLM.from_pretrained(out)
    source = AutoConfig.from_pretrained(STORED / "model")
    assert source.rope_parameters.items() <= loaded.config.rope_parameters.items()
    config = json.loads((out / "config.json").read_text())  # transformers 4 reads these keys.
    assert (config["rope_theta"], config["rope_scaling"]["factor"]) == (1e6, 2.0)
    assert config["num_experts"] == source.num_experts == 3


def test_a_run_from_fp8_keeps_its_updates_unless_told(run_in, demo, checkpoint, tmp_path, capsys):
    source, _ = quantize(with_demo_tokenizer(checkpoint("qwen3"), demo, tmp_path / "a"), tmp_path)
    settings = [f"actor_rollout_ref.model.path={source}", f"{ACTOR}.optim.lr=1e-5"]
    run = run_in(tmp_path / "run", *settings, "trainer.total_training_steps=3")
    trained = tensors_of(run / "global_step_3/actor/weights")
    for flags in ([], ["--full-precision"]):
        out = tmp_path / f"out{len(flags)}"
        assert export(*flags, run, out) == 0
        assert_close(tensors_of(out), trained, **EXACT)
        assert "quantization_config" not in json.loads((out / "config.json").read_text())
    assert export("--fp8", run, tmp_path / "low") == 0
    dtypes = [{k: v.dtype for k, v in tensors_of(x).items()} for x in (tmp_path / "low", source)]
    assert dtypes[0] == dtypes[1]
    assert export("--fp8", STORED / "run", tmp_path / "plain") == 2
    assert "--fp8 needs a run from an FP8 model" in capsys.readouterr().err
