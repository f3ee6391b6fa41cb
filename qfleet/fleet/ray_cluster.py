"""What a Ray cluster has, and whether it can grow."""

import contextlib
import dataclasses
import json
import time
from collections.abc import Callable
from typing import Any

import ray
from ray._private.ray_constants import DEBUG_AUTOSCALING_STATUS
from ray._private.worker import global_worker
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from qfleet.fleet.base import Launch, Room
from qfleet.planning import hardware
from qfleet.planning.hardware import Hardware
from qfleet.planning.plan import Plan

_FIRST_STATUS_SECONDS = 5
_ASK_SECONDS = 120


def cluster_hardware(device: str) -> Hardware:
    """For the plan. The node where the learner would run is asked for its memory and its GPU."""
    resources, autoscaling = ray.cluster_resources(), _autoscales()
    problem = None
    if device != "cpu" and ray.available_resources().get("GPU", 0) >= 1:
        problem = _ask(hardware.gpu_problem, num_gpus=1)
    gpu = resources.get("GPU", 0) >= 1 and not problem
    if device == "cuda" or (device == "auto" and gpu):
        node = next((n["NodeID"] for n in _nodes() if n["Resources"].get("GPU")), None)
    else:
        node = node_for_a_cpu_learner(cpus_by_node())
    return Hardware(int(resources.get("CPU", 0)), gpu, _memory_of(node), True, autoscaling, problem)


def room(plan: Plan, waiting: list[Launch], deferred: list[Launch]) -> Room:
    """`waiting` roles have been asked of Ray. The `deferred` wait for a node to be sent to."""
    resources = ray.cluster_resources()
    cores = int(resources.get("CPU", 0))
    status = _status() if waiting else GetClusterStatusReply()
    # A role that Ray has found room for is merely starting. Ray lists the rest a moment later.
    actors = [launch for launch in waiting if launch.kind == "actor"]
    lacking_cpus = max(_pending(status, "CPU"), len(actors) - cores)
    lacks_gpu = plan.config.device == "cuda" and (_pending(status, "GPU") or "GPU" not in resources)
    learners = [x for x in (*(waiting if lacks_gpu else ()), *deferred) if x.kind == "learner"]
    unplaced = (*learners, *actors[::-1][:lacking_cpus])
    refused = status.autoscaling_state.infeasible_resource_requests
    at_its_limit = bool(unplaced and refused and plan.hardware.autoscaling)
    ours = (
        plan.hardware if plan.hardware.shared else dataclasses.replace(plan.hardware, cores=cores)
    )
    return Room(ours, unplaced, at_its_limit)


def _pending(status: Any, resource: str) -> int:
    shapes = status.cluster_resource_state.pending_resource_requests
    return sum(shape.count for shape in shapes if shape.request.resources_bundle.get(resource))


def cpus_by_node() -> dict[str, float]:
    return {node["NodeID"]: node["Resources"].get("CPU", 0) for node in _nodes()}


def node_for_a_cpu_learner(cpus: dict[str, float]) -> str | None:
    """The driver's node, or else the largest. A node that offers no CPUs is not meant for work."""
    home = ray.get_runtime_context().get_node_id()
    node = home if cpus.get(home) else max(cpus, key=cpus.__getitem__)
    return node if cpus[node] else None


def _nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def _memory_of(node: str | None) -> int | None:
    """Ray's `memory` will not do: under KubeRay it includes the object store, and elsewhere not."""
    if node == ray.get_runtime_context().get_node_id():
        return hardware.memory()
    there = node and NodeAffinitySchedulingStrategy(node, soft=False)
    return _ask(hardware.memory, scheduling_strategy=there) if there else None


def _ask(question: Callable[[], Any], **where: Any) -> Any:
    """None if the node is busy or gone. The learner and the shards check again for themselves."""
    call = ray.remote(num_cpus=0, max_calls=1, **where)(question).remote()
    with contextlib.suppress(ray.exceptions.RayError):
        return ray.get(call, timeout=_ASK_SECONDS)
    ray.cancel(call)
    return None


def _autoscales() -> bool:
    """Open-source Ray keeps an autoscaler's limits to itself, but shows that there is one."""
    if is_autoscaler_v2(fetch_from_server=True):  # it needs each node's id with its provider
        return any(node.instance_id for node in _status().cluster_resource_state.node_states)
    # The first autoscaler also watches fixed clusters, where it makes up a type for each node.
    deadline = time.monotonic() + _FIRST_STATUS_SECONDS
    while time.monotonic() < deadline:
        status = global_worker.gcs_client.internal_kv_get(DEBUG_AUTOSCALING_STATUS.encode(), None)
        if (
            types := json.loads(status or "{}")
            .get("autoscaler_report", {})
            .get("node_type_mapping")
        ):
            return any(kind != f"node_{node}" for node, kind in types.items())
        time.sleep(0.1)
    return False


def _status() -> Any:
    return GetClusterStatusReply.FromString(global_worker.gcs_client.get_cluster_status())
