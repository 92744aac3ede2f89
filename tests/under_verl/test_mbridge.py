"""mbridge as verl imports it. Its own layers need Transformer Engine: see test_engine.py."""

import sys
from importlib import import_module

import pytest
from megatron.core.models.gpt import GPTModel

import mcore_compat
from mcore_trainer import load_model
from support.models import YARN, tiny_config
from support.patches import assert_needed, reapply, release_in, skipping

pytestmark = [
    pytest.mark.mcore,
    pytest.mark.skipif(release_in("<0.13"), reason="on 0.12, importing mbridge needs TE"),
]


@pytest.fixture
def bridges():
    yield import_module("verl.models.mcore.mbridge").AutoBridge
    reapply()


def test_mbridge_imports_and_unwraps(bridges, checkpoint):
    model = load_model(checkpoint("llama"))
    wrapped = mcore_compat.data_parallel(model)

    def run():
        with pytest.MonkeyPatch.context() as afresh:
            afresh.delitem(sys.modules, "mbridge.core.util")
            afresh.delattr("mbridge.core.util")
            import_module("verl.models.mcore.patch").apply_patch_mbridge()
            assert import_module("mbridge.core.util").unwrap_model(wrapped) is model

    fault = (ImportError, "FullySharded") if release_in(">=0.21") else (TypeError, "isinstance")
    assert_needed("verl_mbridge_import", run, *fault)


def test_mbridge_builds_a_model(bridges, checkpoint):
    def run():
        (model,) = import_module("mbridge.core.util").get_model(
            lambda **stage: load_model(checkpoint("llama")), wrap_with_ddp=False, bf16=False
        )
        assert isinstance(model, GPTModel)

    assert_needed("verl_mbridge_model_type", run, AttributeError, "encoder_and_decoder")


def deepseek(bridges, **changes):
    config = tiny_config("mla", rope_parameters=dict(YARN), num_nextn_predict_layers=None)
    config.update(changes)
    return bridges.from_config(config).config


def test_mbridge_configures_mla(bridges):
    field = f"{'original_' if release_in('>=0.14') else ''}max_position_embeddings"

    def run():
        assert getattr(deepseek(bridges), field) == YARN["original_max_position_embeddings"]

    assert_needed("verl_mbridge_mla", run, TypeError, "max_position_embeddings")


def test_mbridge_finds_the_rope_settings(bridges):
    def run():
        config = deepseek(bridges)
        assert (config.rotary_base, config.rope_type) == (YARN["rope_theta"], "yarn")

    assert_needed("verl_mbridge_rope", run, AttributeError, "rope_theta")
    with skipping("verl_mbridge_rope"):
        assert deepseek(bridges, rope_theta=500.0).rope_type == "rope"


@pytest.mark.skipif(release_in("<0.14"), reason="the patch that marks it starts at 0.14")
def test_mbridges_mla_config_counts_as_a_bridges(bridges):
    assert import_module("mcore_patches.fixes.callers").is_bridged(deepseek(bridges))
