"""Makes the demo's tiny model, with random weights, and its data: reverse three digits."""

import argparse
import random
from functools import partial
from pathlib import Path

import pyarrow
import pyarrow.parquet
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import (
    AutoModelForCausalLM,
    DeepseekV3Config,
    DeepseekV32Config,
    PreTrainedModel,
    PreTrainedTokenizerFast,
    Qwen3_5TextConfig,
)

from mcore_trainer.models.gdn2 import GDN2Config

SYMBOLS = [*"0123456789", "=", "<eos>"]
HELD_OUT = 200
MLA = {
    **{"q_lora_rank": 32, "kv_lora_rank": 32, "first_k_dense_replace": 2},
    **{"qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16},
}
# A prompt and its answer have 7 tokens, of which sparse attention sees 5.
DSA = MLA | {"index_topk": 5, "index_n_heads": 16, "index_head_dim": 32}
GDN = {
    **{"layer_types": ["linear_attention", "full_attention"], "head_dim": 32},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    **{"linear_key_head_dim": 32, "linear_value_head_dim": 32},
}
CONFIGS = {
    "mla": partial(DeepseekV3Config, **MLA),
    "dsa": partial(DeepseekV32Config, **DSA),
    "gdn": partial(Qwen3_5TextConfig, **GDN),
    "gdn2": partial(GDN2Config, **GDN),
}


def make_tokenizer() -> PreTrainedTokenizerFast:
    """One token per symbol. A chat is its messages and then `=`."""
    tokenizer = Tokenizer(models.BPE({symbol: id_ for id_, symbol in enumerate(SYMBOLS)}, []))
    tokenizer.decoder = decoders.Fuse()
    template = "{% for message in messages %}{{ message.content }}{% endfor %}="
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<eos>", chat_template=template
    )


def make_model(attention: str) -> PreTrainedModel | GDN2Config:
    """For GDN2, only a config: the trainer draws its weights."""
    config = CONFIGS[attention](
        vocab_size=len(SYMBOLS),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        rope_parameters={"rope_type": "default", "rope_theta": 10.0},
        initializer_range=0.06,
        bos_token_id=None,
        eos_token_id=SYMBOLS.index("<eos>"),
    )
    return config if attention == "gdn2" else AutoModelForCausalLM.from_config(config)


def make_row(digits: str) -> dict[str, object]:
    return {
        "data_source": "reverse",
        "prompt": [{"role": "user", "content": digits}],
        "reward_model": {"style": "rule", "ground_truth": digits[::-1]},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--attention", choices=CONFIGS, default="mla")
    args = parser.parse_args()

    torch.manual_seed(args.seed)
    make_model(args.attention).save_pretrained(args.folder / "model")
    make_tokenizer().save_pretrained(args.folder / "model")
    rows = [make_row(f"{number:03}") for number in range(1000)]
    random.Random(args.seed).shuffle(rows)
    for name, part in {"test": rows[:HELD_OUT], "train": rows[HELD_OUT:]}.items():
        pyarrow.parquet.write_table(
            pyarrow.Table.from_pylist(part), args.folder / f"{name}.parquet"
        )


if __name__ == "__main__":
    main()
