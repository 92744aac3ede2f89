"""Run on two ranks: a DSA layer gives the same results with our core as with mcore's.

Under context parallelism, its indexer also learns from a padded pack what it does on one rank.
"""

import sys
from itertools import product

import torch
from torch.testing import assert_close

import mcore_trainer

axis = sys.argv[1]
mcore_trainer.initialize(device="cpu", **{axis: 2})

from megatron.core import parallel_state  # noqa: E402
from megatron.core.packed_seq_params import PackedSeqParams  # noqa: E402
from megatron.core.transformer.spec_utils import build_module  # noqa: E402

import mcore_compat  # noqa: E402
from mcore_compat.context_parallel import token_owners  # noqa: E402
from support.layouts import packed_params  # noqa: E402
from support.patches import CORE_PATCHES, skipping  # noqa: E402
from support.stock import attention_specs, stock_spec  # noqa: E402

LOSSES = [(0.0, False), (30.0, False), (30.0, True)]
SHAPE = {
    **{"num_layers": 1, "hidden_size": 32, "num_attention_heads": 4, "add_bias_linear": False},
    **{"q_lora_rank": 16, "kv_lora_rank": 24, "qk_head_dim": 16, "qk_pos_emb_head_dim": 8},
    **{"multi_latent_attention": True, "v_head_dim": 16, "experimental_attention_variant": "dsa"},
    **{"dsa_indexer_n_heads": 24, "dsa_indexer_head_dim": 16, "dsa_indexer_topk": 8},
    **{"use_cpu_initialization": True, "init_method_std": 0.2, "rope_type": "rope"},
}


class Norm(torch.nn.LayerNorm):
    """mcore's own torch norm refuses sequence parallelism."""

    def __init__(self, config, hidden_size, eps):
        super().__init__(hidden_size, eps)


def dsa_layer(**loss):
    torch.manual_seed(0)
    layout = {"sequence_parallel": True} if axis == "tp" else {"cp_comm_type": "allgather"}
    config = mcore_compat.transformer_config(dtype=torch.float32, **SHAPE, **layout, **loss)
    spec = attention_specs(stock_spec(config))[0]
    indexer = spec.submodules.core_attention.submodules.indexer.submodules
    indexer.k_norm = Norm
    groups = mcore_compat.group_kwargs(spec.module)
    return build_module(spec, config, layer_number=1, cp_comm_type="allgather", **groups)


def results(length, packed, **loss):
    layer = dsa_layer(**loss)
    torch.manual_seed(torch.distributed.get_rank())
    x = torch.randn((length, 1, 32) if packed else (length // 2, 2, 32), requires_grad=True)
    bounds = torch.tensor([0, length, 2 * length], dtype=torch.int32)
    params = PackedSeqParams("thd", bounds, bounds, None, None, length, length) if packed else None
    output, _ = layer(x, None, packed_seq_params=params)
    output.square().sum().backward()
    grads = {name: p.grad for name, p in layer.named_parameters() if p.grad is not None}
    return output, x.grad, grads


def every_case():
    layouts = [False, True] if mcore_compat.mcore_in(">=0.19") else [False]
    return {
        (length, packed, *loss): results(
            length, packed, dsa_indexer_loss_coeff=loss[0], dsa_indexer_use_sparse_loss=loss[1]
        )
        for length, packed, loss in product((8, 16, 32), layouts, LOSSES)
    }


def indexer_gradients(lengths, per_token):
    """For a pack with alignment padding, reduced over the ranks as mcore's DDP would."""
    layer = dsa_layer(dsa_indexer_loss_coeff=30.0, calculate_per_token_loss=per_token)
    group = mcore_compat.process_groups().cp
    params, padded = packed_params(lengths, align=8)
    x = torch.randn(sum(padded), 1, 32)
    owners = token_owners(params.cu_seqlens_q_padded, len(x), group.size())
    layer(x[owners == group.rank()], None, packed_seq_params=params)[0].sum().backward()
    grads = {name: p.grad for name, p in layer.core_attention.indexer.named_parameters()}
    for grad in grads.values():
        torch.distributed.all_reduce(grad, group=group)
        grad /= 1 if per_token else group.size()
    return grads


def padded_cases():
    packs = [(9, 21, 3), (2, 1)]  # In the second, one rank holds only padding.
    return [indexer_gradients(*case) for case in product(packs, [False, True])]


actual = every_case()
with skipping(CORE_PATCHES):
    assert_close(actual, every_case(), atol=1e-4, rtol=1e-4)
if axis == "cp":
    actual = padded_cases()
    parallel_state.destroy_model_parallel()
    mcore_compat.init_parallel()
    assert_close(actual, padded_cases(), atol=1e-4, rtol=1e-4)
torch.distributed.destroy_process_group()
