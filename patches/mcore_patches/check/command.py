"""Sets one rank up, runs the cases and prints the report."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection
from contextlib import redirect_stdout
from importlib.util import find_spec
from textwrap import fill

import mcore_compat

from .. import cpu_mode, status
from .advice import advice


def _start() -> None:
    import torch
    import torch.distributed as dist

    if not (on_gpu := torch.cuda.is_available()):
        cpu_mode()
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ[variable] = "lo"  # Or even one rank listens on the outward address.
    backend = "nccl" if on_gpu else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    mcore_compat.init_parallel()


def report(families: Collection[str]) -> int:
    """Checks these families of layers, or all if none is named. Returns the exit code."""
    import torch

    from . import cases, stack

    for name, version in stack.versions().items():
        print(f"{name:<20}{version}")
    dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
    print(f"\nPacked layers in {dtype}, forward and backward, against fp32 formulas.")
    print(f"Each tensor may be {cases.TOLERANCES[dtype]:.2%} off.\n", flush=True)
    verdicts = []
    for case in cases.cases():
        if families and case.family not in families:
            continue
        with redirect_stdout(sys.stderr):
            result = cases.run(case, dtype)
        verdicts.append(result.verdict)
        details = [f"worst error {max(result.errors.values()):.2g}"] if result.errors else []
        details += [f"on {result.back_end}"] if result.back_end else []
        details += ["not in this release"] if result.verdict == "absent" else []
        print(f"{case.title:<12}{result.verdict:<9}{' '.join(details)}".rstrip(), flush=True)
        if result.cause:
            steps = advice(result.verdict, result.back_end, stack.te_cudnn(), status())
            for line in (f"Cause: {result.cause}", *(f"- {step}" for step in steps)):
                print(fill(line, 100, initial_indent=" " * 4, subsequent_indent=" " * 6))
    failed = verdicts.count("wrong") + verdicts.count("crashed")
    print(f"\n{verdicts.count('ok')} ok, {failed} failed, {verdicts.count('absent')} absent.")
    return int(failed > 0)


def main(families: Collection[str]) -> int:
    for package, found in [
        ("megatron-core", mcore_compat.mcore_version()),
        ("torch", find_spec("torch")),
    ]:
        if not found:
            print(f"There is nothing to check: {package} is not installed.", file=sys.stderr)
            return 2
    try:
        with redirect_stdout(sys.stderr):  # Some releases print while they load.
            _start()
    except Exception as error:
        print(f"Megatron-Core cannot start here: {type(error).__name__}: {error}", file=sys.stderr)
        return 2
    import torch.distributed as dist

    code = report(families)
    dist.destroy_process_group()
    return code
