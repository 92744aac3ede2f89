"""What to do about a layer that is wrong or crashes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..engine import Status
from ..engine.engine import SKIP_VARIABLE


def advice(
    verdict: str, back_end: str, cudnn: str | None, patches: Sequence[Status]
) -> Iterator[str]:
    if any(x.reason == f"in {SKIP_VARIABLE}" for x in patches):
        yield f"Unset {SKIP_VARIABLE}, which leaves patches out, and check again."
    for patch in patches:
        if patch.state == "failed":
            yield f"The patch {patch.name} could not be applied: {patch.reason}"
    if verdict == "wrong" and back_end.startswith("cuDNN"):
        if cudnn and cudnn.startswith("9.14."):
            yield (
                "cuDNN 9.14 gives wrong gradients where MLA pads V, which the patch "
                "mla_value_unpadded prevents."
            )
        yield (
            "Make Transformer Engine load cuDNN 9.19 or later (set CUDNN_HOME, and put its lib "
            "first on LD_LIBRARY_PATH), or use flash-attn with NVTE_FUSED_ATTN=0."
        )
    elif back_end.startswith("fla's"):
        yield "Try another release of fla-core. Without it, the patches run GDN in PyTorch."
    elif back_end == "flash-attn":
        yield "Try another release of flash-attn, or cuDNN with NVTE_FLASH_ATTN=0."
    yield "Do not train this layer until it passes. If nothing helps, report this output."
