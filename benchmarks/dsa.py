"""DeepSeek sparse attention, forward and backward: its core, and a whole layer of GLM-5's shape.

Needs Megatron-Core 0.19+. The per-head peer is that of 0.16.1, which pip fetches once.
"""

import argparse
import runpy
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.models.gpt import experimental_attention_variant_module_specs as specs
from megatron.core.transformer.experimental_attention_variant import dsa
from megatron.core.transformer.spec_utils import build_module
from timing import PACKS, difference, measure, random, skipping

import mcore_compat
import mcore_trainer
from mcore_compat.kernels.dsa.attention import sparse_attention
from mcore_compat.kernels.dsa.selection import Index, select_keys
from mcore_compat.kernels.dsa.spans import Spans
from mcore_patches.audit import releases

TOPK, SCALE = 2048, 192**-0.5
OLD_DSA = "megatron/core/transformer/experimental_attention_variant/dsa.py"
GLM_5 = {
    **{"num_layers": 1, "hidden_size": 6144, "ffn_hidden_size": 12288, "num_attention_heads": 64},
    **{"q_lora_rank": 2048, "kv_lora_rank": 512, "qk_head_dim": 192, "v_head_dim": 256},
    **{"dsa_indexer_n_heads": 32, "dsa_indexer_head_dim": 128, "dsa_indexer_topk": TOPK},
    **{
        "multi_latent_attention": True,
        "experimental_attention_variant": "dsa",
        "rope_type": "rope",
    },
    **{"normalization": "RMSNorm", "qk_layernorm": True, "add_bias_linear": False},
    **{"gated_linear_unit": True, "activation_func": F.silu, "bias_activation_fusion": False},
    **{"attention_dropout": 0.0, "hidden_dropout": 0.0, "rotary_scaling_factor": 1.0},
}
LOSSES = {
    "none": {},
    "sparse": {"dsa_indexer_loss_coeff": 0.01, "dsa_indexer_use_sparse_loss": True},
    "dense": {"dsa_indexer_loss_coeff": 0.01},
}


def step(attend: Callable[..., torch.Tensor], inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    output = attend(*inputs[:-1])
    return [output.detach(), *torch.autograd.grad(output, inputs[:-1], inputs[-1].view_as(output))]


def time_core(tokens: int, heads: int, latent: bool, peer: Callable[..., Any] | None) -> None:
    spans = Spans.causal(torch.tensor([0, tokens], device="cuda"), tokens)
    index = Index(random(tokens, 32, 128), random(tokens, 32), random(tokens, 128))
    selection = select_keys(index, spans, TOPK)
    del index
    width, value = (576, 512) if latent else (192, 128)
    shapes = [(1, width)] if latent else [(heads, width), (heads, value)]
    inputs = [random(tokens, *shape) for shape in [(heads, width), *shapes, (heads, value)]]

    def ours(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor | int = value) -> torch.Tensor:
        return sparse_attention(q, k, v, selection, SCALE)

    milliseconds, memory = measure(partial(step, ours, inputs))
    # Two products forward and five backward, for the selected pairs only.
    flops = 2 * int((selection >= 0).sum()) * heads * (4 * width + 3 * value)
    row = f"| {tokens} | {heads} | {width}/{value} | {milliseconds:.1f} ms, {memory:.1f} GiB "
    row += f"| {flops / milliseconds / 1e9:.0f} TFLOP/s "
    if peer is not None:
        results = [x.float().cpu() for x in step(ours, inputs)]
        indices = (selection if latent else selection.where(selection >= 0, 0)).long()[None]

        def theirs(*tensors: torch.Tensor) -> torch.Tensor:
            return peer(*(x[:, None] for x in tensors), indices, SCALE)

        peer_time, peer_memory = measure(partial(step, theirs, inputs))
        distance = difference(step(theirs, inputs), results)
        row += (
            f"| stock {peer_time:.0f} ms, {peer_memory:.0f} GiB | {peer_time / milliseconds:.1f}x "
        )
        row += f"| differs by {distance:.2%} "
    print(row + "|", flush=True)
    torch.cuda.empty_cache()


def time_layer(name: str, lengths: list[int], loss: str, skip: str = "") -> None:
    config = mcore_compat.transformer_config(dtype=torch.bfloat16, **GLM_5, **LOSSES[loss])
    spec = specs.get_transformer_block_with_experimental_attention_variant_spec(config)
    layer = build_module(spec.layer_specs[0], config).cuda().bfloat16()
    optimizer = torch.optim.AdamW([x for x in layer.parameters() if x.requires_grad], fused=True)
    params = mcore_compat.Pack.of(torch.zeros(sum(lengths)), lengths, "cuda").params
    x, grad = random(sum(lengths), 1, 6144), random(sum(lengths), 1, 6144)

    def train() -> None:
        x.grad = None
        optimizer.zero_grad()
        layer(x, attention_mask=None, packed_seq_params=params)[0].backward(grad)
        optimizer.step()

    with skipping(skip) if skip else nullcontext():
        milliseconds, memory = measure(train)
    if not all(p.grad.isfinite().all() for p in [x, *optimizer.param_groups[0]["params"]]):
        raise SystemExit(f"{name}: a gradient is not finite.")
    path = "mcore's core" if skip else "ours"
    print(
        f"| {name} | loss: {loss} | {path} | {milliseconds:.0f} ms, {memory:.1f} GiB |", flush=True
    )
    torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--old", default="0.16.1", help="a release, or the folder of one")
    mcore_trainer.initialize()
    old = runpy.run_path(str(releases.locate(parser.parse_args().old) / OLD_DSA))["unfused_dsa_fn"]
    new = partial(dsa._unfused_absorbed_dsa_fn.__wrapped__, v_channels=512)
    print(torch.cuda.get_device_name(), mcore_compat.installed())
    # At 16,384 tokens, stock takes 121 GiB.
    tokens = 16384 if torch.cuda.mem_get_info()[0] > 130 * 2**30 else 8192
    for length in (4096, tokens):
        time_core(length, 16, True, new)
        time_core(length, 16, False, old)
    for latent in (True, False):
        time_core(16384, 128, latent, None)
    for loss in LOSSES:
        time_layer("65,536 tokens", [65536], loss)
    for name, lengths in {"4,096 tokens": [4096], "4 x 1,024 tokens": [1024] * 4}.items():
        time_layer(name, lengths, "none")
        time_layer(name, lengths, "none", skip="dsa_chunked,dsa_short,dsa_short_expanded")
    for name in ("RL", "long-tailed"):
        time_layer(f"{name} pack", PACKS[name], "none")


if __name__ == "__main__":
    main()
