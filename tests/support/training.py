"""A tiny GPT model from mcore's own local spec, and its DDP wrapper."""

from unittest.mock import patch

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer.multi_token_prediction import MultiTokenPredictionBlock
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.torch_norm import WrappedTorchNorm

import mcore_compat

from .layouts import DEVICE, ON_GPU

VOCABULARY = 32


def tiny_config(dtype=torch.float32, **fields):
    sizes = {"num_layers": 1, "hidden_size": 16, "num_attention_heads": 2}
    plain = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "use_cpu_initialization": not ON_GPU}
    plain |= {"gradient_accumulation_fusion": False, "init_method_std": 0.2}
    return mcore_compat.transformer_config(dtype=dtype, use_te=False, **sizes | plain | fields)


def tiny_gpt(seed=0, model_options=None, **fields):
    torch.manual_seed(seed)
    config = tiny_config(**fields)
    spec = gpt_layer_specs.get_gpt_layer_local_spec(config.num_moe_experts)
    options = {"position_embedding_type": "rope"} | (model_options or {})
    if config.mtp_num_layers:
        options["mtp_block_spec"] = gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, False)
    return GPTModel(config, spec, VOCABULARY, 16, **options).to(DEVICE, config.params_dtype)


def tiny_hybrid(seed=0, **fields):
    """A `HybridModel` of one attention layer, and of one more at each depth of MTP."""
    from megatron.core.models.hybrid import hybrid_block
    from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
    from megatron.core.models.hybrid.hybrid_model import HybridModel

    torch.manual_seed(seed)
    config = tiny_config(**fields)
    layer = gpt_layer_specs.get_gpt_layer_local_spec()
    mtp = gpt_layer_specs.get_gpt_mtp_block_spec(config, layer, False)
    parts = HybridStackSubmodules(
        attention_layer=layer, mtp_block_spec=ModuleSpec(MultiTokenPredictionBlock, submodules=mtp)
    )
    options = {"hybrid_layer_pattern": "*" + "/*" * config.mtp_num_layers}
    spec = ModuleSpec(HybridStack, submodules=parts)
    parts.final_norm = WrappedTorchNorm
    with patch.object(hybrid_block, "TENorm", WrappedTorchNorm):  # Before 0.21, the last norm.
        model = HybridModel(config, spec, VOCABULARY, 16, position_embedding_type="rope", **options)
    return model.to(DEVICE)


def wrapped(model, **options):
    config = DistributedDataParallelConfig(**options)
    return DistributedDataParallel(config=model.config, ddp_config=config, module=model)


def inputs(seed=0, length=8):
    """Tokens, positions and no mask: a model's first three arguments."""
    tokens = torch.randint(VOCABULARY, (1, length), generator=torch.Generator().manual_seed(seed))
    return tokens.to(DEVICE), torch.arange(length, device=DEVICE)[None], None


def gradients(model):
    return {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
