"""Stock GDN layers under the drop-in import, against transformers and the plain recurrence."""

import subprocess
from functools import partial
from importlib import import_module

import pytest
import torch
import torch.nn.functional as F
from megatron.core.transformer.transformer_config import TransformerConfig
from torch.testing import assert_close

import mcore_compat
from mcore_compat.gdn.layout import GDN
from support.gdn import gdn_layer, layer_outcome
from support.gradients import oracle_outcome, outcome
from support.jobs import ROOT, TWO_RANKS, user_environment
from support.layouts import RECOMPUTE, packed_params
from support.models import available, needs_gdn, needs_gdn2, random_sequences, save_tiny
from support.patches import assert_needed, release_in, skipping, status_of
from support.stock import batched, one_by_one, packed_log_probs, stock_model

pytestmark = [pytest.mark.mcore, needs_gdn]
TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}
LENGTHS = 5, 64, 67
each_variant = pytest.mark.parametrize("variant", ["gdn", pytest.param("gdn2", marks=needs_gdn2)])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With the RoPE, the head and the router that a stock `GPTModel` has."""
    plain = {"rope_parameters": None, "tie_word_embeddings": False}

    def folder(name="qwen3_5"):
        changes = plain | ({"norm_topk_prob": True} if name == "qwen3_next" else {})
        return save_tiny(name, tmp_path_factory.mktemp(name), **changes)

    return folder


@pytest.mark.parametrize("name", available("qwen3_next", "qwen3_5", "qwen3_5_moe", "gdn2"))
def test_packed_and_one_by_one_equal_the_oracle(name, folder):
    path, sequences = folder(name), random_sequences(*LENGTHS)
    model, expected = stock_model(path), oracle_outcome(path, sequences)
    assert_close(outcome(model, packed_log_probs, sequences), expected, **TOLERANCE)
    assert_close(outcome(model, packed_log_probs, sequences, align=8), expected, **TOLERANCE)
    assert_close(outcome(model, one_by_one, sequences), expected, **TOLERANCE)


def test_a_batch_equals_its_rows(folder):
    model, sequences = stock_model(folder()), random_sequences(70, 70)
    assert_close(*(outcome(model, run, sequences) for run in (batched, one_by_one)), **TOLERANCE)


@pytest.mark.parametrize("recompute", ["uniform", "core_attn"])
def test_recompute_keeps_the_boundaries(recompute, folder):
    path, sequences = folder(), random_sequences(*LENGTHS)
    actual = outcome(stock_model(path, **RECOMPUTE[recompute]), packed_log_probs, sequences)
    assert_close(actual, oracle_outcome(path, sequences), **TOLERANCE)


@pytest.mark.parametrize("name", available("qwen3_5", "gdn2"))
def test_changing_one_sequence_leaves_the_others(name, folder):
    model, sequences = stock_model(folder(name)), random_sequences(*LENGTHS)
    before = packed_log_probs(model, sequences)
    after = packed_log_probs(model, [*random_sequences(5), *sequences[1:]])
    assert not before[:4].allclose(after[:4])
    assert before[4:].equal(after[4:])


def test_the_spec_needs_its_patch(folder):
    errors = AssertionError, NameError, ImportError
    assert_needed(
        "gdn_spec_local", partial(stock_model, folder()), errors, "(?i)transformer.engine"
    )


@pytest.mark.skipif(mcore_compat.installed()["fla-core"], reason="fla is installed")
@each_variant
def test_no_layer_can_be_built_without_fla(variant):
    assert_needed("gdn_without_fla", partial(gdn_layer, variant), ImportError, "FLA is not")


def test_packs_need_their_patch():
    assert_needed("gdn_packed", lambda: layer_outcome(gdn_layer()), NotImplementedError, "packed")


@pytest.mark.skipif(not hasattr(TransformerConfig, "gdn_kernel_backend"), reason="no such back end")
@each_variant
def test_the_torch_back_end_takes_packs(variant):
    def run():
        layer = gdn_layer(variant, gdn_kernel_backend="torch")
        assert_close(layer_outcome(layer), layer_outcome(layer, packed=False), **TOLERANCE)

    assert_needed("gdn_torch_packed", run, AssertionError, "cu_seqlens is not supported")


def test_the_causal_conv1d_package_does_not_cross_boundaries(monkeypatch):
    if status_of("gdn_packed").state != "applied":
        pytest.skip("this release does not use the package")

    def causal_conv1d_fn(x, weight, bias, activation):
        return F.silu(F.conv1d(F.pad(x, (3, 0)), weight[:, None], bias, groups=len(weight)))

    with skipping("all"):
        monkeypatch.setattr(import_module(GDN), "causal_conv1d_fn", causal_conv1d_fn)
    try:
        layer = gdn_layer()
        assert_close(layer_outcome(layer), layer_outcome(layer, packed=False), **TOLERANCE)
    finally:
        with skipping("all"):
            monkeypatch.undo()


def test_two_tensor_parallel_ranks_equal_one(tmp_path):
    layer, files = gdn_layer(), [tmp_path / "state", tmp_path / "expected"]
    for tensors, file in zip(
        [layer.named_parameters(), layer_outcome(layer).items()], files, strict=True
    ):
        torch.save({name: x.detach().cpu() for name, x in tensors}, file)
    command = [*TWO_RANKS, "-m", "support.gdn_ranks", "gdn_out_norm_tp", *files]
    environment = user_environment(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    subprocess.run(command, cwd=ROOT / "tests", env=environment, check=True)


def test_a_pack_must_end_at_its_last_boundary(device):
    x, params = torch.randn(12, 1, 128, device=device), packed_params([4, 5])[0]
    with pytest.raises(ValueError, match="cu_seqlens"):
        gdn_layer()(x, None, packed_seq_params=params)


@pytest.mark.skipif(not release_in(">=0.18"), reason="this release has no GDN under CP")
def test_the_layer_takes_cp_comm_type():
    class WithKeyword(mcore_compat.gdn_class()):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, cp_comm_type="p2p", **kwargs)

    assert_needed(
        "gdn_cp_comm_type", partial(gdn_layer, kind=WithKeyword), TypeError, "cp_comm_type"
    )
