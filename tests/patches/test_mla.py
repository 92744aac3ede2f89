"""Stock MLA models, with nothing but the drop-in import, against transformers."""

import subprocess

import pytest
import torch
from torch.testing import assert_close

import mcore_compat
from support.gradients import oracle_outcome, outcome
from support.jobs import ROOT, TWO_RANKS, user_environment
from support.layouts import RECOMPUTE
from support.models import random_sequences
from support.patches import assert_needed
from support.stock import one_by_one, packed_log_probs, save_for_stock, stock_model, stock_spec

pytestmark = pytest.mark.mcore
TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.mark.parametrize("name", ["mla", "mla_direct_query"])
@pytest.mark.parametrize("yarn", [False, True], ids=["plain", "yarn"])
@pytest.mark.parametrize("recompute", RECOMPUTE)
def test_packs_equal_one_by_one_and_transformers(name, yarn, recompute, tmp_path):
    folder, sequences = save_for_stock(name, tmp_path, yarn), random_sequences(7, 13, 2, 8)
    model, expected = stock_model(folder, **RECOMPUTE[recompute]), oracle_outcome(folder, sequences)
    assert_close(outcome(model, packed_log_probs, sequences), expected, **TOLERANCE)
    assert_close(outcome(model, packed_log_probs, sequences, align=4), expected, **TOLERANCE)
    assert_close(outcome(model, one_by_one, sequences), expected, **TOLERANCE)


@pytest.mark.parametrize("lengths", [(7, 13, 2), (13,)])
def test_the_longest_length_may_leave_out_the_padding(lengths, tmp_path):
    model, sequences = stock_model(save_for_stock("mla", tmp_path)), random_sequences(*lengths)
    actual = packed_log_probs(model, sequences, 8, padding_in_longest=False)
    assert_close(actual, one_by_one(model, sequences), **TOLERANCE)


def test_changing_one_sequence_leaves_the_others(tmp_path):
    model, sequences = stock_model(save_for_stock("mla", tmp_path)), random_sequences(6, 9, 5)
    before = packed_log_probs(model, sequences, 4)
    after = packed_log_probs(model, [*random_sequences(6), *sequences[1:]], 4)
    assert after[5:].equal(before[5:])
    assert not after[:5].equal(before[:5])


def test_the_local_spec_builds_under_the_default_transformer_impl(tmp_path):
    def spec(config):
        local = stock_spec(config)
        config.transformer_impl = "transformer_engine"
        return local

    folder, sequences = save_for_stock("mla", tmp_path), random_sequences(6, 9)
    actual = outcome(stock_model(folder, spec), packed_log_probs, sequences)
    assert_close(actual, oracle_outcome(folder, sequences), **TOLERANCE)


@pytest.mark.parametrize(
    ("patch", "name", "error", "message"),
    [
        ("mla_packed_padding", "mla", (RuntimeError, IndexError, AssertionError), None),
        ("mla_direct_query", "mla_direct_query", ValueError, "q_lora_rank is None"),
    ],
)
def test_the_fault_shows_exactly_inside_the_gate(patch, name, error, message, tmp_path):
    folder, sequences = save_for_stock(name, tmp_path), random_sequences(5, 9)

    def run():
        model = stock_model(folder)
        assert_close(
            packed_log_probs(model, sequences, 4), one_by_one(model, sequences), **TOLERANCE
        )

    assert_needed(patch, run, error, message)


def test_the_local_core_gets_v_unpadded(tmp_path):
    model, widths = stock_model(save_for_stock("mla", tmp_path)), set()
    core = model.decoder.layers[0].self_attention.core_attention
    core.register_forward_pre_hook(lambda _, args: widths.add(args[2].shape[-1]))

    def run():
        with torch.no_grad():
            packed_log_probs(model, random_sequences(5, 9))
        assert widths == {model.config.v_head_dim}, "V was padded"

    assert_needed("mla_value_unpadded", run, AssertionError, "V was padded")


@pytest.mark.skipif(mcore_compat.has_te(), reason="the fault needs Transformer Engine to be absent")
def test_norms_are_recomputed_without_te(tmp_path):
    folder = save_for_stock("mla", tmp_path)

    def run():
        one_by_one(stock_model(folder, **RECOMPUTE["layernorm+mlp"]), random_sequences(5))

    assert_needed("recompute_without_te", run, NameError, "FP8GlobalStateManager")


def test_two_ranks_equal_one():
    environment = user_environment(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    command = [*TWO_RANKS, "-m", "support.attention_ranks"]
    subprocess.run(command, cwd=ROOT / "tests", env=environment, check=True)
