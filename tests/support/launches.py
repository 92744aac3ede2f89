"""Calls every Triton launcher at the widths of published models, on a card of `cards.CARDS`.

python -m support.launches B200 report.json
"""

import ast
import json
import sys
from pathlib import Path

import torch
import triton
from torch import bfloat16, empty, float32, int32, int64

from mcore_compat.kernels import cache_write, flash, linear, logits, sampling
from mcore_compat.kernels.add_norm import add_norm
from mcore_compat.kernels.dsa.attention import sparse_attention
from mcore_compat.kernels.dsa.selection import index_scores, top_columns
from mcore_compat.kernels.dsa.spans import Spans
from mcore_compat.kernels.experts import ExpertWeights, grouped_linear
from mcore_compat.kernels.gated_linear import gated_linear
from mcore_compat.kernels.gdn import decoding
from mcore_compat.kernels.heads import split_heads
from mcore_compat.kernels.paged_attention import PAGE, Bundles, Pages, bundle_size, paged_attention
from mcore_compat.kernels.pointwise import rms_norm
from mcore_compat.kernels.rope import rope

from .cards import CARDS, pretend

TOKENS, TOP_K = 4096, 2048


def leaf(*shape):
    return empty(shape, requires_grad=True)


def backward(*outputs):
    """Autograd's engine would leave the pretence of a GPU behind."""
    with torch.no_grad():
        outputs[0].grad_fn.apply(*map(torch.empty_like, outputs))


def causal(heads, groups, width, value):
    inputs = leaf(TOKENS, heads, width), leaf(TOKENS, groups, width), leaf(TOKENS, groups, value)
    segments = flash.Segments(empty(8, 5, dtype=int32), 1024)
    backward(flash.CausalAttention.apply(*inputs, segments, 0.1))


def masked(heads, width, value):
    inputs = (leaf(TOKENS, heads, x) for x in (width, width, value))
    backward(sparse_attention(*inputs, empty(TOKENS, TOP_K, dtype=int32), 0.1))


def latent(heads):
    inputs = leaf(TOKENS, heads, 576), leaf(TOKENS, 1, 576), 512
    backward(sparse_attention(*inputs, empty(TOKENS, TOP_K, dtype=int32), 0.1))


