"""MLA and DSA layers as bridges and other frameworks configure, subclass and call them."""

import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from pathlib import Path

import pytest
import torch
from megatron.core import dist_checkpointing
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from torch.testing import assert_close

from mcore_compat.norms import normalize
from mcore_patches import status
from mcore_patches.fixes import dsa, mla
from mcore_patches.fixes.source import ABSORBED, DSA, MLA
from support.gradients import oracle_outcome, outcome
from support.kernels import relative_error
from support.models import needs_dsa, random_sequences
from support.patches import CORE_PATCHES, assert_needed, release_in, skipping
from support.stock import (
    attention_specs,
    one_by_one,
    packed_log_probs,
    save_for_stock,
    stock_model,
    stock_spec,
)

pytestmark = pytest.mark.mcore
TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}
UNNAMED = {"dsa_indexer_rope_interleaved": None}
old_dsa = pytest.mark.skipif(not release_in(">=0.16,<0.19"), reason="needs 0.16 to 0.18")
from_0_19 = pytest.mark.skipif(not release_in(">=0.19"), reason="needs 0.19")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_for_stock("dsa", tmp_path_factory.mktemp("dsa"))


@pytest.fixture(scope="module")
def sequences():
    return random_sequences(9, 21, 2, 14)  # Top-k is 6.


@pytest.fixture(scope="module")
def published(folder, sequences):
    return oracle_outcome(folder, sequences)


def as_provider(config):
    """Megatron-Bridge's config is a subclass, whose fields it sets one by one."""
    home = {"__module__": "megatron.bridge.models.mla_provider"}
    config.__class__ = type("MLAModelProvider", (type(config),), home)
    return config


def spec_with(host=None, indexer=None, bridged=True):
    def spec(config):
        block = stock_spec(as_provider(config) if bridged else config)
        for attention in attention_specs(block):
            attention.module = host or attention.module
            if indexer:
                attention.submodules.core_attention.submodules.indexer.module = indexer
        return block

    return spec


@needs_dsa
def test_a_bridge_that_names_the_indexer_gets_the_published_model(folder, sequences, published):
    actual = outcome(stock_model(folder, spec_with()), packed_log_probs, sequences)
    assert_close(actual, published, **TOLERANCE)


@old_dsa
def test_a_bridge_that_names_no_indexer_is_refused_as_the_layer_is_built(folder):
    with pytest.raises(ValueError, match=r"dsa_indexer_rope_interleaved.*megatron-core 0\.19"):
        stock_model(folder, spec_with(), **UNNAMED)


@old_dsa
def test_a_bridges_shared_indices_are_refused(folder):
    def spec(config):
        config.dsa_indexer_topk_freq = 4
        return spec_with()(config)

    with pytest.raises(ValueError, match=r"shared indices needs megatron-core 0\.19"):
        stock_model(folder, spec)


class NormalizingHost(MLASelfAttention):
    """Gives the indexer the query latent after its norm, as a caller who knows the fault does."""

    def get_query_key_value_tensors(self, *args, **kwargs):
        *tensors, latent, key_value = super().get_query_key_value_tensors(*args, **kwargs)
        up = self.linear_q_up_proj
        return *tensors, normalize(latent, up.layer_norm_weight, None, up.eps, False), key_value


@old_dsa
def test_a_callers_own_query_norm_is_not_doubled(folder, sequences, published):
    actual = outcome(stock_model(folder, spec_with(NormalizingHost)), packed_log_probs, sequences)
    assert_close(actual, published, **TOLERANCE)


class TupleHost(NormalizingHost):
    """Passes the core `(params, rotary_pos_emb)`, as mcore-bridge does."""

    def forward(self, hidden_states, attention_mask, packed_seq_params=None, **_):
        *tensors, latent, _ = self.get_query_key_value_tensors(
            hidden_states, packed_seq_params=packed_seq_params
        )
        output = self.core_attention(
            *tensors,
            attention_mask,
            packed_seq_params=(packed_seq_params, self.rotary_pos_emb(len(hidden_states))),
            attn_mask_type=self.attn_mask_type,
            x=hidden_states,
            qr=latent,
        )
        return self.linear_proj(output.reshape(*hidden_states.shape[:2], -1))


