"""Multi-latent attention (MLA)."""

from . import context, direct_query, flash, packed, query_norm, rope_key, value

_FAMILIES = (packed, context, direct_query, value, flash, rope_key, query_norm)
PATCHES = tuple(patch for family in _FAMILIES for patch in family.PATCHES)
