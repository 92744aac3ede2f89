"""The patches of the drop-in import. Their modules import torch and mcore only inside functions."""

from . import local_attention, mla_packed, mla_value, without_te

PATCHES = (*local_attention.PATCHES, *mla_packed.PATCHES, *mla_value.PATCHES, *without_te.PATCHES)
