"""Each fix of verl's code, made to fail, stops the call that needs it."""

from importlib import import_module
from operator import attrgetter

import pytest

from mcore_patches.fixes import PATCHES
from support.patches import failing

CALLS = {
    "verl_import": "apply_patch_megatron_v012_with_torch_v28_v29",
    "verl_mla": "apply_patch",
    "verl_unwrap": "unwrap_model",
    "verl_recompute": "apply_patch_megatron_recomputation_backward",
    "verl_mtp": "patch_postprocess",
    "verl_router_replay": "apply_router_replay_patch",
    "verl_async_save": "MegatronCheckpointManager",
    "verl_mbridge_import": "apply_patch_mbridge",
    "verl_mbridge_model_type": "AutoBridge.from_config",
    "verl_mbridge_mla": "AutoBridge.from_config",
    "verl_mbridge_rope": "AutoBridge.from_config",
}
FIXES = {x.name: x for x in PATCHES if x.kind == "fix" and not x.target.startswith("megatron.")}


@pytest.mark.parametrize("name", FIXES)
def test_a_failed_fix_stops_verls_call(name):
    module = import_module(FIXES[name].target)
    with failing(FIXES[name]), pytest.raises(RuntimeError, match=f"MCORE_PATCHES_SKIP={name}"):
        attrgetter(CALLS[name])(module)()
