"""Which fixes must show their fault on this machine and release."""

from importlib.util import find_spec

import torch
from megatron.core.optimizer import distrib_optimizer
from torch.utils import cpp_extension

import mcore_compat
from mcore_compat.versions import in_range
from mcore_patches.check.stack import te_cudnn
from mcore_patches.fixes import PATCHES
from mcore_patches.fixes.mla import flash

from .layouts import ON_GPU
from .patches import release_in

_GPU_NEEDS = {"a GPU", "a Hopper GPU", "Transformer Engine"}


def _unmet():
    """A need that is not listed here counts as met: its test has to arrange for it."""
    te, found = mcore_compat.has_te(), mcore_compat.installed()
    met = {
        "a GPU": ON_GPU,
        "a Hopper GPU": ON_GPU and torch.cuda.get_device_capability()[0] == 9,
        "a CUDA toolkit": cpp_extension.CUDA_HOME is not None,
        "Transformer Engine": te,
        "no Transformer Engine": not te,
        "neither Transformer Engine nor Apex": not distrib_optimizer.HAVE_APEX_OR_TE,
        "a Transformer Engine that does not pad V": flash._te_does_not_pad(None),
        "cuDNN 9.14": (te_cudnn() or "").startswith("9.14."),
        "flash-attn 2": find_spec("flash_attn"),
        "no fla-core": not found["fla-core"],
        # Only 0.5 shows the fault every time, by refusing to run.
        "fla-core 0.4 or 0.5": (found["fla-core"] or "").startswith("0.5."),
        "Triton 3.4 to 3.7.0": in_range(found["triton"] or "0", ">=3.4,<3.7.1"),
        "a verl that replaces MLA's methods on this release": release_in("<0.16.2"),
    }
    return {need for need, is_met in met.items() if not is_met}


def due_fixes(gpu_only):
    unmet = _unmet()
    return [
        patch.name
        for patch in PATCHES
        if patch.kind == "fix" and release_in(patch.gate.releases) and unmet.isdisjoint(patch.needs)
        if not gpu_only or _GPU_NEEDS.intersection(patch.needs)
    ]
