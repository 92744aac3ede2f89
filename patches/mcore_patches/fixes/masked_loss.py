"""The schedules divide a `(loss, tokens, metrics)` result by its tokens, which may be none."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from mcore_compat.probes import mentions

from ..engine import Gate, Patch
from .arguments import Call
from .source import upstream

_SCHEDULES = "megatron.core.pipeline_parallel.schedules"


def _at_least_one_token(loss_function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = loss_function(*args, **kwargs)
    if len(result) != 3:
        return result
    loss, tokens, metrics = result
    return loss, tokens + (tokens == 0), metrics  # A tensor or a number; no wait for the GPU.


def _guarded_step(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    output, loss_function = step(*args, **kwargs)
    return output, loss_function and partial(_at_least_one_token, loss_function)


def _divide_safely(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call = Call(stock, *args, **kwargs)
    # A per-token loss is divided by the whole batch's count, which must stay true.
    if call["config"].calculate_per_token_loss or call["collect_non_loss_data"]:
        return call.run()
    if step := call["forward_step_func"]:
        return call.run(forward_step_func=partial(_guarded_step, step))
    return call.run(loss_func=partial(_at_least_one_token, call["loss_func"]))


def _divider(module: ModuleType) -> str:
    return "forward_step_calc_loss" if hasattr(module, "forward_step_calc_loss") else "forward_step"


PATCHES = (
    Patch(
        name="loss_fully_masked",
        kind="fix",
        target=_SCHEDULES,
        gate=Gate(">=0.12,<0.15", lambda x: not mentions(getattr(x, _divider(x)), "clamp")),
        reason="A micro-batch with no unmasked token silently makes the gradients NaN.",
        install=lambda module, edits: edits.wrap(module, _divider(module), _divide_safely),
        upstream=upstream("0.14.0", _SCHEDULES),
    ),
)
