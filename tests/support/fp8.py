"""Block-FP8 checkpoints, made block by block, and their twins in full precision."""

import json
import re
import shutil
from itertools import product

import torch
from safetensors.torch import load_file, save_file

BLOCK = 16, 24  # Most tiny weights end in partial blocks.
_QUANTIZED = re.compile(r"_proj(_with_mqa)?(\.weight)?$|in_proj_(qkv|z|qkvz)\.weight$")


def _blocks(tensor):
    counts = [-(-n // size) for n, size in zip(tensor.shape[-2:], BLOCK, strict=True)]
    for i, j in product(*map(range, counts)):
        rows, columns = (
            slice(n * size, (n + 1) * size) for n, size in zip((i, j), BLOCK, strict=True)
        )
        yield (..., rows, columns), (..., slice(i, i + 1), slice(j, j + 1)), counts


def tensors_of(folder):
    return {k: v for file in folder.glob("model*.safetensors") for k, v in load_file(file).items()}


def dequantized(tensors):
    real = {k: v.float() for k, v in tensors.items() if not k.endswith("_scale_inv")}
    for name in real.keys() & {key.removesuffix("_scale_inv") for key in tensors.keys() - real}:
        for block, scale, _ in _blocks(real[name]):
            real[name][block] *= tensors[f"{name}_scale_inv"][scale].float()
    return real


def quantize(source, root, scale_dtype=torch.float32, **settings):
    """The folders of the FP8 checkpoint and of its twin."""
    tensors = {}
    for name, x in tensors_of(source).items():
        if not _QUANTIZED.search(name) or ".visual." in name:
            tensors[name] = (
                x if name.endswith(("A_log", "_bias", "layernorm.weight")) else x.bfloat16()
            )
            continue
        scales = torch.zeros(*x.shape[:-2], *next(_blocks(x))[2], dtype=scale_dtype)
        for block, scale, _ in _blocks(x):
            exact = x[block].abs().amax((-2, -1), keepdim=True) / 448
            scales[scale] = exact.log2().ceil().exp2() if settings.get("scale_fmt") else exact
            x[block] /= scales[scale]
        tensors |= {name: x.clamp(-448, 448).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
    fp8, twin = (shutil.copytree(source, root / name) for name in ("fp8", "twin"))
    save_file(tensors, fp8 / "model.safetensors")
    save_file(dequantized(tensors), twin / "model.safetensors")
    settings |= {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": BLOCK}
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": settings}
    (fp8 / "config.json").write_text(json.dumps(config))
    return fp8, twin
