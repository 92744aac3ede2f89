"""`config.linear_decoupled_in_proj = True` splits GDN's input projection in two."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from types import ModuleType
from typing import Any

from mcore_compat.gdn.layout import GDN, gdn_class

from ...engine import Edits, Gate, Patch
from ..source import upstream


def _init(
    stock: Callable[..., None], self: Any, config: Any, submodules: Any, *args: Any, **kwargs: Any
) -> None:
    from megatron.core.transformer.identity_op import IdentityOp
    from megatron.core.transformer.spec_utils import ModuleSpec

    from mcore_compat.gdn.split import SplitProjection

    # A subclass that builds no `in_proj`, as mcore-bridge's under this option, has its own parts.
    if not getattr(config, "linear_decoupled_in_proj", False) or submodules.in_proj is IdentityOp:
        return stock(self, config, submodules, *args, **kwargs)
    if not isinstance(self, gdn_class()):
        raise ValueError(f"linear_decoupled_in_proj is for GDN, not for {type(self).__name__}.")
    split = ModuleSpec(SplitProjection, params={"fused": submodules.in_proj})
    stock(self, config, dataclasses.replace(submodules, in_proj=split), *args, **kwargs)
    for name, part in self.in_proj.parts.items():
        self.add_module(name, part)
    return None


def _shards(stock: Callable[..., Any], self: Any, prefix: str = "", *args: Any, **kw: Any) -> Any:
    from mcore_compat.gdn.split import as_fused_shards, is_split

    shards = stock(self, prefix, *args, **kw)
    if is_split(self):
        as_fused_shards(self, shards, prefix)
    return shards


def _install(module: ModuleType, edits: Edits) -> None:
    layer = module.GatedDeltaNet
    stock_load = layer._load_from_state_dict

    def load(self: Any, state: dict[str, Any], prefix: str, *args: Any) -> None:
        from mcore_compat.gdn.split import convert_state

        convert_state(self, state, prefix)
        stock_load(self, state, prefix, *args)

    edits.wrap(layer, "__init__", _init)
    edits.wrap(layer, "sharded_state_dict", _shards)
    edits.set(layer, "_load_from_state_dict", load)


PATCHES = (
    Patch(
        name="gdn_split_projection",
        kind="option",
        target=GDN,
        gate=Gate(">=0.16", lambda module: hasattr(module, "GatedDeltaNet")),
        reason="GDN's fused input projection cannot keep beta and alpha out of FP8.",
        install=_install,
        upstream=upstream("0.16.1", GDN),
    ),
)
