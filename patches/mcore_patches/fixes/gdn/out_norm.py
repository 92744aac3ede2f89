"""All tensor-parallel ranks share GDN's output norm, but each sees only its own heads.

Before 0.21, nothing adds their gradients unless sequence parallelism is on, so the copies drift.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from mcore_compat.gdn.layout import GDN
from mcore_compat.probes import constants, mentions

from ...engine import Edits, Gate, Patch
from ..source import upstream

_TAG = "sum_gradients_across_tp_domain"


def _summed(group: Any, grad: Any) -> Any:
    from mcore_compat.collectives import summed

    return summed(grad.clone(), group)


def _init(stock: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    stock(self, *args, **kwargs)
    if self.tp_size > 1 and not self.config.sequence_parallel:
        for parameter in self.out_norm.parameters():
            parameter.register_hook(partial(_summed, self.pg_collection.tp))


def _does_not_sum(module: ModuleType) -> bool:
    inits = [
        vars(x)["__init__"] for x in module.GatedDeltaNet.__mro__[:-1] if "__init__" in vars(x)
    ]
    return not any(mentions(init, _TAG) or _TAG in constants(init) for init in inits)


def _install(module: ModuleType, edits: Edits) -> None:
    edits.wrap(module.GatedDeltaNet, "__init__", _init)


PATCHES = (
    Patch(
        name="gdn_out_norm_tp",
        kind="fix",
        target=GDN,
        gate=Gate(">=0.16,<0.21", _does_not_sum),
        reason="Under tensor parallelism, GDN's output norm silently gets part of its gradient.",
        install=_install,
        upstream=upstream("0.18.2", GDN),
        needs=("tensor parallelism without sequence parallelism",),
    ),
)
