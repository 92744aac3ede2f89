"""Multi-latent attention (MLA)."""

from . import context, direct_query, flash, packed, rope_key, value

_FAMILIES = (packed, context, direct_query, value, flash, rope_key)
PATCHES = tuple(patch for family in _FAMILIES for patch in family.PATCHES)
