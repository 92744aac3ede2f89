"""Times the standard step through `mcore-trainer train`, and its peers and floors, in one run.

Qwen3-0.6B's shape with random weights, in bf16: 32 prompts x 8 samples, 128 prompt and 256 new
tokens, one mini-batch. Needs a GPU, Transformer Engine and TRL. It takes about six minutes; each
result is printed when it is in, and a table comes last. The stock bound is a rollout at its floor,
and then stock's scoring passes and updates, with no optimizer.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import torch
import workload

import mcore_compat

HERE = Path(__file__).parent
WARM_UP_STEPS = 2
GRPO = {"algorithm.adv_estimator": "grpo"}
PPO = {
    "algorithm.adv_estimator": "gae",
    "actor_rollout_ref.actor.use_kl_loss": True,
    "critic.ppo_mini_batch_size": workload.PROMPTS,
}
Row = dict[str, float]


def time_ours(folder: Path, name: str, steps: int, changes: dict[str, Any], te: bool = True) -> Row:
    """The median of each metric over the steps after warm-up, and the seconds to the first."""
    log = folder / name / "metrics.jsonl"
    settings = changes | {
        "data.train_files": folder / "prompts.jsonl",
        "data.train_batch_size": workload.PROMPTS,
        "data.max_prompt_length": workload.PROMPT_TOKENS,
        "data.max_response_length": workload.NEW_TOKENS,
        "actor_rollout_ref.model.path": folder / "model",
        "actor_rollout_ref.actor.ppo_mini_batch_size": workload.PROMPTS,
        "actor_rollout_ref.rollout.n": workload.SAMPLES,
        "actor_rollout_ref.rollout.ignore_eos": True,
        "reward.custom_reward_function.path": HERE / "reward.py",
        "trainer.n_gpus_per_node": 1,
        "trainer.total_training_steps": WARM_UP_STEPS + steps,
        "trainer.default_local_dir": log.parent,
    }
    environment = dict(os.environ)
    if not te:  # mcore would take its optimizer from it, so the import itself has to fail.
        (folder / "shadow").mkdir()
        (folder / "shadow/transformer_engine.py").write_text("raise ModuleNotFoundError")
        paths = [str(folder / "shadow"), environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    command = [sys.executable, "-m", "mcore_trainer", "train"]
    command += [f"{key}={value}" for key, value in settings.items()]
    start = time.perf_counter()
    with subprocess.Popen(command, env=environment) as job:
        while job.poll() is None and not (log.exists() and log.stat().st_size):
            time.sleep(0.1)
        first_step = time.perf_counter() - start
    if job.returncode:
        raise subprocess.CalledProcessError(job.returncode, command)
    rows = [json.loads(line) for line in log.read_text().splitlines()]
    for row in rows:
        if row["response_length/min"] != row["response_length/max"] or not row["actor/grad_norm"]:
            raise RuntimeError(f"This step did less than the full work: {row}")
        if not row["training/rollout_log_probs_diff_mean"] < 0.02:
            raise RuntimeError(f"The sampler and the learner disagree: {row}")
    medians = {key: median(row[key] for row in rows[WARM_UP_STEPS:]) for key in rows[0]}
    result = {key.removeprefix("timing_s/"): x for key, x in medians.items() if "timing_s" in key}
    result |= {f"gap {x}": medians[f"training/rollout_log_probs_diff_{x}"] for x in ("mean", "max")}
    result |= {"first step's end": first_step, "first step": rows[0]["timing_s/step"]}
    print(f"\n{name}:", {key: round(x, 4) for key, x in result.items()}, flush=True)
    return result


def from_script(folder: Path, script: str, *args: object) -> Any:
    result = folder / "result.json"
    subprocess.run([sys.executable, HERE / script, result, *map(str, args)], check=True)
    return json.loads(result.read_text())


def rows(ours: dict[str, Row], trl: float, passes: dict[str, Any]) -> Iterator[tuple[str, ...]]:
    def against(work: str, seconds: float, peer: str, theirs: float) -> tuple[str, ...]:
        return work, f"{seconds:.3f} s", f"{peer}: {theirs:.3f} s", f"{theirs / seconds:.2f}x"

    def above(work: str, seconds: float, floor: float) -> tuple[str, ...]:
        return work, f"{seconds:.3f} s", f"Floor: {floor:.3f} s", f"{seconds / floor:.2f} times it"

    grpo, floor, (update, memory) = ours["GRPO"], passes["rollout floor"], passes["ours"][1]
    critic = sum(seconds for seconds, _ in passes["values"])
    yield against("Standard step", grpo["step"], "TRL", trl)
    yield against("The same without TE", ours["GRPO without TE"]["step"], "TRL", trl)
    yield above("Its rollout, against every sample's cache", grpo["gen"], floor)
    yield above(
        "Its rollout, against each prompt's cache once", grpo["gen"], passes["shared floor"]
    )
    yield above(f"Its forward and backward, {memory:.1f} GiB", update, passes["matmul floor"])
    for head, name in {"fp32_logits": "fp32 logits", "fused_loss": "fused loss"}.items():
        (scoring, _), (stock, used) = passes[head]
        bound = floor + scoring + stock
        yield against("Its forward and backward", update, f"Stock, {name}, {used:.1f} GiB", stock)
        yield against("Standard step", grpo["step"], f"Stock bound, {name}", bound)
        yield against(
            "PPO step", ours["PPO"]["step"], f"Stock bound, {name}", bound + scoring + critic
        )
    (plain, used), (fused, memory) = passes["log-probs"]
    yield against(f"Log-probs, {memory:.1f} GiB", fused, f"fp32 logits, {used:.1f} GiB", plain)
    outside = grpo["step"] - grpo["workers"]
    yield "Ray, driver and rewards", f"{outside:.3f} s", "", f"{outside / grpo['step']:.1%}"
    yield "Command to the first step's end", f"""{grpo["first step's end"]:.1f} s""", "", ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5, help="timed steps of ours")
    parser.add_argument("--trl-steps", type=int, default=2, help="timed steps of TRL")
    parser.add_argument("--trl-micro-batches", type=int, nargs="+", default=[32, 64])
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        workload.prepare(folder := Path(scratch))
        ours = {  # The first run warms the caches for the second.
            "PPO": time_ours(folder, "PPO", args.steps, PPO),
            "GRPO": time_ours(folder, "GRPO", args.steps, GRPO),
            "GRPO without TE": time_ours(folder, "GRPO without TE", args.steps, GRPO, te=False),
        }
        trl = min(
            median(from_script(folder, "trl_peer.py", folder, args.trl_steps, size))
            for size in args.trl_micro_batches
        )
        passes = from_script(folder, "standard_passes.py")
    print(f"\n{torch.cuda.get_device_name()}; {mcore_compat.installed()}\n")
    print("| Work | Ours | Against | Ratio |\n|---|---|---|---|")
    for row in rows(ours, trl, passes):
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
