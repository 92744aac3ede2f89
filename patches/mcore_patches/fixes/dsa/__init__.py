"""DeepSeek sparse attention (DSA). Of two wrappers on one method, the later is the outer."""

from . import chunked, core, hadamard, inputs, loss, short, specs

_FAMILIES = (specs, hadamard, core, chunked, short, inputs, loss)
PATCHES = tuple(patch for family in _FAMILIES for patch in family.PATCHES)
