"""How many workers a job gets, and where on the cluster."""

from __future__ import annotations

from typing import Any, NamedTuple

import ray
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ..config import Config
from ..errors import InputError

_PATIENCE_S = 300


class Plan(NamedTuple):
    device: str
    nodes: int
    per_node: int

    @classmethod
    def of(cls, config: Config) -> Plan:
        trainer = config.trainer
        gpus = [int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]]
        device = trainer.device or ("cuda" if any(gpus) else "cpu")
        smallest = sorted(gpus, reverse=True)[: trainer.nnodes][-1] if gpus else 0
        per_node = config.ranks(smallest if device == "cuda" else 0) // trainer.nnodes
        if len(gpus) < trainer.nnodes or (device == "cuda" and smallest < per_node):
            raise InputError(
                f"trainer.nnodes x trainer.n_gpus_per_node asks for {trainer.nnodes} x {per_node} "
                f"on {device}, but Ray has {len(gpus)} node(s), with {gpus} GPU(s)."
            )
        return cls(device, trainer.nnodes, per_node)

    def reserve(self) -> Any:
        """A placement group with one bundle on each node."""
        bundle = {"GPU": float(self.per_node)} if self.device == "cuda" else {"CPU": 0.001}
        group = placement_group([bundle] * self.nodes, strategy="STRICT_SPREAD")
        if not any(group.wait(1) for _ in range(_PATIENCE_S)):  # A wait hears no signal.
            ray.util.remove_placement_group(group)
            raise InputError(
                f"For {_PATIENCE_S} s, Ray has not had {self.nodes} node(s) with {bundle} free."
            )
        return group

    def options(self, group: Any) -> list[dict[str, Any]]:
        """For each rank's actor. Neighbouring ranks, such as tensor-parallel ones, share a node."""
        return [
            {
                "num_cpus": 0,
                "num_gpus": int(self.device == "cuda"),
                "scheduling_strategy": PlacementGroupSchedulingStrategy(group, node),
            }
            for node in range(self.nodes)
            for _ in range(self.per_node)
        ]
