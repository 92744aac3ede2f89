"""Scores a model's greedy answers in transformers, with none of the trainer's code."""

import argparse
import json
import math
from statistics import fmean

import pyarrow.parquet
import torch
from reward import compute_score
from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="an export's folder, or a name on the hub")
    parser.add_argument("rows", help="a parquet file from prepare.py")
    parser.add_argument("--max-new-tokens", type=int, default=256)
    parser.add_argument("--batch-size", type=int, default=256)
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(args.model).to(device)
    # cuDNN's attention would plan anew for every length of the cache.
    torch.backends.cuda.enable_cudnn_sdp(False)
    rows, results = pyarrow.parquet.read_table(args.rows).to_pylist(), []
    for start in range(0, len(rows), args.batch_size):
        batch = rows[start : start + args.batch_size]
        inputs = tokenizer.apply_chat_template(
            [row["prompt"] for row in batch],
            add_generation_prompt=True,
            padding=True,
            return_tensors="pt",
        ).to(device)
        tokens = model.generate(
            **inputs, max_new_tokens=args.max_new_tokens, do_sample=False, repetition_penalty=1.0
        )
        texts = tokenizer.batch_decode(
            tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True
        )
        for row, text in zip(batch, texts, strict=True):
            results.append(compute_score("", text, row["reward_model"]["ground_truth"], {}))
    means = {name: fmean(x[name] for x in results) for name in ("acc", "format")}
    error = math.sqrt(means["acc"] * (1 - means["acc"]) / len(results))
    print(json.dumps({"problems": len(results), **means, "standard_error": error}))


if __name__ == "__main__":
    main()
