"""A transformers model of GDN2 that runs the delta rule token by token."""

import torch
import torch.nn.functional as F
from transformers import Qwen3_5ForCausalLM
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

from mcore_patches.check.reference import recurrence, unit
from mcore_trainer.models.gdn2 import GDN2Config


class GDN2(Qwen3_5GatedDeltaNet):
    def __init__(self, config, layer):
        super().__init__(config, layer)
        del self.in_proj_a
        for name, width in {"f": self.key_dim, "b": self.key_dim, "w": self.value_dim}.items():
            self.add_module(f"in_proj_{name}", torch.nn.Linear(self.hidden_size, width, bias=False))
        self.A_log = torch.nn.Parameter(torch.zeros(self.num_k_heads))
        self.dt_bias = torch.nn.Parameter(torch.zeros(self.key_dim))

    def forward(self, hidden_states, **_):
        (x,) = hidden_states

        def heads(rows, count):
            return rows.unflatten(1, (count, -1)).repeat_interleave(self.num_v_heads // count, 1)

        qkv = F.silu(self.conv1d(self.in_proj_qkv(x).T)[:, : len(x)]).T
        q, k, v = qkv.split([self.key_dim, self.key_dim, self.value_dim], dim=1)
        speed = self.A_log.exp().repeat_interleave(self.head_k_dim)
        g = -speed * F.softplus(self.in_proj_f(x) + self.dt_bias)
        q, k, g, b = (heads(y, self.num_k_heads) for y in (q, k, g, self.in_proj_b(x).sigmoid()))
        v, w, z = (heads(y, self.num_v_heads) for y in (v, self.in_proj_w(x), self.in_proj_z(x)))
        output, _ = recurrence(unit(q) * self.head_k_dim**-0.5, unit(k), v, g, b, w.sigmoid())
        return self.out_proj(self.norm(output, z).flatten(1))[None]


class GDN2ForCausalLM(Qwen3_5ForCausalLM):
    config_class = GDN2Config

    def __init__(self, config):
        super().__init__(config)
        for number, layer in enumerate(self.model.layers):
            if hasattr(layer, "linear_attn"):
                layer.linear_attn = GDN2(config, number)
