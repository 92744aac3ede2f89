"""Which of the command's environment variables reach workers on an existing cluster, and how."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

# The settings of the libraries that a worker runs.
_PASSED_ON = re.compile(
    r"(NCCL|GLOO|UCX|FI|OFI|TORCH|TORCHDYNAMO|TORCHINDUCTOR|PYTORCH|TRITON|NVTE|FLA|CUBLAS|CUDNN"
    r"|HF|HUGGING_FACE|HUGGINGFACE|TRANSFORMERS|MCORE)_.*"
    r"|CUDA_(DEVICE_MAX_CONNECTIONS|LAUNCH_BLOCKING|MODULE_LOADING)|NVIDIA_TF32_OVERRIDE"
)
# These name one machine or one process. torch sets the last by itself, when it is imported.
_NEVER = ("NCCL_HOSTID", "NCCL_COMM_ID", "TORCHINDUCTOR_CACHE_DIR")
# These describe a machine's network cards, GPUs or files.
_OF_A_MACHINE = re.compile(
    r".*_(IFNAME|IFACE|HCA|GID|ADDR|DEVICES|FAMILY|PROVIDER|NET|IB_DISABLE|P2P|ARCH"
    r"|HOME|CACHE|DIR|FILE|PATH)(_.*)?"
)


class Passed(NamedTuple):
    of_the_job: dict[str, str]
    """They hold on every node."""
    of_a_machine: dict[str, str]
    """They hold on a node that has no value of its own."""


def passed_on(environment: Mapping[str, str]) -> Passed:
    passed = Passed({}, {})
    for name, value in environment.items():
        if _PASSED_ON.fullmatch(name) and name not in _NEVER:
            local = _OF_A_MACHINE.fullmatch(name) or value.startswith("/")
            (passed.of_a_machine if local else passed.of_the_job)[name] = value
    return passed


def set_defaults(defaults: Mapping[str, str]) -> None:
    """Set those that this process lacks, apart from paths that it can neither read nor make."""
    for name, value in defaults.items():
        path = Path(value)
        if not path.is_absolute() or os.access(path, os.R_OK) or os.access(path.parent, os.W_OK):
            os.environ.setdefault(name, value)
