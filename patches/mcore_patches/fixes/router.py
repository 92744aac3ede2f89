"""Options of the MoE router that do not work together."""

from __future__ import annotations

import copy
from collections.abc import Callable
from types import ModuleType
from typing import Any

from mcore_compat.probes import mentions, takes

from ..engine import Edits, Gate, Patch
from .arguments import Call
from .source import upstream
from .temporary import temporarily

_ROUTER = "megatron.core.transformer.moe.router"


def _unfused_in_replay(stock: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    action = getattr(self.router_replay, "router_replay_action", None)
    if action is None or not self.config.moe_router_fusion:
        return stock(self, *args, **kwargs)
    config = copy.copy(self.config)  # The router picks its output's form by this field too.
    config.moe_router_fusion = False
    with temporarily(self, config=config):
        return stock(self, *args, **kwargs)


def _fuses_and_replays(module: ModuleType) -> bool:
    routing = module.TopKRouter.routing
    return mentions(routing, "router_replay") and mentions(routing, "moe_router_fusion")


def _without_padding(stock: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    """The mask goes no further, so it does not matter which shape a mended method expects."""
    call = Call(stock, self, *args, **kwargs)
    if (mask := call["padding_mask"]) is None or not self.enable_expert_bias:
        call.run()
    else:
        call.run(routing_map=call["routing_map"] & ~mask.reshape(-1, 1), padding_mask=None)


def _leaves_mask_flat(module: ModuleType) -> bool:
    count = getattr(module.TopKRouter, "_apply_expert_bias", None)
    return count is not None and takes(count, "padding_mask") and not mentions(count, "unsqueeze")


def _install_replay(module: ModuleType, edits: Edits) -> None:
    edits.wrap(module.TopKRouter, "routing", _unfused_in_replay)


def _install_mask(module: ModuleType, edits: Edits) -> None:
    edits.wrap(module.TopKRouter, "_apply_expert_bias", _without_padding)


PATCHES = (
    Patch(
        name="router_replay_fused",
        kind="fix",
        target=_ROUTER,
        gate=Gate(">=0.16", _fuses_and_replays),
        reason="With moe_router_fusion, routing is silently neither recorded nor replayed.",
        install=_install_replay,
        upstream=upstream("0.16.1", "megatron.core.transformer.moe.moe_utils"),
        needs=("Transformer Engine",),
        layer="TopKRouter",
    ),
    Patch(
        name="expert_bias_padding",
        kind="fix",
        target=_ROUTER,
        gate=Gate(">=0.16,<0.20", _leaves_mask_flat),
        reason="The expert bias's token count lays a padding mask over experts, not over tokens.",
        install=_install_mask,
        upstream=upstream("0.19.2", _ROUTER),
        layer="TopKRouter",
    ),
)
