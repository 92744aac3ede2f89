"""Each fix earns its place: with only that patch skipped, its fault shows."""

from pathlib import Path

import pytest
import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.moe.router import TopKRouter
from torch.testing import assert_close

import mcore_compat
from mcore_patches.fixes import PATCHES
from mcore_trainer import load_model, log_probs
from support.models import random_sequences
from support.patches import fault_shown, release_in, skipping, status_of

pytestmark = pytest.mark.mcore

CRASHES = {
    "local_attention_packed": ("llama", AssertionError, "Packed sequence is not supported"),
    "local_attention_mla": ("mla", TypeError, "k_channels"),
    "mla_packed_shape": ("mla", RuntimeError, "Sizes of tensors must match"),
    "mla_te_flag": ("mla", TypeError, "isinstance"),
    "mla_quantized_tensor": ("mla", TypeError, "isinstance"),
    "router_gemm": ("mla_moe", NameError, "te_general_gemm"),
}


def test_every_patch_is_named_in_a_test():
    tests = "".join(path.read_text() for path in Path(__file__).parents[1].glob("*/*.py"))
    assert [patch.name for patch in PATCHES if f'"{patch.name}"' not in tests] == []


@pytest.mark.parametrize("name", CRASHES)
def test_the_fault_shows_exactly_inside_the_gate(name, checkpoint):
    tiny, error, message = CRASHES[name]
    status = status_of(name)
    needs_met = not (status.needs and mcore_compat.has_te())
    faulty = needs_met and release_in(status.releases)
    assert status.state == ("applied" if faulty else "skipped")

    def run():
        model = load_model(checkpoint(tiny), fused_layers=False)  # The faults are in mcore's.
        torch.cat(log_probs(model, random_sequences(5, 9))).sum().backward()
        if router := getattr(model.decoder.layers[-1].mlp, "router", None):
            TopKRouter.gating(router, router.weight)  # Loaded models have a gating of their own.

    run()
    with skipping(name):
        if faulty:
            with pytest.raises(error, match=message):
                run()
            fault_shown(name)
        else:
            run()


@pytest.mark.parametrize("name", ["rope_packed", pytest.param("rope_fused", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("tiny", ["qwen2", "mla_moe"])
def test_a_speed_up_gives_stock_results_in_fewer_operations(name, tiny, checkpoint):
    sequences = random_sequences(*range(2, 22))

    def run():
        model = load_model(checkpoint(tiny), fused_layers=False)  # Those have a RoPE of their own.
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            scores = torch.cat(log_probs(model, sequences))
        scores.mean().backward()
        return len(profile.events()), [scores, model.embedding.word_embeddings.weight.grad]

    status = status_of(name)
    assert (status.state == "applied") == release_in(status.releases)
    operations, results = run()
    with skipping(name):
        stock_operations, stock_results = run()
    assert_close(results, stock_results, atol=1e-4, rtol=1e-4)
    assert operations < stock_operations or status.state == "skipped"


@pytest.mark.gpu
def test_two_passes_through_experts_agree(checkpoint):
    model = load_model(checkpoint("mla_moe"), torch.bfloat16, use_te=False)
    sequences = random_sequences(*[64] * 4)

    def share_that_differs():
        with torch.no_grad():
            passes = torch.stack([torch.cat(log_probs(model, sequences)) for _ in range(10)])
        return (passes != passes[0]).any(dim=0).float().mean()

    assert share_that_differs() == 0
    with skipping("moe_combine_fp32"):
        assert share_that_differs() > 0
    fault_shown("moe_combine_fp32")


def local_attention(mask_type=AttnMaskType.causal, **fields):
    sizes = {"num_layers": 3, "hidden_size": 32, "num_attention_heads": 4, "num_query_groups": 2}
    config = mcore_compat.transformer_config(
        dtype=torch.float32, use_te=False, attention_dropout=0.0, **sizes, **fields
    )
    groups = mcore_compat.group_kwargs(DotProductAttention)
    return DotProductAttention(config, 3, mask_type, "self", **groups)


def packed(device, boundaries, padded=None):
    real, padded = (x and torch.tensor(x, device=device).int() for x in (boundaries, padded))
    return PackedSeqParams("thd", real, real, padded, padded, 5, 5)


@pytest.mark.parametrize("fields", [{}, {"apply_query_key_layer_scaling": True}])
def test_a_padded_pack_equals_stock_attention_one_by_one(fields, device):
    attention = local_attention(**fields)
    q, k, v = (torch.randn(12, heads, 8, device=device) for heads in (4, 2, 2))
    output = attention(q, k, v, None, packed_seq_params=packed(device, [0, 3, 8], [0, 4, 12]))
    for rows in (slice(0, 3), slice(4, 9)):
        expected = attention(q[rows, None], k[rows, None], v[rows, None], None)
        assert_close(output[rows], expected.squeeze(1), atol=1e-5, rtol=1e-5)


def test_what_packed_attention_cannot_do_is_refused(device):
    qkv = [torch.randn(12, heads, 8, device=device) for heads in (4, 2, 2)]
    params = packed(device, [0, 3, 8], [0, 4, 12])
    with pytest.raises(NotImplementedError, match="attention bias"):
        local_attention()(*qkv, None, attention_bias=torch.ones(1), packed_seq_params=params)
    with pytest.raises(NotImplementedError, match="padding without a causal mask"):
        local_attention(AttnMaskType.no_mask)(*qkv, None, packed_seq_params=params)
