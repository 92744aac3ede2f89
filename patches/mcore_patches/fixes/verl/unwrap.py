"""From 0.20, mcore's `FullyShardedDataParallel` is a function, which verl hands to `isinstance`."""

from __future__ import annotations

from abc import ABCMeta
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from ...engine import Edits, Gate, Patch
from .source import UTILS, upstream

_WRAPPERS = "ALL_MODULE_WRAPPER_CLASSNAMES"
FSDP = "megatron.core.distributed.fsdp"
ADAPTER = f"{FSDP}.mcore_fsdp_adapter"


def _unwrap(
    wrappers: Any, stock: Callable[..., Any], model: Any, module_instances: Any = None
) -> Any:
    return stock(model, module_instances or wrappers)


def _is_a_function(module: ModuleType) -> bool:
    if not find_spec(FSDP):
        return False
    return not isinstance(import_module(ADAPTER).FullyShardedDataParallel, type)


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
        gate=Gate(">=0.20", _is_a_function),
        reason="verl's training hooks and every forward pass raise TypeError.",
        install=_install,
        upstream=upstream(UTILS),
        needs=("verl",),
        layer="unwrap_model",
    ),
)
