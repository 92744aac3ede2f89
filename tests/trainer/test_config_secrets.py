"""What is recorded of a config, and what its messages quote."""

import json
import traceback

import pytest
import yaml

from mcore_trainer.config import read_config
from mcore_trainer.errors import InputError
from support.jobs import DEMO

CONFIG = DEMO / "config.yaml"
KWARGS = "reward.custom_reward_function.reward_kwargs"
TEMPLATE = "data.apply_chat_template_kwargs"
SECRET, PIN = "sk-hunter2", "918273645"


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("API_KEY", SECRET)
    monkeypatch.setenv("PIN", PIN)
    monkeypatch.setenv("ARGUMENTS", f"{{pin: {PIN}}}")
    monkeypatch.delenv("UNSET", raising=False)


def saved(config, folder):
    (path := folder / "resolved_config.yaml").write_text(yaml.safe_dump(config.recorded()))
    return path


@pytest.mark.parametrize(
    ("text", "value", "recorded"),
    [
        ("${oc.env:API_KEY}", SECRET, "${oc.env:API_KEY}"),
        ("[1,{a:${oc.env:API_KEY}}]", [1, {"a": SECRET}], [1, {"a": "${oc.env:API_KEY}"}]),
        ("'${oc.decode:${oc.env:PIN}}'", int(PIN), "${oc.decode:${oc.env:PIN}}"),
        ("${.pin}", int(PIN), "${.pin}"),
        (f"${{oc.env:UNSET,{SECRET}}}", SECRET, "${oc.env:UNSET,???}"),
        (f"me:{SECRET}@${{oc.env:PIN}}", f"me:{SECRET}@{PIN}", "???"),
        (SECRET, SECRET, "???"),
        ("${data.max_response_length}", 3, 3),
    ],
)
def test_a_reward_gets_its_secrets_and_the_record_does_not(text, value, recorded):
    pin = f"+{KWARGS}.pin='${{oc.decode:${{oc.env:PIN}}}}'"
    config = read_config(CONFIG, [pin, f"+{KWARGS}.key={text}"])
    assert config.reward.custom_reward_function.reward_kwargs["key"] == value
    record = config.recorded()
    assert record["reward"]["custom_reward_function"]["reward_kwargs"]["key"] == recorded
    assert [x for x in (SECRET, PIN) if x in json.dumps(record) + repr(config)] == []


@pytest.mark.parametrize(
    "override",
    [
        f"{KWARGS}='${{oc.decode:${{oc.env:ARGUMENTS}}}}'",
        "custom_reward_function='${oc.create:{reward_kwargs:${oc.decode:${oc.env:ARGUMENTS}}}}'",
        f"{TEMPLATE}.user=${{oc.env:PIN}}",
    ],
)
def test_other_ways_from_the_environment_to_an_argument_are_not_recorded(override):
    config = read_config(CONFIG, [override])
    assert PIN in json.dumps(config.model_dump())
    assert PIN not in json.dumps(config.recorded())


def test_the_record_reads_back_to_the_same_config(tmp_path):
    config = read_config(
        CONFIG,
        [
            *("trainer.experiment_name=1.10", "trainer.project_name=1e3", "data.val_files=[0123]"),
            r"trainer.rollout_data_dir='a\${b}\\\${c}\d'",
            "algorithm.rollout_correction.rollout_is_threshold=0.5_2",
            TEMPLATE + r"={a:'\${x}',b:no,c:'1.10',d:inf,e:{2:null}}",
            KWARGS + "={key:${oc.env:API_KEY},weights:[1,1e-9]}",
        ],
    )
    assert config.trainer.rollout_data_dir == r"a${b}\${c}\d"
    again = read_config(saved(config, tmp_path))
    assert (again.model_dump(), again.recorded()) == (config.model_dump(), config.recorded())


def test_withheld_values_are_asked_for_by_name(tmp_path):
    secrets = [f"{KWARGS}.key={SECRET}", f"{KWARGS}.urls=[a]", f"{KWARGS}.b=${{oc.env:UNSET,c}}"]
    config = read_config(CONFIG, [f"{KWARGS}.n=1", *secrets])
    path = saved(config, tmp_path)
    with pytest.raises(InputError, match=r"(?s)kwargs\.b: \?\?\?.*\.key: .*\.urls\.0: "):
        read_config(path)
    assert read_config(path, secrets).model_dump() == config.model_dump()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (f"{KWARGS}={SECRET}", "reward_kwargs: Input should be a valid dictionary"),
        (f"{KWARGS}={{key:'{SECRET}'", "reward_kwargs cannot be read"),
        (f"{KWARGS}.key='{SECRET}", "reward_kwargs.key cannot be read"),
        (f"{KWARGS}.key=a${{{SECRET}", "key: an interpolation is malformed"),
        (f"{KWARGS}.key=a${{{SECRET}}}", "key: its interpolation has no value"),
        (f"{KWARGS}.key=${{oc.env:UNSET}}", "key: Environment variable 'UNSET' not found"),
        (f"{KWARGS}.key=???", "key: ??? stands for"),
        (f"reward.reward_kwargs.key={SECRET}", "reward.reward_kwargs.key is unknown"),
        (f"reward.sandbox_fusion.url=https://{SECRET}@host", "sandboxes are not supported"),
        ("trainer.nnodes=${oc.env:API_KEY}", "(given by an environment variable)"),
        (SECRET, "Expected key=value as override 2."),
        (f'{KWARGS}:\n  key: "{SECRET}\n', "line 3: "),
        (f"{KWARGS}:\n  key: {SECRET}: x\n", "line 2: mapping values are not allowed"),
        (f"{KWARGS}:\n  key: *{SECRET}\n", "line 2: found undefined alias"),
        (f"{KWARGS}:\n  key: !{SECRET}\n", "line 2: could not determine a constructor"),
        (f"{KWARGS}: {{key:{SECRET}}}\n", "line 1: key: needs a space"),
    ],
)
def test_no_message_or_traceback_quotes_a_secret(setting, message, tmp_path, caplog):
    path, overrides = CONFIG, [f"actor_rollout_ref.rollout.engine_kwargs.api_key={SECRET}"]
    if "\n" in setting:
        (path := tmp_path / "job.yaml").write_text(setting)
    else:
        overrides.append(setting)
    with pytest.raises(InputError) as caught:
        read_config(path, overrides)
    assert message in str(caught.value)
    assert SECRET not in "".join(traceback.format_exception(caught.value)) + caplog.text
