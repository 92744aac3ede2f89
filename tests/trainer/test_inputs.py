"""Configs and data files."""

import json
import shutil

import pyarrow.parquet
import pytest
from transformers import AutoTokenizer

from mcore_trainer.cli import main
from mcore_trainer.config import read_config
from mcore_trainer.config.schema import Data
from mcore_trainer.data import at_most, read_prompts
from mcore_trainer.errors import InputError
from support.jobs import DEMO

CONFIG = DEMO / "config.yaml"
FORMATS = ["a.parquet", "a.jsonl", "list.json", "lines.json", "list.jsonl"]
CORRECTION = "algorithm.rollout_correction"
OVERRIDE = "+actor_rollout_ref.actor.megatron.override_transformer_config"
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
    text = CONFIG.read_text().replace("\n", "\n\n") + "  experiment_name: é実験\n"
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert read_config(path) == read_config(CONFIG, ["trainer.experiment_name=é実験"])


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("nnodes: two", "line 3: trainer.nnodes: Input should be a valid integer"),
        ("logger: [console, mlflow]", "line 3: trainer.logger.1: Input should be 'console'"),
        ("nodes: 2", "line 3: The config key trainer.nodes is unknown .* is trainer.nnodes"),
        ("logger: " + "[" * 17 + "]" * 17, "trainer.logger is nested more than 16 deep"),
        ("a: &a {b: *a}", "trainer.a.b.b.* is nested more than 16 deep"),
    ],
)
def test_a_bad_value_in_a_file_is_named_by_file_line_and_key(setting, message, demo, tmp_path):
    (tmp_path / "job.yaml").write_text(f"trainer:\n  total_epochs: 1\n  {setting}\n")
    with pytest.raises(InputError, match=rf"job\.yaml[,:] {message}"):
        read_config(tmp_path / "job.yaml", demo)


def test_idle_keys_are_reported_once_and_change_nothing(caplog):
    idle = [
        "actor_rollout_ref.rollout.multi_turn.enable=False",
        "actor_rollout_ref.rollout.tensor_model_parallel_size=4",
        "critic.megatron.pipeline_model_parallel_size=2",
        "actor_rollout_ref.actor.fsdp_config.param_offload=True",
        f"{OVERRIDE}.apply_rope_fusion=True",
    ]
    assert read_config(CONFIG, idle * 2) == read_config(CONFIG)
    (message,) = caplog.messages
    assert [message.count(x.lstrip("+").partition("=")[0]) for x in idle] == [1] * 5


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
        ("actor_rollout_ref.rollout.multi_turn.enable=true", "multi-turn rollouts and tools are"),
        ("actor_rollout_ref.rollout.multi_turn.tool_config_path=t.yaml", "and tools are not"),
        ("data.image_key=pictures", "images, videos and audio are not supported"),
        ("reward_model.enable=True", "reward models and sandboxes are not supported"),
        ("actor_rollout_ref.actor.policy_loss.loss_mode=gspo", "other policy losses are not"),
        (f"{OVERRIDE}.moe_aux_loss_coeff=0.1", "moe_aux_loss_coeff is unknown or not supported"),
        ("actor_rollout_ref.rollout.response_length=2", "must equal data.max_response_length"),
        ("actor_rollout_ref.rollout.max_model_len=6", "(7 tokens)"),
        ("critic.enable=False", "critic just when adv_estimator is gae"),
        (f"{CORRECTION}.rollout_is_threshold=2_1", "'2_1' must be positive"),
        (f"{CORRECTION}.rollout_rs=token_k1", "rollout_rs_threshold needs one value"),
        (f"{CORRECTION}={{rollout_rs: seq_max_k1, rollout_rs_threshold: 2}}", "is none of"),
        (f"{CORRECTION}={{rollout_rs: token_k2, rollout_rs_threshold: '1_2'}}", "upper bound only"),
        (f"{CORRECTION}={{rollout_rs: token_k1, rollout_rs_threshold: 0.5}}", "reject every token"),
        (
            "reward_model={reward_manager: dapo, reward_kwargs.overlong_buffer_cfg.enable: true}",
            "needs max_resp_len",
        ),
        ("custom_reward_function.path=null", "row 1: there is no built-in reward for"),
        ("custom_reward_function.path=absent.py", "absent.py is not a file"),
        ("data.max_prompt_length=3", "train.parquet, row 1: prompt has 4 tokens, over data.max_"),
        ("data={max_prompt_length: 3, filter_overlong_prompts: true}", "every prompt is over"),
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
    with pytest.raises(InputError, match=r"(?s)data\.train_files.*model\.path"):
        read_config(None)
    (tmp_path / "twice.yaml").write_text(CONFIG.read_text() + "data:\n  shuffle: false\n")
    with pytest.raises(InputError, match="data is repeated"):
        read_config(tmp_path / "twice.yaml")


