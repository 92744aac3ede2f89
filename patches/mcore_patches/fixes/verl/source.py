"""verl's modules."""

PATCH = "verl.models.mcore.patch"
BRIDGE = "verl.models.mcore.mbridge"
MTP = "verl.models.mcore.mtp_patch"
REPLAY = "verl.utils.megatron.router_replay_patch"
UTILS = "verl.utils.megatron_utils"
MANAGER = "verl.utils.checkpoint.megatron_checkpoint_manager"


def upstream(module_name: str) -> str:
    return f"https://github.com/volcengine/verl/blob/v0.9.1/{module_name.replace('.', '/')}.py"
