"""Multi-latent attention (MLA)."""

from . import direct_query, flash, packed, value

PATCHES = (*packed.PATCHES, *direct_query.PATCHES, *value.PATCHES, *flash.PATCHES)
