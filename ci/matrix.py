"""Runs the version-dependent tests on each Megatron-Core release in versions.txt, or those named.

Each release is installed once, without dependencies, into a folder of its own under .cache. In
place of a version, the path of a Megatron-LM checkout or of an unpacked release will do.
"""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import table
from mcore_compat.versions import version_at
from mcore_patches.audit import releases
from results import NCCL_TESTS, REPORTS, ROOT, listed_versions, read_run

CACHE = ROOT / ".cache"
MOST_AT_ONCE = 4
_MCORE = ["-m", "mcore and not slow"]


class Job(NamedTuple):
    """One pytest process."""

    release: Path | None
    report: Path
    arguments: list[str]


def install(package: str, version: str) -> Path:
    return releases.install(package, version, CACHE)


def _gpu_files() -> list[str]:
    """Only these are collected, because others import packages that a GPU machine may lack."""
    wanted = re.compile(r"mark\.(gpu|te)\b|def test\w+\(.*\bdtype\b")
    sources = {path: path.read_text("utf-8") for path in sorted(ROOT.glob("tests/*/test_*.py"))}
    del sources[NCCL_TESTS]
    return [str(path) for path, x in sources.items() if "mark.mcore" in x and wanted.search(x)]


def _suites(gpu_only: bool) -> dict[str, list[str]]:
    if gpu_only:
        return {"gpu": [*_gpu_files(), *_MCORE, "--gpu-only", "--continue-on-collection-errors"]}
    paths = ["tests", "tests/under_verl"]
    return {suite: [path, *_MCORE] for suite, path in zip(table.SUITES, paths, strict=True)}


def _column(number: int, version: str, options: argparse.Namespace) -> tuple[str, list[Job]]:
    """The version that the tests must find, and their jobs."""
    if releases.is_checkout(version):
        folder = Path(version).resolve()
        version = version_at(folder / "megatron/core")
        name = f"path{number}-{version}"  # Never in place of a release's own results.
    else:
        folder, name = install("megatron-core", version), version
    limit = [f"--deadline={time.time() + options.seconds}"] if options.seconds else []
    return version, [
        Job(folder, options.reports.resolve() / f"{name}-{suite}.xml", arguments + limit)
        for suite, arguments in _suites(options.gpu_only).items()
    ]


def _run(job: Job) -> int:
    paths = os.pathsep.join(map(str, filter(None, [job.release, os.environ.get("PYTHONPATH")])))
    environment = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
    # The tests start many processes, each of which would otherwise compile the release anew.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    job.report.unlink(missing_ok=True)
    command = [sys.executable, "-m", "pytest", "-q", *job.arguments, f"--junit-xml={job.report}"]
    done = subprocess.run(
        command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    print(f"\n{job.report.stem}\n{done.stdout.decode(errors='replace')}", flush=True)
    return done.returncode


def problems(version: str | None, codes: dict[Path, int]) -> list[str]:
    """Of one column, from each report's path and pytest's exit code."""
    found = [f"pytest exited with {code} for {path.name}" for path, code in codes.items() if code]
    if version is None:
        return found
    run = read_run(path for path in codes if path.exists())
    if run.version not in (version, None):
        found.append(f"the tests found megatron-core {run.version}")
    return found + run.problems()


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("versions", nargs="*", metavar="VERSION_OR_PATH")
    add("--ci", action="store_true", help="run the other tests too, and only compare the table")
    add("--gpu-only", action="store_true", help="only gpu and te tests, and one PPO step")
    at_once = min(len(os.sched_getaffinity(0)), MOST_AT_ONCE)
    add("--jobs", type=int, default=at_once, help="pytest processes at once")
    add("--seconds", type=float, help="skip the tests that have not started by then")
    add("--reports", type=Path, default=REPORTS, help="the folder for JUnit XML")
    return parser.parse_args()


def main() -> int:
    options = _options()
    versions = options.versions or listed_versions()
    columns: list[tuple[str | None, list[Job]]]
    columns = [_column(number, version, options) for number, version in enumerate(versions)]
    if options.ci:
        rest = Job(None, options.reports / "other.xml", ["-m", "not mcore and not slow"])
        columns.append((None, [rest]))
    # The longest come first: each column's first suite, from the newest release down.
    by_suite = zip_longest(*(column for _, column in reversed(columns)))
    jobs = [job for suite in by_suite for job in suite if job]
    with ThreadPoolExecutor(options.jobs) as pool:
        codes = dict(zip((job.report for job in jobs), pool.map(_run, jobs), strict=True))
    passed = True
    for version, column in columns:
        found = problems(version, {job.report: codes[job.report] for job in column})
        print(f"{version or 'other tests':<20} {'FAILED' if found else 'passed'}")
        print("".join(f"    {problem}\n" for problem in found), end="")
        passed &= not found
    if passed and not options.gpu_only:
        # A run of some releases, or on a GPU, owes no table.
        on_gpu = read_run([jobs[-1].report]).on_gpu
        written = table.update(options.ci, reports=options.reports)
        passed = written or bool(options.versions) or on_gpu
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
