"""Matrix products of half-precision tensors whose results are not rounded."""

from __future__ import annotations

import torch


def matmul_fp32(
    a: torch.Tensor, b: torch.Tensor, add_to: torch.Tensor | None = None
) -> torch.Tensor:
    """`a @ b`, left in fp32. Rounding a logit of 20 to bf16 would move it by up to 0.06.

    Both are matrices or, without `add_to`, batches of them.
    """
    if not a.is_cuda or a.dtype == torch.float32:
        return a.float() @ b.float() if add_to is None else add_to.addmm_(a.float(), b.float())
    if add_to is None:
        return (torch.mm if a.dim() == 2 else torch.bmm)(a, b, out_dtype=torch.float32)
    return torch.addmm(add_to, a, b, out_dtype=torch.float32, out=add_to)
