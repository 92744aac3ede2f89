"""A verl user's settings mean here what they mean there."""

import subprocess
from functools import reduce

import pyarrow.parquet
import pytest
import yaml

from mcore_trainer.config import read_config
from mcore_trainer.config.reading import _TYPES
from support import verl
from support.jobs import (
    COMMAND,
    offline_wandb,
    read_metrics,
    user_environment,
    with_demo_tokenizer,
)
from support.verl_scripts import SCRIPTS, A


def lookup(tree, key):
    return reduce(lambda branch, name: branch.get(name, {}), key.split("."), tree)


def test_the_defaults_are_verls():
    file = verl.root() / "trainer/config/_generated_ppo_megatron_trainer.yaml"
    tree = yaml.safe_load(file.read_text())
    theirs = {key: lookup(tree, key) for key in _TYPES}
    given = {key: x for key, x in theirs.items() if x != {} and "${" not in str(x)}
    required = ["data.train_files=a", f"{A}.model.path=b"]
    settings = [f"{key}={'null' if x is None else x}" for key, x in given.items()]
    ours, as_verl = (read_config(None, [*x, *required]).model_dump() for x in ([], settings))
    assert len(given) > 100
    assert {key for key in given if lookup(ours, key) != lookup(as_verl, key)} == {
        # verl's are placeholders.
        *("data.val_files", "critic.model.path"),
        # These suit the machine, and need no account.
        *("trainer.device", "trainer.n_gpus_per_node", f"{A}.actor.megatron.dtype"),
        *("reward.num_workers", "trainer.logger"),
        # Left to mcore, whose default is verl's.
        f"{A}.actor.megatron.override_transformer_config.recompute_modules",
    }


@pytest.mark.parametrize("script", SCRIPTS)
def test_each_setting_of_an_example_script_is_taken_or_reported(script, caplog):
    config = read_config(None, SCRIPTS[script]).model_dump()
    (report,) = caplog.messages
    idle = report.partition(": ")[2].split(", ")
    for setting in SCRIPTS[script]:
        key, _, text = setting.lstrip("+").partition("=")
        key = key.replace("reward_model", "reward").replace("manager", "manager.name")
        if key not in idle:
            value = lookup(config, key)
            given = float(text) if isinstance(value, float) else yaml.safe_load(text)
            assert value in (given, [given]), key


def write_rows(path, source):
    rows = [
        {
            "data_source": source,
            "prompt": [{"role": "user", "content": str(number)}],
            "reward_model": {"style": "rule", "ground_truth": str(number)},
        }
        for number in range(4)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return str(path)


_DENSE = "qwen3", ["openai/gsm8k", "DigitalLearningGmbH/MATH-lighteval"], (1, 1, 1), []
_SHORTER = [
    *(f"{A}.rollout.{x}" for x in ("prompt_length=8", "response_length=64", "max_model_len=72")),
    *(
        f"+reward_model.reward_kwargs.{x}"
        for x in ("max_resp_len=64", "overlong_buffer_cfg.len=63")
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "model", "sources", "layout", "sizes"),
    [
        ("ppo_8b", *_DENSE),
        ("grpo_8b", *_DENSE),
        ("grpo_30b_a3b", "qwen3_moe", ["math_dapo"], (1, 2, 2), _SHORTER),
    ],
    ids=SCRIPTS,
)
def test_an_example_script_trains(
    script, model, sources, layout, sizes, demo, checkpoint, tmp_path
):
    folder = with_demo_tokenizer(checkpoint(model), demo, tmp_path / "model")
    files = [write_rows(tmp_path / f"{index}.parquet", x) for index, x in enumerate(sources)]
    tp, pp, ep = layout
    changes = [
        *(f"data.{split}_files={files}" for split in ("train", "val")),
        *(f"{role}.model.path={folder}" for role in (A, "critic")),
        *("data.train_batch_size=4", "data.max_prompt_length=8", "data.max_response_length=64"),
        f"{A}.actor.ppo_mini_batch_size=2",
        f"{A}.actor.megatron.tensor_model_parallel_size={tp}",
        f"{A}.actor.megatron.pipeline_model_parallel_size={pp}",
        f"{A}.actor.megatron.expert_model_parallel_size={ep}",
        f"trainer.n_gpus_per_node={tp * pp * ep}",
        "trainer.total_training_steps=1",
        *sizes,
    ]
    environment = user_environment(CUDA_VISIBLE_DEVICES="", **offline_wandb(tmp_path))
    command = [*COMMAND, "train", *SCRIPTS[script], *changes]
    subprocess.run(command, check=True, cwd=tmp_path, env=environment)
    (run,) = tmp_path.glob("checkpoints/*/*")
    last = read_metrics(run)[-1]
    assert last["training/global_step"] == 1
    assert last["training/rollout_log_probs_diff_max"] < 1e-4
    assert all(f"val-core/{source}/acc/mean@1" in last for source in sources)
    # A random model solves nothing, so only the over-long penalty tells samples apart.
    if script == "grpo_30b_a3b":
        assert last["critic/score/min"] < -1
        assert last["actor/grad_norm"] > 0
    assert ("critic/vf_loss" in last) == (script == "ppo_8b")
    assert (run / "global_step_1").is_dir()
    assert any(run.glob("wandb/offline-run-*/*.wandb"))
