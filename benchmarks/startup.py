"""Time and memory that a job's checks take on the driver, as its data grows tenfold."""

import argparse
import random
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pyarrow
import pyarrow.parquet


def write_rows(path: Path, count: int) -> None:
    """Chats of 100 words."""
    chance = random.Random(0)
    words = "a farmer sells 12 eggs each day for $3 and buys 45 more so how many are left".split()  # noqa: SIM905
    rows = [
        {
            "data_source": "openai/gsm8k",
            "prompt": [{"role": "user", "content": " ".join(chance.choices(words, k=100))}],
            "reward_model": {"style": "rule", "ground_truth": str(index)},
            "extra_info": {"index": index},
        }
        for index in range(count)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)


def start(model: str, path: Path) -> tuple[float, float]:
    """Seconds, imports included, and this process's peak MiB."""
    began = time.perf_counter()
    from mcore_trainer.config import read_config
    from mcore_trainer.train import Job

    settings = [f"actor_rollout_ref.model.path={model}", f"data.train_files={path}"]
    Job(read_config(None, settings)).rewards.close()
    return time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, nargs="+", default=[2_000, 20_000, 200_000])
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh,
    ):
        path = Path(folder, "rows.parquet")
        for count in args.rows:
            fresh.submit(write_rows, path, count).result()
            seconds, peak = fresh.submit(start, args.model, path).result()
            print(f"{count:>9,} rows: {seconds:6.1f} s, {peak:6.0f} MiB")


if __name__ == "__main__":
    main()
