"""Writes the table in docs/support.md, from the matrix's last JUnit files and the GPU record."""

from __future__ import annotations

import difflib
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from packaging.version import Version

import gpu_record
from features import FEATURES, Feature, matching
from results import REPORTS, ROOT, Run, listed_versions, read_run

PAGE = ROOT / "docs/support.md"
MARK = "<!-- `make matrix` writes everything below. -->\n"
SUITES = ("tests", "under_verl")


class NoTable(Exception):
    """The results on disk cannot make a whole table."""


def cell(feature: Feature, runs: Sequence[Run]) -> str:
    trials = [
        (run, set(matching(proof, run.outcomes).values()))
        for run in runs
        for proof in feature.proofs
    ]
    fixes = set(feature.fixes.split())
    unproven = any(fixes & (set(run.due) - set(run.shown)) for run in runs)
    if any("failed" in outcomes for _, outcomes in trials):
        return "**failed**"
    if not (passed := [run for run, outcomes in trials if outcomes == {"passed"}]) or unproven:
        return "n/a" if any(outcomes == {"absent"} for _, outcomes in trials) else "not run"
    word = "patched" if any(fixes.intersection(run.shown) for run in runs) else "stock"
    return word + " †" * any(run.on_gpu for run in passed)


def _gpu_notes(runs: Mapping[str, Run]) -> list[str]:
    stacks: dict[str, list[str]] = {}
    for version, run in runs.items():
        parts = [f"{name} {x}" for name, x in run.stack.items() if name != "megatron-core"]
        stacks.setdefault(", ".join(sorted(parts)), []).append(version)
    notes = [f"- {', '.join(versions)}: {stack}." for stack, versions in stacks.items()]
    notes += [f"- **{version}: {x}.**" for version, run in runs.items() for x in run.problems()]
    return notes or ["None is recorded."]


def render(cpu: Mapping[str, Run], record: Mapping[str, Run]) -> str:
    gpu = {entry: run for entry, run in record.items() if run.version in cpu}
    columns = [[run, *(x for x in gpu.values() if x.version == v)] for v, run in cpu.items()]
    titles = [f"{x.base_version} nightly" if x.is_prerelease else str(x) for x in map(Version, cpu)]
    rows = [["Feature", *titles], ["---"] * (1 + len(cpu))]
    rows += [[x.title, *(cell(x, runs) for runs in columns)] for x in FEATURES]
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join(["", *lines, "", "## GPU runs", "", *_gpu_notes(gpu), ""])


def cpu_run(version: str, reports: Path) -> Run:
    files = [reports / f"{version}-{suite}.xml" for suite in SUITES]
    if not all(file.exists() for file in files):
        raise NoTable(f"{version} has not been run")
    run = read_run(files)
    proofs = (proof for feature in FEATURES for proof in feature.proofs)
    problems = ["it ran on a GPU, so it belongs in the GPU record"] * run.on_gpu + run.problems()
    problems += [f"no test matches {x}" for x in proofs if not matching(x, run.outcomes)]
    if problems:
        raise NoTable(f"{version}: {problems[0]}")
    return run


def update(check: bool = False, page: Path = PAGE, reports: Path = REPORTS) -> bool:
    """Rewrites the page, or with `check` compares it. Without whole results it stays as it is."""
    try:
        runs = {version: cpu_run(version, reports) for version in listed_versions()}
    except NoTable as reason:
        print(f"{page.name} is left as it is: {reason}.")
        return False
    old = page.read_text(encoding="utf-8")
    new = old.partition(MARK)[0] + MARK + render(runs, gpu_record.load())
    if not check:
        page.write_text(new, encoding="utf-8")
    elif new != old:
        print(*difflib.unified_diff(old.splitlines(), new.splitlines(), n=0), sep="\n")
        print(f"{page.name} differs from the results. Run `make table` and commit it.")
        return False
    return True


if __name__ == "__main__":
    sys.exit(not update())
