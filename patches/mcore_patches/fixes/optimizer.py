"""Saving and resuming the distributed optimizer.

Without Transformer Engine and Apex it runs torch's Adam, which counts steps for each parameter.
Their Adam counts for each group, and mcore's loading code is written for that.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from itertools import accumulate
from types import ModuleType
from typing import Any

from mcore_compat.probes import constants, mentions

from ..engine import Edits, Gate, Patch
from .arguments import Call
from .source import upstream
from .temporary import temporarily

_OPTIMIZER = "megatron.core.optimizer.distrib_optimizer"
_FORMAT = "distrib_optim_sharding_type"
_SET_STATE = "_set_main_param_and_optimizer_states"
_RESHARDABLE = "sharded_param_state_fully_reshardable"
_TORCH_ADAM = ("neither Transformer Engine nor Apex",)


def _wrapping(method: str, around: Callable[..., Any]) -> Callable[[ModuleType, Edits], None]:
    return lambda module, edits: edits.wrap(module.DistributedOptimizer, method, around)


def _uses_torch_adam(module: ModuleType) -> bool:
    return not getattr(module, "HAVE_APEX_OR_TE", True)


def _separate_steps(stock: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    stock(self, *args, **kwargs)
    for state in self.optimizer.state.values():
        if "step" in state:
            state["step"] = state["step"].clone()


def _keep_step(
    stock: Callable[..., None], self: Any, model_param: Any, tensors: dict[str, Any]
) -> None:
    """The saved count came with the groups. One among `tensors` is from before the load."""
    import torch

    current = self._get_main_param_and_optimizer_states(model_param)
    step = {"step": current["step"]} if "step" in current else {}
    with torch.no_grad():  # An fp32 model's own parameters are written to.
        stock(self, model_param, tensors | step)


def _copies_step(module: ModuleType) -> bool:
    set_state = getattr(module.DistributedOptimizer, _SET_STATE)
    return _uses_torch_adam(module) and "step" not in constants(set_state)


def _start_state(stock: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    import torch

    adam = self.optimizer
    if isinstance(adam, (torch.optim.Adam, torch.optim.AdamW)) and not adam.state:
        for parameter in (x for group in adam.param_groups for x in group["params"]):
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            adam.state[parameter] = {"step": torch.tensor(0.0), **moments}
    return stock(self, *args, **kwargs)


def _working_default(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # Not `fully_reshardable`, which gathers the whole state on every rank.
    call = Call(stock, *args, **kwargs)
    return call.run(metadata={_FORMAT: "dp_reshardable", **(call["metadata"] or {})})


def _default_is_refused(module: ModuleType) -> bool:
    checks = constants(module.ShardedTensor.validate_metadata_integrity)
    refused = any("flattened_range is not supported" in str(x) for x in checks)
    formats = constants(module.DistributedOptimizer.sharded_state_dict)
    return refused and "fully_sharded_model_space" in formats


def _unpadded_ranges(stock: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """The gathered state lacks the padding after each bucket, which the ranges still count."""
    with ExitStack() as stack:
        for buffer in self.buffers:
            padding = (x.grad_data.numel() - x.numel_unpadded for x in buffer.buckets)
            before = [0, *accumulate(padding)]
            ranges = {
                parameter: (start - before[bucket], end - before[bucket], bucket)
                for parameter, (start, end, bucket) in buffer.param_index_map.items()
            }
            stack.enter_context(temporarily(buffer, param_index_map=ranges))
        return stock(self, *args, **kwargs)


def _counts_padding(module: ModuleType) -> bool:
    """Such a release pads the last parameter's state, which it finds too short."""
    save = getattr(module.DistributedOptimizer, _RESHARDABLE, None)
    return save is not None and mentions(save, "pad") and not mentions(save, "buckets")


def _quantize_if_any(
    stock: Callable[..., None], model_params: list[Any], *args: Any, **kwargs: Any
) -> None:
    if model_params:
        stock(model_params, *args, **kwargs)


def _quantizing_needs_te(module: ModuleType) -> bool:
    if not hasattr(module, "quantize_param_shard"):
        return False
    try:
        module.quantize_param_shard([], [], [], None)
    except RuntimeError:
        return True
    return False


PATCHES = (
    Patch(
        name="optimizer_shared_step",
        kind="fix",
        target=_OPTIMIZER,
        gate=Gate(">=0.12", _uses_torch_adam),
        reason="After a resume, all parameters silently share and advance one Adam step count.",
        install=_wrapping("load_state_dict", _separate_steps),
        upstream=upstream("0.21.0", _OPTIMIZER),
        needs=_TORCH_ADAM,
        layer="DistributedOptimizer",
    ),
    Patch(
        name="optimizer_loaded_step",
        kind="fix",
        target=_OPTIMIZER,
        gate=Gate(">=0.12,<0.21", _copies_step),
        reason="Loading Adam's moments raises KeyError, or silently overwrites the step count.",
        install=_wrapping(_SET_STATE, _keep_step),
        upstream=upstream("0.16.1", _OPTIMIZER),
        needs=_TORCH_ADAM,
        layer="DistributedOptimizer",
    ),
    Patch(
        name="optimizer_fresh_state",
        kind="fix",
        target=_OPTIMIZER,
        gate=Gate(">=0.12", _uses_torch_adam),
        reason="An optimizer that has made no step gives no state dict to load a checkpoint into.",
        install=_wrapping("state_dict", _start_state),
        upstream=upstream("0.21.0", _OPTIMIZER),
        needs=_TORCH_ADAM,
        layer="DistributedOptimizer",
    ),
    Patch(
        name="optimizer_default_format",
        kind="fix",
        target=_OPTIMIZER,
        gate=Gate(">=0.16", _default_is_refused),
        reason="The distributed optimizer's default checkpoint format raises.",
        install=_wrapping("sharded_state_dict", _working_default),
        upstream=upstream("0.16.1", _OPTIMIZER),
        layer="DistributedOptimizer",
    ),
    Patch(
        name="optimizer_bucket_padding",
        kind="fix",
        target=_OPTIMIZER,
        gate=Gate(">=0.15,<0.20", _counts_padding),
        reason="The format fully_reshardable silently saves wrong state after a padded bucket.",
        install=_wrapping(_RESHARDABLE, _unpadded_ranges),
        upstream=upstream("0.19.2", _OPTIMIZER),
        layer="DistributedOptimizer",
    ),
    Patch(
        name="optimizer_without_fp8",
        kind="fix",
        target=_OPTIMIZER,
        gate=Gate(">=0.12,<0.13", _quantizing_needs_te),
        reason="Without Transformer Engine, the distributed optimizer's step raises about FP8.",
        install=lambda module, edits: edits.wrap(module, "quantize_param_shard", _quantize_if_any),
        upstream=upstream("0.12.3", "megatron.core.fp8_utils"),
        needs=("no Transformer Engine",),
        layer="DistributedOptimizer",
    ),
)
