"""The patches of the drop-in import. Their modules import torch and mcore only inside functions."""

from . import (
    checkpoint_writer,
    dsa,
    gdn,
    local_attention,
    masked_loss,
    mla,
    moe_combine,
    mtp,
    no_gpu,
    optimizer,
    rope,
    router,
    verl,
    without_te,
)

_FAMILIES = (
    local_attention,
    mla,
    dsa,
    gdn,
    without_te,
    moe_combine,
    rope,
    mtp,
    masked_loss,
    router,
    optimizer,
    checkpoint_writer,
    no_gpu,
    verl,
)
PATCHES = tuple(patch for family in _FAMILIES for patch in family.PATCHES)
