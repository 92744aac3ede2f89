"""A hybrid like Qwen3.5 with GDN2 layers. transformers has no such model, so its config is ours."""

from transformers import Qwen3_5TextConfig


class GDN2Config(Qwen3_5TextConfig):
    model_type = "gdn2"
