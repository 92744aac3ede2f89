"""Run on two ranks: a DSA layer gives the same results with our core as with mcore's."""

import sys
from itertools import product

import torch
from torch.testing import assert_close

import mcore_trainer

axis = sys.argv[1]
mcore_trainer.initialize(device="cpu", **{axis: 2})

from megatron.core.packed_seq_params import PackedSeqParams  # noqa: E402
from megatron.core.transformer.spec_utils import build_module  # noqa: E402

import mcore_compat  # noqa: E402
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


def results(length, packed, **loss):
    torch.manual_seed(0)
    layout = {"sequence_parallel": True} if axis == "tp" else {"cp_comm_type": "allgather"}
    config = mcore_compat.transformer_config(dtype=torch.float32, **SHAPE, **layout, **loss)
    spec = attention_specs(stock_spec(config))[0]
    indexer = spec.submodules.core_attention.submodules.indexer.submodules
    indexer.k_norm = Norm
    groups = mcore_compat.group_kwargs(spec.module)
    layer = build_module(spec, config, layer_number=1, cp_comm_type="allgather", **groups)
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


actual = every_case()
with skipping(CORE_PATCHES):
    assert_close(actual, every_case(), atol=1e-4, rtol=1e-4)
torch.distributed.destroy_process_group()
