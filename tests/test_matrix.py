"""The matrix's verdicts and its table, from JUnit XML that real pytest runs write."""

import json
import os
import subprocess
import sys

import pytest

import gpu_record
import matrix
import table
from features import FEATURES, Feature
from mcore_patches.fixes import PATCHES
from results import Run, listed_versions, read_run

ROW = Feature("Row", "fix other", ("test_a::cpu", "test_a::gpu"))
SAMPLE = """
import json, os, pytest

@pytest.fixture(scope="session", autouse=True)
def about(record_testsuite_property):
    record_testsuite_property("stack", os.environ["STACK"])
    record_testsuite_property("due", json.dumps(["seen", "gone", "broken"]))

@pytest.fixture
def bad_teardown():
    yield
    raise OSError

def test_passes(request):
    request.node.user_properties.append(("fault", "seen"))

def test_fails(request):
    request.node.user_properties.append(("fault", "broken"))
    raise ValueError

def test_errs(bad_teardown): pass
def test_absent(): pytest.skip("this release has no DSA")
def test_skips(): pytest.skip("needs a GPU")
def test_xfails(): pytest.xfail("known")
"""


@pytest.fixture
def junit(tmp_path):
    (tmp_path / "test_masked_loss.py").write_text(SAMPLE)  # A name that one row matches whole.

    def junit(device="CPU", version="0.21.0", commit="abc1234"):
        report = tmp_path / f"{device}-{version}.xml"
        named = {"commit": commit} if commit else {}
        stack = json.dumps({"device": device, "megatron-core": version, **named})
        command = [sys.executable, "-m", "pytest", f"--junit-xml={report}"]
        settings = {"STACK": stack, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
        subprocess.run(command, cwd=tmp_path, env=os.environ | settings, capture_output=True)
        return report

    return junit


def run(device="CPU", due=(), shown=(), **outcomes):
    outcomes = {f"test_a::{name}": outcome for name, outcome in outcomes.items()}
    return Run({"device": device}, outcomes, list(due), list(shown))


def test_outcomes_and_faults_are_read(junit):
    found = read_run([junit()])
    assert {name.split("::test_")[1]: x for name, x in found.outcomes.items()} == {
        **{"passes": "passed", "fails": "failed", "errs": "failed"},
        **{"absent": "absent", "skips": "skipped", "xfails": "skipped"},
    }
    assert (found.version, found.on_gpu, found.shown) == ("0.21.0", False, ["seen"])


def test_what_fails_a_column(junit, tmp_path):
    assert matrix.problems("0.20.1", {junit(): 1}) == [
        "pytest exited with 1 for CPU-0.21.0.xml",
        "the tests found megatron-core 0.21.0",
        "test_masked_loss::test_fails failed",
        "test_masked_loss::test_errs failed",
        "no test showed the fault of gone",
        "no test showed the fault of broken",
    ]
    assert matrix.problems("0.21.0", {tmp_path / "never written": 0}) == ["no test ran"]


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        ([run(cpu="passed", gpu="skipped")], "stock"),
        ([run(cpu="passed", shown=["another row's"])], "stock"),
        ([run(cpu="passed", due=["fix"], shown=["fix"])], "patched"),
        ([run(cpu="passed", due=["fix"])], "not run"),
        ([run(cpu="skipped", shown=["fix"])], "not run"),
        ([run(cpu1="passed", cpu2="skipped")], "not run"),
        ([run()], "not run"),
        ([run(cpu="absent", gpu="skipped")], "n/a"),
        ([run(cpu1="passed", cpu2="failed")], "**failed**"),
        ([run(cpu="passed"), run("H200", gpu="passed")], "stock †"),
        ([run(cpu="passed"), run("H200", gpu="skipped")], "stock"),
        ([run(cpu="passed"), run("H200", gpu="failed")], "**failed**"),
        ([run(gpu="skipped"), run("H200", gpu="passed", shown=["other"])], "patched †"),
    ],
)
def test_a_cell(runs, expected):
    assert table.cell(ROW, runs) == expected


def test_the_record_takes_gpu_runs_only_and_keeps_other_releases(junit, tmp_path):
    (record := tmp_path / "record.json").write_text("{}")
    gpu_record.fold([junit("H100", "0.12.3"), junit("H100")], record)
    assert "0.21.0: no test showed the fault of gone" in gpu_record.fold([junit("H200")], record)
    with pytest.raises(SystemExit, match="no results from a GPU"):
        gpu_record.fold([junit()], record)
    with pytest.raises(SystemExit, match="names no commit"):
        gpu_record.fold([junit("H100", commit=None)], record)
    runs = gpu_record.load(record)
    assert {x.version: x.stack["device"] for x in runs.values()} == {
        "0.12.3": "H100",
        "0.21.0": "H200",
    }
    page = table.render({"0.12.3": run(), "0.13.1": run()}, runs)
    assert "| Fully masked micro-batch | **failed** | not run |" in page
    assert "- 0.12.3: commit abc1234, device H100." in page


def test_the_nccl_tests_have_an_entry_of_their_own(junit, tmp_path):
    (record := tmp_path / "record.json").write_text("{}")
    gpu_record.fold([report := junit("H100")], record)
    before = gpu_record.load(record)
    report.write_text(report.read_text().replace("test_masked_loss", "test_nccl"))
    assert not any("no test showed" in x for x in gpu_record.fold([report], record))
    after = gpu_record.load(record)
    assert (after.pop("0.21.0 over NCCL").version, after) == ("0.21.0", before)


def test_a_later_gpu_run_replaces_only_the_tests_that_it_ran():
    first = Run({"device": "H200"}, {"mended": "failed", "broken": "passed", "left": "passed"})
    second = Run({"device": "H100"}, {"mended": "passed", "broken": "failed", "left": "skipped"})
    both = gpu_record._combined([first, second])
    assert both.outcomes == {"mended": "passed", "broken": "failed", "left": "passed"}
    assert both.stack == {"device": "H200 and H100"}


def test_the_page_is_written_only_from_whole_results(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(table, "FEATURES", [ROW._replace(proofs=("test_a::cpu",))])
    (page := tmp_path / "page.md").write_text(before := f"Intro\n{table.MARK}old")

    def report(version, test="cpu"):
        stack = '<property name="stack" value="{&quot;device&quot;: &quot;CPU&quot;}"/>'
        case = f'<testcase classname="test_a" name="{test}"/>'
        for suite in table.SUITES:
            text = f"<all><testsuite><properties>{stack}</properties>{case}</testsuite></all>"
            (tmp_path / f"{version}-{suite}.xml").write_text(text)

    *others, last = listed_versions()
    for version in others:
        report(version)
    assert not table.update(False, page, tmp_path)
    report(last, "a subset")
    assert not table.update(False, page, tmp_path)
    report(last)
    assert not table.update(True, page, tmp_path)
    assert page.read_text() == before
    printed = capsys.readouterr().out
    for reason in (f"{last} has not been run", "no test matches", "differs from the results"):
        assert reason in printed
    assert table.update(False, page, tmp_path)
    assert table.update(True, page, tmp_path)
    assert page.read_text("utf-8").startswith(f"Intro\n{table.MARK}")
    assert "| Row |" + " stock |" * len(listed_versions()) in page.read_text("utf-8")


def test_rows_name_only_fixes():
    named = {name for feature in FEATURES for name in feature.fixes.split()}
    assert named <= {patch.name for patch in PATCHES if patch.kind == "fix"}
