"""Gated DeltaNet (GDN). Of two wrappers on one name, the later is the outer."""

from . import autotune, kernels, packed, specs, split

_FAMILIES = (specs, kernels, packed, split, autotune)
PATCHES = tuple(patch for family in _FAMILIES for patch in family.PATCHES)
