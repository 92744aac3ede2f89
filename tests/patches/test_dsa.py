"""Stock DSA models, with nothing but the drop-in import."""

import dataclasses
import subprocess
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mcore_compat
from mcore_compat.kernels.dsa import spans
from mcore_patches.fixes.source import ABSORBED, DSA
from support.gradients import gradients, oracle_outcome, outcome
from support.jobs import TWO_RANKS, user_environment
from support.kernels import relative_error
from support.layouts import DEVICE, RECOMPUTE, packed_params
from support.models import TINY, needs_dsa, random_sequences
from support.patches import CORE_PATCHES, assert_needed, reapply, release_in, skipping, status_of
from support.stock import (
    attention_specs,
    batched,
    one_by_one,
    packed_log_probs,
    save_for_stock,
    stock_model,
    stock_spec,
)

pytestmark = [pytest.mark.mcore, needs_dsa]
TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}
NEW = release_in(">=0.19")
LONG, MEDIUM, SHORT = (9, 21, 2, 14), (11, 3, 8), (6, 2, 5)  # Top-k is 6.
each_loss = pytest.mark.parametrize(
    "loss",
    [{"dsa_indexer_loss_coeff": 30.0, "dsa_indexer_use_sparse_loss": x} for x in (False, True)],
    ids=["dense", "sparse"],
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_for_stock("dsa", tmp_path_factory.mktemp("dsa"))


@pytest.fixture(autouse=True)
def unscaled_loss():
    import_module(DSA).DSAIndexerLossAutoScaler.main_loss_backward_scale = None


def per_head_spec(config):
    """From 0.19 the builder's host is absorbed MLA, but the ordinary class still takes the core."""
    from megatron.core.transformer.multi_latent_attention import MLASelfAttention

    spec = stock_spec(config)
    for attention in attention_specs(spec):
        attention.module = MLASelfAttention
    return spec


each_host = pytest.mark.parametrize("spec", [stock_spec, per_head_spec] if NEW else [stock_spec])


def indexer_only(grads):
    return {name: grad for name, grad in grads.items() if ".indexer." in name}


@each_host
@pytest.mark.parametrize("yarn", [False, True], ids=["plain", "yarn"])
@pytest.mark.parametrize("lengths", [LONG, MEDIUM, SHORT], ids=["long", "medium", "short"])
def test_packs_equal_mcores_own_core_one_by_one(spec, yarn, lengths, tmp_path):
    folder, sequences = save_for_stock("dsa", tmp_path, yarn), random_sequences(*lengths)
    with skipping(CORE_PATCHES):
        expected = outcome(stock_model(folder, dsa_indexer_loss_coeff=0.0), one_by_one, sequences)
    for recompute in RECOMPUTE.values():
        model = stock_model(folder, spec, **recompute)
        for run in (packed_log_probs, partial(packed_log_probs, align=4), one_by_one):
            assert_close(outcome(model, run, sequences), expected, **TOLERANCE)


@pytest.mark.parametrize("yarn", [False, True], ids=["plain", "yarn"])
@pytest.mark.parametrize("name", ["dsa", "dsa_glm"])
def test_published_weights_compute_the_published_model(name, yarn, tmp_path):
    folder = save_for_stock(name, tmp_path, yarn, first_k_dense_replace=9)
    sequences = random_sequences(*LONG)
    expected = oracle_outcome(folder, sequences)
    for recompute in ("none", "core_attn+mla_up_proj"):
        model = stock_model(folder, **RECOMPUTE[recompute])
        for run in (packed_log_probs, one_by_one):
            assert_close(outcome(model, run, sequences), expected, **TOLERANCE)


def test_the_stock_indexer_is_the_published_one_only_from_0_19(folder):
    sequences = random_sequences(*LONG)
    expected = oracle_outcome(folder, sequences)

    def run():
        actual = outcome(stock_model(folder), packed_log_probs, sequences)
        assert_close(actual, expected, **TOLERANCE)

    assert_needed("dsa_published", run, AssertionError, "not close")


def test_a_config_that_names_no_indexer_keeps_that_of_its_release(folder):
    sequences, native = random_sequences(*LONG), {"dsa_indexer_rope_interleaved": None}
    with skipping(f"{CORE_PATCHES},dsa_published"):
        model = stock_model(folder, dsa_indexer_loss_coeff=0.0, **native)
        expected = outcome(model, one_by_one, sequences)
    actual = outcome(stock_model(folder, **native), packed_log_probs, sequences)
    assert_close(actual, expected, **TOLERANCE)


def test_an_fp32_model_keeps_its_head_weights_in_fp32(folder):
    sequences = random_sequences(21)

    def default_spec(config):
        config.dsa_indexer_weights_proj_output_dtype = "bf16"  # mcore's default, from 0.20.
        return stock_spec(config)

    def indexer_gradients(spec):
        model = stock_model(folder, spec, dsa_indexer_loss_coeff=30.0)
        return indexer_only(outcome(model, one_by_one, sequences, indexer=True)[1])

    def run():
        assert_close(indexer_gradients(default_spec), indexer_gradients(stock_spec), **TOLERANCE)

    assert_needed("dsa_head_weights", run, AssertionError, "not close")


@each_host
def test_changing_one_sequence_leaves_the_others_even_with_ties(spec, tmp_path):
    model = stock_model(save_for_stock("dsa", tmp_path, index_n_heads=1), spec)
    sequences = random_sequences(9, 30, 25)
    before = packed_log_probs(model, sequences)
    after = packed_log_probs(model, [*random_sequences(80), *sequences[1:]])
    assert_close(after[79:], before[8:], atol=1e-5, rtol=1e-5)


@each_host
@each_loss
@pytest.mark.parametrize("length", [5, 11, 21])
def test_the_indexer_learns_as_under_mcores_own_core(spec, loss, length, folder):
    sequences = random_sequences(length, length, length)
    with skipping(CORE_PATCHES):
        expected = outcome(stock_model(folder, **loss), batched, sequences, indexer=True)
    assert all(grad.abs().max() > 0.01 for grad in indexer_only(expected[1]).values())
    for recompute in ("none", "core_attn", "uniform"):
        model = stock_model(folder, spec, **loss, **RECOMPUTE[recompute])
        for run in (batched, packed_log_probs, partial(packed_log_probs, align=4)):
            assert_close(outcome(model, run, sequences, indexer=True), expected, **TOLERANCE)


def test_a_loss_scale_that_the_caller_sets_is_kept(folder):
    if NEW:
        pytest.skip("from 0.19, mcore's schedule sets the scale")
    batches = [random_sequences(12)] * 2

    def gradient(scale):
        def forward(model, batch):
            scaler = import_module(DSA).DSAIndexerLossAutoScaler
            scaler.set_loss_scale(torch.tensor(scale, device=DEVICE))
            return packed_log_probs(model, batch)

        model = stock_model(folder, dsa_indexer_loss_coeff=30.0)
        mcore_compat.forward_backward(model, batches, forward, lambda x, _: (x.sum(), None))
        return indexer_only(gradients(model))

    try:
        assert_close(gradient(3.0), {name: 3 * x for name, x in gradient(1.0).items()}, **TOLERANCE)
    finally:
        reapply()


@pytest.mark.parametrize("per_token", [False, True])
def test_the_indexers_gradient_does_not_depend_on_the_micro_batch_count(per_token, folder):
    sequences = random_sequences(*[12] * 4)

    def gradient(size):
        model = stock_model(folder, dsa_indexer_loss_coeff=30.0, calculate_per_token_loss=per_token)
        batches = [sequences[i : i + size] for i in range(0, 4, size)]
        mcore_compat.forward_backward(
            model, batches, packed_log_probs, lambda x, _: (x.sum(), None)
        )
        return indexer_only(gradients(model))

    def run():
        assert_close(gradient(1), gradient(4), **TOLERANCE)

    if per_token:
        run()
    else:
        assert_needed("dsa_loss_scale", run, AssertionError, "not close")


def test_padding_does_not_train_the_indexer(folder):
    def run():
        model, sequences = stock_model(folder, dsa_indexer_loss_coeff=30.0), random_sequences(*LONG)
        both = (outcome(model, packed_log_probs, sequences, True, align=x) for x in (1, 8))
        assert_close(*both, **TOLERANCE)

    assert_needed("dsa_loss_padding", run, AssertionError, "not close")


@pytest.mark.skipif(not release_in(">=0.20"), reason="mcore takes such packs from 0.20")
@pytest.mark.parametrize("coefficient", [0.0, 30.0])
def test_a_pack_may_be_padded_after_its_last_boundary(coefficient, folder):
    model, sequences = (
        stock_model(folder, dsa_indexer_loss_coeff=coefficient),
        random_sequences(5, 3),
    )
    both = (outcome(model, packed_log_probs, sequences, True, align=2, tail=x) for x in (0, 4))
    assert_close(*both, **TOLERANCE)


@pytest.mark.skipif(NEW, reason="from 0.19, mcore itself leaves such an indexer out of the graph")
def test_without_a_loss_every_parameter_still_gets_a_gradient(folder):
    model = stock_model(folder)
    packed_log_probs(model, random_sequences(*LONG)).sum().backward()
    assert [name for name, x in model.named_parameters() if x.grad is None] == []
    assert not any(grad.any() for grad in indexer_only(gradients(model)).values())


@pytest.mark.parametrize(
    ("patch", "run", "options", "error", "message"),
    [
        ("dsa_spec_local", one_by_one, {}, (AssertionError, NotImplementedError, ValueError), None),
        ("dsa_hadamard", one_by_one, {}, AssertionError, "bf16"),
        ("dsa_core", one_by_one, {}, TypeError, "NoneType"),
        ("dsa_core", packed_log_probs, {"dsa_indexer_loss_coeff": 1.0}, ValueError, "expected 4"),
        ("dsa_recompute", one_by_one, RECOMPUTE["core_attn"], ValueError, "q_compressed"),
    ],
)
def test_the_fault_shows_exactly_inside_the_gate(patch, run, options, error, message, folder):
    def train():
        run(stock_model(folder, **options), random_sequences(9, 4)).sum().backward()

    assert_needed(patch, train, error, message)


def test_the_builder_accepts_dsa(folder):
    specs = import_module(status_of("dsa_spec").target)
    if not hasattr(specs, "get_experimental_attention_variant_module_spec"):
        pytest.skip("DSA's first commit has another builder")
    assert_needed("dsa_spec", partial(stock_model, folder), ValueError, "Invalid experimental")


def test_a_missing_q_compressed_is_named(folder):
    model = stock_model(folder)
    core = model.decoder.layers[0].self_attention.core_attention
    core.register_forward_pre_hook(lambda _, a, k: (a, k | {"qr": None}), with_kwargs=True)

    def run():
        with pytest.raises(ValueError, match="needs the layer's q_compressed"):
            one_by_one(model, random_sequences(9))

    assert_needed("dsa_missing_inputs", run, AttributeError, "NoneType")


def test_the_rotation_is_a_hadamard_transform(device):
    rotated = import_module(DSA).rotate_activation(torch.eye(4, device=device)[None]) * 2
    assert rotated.tolist() == [[[1, 1, 1, 1], [1, -1, 1, -1], [1, 1, -1, -1], [1, -1, -1, 1]]]


@pytest.mark.parametrize("recompute", ["none", "core_attn+mla_up_proj"])
def test_the_first_absorbed_class_takes_the_core(recompute, folder):
    if NEW or not find_spec(ABSORBED):
        pytest.skip("only 0.17 and 0.18 have that class")
    absorbed, plain = import_module(ABSORBED), stock_model(folder, dsa_indexer_loss_coeff=1.0)
    from megatron.core.tensor_parallel import ColumnParallelLinear
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    stock, config = (
        plain.decoder.layers[0].self_attention,
        dataclasses.replace(plain.config, **RECOMPUTE[recompute]),
    )
    vars(config).update(vars(plain.config) | vars(config))  # The attributes that are no fields.
    parts = dict(vars(attention_specs(stock_spec(config))[0].submodules))
    del parts["linear_kv_up_proj"], parts["linear_qkv_down_proj"]
    parts |= dict.fromkeys(["linear_k_up_proj", "linear_v_up_proj"], ColumnParallelLinear)
    parts = absorbed.AbsorbedMLASelfAttentionSubmodules(
        **parts | {"kv_layernorm": WrappedTorchNorm}
    )
    layer = absorbed.AbsorbedMLASelfAttention(config, parts, 1, stock.attn_mask_type).to(DEVICE)
    up = stock.linear_kv_up_proj
    key, value = up.weight.unflatten(0, (4, -1)).split([config.qk_head_dim, config.v_head_dim], 1)
    state = {k: v for k, v in stock.state_dict().items() if "kv_up" not in k and "extra" not in k}
    state |= {
        "linear_k_up_proj.weight": key.flatten(0, 1),
        "linear_v_up_proj.weight": value.flatten(0, 1),
        "kv_layernorm.weight": up.layer_norm_weight,
    }
    for name, parameter in layer.named_parameters():
        parameter.data.copy_(state[name])
    x, (params, _) = (
        torch.randn(24, 1, 64, device=DEVICE, requires_grad=True),
        packed_params([9, 15]),
    )

    def result(attention):
        output, _ = attention(x, None, packed_seq_params=params)
        x.grad = None
        output.square().sum().backward()
        return output, x.grad

    def run():
        assert_close(result(layer), result(stock), **TOLERANCE)

    assert_needed(
        "dsa_absorbed",
        run,
        (ValueError, TypeError, NameError),
        "q_compressed|PackedSeqParams|tensor_parallel",
    )


class Largest(TorchDispatchMode):
    """The most elements in any tensor's storage."""

    def __init__(self):
        super().__init__()
        self.elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for x in filter(torch.is_tensor, tree_leaves(result)):
            self.elements = max(self.elements, x.untyped_storage().nbytes() // x.element_size())
        return result


@each_host
@each_loss
def test_no_tensor_is_tokens_by_tokens(spec, loss, tmp_path, monkeypatch, device):
    monkeypatch.setitem(spans.CHUNK_ELEMENTS, device.type, 2**16)
    folder = save_for_stock("dsa", tmp_path, index_n_heads=2, num_hidden_layers=1)
    sequences = random_sequences(768)

    def run():
        with Largest() as largest:
            one_by_one(stock_model(folder, spec, **loss), sequences).sum().backward()
        assert largest.elements < 768**2 / 2, "quadratic"

    assert_needed("dsa_chunked" if NEW else "dsa_core", run, AssertionError, "quadratic")


def test_short_sequences_take_plain_attention(folder):
    model, sequences = stock_model(folder), random_sequences(*SHORT)
    indexer, calls = model.decoder.layers[0].self_attention.core_attention.indexer, []
    indexer.linear_wk.register_forward_hook(lambda *_: calls.append(1))

    def run():
        calls.clear()
        packed_log_probs(model, sequences)
        assert not calls, "the indexer ran"

    assert_needed("dsa_short", run, AssertionError, "the indexer ran")
    assert_needed("dsa_short_expanded", run, AssertionError, "the indexer ran")


@pytest.mark.skipif(not NEW, reason="mcore has fused back ends from 0.19")
@pytest.mark.parametrize("lengths", [LONG, SHORT], ids=["long", "short"])
def test_a_chosen_back_end_is_asked_first(lengths, folder, monkeypatch):
    model, asked = stock_model(folder), []
    expected = packed_log_probs(model, sequences := random_sequences(*lengths))
    model.config.dsa_kernel_backend = "tilelang"
    # The back end's own hooks, which decline where its package is missing.
    backend = import_module(f"{DSA}_tilelang_kernels")
    for name in ("run_fused_qk_topk", "run_fused_absorbed_sparse_attention"):
        monkeypatch.setattr(backend, name, lambda *_, name=name, **__: asked.append(name))
    assert_close(packed_log_probs(model, sequences), expected, **TOLERANCE)
    assert asked == ["run_fused_qk_topk", "run_fused_absorbed_sparse_attention"] * 2


def test_shared_indices_load_or_name_the_release_that_has_them(tmp_path):
    folder = save_for_stock("dsa_shared", tmp_path)
    if "dsa_shared" not in TINY:
        with pytest.raises(ValueError, match=r"shared indices needs megatron-core 0\.19"):
            stock_model(folder)
        return
    sequences = random_sequences(*LONG)
    actual = outcome(stock_model(folder), packed_log_probs, sequences)
    assert_close(actual, oracle_outcome(folder, sequences), **TOLERANCE)


@pytest.mark.te
@pytest.mark.parametrize("recompute", ["none", "core_attn+mla_up_proj"])
@pytest.mark.parametrize("length", [6, 11, 40])
def test_the_te_spec_takes_packs_and_has_the_local_specs_weights(recompute, length, folder):
    options = {"dtype": torch.bfloat16, "dsa_indexer_loss_coeff": 30.0, **RECOMPUTE[recompute]}
    model, sequences = stock_model(folder, use_te=True, **options), random_sequences(*[length] * 3)
    assert (
        dict(model.named_parameters()).keys() == dict(stock_model(folder).named_parameters()).keys()
    )
    scores, grads = outcome(model, packed_log_probs, sequences, indexer=True, align=8)
    expected_scores, expected = outcome(model, batched, sequences, indexer=True)
    assert relative_error(scores, expected_scores) < 0.01
    assert all(relative_error(grads[name], grad) < 0.01 for name, grad in expected.items())


@pytest.mark.parametrize("axis", ["tp", "cp"] if NEW else ["tp"])
def test_two_ranks_agree_with_mcores_own_core(axis):
    subprocess.run(
        [*TWO_RANKS, "-m", "support.dsa_ranks", axis],
        cwd=Path(__file__).parents[1],
        env=user_environment(GLOO_SOCKET_IFNAME="lo"),
        check=True,
    )
