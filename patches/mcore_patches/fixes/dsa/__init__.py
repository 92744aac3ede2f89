"""DeepSeek sparse attention (DSA). Of two wrappers on one method, the later is the outer."""

from . import chunked, core, hadamard, head_weights, inputs, loss, published, short, specs

_FAMILIES = (specs, hadamard, head_weights, published, core, chunked, short, inputs, loss)
PATCHES = tuple(patch for family in _FAMILIES for patch in family.PATCHES)