def tuple_indexer():
    module = import_module(DSA)

    class Indexer(module.DSAIndexer):
        """DeepSeek-V3.2's indexer, which takes its angles from the tuple."""

        def forward_before_topk(self, x, qr, packed_seq_params):
            _, angles = packed_seq_params  # Only distances matter, so a pack needs no restarts.
            query = self.linear_wq_b(qr)[0].view(*x.shape[:2], self.index_n_heads, -1)
            key = self.k_norm(self.linear_wk(x)[0])[:, :, None]
            weights = self.linear_weights_proj(x)[0] * self.index_n_heads**-0.5 * self.softmax_scale
            return self._apply_rope(query, angles), self._apply_rope(key, angles)[:, :, 0], weights

        def _apply_rope(self, x, angles):
            front, rest = x.tensor_split([angles.shape[-1]], dim=-1)
            first, second = front.chunk(2, dim=-1)
            turned = front * angles.cos() + torch.cat([-second, first], dim=-1) * angles.sin()
            return torch.cat([turned, rest], dim=-1)

        def forward_with_scores(self, x, qr, mask=None, packed_seq_params=None):
            query, key, weights = self.forward_before_topk(x, qr, packed_seq_params)
            products = torch.einsum("sbhd,tbd->bsht", query, key).relu()
            scores = torch.einsum("bsht,sbh->bst", products, weights) + mask
            return scores, scores.topk(min(self.index_topk, len(x))).indices

    return Indexer


@old_dsa
@pytest.mark.parametrize("run", [one_by_one, packed_log_probs])
@pytest.mark.parametrize("own_indexer", [True, False])
def test_mcore_bridges_tuple_gives_the_published_model(
    own_indexer, run, folder, sequences, published
):
    spec = spec_with(TupleHost, tuple_indexer() if own_indexer else None)
    model = stock_model(folder, spec, **UNNAMED if own_indexer else {})
    assert_close(outcome(model, run, sequences), published, **TOLERANCE)
    assert_close(run(model.eval(), sequences).cpu(), published[0], **TOLERANCE)


@old_dsa
def test_an_indexer_that_chooses_keys_in_its_own_way_is_never_passed_over(folder, sequences):
    class FirstKey(import_module(DSA).DSAIndexer):
        def forward_with_scores(self, *args, **kwargs):
            scores, chosen = super().forward_with_scores(*args, **kwargs)
            return scores, torch.zeros_like(chosen)

    model = stock_model(folder, spec_with(indexer=FirstKey)).eval()
    with skipping(CORE_PATCHES):
        expected = one_by_one(model, sequences)
    assert_close(one_by_one(model, sequences), expected, **TOLERANCE)
    with pytest.raises(NotImplementedError, match="FirstKey chooses keys"):
        packed_log_probs(model, sequences)


@old_dsa
def test_a_core_that_the_caller_replaced_first_stays_in_charge(folder):
    def forward(self, query, key, value, attention_mask, x, qr, *args, **kwargs):
        raise InterruptedError

    try:
        with skipping("all"):
            original = import_module(DSA).DSAttention.forward
            import_module(DSA).DSAttention.forward = forward
        with pytest.raises(InterruptedError):
            one_by_one(stock_model(folder), random_sequences(9))
    finally:
        with skipping("all"):
            import_module(DSA).DSAttention.forward = original


@from_0_19
def test_short_sequences_keep_a_query_that_a_subclass_changes(folder):
    class Scaled(import_module(ABSORBED).AbsorbedMLASelfAttention):
        def get_query_key_value_tensors(self, *args, **kwargs):
            query, *rest = super().get_query_key_value_tensors(*args, **kwargs)
            return 2 * query, *rest

    model, sequences = stock_model(folder, spec_with(Scaled)), random_sequences(6, 2, 11)
    with skipping(CORE_PATCHES):
        expected = outcome(model, one_by_one, sequences)
    assert_close(outcome(model, packed_log_probs, sequences), expected, **TOLERANCE)


