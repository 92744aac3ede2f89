"""PPO and GRPO on Megatron-Core. The four functions here need no Ray.

They load on first use: CPU mode has to be chosen before mcore is imported.
"""

from __future__ import annotations

import os
import sys

# Under `python -m`, a file such as math.py in the working folder would replace a standard module.
if sys.argv[:1] == ["-m"] and __name__ in sys.orig_argv and sys.path[0] == os.getcwd():  # noqa: PTH109
    del sys.path[0]

from importlib import import_module
from typing import TYPE_CHECKING, Any

import mcore_patches  # noqa: F401

if TYPE_CHECKING:
    from .api import initialize, load_model, log_probs, save_model

__all__ = ["initialize", "load_model", "log_probs", "save_model"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(".api", __name__), name)
