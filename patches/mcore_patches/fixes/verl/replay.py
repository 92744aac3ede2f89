"""verl gives mcore's routers its own `RouterReplay`, which lacks the keyword that 0.21 passes."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from mcore_compat.probes import takes

from ...engine import Edits, Gate, Patch
from .source import REPLAY, upstream

_STOCK = "megatron.core.transformer.moe.router_replay"


def _init(stock: Callable[..., None], self: Any, is_mtp_layer: bool = False) -> None:
    stock(self)
    self.is_mtp_layer = is_mtp_layer


def _lacks_keyword(module: ModuleType) -> bool:
    passed = find_spec(_STOCK) and takes(import_module(_STOCK).RouterReplay, "is_mtp_layer")
    return bool(passed) and not takes(module.RouterReplay, "is_mtp_layer")


def _install(module: ModuleType, edits: Edits) -> None:
    edits.wrap(module.RouterReplay, "__init__", _init)


PATCHES = (
    Patch(
        name="verl_router_replay",
        kind="fix",
        target=REPLAY,
        gate=Gate(">=0.21", _lacks_keyword),
        reason="With verl's router replay on, building an MoE layer raises TypeError.",
        install=_install,
        upstream=upstream(REPLAY),
        needs=("verl",),
        layer="apply_router_replay_patch",
    ),
)
