"""verl's patch for 0.12's writer fails on new releases, and its MLA patch replaces ours on old."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from ...engine import Edits, Gate, Patch
from ..source import MLA
from .source import PATCH, upstream

_STRATEGIES = "megatron.core.dist_checkpointing.strategies"


def _writer_patches(module: ModuleType) -> list[str]:
    return [name for name in vars(module) if name.startswith("apply_patch_megatron_v012")]


def _writer_is_gone(module: ModuleType) -> bool:
    return bool(_writer_patches(module)) and find_spec(f"{_STRATEGIES}.async_utils") is None


def _install_writer(module: ModuleType, edits: Edits) -> None:
    for name in _writer_patches(module):
        edits.wrap(module, name, lambda stock: None)


def _keep_ours(stock: Callable[[], None]) -> None:
    from megatron.core import parallel_state

    mla = import_module(MLA)
    methods = [(mla.MultiLatentAttention, "forward")]
    # On 0.12, only verl's projection rotates packs rightly under context parallelism.
    if parallel_state.get_context_parallel_world_size() <= 1:
        methods.append((mla.MLASelfAttention, "get_query_key_value_tensors"))
    ours = [(owner, name, vars(owner)[name]) for owner, name in methods]
    stock()
    for owner, name, method in ours:
        setattr(owner, name, method)


PATCHES = (
    Patch(
        name="verl_import",
        kind="fix",
        target=PATCH,
        gate=Gate(">=0.20", _writer_is_gone),
        reason="verl imports modules that are gone, and so silently loses its Megatron engine.",
        install=_install_writer,
        covers=(f"{_STRATEGIES}.async_utils", f"{_STRATEGIES}.filesystem_async"),
        upstream=upstream(PATCH),
        needs=("verl",),
    ),
    Patch(
        name="verl_mla",
        kind="fix",
        target=PATCH,
        gate=Gate(">=0.12", lambda module: hasattr(module, "apply_patch")),
        reason="verl replaces MLA's methods with old copies, and with them the patches on them.",
        install=lambda module, edits: edits.wrap(module, "apply_patch", _keep_ours),
        upstream=upstream(PATCH),
        needs=("verl", "a verl that replaces MLA's methods on this release"),
        layer="apply_patch",
    ),
)
