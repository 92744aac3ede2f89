"""Under context parallelism, early MLA cuts a pack's RoPE table as if it were one sequence's."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ...engine import Edits, Gate, Patch
from ..arguments import Call
from ..source import MLA, upstream
from ..temporary import temporarily
from .packed import ignores_padding


class _Angles:
    """Stands in for the layer's rotary embedding, with one row for each of this rank's tokens."""

    def __init__(self, rotary: Any, params: Any, tokens: int) -> None:
        from mcore_compat.context_parallel import own_positions
        from mcore_compat.rows import padded_boundaries

        positions = own_positions(padded_boundaries(params), tokens)
        home = sys.modules[type(rotary).__module__]
        with temporarily(home, get_pos_emb_on_this_cp_rank=lambda table, *_: table):
            uncached = inspect.unwrap(type(rotary).forward)
            table = uncached(rotary, int(padded_boundaries(params).diff().max()))
        has_factor = isinstance(table, tuple)
        self._result = (table[0][positions], table[1]) if has_factor else table[positions]

    def get_rotary_seq_len(self, *args: Any) -> None:
        pass

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._result


def _project(stock: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    config, call = self.config, Call(stock, self, *args, **kwargs)
    params = call["packed_seq_params"]
    if params is None or config.context_parallel_size == 1 or config.apply_rope_fusion:
        return call.run()
    gathered = config.tensor_model_parallel_size if config.sequence_parallel else 1
    angles = _Angles(self.rotary_pos_emb, params, len(call["hidden_states"]) * gathered)
    with temporarily(self, rotary_pos_emb=angles):
        return tuple(x.squeeze(1) for x in call.run(packed_seq_params=None))


def _install(module: ModuleType, edits: Edits) -> None:
    edits.wrap(module.MLASelfAttention, "get_query_key_value_tensors", _project)


PATCHES = (
    Patch(
        name="mla_packed_cp",
        kind="fix",
        target=MLA,
        gate=Gate("<0.14", ignores_padding),  # Both were fixed together.
        reason="Packed MLA under context parallelism fails in RoPE.",
        install=_install,
        upstream=upstream("0.13.1", MLA),
        layer="MLASelfAttention",
    ),
)
