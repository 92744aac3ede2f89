"""Times the rollout engine on several shapes against its memory floor. Needs a GPU.

The floor reads, for each new token, all weights once and every sequence's cache once, at the
bandwidth of a large copy. Of a DSA cache it reads the indexer's keys and top-k latents, and a
GDN state it reads and writes. Weights are random, in bf16.
"""

import time

import torch
import workload
from transformers import DeepseekV3Config, DeepseekV32Config, LlamaConfig, PreTrainedConfig
from triton.testing import do_bench

import mcore_trainer
from mcore_trainer.models.model import Model
from mcore_trainer.rollout.cache import row_bytes
from mcore_trainer.rollout.decoder import Decoder
from mcore_trainer.rollout.engine import Engine
from mcore_trainer.rollout.interface import Sampling

LLAMA_1B = LlamaConfig(
    vocab_size=128_256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    tie_word_embeddings=True,
)
MLA_MOE = DeepseekV3Config(
    hidden_size=2048,
    intermediate_size=11_264,
    moe_intermediate_size=1408,
    num_hidden_layers=8,
    first_k_dense_replace=1,
    num_attention_heads=16,
    num_key_value_heads=16,
    q_lora_rank=None,
    n_routed_experts=64,
    n_group=1,
    topk_group=1,
    num_experts_per_tok=6,
    tie_word_embeddings=True,
)
DSA = DeepseekV32Config(
    hidden_size=2048,
    intermediate_size=11_264,
    num_hidden_layers=8,
    first_k_dense_replace=8,
    num_attention_heads=32,
    num_key_value_heads=32,
    index_n_heads=32,
    tie_word_embeddings=True,
)
# Name, config, prompts, prompt tokens, sampling.
CASES = [
    ("Qwen3-0.6B", workload.QWEN3_06B, 32, 128, Sampling(256)),
    ("Qwen3-0.6B, top-p 0.9", workload.QWEN3_06B, 32, 128, Sampling(256, top_p=0.9)),
    ("Qwen3-0.6B", workload.QWEN3_06B, 1, 4000, Sampling(256)),
    ("Qwen3-0.6B", workload.QWEN3_06B, 128, 100, Sampling(128)),
    ("Llama-3.2-1B", LLAMA_1B, 32, 500, Sampling(256)),
    ("MLA + 64 experts, 8 layers", MLA_MOE, 32, 1000, Sampling(256)),
    ("DSA, 8 layers", DSA, 32, 4000, Sampling(256)),
    ("Qwen3.5-0.8B", workload.QWEN3_5_08B, 32, 128, Sampling(256)),
    ("Qwen3.5-0.8B", workload.QWEN3_5_08B, 32, 4000, Sampling(256)),
]


def copy_bandwidth() -> float:
    source, target = torch.randn(2, 2**28, device="cuda")
    return 2 * source.nbytes / do_bench(lambda: target.copy_(source), return_mode="median") * 1e3


def measure(
    config: PreTrainedConfig, prompts: int, length: int, sampling: Sampling
) -> tuple[float, float]:
    """The seconds of a warm rollout, prefill included, and the bytes of its floor."""
    model = workload.random_model(config)
    sequences, new = prompts * workload.SAMPLES, sampling.max_new_tokens
    engine = Engine(model, max_length=length + new, max_sequences=sequences)
    tokens = torch.randint(config.vocab_size, (prompts, length)).tolist()
    for _ in range(2):
        start = time.perf_counter()
        engine.generate(tokens, workload.SAMPLES, sampling)
    return time.perf_counter() - start, floor_bytes(model, sequences, length, new)


def floor_bytes(model: Model, sequences: int, length: int, new: int) -> float:
    context = length + new / 2
    attended = min(context, getattr(model.source.config, "index_topk", context))
    decoder = Decoder(model, length + new)
    cache = sum(  # An indexer's rows have no head axis, and are all read.
        row_bytes([row]) * (context if len(row[0]) == 1 else attended)
        for row in decoder.cache_rows[: -1 if decoder.has_routes else None]
    )
    cache += 2 * row_bytes(decoder.state_rows)
    weights = sum(weight.nbytes for weight in model.parameters())
    return new * (weights + sequences * cache)


def main() -> None:
    mcore_trainer.initialize("cuda")
    bandwidth = copy_bandwidth()
    print(f"{torch.cuda.get_device_name()}, {bandwidth / 1e12:.2f} TB/s\n")
    print("| Shape | Sequences | Prompt + new tokens | Rollout | Floor | Ratio |")
    print("|---|---|---|---|---|---|")
    for name, config, prompts, length, sampling in CASES:
        seconds, size = measure(config, prompts, length, sampling)
        floor = size / bandwidth
        print(
            f"| {name} | {prompts * workload.SAMPLES} | {length} + {sampling.max_new_tokens} "
            f"| {seconds:.2f} s | {floor:.2f} s | {seconds / floor:.1f} |"
        )


if __name__ == "__main__":
    main()