def _decode(query, cache, value, bundled, page=PAGE):
    rows, size = len(query), bundle_size(query.shape[1] // cache.shape[1])
    bundles = Bundles(empty(rows, dtype=int32), empty(-(-rows // size), 2, dtype=int32), 512)
    table = empty(rows, TOP_K // page, dtype=int32)
    pages = Pages(table, empty(rows, dtype=int32), page, bundles if bundled else None)
    paged_attention(query, cache, pages, 0.1, value)


def decode_gqa(rows, heads, groups, width, bundled):
    _decode(empty(rows, heads, width), empty(TOKENS, groups, 2 * width), width, bundled)


def decode_mla(rows, heads, bundled, page):
    _decode(empty(rows, heads, 576), empty(TOKENS, 1, 576), 512, bundled, page)


def indexer(heads, decodes):
    rows, window = 256, slice(0, 16384)
    spans = Spans(*empty(2, rows, dtype=int32 if decodes else int64))
    slots = empty(rows, window.stop, dtype=int32) if decodes else None
    index = empty(rows, heads, 128), empty(rows, heads), empty(window.stop, 128), True
    top_columns(index_scores(*index, spans, window, slots), TOP_K)


def experts(rows, count, outputs, width):
    weights = ExpertWeights([empty(outputs, width)] * count)
    routes = empty(8 * rows, dtype=int64), empty(count + 1, dtype=int32)
    grouped_linear(empty(rows, width), weights, *routes)


def output_layer(vocabulary, width):
    inputs = empty(TOKENS, width), empty(vocabulary, width), empty(TOKENS, dtype=int64), 1.0
    logits.part_stats(*inputs)
    logits.logit_grads(*inputs, empty(5, TOKENS, dtype=float32))


def sample(vocabulary, top_p):
    scores = empty(256, vocabulary, dtype=float32)
    floor = sampling.lowest_kept(scores, 1.0, -1, top_p)
    sampling.draw(scores, 1.0, floor, empty(256, dtype=float32))


def project(rows, outputs, width, biased, gated):
    """Without the test by which `linear` leaves a product to cuBLAS."""
    bias = empty(outputs) if biased else None
    linear.launch(empty(rows, width), empty(outputs, width), bias, gated)


def norm_and_mlp(width, inner):
    rms_norm(empty(8, width), empty(width), 1e-6, empty(8, width))
    backward(*add_norm(leaf(TOKENS, width), leaf(TOKENS, width), leaf(width), 1e-6, False))
    backward(gated_linear(leaf(TOKENS, 2 * inner), leaf(width, inner), leaf(TOKENS, width)))


def _placement(rows, turned):
    return cache_write.Placement(*empty(2, rows, turned // 2, dtype=float32), empty(rows).long())


def gqa_heads(heads, groups, width, normed):
    norms = [leaf(width) if normed else None] * 2
    qkv, cache = leaf(8, groups, heads // groups + 2, width), empty(TOKENS, groups, 2 * width)
    backward(*split_heads(qkv, *norms, 1e-6, empty(8, width, dtype=float32)))
    cache_write.write_gqa(qkv.flatten(1), *norms, 1e-6, _placement(8, width), cache)


def gated_heads(heads, groups, width, turned):
    qkv, cache = empty(8, 2 * (heads + groups) * width), empty(TOKENS, groups, 2 * width)
    at = _placement(8, turned)
    cache_write.write_gqa(qkv, empty(width), empty(width), 1e-6, at, cache, True, True)
    backward(rope(leaf(TOKENS, 1, heads, width)[..., :turned], empty(TOKENS, turned), False, 1.0))


def mla_heads(heads, width, index_heads):
    inputs, at = (empty(8, heads, width), empty(8, 576), empty(512), 1e-6), _placement(8, 64)
    cache_write.write_mla(*inputs, at, empty(TOKENS, 1, 576), empty(8, heads, 576))
    cache_write.rotate_starts(empty(8, index_heads, 128), at, False)
    backward(rope(leaf(TOKENS, 1, heads, width)[..., -64:], empty(TOKENS, 64), True, 1.0))


def gdn(key_heads, heads, per_channel):
    rows, keys, values = 8, key_heads * 128, heads * 128
    channels, features = 2 * keys + values, 2 * keys + values if per_channel else 2 * heads
    projected = empty(rows, channels + values + features)
    runs = decoding.Runs(empty(rows + 1, dtype=int32), *empty(2, rows, dtype=int32))
    qkv = decoding.convolve(projected, empty(channels, 4), empty(rows, 4, channels), runs)
    gates = decoding.Gates(empty(heads), empty(keys), empty(128), 1e-6, key_heads, per_channel)
    decoding.recur(qkv, projected, gates, empty(rows, heads, 128, 128, dtype=float32), runs)


# Each is a model's name, a call above, and its arguments. These run in bf16 and in fp32.
_BOTH = [
    ("DeepSeek-V3.2", masked, 128, 192, 128),
    ("GLM-5", masked, 64, 256, 256),
    ("DeepSeek-V3.2", latent, 128),
    ("SmolLM2-360M", decode_gqa, 1024, 15, 5, 64, True),
    ("Qwen2.5-7B", decode_gqa, 8, 28, 4, 128, True),
    ("Qwen3-235B", decode_gqa, 256, 64, 4, 128, False),
    ("Qwen3.5-397B", decode_gqa, 256, 32, 2, 256, True),
    ("DeepSeek-V3", decode_mla, 8, 128, False, PAGE),
    ("GLM-5", decode_mla, 8, 64, False, 1),
    ("DeepSeek-V3.2", indexer, 64, False),
    ("GLM-5", indexer, 32, True),
    ("Qwen3-30B", experts, 8, 128, 1536, 2048),
    ("Qwen3-235B", experts, 1024, 128, 3072, 4096),
    ("Qwen3.5-397B", output_layer, 248320, 4096),
    ("Llama-3.1-405B", norm_and_mlp, 16384, 53248),
    ("Qwen3-235B", gqa_heads, 64, 4, 128, True),
    ("Qwen3.5-397B", gated_heads, 32, 2, 256, 64),
    ("DeepSeek-V3.2", mla_heads, 128, 192, 64),
    ("Qwen3.5-397B", gdn, 16, 64, False),
    ("GDN2", gdn, 16, 32, True),
]
# In fp32, these never run, or take tiles that are above already.
_HALF = [
    ("SmolLM2-360M", causal, 15, 5, 64, 64),
    ("Qwen3-0.6B", causal, 16, 8, 128, 128),
    ("Qwen2.5-7B", causal, 28, 4, 128, 128),
    ("DeepSeek-V3", causal, 128, 128, 192, 128),
    ("Qwen3.5-397B", causal, 32, 2, 256, 256),
    ("GLM-5", latent, 64),
    ("GLM-5, TP=2", latent, 32),
    ("DeepSeek-V3.2, TP=8", latent, 16),
    ("Llama-3-8B", decode_gqa, 32, 32, 8, 128, False),
    ("DeepSeek-V3, TP=4", decode_mla, 256, 32, False, PAGE),
    ("Moonlight", decode_mla, 256, 16, False, PAGE),
    ("DeepSeek-V3.2", indexer, 64, True),
    ("GLM-5", indexer, 32, False),
    ("DeepSeek-V3", experts, 16384, 256, 4096, 7168),
    ("SmolLM2-360M", output_layer, 49152, 960),
    ("SmolLM2-360M", sample, 49152, 1.0),
    ("Qwen3.5", sample, 248320, 0.9),
    ("SmolLM2-360M", project, 32, 1600, 960, False, False),
    ("Qwen2.5-1.5B", project, 16, 2048, 1536, True, False),
    ("Qwen3-0.6B", project, 32, 6144, 1024, False, True),
    ("Llama-3-8B", project, 8, 4096, 14336, False, False),
    ("SmolLM2-360M", norm_and_mlp, 960, 2560),
    ("SmolLM2-360M", gqa_heads, 15, 5, 64, False),
]
CASES = [(bfloat16, *x) for x in _BOTH + _HALF] + [(float32, *x) for x in _BOTH]


def _reached(kernel):
    """The names of a kernel and of the Triton functions that it calls."""
    yield f"{kernel.fn.__module__}.{kernel.fn.__name__}"
    names = {x.id for x in ast.walk(kernel.parse()) if isinstance(x, ast.Name)}
    for called in map(kernel.fn.__globals__.get, names):
        if isinstance(called, triton.JITFunction):
            yield from _reached(called)


def main(card, report):
    launches = []

    def record(kernel, build):
        launch = {"case": case, "functions": [*_reached(kernel)]}
        try:
            needs = build().metadata
        except Exception as error:
            launches.append(launch | {"error": f"{type(error).__name__}: {error}"})
        else:
            sizes = {"shared": needs.shared, "columns": needs.tmem_size or 0}
            launches.append(launch | sizes | {"chained": needs.launch_pdl})

    pretend(CARDS[card], record)
    for dtype, model, call, *arguments in CASES:
        case, before = f"{model}: {call.__name__}{tuple(arguments)} in {dtype}", len(launches)
        torch.set_default_dtype(dtype)
        call(*arguments)
        assert len(launches) > before, f"{case} launched nothing"
    Path(report).write_text(json.dumps(launches))


if __name__ == "__main__":
    main(*sys.argv[1:])
