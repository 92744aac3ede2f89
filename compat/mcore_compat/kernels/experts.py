"""Mixture-of-experts layers with no host synchronisation, so that a CUDA graph can hold them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from .hardware import takes_large_tiles
from .pointwise import swiglu
from .twin import Twin


class ExpertWeights:
    """One projection of every expert, read where the tensors lie: they are never stacked."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        if any(weight.data_ptr() % 16 or not weight.is_contiguous() for weight in weights):
            raise ValueError("Expert weights must be contiguous and aligned to 16 bytes.")
        self.weights = list(weights)
        self.addresses = torch.tensor([w.data_ptr() for w in weights], device=weights[0].device)


def _grouped_linear(
    x: torch.Tensor, experts: ExpertWeights, order: torch.Tensor, bounds: torch.Tensor
) -> torch.Tensor:
    """Row `i` of the result is row `i // k` of `x` through its expert, for k = len(order) / len(x).

    Expert `e` has the rows `order[bounds[e]:bounds[e + 1]]`.
    """
    out = x.new_empty(len(order), len(experts.weights[0]))
    for weight, rows in zip(experts.weights, order.tensor_split(bounds.tolist())[1:], strict=False):
        out[rows] = F.linear(x[rows // (len(order) // len(x))], weight)
    return out


@triton.jit
def _grouped_linear_kernel(
    x_ptr: tl.tensor,
    addresses_ptr: tl.tensor,
    order_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    out_ptr: tl.tensor,
    FAN_OUT: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    expert = tl.program_id(1)
    weight_ptr = tl.load(addresses_ptr + expert).to(tl.pointer_type(x_ptr.dtype.element_ty))
    weight_ptr = tl.multiple_of(weight_ptr, 16)
    column = (tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    stop = tl.load(bounds_ptr + expert + 1)
    for start in range(tl.load(bounds_ptr + expert), stop, BLOCK_M):
        place = start + tl.arange(0, BLOCK_M)
        row = tl.load(order_ptr + place, mask=place < stop, other=0)[:, None]
        real = (place < stop)[:, None]
        total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for offset in range(0, K, BLOCK_K):
            k = offset + tl.arange(0, BLOCK_K)
            x_at, weight_at = row // FAN_OUT * K + k[None, :], column * K + k[:, None]
            x = tl.load(x_ptr + x_at, mask=real & (k[None, :] < K), other=0.0)
            weight = tl.load(weight_ptr + weight_at, (column < N) & (k[:, None] < K), other=0.0)
            total = tl.dot(x, weight, total, input_precision="ieee")
        tl.store(out_ptr + row * N + column, total, mask=real & (column < N))


def _grouped_linear_triton(
    x: torch.Tensor, experts: ExpertWeights, order: torch.Tensor, bounds: torch.Tensor
) -> torch.Tensor:
    count, (n, k) = len(experts.weights), experts.weights[0].shape
    out = x.new_empty(len(order), n)
    block_m, block_n, block_k = 16 if len(order) <= 8 * count else 64, 64, 256 // x.element_size()
    if len(order) > 128 * count and takes_large_tiles(x):  # A prefill, bound by arithmetic.
        block_m, block_n, block_k = 128, 256, 64
    _grouped_linear_kernel[triton.cdiv(n, block_n), count](
        *(x, experts.addresses, order, bounds, out, len(order) // len(x), n, k),
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
        num_warps=8 if block_m == 128 else 4,
    )
    return out


grouped_linear = Twin(_grouped_linear, _grouped_linear_triton)


def mix_experts(
    x: torch.Tensor,
    chosen: torch.Tensor,
    gates: torch.Tensor,
    up: ExpertWeights,
    down: ExpertWeights,
    *,
    partial: bool = False,
) -> torch.Tensor:
    """For each row of `x`, the sum of its `chosen` SwiGLU experts, weighted by `gates`.

    With `partial`, a number outside the given experts stands for another rank's, and adds nothing.
    """
    experts, order = chosen.flatten().short().sort()  # A radix sort pays for each byte.
    every = torch.arange(len(up.weights) + 1, dtype=experts.dtype, device=x.device)
    bounds = torch.searchsorted(experts, every, out_int32=True)
    outputs = grouped_linear(swiglu(grouped_linear(x, up, order, bounds)), down, order, bounds)
    outputs = outputs.view(*chosen.shape, -1)
    if partial:
        outputs = outputs.where(((chosen >= 0) & (chosen < len(up.weights)))[..., None], 0)
    return (outputs * gates[..., None]).sum(dim=1).to(x.dtype)
