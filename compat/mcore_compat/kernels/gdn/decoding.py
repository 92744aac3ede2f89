"""A GDN layer between its two projections, on cached states. Not differentiable.

A projected row holds query, key, value and output gate, and then GDN's beta and alpha, or GDN2's
decay, erase and write features. A call has whole prompts, or else one token for each sequence.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from ...fla import fla_function
from ..twin import Twin
from . import chunked


class Runs(NamedTuple):
    """Sequence i has rows `boundaries[i : i + 2]`, and its states in `slots[i]`."""

    boundaries: torch.Tensor
    slots: torch.Tensor
    positions: torch.Tensor
    """Of each row. A sequence that starts at position 0 ignores what its slot holds."""


class Gates(NamedTuple):
    a_log: torch.Tensor
    dt_bias: torch.Tensor
    norm: torch.Tensor
    eps: float
    key_heads: int
    per_channel: bool


def _convolve(
    projected: torch.Tensor, weight: torch.Tensor, ring: torch.Tensor, runs: Runs
) -> torch.Tensor:
    """The activated query, key and value. `ring[slot, position % taps]` keeps recent inputs."""
    channels, taps = weight.shape
    x, lengths = projected[:, :channels], runs.boundaries.diff()
    slots, positions = runs.slots.repeat_interleave(lengths), runs.positions
    recent = positions + taps > positions[runs.boundaries[1:] - 1].repeat_interleave(lengths)
    ring[slots[recent], positions[recent] % taps] = x[recent]
    if len(x) > len(runs.slots):
        return F.silu(chunked.causal_conv(x, weight, None, runs.boundaries)).to(x.dtype)
    earlier = positions[:, None] + torch.arange(1 - taps, 1, device=x.device)
    window = ring[slots[:, None], earlier % taps].masked_fill((earlier < 0)[..., None], 0)
    return F.silu((window.float() * weight.T).sum(1)).to(x.dtype)


@triton.jit
def _convolve_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    ring_ptr: tl.tensor,
    boundaries_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    out_ptr: tl.tensor,
    ROW: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sequence = tl.program_id(0)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channel < CHANNELS
    start, end = tl.load(boundaries_ptr + sequence), tl.load(boundaries_ptr + sequence + 1)
    first = tl.load(positions_ptr + start)
    ring = ring_ptr + tl.load(slots_ptr + sequence).to(tl.int64) * TAPS * CHANNELS + channel
    for step in range(tl.program_id(2), end - start, tl.num_programs(2)):
        row, position = start.to(tl.int64) + step, first + step
        x = tl.load(x_ptr + row * ROW + channel, mask=inside, other=0.0)
        total = x.to(tl.float32) * tl.load(weight_ptr + channel * TAPS + TAPS - 1, mask=inside)
        for back in tl.static_range(1, TAPS):
            if step >= back:
                source = x_ptr + (row - back) * ROW + channel
            else:
                source = ring + (position - back + TAPS) % TAPS * CHANNELS
            earlier = tl.load(source, mask=inside & (position >= back), other=0.0).to(tl.float32)
            total += earlier * tl.load(weight_ptr + channel * TAPS + TAPS - 1 - back, mask=inside)
        tl.store(out_ptr + row * CHANNELS + channel, total * tl.sigmoid(total), mask=inside)
        tl.store(ring + position % TAPS * CHANNELS, x, mask=inside & (row + TAPS >= end))


def _convolve_triton(
    projected: torch.Tensor, weight: torch.Tensor, ring: torch.Tensor, runs: Runs
) -> torch.Tensor:
    (channels, taps), block, sequences = weight.shape, 512, len(runs.slots)
    out = projected.new_empty(len(projected), channels)
    grid = sequences, triton.cdiv(channels, block), triton.cdiv(len(projected), 8 * sequences)
    _convolve_kernel[grid](
        projected, weight, ring, *runs, out, projected.shape[1], channels, taps, block
    )
    return out


convolve = Twin(_convolve, _convolve_triton)


def _recur(
    qkv: torch.Tensor, projected: torch.Tensor, gates: Gates, states: torch.Tensor, runs: Runs
) -> torch.Tensor:
    """Advance the fp32 `[slots, heads, key width, value width]` states; give the gated output."""
    return _in_chunks(chunked.delta_rule, qkv, projected, gates, states, runs)


def recur_long(
    qkv: torch.Tensor, projected: torch.Tensor, gates: Gates, states: torch.Tensor, runs: Runs
) -> torch.Tensor:
    """`recur` for long prompts: where fla's kernels can run, they take many tokens at once."""
    kernel = fla_function("chunk_gdn2" if gates.per_channel else "chunk_gated_delta_rule")
    if kernel is None or not qkv.is_cuda or qkv.element_size() != 2:
        return recur(qkv, projected, gates, states, runs)

    def rule(*inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        query, key, value, decay, erase, write, boundaries, _ = inputs
        heads = [x[None].to(qkv.dtype) for x in (query, key, value)]
        steps = [decay[None], erase[None].to(qkv.dtype), write[None].to(qkv.dtype)]
        steps = steps if gates.per_channel else [x.squeeze(-1) for x in steps[:2]]
        output, last = kernel(
            *heads, *steps, scale=1.0, output_final_state=True, cu_seqlens=boundaries
        )
        return output[0].float(), last

    return _in_chunks(rule, qkv, projected, gates, states, runs)


def _in_chunks(
    rule: Callable[..., tuple[torch.Tensor, torch.Tensor]],
    qkv: torch.Tensor,
    projected: torch.Tensor,
    gates: Gates,
    states: torch.Tensor,
    runs: Runs,
) -> torch.Tensor:
    _, heads, key_width, value_width = states.shape
    keys, values = gates.key_heads * key_width, heads * value_width

    def per_head(x: torch.Tensor, width: int) -> torch.Tensor:
        x = x.float().unflatten(1, (-1, width))
        return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], dim=1)

    query, key, value = qkv.split([keys, keys, values], dim=1)
    query, key = (chunked.l2norm(per_head(x, key_width)) for x in (query, key))
    z, features = projected[:, qkv.shape[1] :].float().tensor_split([values], dim=1)
    if gates.per_channel:
        rate, erase, write = features.split([keys, keys, values], dim=1)
        widths = key_width, value_width
    else:
        erase, rate = features.chunk(2, dim=1)
        write, widths = erase, (1, 1)
    decay = -gates.a_log.float().exp().repeat_interleave(widths[0]) * F.softplus(
        rate + gates.dt_bias
    )
    fresh = runs.positions[runs.boundaries[:-1]] == 0
    output, states[runs.slots] = rule(
        *(query * key_width**-0.5, key, per_head(value, value_width), per_head(decay, widths[0])),
        *(per_head(erase.sigmoid(), widths[0]), per_head(write.sigmoid(), widths[1])),
        *(runs.boundaries, states[runs.slots].masked_fill(fresh[:, None, None, None], 0)),
    )
    output = F.rms_norm(output, [value_width], gates.norm.float(), gates.eps)
    return (output.flatten(1) * F.silu(z)).to(qkv.dtype)


