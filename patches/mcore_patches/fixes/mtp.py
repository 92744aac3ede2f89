"""A model with multi-token prediction (MTP) trains those layers only if the caller asks for it."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from types import ModuleType
from typing import Any

from mcore_compat.probes import expects_none, takes

from ..engine import Edits, Gate, Patch
from .arguments import Call
from .source import upstream
from .temporary import temporarily

_GPT = "megatron.core.models.gpt.gpt_model"
_HYBRID = "megatron.core.models.hybrid.hybrid_model"
_MTP = "megatron.core.transformer.multi_token_prediction"
_BLOCK = f"{_MTP}:MultiTokenPredictionBlock"
_INFERENCE_LAYERS = "megatron.core.tensor_parallel.inference_layers"
_IS_FOR_INFERENCE = "is_inference_column_parallel_linear"
# Each is off by default, and says that the job means to train the MTP layers.
_FIELDS_THAT_ASK = (
    "mtp_detach_heads",
    "freeze_base_model_for_mtp",
    "mtp_kl_loss_weight",
    "mtp_grad_scale_func",
    "mtp_loss_early_backward",
    "mtp_normalize_loss_by_main_tokens",
)
# Without labels, the masks serve no other loss. NeMo-RL asks with `loss_mask`.
_ARGUMENTS_THAT_ASK = ("labels", "loss_mask", "mtp_input_mask")
_SWITCH = "compute_mtp_loss"

_switched_on: ContextVar[bool] = ContextVar(_SWITCH, default=False)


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
    # Forks take labels for these layers alone, as slime's does in `mtp_kwargs`.
    own_labels = any("mtp" in x and x != "mtp_in_postprocess" for x in call.given())
    if call["labels"] is not None or own_labels or on_earlier_stage:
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


def _runs_mtp(module: ModuleType) -> str:
    return "_postprocess" if hasattr(module.GPTModel, "_postprocess") else "forward"


def _install_logits_only(module: ModuleType, edits: Edits) -> None:
    edits.wrap(module.GPTModel, _runs_mtp(module), _logits_only)


def _loss_if_asked(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call = Call(stock, *args, **kwargs)
    if (
        _switched_on.get()
        or any(call[name] is not None for name in _ARGUMENTS_THAT_ASK)
        or any(getattr(call["config"], field, False) for field in _FIELDS_THAT_ASK)
    ):
        return call.run()
    hidden_states = call.run(input_ids=None)
    if call["main_hidden_states"] is None:
        return hidden_states
    # These do not come through the MTP layers, for whose gradients overlapped DDP waits.
    return hidden_states + call["hidden_states"][:0].sum()


def _note_switch(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The switch is on by default, so only a caller who passes it has asked."""
    token = _switched_on.set(bool(kwargs.get(_SWITCH)))
    try:
        return stock(*args, **kwargs)
    finally:
        _switched_on.reset(token)


def _install_loss_if_asked(model: str, module: ModuleType, edits: Edits) -> None:
    # Only the model's copy: code that calls the function itself wants the loss.
    edits.wrap(module, "process_mtp_loss", _loss_if_asked, only_here=True)
    if takes(getattr(module, model).forward, _SWITCH):
        edits.wrap(getattr(module, model), "forward", _note_switch)


def _needs_labels(module: ModuleType) -> bool:
    if not hasattr(module, "MultiTokenPredictionBlock") or hasattr(module, "process_mtp_loss"):
        return False
    return not expects_none(getattr(module.GPTModel, _runs_mtp(module)), "labels")


def _makes_up_labels(module: ModuleType) -> bool:
    return hasattr(module, "process_mtp_loss") and takes(module.process_mtp_loss, "input_ids")


def _asks_about_placeholders(module: ModuleType) -> bool:
    """Without Transformer Engine, the classes that the function asks about are no classes."""
    try:
        getattr(module, _IS_FOR_INFERENCE, bool)(None)
    except TypeError:
        return True
    return False


def _unasked_loss(name: str, target: str, model: str) -> Patch:
    return Patch(
        name=name,
        kind="fix",
        target=target,
        gate=Gate(">=0.19", _makes_up_labels),
        reason=f"Without labels, {model} silently adds the MTP loss to the gradient.",
        install=partial(_install_loss_if_asked, model),
        upstream=upstream("0.19.2", _MTP),
        layer=_BLOCK,
    )


PATCHES = (
    Patch(
        name="mtp_without_labels",
        kind="fix",
        target=_GPT,
        gate=Gate(">=0.12,<0.17", _needs_labels),
        reason="A model with multi-token prediction fails when it is called without labels.",
        install=_install_logits_only,
        upstream=upstream("0.16.1", _GPT),
        layer=_BLOCK,
    ),
    _unasked_loss("mtp_unasked_loss", _GPT, "GPTModel"),
    _unasked_loss("mtp_unasked_loss_hybrid", _HYBRID, "HybridModel"),
    Patch(
        name="mtp_without_te",
        kind="fix",
        target=_INFERENCE_LAYERS,
        gate=Gate(">=0.20", _asks_about_placeholders),
        reason="Without Transformer Engine, building multi-token prediction raises TypeError.",
        install=lambda module, edits: edits.wrap(module, _IS_FOR_INFERENCE, lambda *_, **__: False),
        upstream=upstream("0.21.0", _INFERENCE_LAYERS),
        needs=("no Transformer Engine",),
        layer=_BLOCK,
    ),
)
