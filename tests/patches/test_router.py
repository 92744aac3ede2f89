"""The MoE router's options, together."""

from functools import partial
from importlib import import_module

import pytest
import torch
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.router import TopKRouter
from torch.testing import assert_close

import mcore_compat
from support.layouts import DEVICE
from support.patches import assert_needed, in_gate, release_in
from support.training import tiny_config

pytestmark = pytest.mark.mcore

EXPERTS = 4


@pytest.fixture
def replay():
    if not in_gate("router_replay_fused"):
        pytest.skip("needs megatron-core 0.16")
    module = import_module("megatron.core.transformer.moe.router_replay")
    yield module.RouterReplayAction
    module.RouterReplay.global_router_replay_instances.clear()


def router(**fields):
    moe = {"num_moe_experts": EXPERTS, "moe_router_topk": 2, "add_bias_linear": False}
    config = tiny_config(**moe, moe_router_load_balancing_type="none", **fields)
    return TopKRouter(config, moe_utils.get_default_pg_collection()).to(DEVICE)


def record_and_replay(actions):
    fused = router(moe_enable_routing_replay=True, moe_router_fusion=True)
    first, second = torch.randn(2, 12, 1, EXPERTS, device=DEVICE)
    fused.router_replay.set_router_replay_action(actions.RECORD)
    fused.routing(first)
    recorded = fused.router_replay.get_recorded_indices()
    assert recorded is not None, "nothing was recorded"
    assert_close(recorded.sort().values, first[:, 0].topk(2).indices.sort().values)

    fused.router_replay.set_target_indices(recorded)
    fused.router_replay.set_router_replay_action(actions.REPLAY_FORWARD)
    probs, chosen = fused.routing(second)
    weights = second[:, 0].gather(1, recorded).softmax(-1)
    assert_close(probs, torch.zeros_like(probs).scatter(1, recorded, weights))
    assert_close(chosen, probs > 0)
    assert fused.config.moe_router_fusion


@pytest.mark.te
def test_replay_with_the_fused_router(replay):
    run = partial(record_and_replay, replay)
    assert_needed("router_replay_fused", run, AssertionError, "nothing was recorded")


@pytest.mark.skipif(mcore_compat.has_te(), reason="needs Transformer Engine to be absent")
def test_only_an_idle_replay_reaches_for_the_fused_kernel(replay):
    absent = "fused_topk_with_score_function is not available"
    assert_needed("router_replay_fused", lambda: record_and_replay(replay), ValueError, absent)
    idle = router(moe_enable_routing_replay=True, moe_router_fusion=True)
    with pytest.raises(ValueError, match=absent):
        idle.routing(torch.randn(12, 1, EXPERTS, device=DEVICE))


@pytest.mark.parametrize(
    ("length", "error", "message"),
    [(5, RuntimeError, "size of tensor|broadcast"), (EXPERTS // 2, AssertionError, "miscounted")],
    ids=["raises", "as many tokens as experts"],
)
def test_the_expert_bias_counts_no_padding(length, error, message):
    if release_in("<0.16"):
        assert not in_gate("expert_bias_padding")
        pytest.skip("needs megatron-core 0.16")
    logits = torch.randn(length, 2, EXPERTS, device=DEVICE)
    padding = torch.zeros(length, 2, dtype=torch.bool, device=DEVICE)
    padding[1:, 1] = True
    expected = logits[~padding].topk(2).indices.flatten().bincount(minlength=EXPERTS)

    def run():
        biased = router(moe_router_enable_expert_bias=True, moe_router_score_function="sigmoid")
        biased.routing(logits, padding_mask=padding)
        assert biased.local_tokens_per_expert.tolist() == expected.tolist(), "miscounted"

    assert_needed("expert_bias_padding", run, error, message)
