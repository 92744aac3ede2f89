"""Where a release keeps GDN, and what it calls it. Importing this loads neither torch nor mcore."""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

GDN = "megatron.core.ssm.gated_delta_net"
OLD_VARIANT = "gated_delta_net"
_CLASSES = {"gdn": ("GatedDeltaNet", "0.16"), "gdn2": ("GatedDeltaNet2", "0.20")}


def gdn_modules() -> list[ModuleType]:
    """The single module, or the package and its modules. Each holds its own copies of names."""
    if not find_spec(GDN):
        return []
    root = import_module(GDN)
    return [root, *(x for name, x in list(sys.modules.items()) if name.startswith(f"{GDN}."))]


def gdn_attribute(*names: str) -> Any:
    """What the first of these names is bound to in any GDN module, or None."""
    modules = gdn_modules()
    return next((vars(x)[name] for name in names for x in modules if name in vars(x)), None)


def gdn_variant(config: Any) -> str | None:
    """Which GDN a config asks for, under either spelling: "gdn", "gdn2" or None."""
    variant = getattr(config, "experimental_attention_variant", None)
    return "gdn" if variant == OLD_VARIANT else variant if variant in _CLASSES else None


def gdn_class(variant: str = "gdn") -> Any:
    """The layer class of "gdn" or "gdn2"."""
    name, release = _CLASSES[variant]
    if (found := gdn_attribute(name)) is None:
        from ..versions import mcore_version  # Late: `import mcore_patches` loads this module.

        raise ValueError(
            f"{variant.upper()} needs megatron-core {release} or later, not {mcore_version()}."
        )
    return found
