"""What the tests did on one release and one machine, read from their JUnit XML."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).parents[1]
NCCL_TESTS = ROOT / "tests/trainer/test_nccl.py"
REPORTS = ROOT / ".cache/junit"
# The reasons with which tests skip where a release lacks their subject.
_ABSENT = re.compile(r"this release (has no|cannot build)|needs megatron-core")


def listed_versions() -> list[str]:
    return (ROOT / "ci/versions.txt").read_text().split()


@dataclass
class Run:
    stack: dict[str, str] = field(default_factory=dict)
    outcomes: dict[str, str] = field(default_factory=dict)
    """By `file::test`: passed, failed, absent (from the release) or skipped."""
    due: list[str] = field(default_factory=list)
    """The fixes whose gate holds the release, and whose needs the machine meets."""
    shown: list[str] = field(default_factory=list)
    """The patches whose fault a passing test has seen."""

    @property
    def version(self) -> str | None:
        return self.stack.get("megatron-core")

    @property
    def on_gpu(self) -> bool:
        return self.stack.get("device", "CPU") != "CPU"

    def problems(self) -> list[str]:
        found = [f"{test} failed" for test, x in self.outcomes.items() if x == "failed"]
        found += [f"no test showed the fault of {x}" for x in self.due if x not in self.shown]
        return found if self.stack else [*found, "no test ran"]


def _outcome(case: ElementTree.Element) -> str:
    if case.find("failure") is not None or case.find("error") is not None:
        return "failed"
    if (skip := case.find("skipped")) is None:
        return "passed"
    return "absent" if _ABSENT.match(skip.get("message", "")) else "skipped"


def read_run(files: Iterable[Path]) -> Run:
    run = Run()
    for file in files:
        root = ElementTree.parse(file).getroot()
        for entry in root.iterfind("testsuite/properties/property"):
            if entry.attrib["name"] in ("stack", "due"):
                setattr(run, entry.attrib["name"], json.loads(entry.attrib["value"]))
        for case in root.iter("testcase"):
            test = f"{case.attrib['classname'].rpartition('.')[2]}::{case.attrib['name']}"
            if run.outcomes.get(test) != "failed":  # A teardown's error is a second entry.
                run.outcomes[test] = _outcome(case)
            if run.outcomes[test] == "passed":
                faults = case.iterfind("properties/property[@name='fault']")
                run.shown = sorted({*run.shown, *(x.attrib["value"] for x in faults)})
    return run
