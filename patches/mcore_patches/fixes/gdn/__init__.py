"""Gated DeltaNet (GDN). Of two wrappers on one name, the later is the outer."""

from . import autotune, cp_keyword, kernels, out_norm, packed, specs, split

_FAMILIES = (specs, kernels, packed, out_norm, cp_keyword, split, autotune)
PATCHES = tuple(patch for family in _FAMILIES for patch in family.PATCHES)
