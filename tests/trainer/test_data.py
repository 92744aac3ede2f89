"""Data files."""

import json

import pyarrow.parquet
import pytest
from transformers import AutoTokenizer

from mcore_trainer.config import read_config
from mcore_trainer.config.schema import Data
from mcore_trainer.data import at_most, read_prompts
from mcore_trainer.errors import InputError
from support.jobs import DEMO

CONFIG = DEMO / "config.yaml"
FORMATS = ["a.parquet", "a.jsonl", "list.json", "lines.json", "list.jsonl"]
ROW = {"data_source": "d", "prompt": "123456", "reward_model": {"ground_truth": "é\u2028"}}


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
