"""Importing this package patches Megatron-Core, whether that is imported before or after.

It loads neither torch nor mcore. `MCORE_PATCHES_SKIP=a,b` (or `all`) leaves patches out.
"""

from __future__ import annotations

import logging

from .engine import Engine, Status, installed_engine
from .fixes import PATCHES

__all__ = ["Status", "apply", "cpu_mode", "status", "undo"]

_engine = installed_engine() or Engine(PATCHES)


def apply() -> None:
    """Patch what is loaded now, and the rest as it loads. Calling it again changes nothing."""
    _engine.apply()


def undo() -> None:
    """Put every original back, CPU mode's too, and stop patching new imports."""
    _engine.undo()


def status(*, load: bool = False) -> list[Status]:
    """Each patch's state. `load=True` first imports the targets, except verl's."""
    return _engine.status(load=load)


def cpu_mode() -> None:
    """Let mcore run without a GPU, over gloo. It changes `torch.cuda` and ignores the skip list."""
    from .cpu import prepare

    _engine.require(prepare())


try:
    apply()
except Exception:  # verl hides the errors of its plug-ins.
    logging.getLogger(__name__).exception("Megatron-Core is NOT patched.")
    raise
