"""verl's router replay, which changes mcore for good. The argument says who patches first."""

import sys

import torch
from torch.testing import assert_close

import mcore_trainer

mcore_trainer.initialize()

from megatron.core.models.gpt import GPTModel  # noqa: E402
from verl.utils.megatron import router_replay_patch as replay  # noqa: E402

import mcore_compat  # noqa: E402
import mcore_patches  # noqa: E402
from support.layouts import DEVICE, ON_GPU  # noqa: E402
from support.patches import skipping  # noqa: E402

if sys.argv[1] == "ours":
    replay.apply_router_replay_patch()
else:
    with skipping("all"):
        replay.apply_router_replay_patch()
assert [x.name for x in mcore_patches.status(load=True) if x.state == "failed"] == []

config = mcore_compat.transformer_config(
    **{"dtype": torch.float32, "use_te": False, "use_cpu_initialization": not ON_GPU},
    **{"num_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "add_bias_linear": False},
    **{"num_moe_experts": 4, "moe_router_score_function": "sigmoid", "init_method_std": 0.3},
    **{"moe_router_enable_expert_bias": True, "hidden_dropout": 0.0, "attention_dropout": 0.0},
)
config.enable_routing_replay = config.moe_enable_routing_replay = True
model = GPTModel(config, mcore_compat.block_spec(config), 32, 16, position_embedding_type="rope")
router, pack = model.to(DEVICE).decoder.layers[0].mlp.router, torch.arange(12)
pack = mcore_compat.Pack.of(pack, [5, 7], DEVICE)


def run(action):
    replay.RouterReplay.set_global_router_replay_action(action)
    return mcore_compat.hidden_states(model, pack)


recorded = run(replay.RouterReplayAction.RECORD)
replay.RouterReplay.set_replay_data(replay.RouterReplay.get_recorded_data())
router.expert_bias[:2] += 10  # Now every token would choose these two.
assert_close(run(replay.RouterReplayAction.REPLAY_FORWARD), recorded)
assert not run(None).allclose(recorded)
