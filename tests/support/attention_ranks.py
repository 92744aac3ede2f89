"""On two ranks: mcore's own MLA layers, split by tensor or by context, equal the whole ones."""

from functools import partial

import torch
from torch.testing import assert_close

import mcore_trainer

mcore_trainer.initialize("cpu")

from megatron.core import parallel_state  # noqa: E402

import mcore_compat  # noqa: E402
from mcore_patches.check import layers  # noqa: E402
from support.patches import assert_needed, release_in  # noqa: E402

SHAPE = {"hidden_size": 32, "q_lora_rank": 16, "kv_lora_rank": 24, "init_method_std": 0.2}
LENGTHS = [8, 40, 4]


def config_and_spec(shape):
    by_tensor = mcore_compat.process_groups().tp.size() > 1
    fields = shape | SHAPE | {"sequence_parallel": by_tensor}
    config = mcore_compat.transformer_config(dtype=torch.float32, use_te=False, **fields)
    return config, mcore_compat.block_spec(config).layer_specs[0].submodules.self_attention


def layer_of(shape):
    config, spec = config_and_spec(shape)
    return layers.build(spec, config)


def absorbed():
    from megatron.core.transformer.experimental_attention_variant import absorbed_mla

    indexer = {"dsa_indexer_topk": 6, "dsa_indexer_n_heads": 16}
    config, spec = config_and_spec(layers.DSA_SHAPE | indexer)
    if not release_in(">=0.19"):  # They have the class, but no spec that uses it.
        up = spec.submodules.linear_kv_up_proj
        spec.submodules.linear_k_up_proj = spec.submodules.linear_v_up_proj = up
    return layers.build(spec, config, absorbed_mla.AbsorbedMLASelfAttention)


mla = partial(layer_of, layers.MLA_SHAPE)
yarn = partial(layer_of, layers.MLA_SHAPE | {"rope_type": "yarn", "rotary_scaling_factor": 4.0})


def outcome(build):
    """This rank's rows of the output and of the input's gradient, and which rows they are."""
    torch.manual_seed(0)
    x, layer = torch.randn(sum(LENGTHS), 1, 32), build()
    pack = mcore_compat.Pack.share(torch.zeros(len(x)).long(), LENGTHS, "cpu", layer.config)
    group = mcore_compat.process_groups().tp
    rows = pack.origins.chunk(group.size())[group.rank()]
    x = x[rows].requires_grad_()
    output, _ = layer(x, None, packed_seq_params=pack.params)
    output.square().sum().backward()
    return torch.cat([output.detach(), x.grad], dim=1), rows


def compare(patch, build, layout, error, message):
    def under(**sizes):
        parallel_state.destroy_model_parallel()
        mcore_compat.init_parallel(**sizes)

    def run():
        actual, rows = outcome(build)
        assert_close(actual, expected[rows], atol=1e-4, rtol=1e-4)

    under()
    expected, _ = outcome(build)
    under(**layout)
    assert_needed(patch, run, error, message)


compare("local_attention_cp", mla, {"cp": 2}, AssertionError, "only supported by TE")
for build in (mla, yarn):
    compare("mla_packed_cp", build, {"cp": 2}, RuntimeError, "must match the size")
compare("mla_rope_key_tp", mla, {"tp": 2}, AssertionError, "not close")
if release_in(">=0.17"):
    compare("dsa_rope_key_tp", absorbed, {"tp": 2}, AssertionError, "not close")
