"""Config files and overrides."""

import datetime
import math

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from mcore_trainer.cli import main
from mcore_trainer.config import read_config
from mcore_trainer.errors import InputError
from support.jobs import DEMO, run_python

CONFIG = DEMO / "config.yaml"
A = "actor_rollout_ref"
REQUIRED = ["data.train_files=a", f"{A}.model.path=b"]
CORRECTION = "algorithm.rollout_correction"
OVERRIDE = f"+{A}.actor.megatron.override_transformer_config"
TEMPLATE = "data.apply_chat_template_kwargs"


@pytest.fixture
def from_yaml(tmp_path):
    def from_yaml(text, *overrides):
        (tmp_path / "job.yaml").write_text(text, encoding="utf-8")
        return read_config(tmp_path / "job.yaml", [*REQUIRED, *overrides])

    return from_yaml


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
        ("logger: " + "[" * 17 + "]" * 17, "line 3: trainer.logger is nested more than 16 deep"),
        ("a: &a {b: *a}", "line 3: trainer.a.b.b.* is nested more than 16 deep"),
    ],
)
def test_a_bad_value_in_a_file_is_named_by_file_line_and_key(setting, message, demo, tmp_path):
    (tmp_path / "job.yaml").write_text(f"trainer:\n  total_epochs: 1\n  {setting}\n")
    with pytest.raises(InputError, match=rf"job\.yaml, {message}"):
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
        ("trainer.experiment_name=${now}", "trainer.experiment_name: Interpolation key 'now' not"),
        ("trainer.experiment_name=${a", "trainer.experiment_name: an interpolation is malformed"),
        ("trainer.experiment_name=${.experiment_name}", "trainer.experiment_name: "),
        (
            "trainer={project_name:'${.experiment_name}',experiment_name:'${.project_name}'}",
            "circle",
        ),
        ("trainer.experiment_name=on_${trainer.device}", "trainer.experiment_name: MissingMand"),
        ("trainer.experiment_name=???", "trainer.experiment_name: ??? stands for a value"),
        (f"{TEMPLATE}.a=" + "[" * 17 + "]" * 17, "is nested more than 16 deep"),
        ("trainer.save_freq=1,2", "trainer.save_freq: Input should be a valid integer"),
        (f"{TEMPLATE}={{a:1,b:é}}", "a: needs a space after the colon"),
        (f"actor@{A}.actor=dp_actor", "config groups are not supported"),
        ("~data/x", "~data/x: Hydra's config groups are not supported"),
        ("~data.x", "~data.x: there is no such config key"),
        ("~trainer.test_freq=21", "has another value"),
        ("data.val_files=[a", "The value of data.val_files cannot be read"),
        ("data.train_files=absent.parquet", "Cannot read absent.parquet"),
        ("data.train_batch_size=1024", "800 usable prompts, fewer than"),
        ("reward.custom_reward_function.name=absent", "has no function absent"),
    ],
)
def test_bad_settings_stop_the_command_with_a_message(override, message, demo, capsys):
    assert main(["train", "--dry-run", str(CONFIG), *demo, override]) == 2
    assert message in capsys.readouterr().err


def test_missing_and_repeated_keys_are_named(tmp_path):
    with pytest.raises(InputError, match=r"(?s)data\.train_files.*model\.path"):
        read_config(None)
    (tmp_path / "twice.yaml").write_text(CONFIG.read_text() + "data:\n  shuffle: false\n")
    with pytest.raises(InputError, match="data is repeated"):
        read_config(tmp_path / "twice.yaml")


@pytest.mark.parametrize("section", ["custom_reward_function", "reward.custom_reward_function"])
def test_reward_kwargs_arrive_as_written(section):
    texts = {"a": "False", "b": "1e-3", "c": "no", "d": "12:30", "e": "####", "f": "007", "g": "-2"}
    texts["h"] = "{gpt-3.5: 1e2, 2: {}}"
    config = read_config(CONFIG, [f"+{section}.reward_kwargs.{k}={v}" for k, v in texts.items()])
    expected = texts | {"a": False, "b": 0.001, "g": -2, "h": {"gpt-3.5": 100.0, 2: {}}}
    assert config.reward.custom_reward_function.reward_kwargs == expected


def test_a_long_first_override_is_not_taken_for_a_file(capsys):
    assert main(["train", f"trainer.experiment_name={'x' * 300}"]) == 2
    assert "data.train_files: Field required" in capsys.readouterr().err


