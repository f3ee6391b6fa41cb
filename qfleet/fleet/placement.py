"""Which node each role goes to, so that a cluster can shrink to the learner's node."""

from collections import Counter
from typing import Any

from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from qfleet.fleet import ray_cluster
from qfleet.fleet.base import Launch
from qfleet.planning.hardware import Hardware


class Placement:
    def __init__(self, device: str, hardware: Hardware, private: bool) -> None:
        self._device = device
        self._hardware = hardware
        self._private = private
        self._nodes: dict[str, str] = {}  # of the roles that are placed now
        self._last_nodes: dict[str, str] = {}
        self._roles_on: Counter[str] = Counter()

    @property
    def nodes_in_use(self) -> int:
        return len(+self._roles_on)

    def options(self, launch: Launch) -> dict[str, Any] | None:
        """Ray's options, or None while the role has no node to go to."""
        if launch.kind == "learner" and self._device == "cuda":
            return {"num_cpus": 0, "num_gpus": self._hardware.gpu_share}
        if self._private or launch.kind == "actor":
            return {"num_cpus": int(not self._private)}
        if launch.kind == "learner" and self._hardware.shared:  # or all would crowd one node
            return {"num_cpus": 1, "scheduling_strategy": "SPREAD"}
        # A shard goes back to its journal. Otherwise all but the actors stay together.
        cpus = ray_cluster.cpus_by_node()
        wishes = [launch.name] * (launch.kind == "shard") + ["learner"]
        node = next((n for n in map(self._last_nodes.get, wishes) if n in cpus), None)
        if not node and launch.kind == "learner":
            node = ray_cluster.node_for_a_cpu_learner(cpus)
        # Not soft: Ray ignores that wish for an actor that reserves nothing.
        there = node and NodeAffinitySchedulingStrategy(node, soft=False)
        return {"num_cpus": 0, "scheduling_strategy": there} if there else None

    def arrive(self, name: str, node: str) -> None:
        self._nodes[name] = self._last_nodes[name] = node
        self._roles_on[node] += 1

    def leave(self, name: str) -> None:
        self._roles_on[self._nodes.pop(name)] -= 1

    def best_first(self, actors: list[str]) -> list[str]:
        """Those beside the learner, then those on the fullest nodes, and last those that wait."""

        def dispensability(name: str) -> tuple:
            if (node := self._nodes.get(name)) is None:
                return (True,)
            return False, node != self._last_nodes.get("learner"), -self._roles_on[node], node

        return sorted(actors, key=dispensability)
