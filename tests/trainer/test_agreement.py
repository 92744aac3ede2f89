"""Ranks shape a pass alike, whatever layers they hold and whatever cards they have."""

import json
import subprocess

import pytest
from torch.testing import assert_close

from mcore_trainer.errors import InputError
from support.jobs import ROOT, ranks_command, user_environment
from support.models import TINY, needs_gdn, save_tiny, tiny_config
from support.patches import release_in

pytestmark = [needs_gdn, pytest.mark.mcore if release_in(">=0.21") else pytest.mark.slow]


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    """Gives what a case of `unlike_ranks` saw on each of its two ranks."""
    root = tmp_path_factory.mktemp("stages")
    layers = {"num_hidden_layers": 2, "layer_types": ["full_attention", "linear_attention"]}
    hybrid = str(save_tiny("qwen3_5", root / "hybrid", **layers))
    cases = {"on_hoppers": hybrid, "graphs": hybrid}
    cases["on_two_kinds_of_card"] = dense = str(save_tiny("qwen3", root / "dense"))
    if "dsa_shared" in TINY:
        layers = {"num_hidden_layers": 8, "first_k_dense_replace": 8}
        shared = save_tiny("dsa_shared", root / "shared", **layers, index_topk_pattern="FFFSSSFS")
        cases["shared_indices"] = str(shared)
    experts = {"num_experts": 16, "num_experts_per_tok": 8, "moe_intermediate_size": 256}
    cases["prefills"] = str(save_tiny("qwen3_moe", root / "moe", **experts))
    cases["draws"] = dense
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


@pytest.mark.skipif("dsa_shared" not in TINY, reason="this release cannot share indices")
def test_a_stage_that_starts_on_shared_indices_is_refused_with_a_split_that_works(stages):
    for seen in stages("shared_indices"):
        assert seen, "It was not refused."
        message, sampler, learner = seen
        assert "must start at a layer that has an indexer" in message
        assert_close(sampler, learner, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("count", "advice"),
    [(2, "first_pipeline_stage=38 .*stage=40"), (8, "stage=2 .*stage=4 "), (30, "use fewer")],
)
def test_the_most_even_split_of_glm_5_2_is_named(count, advice):
    from mcore_trainer.models.stages import check_stages

    pattern = {"index_topk_pattern": None, "index_topk_freq": 4, "index_skip_topk_offset": 3}
    with pytest.raises(InputError, match=advice):
        check_stages(tiny_config("dsa_shared", num_hidden_layers=78, **pattern), count, None, None)


def test_tensor_ranks_on_other_cards_go_on_with_the_same_tokens(stages):
    first, second = stages("draws")
    assert first == second


def test_a_prefill_takes_no_more_memory_for_the_other_ranks_tokens(stages):
    for (alone, expected), (together, log_probs) in stages("prefills"):
        assert together < 1.1 * alone
        assert_close(log_probs, expected, atol=1e-4, rtol=0)
