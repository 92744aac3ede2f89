"""The stable API reads the same on every release."""

import pytest
import torch
import torch.nn.functional as F
from megatron.core.inference.contexts import StaticInferenceContext
from torch.testing import assert_close

import mcore_compat
from mcore_compat.versions import in_range
from mcore_trainer import load_model
from support.models import random_sequences

pytestmark = pytest.mark.mcore


@pytest.mark.parametrize("version", ["0.16.0rc0", "0.16.0rc0.dev132713", "0.16.1+abc", "0.16.0"])
def test_pre_releases_and_local_builds_count_as_their_release(version):
    assert in_range(version, ">=0.16,<0.17")
    assert not in_range(version, "<0.16")


def test_every_exported_name_loads():
    assert all(callable(getattr(mcore_compat, name)) for name in mcore_compat.__all__)


@pytest.mark.parametrize("name", ["mla", "mla_direct_query"])
@pytest.mark.parametrize("is_packed", [False, True])
def test_mla_gives_five_tensors(name, is_packed, checkpoint, device):
    attention = load_model(checkpoint(name)).decoder.layers[0].self_attention
    x = torch.randn(9, 1, 64, device=device)
    pack = mcore_compat.Pack.of(torch.arange(9), [4, 5], device)
    tensors = mcore_compat.mla_query_key_value(
        attention, x, packed_seq_params=pack.params if is_packed else None
    )
    x = x.squeeze(1) if is_packed else x
    assert [t.shape for t in tensors[:3]] == [(*x.shape[:-1], 4, width) for width in (32, 32, 24)]
    latent = F.linear(x, attention.linear_kv_down_proj.weight)[..., :40]
    assert_close(tensors.kv_compressed, attention.kv_layernorm(latent))
    if name == "mla":
        x = attention.q_layernorm(F.linear(x, attention.linear_q_down_proj.weight))
    assert_close(tensors.q_compressed, x)


def test_adjusting_for_inference_gives_six_results(checkpoint, device):
    attention = load_model(checkpoint("llama")).decoder.layers[0].self_attention.eval()
    context = StaticInferenceContext(max_batch_size=1, max_sequence_length=8)
    q, k, v = (torch.randn(5, 1, heads, 16, device=device) for heads in (4, 2, 2))
    untouched = mcore_compat.adjust_key_value_for_inference(attention, None, q, k, v)
    assert (len(untouched), untouched.key is k, untouched.block_table) == (6, True, None)
    mcore_compat.adjust_key_value_for_inference(attention, context, q[:4], k[:4], v[:4])
    context.sequence_len_offset = 4
    cached = mcore_compat.adjust_key_value_for_inference(attention, context, q[4:], k[4:], v[4:])
    assert_close((cached.key, cached.value), (k, v))
    assert cached.block_table is None


def test_config_fields_go_by_their_newest_names():
    sizes = {"dtype": torch.float32, "num_layers": 1, "hidden_size": 8, "num_attention_heads": 2}
    config = mcore_compat.transformer_config(
        multi_latent_attention=True, original_max_position_embeddings=77, **sizes
    )
    assert 77 in vars(config).values()
    with pytest.raises(ValueError, match=r"has no.*hiden_size"):
        mcore_compat.transformer_config(hiden_size=3, **sizes)


def test_a_second_layout_is_refused():
    assert {group.size() for group in mcore_compat.process_groups()} == {1}
    with pytest.raises(RuntimeError, match="already has the layout"):
        mcore_compat.init_parallel(tp=2)


def test_a_pack_must_match_its_lengths():
    assert mcore_compat.Pack.of(torch.arange(5), [2, 3], "cpu").positions.tolist() == [
        0,
        1,
        0,
        1,
        2,
    ]
    with pytest.raises(ValueError, match="do not split"):
        mcore_compat.Pack.of(torch.arange(5), [2, 2], "cpu")


def loss_of(hidden):
    return hidden.float().sin().sum() / 10


def backward(ddp, packs, loss=loss_of):
    def finish(hidden, pack):
        value = loss(hidden)
        return value, value.detach()

    return mcore_compat.forward_backward(ddp, packs, mcore_compat.hidden_states, finish)


def packs_of(device, *lengths):
    return [mcore_compat.Pack.of(x, [len(x)], device) for x in random_sequences(*lengths)]


@pytest.mark.parametrize("clip", [0.0, 0.5])
def test_steps_equal_plain_adamw_on_the_summed_loss(clip, checkpoint, device):
    model, twin = (load_model(checkpoint("qwen2")) for _ in range(2))
    ddp = mcore_compat.data_parallel(model)
    optimizer = mcore_compat.Optimizer(ddp, lr=1e-3, weight_decay=0.3, clip_grad=clip)
    groups = [
        {"params": [x for x in twin.parameters() if x.dim() == dims], "weight_decay": decay}
        for dims, decay in [(1, 0.0), (2, 0.3)]
    ]
    adamw = torch.optim.AdamW(groups, lr=1e-3)
    for _ in range(3):
        packs = packs_of(device, 5, 9, 3)
        losses = torch.stack([loss_of(mcore_compat.hidden_states(twin, x)) for x in packs])
        losses.sum().backward()
        assert_close(torch.stack(backward(ddp, packs)), losses.detach(), atol=1e-4, rtol=1e-4)
        norm = torch.nn.utils.clip_grad_norm_(twin.parameters(), clip or torch.inf)
        assert optimizer.step() == pytest.approx(float(norm), rel=1e-4)
        adamw.step()
        adamw.zero_grad()
    assert_close(list(model.parameters()), list(twin.parameters()), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gradients_that_are_not_finite_never_reach_the_weights(dtype, checkpoint, device):
    model = load_model(checkpoint("mla_moe"), dtype)
    before = [x.clone() for x in model.parameters()]
    ddp = mcore_compat.data_parallel(model)
    optimizer = mcore_compat.Optimizer(ddp, lr=1e-2)
    backward(ddp, packs_of(device, 6), lambda hidden: loss_of(hidden) * torch.nan)
    with pytest.raises(FloatingPointError):
        optimizer.step()
    assert_close(list(model.parameters()), before, atol=0, rtol=0)
    backward(ddp, packs_of(device, 6))
    assert 0 < optimizer.step() < torch.inf
    assert not model.embedding.word_embeddings.weight.equal(before[0])


def test_the_learning_rate_warms_up_and_decays(checkpoint):
    ddp = mcore_compat.data_parallel(load_model(checkpoint("llama")))
    optimizer = mcore_compat.Optimizer(
        ddp, lr=1.0, warmup_steps=2, total_steps=4, decay_style="linear"
    )
    rates = []
    for _ in range(5):
        rates.append(optimizer.lr)
        optimizer.advance_schedule()
    assert rates == [0, 0.5, 1, 0.5, 0]
