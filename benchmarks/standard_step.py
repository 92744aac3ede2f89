"""Times the standard GRPO step through `mcore-trainer train` and TRL, and runs `update.py`.

Qwen3-0.6B's shape with random weights, in bf16: 32 prompts x 8 samples, 128 prompt and 256 new
tokens, one mini-batch, no KL. Needs a GPU, and `pip install trl` for the peer. It takes about seven
minutes; each result is printed when it is in, and a table comes last.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import torch
import workload

import mcore_compat

HERE = Path(__file__).parent
WARM_UP_STEPS = 2


def time_ours(folder: Path, steps: int, use_te: bool, overrides: list[str]) -> dict[str, float]:
    """The median of each metric over the steps after warm-up."""
    run = folder / f"run-te-{use_te}"
    settings = {
        "data.train_files": folder / "prompts.jsonl",
        "data.train_batch_size": workload.PROMPTS,
        "data.max_prompt_length": workload.PROMPT_TOKENS,
        "data.max_response_length": workload.NEW_TOKENS,
        "algorithm.adv_estimator": "grpo",
        "actor_rollout_ref.model.path": folder / "model",
        "actor_rollout_ref.actor.ppo_mini_batch_size": workload.PROMPTS,
        "actor_rollout_ref.rollout.n": workload.SAMPLES,
        "actor_rollout_ref.rollout.ignore_eos": True,
        "reward.custom_reward_function.path": HERE / "workload.py",
        "trainer.n_gpus_per_node": 1,
        "trainer.total_training_steps": WARM_UP_STEPS + steps,
        "trainer.default_local_dir": run,
    }
    environment = dict(os.environ)
    if not use_te:  # mcore would take its optimizer from it, so the import itself has to fail.
        (folder / "shadow").mkdir()
        (folder / "shadow/transformer_engine.py").write_text("raise ModuleNotFoundError")
        paths = [str(folder / "shadow"), environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    command = [sys.executable, "-m", "mcore_trainer", "train"]
    command += [f"{key}={value}" for key, value in settings.items()]
    subprocess.run([*command, *overrides], check=True, env=environment)
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    for row in rows:
        if row["response_length/min"] != row["response_length/max"] or not row["actor/grad_norm"]:
            raise RuntimeError(f"This step did less than the full work: {row}")
    medians = {name: median(row[name] for row in rows[WARM_UP_STEPS:]) for name in rows[0]}
    print(f"Ours, Transformer Engine {use_te}: {medians}", flush=True)
    return medians


def time_trl(folder: Path, steps: int, micro_batch: int) -> float:
    result = folder / "trl.json"
    command = [sys.executable, HERE / "trl_peer.py", folder, result, str(steps), str(micro_batch)]
    subprocess.run(command, check=True)
    seconds = json.loads(result.read_text())
    print(f"TRL, micro-batches of {micro_batch}: {seconds}", flush=True)
    return median(seconds)


def stock_bound(folder: Path) -> float:
    subprocess.run([sys.executable, HERE / "update.py", result := folder / "bound"], check=True)
    return json.loads(result.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5, help="timed steps of ours")
    parser.add_argument("--trl-steps", type=int, default=2, help="timed steps of TRL")
    parser.add_argument("--trl-micro-batches", type=int, nargs="*", default=[32, 64])
    parser.add_argument("--override", action="append", default=[], help="key=value for ours")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        workload.prepare(folder)
        modes = [True, False] if mcore_compat.has_te() else [False]
        ours = {te: time_ours(folder, args.steps, te, args.override) for te in modes}
        bound = stock_bound(folder) if mcore_compat.has_te() else None
        trl = {size: time_trl(folder, args.trl_steps, size) for size in args.trl_micro_batches}

    print(f"\n{torch.cuda.get_device_name()}; {mcore_compat.installed()}\n")
    print("| Trainer | Step | Rollout | Update | To TRL | To the stock bound | Log-prob gap |")
    print("|---|---|---|---|---|---|---|")
    for size, seconds in trl.items():
        print(f"| TRL, micro-batches of {size} | {seconds:.2f} s | | | | | |")
    for te, row in ours.items():
        times = [f"{row[f'timing_s/{x}']:.2f} s" for x in ("step", "gen", "update_actor")]
        ratio = f"{min(trl.values()) / row['timing_s/step']:.1f}x" if trl else ""
        to_bound = f"{bound / row['timing_s/step']:.1f}x" if bound else ""
        gaps = [f"{row[f'training/rollout_log_probs_diff_{x}']:.4f}" for x in ("mean", "max")]
        name = f"Ours, {'with' if te else 'without'} Transformer Engine"
        print("|", " | ".join([name, *times, ratio, to_bound, ", ".join(gaps)]), "|")


if __name__ == "__main__":
    main()
