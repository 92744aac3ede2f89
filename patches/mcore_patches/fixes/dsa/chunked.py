"""From 0.19, DSA falls back on four functions that hold tokens-by-tokens tensors.

The core tries a fused back end first, if the user chose one, so that stays in charge. Other layers
share these functions and need their full results: only the core's own calls are taken over.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

from ...engine import Edits, Gate, Patch
from ..source import DSA, upstream
from .core import has_old_core

if TYPE_CHECKING:
    from mcore_compat.kernels.dsa.selection import Index
    from mcore_compat.kernels.dsa.spans import Spans

_in_core = ContextVar("in_dsa_core", default=False)


class _Call(SimpleNamespace):
    """A call's arguments, by mcore's names. A batch becomes one run of rows."""

    def measure(self, keys: Any) -> None:
        import torch

        from mcore_compat.kernels.dsa.spans import Spans

        self.batch = keys.shape[1]
        self.offsets = torch.arange(self.batch, device=keys.device).int()[:, None] * len(keys)
        bounds = self.varlen_starts, self.varlen_ends.clamp(max=len(keys))
        self.spans: Spans = Spans(*((x + self.offsets).flatten() for x in bounds))

    def index(self) -> Index:
        from mcore_compat.kernels.dsa.selection import Index
        from mcore_compat.rows import to_rows

        return Index(to_rows(self.q), to_rows(self.weights), to_rows(self.k), self.use_relu)

    def indices(self, selection: Any) -> Any:
        """mcore's `[batch, queries, k]`, counted within each member of the batch."""
        indices = selection.unflatten(0, (self.batch, -1))
        return indices.sub(self.offsets[..., None]).clamp_(min=-1)

    def selection(self) -> Any:
        """A fused top-k may have filled the empty places with keys that the query cannot see."""
        selection = (self.topk_indices.int() + self.offsets[..., None]).flatten(0, 1)
        return selection.masked_fill_(~self.spans.cover(selection), -1)


def _top_k(call: _Call) -> Any:
    from mcore_compat.kernels.dsa.selection import select_keys

    call.measure(call.k)
    return None, call.indices(select_keys(call.index(), call.spans, call.index_topk))


def _top_k_and_loss(call: _Call) -> Any:
    from mcore_compat.kernels.dsa.loss import Teacher, indexer_loss
    from mcore_compat.kernels.dsa.selection import select_keys
    from mcore_compat.rows import to_rows

    call.measure(call.k)
    index = call.index()
    selection = select_keys(index, call.spans, call.topk)
    key = call.key[:, :, :1] if call.key.stride(2) == 0 else call.key  # The expanded latent.
    teacher = Teacher(to_rows(call.query), to_rows(key), call.softmax_scale, call.pg_collection.tp)
    loss = indexer_loss(
        *(index, teacher, call.spans, selection if call.sparse_loss else None),
        None if call.query_valid_rows is None else call.query_valid_rows.flatten(),
        summed=call.calculate_per_token_loss,
    )
    return call.indices(selection), loss * call.loss_coeff


def _attend(call: _Call, value: Any) -> Any:
    from mcore_compat.kernels.dsa.attention import sparse_attention
    from mcore_compat.rows import from_rows, to_rows

    call.measure(call.key)
    tensors = to_rows(call.query), to_rows(call.key), value
    return from_rows(sparse_attention(*tensors, call.selection(), call.softmax_scale), call.batch)


def _attend_by_head(call: _Call) -> Any:
    from mcore_compat.rows import to_rows

    call.key, value = (x.expand(-1, -1, call.query.shape[2], -1) for x in (call.key, call.value))
    return _attend(call, to_rows(value)).flatten(2)


def _divert(
    ours: Callable[[_Call], Any],
    signature: inspect.Signature,
    stock: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    if _in_core.get():
        arguments = signature.bind(*args, **kwargs)
        arguments.apply_defaults()
        call = _Call(**arguments.arguments)
        if call.varlen_starts is not None and call.key_positions is None:
            return ours(call)
    return stock(*args, **kwargs)


def _forward(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    token = _in_core.set(True)
    try:
        return stock(*args, **kwargs)
    finally:
        _in_core.reset(token)


def _install(module: ModuleType, edits: Edits) -> None:
    functions: dict[str, Callable[[_Call], Any]] = {
        "fused_qk_topk_naive": _top_k,
        "_unfused_absorbed_dsa_fn": lambda call: _attend(call, call.v_channels),
        "unfused_dsa_fn": _attend_by_head,
    }
    for name, ours in functions.items():
        signature = inspect.signature(getattr(module, name))
        edits.wrap(module, name, partial(_divert, ours, signature), only_here=True)
    loss = module.FusedDSAIndexerLoss
    signature = inspect.signature(partial(loss.forward, None))
    edits.set(loss, "apply", partial(_divert, _top_k_and_loss, signature, loss.apply))
    edits.wrap(module.DSAttention, "forward", _forward)


PATCHES = (
    Patch(
        name="dsa_chunked",
        kind="speed-up",
        target=DSA,
        gate=Gate(">=0.19", lambda module: not has_old_core(module)),
        reason="DSA's indexer, loss and attention hold tokens-by-tokens tensors in fp32.",
        install=_install,
        upstream=upstream("0.19.0", DSA),
    ),
)
