"""The Ray actor around a worker. It sets the environment before anything heavy is imported."""

from __future__ import annotations

import gc
import logging
import os
import socket
import sys
import time
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

import mcore_compat
import mcore_patches

from ..errors import out_of_memory
from .environment import set_defaults

if TYPE_CHECKING:
    from ..config import Config

Report = dict[str, Any]
_SPREAD = (
    "In actor_rollout_ref.actor.megatron, raise tensor_model_parallel_size or "
    "pipeline_model_parallel_size, or set optimizer_offload=true."
)


def _own_gpu() -> str:
    """Ray hides the other GPUs, unless RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES is set."""
    import ray

    given, visible = str(ray.get_gpu_ids()[0]), os.environ.get("CUDA_VISIBLE_DEVICES")
    return f"cuda:{visible.split(',').index(given) if visible else given}"


class Host:
    def __init__(
        self,
        environment: Mapping[str, str],
        device: str,
        *,
        defaults: Mapping[str, str] | None = None,
        layout: Mapping[str, int] | None = None,
        not_on_path: str | None = None,
    ) -> None:
        """`environment` overrides the node's variables, and `defaults` only adds to them."""
        gc.disable()  # Collections would only slow the imports.
        os.environ.update(environment)
        set_defaults(defaults or {})
        if not_on_path in sys.path:
            sys.path.remove(not_on_path)
        # mcore imports W&B if it can, which is slow and makes folders that outlive a killed worker.
        sys.modules["wandb"] = None  # type: ignore[assignment]
        self._device = device
        if device == "cuda" and layout:
            from ..runtime import limit_cuda_connections

            limit_cuda_connections(tp=layout["tp"], cp=layout["cp"])
        # mcore announces each optional package that it lacks, in every process.
        warnings.filterwarnings("ignore", module="megatron")
        for name in ("megatron", "torch.utils.cpp_extension"):
            logging.getLogger(name).setLevel(logging.ERROR)
        mcore_patches.undo()
        mcore_patches.apply()  # Under the skip list that has just arrived.
        if device == "cpu":
            mcore_patches.cpu_mode()

    def report(self) -> Report:
        """This process's versions and patch states, which must be the same in all workers."""
        patches = {f"patch {x.name}": x.state for x in mcore_patches.status(load=True)}
        return mcore_compat.installed() | patches

    def open_store(self, world_size: int) -> tuple[str, int]:
        """Start the meeting point for ranks on several machines, and return its address."""
        import ray.util
        from torch.distributed import TCPStore

        host = ray.util.get_node_ip_address()
        listener = socket.create_server((host, 0))  # By itself it would listen on every address.
        port = listener.getsockname()[1]
        self._store = TCPStore(
            host,
            port,
            world_size,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        return host, port

    def start(
        self, meeting: str | tuple[str, int], rank: int, size: int, config: Config, steps: int
    ) -> None:
        """Join the other ranks, at a file or an address, and load the models."""
        from torch.distributed import FileStore, TCPStore

        from ..runtime import initialize, join_ranks
        from .transport import send_tensors_as_arrays

        send_tensors_as_arrays()
        store = FileStore(meeting, size) if isinstance(meeting, str) else TCPStore(*meeting, size)
        join_ranks(self._device, store, rank, size)
        device, megatron = _own_gpu() if self._device == "cuda" else "cpu", config.actor.megatron
        initialize(device, **megatron.layout, seed=megatron.seed)
        from .worker import Worker

        gc.freeze()
        gc.enable()
        with out_of_memory("loading the models", _SPREAD):
            self._worker = Worker(config, steps)
        gc.freeze()  # Else each full collection walks every object of torch and mcore, mid-step.

    def call(self, method: str, *args: Any) -> tuple[Any, float]:
        """The worker's result, and its seconds."""
        from .routes import store_routes

        start = time.perf_counter()
        result = self._run(method, *args)
        return store_routes(result) if method == "generate" else result, time.perf_counter() - start

    def take_part(self, method: str, *args: Any) -> tuple[None, float]:
        """For a rank whose result another one reports."""
        start = time.perf_counter()
        self._run(method, *args)
        return None, time.perf_counter() - start

    def memory(self) -> dict[str, float]:
        """In GiB: the peaks on the GPU since the last call, and what the process holds now."""
        import torch

        sizes = {"worker_memory": psutil.Process().memory_info().rss}
        if self._device == "cuda":
            sizes["max_memory_allocated"] = torch.cuda.max_memory_allocated()
            sizes["max_memory_reserved"] = torch.cuda.max_memory_reserved()
            torch.cuda.reset_peak_memory_stats()
        return {name: size / 2**30 for name, size in sizes.items()}

    def sees(self, path: str) -> bool:
        return Path(path).exists()

    def _run(self, method: str, *args: Any) -> Any:
        from ..batch import Batch
        from .routes import fetch_routes

        fetched = [fetch_routes(x) if isinstance(x, Batch) else x for x in args]
        return getattr(self._worker, method)(*fetched)
