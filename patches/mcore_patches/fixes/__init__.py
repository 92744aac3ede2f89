"""The patches of the drop-in import. Their modules import torch and mcore only inside functions."""

from dataclasses import replace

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
from .source import DSA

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
# DSA's fixes also change modules that every model uses, and a failed one must stop only DSA.
_DEFAULT_LAYERS = {dsa: f"{DSA}:DSAttention"}

PATCHES = tuple(
    replace(patch, layer=patch.layer or _DEFAULT_LAYERS.get(family))
    for family in _FAMILIES
    for patch in family.PATCHES
)
