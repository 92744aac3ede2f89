"""Keeps the results of runs on a GPU in gpu_results.json, for the support table.

Each release found in the JUnit files replaces its own entry, and leaves the others. Where several
files hold a test of one release, the last that did not skip it counts. The NCCL tests need the card
to themselves, so they run apart and have an entry of their own.
"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from features import FEATURES, matching
from results import NCCL_TESTS, ROOT, Run, read_run

RECORD = ROOT / "ci/gpu_results.json"


def load(record: Path = RECORD) -> dict[str, Run]:
    return {version: Run(**run) for version, run in json.loads(record.read_text()).items()}


def _trimmed(run: Run) -> Run:
    """The table's own tests, and every failure."""
    kept = {test: x for test, x in run.outcomes.items() if x == "failed"}
    for proof in (proof for feature in FEATURES for proof in feature.proofs):
        kept |= matching(proof, run.outcomes)
    return replace(run, outcomes=kept)


def _combined(runs: Sequence[Run]) -> Run:
    stack = {
        name: " and ".join(dict.fromkeys(run.stack[name] for run in runs if name in run.stack))
        for name in runs[-1].stack
    }
    outcomes = {test: x for run in runs for test, x in run.outcomes.items()}
    outcomes |= {test: x for run in runs for test, x in run.outcomes.items() if x != "skipped"}
    due, shown = ({x for run in runs for x in getattr(run, kind)} for kind in ("due", "shown"))
    return Run(stack, outcomes, sorted(due), sorted(shown))


def fold(files: Sequence[Path], record: Path = RECORD) -> list[str]:
    """Failures are recorded too. Returns them."""
    by_version: dict[str, list[Run]] = {}
    for file in files:
        if not (run := read_run([file])).on_gpu:
            raise SystemExit(f"{file} holds no results from a GPU. Nothing was recorded.")
        if "commit" not in run.stack:
            raise SystemExit(f"{file} names no commit: run the tests with TESTED_COMMIT set.")
        entry = str(run.version)
        if all(test.startswith(f"{NCCL_TESTS.stem}::") for test in run.outcomes):
            entry, run = f"{entry} over NCCL", replace(run, due=[])  # They show no patch's fault.
        by_version.setdefault(entry, []).append(run)
    fresh = {version: _trimmed(_combined(group)) for version, group in by_version.items()}
    runs = {version: asdict(run) for version, run in (load(record) | fresh).items()}
    record.write_text(json.dumps(runs, indent=1, sort_keys=True) + "\n")
    return [f"{version}: {x}" for version, run in fresh.items() for x in run.problems()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="JUNIT_XML")
    sys.exit("\n".join(fold(parser.parse_args().files)) or 0)
