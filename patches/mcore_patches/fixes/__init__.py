"""The patches of the drop-in import. Their modules import torch and mcore only inside functions."""

from . import dsa, gdn, local_attention, mla, moe_combine, rope, verl, without_te

_FAMILIES = (local_attention, mla, dsa, gdn, without_te, moe_combine, rope, verl)
PATCHES = tuple(patch for family in _FAMILIES for patch in family.PATCHES)
