"""The `mcore-trainer` command."""

from __future__ import annotations

import argparse
import gc
import logging
import os
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from .console import lossy_console
from .disk import absolute
from .errors import InputError, JobError
from .signals import Interrupted, interruptible

logger = logging.getLogger("mcore_trainer")
_GC_THRESHOLD = 100_000  # At the usual 700, collections slow the imports.


def _is_config_file(argument: str) -> bool:
    """An override has `=`, or else is Hydra's `~key`."""
    is_override = "=" in argument or (argument.startswith("~") and "/" not in argument)
    # Path.is_file would raise for an override that is longer than a file name may be.
    return not is_override or os.path.isfile(argument)  # noqa: PTH113


def _train(args: argparse.Namespace) -> None:
    from .config import read_config

    settings = args.settings
    has_file = settings and _is_config_file(settings[0])
    config = read_config(settings.pop(0) if has_file else None, settings)
    gc.set_threshold(_GC_THRESHOLD)
    import torch

    from .train import Job

    torch.set_num_threads(1)  # The driver's tensors are too small to repay waking more.
    job = Job(config)
    if args.dry_run:
        from .dry_run import dry_run

        print(dry_run(job))
    else:
        job.run()


def _export(args: argparse.Namespace) -> None:
    from .export import export
    from .run_folder import find_checkpoint

    checkpoint = find_checkpoint(args.run_dir)
    export(checkpoint, absolute(args.out_dir), fp8=args.fp8)
    logger.info("Exported %s to %s", checkpoint.path, args.out_dir)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="mcore-trainer", description="PPO on Megatron-Core.")
    commands = parser.add_subparsers(required=True, dest="command")
    train = commands.add_parser(
        "train", usage="%(prog)s [--dry-run] [CONFIG.yaml] [key=value ...]", help="run PPO or GRPO"
    )
    train.add_argument("settings", nargs="*", help="a config file, then overrides; verl's keys")
    train.add_argument(
        "--dry-run",
        action="store_true",
        help="check the config, data and reward function, and estimate memory; take no GPU",
    )
    train.set_defaults(run=_train)
    export = commands.add_parser("export", help="write a run's actor in transformers' format")
    export.add_argument("run_dir", type=Path, help="a run's folder, or one global_step_N in it")
    export.add_argument("out_dir", type=Path, help="a new or empty folder")
    precision = export.add_mutually_exclusive_group()
    precision.add_argument("--full-precision", action="store_true", help="the default")
    precision.add_argument(
        "--fp8", action="store_true", help="round an FP8 model back to FP8, losing small updates"
    )
    export.set_defaults(run=_export)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args, rest = parser.parse_known_args(argv)  # argparse ends a list of settings at an option.
    if rest and (args.command != "train" or any(x.startswith("-") for x in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        args.settings += rest
    with lossy_console():
        return _run(args)


def _run(args: argparse.Namespace) -> int:
    logger.addHandler(handler := logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False  # mcore and Ray may give the root logger handlers of their own.
    try:
        if missing := [x for x in ("torch", "ray", "pydantic", "transformers") if not find_spec(x)]:
            raise InputError(
                f"{missing[0]} is missing; install mcore-compat with its trainer extra."
            )
        with interruptible():
            args.run(args)
    except (InputError, JobError, OSError) as error:
        print(f"mcore-trainer: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except Interrupted as interruption:
        return interruption.exit_code
    finally:
        logger.removeHandler(handler)
        logger.propagate = True
    return 0