@pytest.fixture
def direct_query(tmp_path, monkeypatch):
    """Builds a model without a query LoRA rank, from a spec that fuses norms as TE's does."""
    from mcore_compat.local_backend import LocalBackend

    resolver = import_module("megatron.core.transformer.mla_qk_norm_config")
    monkeypatch.setattr(resolver, "get_backend", lambda _: LocalBackend())
    folder = save_for_stock("mla_direct_query", tmp_path / "model")

    def build(bridged):
        def spec(config):
            layer = spec_with(bridged=bridged)(config)
            layer.submodules.self_attention.submodules.q_layernorm = IdentityOp
            return layer

        return stock_model(folder, spec, load=bridged)

    return folder, build


def query_norms(model):
    return [x for name, x in model.named_parameters() if "linear_q_proj.layer_norm" in name]


@from_0_19
def test_only_a_bridges_model_loses_the_extra_query_norm(direct_query, sequences):
    folder, build = direct_query
    assert query_norms(build(bridged=False))
    expected = oracle_outcome(folder, sequences)

    def run():
        model = build(bridged=True)
        assert not query_norms(model), "an extra norm"
        assert_close(outcome(model, packed_log_probs, sequences), expected, **TOLERANCE)

    assert_needed("mla_bridged_query", run, (AssertionError, KeyError), "extra norm|layer_norm")


@from_0_19
@pytest.mark.parametrize("trained", [False, True])
def test_a_query_norm_that_was_trained_is_never_dropped_on_loading(trained, direct_query, tmp_path):
    _, build = direct_query
    native, bridged = build(bridged=False), build(bridged=True)
    query_norms(native)[-1].data[3] += 0.01 * trained
    (checkpoint := tmp_path / "checkpoint").mkdir()
    dist_checkpointing.save(native.sharded_state_dict(), checkpoint)

    def load(model):
        state = dist_checkpointing.load(model.sharded_state_dict(), checkpoint)
        model.load_state_dict(state)
        return model.decoder.layers[0].self_attention.linear_q_proj.weight

    def refused():
        with pytest.raises(ValueError, match="MCORE_PATCHES_SKIP=mla_bridged_query"):
            load(bridged)

    expected = load(build(bridged=False))
    if trained:
        assert_needed("mla_trained_query_norm", refused, pytest.fail.Exception, "DID NOT RAISE")
    else:
        assert load(bridged).equal(expected)


@pytest.mark.te
@from_0_19
def test_a_bridges_te_model_has_no_extra_query_norm(tmp_path, sequences):
    folder = save_for_stock("mla_direct_query", tmp_path)
    assert query_norms(stock_model(folder, use_te=True, load=False))
    model = stock_model(folder, spec_with(), use_te=True, dtype=torch.bfloat16)
    assert not query_norms(model)
    expected, _ = oracle_outcome(folder, sequences)
    assert relative_error(one_by_one(model, sequences).cpu(), expected) < 0.03


@pytest.mark.te
@old_dsa
def test_the_te_specs_indexer_reads_the_latent_that_the_query_does(folder):
    model, seen = stock_model(folder, use_te=True, dtype=torch.bfloat16), {}
    layer = model.decoder.layers[0].self_attention
    up = layer.linear_q_up_proj
    up.register_forward_hook(lambda _, __, output: seen.update(query=output[0]))
    wq_b = layer.core_attention.indexer.linear_wq_b
    wq_b.register_forward_pre_hook(lambda _, args: seen.update(latent=args[0]))
    one_by_one(model, random_sequences(21))
    assert relative_error(seen["latent"] @ up.weight.T, seen["query"]) < 0.02


def test_no_probe_depends_on_asserts_or_docstrings():
    """`python -OO` compiles mcore without them."""

    def verdicts(optimize):
        modules = {}
        for target in {patch.target for patch in patches}:
            spec = find_spec(target)
            code = compile(Path(spec.origin).read_text(), spec.origin, "exec", optimize=optimize)
            exec(code, vars(modules.setdefault(target, module_from_spec(spec))))
        return {patch.name: patch.gate.probe(modules[patch.target]) for patch in patches}

    status(load=True)
    probed = [patch for patch in (*dsa.PATCHES, *mla.PATCHES) if patch.gate.probe]
    patches = [patch for patch in probed if patch.target in sys.modules]
    assert any(patch.target == MLA for patch in patches)
    assert verdicts(optimize=2) == verdicts(optimize=0)
