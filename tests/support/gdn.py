"""One stock GDN layer, built as a drop-in user builds it."""

import torch
from megatron.core.transformer.spec_utils import build_module

import mcore_compat

from .layouts import DEVICE, ON_GPU, packed_params

SHAPE = {
    **{"num_layers": 1, "hidden_size": 128, "num_attention_heads": 4, "linear_attention_freq": [1]},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_conv_kernel_dim": 4},
    **{"linear_key_head_dim": 16, "linear_value_head_dim": 32, "normalization": "RMSNorm"},
    **{"activation_func": torch.nn.functional.silu, "use_cpu_initialization": not ON_GPU},
    **{"init_method_std": 0.1, "add_bias_linear": False},
}


def gdn_layer(variant="gdn", dtype=torch.float32, use_te=False, kind=None, **fields):
    from megatron.core.models.gpt import experimental_attention_variant_module_specs as specs

    fields = SHAPE | {"experimental_attention_variant": variant} | fields
    config = mcore_compat.transformer_config(dtype=dtype, use_te=use_te, **fields)
    spec = specs.get_gated_delta_net_module_spec(config)
    groups = mcore_compat.group_kwargs(spec.module)
    spec.module = kind or spec.module
    layer = build_module(spec, config, layer_number=1, **groups).to(DEVICE)
    with torch.no_grad():
        layer.A_log.copy_(torch.linspace(-4, 1, len(layer.A_log)))
        for name, weight in layer.named_parameters():
            if "norm" in name:
                weight.uniform_(0.5, 1.5)
    return layer


def layer_outcome(layer, lengths=(5, 64, 67), packed=True):
    """The output for fixed inputs, and every gradient."""
    generator, config = torch.Generator().manual_seed(1), layer.config
    both = torch.randn(2, sum(lengths), 1, config.hidden_size, generator=generator).bfloat16()
    x, grad = both.to(DEVICE, config.params_dtype)
    layer.zero_grad()
    x.requires_grad_()
    if packed:
        output, _ = layer(x, None, packed_seq_params=packed_params(lengths)[0])
    else:
        output = torch.cat([layer(sequence, None)[0] for sequence in x.split(lengths)])
    output.backward(grad)
    grads = {name: weight.grad for name, weight in layer.named_parameters()}
    return {"output": output.detach(), "input": x.grad, **grads}
