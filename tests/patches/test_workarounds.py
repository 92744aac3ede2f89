"""A fork's or another library's own workaround is neither doubled nor lost."""

import inspect
import textwrap
from importlib import import_module

import pytest
import torch
from megatron.core.models.common.embeddings import rope_utils
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.router import TopKRouter
from torch.testing import assert_close

import mcore_compat
from mcore_compat.gdn.layout import GDN
from support.layouts import DEVICE, packed_params
from support.patches import on_three_releases, release_in, replaced_first, status_of
from support.training import tiny_config

pytestmark = on_three_releases()


def during(releases):
    return pytest.mark.skipif(not release_in(releases), reason=f"needs megatron-core {releases}")


@during(">=0.16,<0.20")
@pytest.mark.parametrize("mended", ["before", "after"])
def test_a_padding_mask_is_reshaped_once(mended, monkeypatch):
    """Megatron-Bridge makes it a column too."""

    def mend(stock):
        return lambda self, routing_map, padding_mask=None: stock(
            self, routing_map, None if padding_mask is None else padding_mask[:, None]
        )

    def counts():
        moe = {"num_moe_experts": 4, "moe_router_topk": 2, "add_bias_linear": False}
        bias = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}
        config = tiny_config(**moe, **bias, moe_router_load_balancing_type="none")
        router = TopKRouter(config, moe_utils.get_default_pg_collection()).to(DEVICE)
        logits = torch.arange(4.0, device=DEVICE).expand(5, 1, 4)
        router.routing(logits, padding_mask=torch.arange(5, device=DEVICE)[:, None] >= 3)
        return router.local_tokens_per_expert.tolist()

    name, patched = "_apply_expert_bias", TopKRouter._apply_expert_bias
    if mended == "before":
        with replaced_first(TopKRouter, name, mend(patched.__wrapped__)):
            assert counts() == [0, 0, 3, 3]
    else:
        monkeypatch.setattr(TopKRouter, name, mend(patched))
        assert counts() == [0, 0, 3, 3]


def test_no_kernel_takes_the_place_of_another_librarys_rope():
    """mcore-bridge's scales by a factor of its own, of which the kernel would know nothing."""

    def scaled(t, freqs, **options):
        return 1.2 * (t * freqs.cos() + rope_utils._rotate_half(t, False) * freqs.sin())

    with replaced_first(rope_utils, "_apply_rotary_pos_emb_bshd", scaled):
        assert status_of("rope_fused").state == "skipped"


def test_another_librarys_attention_keeps_its_packs():
    def forward(self, query, key, value, *args, own_option=False, **options):
        return value.flatten(1) * own_option

    with replaced_first(DotProductAttention, "forward", forward):
        groups = mcore_compat.group_kwargs(DotProductAttention)
        attention = DotProductAttention(tiny_config(), 1, AttnMaskType.causal, "self", **groups)
        x, (params, _) = torch.randn(8, 2, 8, device=DEVICE), packed_params([3, 5])
        found = attention(x, x, x, None, packed_seq_params=params, own_option=True)
    assert_close(found, x.flatten(1))


@during(">=0.16,<0.18")
@pytest.mark.parametrize("fork", ["takes packs", "names the keyword"])
def test_sequences_stay_apart_in_a_fork_of_gdn(fork):
    from support.gdn import gdn_layer

    module = import_module(GDN)
    source = textwrap.dedent(inspect.getsource(module.GatedDeltaNet.forward))
    boundaries = "packed_seq_params and packed_seq_params.cu_seqlens_q"
    keyword = f"cu_seqlens={boundaries if fork == 'takes packs' else None},"
    call = "= chunk_gated_delta_rule(\n"
    before, after = source.split(call)
    source = before + call + after.replace("initial_state=", f"{keyword} initial_state=", 1)
    found = {}
    exec(source, vars(module), found)
    with replaced_first(module.GatedDeltaNet, "forward", found["forward"]):
        if fork == "takes packs":
            assert status_of("gdn_packed").state == "skipped"
            return
        layer = gdn_layer()
        x = torch.randn(8, 1, layer.config.hidden_size, device=DEVICE)
        packed, _ = layer(x, None, packed_seq_params=packed_params([3, 5])[0])
        assert_close(packed[3:], layer(x[3:], None)[0], atol=1e-5, rtol=1e-4)
