"""Turns a GSM8K file (parquet or JSON Lines, with `question` and `answer`) into verl's rows."""

import argparse
from pathlib import Path

import pyarrow
import pyarrow.json
import pyarrow.parquet

INSTRUCTION = 'Work through it, then give the final number on a line of its own, after "####".'


def make_row(index: int, problem: dict[str, str]) -> dict[str, object]:
    return {
        "data_source": "openai/gsm8k",
        "prompt": [{"role": "user", "content": f"{problem['question']}\n{INSTRUCTION}"}],
        "reward_model": {
            "style": "rule",
            "ground_truth": problem["answer"].split("####")[1].strip(),
        },
        "extra_info": {"index": index},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path, help="the parquet file to write")
    args = parser.parse_args()

    is_parquet = args.source.suffix == ".parquet"
    problems = (pyarrow.parquet.read_table if is_parquet else pyarrow.json.read_json)(args.source)
    rows = [make_row(*pair) for pair in enumerate(problems.to_pylist())]
    args.target.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), args.target)
    print(f"{args.target}: {len(rows)} rows")


if __name__ == "__main__":
    main()