@pytest.mark.parametrize(
    "text",
    [
        "{enable_thinking:false}",
        "{a:1,b:[x,2.5,null],c:{d:TRUE}}",
        "{a:no,b:[on,010,1:30,2024-01-01]}",
        "{a:1_000,b:.5,c:+3,d:Null,e:-inf}",
        r"{a:x\,y\ z,b:'it\'s'}",
        r'{a:"\boxed{}"}',
        "{a:float(1),b:str(2)}",
        "{gpt-3.5:1}",
    ],
)
def test_an_argument_means_what_it_means_to_hydra(text):
    expected = OverridesParser.create().parse_override(f"x={text}").value()
    config = read_config(CONFIG, [f"+{TEMPLATE}={text}"])
    assert repr(config.data.apply_chat_template_kwargs) == repr(expected)


def test_what_hydra_refuses_is_read_as_yaml():
    overrides = [f'{TEMPLATE}={{"thinking": false}}', "data.train_files=[~/a.json, 数.json, 1.10]"]
    data = read_config(CONFIG, overrides).data
    assert data.apply_chat_template_kwargs == {"thinking": False}
    assert data.train_files == ["~/a.json", "数.json", "1.10"]


@pytest.mark.parametrize(
    "name",
    ["1.10", "0123", "2024-02-30", "1e-6", "1_000", "0x1F", "12:30", "no", "True", "None", "a,b"],
)
def test_a_name_stays_as_typed_wherever_it_is_typed(name, from_yaml):
    configs = [
        from_yaml(f"trainer:\n  experiment_name: {name}\n"),
        from_yaml("", f"trainer.experiment_name={name}"),
        from_yaml("", f"trainer.experiment_name='{name}'"),
        from_yaml("", "trainer={experiment_name:" + name.replace(",", r"\,") + "}"),
        from_yaml(f"trainer:\n  project_name: &a {name}\n  experiment_name: *a\n"),
        from_yaml("", f"trainer.project_name={name}", "trainer.experiment_name=${.project_name}"),
    ]
    assert [x.trainer.experiment_name for x in configs] == [name] * len(configs)


@pytest.mark.parametrize("name", ["[v2]", "[test] run", "run(1)", "range(1,3)", "{a}", "é 実験"])
def test_a_name_is_never_a_list_or_a_call(name):
    assert read_config(CONFIG, [f"trainer.experiment_name={name}"]).trainer.experiment_name == name


def test_thresholds_keep_their_underscores_and_commas(from_yaml):
    typed = {"is_threshold": "0.5_2", "rs": "token_k1,seq_max_k2", "rs_threshold": "0.6_1.6,2.5"}
    lines = "".join(f"    rollout_{name}: {text}\n" for name, text in typed.items())
    for config in (
        from_yaml(f"algorithm:\n  rollout_correction:\n{lines}"),
        from_yaml("", *(f"{CORRECTION}.rollout_{name}={text}" for name, text in typed.items())),
    ):
        correction = config.algorithm.rollout_correction
        assert {name: getattr(correction, f"rollout_{name}") for name in typed} == typed
    config = from_yaml(f"{CORRECTION}: {{rollout_rs: token_k2, rollout_rs_threshold: .inf}}")
    assert config.algorithm.rollout_correction.criteria[0].high == math.inf


def test_none_turns_an_optional_setting_off(from_yaml):
    keys = ["trainer.rollout_data_dir", "data.val_files", "data.seed", f"{CORRECTION}.rollout_rs"]
    assert from_yaml("", *(f"{key}=None" for key in keys)) == from_yaml("")
    assert from_yaml("".join(f"{key}: None\n" for key in keys)) == from_yaml("")


def test_merges_may_be_chained(from_yaml):
    config = from_yaml("""
actor_rollout_ref:
  actor:
    megatron: &actor {<<: {param_offload: true, grad_offload: true}, grad_offload: false}
    optim: &optim
      <<: [{lr: 1e-4, min_lr: 1e-7}, {lr: 1, clip_grad: 2}]
      min_lr: 1e-8
critic:
  megatron: {<<: *actor, optimizer_offload: true}
  optim: {<<: *optim, clip_grad: 3}
""")
    assert list(config.critic.megatron.model_dump().values()) == [True, False, True]
    optim = config.critic.optim
    assert (optim.lr, optim.min_lr, optim.clip_grad) == (1e-4, 1e-8, 3)
    assert config.actor.optim.clip_grad == 2


