"""How many of a sweep's runs go at once, and what each of them gets."""

import contextlib
import dataclasses
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from qfleet.fleet import ray_session
from qfleet.planning import footprint, hardware
from qfleet.planning.hardware import Hardware
from qfleet.planning.plan import Plan
from qfleet.status_view import count
from qfleet_actors.envs import catalog
from qfleet_core.errors import QfleetError
from qfleet_core.settings.config import Config

_FLEET_CORES = 4  # with fewer, a fleet's own costs eat what it gains
_LEARNERS_A_GPU = 4
_AUTOSCALED_RUNS = 8  # an autoscaler keeps its limits to itself
_DRIVERS_A_CORE = 4  # on a cluster, every run's driver is on this machine
_PROCESS_BYTES = 0.5e9
_FLEET_SETTINGS = {"actors", "shards", "dashboard", "hang_timeout"}


@dataclass(frozen=True)
class Capacity:
    """All that the sweep has."""

    hardware: Hardware
    gpus: int
    memory: float  # bytes, over all nodes
    cluster: ray_session.Session | None = None


@dataclass(frozen=True)
class Packing:
    at_once: int
    cores: int  # for each run
    fleets: bool  # whether a run has one, unless its own settings say
    gpu_share: float  # for each learner; 0 if none has a GPU

    def in_process(self, config: Config) -> bool:
        asked = _asks_for_a_fleet(config)
        return not (self.fleets if asked is None else asked)

    def settings_for(self, config: Config, plan: Plan) -> dict[str, Any]:
        threads = hardware.learner_threads(plan.config, plan.spec, self.cores)
        return {"in_process": self.in_process(config), "learner_threads": threads}

    def part_of(self, whole: Hardware) -> Hardware:
        if self.at_once == 1 and self.cores == whole.cores:
            return whole
        return dataclasses.replace(
            whole,
            cores=self.cores,
            gpu=bool(self.gpu_share),
            gpu_share=self.gpu_share or 1.0,
            autoscaling=False,  # or `auto` would grow one fleet without bound
            shared=True,
        )

    def describe(self, configs: Collection[Config]) -> str:
        kinds = {self.in_process(config) for config in configs}
        how = " or ".join("in one process" if kind else "as a fleet on Ray" for kind in kinds)
        gpu = f" and {self.gpu_share:.0%} of a GPU" * bool(self.gpu_share)
        return f"{self.at_once} at a time, each {how} with {count(self.cores, 'core')}{gpu}"


@contextlib.contextmanager
def survey(configs: Collection[Config]) -> Iterator[Capacity]:
    addresses = {config.address for config in configs}
    if len(addresses) > 1:
        raise QfleetError("The targets name different addresses, and a sweep uses one Ray.")
    (address,), devices = addresses, {config.device for config in configs}
    device = next(device for device in ("cuda", "auto", "cpu") if device in devices)
    no_ray = all(config.in_process for config in configs)
    if no_ray or not ray_session.has_cluster(address):
        here = hardware.this_machine(device)
        gpus = hardware.gpu_count() if here.gpu and not no_ray else int(here.gpu)
        yield Capacity(here, gpus, hardware.memory())
        return
    if any(config.in_process for config in configs):
        raise QfleetError("On a cluster, in_process must hold for all runs of a sweep or for none.")
    with ray_session.joined(address) as cluster:
        import ray

        from qfleet.fleet.ray_cluster import cluster_hardware

        whole, resources = cluster_hardware(device), ray.cluster_resources()
        yield Capacity(whole, int(resources.get("GPU", 0)), resources.get("memory", 0), cluster)


def pack(
    plans: list[tuple[Config, Plan]],
    runs: int,
    capacity: Capacity,
    parallel: int | None,
    before: Packing | None,
) -> Packing:
    """`plans` pairs what was asked for with its plan. `before` is from the sweep's last command."""
    whole = capacity.hardware
    if any(plan.config.one_env or catalog.takes_index(plan.config.env) for _, plan in plans):
        parallel = parallel or 1  # two runs would want the same simulator, or the same ports
    on_gpu = any(plan.config.device == "cuda" for _, plan in plans)
    timed = any(plan.config.time for _, plan in plans)
    roomy = whole.cores // min(runs, parallel or runs) >= _FLEET_CORES
    fleets = whole.cluster or on_gpu or (before.fleets if before else roomy)
    draft = Packing(1, whole.cores, fleets, 0.0)
    need = max(_cores_needed(plan, draft.in_process(config)) for config, plan in plans)
    # The last runs would have a GPU to themselves, so those that race a clock do not share one.
    learners = 1 if timed else _LEARNERS_A_GPU
    if kept := before if timed else None:
        if (kept.fleets, bool(kept.gpu_share)) != (fleets, on_gpu) or (
            kept.cores > whole.cores and not whole.autoscaling
        ):
            raise QfleetError(
                f"This sweep has a time budget, and its runs go {kept.describe([plans[0][0]])}. "
                "Go on with it on hardware that has the same for each."
            )
        need, learners = kept.cores, round(1 / (kept.gpu_share or 1))

    if whole.autoscaling:
        most = parallel or max(_AUTOSCALED_RUNS, whole.cores // need)
    else:
        most = max(1, whole.cores // need)
        if on_gpu and (kept or not parallel):
            most = min(most, capacity.gpus * learners)
        # Too many would not be equal, or on a cluster could each wait for the others' CPUs.
        if parallel and min(parallel, runs) > most and (timed or whole.cluster):
            raise QfleetError(f"There is room for {count(most, 'run')} at a time, not {parallel}.")
    at_once = min(runs, parallel or most)
    if not parallel:
        at_once = min(at_once, _DRIVERS_A_CORE * hardware.cores())
        if not whole.autoscaling:
            at_once = _within_memory(at_once, plans, draft, capacity.memory)
    if kept:
        return dataclasses.replace(kept, at_once=at_once)
    if not whole.autoscaling:
        need, learners = 1, math.ceil(at_once / max(1, capacity.gpus))
    gpu_share = math.floor(1000 / learners) / 1000 if on_gpu else 0.0  # rounded so that all fit
    return Packing(at_once, max(need, whole.cores // at_once), fleets, gpu_share)


def _asks_for_a_fleet(config: Config) -> bool | None:
    given = config.given()
    if "in_process" in given:
        return not config.in_process
    return True if given.keys() & _FLEET_SETTINGS else None


def _cores_needed(plan: Plan, in_process: bool) -> int:
    threads = plan.config.learner_threads or 1
    if in_process:
        return threads
    if plan.config.actors != "auto":
        return plan.config.actors + threads
    return max(threads + 1, _FLEET_CORES if plan.spec.has_images else 0)


def _within_memory(
    at_once: int, plans: list[tuple[Config, Plan]], draft: Packing, memory: float
) -> int:
    allowed = footprint.REPLAY_SHARE * memory
    measured: dict[str, float] = {}  # once for each environment, because it takes a moment
    for asked, plan in plans:
        config, spec = plan.config, plan.spec
        processes = _PROCESS_BYTES * (1 if draft.in_process(asked) else plan.actors + 3)
        kept = min(config.capacity, config.steps or math.inf)
        uncompressed = 1.25 * spec.frame_bytes + 64  # with its bookkeeping
        if at_once == 1 or at_once * (processes + kept * uncompressed) <= allowed:
            continue  # no need to measure
        if (env := repr((asked.env, config.env_args))) not in measured:
            measured[env] = footprint.bytes_per_transition(config, spec)
        at_once = max(1, min(at_once, int(allowed / (processes + kept * measured[env]))))
    return at_once
