"""On two ranks: mcore's own MLA layers, split by tensor or by context, equal the whole ones."""

from functools import partial
from importlib import import_module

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
    fields = {"sequence_parallel": by_tensor} | shape | SHAPE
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


def fused():
    """One down projection for the query and the latent, of which each rank holds a part."""
    from megatron.core.transformer.multi_latent_attention import FusedMLASelfAttention

    config, spec = config_and_spec(layers.MLA_SHAPE)
    spec.submodules.linear_qkv_down_proj = spec.submodules.linear_kv_down_proj
    layer, tp = layers.build(spec, config, FusedMLASelfAttention), mcore_compat.process_groups().tp
    parts = (seeded(rows, 32).chunk(tp.size())[tp.rank()] for rows in (16, 24 + 64))
    layer.linear_qkv_down_proj.weight.data.copy_(torch.cat(list(parts)))
    return layer


def whole_down_projection():
    """As in Transformer Engine's spec, and with mcore's default of no sequence parallelism."""
    from mcore_compat.local_backend import ReplicatedLinear

    layer = unsplit_sequence()
    layer.linear_kv_down_proj = ReplicatedLinear(
        32,
        24 + 64,
        config=layer.config,
        init_method=lambda x: x.copy_(seeded(*x.shape)),
        bias=False,
    )
    return layer


def seeded(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(shape[0])) / 5


unsplit_sequence = partial(layer_of, layers.MLA_SHAPE | {"sequence_parallel": False})
mla = partial(layer_of, layers.MLA_SHAPE)
yarn = partial(layer_of, layers.MLA_SHAPE | {"rope_type": "yarn", "rotary_scaling_factor": 4.0})


def outcome(build):
    """This rank's rows of the output and of the input's gradient, and which rows they are."""
    torch.manual_seed(0)
    x, layer = torch.randn(sum(LENGTHS), 1, 32), build()
    pack = mcore_compat.Pack.share(torch.zeros(len(x)).long(), LENGTHS, "cpu", layer.config)
    group = mcore_compat.process_groups().tp
    rows = pack.origins
    if layer.config.sequence_parallel:
        rows = rows.chunk(group.size())[group.rank()]
    x = x[rows].requires_grad_()
    output, _ = layer(x, None, packed_seq_params=pack.params)
    output.square().sum().backward()
    return torch.cat([output.detach(), x.grad], dim=1), rows


def query_norm_gradient():
    torch.manual_seed(0)
    x, layer = torch.randn(12, 1, 32), unsplit_sequence()
    wrapped = mcore_compat.data_parallel(layer)
    wrapped(x, None)[0].square().sum().backward()
    finalize = import_module("megatron.core.distributed.finalize_model_grads")
    finalize._allreduce_layernorm_grads([wrapped], layer.config)
    return layer.q_layernorm.weight.main_grad


def under(**sizes):
    parallel_state.destroy_model_parallel()
    mcore_compat.init_parallel(**sizes)


def comparison(build, **layout):
    """A check that the layer gives, in this layout, what it gives on one rank."""

    def run():
        actual, rows = outcome(build)
        assert_close(actual, expected[rows], atol=1e-4, rtol=1e-4)

    under()
    expected, _ = outcome(build)
    under(**layout)
    return run


def compare(patch, build, layout, error, message):
    assert_needed(patch, comparison(build, **layout), error, message)


compare("local_attention_cp", mla, {"cp": 2}, AssertionError, "only supported by TE")
for build in (mla, yarn):
    compare("mla_packed_cp", build, {"cp": 2}, RuntimeError, "must match the size")
compare("mla_rope_key_tp", mla, {"tp": 2}, AssertionError, "not close")
comparison(unsplit_sequence, tp=2)()
if release_in(">=0.15"):  # Older ones raise a shape error.
    comparison(whole_down_projection, tp=2)()
if release_in(">=0.21"):
    comparison(fused, tp=2)()
if release_in(">=0.17"):
    compare("dsa_rope_key_tp", absorbed, {"tp": 2}, AssertionError, "not close")

under()
on_one_rank = query_norm_gradient()
under(tp=2)
assert_needed(
    "mla_query_norm_tp",
    lambda: assert_close(query_norm_gradient(), on_one_rank, atol=1e-3, rtol=1e-4),
    AssertionError,
    "not close",
)
