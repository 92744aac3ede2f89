"""Data files."""

import json
import shutil

import pandas
import pyarrow.parquet
import pytest
from tokenizers import processors
from transformers import AutoTokenizer

from mcore_trainer.cli import main
from mcore_trainer.config import read_config
from mcore_trainer.config.schema import Data
from mcore_trainer.data import at_most, read_prompts
from mcore_trainer.errors import InputError
from support.jobs import DEMO

CONFIG = DEMO / "config.yaml"
FORMATS = ["a.parquet", "a.jsonl", "list.json", "lines.json", "list.jsonl"]
ROW = {"data_source": "d", "prompt": "123456", "reward_model": {"ground_truth": "é\u2028"}}


def user(content):
    return [{"role": "user", "content": content}]


CHAT = user("42")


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
        (ROW | {"prompt": str(CHAT)}, "prompt looks like a chat stored as text, but is not JSON"),
        (ROW | {"prompt": json.dumps(CHAT)[:-3]}, "prompt looks like a chat stored as text"),
        (ROW | {"prompt": '[{"from": "human", "value": "4"}]'}, "prompt must be text or a list"),
        (ROW | {"prompt": user([{"type": "image"}])}, "prompt: only text .* of type 'image'"),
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


@pytest.mark.parametrize(
    "prompt",
    [
        json.dumps(CHAT),
        " " + json.dumps(CHAT, indent=1, sort_keys=True) + "\n",
        json.dumps(CHAT[0]),
        user([{"type": "text", "text": "4", "image": None}, {"type": "text", "text": "2"}]),
        json.dumps(user([{"type": "text", "text": "42"}])),
    ],
)
def test_a_chat_is_a_chat_however_it_is_stored(prompt, read):
    assert read(ROW | {"prompt": prompt})[0].tokens == [4, 2, 10]


@pytest.mark.parametrize("prompt", ['{"role": 4}', '[{"a": 4}]', "{4}", json.dumps(user("")) + "4"])
def test_a_text_with_json_in_it_stays_text(prompt, read):
    assert read(ROW | {"prompt": prompt})[0].tokens == [4]  # A chat would end in 10.


def test_columns_of_mappings_may_be_json_text(read):
    texts = {"reward_model": '{"ground_truth": "[1]"}', "extra_info": '{"a": 1}', "tools": "[]"}
    (prompt,) = read(ROW | texts)
    assert (prompt.ground_truth, prompt.extra_info) == ("[1]", {"a": 1})


@pytest.mark.parametrize("adds_bos", [True, False])
def test_a_plain_prompt_has_one_bos_token(adds_bos, read, tokenizer):
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    bos = tokenizer.bos_token_id
    if adds_bos:
        template = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", bos)])
        tokenizer.backend_tokenizer.post_processor = template
    prompts = read(*(ROW | {"prompt": x} for x in ("<s>11", "11", "<s><s>1")))
    assert [x.tokens for x in prompts] == [[bos, 1, 1], [bos] * adds_bos + [1, 1], [bos, bos, 1]]


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
def test_the_gaps_that_pandas_leaves_are_gaps(name, tokenizer, tmp_path):
    optional = ["images", "videos", "audios", "tools", "agent_name", "extra_info"]
    rows = pandas.DataFrame([ROW]).reindex(columns=[*ROW, *optional]).to_dict("records")
    assert contents(save(tmp_path / name, rows), tokenizer) == [
        ([1, 2, 3, 4, 5, 6], "d", "é\u2028")
    ]


def test_json_columns_read_as_the_datasets_library_reads_them(tokenizer, tmp_path):
    import datasets

    truths = ["Paris", 18, ["a", 1], {"b": None}, 'say "é"']
    chats = [CHAT, [CHAT[0] | {"name": "x"}], user([{"type": "text", "text": "42"}]), CHAT, CHAT]
    extras = [{"index": 0}, {"tests": [1, "a"]}, None, {}, {"index": "x"}]
    rows = [
        ROW | {"prompt": chat, "reward_model": {"ground_truth": truth}, "extra_info": extra}
        for chat, truth, extra in zip(chats, truths, extras, strict=True)
    ]
    dataset = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
    dataset.to_parquet(path := tmp_path / "a.parquet")
    assert "arrow.json" in str(pyarrow.parquet.read_schema(path))
    prompts = read_prompts([str(path)], tokenizer, Data(train_files="x"))
    assert [x.ground_truth for x in prompts] == [x["reward_model"]["ground_truth"] for x in dataset]
    assert [x.ground_truth for x in prompts] == truths
    assert [x.extra_info for x in prompts] == [x or {} for x in extras]
    assert [x.tokens for x in prompts] == [[4, 2, 10]] * 5


