"""The parts of torch that mcore assumes a GPU for."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import nullcontext
from types import ModuleType
from typing import Any

import torch

from ..engine import Edits
from ..fixes import no_gpu


class _Idle:
    """A stream or an event. Work on the CPU is done by the time that a call returns."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def _nothing(self, *args: object, **kwargs: object) -> None:
        pass

    wait_stream = wait_event = synchronize = record = wait = _nothing

    def record_event(self, event: object = None) -> _Idle:
        return _Idle()


def _type(tensor_type: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """mcore's optimizers accept parameters by their CUDA type names."""
    name = tensor_type(*args, **kwargs)
    caller = sys._getframe(2).f_globals.get("__name__", "")
    if isinstance(name, str) and caller.startswith("megatron."):
        return name.replace("torch.", "torch.cuda.")
    return name


def install(module: ModuleType, edits: Edits) -> None:
    stand_ins = {
        "current_device": lambda: "cpu",
        "is_current_stream_capturing": lambda: False,
        "synchronize": lambda device=None: None,
        "Stream": _Idle,
        "Event": _Idle,
        "current_stream": _Idle,
        "stream": lambda stream: nullcontext(),
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "manual_seed": torch.default_generator.manual_seed,
    }
    for name, stand_in in stand_ins.items():
        edits.set(torch.cuda, name, stand_in)
    edits.set(torch.cuda.random, "get_rng_state", stand_ins["get_rng_state"])
    edits.set(torch.Tensor, "cuda", lambda self, *args, **kwargs: self)
    edits.set(torch.Tensor, "record_stream", lambda self, stream: None)
    edits.set(torch.Tensor, "type", torch.Tensor.type)  # The inherited one is built in.
    edits.wrap(torch.Tensor, "type", _type, only_here=True)
    no_gpu.install(module, edits)  # Also where the skip list names that patch.
    # mcore compiles its small fused functions, which on the CPU needs a C++ compiler and minutes.
    edits.on_undo.enter_context(torch.compiler.set_stance("force_eager"))
    for gpu_only in {"transformer_engine", "apex"} - sys.modules.keys():
        sys.modules[gpu_only] = None  # type: ignore[assignment]
        edits.on_undo.callback(sys.modules.pop, gpu_only, None)
