"""Two ways in which the indexer's loss silently depends on how a batch is laid out."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from ...engine import Edits, Gate, Patch
from ..arguments import Call
from ..source import DSA, upstream
from ..temporary import temporarily
from .core import has_old_core

_SCHEDULES = "megatron.core.pipeline_parallel.schedules"
_MASKING = f"{DSA}_masking"


class _LossScale:
    """Sets the loss's scale for each micro-batch, unless the caller has shown that it does."""

    def __init__(self, setter: Callable[[Any], None]) -> None:
        self._set = setter
        self._is_callers = False

    def set_by_caller(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._is_callers = True
        stock(*args, **kwargs)

    def set_for_step(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        import torch

        call = Call(stock, *args, **kwargs)
        variant = getattr(config := call["config"], "experimental_attention_variant", None)
        if variant == "dsa" and not self._is_callers:
            scale = torch.ones(1, device=torch.cuda.current_device())
            if config.grad_scale_func is not None:
                scale = config.grad_scale_func(scale)
            if not config.calculate_per_token_loss:
                scale = scale / call["num_microbatches"]
            self._set(scale.squeeze())
        return stock(*args, **kwargs)


def _leaves_loss_unscaled(module: ModuleType) -> bool:
    # Newer releases load DSA in the midst of other imports, where the schedules cannot be loaded.
    hook = "_get_experimental_attention_variant_loss_scale_func"
    return has_old_core(module) and not hasattr(import_module(_SCHEDULES), hook)


def _install_scale(module: ModuleType, edits: Edits) -> None:
    scale = _LossScale(module.DSAIndexerLossAutoScaler.set_loss_scale)
    edits.wrap(module.DSAIndexerLossAutoScaler, "set_loss_scale", scale.set_by_caller)
    edits.wrap(import_module(_SCHEDULES), "forward_step_calc_loss", scale.set_for_step)


def _without_padding(stock: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """Give mcore the mask of real tokens that it takes, unless the caller already does."""
    from mcore_compat.rows import padded_boundaries, real_tokens

    config, run = self.config, partial(stock, self, *args, **kwargs)
    if not (self.training and (coefficient := config.dsa_indexer_loss_coeff)):
        return run()
    call = Call(stock, self, *args, **kwargs)
    params, query = call["packed_seq_params"], call["query"]
    if getattr(params, "real_token_mask_q", None) is not None:
        return run()
    group = getattr(params, "cp_group", None) or getattr(self.pg_collection, "cp", None)
    ranks = 1 if group is None else group.size()
    if (real := real_tokens(params, len(query) * ranks)) is None:
        return run()
    if group is not None and ranks > 1:
        rows = import_module(DSA).dsa_layout.build_packed_allgather_cp_local_positions(
            padded_boundaries(params), ranks, group.rank(), query.device, len(query)
        )
        # mcore numbers any rows after the last sequence beyond the end of the pack.
        everywhere, real = real.sum(), real[rows.clamp(max=len(real) - 1)]
        if not config.calculate_per_token_loss:
            # mcore averages the ranks' means, and padding leaves the ranks unequal token counts.
            coefficient *= float(real.sum().clamp(min=1) * ranks / everywhere.clamp(min=1))
    with (
        temporarily(params, real_token_mask_q=real),
        temporarily(config, dsa_indexer_loss_coeff=coefficient),
    ):
        return run()


PATCHES = (
    Patch(
        name="dsa_loss_scale",
        kind="fix",
        target=DSA,
        gate=Gate(">=0.16,<0.19", _leaves_loss_unscaled),
        reason="The indexer's gradient silently grows with the number of micro-batches.",
        install=_install_scale,
        upstream=upstream("0.18.2", _SCHEDULES),
        layer="DSAttention",
    ),
    Patch(
        name="dsa_loss_padding",
        kind="fix",
        target=DSA,
        gate=Gate(">=0.19", lambda module: hasattr(module, "dsa_masking")),
        reason="A pack's alignment padding silently counts in the indexer's loss.",
        install=lambda module, edits: edits.wrap(module.DSAttention, "forward", _without_padding),
        upstream=upstream("0.19.0", _MASKING),
        layer="DSAttention",
    ),
)
