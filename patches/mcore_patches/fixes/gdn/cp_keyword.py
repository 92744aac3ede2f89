"""Under context parallelism, a transformer layer hands `cp_comm_type` to its attention."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from mcore_compat.gdn.layout import GDN
from mcore_compat.probes import mentions, takes

from ...engine import Gate, Patch
from ..source import upstream


def _init(stock: Callable[..., None], *args: Any, cp_comm_type: Any = None, **kwargs: Any) -> None:
    stock(*args, **kwargs)  # GDN has one way to communicate.


def _refuses_it(module: ModuleType) -> bool:
    init = module.GatedDeltaNet.__init__
    return mentions(init, "cp_size") and not (takes(init, "cp_comm_type") or takes(init, "kwargs"))


PATCHES = (
    Patch(
        name="gdn_cp_comm_type",
        kind="fix",
        target=GDN,
        gate=Gate(">=0.18,<0.19", _refuses_it),
        reason="With cp_comm_type set, GDN cannot be built under context parallelism.",
        install=lambda module, edits: edits.wrap(module.GatedDeltaNet, "__init__", _init),
        upstream=upstream("0.18.2", GDN),
    ),
)
