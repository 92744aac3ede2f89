"""One API over GDN's layouts, names and helpers."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import mcore_compat
from mcore_patches.check.layers import GDN_SHAPE as SHAPE
from mcore_patches.check.reference import unit
from support.gdn import gdn_layer
from support.models import TINY, needs_gdn, needs_gdn2

pytestmark = pytest.mark.mcore


def config_of(variant, **fields):
    fields |= SHAPE | {"experimental_attention_variant": variant}
    return mcore_compat.transformer_config(dtype=torch.float32, use_te=False, **fields)


@needs_gdn
@pytest.mark.parametrize("spelling", ["gdn", "gated_delta_net"])
def test_both_spellings_build_gdn(spelling):
    config = config_of(spelling)
    assert mcore_compat.gdn_variant(config) == "gdn"
    (layer,) = mcore_compat.block_spec(config).layer_specs
    assert layer.submodules.self_attention.module is mcore_compat.gdn_class()


@pytest.mark.parametrize(
    ("variant", "model", "release"), [("gdn", "qwen3_5", "0.16"), ("gdn2", "gdn2", "0.20")]
)
def test_a_release_without_the_layer_names_the_first_with_it(variant, model, release):
    if model in TINY:
        pytest.skip("this release has it")
    with pytest.raises(ValueError, match=f"needs megatron-core {release} or later"):
        config_of(variant)


@needs_gdn
@pytest.mark.parametrize("variant", ["gdn", pytest.param("gdn2", marks=needs_gdn2)])
def test_kernel_inputs(variant, on_device):
    layer, (qkv, gate) = gdn_layer(variant), (torch.randn(2, 7, 192), torch.randn(2, 7, 4, 32))
    features = [torch.randn(2, 7, n) for n in ((4, 4) if variant == "gdn" else (32, 32, 128))]

    def heads(x, count=2):
        return x.unflatten(-1, (count, -1)).repeat_interleave(4 // count, dim=2)

    q, k, v = qkv.split([32, 32, 128], dim=-1)
    expected = {"q": unit(heads(q)), "k": unit(heads(k)), "v": heads(v, 4)}
    if variant == "gdn":
        beta, alpha = features
        expected |= {
            "g": -layer.A_log.exp() * F.softplus(alpha + layer.dt_bias),
            "beta": beta.sigmoid(),
        }
    else:
        f, b, w = features
        g = -layer.A_log.exp().repeat_interleave(16) * F.softplus(f + layer.dt_bias)
        expected |= {"g": heads(g), "b": heads(b.sigmoid()), "w": heads(w.sigmoid(), 4)}
    assert_close(mcore_compat.gdn_kernel_inputs(layer, qkv, gate, *features), (expected, gate))


@needs_gdn
def test_a_ranks_heads_come_out_of_each_section():
    second_of_two = SimpleNamespace(size=lambda: 2, rank=lambda: 1)
    arguments = torch.arange(6), 0, second_of_two, [2, 4]
    if mcore_compat.mcore_in("<0.18"):
        with pytest.raises(ValueError, match=r"needs megatron-core 0\.18"):
            mcore_compat.local_cp_parameter(*arguments)
    else:
        assert mcore_compat.local_cp_parameter(*arguments).tolist() == [1, 4, 5]


@pytest.mark.parametrize("max_seqlen", [None, 5])
def test_rope_restarts_in_each_sequence(max_seqlen, on_device):
    fields = {"num_layers": 1, "hidden_size": 8, "num_attention_heads": 2}
    config = mcore_compat.transformer_config(dtype=torch.float32, use_te=False, **fields)
    x, angles = torch.randn(8, 2, 4), torch.randn(5, 1, 1, 2).repeat(1, 1, 1, 2)
    boundaries, own = torch.tensor([0, 3, 8]).int(), angles[[0, 1, 2, 0, 1, 2, 3, 4], 0]
    actual = mcore_compat.apply_rotary_pos_emb(x, angles, config, boundaries, max_seqlen=max_seqlen)
    assert_close(actual, x * own.cos() + torch.cat([-x[..., 2:], x[..., :2]], -1) * own.sin())


def test_copying_into_plain_parameters():
    parameters = [torch.nn.Parameter(torch.zeros(2, 3)), torch.nn.Parameter(torch.zeros(4))]
    mcore_compat.copy_to_quantized(parameters, sources := [torch.randn(6), torch.randn(4)])
    assert_close([x.detach().flatten() for x in parameters], sources, atol=0, rtol=0)


@pytest.mark.te
def test_copying_into_fp8_parameters():
    import transformer_engine.pytorch as te
    from transformer_engine.common.recipe import Float8BlockScaling

    with te.fp8_model_init(recipe=Float8BlockScaling()):
        weight = te.Linear(256, 128, params_dtype=torch.bfloat16).weight
    source = torch.randn(128 * 256, device="cuda")
    mcore_compat.copy_to_quantized([weight], [source])
    assert 0.01 < weight.dequantize().flatten().float().dist(source) / source.norm() < 0.05
