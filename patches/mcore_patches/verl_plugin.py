"""What verl loads in each of its processes, as an entry point or by `VERL_USE_EXTERNAL_MODULES`."""

import logging
import os

from . import status
from .engine.engine import SKIP_VARIABLE

if any(patch.state != "skipped" for patch in status()):
    # verl shows nothing below a warning.
    logging.getLogger("mcore_patches").warning(
        "mcore-compat patches Megatron-Core in process %d. %s=all turns that off.",
        os.getpid(),
        SKIP_VARIABLE,
    )
