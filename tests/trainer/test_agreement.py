"""Ranks shape a pass alike, whatever layers they hold and whatever cards they have."""

import json
import subprocess

import pytest

from support.jobs import ROOT, ranks_command, user_environment
from support.models import needs_gdn, save_tiny
from support.patches import release_in

pytestmark = [needs_gdn, pytest.mark.mcore if release_in(">=0.21") else pytest.mark.slow]


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    """Gives what a case of `unlike_ranks` saw on each stage. Only the first has attention."""
    root = tmp_path_factory.mktemp("stages")
    layers = {"num_hidden_layers": 2, "layer_types": ["full_attention", "linear_attention"]}
    hybrid = str(save_tiny("qwen3_5", root / "hybrid", **layers))
    cases = {"on_hoppers": hybrid, "graphs": hybrid}
    cases["on_two_kinds_of_card"] = str(save_tiny("qwen3", root / "dense"))
    command = [*ranks_command(2), "-m", "support.unlike_ranks", json.dumps(cases), root]
    environment = user_environment(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    subprocess.run(command, check=True, cwd=ROOT / "tests", env=environment, timeout=600)
    seen = [json.loads((root / f"{rank}.json").read_text()) for rank in range(2)]
    return lambda case: [x[case] for x in seen]


def test_a_stage_that_starts_with_fp32_weights_cuts_the_same_micro_batches(stages):
    assert stages("on_hoppers") == [[4], [4]]


def test_stages_on_other_cards_cut_the_micro_batches_that_fit_both(stages):
    assert stages("on_two_kinds_of_card") == [[2, 4], [2, 4]]


def test_a_stage_without_attention_captures_the_same_graphs(stages):
    first, second = stages("graphs")
    assert first == second
    assert first[0][1] > 0