@pytest.fixture
def tokenizer(demo):
    return AutoTokenizer.from_pretrained(read_config(CONFIG, demo).actor_rollout_ref.model.path)


@pytest.fixture
def read(tokenizer, tmp_path):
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


def test_a_message_that_the_template_would_drop_is_refused(read, tokenizer):
    tokenizer.chat_template = "{% for x in messages if x.role is lower %}{{x.content}}{% endfor %}="
    assert read(ROW | {"prompt": [{"role": "judge", "content": "4"}]})[0].tokens == [4, 10]
    with pytest.raises(InputError, match="line 1: prompt: the chat template drops the role 'User'"):
        read(ROW | {"prompt": [{"role": "User", "content": "4"}]})


def test_filtering(read):
    kept = read(ROW, ROW | {"prompt": "1"}, max_prompt_length=3, filter_overlong_prompts=True)
    assert [prompt.tokens for prompt in kept] == [[1]]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (ROW | {"prompt": "1234567"}, "prompt has 7 tokens"),
        (ROW | {"prompt": ""}, "prompt is empty"),
        (ROW | {"prompt": [{"role": "user"}]}, "prompt must be text or a list"),
        (ROW | {"reward_model": {}}, "reward_model.ground_truth is missing"),
        (ROW | {"images": ["a.png"]}, "images: only text"),
        (ROW | {"agent_name": "tool_agent"}, "agent_name: multi-turn rollouts and tools"),
        (ROW | {"extra_info": {"need_tools_kwargs": True}}, "extra_info.need_tools_kwargs: "),
        (ROW | {"extra_info": "text"}, "extra_info must be a mapping"),
        (ROW | {"prompt": []}, "prompt is empty"),
        (ROW | {"prompt": [{"role": "user", "content": ""}]}, "prompt is empty"),
        (ROW | {"data_source": float("nan")}, "data_source is missing"),
        (json.dumps(ROW | {"prompt": "\ud800"}), "'utf-8' codec can't encode"),
        ([], "a row must be a mapping"),
        ("{broken", "Expecting"),
    ],
)
def test_a_bad_row_is_named(row, message, read):
    with pytest.raises(InputError, match=rf"rows\.jsonl, line 2: {message}"):
        read(ROW, row, max_prompt_length=6)


def save(path, rows):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.name.startswith("list"):
        path.write_text(json.dumps(rows, indent=1, ensure_ascii=False), encoding="utf-8")
    else:
        path.write_text("".join(json.dumps(x, ensure_ascii=False) + "\n" for x in rows), "utf-8")
    return path


def contents(path, tokenizer):
    prompts = read_prompts([str(path)], tokenizer, Data(train_files="x"))
    return [(x.tokens, x.data_source, x.ground_truth) for x in prompts]


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_rows_however_it_was_saved(name, tokenizer, tmp_path):
    numbers = [str(number) for number in range(1100)]  # More than are read or tokenised at once.
    path = save(tmp_path / name, [ROW | {"prompt": x, "data_source": f"数{x}"} for x in numbers])
    expected = [(list(map(int, x)), f"数{x}", "é\u2028") for x in numbers]
    assert contents(path, tokenizer) == expected
    if name != "a.parquet":
        text = "\n" + path.read_text("utf-8").replace("\n", "\n \n")
        path.write_text(text, encoding="utf-8-sig", newline="\r\n")
        assert contents(path, tokenizer) == expected


