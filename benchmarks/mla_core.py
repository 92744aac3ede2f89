"""MLA's core attention on packs, forward and backward: the drop-in against stock and PyTorch.

32 heads, QK 192, V 128. Needs Megatron-Core 0.18+, Transformer Engine (TE) and flash-attn.
"""

import os
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer.spec_utils import build_module
from timing import PACKS, difference, measure, random, skipping
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

import mcore_compat
import mcore_trainer

Attention = Callable[..., torch.Tensor]


def core(use_te: bool) -> Attention:
    config = mcore_compat.transformer_config(
        dtype=torch.bfloat16,
        use_te=use_te,
        multi_latent_attention=True,
        num_layers=1,
        hidden_size=1024,
        num_attention_heads=32,
        attention_dropout=0.0,
        rotary_scaling_factor=1.0,
    )
    spec = mcore_compat.block_spec(config).layer_specs[0].submodules.self_attention
    layer = build_module(spec, config, layer_number=1, **mcore_compat.group_kwargs(spec.module))
    return lambda q, k, v, params: layer._run_core_attention(
        q, k, v, None, packed_seq_params=params
    )


def padded_varlen(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, params: Any) -> torch.Tensor:
    bounds, longest = params.cu_seqlens_q, params.max_seqlen_q
    padded = F.pad(v, (0, 64))
    return varlen_attn(q, k, padded, bounds, bounds, longest, longest, window_size=(-1, 0))[
        ..., :128
    ]


def one_at_a_time(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, params: Any) -> torch.Tensor:
    lengths = params.cu_seqlens_q.diff().tolist()
    sequences = zip(*(x[None].split(lengths, dim=1) for x in (q, k, v)), strict=True)
    attend = partial(F.scaled_dot_product_attention, is_causal=True)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        outputs = [attend(*(x.transpose(1, 2) for x in qkv)).transpose(1, 2) for qkv in sequences]
    return torch.cat(outputs, dim=1)[0]


def step(attention: Attention, inputs: list[torch.Tensor], params: Any) -> list[torch.Tensor]:
    *qkv, grad = inputs
    output = attention(*qkv, params).flatten(1)
    return [output.detach(), *torch.autograd.grad(output, qkv, grad.flatten(1))]


def main() -> None:
    mcore_trainer.initialize()
    from transformer_engine.pytorch.attention.dot_product_attention import _attention_backends

    with_te = core(use_te=True)
    paths = {
        "Stock, TE with cuDNN": with_te,
        "Ours, TE with cuDNN": with_te,
        "Ours, TE with flash-attn forced": with_te,
        "PyTorch: V padded, varlen": padded_varlen,
        "PyTorch: cuDNN, one sequence at a time": one_at_a_time,
        "Ours, no TE": core(use_te=False),
    }
    rows: dict[str, list[str]] = {name: [] for name in paths}
    for lengths in PACKS.values():
        params = mcore_compat.Pack.of(torch.zeros(sum(lengths)), lengths, "cuda").params
        inputs = [random(sum(lengths), 32, width) for width in (192, 192, 128, 128)]
        expected = step(padded_varlen, inputs, params)
        for name, attention in paths.items():
            os.environ["NVTE_FUSED_ATTN"] = "0" if "forced" in name else "1"
            _attention_backends["backend_selection_requires_update"] = True
            with skipping("all") if name.startswith("Stock") else nullcontext():
                milliseconds, _ = measure(partial(step, attention, inputs, params))
                agrees = difference(step(attention, inputs, params), expected) < 0.01
            rows[name].append(f"{milliseconds:.2f} ms" + ("" if agrees else " (WRONG)"))
    print(torch.cuda.get_device_name(), mcore_compat.installed())
    for name, cells in {"Path": list(PACKS), **rows}.items():
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
