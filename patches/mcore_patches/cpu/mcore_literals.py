"""mcore writes `device="cuda"` often, so its modules get a view of torch that redirects it.

Wrapping torch's own factories would break `with torch.device(...)` and TorchScript for all code.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from ..engine import Edits

_FACTORIES = ("arange", "as_tensor", "empty", "full", "ones", "rand", "randn", "tensor", "zeros")


def _on_cpu(factory: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    if str(kwargs.get("device")).startswith("cuda"):
        kwargs["device"] = "cpu"
    kwargs.pop("pin_memory", None)
    return factory(*args, **kwargs)


class _DeviceType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.device)

    def __call__(cls, *args: Any, **kwargs: Any) -> torch.device:
        is_cuda = args and str(args[0]).startswith("cuda")
        return torch.device("cpu") if is_cuda else torch.device(*args, **kwargs)


class _Distributed(ModuleType):
    """Unlike NCCL, gloo gathers and scatters only tensors of one size."""

    def __getattr__(self, name: str) -> Any:
        return getattr(dist, name)

    @staticmethod
    def all_gather(
        outputs: list[torch.Tensor], own: torch.Tensor, *args: Any, **options: Any
    ) -> Any:
        if len({x.shape for x in outputs}) == 1:
            return dist.all_gather(outputs, own, *args, **options)
        outputs[dist.get_rank(options["group"])].copy_(own)
        for rank, output in enumerate(outputs):
            dist.broadcast(output, group_src=rank, **options)
        return None

    @staticmethod
    def reduce_scatter(own: torch.Tensor, inputs: list[torch.Tensor], **options: Any) -> Any:
        if len({x.shape for x in inputs}) == 1:
            return dist.reduce_scatter(own, inputs, **options)
        dist.all_reduce(total := torch.cat(inputs), **options)
        own.copy_(total.split([len(x) for x in inputs])[dist.get_rank(options["group"])])
        return None


class _Torch(ModuleType):
    device = _DeviceType("device", (), {})
    distributed = _Distributed("torch.distributed")

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


_TORCH = _Torch("torch")
vars(_TORCH).update({name: partial(_on_cpu, getattr(torch, name)) for name in _FACTORIES})


def _with_listed_sizes(all_to_all: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """mcore takes the split sizes out of their tensors only on the way from a GPU."""
    sizes = (x.tolist() if torch.is_tensor(x) else x for x in args[2:])
    return all_to_all(*args[:2], *sizes, **kwargs)


def install(module: ModuleType, edits: Edits) -> None:
    if vars(module).get("torch") is _TORCH:  # By a star import, which `undo` would not know of.
        vars(module)["torch"] = torch
    if vars(module).get("torch") is torch:
        edits.set(module, "torch", _TORCH)
    if module.__name__ == "megatron.core.tensor_parallel.mappings":
        edits.wrap(module, "all_to_all", _with_listed_sizes)
    if module.__name__ == "megatron.core.tensor_parallel.random":
        edits.wrap(module, "_set_cuda_rng_state", lambda _, state, **kw: torch.set_rng_state(state))
        # Here the two generators are one, so mcore would report this for every random number.
        logger = logging.getLogger(module.__name__)
        edits.set(logger, "filters", [*logger.filters, lambda x: "CPU RNG state" not in str(x.msg)])
