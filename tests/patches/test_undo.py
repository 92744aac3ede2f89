"""`undo()` against snapshots of the stock libraries, which owe nothing to the engine's records."""

import json
import subprocess
import sys

import pytest

from support.jobs import ROOT, user_environment

pytestmark = pytest.mark.mcore


@pytest.fixture(scope="module")
def both_orders(tmp_path_factory):
    output = tmp_path_factory.mktemp("undo") / "found.json"

    def run(*modules):
        command = [sys.executable, "-m", "support.snapshot", output, *modules]
        environment = user_environment(CUDA_VISIBLE_DEVICES="")
        subprocess.run(command, cwd=ROOT / "tests", env=environment, check=True)
        return json.loads(output.read_text())

    patched_first = run()
    return patched_first | run(*patched_first["modules"])


def test_every_touched_attribute_is_the_original_object_again(both_orders):
    attention = "megatron.core.transformer.dot_product_attention"
    seen = f"{attention}.DotProductAttention.forward", f"{attention}.torch", "Tensor.cuda"
    assert set(seen) <= set(both_orders["touched"])
    assert both_orders["left"] == []


def test_modules_imported_while_patched_are_stock_again(both_orders):
    stock, undone = (
        {name: x for name, x in both_orders[key].items() if name.startswith("megatron.")}
        for key in ("stock", "undone")
    )
    assert undone == stock
