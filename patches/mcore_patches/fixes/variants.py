"""mcore's spec builder for attention variants, which insists on Transformer Engine."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

SPECS = "megatron.core.models.gpt.experimental_attention_variant_module_specs"
BACKEND = "_get_backend_spec_provider"


def local_backend_if(covers: Callable[[Any], object]) -> Callable[..., Any]:
    """A wrapper of `BACKEND` that gives the configs it covers local layers where needed."""

    def backend(stock: Callable[..., Any], config: Any) -> Any:
        from mcore_compat import has_te
        from mcore_compat.local_backend import LocalBackend

        local = config.transformer_impl == "local" or not has_te()
        return LocalBackend() if local and covers(config) else stock(config)

    return backend
