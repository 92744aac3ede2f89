"""Gated DeltaNet: a layer against stock, its recurrence against fla, decoding against transformers.

Needs a GPU, Megatron-Core 0.20+, Transformer Engine and fla-core.
"""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import workload
from megatron.core.models.gpt import experimental_attention_variant_module_specs as specs
from megatron.core.transformer.spec_utils import build_module
from timing import PACKS, difference, measure, random, skipping
from transformers import AutoModelForCausalLM

import mcore_compat
import mcore_trainer
from mcore_compat.fla import fla_function, miscompiled_on_hopper
from mcore_trainer.rollout.engine import Engine
from mcore_trainer.rollout.interface import Sampling

HIDDEN, KEY_HEADS, HEADS, WIDTH = 2560, 16, 32, 128  # Qwen3.5-4B.
SEQUENCES = 256


def params_of(lengths: list[int]) -> Any:
    return mcore_compat.Pack.of(torch.zeros(sum(lengths)), lengths, "cuda").params


def build_layer(**fields: Any) -> torch.nn.Module:
    config = mcore_compat.transformer_config(
        dtype=torch.bfloat16,
        num_layers=1,
        hidden_size=HIDDEN,
        num_attention_heads=16,
        normalization="RMSNorm",
        activation_func=F.silu,
        experimental_attention_variant="gdn",
        linear_attention_freq=[1],
        linear_num_key_heads=KEY_HEADS,
        linear_num_value_heads=HEADS,
        **fields,
    )
    spec = specs.get_gated_delta_net_module_spec(config)
    return build_module(spec, config, layer_number=1, **mcore_compat.group_kwargs(spec.module))


def step(
    forward: Callable[[], torch.Tensor], inputs: list[torch.Tensor], grad: torch.Tensor
) -> list[torch.Tensor]:
    output = forward()
    return [output.detach(), *torch.autograd.grad(output, inputs, grad)]


def layer_row(ours: Any, stock: Any, lengths: list[int]) -> str:
    x, grad, params = *(random(sum(lengths), 1, HIDDEN) for _ in range(2)), params_of(lengths)

    def packed() -> torch.Tensor:
        return ours(x, None, packed_seq_params=params)[0]

    def one_at_a_time() -> torch.Tensor:
        return torch.cat([stock(sequence, None)[0] for sequence in x.split(lengths)])

    fast = partial(step, packed, [x, *ours.parameters()], grad)
    slow = partial(step, one_at_a_time, [x, *stock.parameters()], grad)
    with skipping("gdn_without_fla,gdn_hopper_backward,gdn_torch_packed"):
        (peer, peer_memory), expected = measure(slow), slow()[:2]
    (time_, memory), gap = measure(fast), difference(fast()[:2], expected)
    cells = f"{peer:.0f} ms, {peer_memory:.1f} GiB | {time_:.1f} ms, {memory:.1f} GiB"
    return f"{cells} | {peer / time_:.0f}x | {gap:.2%}"


def recurrence_row(lengths: list[int]) -> str:
    """The bare kernel is `chunk_kda`, on gates already broadcast, where fla's GDN cannot train."""
    q, k, v, grad = (random(1, sum(lengths), HEADS, WIDTH) for _ in range(4))
    q, k = (F.normalize(x.detach(), dim=-1).requires_grad_() for x in (q, k))
    g, beta = ((sign * torch.rand(q.shape[:3], device="cuda")).requires_grad_() for sign in (-1, 1))
    wide = g.detach()[..., None].repeat(1, 1, 1, WIDTH).requires_grad_()
    boundaries = params_of(lengths).cu_seqlens_q

    def run(kernel: Any, decay: torch.Tensor) -> torch.Tensor:
        return kernel(q, k, v, decay, beta, cu_seqlens=boundaries)[0]

    ours = partial(run, mcore_compat.gdn_attribute("chunk_gated_delta_rule"), g)
    name, decay = ("chunk_kda", wide) if miscompiled_on_hopper() else ("chunk_gated_delta_rule", g)
    bare, _ = measure(
        partial(step, partial(run, fla_function(name), decay), [q, k, v, decay, beta], grad)
    )
    both, _ = measure(partial(step, ours, [q, k, v, g, beta], grad))
    with torch.no_grad():
        scalar, _ = measure(partial(run, fla_function("chunk_gated_delta_rule"), g))
        forward, _ = measure(ours)
    return f"{bare:.2f} ms | {both:.2f} ms | {both / bare:.2f} | {scalar:.2f} ms | {forward:.2f} ms"


def seconds(generate: Callable[[int], object]) -> float:
    generate(4)
    torch.cuda.synchronize()
    start = time.perf_counter()
    generate(workload.NEW_TOKENS)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def decoding_row() -> str:
    """Every prompt differs, so nothing is shared. transformers runs fla's kernels."""
    with torch.device("cuda"):
        peer = AutoModelForCausalLM.from_config(workload.QWEN3_5_08B, dtype=torch.bfloat16).eval()
    with tempfile.TemporaryDirectory() as folder:
        peer.save_pretrained(folder)
        model = mcore_trainer.load_model(folder, torch.bfloat16)
    prompts = torch.randint(model.vocab_size, (SEQUENCES, workload.PROMPT_TOKENS))
    engine = Engine(model, max_length=workload.PROMPT_TOKENS + workload.NEW_TOKENS)
    engine.generate(prompts.tolist(), 1, Sampling(workload.NEW_TOKENS))  # Captures the graph.
    ours = seconds(lambda new: engine.generate(prompts.tolist(), 1, Sampling(new)))
    options = {"attention_mask": torch.ones_like(prompts).cuda(), "do_sample": True, "top_k": 0}
    theirs = seconds(lambda new: peer.generate(prompts.cuda(), max_new_tokens=new, **options))
    return f"{theirs:.2f} s | {ours:.2f} s | {theirs / ours:.1f}x"


def main() -> None:
    mcore_trainer.initialize()
    print(torch.cuda.get_device_name(), mcore_compat.installed())
    ours, stock = build_layer(), build_layer(gdn_kernel_backend="torch")
    stock.load_state_dict(ours.state_dict())
    print("\n| Pack | Stock, one sequence at a time | Ours | Speed-up | Difference |")
    for name in ("RL", "long"):
        print(f"| {name} | {layer_row(ours, stock, PACKS[name])} |", flush=True)
    print("\n| Pack | Bare kernel | Ours | Ratio | Bare GDN forward | Our forward |")
    for name, lengths in PACKS.items():
        print(f"| {name} | {recurrence_row(lengths)} |", flush=True)
    print(f"\n| transformers | Ours | Speed-up |\n| {decoding_row()} |")


if __name__ == "__main__":
    main()
