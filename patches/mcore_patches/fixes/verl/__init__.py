"""verl's own code, where it disagrees with Megatron-Core or with the other patches."""

from . import mbridge, mtp, own_patches, recompute, replay, saving, unwrap

_FAMILIES = (own_patches, unwrap, recompute, mtp, replay, saving, mbridge)
PATCHES = tuple(patch for family in _FAMILIES for patch in family.PATCHES)
