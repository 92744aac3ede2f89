"""What a patch can tell about the code that builds and calls an attention layer."""

from __future__ import annotations

from typing import Any

_BRIDGES = ("megatron.bridge.", "mcore_bridge.")


def is_bridged(config: Any) -> bool:
    """Whether a bridge made the config, to load a transformers checkpoint into the model."""
    subclassed = any(kind.__module__.startswith(_BRIDGES) for kind in type(config).__mro__)
    sources = (getattr(config, name, None) for name in ("hf_config", "hf_model_id"))
    return subclassed or any(source is not None for source in sources)


def overrides(layer: Any, *names: str) -> bool:
    """Whether code other than mcore's and our patches provides one of these methods."""
    return not all(_is_mcores(getattr(layer, name)) for name in names if hasattr(layer, name))


def _is_mcores(method: Any) -> bool:
    # A wrapper may copy `__module__` from the function that it wraps, but not its globals.
    home = getattr(method, "__globals__", {}).get("__name__", "")
    if home.startswith("mcore_patches.") and hasattr(method, "__wrapped__"):
        return _is_mcores(method.__wrapped__)
    return home.startswith("megatron.core.")