def test_a_parquet_map_is_a_mapping(tokenizer, tmp_path):
    column = pyarrow.array([{"a": 1}], pyarrow.map_(pyarrow.string(), pyarrow.int64()))
    table = pyarrow.Table.from_pylist([ROW]).append_column("extra_info", column)
    pyarrow.parquet.write_table(table, path := tmp_path / "a.parquet")
    assert read_prompts([str(path)], tokenizer, Data(train_files="x"))[0].extra_info == {"a": 1}


@pytest.fixture
def shards(tmp_path):
    (folder := tmp_path / "set/data").mkdir(parents=True)
    for number in (2, 0, 1):
        save(folder / f"train-{number}.parquet", [ROW | {"prompt": str(number)}])
    save(folder / "train-3.parquet", [])
    for name in ("README.md", "dataset_info.json", "_SUCCESS", ".train-0.parquet.crc"):
        (folder / name).write_text("{}")
    return folder


@pytest.mark.parametrize("entry", ["set", "set/data/", "set/data/*", "**/train-?.parquet", "s*"])
def test_a_folder_or_glob_gives_its_shards_in_order(entry, shards, tokenizer, tmp_path):
    assert [x[0] for x in contents(f"{tmp_path}/{entry}", tokenizer)] == [[0], [1], [2]]


def test_linked_folders_are_read_and_no_shard_twice(shards, tokenizer, tmp_path):
    (folder := tmp_path / "links").mkdir()
    for name in ("latest", "v1"):
        (folder / name).symlink_to(shards)
    assert [x[0] for x in contents(folder, tokenizer)] == [[0], [1], [2]]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("test-0.parquet", "more than one split: train-0.parquet and test-0.parquet"),
        ("train-0.jsonl", "both train-0.jsonl and train-0.parquet"),
        ("train-4.jsonl.gz", "train-4.jsonl.gz: a data file must end in"),
    ],
)
def test_a_folder_that_may_hold_other_rows_is_refused(name, message, shards, tokenizer):
    save(shards / name, [ROW])
    with pytest.raises(InputError, match=message):
        contents(shards, tokenizer)


def test_a_name_with_brackets_is_a_file_and_a_glob_needs_a_match(tokenizer, tmp_path):
    assert contents(save(tmp_path / "a[1].jsonl", [ROW]), tokenizer)
    with pytest.raises(InputError, match=r"\*\.parquet holds no file"):
        contents(tmp_path / "*.parquet", tokenizer)


@pytest.mark.parametrize("split", ["train", "val"])
@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("1<new>", "the prompt has the token '<new>'"),
        ("1" * 16, "the prompt has 16 tokens, which leaves no room"),
    ],
)
def test_a_prompt_that_the_model_cannot_take_is_named_at_the_start(
    split, prompt, message, demo, tokenizer, tmp_path, capsys
):
    model = shutil.copytree(tokenizer.name_or_path, tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 16}))
    tokenizer.add_tokens([f"<{x}>" for x in range(config["vocab_size"] - len(tokenizer))])
    tokenizer.add_tokens("<new>")
    tokenizer.save_pretrained(model)
    rows = save(
        tmp_path / "a.jsonl", [ROW | {"prompt": "1" * 15}] * 128 + [ROW | {"prompt": prompt}]
    )
    settings = [f"actor_rollout_ref.model.path={model}", f"data.{split}_files={rows}"]
    command = ["train", "--dry-run", str(CONFIG), *demo, "data.max_prompt_length=20", *settings]
    assert main(command) == 2
    assert f"a.jsonl, line 129: {message}" in capsys.readouterr().err
