"""Configs, data files and reward functions."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

from mcore_trainer.cli import main
from mcore_trainer.config import read_config
from mcore_trainer.config.schema import Data, RewardFunction
from mcore_trainer.data import Prompt, batches, read_prompts
from mcore_trainer.errors import InputError
from mcore_trainer.metrics import validation_metrics
from mcore_trainer.rewards import Rewards
from support.jobs import DEMO

CONFIG = DEMO / "config.yaml"
ROW = {"data_source": "d", "prompt": "123456", "reward_model": {"ground_truth": "é\u2028"}}


def test_overrides_win_and_text_stays_as_typed(caplog):
    config = read_config(
        CONFIG,
        [
            "actor_rollout_ref.actor.optim.lr=3e-7",
            "+algorithm.use_kl_in_reward=True",
            "trainer.experiment_name=007",
            "trainer.project_name=a #b: c=d",
            "trainer.default_local_dir=null",
            "data.train_files=['a.parquet', b.parquet]",
            "data.apply_chat_template_kwargs.enable_thinking=False",
            "custom_reward_function.name=mine",
            "actor_rollout_ref.rollout.name=vllm",
        ],
    )
    assert config.actor.optim.lr == 3e-7
    assert config.has_reference
    assert config.trainer.default_local_dir == "checkpoints/a #b: c=d/007"
    assert config.data.train_files == ["a.parquet", "b.parquet"]
    assert config.data.apply_chat_template_kwargs == {"enable_thinking": False}
    assert config.reward.custom_reward_function.name == "mine"
    assert config.critic.ppo_mini_batch_size == config.actor.ppo_mini_batch_size == 32
    assert "no effect here: actor_rollout_ref.rollout.name" in caplog.text


def test_a_config_saved_on_windows_reads_the_same(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(CONFIG.read_text() + "# é\n", encoding="utf-8-sig", newline="\r\n")
    assert read_config(path) == read_config(CONFIG)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train_batchsize=4", "The nearest is data.train_batch_size"),
        ("data.train_batch_size=many", "data.train_batch_size: Input should be a valid integer"),
        ("data.train_batch_size=100", "ppo_mini_batch_size (32) must divide"),
        ("data.train_batch_size", "Expected key=value"),
        ("algorithm.adv_estimator=rloo", "'gae' or 'grpo'"),
        ("trainer.default_local_dir=", "at least 1 character"),
        ("algorithm.gamma=nan", "algorithm.gamma"),
        ("actor_rollout_ref.rollout.temperature=0", "temperature: Input should be greater than 0"),
        ("actor_rollout_ref.rollout.multi_turn.enable=true", "unknown or not supported"),
        ("actor_rollout_ref.actor.megatron.tensor_model_parallel_size=0", "greater than 0"),
        ("trainer.resume_mode=resume_path", "needs resume_from_path"),
        ("trainer.experiment_name=${now}", "interpolation is not supported"),
        ("data.val_files=[a", "not valid YAML"),
        ("data.train_files=absent.parquet", "Cannot read absent.parquet"),
        ("data.train_batch_size=1024", "800 usable prompts, fewer than"),
        ("reward.custom_reward_function.name=absent", "has no function absent"),
    ],
)
def test_bad_settings_stop_the_command_with_a_message(override, message, demo, capsys):
    assert main(["train", str(CONFIG), *demo, override]) == 2
    assert message in capsys.readouterr().err


def test_missing_and_repeated_keys_are_named(tmp_path):
    with pytest.raises(InputError, match=r"(?s)data\.train_files.*model\.path.*function\.path"):
        read_config(None)
    (tmp_path / "twice.yaml").write_text(CONFIG.read_text() + "data:\n  shuffle: false\n")
    with pytest.raises(InputError, match="data is repeated"):
        read_config(tmp_path / "twice.yaml")


@pytest.fixture
def read(demo, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(
        read_config(CONFIG, demo).actor_rollout_ref.model.path
    )

    def read(*rows, prefix="", **settings):
        path = tmp_path / "rows.jsonl"
        lines = [x if isinstance(x, str) else json.dumps(x, ensure_ascii=False) for x in rows]
        path.write_text(prefix + "\r\n".join(lines), encoding="utf-8")
        return read_prompts([str(path)], tokenizer, Data(train_files=[str(path)], **settings))

    return read


def test_chats_text_blank_lines_and_a_bom(read):
    chat = ROW | {"prompt": [{"role": "user", "content": "42"}], "extra_info": {"index": 7}}
    first, second = read(ROW, "", chat, prefix="\ufeff")
    assert (first.tokens, first.ground_truth) == ([1, 2, 3, 4, 5, 6], "é\u2028")
    assert (second.tokens, second.extra_info) == ([4, 2, 10], {"index": 7})


@pytest.mark.parametrize(
    ("side", "tokens"), [("left", [4, 5, 6]), ("right", [1, 2, 3]), ("middle", [1, 5, 6])]
)
def test_truncation(side, tokens, read):
    assert read(ROW, max_prompt_length=3, truncation=side)[0].tokens == tokens


def test_filtering(read):
    kept = read(ROW, ROW | {"prompt": "1"}, max_prompt_length=3, filter_overlong_prompts=True)
    assert [prompt.tokens for prompt in kept] == [[1]]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (ROW | {"prompt": "1234567"}, "the prompt has 7 tokens"),
        (ROW | {"prompt": ""}, "prompt is empty"),
        (ROW | {"prompt": [{"role": "user"}]}, "prompt must be text or a list"),
        (ROW | {"reward_model": {}}, "reward_model.ground_truth is missing"),
        (ROW | {"images": ["a.png"]}, "images and videos"),
        ([], "prompt is missing"),
        ("{broken", "Expecting"),
    ],
)
def test_a_bad_row_is_named(row, message, read):
    with pytest.raises(InputError, match=rf"rows\.jsonl, line 2: {message}"):
        read(ROW, row, max_prompt_length=6)


def test_each_epoch_is_a_new_order_of_full_batches():
    stream = batches(list(range(10)), Data(train_files="x", train_batch_size=4), seed=1)
    epochs, rows = zip(*(next(stream) for _ in range(4)), strict=True)
    assert epochs == (0, 0, 1, 1)
    assert len({*rows[0], *rows[1]}) == 8
    assert rows[:2] != rows[2:]


def score(tmp_path, body, prefix="", **kwargs):
    arguments = "*, data_source, solution_str, ground_truth, extra_info, bonus=0"
    (tmp_path / "r.py").write_text(f"{prefix}def compute_score({arguments}):\n    return {body}")
    rewards = Rewards(RewardFunction(path=str(tmp_path / "r.py"), reward_kwargs=kwargs))
    try:
        return rewards.score([Prompt([1], "d", "4", {"index": 3}, "f, row 9")], ["4"])[0]
    finally:
        rewards.close()


@pytest.mark.parametrize("prefix", ["", "async "])
def test_reward_functions(prefix, tmp_path):
    assert score(tmp_path, "solution_str == ground_truth", prefix) == {"score": 1, "acc": 1}
    body = "{'score': bonus, 'index': extra_info['index'], 'pred': 'x'}"
    assert score(tmp_path, body, prefix, bonus=2) == {"score": 2, "index": 3}
    with pytest.raises(RuntimeError, match="raised on f, row 9"):
        score(tmp_path, "1 / 0", prefix)


@pytest.mark.parametrize("body", ["None", "float('nan')", "'1'", "{'acc': 1}"])
def test_a_reward_that_is_no_number_names_the_sample(body, tmp_path):
    with pytest.raises(InputError, match="f, row 9"):
        score(tmp_path, body)


@pytest.mark.parametrize("section", ["custom_reward_function", "reward.custom_reward_function"])
def test_reward_kwargs_arrive_as_written(section):
    texts = {"a": "False", "b": "1e-3", "c": "no", "d": "12:30", "e": "####", "f": "007", "g": "-2"}
    texts["h"] = "{gpt-3.5: 1e2, 2: {}}"
    config = read_config(CONFIG, [f"+{section}.reward_kwargs.{k}={v}" for k, v in texts.items()])
    expected = texts | {"a": False, "b": 0.001, "g": -2, "h": {"gpt-3.5": 100.0, 2: {}}}
    assert config.reward.custom_reward_function.reward_kwargs == expected


def test_other_fields_of_a_reward_may_hold_anything(tmp_path):
    body = "{'score': 1, 'huge': 10**400, 'many': __import__('numpy').ones(2)}"
    assert score(tmp_path, body) == {"score": 1}


def test_validation_reports_no_mean_over_only_some_samples():
    prompts = [Prompt([1], source, "", {}, "") for source in "aab"]
    results = [{"score": 1, "acc": 1}, {"score": 0}, {"score": 0.5, "acc": 0}]
    core = {k: v for k, v in validation_metrics(prompts, results, 1).items() if "-core" in k}
    assert core == {"val-core/a/reward/mean@1": 0.5, "val-core/b/acc/mean@1": 0}


@pytest.mark.parametrize("file", ["tokenizer.json", "generation_config.json", "config.json"])
def test_a_broken_model_file_is_a_message(file, demo, tmp_path, capsys):
    model = shutil.copytree(read_config(CONFIG, demo).actor_rollout_ref.model.path, tmp_path / "m")
    (model / file).write_text("{")
    assert main(["train", str(CONFIG), *demo, f"actor_rollout_ref.model.path={model}"]) == 2
    assert "Cannot read" in capsys.readouterr().err


def test_a_long_first_override_is_not_taken_for_a_file(capsys):
    assert main(["train", f"trainer.experiment_name={'x' * 300}"]) == 2
    assert "data.train_files: Field required" in capsys.readouterr().err
