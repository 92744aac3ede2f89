"""From 0.20, mcore's `FullyShardedDataParallel` is a function, which verl hands to `isinstance`."""

from __future__ import annotations

from abc import ABCMeta
from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from ...engine import Edits, Gate, Patch
from .source import UTILS, upstream

_WRAPPERS = "ALL_MODULE_WRAPPER_CLASSNAMES"
ADAPTER = "megatron.core.distributed.fsdp.mcore_fsdp_adapter"


def _unwrap(
    wrappers: Any, stock: Callable[..., Any], model: Any, module_instances: Any = None
) -> Any:
    return stock(model, module_instances or wrappers)


def _lists_a_function(module: ModuleType) -> bool:
    return not all(isinstance(x, type) for x in getattr(module, _WRAPPERS, ()))


def wrapper_class(adapter: ModuleType) -> type:
    """Calling it builds what the function builds, and both results are its instances."""
    factory = adapter.FullyShardedDataParallel
    if isinstance(factory, type):
        return factory
    either = ABCMeta(factory.__name__, (), {"__new__": lambda _, *a, **k: factory(*a, **k)})
    either.register(adapter.FullyShardedDataParallelV1)
    either.register(adapter.FullyShardedDataParallelV2)
    return either


def _install(module: ModuleType, edits: Edits) -> None:
    adapter = import_module(ADAPTER)
    factory, either = adapter.FullyShardedDataParallel, wrapper_class(adapter)
    edits.set(adapter, factory.__name__, either)  # verl's training hooks import it at each call.
    wrappers = tuple(either if x is factory else x for x in getattr(module, _WRAPPERS))
    edits.wrap(module, "unwrap_model", partial(_unwrap, wrappers))


PATCHES = (
    Patch(
        name="verl_unwrap",
        kind="fix",
        target=UTILS,
        gate=Gate(">=0.20", _lists_a_function),
        reason="verl's training hooks and every forward pass raise TypeError.",
        install=_install,
        upstream=upstream(UTILS),
        needs=("verl",),
    ),
)
