"""An export is the trained model, for every reader of the source."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoConfig

from mcore_trainer import load_model, save_model
from mcore_trainer.errors import InputError
from support.fp8 import quantize
from support.models import as_published, needs_gdn, save_multimodal


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def files_of(folder):
    return {str(x.relative_to(folder)) for x in folder.rglob("*")}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def source(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("llama"), tmp_path / "source")


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "qwen3_moe", "mla_moe"])
def test_the_config_is_the_sources_own_but_for_the_dtype(name, checkpoint, tmp_path):
    source = as_published(name, shutil.copytree(checkpoint(name), tmp_path / "source"))
    save_model(load_model(source, torch.bfloat16), out := tmp_path / "out")
    assert config_of(out) == config_of(source) | {"torch_dtype": "bfloat16"}


@needs_gdn
def test_a_multimodal_config_gets_the_dtype_where_its_language_model_has_it(tmp_path):
    source = save_multimodal("qwen3_5", tmp_path / "source")
    config = config_of(source)
    config["text_config"]["dtype"] = "float16"
    write(source, {"config.json": json.dumps(config)})
    save_model(load_model(source, torch.bfloat16), out := tmp_path / "out")
    config["dtype"] = config["text_config"]["dtype"] = "bfloat16"
    assert config_of(out) == config


@pytest.mark.parametrize("name", ["llama", "qwen3", "qwen3_moe", "mla_moe"])
def test_a_config_of_transformers_5_gets_the_older_keys_back(name, checkpoint, tmp_path):
    from mcore_trainer.models.export_config import with_transformers_4_keys

    published = config_of(as_published(name, tmp_path))
    write(
        tmp_path,
        {"config.json": json.dumps(both := with_transformers_4_keys(config_of(checkpoint(name))))},
    )
    assert {key: both[key] for key in published} == published
    before, after = (AutoConfig.from_pretrained(x).to_dict() for x in (checkpoint(name), tmp_path))
    assert after | {"_name_or_path": ""} == before | {"_name_or_path": ""}


def test_an_fp8_source_keeps_an_update_far_below_fp8s_steps(checkpoint, tmp_path):
    fp8, twin = quantize(checkpoint("mla_moe"), tmp_path)
    model = load_model(fp8)
    for weight in model.weights().values():
        weight.data += 1e-4
    save_model(model, out := tmp_path / "out")
    assert config_of(out) == config_of(twin)
    # vLLM and SGLang read every file of this pattern.
    found = {k: v for file in out.glob("*.safetensors") for k, v in load_file(file).items()}
    expected = {k: v + 1e-4 for k, v in load_file(twin / "model.safetensors").items()}
    assert_close(found, expected, atol=1e-6, rtol=0)


def test_every_template_and_vocabulary_is_carried(source, tmp_path):
    names = ["chat_template.json", "additional_chat_templates/tool_use.jinja", "tiktoken.model"]
    write(source, {name: name for name in names} | {"my_script.py": ""})
    save_model(load_model(source), out := tmp_path / "out")
    assert files_of(out) == files_of(source) - {"my_script.py"}
    assert [(out / name).read_text() for name in names] == names


@pytest.mark.parametrize("has_code", [True, False])
def test_code_that_the_config_names_is_carried_and_never_run(has_code, source, tmp_path):
    config = config_of(source) | {"auto_map": {"AutoConfig": "configuration_own.OwnConfig"}}
    write(source, {"config.json": json.dumps(config)})
    if has_code:
        write(source, {"configuration_own.py": "from .helper import x", "helper.py": "1 / 0"})
    save_model(load_model(source), out := tmp_path / "out")
    assert files_of(out) == files_of(source)
    assert ("auto_map" in config_of(out)) == has_code


def test_saving_over_a_lora_export_removes_its_adapter(source, tmp_path):
    save_model(load_model(source, lora_rank=2), out := tmp_path / "out")
    assert (out / "lora_adapter").is_dir()
    save_model(load_model(source), out)
    assert files_of(out) == files_of(source)


def test_saving_over_another_model_leaves_none_of_its_files(source, tmp_path):
    (out := tmp_path / "out").mkdir()
    shards = ["model.safetensors-00001-of-00002.safetensors", "out-00002.safetensors"]
    index = {"weight_map": dict(zip("ab", shards, strict=True))}
    write(out, dict.fromkeys([*shards, "additional_chat_templates/old.jinja", "notes.txt"], ""))
    write(out, {"model.safetensors.index.json": json.dumps(index)})
    write(source, {"tokenizer.json": "{}"})
    save_model(load_model(source), out)
    assert files_of(out) == files_of(source) | {"notes.txt"}


def test_the_folder_of_an_adapter_is_refused(source, tmp_path):
    save_model(load_model(source, lora_rank=2), tmp_path)
    with pytest.raises(InputError, match="holds an adapter"):
        save_model(load_model(source), tmp_path / "lora_adapter")
