"""A GPT model with multi-token prediction (MTP), called without labels, gives just its logits."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from mcore_compat.probes import takes

from ..engine import Edits, Gate, Patch
from .arguments import Call
from .source import upstream
from .temporary import temporarily

_GPT = "megatron.core.models.gpt.gpt_model"
_INFERENCE_LAYERS = "megatron.core.tensor_parallel.inference_layers"
_IS_FOR_INFERENCE = "is_inference_column_parallel_linear"
# Each is off by default, and says that the job means to train the MTP layers.
_ASKS_FOR_THE_LOSS = ("mtp_detach_heads", "freeze_base_model_for_mtp", "mtp_kl_loss_weight")


def _pass_through(block: Any, *, hidden_states: Any, **unused: Any) -> Any:
    """Skips the block. Overlapped DDP must still finish its gathers and get its gradients."""
    for layer in block.modules():
        for hook in layer._forward_pre_hooks.values():
            if getattr(hook, "__module__", "").startswith("megatron.core.distributed."):
                hook(layer, ())
    return hidden_states + sum(x.flatten()[:0].sum() for x in block.parameters())


def _logits_only(stock: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    if self.config.mtp_num_layers is None or not self.post_process:
        return stock(self, *args, **kwargs)
    call = Call(stock, self, *args, **kwargs)
    # Then the input holds the MTP layers' output too, which must not be taken for more tokens.
    on_earlier_stage = (
        self.config.mtp_num_layers
        and not self.mtp_process
        and getattr(self.config, "pipeline_model_parallel_layout", None)
    )
    if call["labels"] is not None or on_earlier_stage:
        return call.run()
    config = copy.copy(self.config)
    config.mtp_num_layers = None
    hidden: dict[str, Any] = {"config": config}
    if self.mtp_process:
        hidden["mtp"] = partial(_pass_through, self.mtp)
    if call["mtp_in_postprocess"] is not None:
        # `mtp_process` then switches only the loss, and where a tied output weight is looked for.
        weight = self.shared_embedding_or_output_weight()
        hidden |= {"mtp_process": False, "shared_embedding_or_output_weight": lambda: weight}
    with temporarily(self, **hidden):
        return call.run()


def _install_logits_only(module: ModuleType, edits: Edits) -> None:
    method = "_postprocess" if hasattr(module.GPTModel, "_postprocess") else "forward"
    edits.wrap(module.GPTModel, method, _logits_only)


def _loss_if_asked(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call = Call(stock, *args, **kwargs)
    asked = any(getattr(call["config"], field, False) for field in _ASKS_FOR_THE_LOSS)
    return call.run() if asked or call["labels"] is not None else call.run(input_ids=None)


def _install_loss_if_asked(module: ModuleType, edits: Edits) -> None:
    # Only GPTModel's copy: HybridModel's callers choose with `compute_mtp_loss`.
    edits.wrap(module, "process_mtp_loss", _loss_if_asked, only_here=True)


def _needs_labels(module: ModuleType) -> bool:
    return hasattr(module, "MultiTokenPredictionBlock") and not hasattr(module, "process_mtp_loss")


def _makes_up_labels(module: ModuleType) -> bool:
    return hasattr(module, "process_mtp_loss") and takes(module.process_mtp_loss, "input_ids")


def _asks_about_placeholders(module: ModuleType) -> bool:
    """Without Transformer Engine, the classes that the function asks about are no classes."""
    try:
        getattr(module, _IS_FOR_INFERENCE, bool)(None)
    except TypeError:
        return True
    return False


PATCHES = (
    Patch(
        name="mtp_without_labels",
        kind="fix",
        target=_GPT,
        gate=Gate(">=0.12,<0.17", _needs_labels),
        reason="A model with multi-token prediction fails when it is called without labels.",
        install=_install_logits_only,
        upstream=upstream("0.16.1", _GPT),
    ),
    Patch(
        name="mtp_unasked_loss",
        kind="fix",
        target=_GPT,
        gate=Gate(">=0.19", _makes_up_labels),
        reason="Without labels, multi-token prediction silently adds its loss to the gradient.",
        install=_install_loss_if_asked,
        upstream=upstream("0.19.2", "megatron.core.transformer.multi_token_prediction"),
        layer="MultiTokenPredictionBlock",
    ),
    Patch(
        name="mtp_without_te",
        kind="fix",
        target=_INFERENCE_LAYERS,
        gate=Gate(">=0.20", _asks_about_placeholders),
        reason="Without Transformer Engine, building multi-token prediction raises TypeError.",
        install=lambda module, edits: edits.wrap(module, _IS_FOR_INFERENCE, lambda *_, **__: False),
        upstream=upstream("0.21.0", _INFERENCE_LAYERS),
        needs=("no Transformer Engine",),
    ),
)
