"""The models' shapes, and the standard step's model and prompts."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    DeepseekV3Config,
    DeepseekV32Config,
    LlamaConfig,
    PreTrainedConfig,
    PreTrainedTokenizerFast,
    Qwen3_5TextConfig,
    Qwen3Config,
)

PROMPTS, SAMPLES, PROMPT_TOKENS, NEW_TOKENS = 32, 8, 128, 256

QWEN3_06B = Qwen3Config(
    vocab_size=151_936,
    hidden_size=1024,
    intermediate_size=3072,
    num_hidden_layers=28,
    num_attention_heads=16,
    num_key_value_heads=8,
    head_dim=128,
    tie_word_embeddings=True,
)
QWEN3_4B = Qwen3Config(
    vocab_size=151_936,
    hidden_size=2560,
    intermediate_size=9728,
    num_hidden_layers=36,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=128,
    tie_word_embeddings=True,
)
LLAMA_1B = LlamaConfig(
    vocab_size=128_256,
    max_position_embeddings=131_072,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    tie_word_embeddings=True,
)
MLA_MOE = DeepseekV3Config(
    max_position_embeddings=163_840,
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
QWEN3_5_08B = Qwen3_5TextConfig(
    hidden_size=1024,
    intermediate_size=3584,
    num_hidden_layers=24,
    num_attention_heads=8,
    num_key_value_heads=2,
    linear_num_value_heads=16,
    tie_word_embeddings=True,
)


def random_model(config: PreTrainedConfig) -> Any:
    from mcore_trainer.models.model import Model
    from mcore_trainer.models.source import Source

    model = Model(Source(Path(), config, {}), torch.bfloat16, torch.device("cuda"), {})
    for name, weight in model.named_parameters():
        mean = (
            -3 if name.endswith("A_log") else weight.dim() == 1
        )  # GDN's states then last a while.
        weight.data.normal_(mean, std=0.02)
    return model


def lengths(prompt_tokens: int, responses: Sequence[int]) -> str:
    low, high = min(responses), max(responses)
    return f"{prompt_tokens} + {low}" + (f" to {high}" if high > low else "")


def chosen(cases: Sequence[Any], names: Sequence[str]) -> list[Any]:
    """The cases with one of these in their name; with none, all."""
    return [case for case in cases if any(name in case.name for name in names or [""])]


def prepare(folder: Path) -> None:
    """Write `model/` and `prompts.jsonl`. Token number i is the word `ti`."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(QWEN3_06B, dtype=torch.bfloat16)
    model.save_pretrained(folder / "model")
    del model
    torch.cuda.empty_cache()

    words = [f"t{number}" for number in range(QWEN3_06B.vocab_size - 1)] + ["<eos>"]
    tokenizer = Tokenizer(models.WordLevel({word: id_ for id_, word in enumerate(words)}, "t0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<eos>", pad_token="<eos>"
    ).save_pretrained(folder / "model")
    with (folder / "prompts.jsonl").open("w") as file:
        for ids in torch.randint(len(words) - 1, (8 * PROMPTS, PROMPT_TOKENS)).tolist():
            prompt = " ".join(words[id_] for id_ in ids)
            row = {"prompt": prompt, "data_source": "random", "reward_model": {"ground_truth": ""}}
            print(json.dumps(row), file=file)
