"""The device and the ranks of this process."""

from __future__ import annotations

import atexit
import os
import subprocess
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

import mcore_compat
import mcore_patches

from .errors import InputError

# Left alone, gloo and NCCL listen on the machine's outward address even for a single rank.
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}

_PATIENCE = timedelta(minutes=30)  # As in mcore's groups. Ranks also wait for each other's disks.
_CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"

_device: torch.device | None = None


def initialize(
    device: str | torch.device | None = None,
    tp: int = 1,
    pp: int = 1,
    cp: int = 1,
    ep: int = 1,
    *,
    seed: int = 0,
) -> None:
    """Set up mcore in this process, on CUDA where there is one. Under torchrun, join the ranks."""
    global _device
    if str(device) != "cpu":
        limit_cuda_connections(tp=tp, cp=cp)
    chosen = torch.device(device or _device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if chosen.type not in ("cpu", "cuda"):
        raise InputError(f"The device must be cpu or cuda, not {chosen}.")
    if _device is not None and chosen.type != _device.type:
        raise RuntimeError(f"This process is already set up on {_device}.")
    if chosen.type == "cpu":
        mcore_patches.cpu_mode()
    elif not torch.cuda.is_available():
        raise InputError("CUDA was asked for, but torch finds no GPU.")
    else:
        if chosen.index is None:
            chosen = _device or torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(chosen)
    if not dist.is_initialized():
        if "RANK" in os.environ:
            join_ranks(chosen.type, None, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
        else:
            os.environ.update(LOOPBACK | os.environ)
            join_ranks(chosen.type, dist.HashStore(), 0, 1)
    # The seed is for mcore's own generators; the caller's stay as they are.
    with torch.random.fork_rng([chosen] if chosen.type == "cuda" else []):
        mcore_compat.init_parallel(tp=tp, pp=pp, cp=cp, ep=ep, seed=seed)
    _device = chosen


def limit_cuda_connections(*, tp: int, cp: int) -> None:
    """Have kernels start in the order of their launch, unless the user has chosen otherwise.

    Before Blackwell, mcore and TE need that to overlap tensor- and context-parallel collectives
    with compute. CUDA reads the variable once, as it starts, so this must not start it.
    """
    if tp * cp == 1 or _CONNECTIONS in os.environ or torch.cuda.is_initialized():
        return
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
        if min(map(float, subprocess.check_output(query, timeout=60).split())) >= 10:
            return
    os.environ[_CONNECTIONS] = "1"


def join_ranks(device_type: str, store: dist.Store | None, rank: int, world_size: int) -> None:
    """Start `torch.distributed`. With no store, the ranks meet where torchrun's variables say."""
    backend = "nccl" if device_type == "cuda" else "gloo"
    if store is not None:  # A group's first NCCL collective waits on it, for the slowest rank.
        store.set_timeout(_PATIENCE)
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=world_size, timeout=_PATIENCE
    )
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


def current_device() -> torch.device:
    """The device that `initialize` chose. Calls that with its defaults if nothing has."""
    if _device is None:
        initialize()
    assert _device is not None
    return _device