@pytest.mark.parametrize("name", FORMATS)
def test_a_missing_column_and_an_empty_file_are_named(name, tokenizer, tmp_path):
    path = save(tmp_path / name, [{"question": "1", "data_source": "d"}])
    missing = rf"{name}, (row|line) 1: prompt is missing \(columns: question, data_source\)"
    with pytest.raises(InputError, match=missing):
        contents(path, tokenizer)
    for empty in (lambda: save(path, []), lambda: path.write_bytes(b"")):
        empty()
        with pytest.raises(InputError, match=f"{name} has no rows"):
            contents(path, tokenizer)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.parquet", b"PAR1 and no more", r"Cannot read .*a\.parquet: "),
        ("a.json", b'[\n{"prompt": }]', r"Cannot read .*a\.json: .* line 2"),
        ("a.jsonl", b'\n{"prompt": "\xe9"}', r"a\.jsonl, line 2: 'utf-8' codec"),
        ("a.jsonl", b'{"a":' * 100_000, r"a\.jsonl, line 1: "),
        ("a.csv", b"prompt", r"a\.csv: a data file must end in one of \.parquet, "),
    ],
    ids=["parquet", "json", "latin-1", "nesting", "suffix"],
)
def test_an_unreadable_file_is_named(name, content, message, tokenizer, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        contents(tmp_path / name, tokenizer)


def test_the_limits_on_rows_and_prompts(read):
    assert read(ROW | {"extra_info": {"tests": "x" * 63 * 2**20}})
    with pytest.raises(InputError, match="line 1: the row is over the limit of 64 MiB"):
        read(ROW | {"extra_info": {"tests": "x" * 64 * 2**20}})
    with pytest.raises(InputError, match="line 1: prompt is over the limit of 4 MiB"):
        read(ROW | {"prompt": "é" * (2 * 2**20 + 1)}, truncation="left")


def test_at_most_so_many_samples():
    def chosen(limit, shuffle):
        return at_most(limit, list(range(50)), Data(train_files="x", shuffle=shuffle), seed=1)

    assert chosen(3, False) == [0, 1, 2] != chosen(3, True) == chosen(3, True)
    assert chosen(-1, True) == chosen(60, True) == list(range(50))


@pytest.mark.parametrize("section", ["custom_reward_function", "reward.custom_reward_function"])
def test_reward_kwargs_arrive_as_written(section):
    texts = {"a": "False", "b": "1e-3", "c": "no", "d": "12:30", "e": "####", "f": "007", "g": "-2"}
    texts["h"] = "{gpt-3.5: 1e2, 2: {}}"
    config = read_config(CONFIG, [f"+{section}.reward_kwargs.{k}={v}" for k, v in texts.items()])
    expected = texts | {"a": False, "b": 0.001, "g": -2, "h": {"gpt-3.5": 100.0, 2: {}}}
    assert config.reward.custom_reward_function.reward_kwargs == expected


@pytest.mark.parametrize("file", ["tokenizer.json", "generation_config.json", "config.json"])
def test_a_broken_model_file_is_a_message(file, demo, tmp_path, capsys):
    model = shutil.copytree(read_config(CONFIG, demo).actor_rollout_ref.model.path, tmp_path / "m")
    (model / file).write_text("{")
    assert main(["train", str(CONFIG), *demo, f"actor_rollout_ref.model.path={model}"]) == 2
    assert "Cannot read" in capsys.readouterr().err


def test_a_long_first_override_is_not_taken_for_a_file(capsys):
    assert main(["train", f"trainer.experiment_name={'x' * 300}"]) == 2
    assert "data.train_files: Field required" in capsys.readouterr().err


def test_a_critic_with_another_vocabulary_is_refused(demo, tmp_path, capsys):
    model = shutil.copytree(read_config(CONFIG, demo).actor_rollout_ref.model.path, tmp_path / "m")
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"1": 2, "2": 1}
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert main(["train", str(CONFIG), *demo, f"critic.model.path={model}"]) == 2
    assert "has another vocabulary than the actor" in capsys.readouterr().err
