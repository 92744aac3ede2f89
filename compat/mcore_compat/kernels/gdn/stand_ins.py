"""PyTorch stand-ins for fla's functions. They take the arguments that mcore passes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from . import chunked

Result = tuple[torch.Tensor, torch.Tensor | None]


def _boundaries(x: torch.Tensor, cu_seqlens: torch.Tensor | None, cp_context: Any) -> torch.Tensor:
    if cp_context is not None:
        raise NotImplementedError("Chunkwise context parallelism needs fla, a GPU and bf16.")
    if cu_seqlens is None:
        return torch.arange(len(x) + 1, device=x.device) * x.shape[1]
    return cu_seqlens


def causal_conv1d(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    activation: str | None = None,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: torch.Tensor | None = None,
    cp_context: Any = None,
) -> Result:
    if initial_state is not None or output_final_state:
        raise NotImplementedError("A convolution with a state needs fla, a GPU and bf16.")
    y = chunked.causal_conv(x.flatten(0, 1), weight, bias, _boundaries(x, cu_seqlens, cp_context))
    return (F.silu(y) if activation else y).to(x.dtype).view(x.shape), None


def chunk_gdn2(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    b: torch.Tensor,
    w: torch.Tensor,
    *,
    scale: float | None = None,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: torch.Tensor | None = None,
    cp_context: Any = None,
) -> Result:
    if use_qk_l2norm_in_kernel:
        q, k = chunked.l2norm(q), chunked.l2norm(k)
    q, k, value, g, b, w = (x.flatten(0, 1) for x in (q, k, v, g, b, w))
    boundaries = _boundaries(v, cu_seqlens, cp_context)
    output, state = chunked.delta_rule(q, k, value, g, b, w, boundaries, initial_state)
    output = output * (k.shape[-1] ** -0.5 if scale is None else scale)
    return output.to(v.dtype).view(v.shape), state if output_final_state else None


def chunk_gated_delta_rule(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    **options: Any,
) -> Result:
    return chunk_gdn2(q, k, v, g[..., None], beta[..., None], beta[..., None], **options)


def rms_norm_gated(
    x: torch.Tensor, g: torch.Tensor, weight: torch.Tensor, bias: None, *, eps: float
) -> torch.Tensor:
    return (F.rms_norm(x.float(), weight.shape, weight.float(), eps) * F.silu(g.float())).to(
        x.dtype
    )


# Those that the patches put into mcore's GDN.
STAND_INS: dict[str, Callable[..., Any]] = {
    "causal_conv1d": causal_conv1d,
    "l2norm": chunked.l2norm,
    "chunk_gated_delta_rule": chunk_gated_delta_rule,
    "chunk_gdn2": chunk_gdn2,
}


def portable(name: str, fast: Callable[..., Any] | None) -> Callable[..., Any]:
    """fla's function `fast` for half precision on a GPU, and its stand-in for all else."""
    stand_in = (STAND_INS | {"rms_norm_gated": rms_norm_gated})[name]
    if fast is None:
        return stand_in

    def choose(*args: Any, **options: Any) -> Any:
        x = args[0] if args else options["q"] if "q" in options else options["x"]
        return (fast if x.is_cuda and x.element_size() == 2 else stand_in)(*args, **options)

    return choose
