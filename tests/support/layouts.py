"""The ways in which tokens are laid out and activations kept."""

from itertools import accumulate

import torch
from megatron.core.packed_seq_params import PackedSeqParams

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
RECOMPUTE = {
    "none": {},
    **{
        method: {
            "recompute_granularity": "full",
            "recompute_method": method,
            "recompute_num_layers": 1,
        }
        for method in ("uniform", "block")
    },
    **{
        modules: {"recompute_granularity": "selective", "recompute_modules": modules.split("+")}
        for modules in ("core_attn", "mla_up_proj", "layernorm+mlp", "core_attn+mla_up_proj")
    },
}


def packed_params(lengths, align=1, padding_in_longest=True):
    padded = [length + -length % align for length in lengths]
    real, boundaries = (
        torch.tensor([0, *accumulate(x)], device=DEVICE, dtype=torch.int32)
        for x in (lengths, padded)
    )
    boundaries, longest = (
        boundaries if align > 1 else None,
        max(padded if padding_in_longest else lengths),
    )
    return PackedSeqParams("thd", real, real, boundaries, boundaries, longest, longest), padded