@triton.jit
def _load(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def _recur_kernel(
    qkv_ptr: tl.tensor,
    projected_ptr: tl.tensor,
    a_log_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    eps: tl.tensor,
    KEY_HEADS: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    states_ptr: tl.tensor,
    boundaries_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    out_ptr: tl.tensor,
    ROW: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """One program holds one head's state in registers, and walks its sequence's rows."""
    sequence, head = tl.program_id(0), tl.program_id(1)
    key_head = head // (HEADS // KEY_HEADS)
    KEYS: tl.constexpr = KEY_HEADS * K
    VALUES: tl.constexpr = HEADS * V
    i, j = tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_V)
    in_k, in_v, at_k, at_v = i < K, j < V, key_head * K + i, head * V + j
    start, end = tl.load(boundaries_ptr + sequence), tl.load(boundaries_ptr + sequence + 1)
    slot = tl.load(slots_ptr + sequence).to(tl.int64)
    held = states_ptr + ((slot * HEADS + head) * K + i[:, None]) * V + j[None, :]
    in_state = in_k[:, None] & in_v[None, :] & (slot > 0)  # Idle rows have slot 0.
    state = tl.load(held, mask=in_state & (tl.load(positions_ptr + start) > 0), other=0.0)
    norm = _load(norm_ptr + j, in_v)
    if PER_CHANNEL:
        speed = tl.exp(tl.load(a_log_ptr + key_head).to(tl.float32))
        bias = _load(dt_bias_ptr + at_k, in_k)
    else:
        speed = tl.exp(tl.load(a_log_ptr + head).to(tl.float32))
        bias = tl.load(dt_bias_ptr + head).to(tl.float32)
    for token in range(start, end):
        row = tl.cast(token, tl.int64)
        qkv = qkv_ptr + row * (2 * KEYS + VALUES)
        gates = projected_ptr + row * ROW + 2 * KEYS + VALUES
        query, key = _load(qkv + at_k, in_k), _load(qkv + KEYS + at_k, in_k)
        value, z = _load(qkv + 2 * KEYS + at_v, in_v), _load(gates + at_v, in_v)
        query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * K)
        key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
        if PER_CHANNEL:
            rate = _load(gates + VALUES + at_k, in_k) + bias
            erase = tl.sigmoid(_load(gates + VALUES + KEYS + at_k, in_k))
            write = tl.sigmoid(_load(gates + VALUES + 2 * KEYS + at_v, in_v))
        else:
            rate = tl.load(gates + VALUES + HEADS + head).to(tl.float32) + bias
            erase = tl.sigmoid(tl.load(gates + VALUES + head).to(tl.float32))
            write = erase
        # Softplus. A series serves where 1 + x would lose x.
        small = tl.exp(-tl.abs(rate))
        rest = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
        kept = tl.exp(-speed * (tl.maximum(rate, 0.0) + rest))
        state *= kept[:, None] if PER_CHANNEL else kept
        update = write * value - tl.sum(state * (erase * key)[:, None], axis=0)
        state += key[:, None] * update[None, :]
        output = tl.sum(state * query[:, None], axis=0)
        output *= tl.rsqrt(tl.sum(output * output) / V + eps) * norm * z * tl.sigmoid(z)
        tl.store(out_ptr + row * VALUES + at_v, output, mask=in_v)
    tl.store(held, state, mask=in_state)


def _recur_triton(
    qkv: torch.Tensor, projected: torch.Tensor, gates: Gates, states: torch.Tensor, runs: Runs
) -> torch.Tensor:
    _, heads, *widths = states.shape
    out = qkv.new_empty(len(qkv), heads * widths[1])
    blocks = [triton.next_power_of_2(width) for width in widths]
    _recur_kernel[len(runs.slots), heads](
        *(qkv, projected, *gates, states, *runs, out, projected.shape[1], heads, *widths, *blocks),
        num_warps=min(max(blocks[0] * blocks[1] // 2048, 1), 16),
        maxnreg=None if gates.per_channel else 128,  # So that two programs share a multiprocessor.
    )
    return out


recur = Twin(_recur, _recur_triton)
