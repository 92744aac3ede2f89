"""Parallel state and process groups."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch.distributed as dist
from megatron.core import parallel_state, process_groups_config, tensor_parallel

from .probes import takes

# The keyword under which modules take their groups, and the class that holds them.
_COLLECTIONS = {
    "pg_collection": "ProcessGroupCollection",
    "model_comm_pgs": "ModelCommProcessGroups",
}


class ProcessGroups(NamedTuple):
    """This rank's group along each axis. Each has `.rank()` and `.size()`."""

    dp: dist.ProcessGroup
    tp: dist.ProcessGroup
    pp: dist.ProcessGroup
    cp: dist.ProcessGroup
    ep: dist.ProcessGroup
    replicas: dist.ProcessGroup
    """The data- and context-parallel ranks, which hold the same weights, experts apart."""
    expert_replicas: dist.ProcessGroup
    stage: dist.ProcessGroup
    """All ranks of this pipeline stage."""
    model: dist.ProcessGroup
    """The tensor and pipeline ranks, which work on the same sequences."""
    world: dist.ProcessGroup


def init_parallel(*, tp: int = 1, pp: int = 1, cp: int = 1, ep: int = 1, seed: int = 0) -> None:
    """Split the ranks of `torch.distributed` into mcore's groups, and seed mcore's generators.

    The ranks left over form the data-parallel axis. A second call only reseeds.
    """
    sizes = {"tp": tp, "pp": pp, "cp": cp, "ep": ep}
    if parallel_state.model_parallel_is_initialized():
        current = {axis: getattr(process_groups(), axis).size() for axis in sizes}
        if current != sizes:
            raise RuntimeError(f"This process already has the layout {current}, not {sizes}.")
    else:
        world = dist.get_world_size()
        if min(sizes.values()) < 1 or world % (tp * pp * cp) or world % (tp * pp * ep):
            raise ValueError(f"The layout {sizes} does not divide {world} rank(s).")
        parallel_state.initialize_model_parallel(
            tensor_model_parallel_size=tp,
            pipeline_model_parallel_size=pp,
            context_parallel_size=cp,
            expert_model_parallel_size=ep,
        )
    tensor_parallel.model_parallel_cuda_manual_seed(seed)


def process_groups() -> ProcessGroups:
    """The groups that `init_parallel` made."""
    return ProcessGroups(
        dp=parallel_state.get_data_parallel_group(),
        tp=parallel_state.get_tensor_model_parallel_group(),
        pp=parallel_state.get_pipeline_model_parallel_group(),
        cp=parallel_state.get_context_parallel_group(),
        ep=parallel_state.get_expert_model_parallel_group(),
        replicas=parallel_state.get_data_parallel_group(with_context_parallel=True),
        expert_replicas=parallel_state.get_expert_data_parallel_group(),
        stage=parallel_state.get_tensor_and_data_parallel_group(with_context_parallel=True),
        model=parallel_state.get_model_parallel_group(),
        world=cast(dist.ProcessGroup, dist.group.WORLD),
    )


def group_kwargs(module_class: Callable[..., Any]) -> dict[str, Any]:
    """The keyword that hands the process groups to an mcore module; empty where it takes none."""
    return {
        keyword: getattr(process_groups_config, holder).use_mpu_process_groups()
        for keyword, holder in _COLLECTIONS.items()
        if takes(module_class, keyword)
    }
