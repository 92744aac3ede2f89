"""Every Triton kernel compiles for each kind of GPU, and fits it. No GPU is needed."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.cards import CARDS

ROOT = Path(__file__).parents[2]

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module", params=CARDS)
def compiled(request, tmp_path_factory):
    """A card, and what each launch of `support.launches` needs of it."""
    report = tmp_path_factory.mktemp("launches") / "report.json"
    command = [sys.executable, "-m", "support.launches", request.param, report]
    subprocess.run(
        command, cwd=ROOT / "tests", env=os.environ | {"TRITON_INTERPRET": "0"}, check=True
    )
    return CARDS[request.param], json.loads(report.read_text())


def faults(card, launch):
    if "error" in launch:
        yield launch["error"]
        return
    if launch["shared"] > card.shared_memory_per_block_optin:
        yield f"{launch['shared']} bytes of shared memory"
    if launch["columns"] > card.tensor_memory_columns:
        yield f"{launch['columns']} columns of tensor memory"
    if launch["chained"] and card.major < 9:
        yield "programmatic dependent launch"


def test_every_launch_compiles_and_fits(compiled):
    card, launches = compiled
    found = {f"{x['case']}, {x['functions'][0]}: {y}" for x in launches for y in faults(card, x)}
    assert not found, "\n".join(sorted(found))


@pytest.mark.parametrize("compiled", ["B200"], indirect=True)
def test_a_b200_attends_in_tiles_that_its_own_matrix_instructions_take(compiled):
    """Those need 64 rows, and are what uses tensor memory. The small tiles would fit too."""
    _, launches = compiled
    half = [x for x in launches if x["case"].endswith("bfloat16")]
    assert min(x["columns"] for x in half if ".flash." in x["functions"][0]) > 0


def triton_functions():
    for path in ROOT.glob("*/mcore_*/**/*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts[1:])
        for node in ast.walk(ast.parse(path.read_text())):
            if any("jit" in ast.unparse(x) for x in getattr(node, "decorator_list", ())):
                yield f"{module}.{node.name}"


def test_no_kernel_is_left_out(compiled):
    """A new kernel needs a case in `support.launches`."""
    _, launches = compiled
    assert {name for x in launches for name in x["functions"]} == set(triton_functions())