def test_interpolations_see_overrides_defaults_and_older_names(from_yaml, monkeypatch):
    monkeypatch.setenv("ROOT", "/data")
    monkeypatch.setenv("SAMPLES", "4")
    years = {str(datetime.date.today().year)}
    config = from_yaml(
        """
critic:
  optim: ${actor_rollout_ref.actor.optim}
custom_reward_function:
  path: ${oc.env:ROOT}/reward.py
  reward_kwargs:
    limit: ${data.max_response_length}
    batch: ${critic.ppo_mini_batch_size}
    beside: ${custom_reward_function.path}
    year: ${now:%Y}
    plain: \\${x}
trainer:
  rollout_data_dir: ${trainer.default_local_dir}/rollouts
  experiment_name: lr${actor_rollout_ref.actor.optim.lr}
""",
        f"{A}.actor.optim.lr=3e-4",
        f"{A}.actor.ppo_mini_batch_size=64",
        f"{A}.rollout.n=${{oc.env:SAMPLES}}",
        f"{A}.rollout.name=${{only.verl.has.this}}",
        "data.val_files=[${oc.env:ROOT}/a.json,${oc.env:UNSET_IN_THIS_TEST,b}.json]",
    )
    arguments = config.reward.custom_reward_function.reward_kwargs
    assert arguments.pop("year") in years | {str(datetime.date.today().year)}
    assert arguments == {"limit": 512, "batch": 64, "beside": "/data/reward.py", "plain": "${x}"}
    assert config.trainer.rollout_data_dir == "checkpoints/verl_examples/lr0.0003/rollouts"
    assert (config.critic.optim.lr, config.rollout.n) == (3e-4, 4)
    assert config.data.val_files == ["/data/a.json", "b.json"]


def test_overrides_merge_into_mappings_index_lists_and_delete(from_yaml):
    config = from_yaml(
        f"{TEMPLATE}: {{a: 1, b: {{c: 2}}, d: 3}}\ndata.val_files: [x, y]\ntrainer.save_freq: 5",
        *(f"{TEMPLATE}={{b:{{e:4}}}}", f"~{TEMPLATE}.d=3", "data.val_files.1=1.10"),
        *("~trainer.save_freq", "~trainer.test_freq", f"~{A}.rollout.name"),
        "critic.optim.betas.1=0.95",
    )
    assert config.data.apply_chat_template_kwargs == {"a": 1, "b": {"c": 2, "e": 4}}
    assert config.data.val_files == ["x", "1.10"]
    assert (config.trainer.save_freq, config.critic.optim.betas) == (-1, (0.9, 0.95))


@pytest.mark.timeout(120)
@pytest.mark.parametrize(
    ("first", "level", "message"),
    [
        ("[x]", "[" + "*a{0}, " * 9 + "]", "over 20000 values"),
        ("{x: 1}", "{{<<: [" + "*a{0}, " * 9 + "], y{0}: *a{0}}}", "over 20000 values"),
        ("x", "'" + "${{.a{0}}}" * 9 + "'", "expands to over 65536 characters"),
    ],
    ids=["aliases", "merges", "interpolations"],
)
def test_a_small_file_that_expands_without_end_is_refused(first, level, message, from_yaml):
    levels = "".join(f"  a{n + 1}: &a{n + 1} {level.format(n)}\n" for n in range(11))
    with pytest.raises(InputError, match=message):
        from_yaml(f"{TEMPLATE}:\n  a0: &a0 {first}\n{levels}")


@pytest.mark.parametrize(
    "key",
    [
        *("data.train_files", "data.val_files", f"{A}.model.path", "critic.model.path"),
        *("reward.custom_reward_function.path", "trainer.default_local_dir"),
        *(f"trainer.{x}" for x in ("rollout_data_dir", "validation_data_dir", "resume_from_path")),
    ],
)
def test_a_path_in_the_home_of_no_user_is_named(key):
    with pytest.raises(InputError, match=f"{key}.*no known user.*~data/x"):
        read_config(CONFIG, [f"{key}=~data/x"])


def test_workers_import_the_schema_without_the_parsers():
    code = "import sys, mcore_trainer.config; print({'hydra', 'omegaconf'} & set(sys.modules))"
    assert run_python(code) == "set()"
