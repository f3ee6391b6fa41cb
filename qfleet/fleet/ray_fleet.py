"""Roles as Ray actors."""

import hashlib
import secrets
import shutil
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from qfleet.fleet import journal_ferry
from qfleet.fleet.base import Launch, Lost, News, Started
from qfleet.fleet.ray_host import HOSTS, Stage
from qfleet.fleet.ray_session import ONE_THREAD, Session, cluster_hardware
from qfleet.fleet.shipping import Parcel
from qfleet.planning.plan import Plan
from qfleet.run import Run
from qfleet_core.config import MAX_ACTORS
from qfleet_core.errors import QfleetError
from qfleet_core.roles import Directive
from qfleet_replay.sockets import Keys

_SLICE_SECONDS = 0.25
_LARGE_FLEET = 64
_SETTLE_SECONDS = 3
_CLOSE_SECONDS = 5
_NUDGE_SECONDS = 5


@dataclass
class _Hosted:
    launch: Launch
    handle: Any
    reserves: bool  # a CPU or a GPU
    calls: deque[Any] = field(default_factory=deque)
    node: str | None = None
    built: bool = False
    finishing: bool = False
    contact_at: float = 0.0


class RayFleet:
    def __init__(self, plan: Plan, session: Session, run: Run) -> None:
        self._device = plan.config.device
        self._private = session.private
        self._namespace = f"qfleet-{run.path.name}-{secrets.token_hex(3)}"
        self._home = ray.get_runtime_context().get_node_id()
        # The same after a resume, which then finds the journals that a killed driver left. Not
        # under TMPDIR, which may be too long for a socket's path, or missing on another node.
        key = hashlib.sha256(f"{run.about()['id']}{run.path}".encode(errors="replace")).hexdigest()
        self._scratch = Path("/tmp") / f"qfleet-{key[:16]}"
        keys = None if session.private else Keys()
        parcel = Parcel.pack(plan.config)
        self._stage = ray.put(Stage(parcel, plan.spec, self._scratch, self._home, keys))
        self._hosted: dict[str, _Hosted] = {}
        self._last_node: dict[str, str] = {}
        self._unplaced: list[Launch] = []  # shards, until we know where the learner is
        self._launches = 0
        self._changed_at = 0.0

    def start(self, launch: Launch) -> None:
        options: dict[str, Any] = {"num_cpus": int(launch.kind == "actor" and not self._private)}
        if launch.kind == "learner" and self._device == "cuda":
            options["num_gpus"] = 1
        elif launch.kind in ("learner", "shard") and not self._private:
            node = self._node_for(launch)
            if node is None:
                self._unplaced.append(launch)
                return
            # Not soft: Ray ignores that wish for an actor that reserves nothing.
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(node, soft=False)
        if not self._private:
            options["runtime_env"] = {"env_vars": ONE_THREAD}
        self._launches += 1
        # A name is free again only some time after its actor has died.
        namespace = f"{self._namespace}-{self._launches}"
        host = HOSTS[launch.kind].options(name=launch.name, namespace=namespace, **options)
        reserves = bool(options["num_cpus"] or options.get("num_gpus"))
        hosted = self._hosted[launch.name] = _Hosted(launch, host.remote(launch.name), reserves)
        hosted.calls.append(hosted.handle.node.remote())

    def _node_for(self, launch: Launch) -> str | None:
        """A shard goes back to its journal, or else beside the learner, once that has a node."""
        cpus = {n["NodeID"]: n["Resources"].get("CPU", 0) for n in ray.nodes() if n["Alive"]}
        for name in (launch.name, "learner"):
            if self._last_node.get(name) in cpus:
                return self._last_node[name]
        if launch.kind == "shard":
            return None
        # A head that offers no CPUs is not meant for work.
        return str(self._home if cpus.get(self._home) else max(cpus, key=cpus.__getitem__))

    def drop(self, name: str) -> None:
        self._remove([self._hosted[name]])

    def exchange(self, directive_for: Callable[[str], Directive]) -> list[News]:
        seconds = self._slice_seconds()
        for name, hosted in self._hosted.items():
            while hosted.built and len(hosted.calls) < 2:
                directive = directive_for(name)
                if directive.finish and not hosted.finishing:
                    hosted.finishing, self._changed_at = True, time.monotonic()
                hosted.calls.append(hosted.handle.work.remote(directive, seconds))
            _nudge_if_silent(hosted)
        firsts = {hosted.calls[0]: hosted for hosted in self._hosted.values()}
        ready, _ = ray.wait(list(firsts), num_returns=len(firsts), timeout=seconds / 4)
        return [news for call in ready if (news := self._receive(firsts[call]))]

    def _slice_seconds(self) -> float:
        """A directive waits for two slices, so they are short while roles come or go."""
        if len(self._hosted) >= _LARGE_FLEET:
            return 2 * _SLICE_SECONDS
        settled = time.monotonic() - self._changed_at > _SETTLE_SECONDS
        return _SLICE_SECONDS if settled else _SLICE_SECONDS / 4

    def actor_limit(self) -> int:
        return MAX_ACTORS if self._private else min(MAX_ACTORS, cluster_hardware().cores)

    def unplaced(self, names: list[str]) -> list[str]:
        if self._private:
            return []
        waiting = [
            hosted for hosted in self._hosted.values() if hosted.reserves and not hosted.node
        ]
        return [hosted.launch.name for hosted in waiting if hosted.launch.name in names]

    def _receive(self, hosted: _Hosted) -> News | None:
        name = hosted.launch.name
        hosted.contact_at = time.monotonic()
        try:
            result = ray.get(hosted.calls.popleft())
            if hosted.node is None:
                self._build(hosted, result)
                return None
        except ray.exceptions.RayError as error:
            result = Lost(name, self._why_lost(hosted, error))
        if isinstance(result, QfleetError):
            raise result
        if isinstance(result, Lost):
            ray.kill(self._hosted.pop(name).handle)
        if isinstance(result, Started):
            hosted.built, self._changed_at = True, time.monotonic()
            self._introduce(hosted)
        news: News = result
        return news

    def _build(self, hosted: _Hosted, node: str) -> None:
        hosted.node = self._last_node[hosted.launch.name] = node
        if hosted.launch.folder and node != self._home:
            journal_ferry.send(
                hosted.handle, hosted.launch.folder, self._scratch / hosted.launch.name
            )
        hosted.calls.append(hosted.handle.build.remote(self._stage, hosted.launch))
        unplaced, self._unplaced = self._unplaced, []
        for launch in unplaced:
            self.start(launch)

    def _why_lost(self, hosted: _Hosted, error: Exception) -> str:
        if isinstance(error, ray.exceptions.OutOfMemoryError):
            return "its node ran out of memory"
        if isinstance(error, ray.exceptions.RayTaskError):
            return str(error)
        for node in ray.nodes():
            if node["NodeID"] == self._last_node.get(hosted.launch.name) and not node["Alive"]:
                return f"its node {node['NodeManagerAddress']} is gone"
        return "its process died or cannot be reached"

    def _introduce(self, newcomer: _Hosted) -> None:
        """Tell the learner who wants its weights."""
        learner = self._hosted.get("learner")
        if learner and learner.built:
            for hosted in self._hosted.values() if newcomer is learner else [newcomer]:
                if hosted.built and hosted.launch.kind in ("actor", "evaluator"):
                    learner.handle.subscribe.remote(hosted.launch.name, hosted.handle)

    def _remove(self, leaving: list[_Hosted]) -> None:
        # A moment for environments and journals to close in good order.
        closing = [hosted.handle.close.remote() for hosted in leaving if hosted.built]
        if closing:
            ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_SECONDS)
        try:
            for hosted in leaving:
                name, folder = hosted.launch.name, hosted.launch.folder
                if folder and hosted.built and hosted.node != self._home:
                    journal_ferry.fetch(hosted.handle, self._scratch / name, folder)
        finally:
            for hosted in leaving:
                ray.kill(self._hosted.pop(hosted.launch.name).handle)
                if learner := self._hosted.get("learner"):
                    learner.handle.subscribe.remote(hosted.launch.name, None)

    def close(self) -> None:
        self._remove(list(self._hosted.values()))
        shutil.rmtree(self._scratch, ignore_errors=True)


def _nudge_if_silent(hosted: _Hosted) -> None:
    """A Ray worker hangs up after 20 seconds of a partition, and its caller never hears of that.

    Ray's own probe comes 5 minutes later. Any call shows it at once, and fails those that wait.
    """
    if hosted.node and time.monotonic() - hosted.contact_at > _NUDGE_SECONDS:
        hosted.contact_at = time.monotonic()
        hosted.handle.node.remote()
